//! The same requests and agent scripts go to the SDK's handler and to ours. All that a client or
//! the executor can see must be equal, but for each [`Difference`].
//!
//! `cases` generates them, `puppet` is the agent, and `side` plays a case on one handler.

mod cases;
mod puppet;
mod side;

use a2a::TaskState::*;
use proptest::prelude::Strategy;

use self::cases::{Act, Mode, Request, Step, Target};
use self::side::{Push, Side};
use crate::support::*;

on_both!(
    the_handler_answers_as_the_sdks_does,
    with_push_notifications_on_it_answers_as_the_sdks_does,
    each_listed_difference_is_real,
);

/// Where ours differs on purpose. The SDK's side is made to do the same, at the one place that
/// names the difference, so the rest of each case is still compared in full.
///
/// Where ours follows the specification in ways that the SDK's side cannot be made to, `cases` generates
/// nothing, and `specification.rs` has the tests. A subscriber is compared only up to its snapshot.
/// `subscribe.rs` tests what follows.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Difference {
    /// The SDK stores an answer only with the agent's first status, chunk or task.
    AnAnswerIsStoredAtOnce,
    /// It joins the history, and completes a new task. The SDK leaves the task as it was.
    ABareReplyIsStored,
    /// It is an invalid agent response. The SDK applies it.
    AnEventForAnotherTaskIsRefused,
    /// The SDK leaves a SUBMITTED task that never runs.
    ARefusedPushConfigLeavesNoTask,
    /// The SDK lets the agent run on to its next event.
    ACancelDropsTheAgent,
    /// What the executor's `cancel` then emits is stored, but open streams have already ended.
    ACancelEndsStreamsAtOnce,
    /// The SDK's opens with the agent's first event. Here, ours is made to do the same.
    AStreamOpensWithTheTask,
    /// The SDK's status says "Internal error". Here, ours is made to do the same.
    AFailureHasAReason,
}

use Difference::*;

const DIFFERENCES: [Difference; 8] = [
    AnAnswerIsStoredAtOnce,
    ABareReplyIsStored,
    AnEventForAnotherTaskIsRefused,
    ARefusedPushConfigLeavesNoTask,
    ACancelDropsTheAgent,
    ACancelEndsStreamsAtOnce,
    AStreamOpensWithTheTask,
    AFailureHasAReason,
];

impl Difference {
    /// A case that shows this difference.
    fn example(self) -> Vec<Step> {
        let send = |target, script: &[Act]| Request::plain(target, Mode::Streaming, script);
        let new = |script| Step::Send(send(Target::New, script));
        let cancel = |script| Step::Cancel { target: Target::Current, has_metadata: false, script };
        match self {
            AnAnswerIsStoredAtOnce => {
                vec![new(&[Act::status(Working)]), Step::Send(send(Target::Current, &[]))]
            }
            ABareReplyIsStored => vec![new(&[Act::Reply])],
            AnEventForAnotherTaskIsRefused => vec![new(&[Act::Stray])],
            ARefusedPushConfigLeavesNoTask => {
                vec![Step::Send(Request { has_push_config: true, ..send(Target::New, &[]) })]
            }
            ACancelDropsTheAgent => vec![new(&[Act::Pause]), cancel(vec![])],
            ACancelEndsStreamsAtOnce => {
                vec![
                    new(&[Act::Pause]),
                    cancel(vec![Act::Chunk {
                        artifact_id: 0,
                        append: None,
                        parts: 1,
                        metadata_key: None,
                    }]),
                ]
            }
            AStreamOpensWithTheTask => vec![new(&[Act::status(Completed)])],
            AFailureHasAReason => vec![new(&[Act::Fail])],
        }
    }
}

async fn assert_equal(sdk: &Side, ours: &Side, case: &[Step]) {
    let expected = sdk.play(case, &DIFFERENCES).await;
    let actual = ours.play(case, &DIFFERENCES).await;
    for (expected, actual) in expected.iter().zip(&actual) {
        assert!(expected == actual, "\n SDK: {expected}\nours: {actual}");
    }
    assert_eq!(expected.len(), actual.len());
}

async fn compare(db: &Db, push: Push, count: u64, cases: impl Strategy<Value = Vec<Step>>) {
    let store = db.store().await;
    let (sdk, ours) = (Side::sdk(push).await, Side::ours(push, store.clone()).await);
    arbitrary::check(count, cases, async |case| assert_equal(&sdk, &ours, &case).await);
    assert_verifies(&store).await;
}

async fn the_handler_answers_as_the_sdks_does(db: &Db) {
    compare(db, Push::Off, 100, cases::case(0.05)).await;
}

async fn with_push_notifications_on_it_answers_as_the_sdks_does(db: &Db) {
    compare(db, Push::On, 40, cases::case(0.7)).await;
}

async fn each_listed_difference_is_real(db: &Db) {
    let (sdk, ours) = (Side::sdk(Push::Off).await, Side::ours(Push::Off, db.store().await).await);
    for difference in DIFFERENCES {
        let case = difference.example();
        assert_equal(&sdk, &ours, &case).await;
        let others = Vec::from_iter(DIFFERENCES.into_iter().filter(|it| *it != difference));
        assert_ne!(
            sdk.play(&case, &others).await,
            ours.play(&case, &others).await,
            "{difference:?}"
        );
    }
}
