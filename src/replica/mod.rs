//! Running agents durably, on any number of replicas.
//!
//! ```text
//! gate  ->  accept  ->  run  ->  reply          a message's way, in order
//!
//! handler   the SDK's `RequestHandler`, which finds each request's owner
//! gate      the SDK's own handler, which admits requests and serves those that run nothing
//! accept    one commit that stores the message and opens its turn
//! queue     the cap on runs, and the messages that wait for room
//! run       polls the agent and commits its steps, through `commit`
//! agent     the trait of an agent that checkpoints, and `transaction`, which it can share
//! reply     what the sender and subscribers get, read from the task's log
//! leases    this replica's heartbeat, and the leases that it renews
//! recovery  parks or ends the turns of replicas that have died
//! resume    what is stored of a turn, parking it, and claiming it
//! scheduler starts parked turns, and enforces the deadlines that no run watches
//! cancel    tells the agent of a cancel that was committed elsewhere
//! copies    answers a repeated message from the turn that it has opened
//! outbox    delivers the webhooks in the store
//! relay     calls the webhooks of a push store that was installed through `configure`
//! ```

mod accept;
mod agent;
mod builder;
mod cancel;
mod commit;
mod copies;
mod gate;
mod handler;
mod leases;
mod outbox;
mod queue;
mod reason;
mod recovery;
mod relay;
mod reply;
mod resume;
mod run;
mod scheduler;
mod transaction;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, StreamResponse};
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::agent::{DurableAgent, RunContext, Step};
pub use self::builder::ReplicaHandlerBuilder;
use self::copies::Copies;
pub use self::handler::ReplicaHandler;
use self::outbox::Outbox;
pub use self::outbox::WebhookOptions;
use self::queue::Queue;
pub use self::reason::REASON_KEY;
pub use self::resume::ResumeOptions;
pub use self::transaction::RunTransaction;
use crate::SqlTaskStore;
use crate::model::delivery::Announce;
use crate::model::run::{Phase, RunRow};
use crate::model::write::{Op, Write};

type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

/// What the parts of one handler share.
struct Replica {
    /// Names this handler in the database, for as long as it lives.
    id: i64,
    /// What operators know it by.
    name: Arc<str>,
    agent_name: Arc<str>,
    store: SqlTaskStore,
    agent: Box<dyn DurableAgent>,
    outbox: Option<Outbox>,
    copies: Option<Copies>,
    resume: Option<ResumeOptions>,
    limits: Limits,
    queue: Arc<Queue>,
    lease_period: Duration,
    /// The task's id and the token of each lease that this replica holds or is taking.
    leases: Mutex<BTreeSet<(String, i64)>>,
    stage: watch::Sender<Stage>,
    /// Each piece of work that a shutdown waits for holds a receiver.
    work: watch::Sender<()>,
}

struct Limits {
    max_runs: Option<usize>,
    max_queued: usize,
    run_for: Option<Duration>,
    await_input_for: Option<Duration>,
}

/// How far a shutdown has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Serving,
    /// New messages are refused, and runs may finish.
    Draining,
    /// The runs that are left end themselves.
    Stopping,
    /// The streams that are left end.
    Stopped,
}

impl Replica {
    fn lease_ms(&self) -> i64 {
        self.lease_period.as_millis() as i64
    }

    /// The row of a turn whose agent starts here and now. Its deadline counts from its first start.
    fn started(&self, row: RunRow, token: i64) -> RunRow {
        let run_for_ms = self.limits.run_for.map(|time| time.as_millis() as i64);
        RunRow {
            phase: Phase::Running,
            lease_token: Some(token),
            replica_id: Some(self.id),
            deadline_in_ms: row.deadline_in_ms.or(run_for_ms),
            ..row
        }
    }

    /// A write that subscribers and webhooks hear of.
    fn write(&self, store: &SqlTaskStore, id: &str, op: Op) -> Write {
        let announce = match self.outbox {
            Some(_) => Announce::Register(self.agent_name.clone()),
            None => Announce::Wake,
        };
        let replica = Some(self.name.clone());
        Write { keep_events: true, announce, replica, ..store.write(id, op) }
    }

    /// Spares the task's webhooks the wait for the outbox's next search.
    fn poke(&self, task_id: &str) {
        self.outbox.iter().for_each(|outbox| outbox.poke(task_id));
    }

    /// The outbox, if runs and cancels wait for its deliveries.
    fn strict_outbox(&self) -> Option<&Outbox> {
        self.outbox.as_ref().filter(|outbox| outbox.fails_on_error)
    }

    fn has_reached(&self, stage: Stage) -> bool {
        *self.stage.borrow() >= stage
    }

    fn reaches(&self, stage: Stage) -> impl Future<Output = ()> + Send + use<> {
        let mut now = self.stage.subscribe();
        async move {
            // A handler that is dropped without a shutdown leaves its streams open.
            if now.wait_for(|now| *now >= stage).await.is_err() {
                std::future::pending().await
            }
        }
    }
}

fn shutting_down() -> A2AError {
    A2AError::internal("The server is shutting down; try again")
}
