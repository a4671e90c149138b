//! A replica in a process of its own, to be killed or paused. Each order is a step of its agent's.

use a2a::{StreamResponse, TaskState};

use super::puppet::Call;
use super::server::Server;
use crate::support::child::{Child, Orders, Role, report};
use crate::support::wire::*;
use crate::support::*;

pub async fn obey(url: &str, mut orders: Orders) {
    let mut server = Server::with(&Db::at(url), |it| it.replica_name("doomed")).await;
    report("ready");
    let mut current: Option<Call> = None;
    while let Some(order) = orders.recv().await {
        let (number, order) = order.split_once(' ').unwrap();
        let (verb, text) = order.split_once(' ').unwrap_or((order, ""));
        match (verb, &current) {
            ("start", None) => current = Some(server.work("hello").await),
            ("answer", None) => current = Some(server.send(answer(text, "hello")).await.0),
            ("working", Some(call)) => call.status(TaskState::Working).await,
            ("write", Some(call)) => call.write(text).await,
            ("append", Some(call)) => call.append(text).await,
            ("save", Some(call)) => call.save(text).await,
            ("replace", Some(call)) => {
                let task =
                    working(call.id()).with_history(&[]).in_context(&call.context.context_id);
                call.step(StreamResponse::Task(task.with_chunk(text))).await;
            }
            ("flood", Some(call)) => {
                for _ in 0..text.parse().unwrap() {
                    call.append("x").await;
                }
            }
            ("complete", Some(call)) => call.complete().await,
            ("stopped", Some(call)) => call.stopped().await,
            _ => panic!("no such order: {order}"),
        }
        report(format_args!("done {number} {}", current.as_ref().unwrap().id()));
    }
}

/// A doomed replica's lease is long, so that on a loaded machine it is not lost too soon. Its
/// claims on webhooks end with it, and need not be waited out.
pub async fn expire_leases(db: &Db) {
    db.execute("UPDATE a2a_heartbeats SET period_ms = 0 WHERE name = 'doomed'").await;
    db.execute("UPDATE a2a_outbox SET due_ms = 0 WHERE claim IS NOT NULL").await;
}

pub struct Doomed {
    pub process: Child,
    orders_given: usize,
}

impl Doomed {
    pub async fn start(db: &Db) -> Self {
        let process = Child::start(Role::Doomed { url: db.url.clone() });
        process.wait_for("ready").await;
        Self { process, orders_given: 0 }
    }

    /// Waits until the agent has taken the steps, and returns its task's id.
    pub async fn does(&mut self, orders: &[&str]) -> String {
        for order in orders {
            self.orders_given += 1;
            self.process.order(&format!("{} {order}", self.orders_given)).await;
        }
        self.process.wait_for(&format!("done {} ", self.orders_given)).await
    }
}
