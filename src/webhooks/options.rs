//! The settings that users give for sending webhooks.

use std::time::Duration;

use crate::options::LONGEST_WAIT;

const MOST_IN_FLIGHT: usize = 8192;

/// How a [`ReplicaHandler`](crate::ReplicaHandler) delivers webhooks. Give every replica of an
/// agent the same options.
///
/// ```
/// # use std::time::Duration;
/// let options = a2a_sql_store::WebhookOptions::new()
///     .status_only(true)
///     .retry_for(Duration::from_secs(3600));
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct WebhookOptions {
    pub(super) status_only: bool,
    pub(super) retry_for: Duration,
    pub(super) max_in_flight: usize,
    pub(super) max_in_flight_per_host: usize,
}

impl Default for WebhookOptions {
    fn default() -> Self {
        Self {
            status_only: false,
            retry_for: Duration::from_secs(24 * 60 * 60),
            max_in_flight: 256,
            max_in_flight_per_host: 32,
        }
    }
}

impl WebhookOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends changes of status, and an agent's bare message, but no artifacts. Default: off.
    pub fn status_only(mut self, status_only: bool) -> Self {
        self.status_only = status_only;
        self
    }

    /// How long a receiver may keep failing before its delivery is given up. Default: a day.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.retry_for = time.min(LONGEST_WAIT);
        self
    }

    /// How many requests this replica has open at once, from 1 to 8,192. Default: 256.
    ///
    /// Half are kept for the first request to each host, so that slow hosts cannot take them all.
    pub fn max_in_flight(mut self, requests: usize) -> Self {
        self.max_in_flight = requests.clamp(1, MOST_IN_FLIGHT);
        self
    }

    /// How many of them may go to one scheme, host and port. Default: 32.
    pub fn max_in_flight_per_host(mut self, requests: usize) -> Self {
        self.max_in_flight_per_host = requests.clamp(1, MOST_IN_FLIGHT);
        self
    }
}
