//! Records the crate's metrics, through the `metrics` crate. Without that feature, these functions
//! do nothing.
//!
//! No label holds a task's id or an owner, since each value of a label costs a time series.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "metrics")]
use ::metrics::{
    Gauge, Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

use crate::model::run::JobState;

/// Registers the help text of each metric.
pub(crate) fn describe() {
    #[cfg(feature = "metrics")]
    {
        describe_histogram!("a2a_store_commit_seconds", Unit::Seconds, "Time taken by a commit");
        describe_histogram!("a2a_store_commit_writes", "Writes that shared a commit");
        describe_gauge!("a2a_store_runs", "Runs in this process, running or queued");
        describe_gauge!("a2a_store_parked_runs", "Runs in the database that wait for any replica");
        describe_counter!(
            "a2a_store_recoveries_total",
            "Runs of dead replicas that were dealt with"
        );
        describe_counter!(
            "a2a_store_webhook_requests_total",
            "Webhook requests, by how they ended"
        );
        describe_counter!("a2a_store_webhook_skips_total", "Payloads that receivers kept refusing");
        describe_gauge!("a2a_store_webhooks_owed", "Deliveries that are waiting or being sent");
        describe_gauge!("a2a_store_webhooks_given_up", "Deliveries that were given up");
        describe_gauge!(
            "a2a_store_webhooks_age_seconds",
            Unit::Seconds,
            "Age of the oldest owed delivery"
        );
    }
}

pub(crate) fn committed(time: Duration, writes: u64) {
    #[cfg(feature = "metrics")]
    {
        histogram!("a2a_store_commit_seconds").record(time);
        histogram!("a2a_store_commit_writes").record(writes as f64);
    }
}

/// Counts one run in the gauge of runs, until this is dropped.
pub(crate) struct RunGauge(#[cfg(feature = "metrics")] Gauge);

pub(crate) fn run(agent: &Arc<str>, state: JobState) -> RunGauge {
    RunGauge(
        #[cfg(feature = "metrics")]
        {
            let state = if state == JobState::Queued { "queued" } else { "running" };
            let runs = gauge!("a2a_store_runs", "agent" => agent.clone(), "state" => state);
            runs.increment(1);
            runs
        },
    )
}

impl Drop for RunGauge {
    fn drop(&mut self) {
        #[cfg(feature = "metrics")]
        self.0.decrement(1);
    }
}

pub(crate) fn queued(agent: &str, runs: u64) {
    #[cfg(feature = "metrics")]
    gauge!("a2a_store_parked_runs", "agent" => agent.to_owned()).set(runs as f64);
}

pub(crate) fn recovered(agent: &str, outcome: &'static str) {
    #[cfg(feature = "metrics")]
    counter!("a2a_store_recoveries_total", "agent" => agent.to_owned(), "outcome" => outcome)
        .increment(1);
}

pub(crate) fn webhook_request(agent: &str, outcome: &'static str) {
    #[cfg(feature = "metrics")]
    counter!("a2a_store_webhook_requests_total", "agent" => agent.to_owned(), "outcome" => outcome)
        .increment(1);
}

pub(crate) fn webhook_skip(agent: &str) {
    #[cfg(feature = "metrics")]
    counter!("a2a_store_webhook_skips_total", "agent" => agent.to_owned()).increment(1);
}

pub(crate) fn webhook_backlog(owed: u64, given_up: u64, age: Duration) {
    #[cfg(feature = "metrics")]
    {
        gauge!("a2a_store_webhooks_owed").set(owed as f64);
        gauge!("a2a_store_webhooks_given_up").set(given_up as f64);
        gauge!("a2a_store_webhooks_age_seconds").set(age);
    }
}
