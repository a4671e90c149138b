//! Runs that one replica cannot read, and another can.

use a2a::TaskState::*;

use crate::resuming::puppet::Call;
use crate::resuming::server::*;
use crate::support::*;

on_both!(
    an_old_build_puts_back_a_checkpoint_that_it_cannot_read,
    another_error_still_fails_a_resumed_run
);

async fn hand_over(db: &Db) -> Call {
    let mut first = Server::start(db).await;
    let call = first.work("hello").await;
    call.write("a").await;
    call.save("new state").await;
    first.shut_down().await;
    call
}

/// What an agent does that expects a number where the checkpoint has a text.
async fn misread(call: Call) {
    assert!(call.run.checkpoint::<u32>().is_err());
    call.append("taken back").await;
    call.error().await;
}

async fn an_old_build_puts_back_a_checkpoint_that_it_cannot_read(db: &Db) {
    let id = hand_over(db).await.id().to_owned();
    let mut old = Server::start(db).await;
    for _ in 0..2 {
        misread(old.next_call().await).await;
    }
    old.shut_down().await;
    assert_eq!(old.task(&id).await.status.state, Working);

    let mut new = Server::start(db).await;
    let call = new.next_call().await;
    assert_eq!((call.checkpoint().as_deref(), call.run.attempt()), (Some("new state"), 1));
    call.complete().await;
    assert_eq!(new.client.wait_for_state(&id, Completed).await.chunks(), ["a"]);
}

async fn another_error_still_fails_a_resumed_run(db: &Db) {
    let id = hand_over(db).await.id().to_owned();
    let mut server = Server::start(db).await;
    let call = server.next_call().await;
    // An agent may try its new type first, and then its old one.
    assert!(call.run.checkpoint::<u32>().is_err() && call.checkpoint().is_some());
    call.error().await;
    assert_eq!(server.failure(&id).await.unwrap(), "agent-error");
}

#[cfg(feature = "encryption")]
mod with_keys {
    use a2a_server::{RequestHandler, ServiceParams};
    use a2a_sql_store::{KeyRing, ResumeOptions, StoreOptions};

    use super::*;

    on_both!(a_replica_that_lacks_the_key_puts_the_run_back);

    async fn a_replica_that_lacks_the_key_puts_the_run_back(db: &Db) {
        let with_key = async || {
            let store =
                db.store_with(StoreOptions::new().keys(KeyRing::new("k", [1; 32]).unwrap()));
            Server::on(store.await, |it| it.resume(ResumeOptions::new().header("trace"))).await
        };
        let params = ServiceParams::from([("trace".to_owned(), vec!["1".to_owned()])]);
        let mut first = with_key().await;
        drop(first.handler.send_streaming_message(&params, wire::say("hello")).await.unwrap());
        let call = first.next_call().await;
        first.shut_down().await;

        let keyless = Server::start(db).await;
        eventually("it is tried", async || keyless.store.stats().statements > 60).await;
        assert_eq!(keyless.task(call.id()).await.status.state, Submitted);
        let resumed = with_key().await.next_call().await;
        assert_eq!((&resumed.context.service_params, resumed.run.attempt()), (&params, 1));
        assert!(keyless.is_uncalled());
    }
}
