//! Asks the database whether claims still stand, before their deliveries make requests.
//!
//! Every delivery asks often. So the questions that come while one statement runs share the next.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::Result;
use crate::db::Database;
use crate::db::queries::deliveries::{self, Claimed};
use crate::model::delivery::DeliveryRow;

const QUESTIONS_PER_STATEMENT: usize = 256;

struct Question {
    row: Arc<DeliveryRow>,
    origin: i64,
    answer: oneshot::Sender<Option<Result<Claimed>>>,
}

/// Each claim has one question open at most, so they need no limit of their own.
pub(super) struct Checker(mpsc::UnboundedSender<Question>);

/// The database gave no answer.
pub(super) struct Unchecked;

impl Checker {
    /// Its background task ends when it is dropped.
    pub fn start(db: Arc<Database>) -> Self {
        let (questions, waiting) = mpsc::unbounded_channel();
        tokio::spawn(answer(db, waiting));
        Self(questions)
    }

    /// `None` once the config is gone, or the claim is lost.
    pub async fn check(
        &self,
        row: Arc<DeliveryRow>,
        origin: i64,
    ) -> Result<Option<Result<Claimed>>, Unchecked> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Question { row, origin, answer });
        answered.await.map_err(|_| Unchecked)
    }
}

async fn answer(db: Arc<Database>, mut waiting: mpsc::UnboundedReceiver<Question>) {
    let mut questions = Vec::new();
    while waiting.recv_many(&mut questions, QUESTIONS_PER_STATEMENT).await > 0 {
        let claims = Vec::from_iter(questions.iter().map(|it| (&*it.row, it.origin)));
        let answers = deliveries::claimed(&db, &claims).await.unwrap_or_else(|error| {
            if !db.is_closed() {
                tracing::warn!(%error, "the claims on webhooks could not be checked");
            }
            Vec::new()
        });
        questions
            .drain(..)
            .zip(answers)
            .for_each(|(question, answer)| _ = question.answer.send(answer));
    }
}
