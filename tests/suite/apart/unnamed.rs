//! Two different agents that both lack a name.

use a2a::TaskState::*;
use a2a_server::RequestHandler;
use a2a_sql_store::{ReplicaHandler, ReplicaHandlerBuilder, ResumeOptions};

use super::*;
use crate::resuming::server::*;
use crate::support::agent::Scripted;

on_both!(
    the_newcomer_alone_stands_back_until_the_other_type_has_gone,
    unfinished_runs_keep_another_type_out_until_it_adopts_them,
    of_two_types_that_start_together_one_works,
);

async fn scripted(db: &Db) -> ReplicaHandlerBuilder {
    ReplicaHandler::builder(Scripted, db.store().await).resume(ResumeOptions::new())
}

async fn assert_stands_back(handler: &ReplicaHandler) {
    let unhealthy = handler.health().await.unwrap_err();
    assert_mentions(&unhealthy, "Puppet");
    let refusal = handler.send_message(&Default::default(), say("hello")).await.unwrap_err();
    for way_out in ["give each agent a name", "agent_name(\"\")"] {
        assert_mentions(&unhealthy, way_out);
        assert_mentions(&refusal, way_out);
    }
}

async fn the_newcomer_alone_stands_back_until_the_other_type_has_gone(db: &Db) {
    let mut first = Server::with(db, |it| it.max_runs(1)).await;
    let (asked, running) = (first.ask().await, first.work("running").await);
    let queued = first.queue(say("queued")).await.unwrap();

    let newcomer = scripted(db).await.build();
    assert_stands_back(&newcomer).await;
    let cancel = from_json(json!({"id": running.id()}));
    newcomer.cancel_task(&Default::default(), cancel).await.unwrap_err();
    first.handler.health().await.unwrap();
    running.complete().await;
    let call = first.next_call().await;
    assert_eq!(call.id(), queued.id);
    call.complete().await;
    assert_stands_back(&newcomer).await;

    // A wait for input does not count.
    first.shut_down().await;
    eventually("it is let in", async || newcomer.health().await.is_ok()).await;
    newcomer.send_message(&Default::default(), answer(&asked, "yes")).await.unwrap();
    assert_eq!(first.task(&asked).await.status.state, Completed);
}

async fn unfinished_runs_keep_another_type_out_until_it_adopts_them(db: &Db) {
    let mut old = Server::start(db).await;
    let call = old.work("words").await;
    old.shut_down().await;

    let renamed = scripted(db).await.lease(SHORT_LEASE / 8).build();
    let without_resuming = scripted(db).await.resume(None).lease(SHORT_LEASE / 8).build();
    assert_stands_back(&renamed).await;
    assert_stands_back(&without_resuming).await;
    pause(1000).await;
    assert_eq!(old.task(call.id()).await.status.state, Working);
    without_resuming.shutdown(Default::default()).await;

    let adopting = scripted(db).await.agent_name("").build();
    assert_eq!(old.ending(call.id()).await, Completed);
    adopting.health().await.unwrap();
    eventually("it is let in", async || renamed.health().await.is_ok()).await;
}

async fn of_two_types_that_start_together_one_works(db: &Db) {
    let (store, other) = (db.store().await, scripted(db).await);
    let (other, puppet) = (other.build(), Server::on(store, |it| it).await);
    let healths = [other.health().await, puppet.handler.health().await];
    assert_eq!(healths.iter().filter(|it| it.is_ok()).count(), 1, "{healths:?}");
}
