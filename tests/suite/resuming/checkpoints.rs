//! What is stored for a turn, who can see it, and when it goes.

use a2a::SendMessageRequest;
use a2a::TaskState::*;
use a2a_server::{RequestHandler, ServiceParams};
use a2a_sql_store::{ExportFormat, ResumeOptions, SqlTaskStore, Step};
use serde_json::json;

use super::puppet::Call;
use super::server::*;
use super::witness::Witness;
use crate::support::wire::*;
use crate::support::*;

on_both!(
    a_resumed_run_gets_its_request_and_only_the_allowed_headers,
    headers_too_large_to_store_refuse_the_message,
    a_checkpoint_over_the_limit_fails_the_task,
    a_checkpoint_that_would_not_read_back_fails_the_task_at_once,
    a_checkpoint_counts_toward_the_bytes_of_its_commit,
    a_checkpoint_reaches_no_client_and_goes_with_the_answer,
    a_checkpoint_of_another_type_is_an_error_that_does_not_quote_it,
);

async fn with_headers(store: SqlTaskStore) -> Server {
    let options = ResumeOptions::new().header("X-Trace");
    Server::on(store, |it| it.resume(options).owners(|_, _| Ok("ann".to_owned()))).await
}

fn header(name: &str, value: &str) -> (String, Vec<String>) {
    (name.to_owned(), vec![value.to_owned()])
}

/// Starts a run with two headers, and leaves it for another replica.
async fn leave_a_run(store: SqlTaskStore) -> Call {
    let mut server = with_headers(store).await;
    let params =
        ServiceParams::from([header("x-trace", "traced"), header("authorization", "secret")]);
    let (metadata, tenant) = (from_json(json!({"mood": "calm"})), Some("acme".to_owned()));
    let request = SendMessageRequest { metadata, tenant, ..say("hello") };
    drop(server.handler.send_streaming_message(&params, request).await.unwrap());
    let call = server.next_call().await;
    assert_eq!(call.context.service_params, params);
    server.shut_down().await;
    call
}

async fn stored_request(db: &Db) -> String {
    let join = db.pick(", a2a_job_requests", "");
    db.texts(&format!("SELECT headers || request FROM a2a_jobs{join}")).await.remove(0)
}

async fn a_resumed_run_gets_its_request_and_only_the_allowed_headers(db: &Db) {
    let first = leave_a_run(db.store().await).await.context;
    assert!(!stored_request(db).await.contains("secret"));

    let call = with_headers(db.store().await).await.next_call().await;
    let resumed = &call.context;
    assert_eq!(resumed.service_params, ServiceParams::from([header("x-trace", "traced")]));
    assert_eq!((&resumed.message, &resumed.context_id), (&first.message, &first.context_id));
    assert_eq!((&resumed.metadata, resumed.tenant.as_deref()), (&first.metadata, Some("acme")));
    assert_eq!(resumed.user.as_ref().unwrap().name, "ann");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_does_not_rewrite_a_large_request_on_sqlite() {
    let db = Db::sqlite();
    let mut server = with_headers(db.store().await).await;
    let request = say(&"x".repeat(1 << 20));
    drop(server.handler.send_streaming_message(&ServiceParams::new(), request).await.unwrap());
    let call = server.next_call().await;
    // While a reader is open, the log keeps all that is written.
    let mut reader = db.connection().await;
    sqlx::raw_sql("BEGIN; SELECT count(*) FROM a2a_tasks").execute(&mut reader).await.unwrap();
    let log_bytes = || std::fs::metadata(db.path("tasks.db-wal")).unwrap().len();
    let before = log_bytes();
    for length in 1..=20 {
        call.save(&"y".repeat(length)).await;
    }
    assert!(log_bytes() - before < 2 << 20, "{} bytes", log_bytes() - before);
}

async fn headers_too_large_to_store_refuse_the_message(db: &Db) {
    let server = with_headers(db.store().await).await;
    let params = ServiceParams::from([header("x-trace", &"x".repeat(64 << 10))]);
    let refusal = soon(server.handler.send_message(&params, say("hello"))).await.unwrap_err();
    assert_mentions(refusal.message, "64 KiB");
    db.assert_no_task_rows().await;
}

#[cfg(feature = "encryption")]
mod encrypted {
    use a2a_sql_store::{KeyRing, StoreOptions};

    use super::*;

    on_both!(headers_are_sealed, a_run_whose_key_stays_missing_never_fails);

    async fn with_key(db: &Db) -> SqlTaskStore {
        db.store_with(StoreOptions::new().keys(KeyRing::new("k", [1; 32]).unwrap())).await
    }

    async fn headers_are_sealed(db: &Db) {
        leave_a_run(with_key(db).await).await;
        assert!(!stored_request(db).await.contains("traced"));
        let call = with_headers(with_key(db).await).await.next_call().await;
        assert_eq!(call.context.service_params["x-trace"], ["traced"]);
    }

    async fn a_run_whose_key_stays_missing_never_fails(db: &Db) {
        let call = leave_a_run(with_key(db).await).await;
        let keyless = with_headers(db.store().await).await;
        let refused = "a2a_jobs WHERE refused_since_ms IS NOT NULL";
        eventually("it is put back", async || db.rows_in(refused).await == 1).await;
        db.execute("UPDATE a2a_jobs SET refused_since_ms = 1").await;
        let is_late =
            format!("{refused} AND run_at_ms > {}", chrono::Utc::now().timestamp_millis() + 20_000);
        eventually("and again after years", async || db.rows_in(&is_late).await == 1).await;
        assert!(keyless.is_uncalled());
        keyless.shut_down().await;
        db.execute("UPDATE a2a_jobs SET run_at_ms = NULL").await;
        assert_eq!(with_headers(with_key(db).await).await.next_call().await.id(), call.id());
    }
}

async fn a_checkpoint_over_the_limit_fails_the_task(db: &Db) {
    let mut server =
        Server::with(db, |it| it.resume(ResumeOptions::new().max_checkpoint_bytes(10))).await;
    let call = server.work("hello").await;
    call.save("12345678").await;
    assert!(!call.is_stopped());
    call.save("123456789").await;
    assert_eq!(server.failure(call.id()).await.unwrap(), "agent-error");
    assert!(call.is_stopped());
    assert_eq!(db.rows_in("a2a_jobs").await, 0);
}

async fn a_checkpoint_that_would_not_read_back_fails_the_task_at_once(db: &Db) {
    let mut server = Server::start(db).await;
    let deep = (0..128).fold(json!(0), |inner, _| json!([inner]));
    for (step, cause) in [
        (Step::checkpoint(&("best score", f64::NEG_INFINITY)), "holds NaN or infinity"),
        (Step::sleep(PATIENCE, &Some(f32::NAN)), "holds NaN or infinity"),
        (Step::wait_for("go", None, &deep), "is nested too deeply"),
    ] {
        let call = server.work("hello").await;
        call.step(step).await;
        assert_eq!(server.failure(call.id()).await.unwrap(), "agent-error");
        let record = server.store.record(call.id()).await.unwrap().unwrap();
        assert_mentions(record.last_error.unwrap(), cause);
    }
}

/// The same count bounds the write queue and each batch.
async fn a_checkpoint_counts_toward_the_bytes_of_its_commit(db: &Db) {
    let mut server = Server::start(db).await;
    let call = server.work("hello").await;
    let before = server.store.stats().bytes_written;
    call.save(&"x".repeat(100_000)).await;
    assert_eq!(server.store.stats().bytes_written - before, 100_002);
}

async fn a_checkpoint_reaches_no_client_and_goes_with_the_answer(db: &Db) {
    let mut server = Server::with(db, |it| it.await_input_for(60 * PATIENCE)).await;
    let (call, own) = server.send(say("hello")).await;
    let (id, mut witness) = (call.id().to_owned(), Witness::of(&server, call.id()).await);
    call.save("private").await;
    call.write("public").await;
    witness.sees("public").await;
    assert_eq!(db.texts("SELECT checkpoint FROM a2a_jobs").await, [r#""private""#]);
    assert!(!witness.webhook_has_heard("private"));
    assert!(!export(&server.store, ExportFormat::V1).await.contains("private"));

    call.status(InputRequired).await;
    drop(call);
    let seen = (rest(own).await, server.client.get(&id).await.unwrap());
    assert!(!exactly(&seen).contains("private"));
    assert_eq!(
        db.rows_in(db.pick("a2a_job_requests", "a2a_jobs WHERE request IS NOT NULL")).await,
        0
    );
    let (answered, _) = server.send(answer(&id, "again")).await;
    assert_eq!(answered.checkpoint(), None);
    assert_eq!(db.rows_in("a2a_jobs WHERE checkpoint IS NULL").await, 1);
}

async fn a_checkpoint_of_another_type_is_an_error_that_does_not_quote_it(db: &Db) {
    let mut old = Server::start(db).await;
    let call = old.work("hello").await;
    call.save("private").await;
    old.shut_down().await;
    let resumed = Server::start(db).await.next_call().await;
    let error = resumed.run.checkpoint::<u32>().unwrap_err();
    assert!(!format!("{error:?} {:?}", resumed.run).contains("private"));
}
