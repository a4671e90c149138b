//! The turn that gets an answer can read the state of the turn that asked.

use a2a::TaskState::*;

use super::*;
use crate::support::wire::*;

on_both!(
    an_answer_gets_the_last_checkpoint_of_the_turn_that_asked,
    without_resuming_an_answer_is_told_that_no_state_was_kept
);

fn states(call: &Call) -> (Option<String>, Option<String>) {
    (call.checkpoint(), call.run.previous_checkpoint().unwrap())
}

async fn ask(server: &Server, call: Call) {
    call.step(Step::question("Sure?")).await;
    let id = call.id().to_owned();
    drop(call);
    eventually("the turn ends", async || run_of(&server.store, &id).await.is_none()).await;
}

async fn an_answer_gets_the_last_checkpoint_of_the_turn_that_asked(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    let (id, secret) = (call.id().to_owned(), Some("secret".to_owned()));
    assert_eq!(states(&call), (None, None));
    call.save("secret").await;
    ask(&server, call).await;

    // A turn that saves nothing passes on what it was given.
    let (call, _) = server.send(answer(&id, "pardon?")).await;
    assert_eq!(states(&call), (None, secret.clone()));
    ask(&server, call).await;
    let (call, _) = server.send(answer(&id, "yes")).await;
    assert_eq!(states(&call), (None, secret.clone()));
    assert!(!exactly(&server.client.get(&id).await.unwrap()).contains("secret"));

    server.put_to_sleep(&call, Step::sleep(WEEK, &"own")).await;
    let call = server.wake(&id).await;
    assert_eq!(states(&call), (Some("own".to_owned()), secret));
    ask(&server, call).await;
    let (call, _) = server.send(answer(&id, "again")).await;
    assert_eq!(states(&call), (None, Some("own".to_owned())));
    call.complete().await;
    assert_eq!((server.ending(&id).await, db.rows_in("a2a_jobs").await), (Completed, 0));
}

async fn without_resuming_an_answer_is_told_that_no_state_was_kept(db: &Db) {
    let mut server = Server::with(db, |it| it.resume(None)).await;
    let call = server.work("hello").await;
    let id = call.id().to_owned();
    assert_eq!(states(&call), (None, None));
    ask(&server, call).await;
    let (call, _) = server.send(answer(&id, "yes")).await;
    assert_mentions(
        call.run.previous_checkpoint::<String>().unwrap_err().message,
        "resuming is off",
    );
}
