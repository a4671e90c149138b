//! Why a request failed, and what kind of failure that is.

use std::error::Error;
use std::time::{Duration, SystemTime};

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::guard::PrivateAddress;

/// A longer `Retry-After` counts as this long, since all who share the origin wait for it.
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum FailureKind {
    /// The receiver will not take this payload, but may take the next.
    Refused,
    /// The receiver wants nothing more, ever.
    Gone,
    /// The receiver wants its origin left alone for this long.
    Throttled(Duration),
    TimedOut,
    /// It was cut short, to make room for a request to another origin.
    Cut,
    /// The address guard has stopped it. A name's addresses may change, and an address in a URL cannot.
    Blocked {
        for_good: bool,
    },
    Other,
}

/// Its text is logged and stored, so it holds no header, and nothing of the URL but perhaps its host.
#[derive(Debug)]
pub(super) struct RequestFailure {
    pub kind: FailureKind,
    /// The receiver's answer, if it gave one.
    pub status: Option<u16>,
    pub text: String,
}

impl RequestFailure {
    pub fn new(kind: FailureKind, text: impl ToString) -> Self {
        Self { kind, status: None, text: text.to_string() }
    }

    /// For any answer but 2xx.
    pub fn of_answer(status: StatusCode, headers: &HeaderMap) -> Self {
        let (kind, advice) = match status.as_u16() {
            300..400 => (
                FailureKind::Other,
                "; only a 307 or a 308 within the origin is followed, 5 times at most",
            ),
            400 | 413 | 415 | 422 => (FailureKind::Refused, ""),
            410 => (FailureKind::Gone, ""),
            429 | 503 => {
                (retry_after(headers).map_or(FailureKind::Other, FailureKind::Throttled), "")
            }
            _ => (FailureKind::Other, ""),
        };
        Self {
            kind,
            status: Some(status.as_u16()),
            text: format!("the receiver answered {status}{advice}"),
        }
    }

    /// Only the innermost cause is quoted, since the outermost holds the URL.
    pub fn of_error(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some::<&dyn Error>(&error), |it| (*it).source());
        match causes.last().unwrap_or(&error) {
            cause if cause.is::<PrivateAddress>() => {
                Self::new(FailureKind::Blocked { for_good: false }, cause)
            }
            cause if error.is_timeout() => Self::new(FailureKind::TimedOut, cause),
            cause if error.is_connect() => {
                Self::new(FailureKind::Other, format_args!("could not connect: {cause}"))
            }
            cause => Self::new(FailureKind::Other, format_args!("the request failed: {cause}")),
        }
    }

    /// Its label in the metrics.
    pub fn outcome(&self) -> &'static str {
        match self.kind {
            FailureKind::Refused => "refused",
            FailureKind::Gone => "gone",
            FailureKind::Throttled(_) => "throttled",
            FailureKind::TimedOut | FailureKind::Cut => "timed-out",
            FailureKind::Blocked { .. } => "blocked",
            FailureKind::Other => "failed",
        }
    }
}

/// The header holds a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let pause = match text.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
        }
        _ => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()?,
    };
    Some(pause.min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::FailureKind::*;
    use super::*;

    #[test]
    fn only_a_429_or_a_503_with_a_time_to_come_pauses_an_origin() {
        let paused = |ms| Throttled(Duration::from_millis(ms));
        for (status, header, expected) in [
            (429, "120", paused(120_000)),
            (503, "1.5", paused(1500)),
            (429, "1e400", paused(3_600_000)),
            (429, "Fri, 31 Dec 9999 23:59:59 GMT", paused(3_600_000)),
            (429, "Sun, 06 Nov 1994 08:49:37 GMT", Other),
            (429, "0", Other),
            (429, "-5", Other),
            (429, "NaN", Other),
            (503, "soon", Other),
            (500, "120", Other),
            (413, "120", Refused),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, header.parse().unwrap())]);
            let failure =
                RequestFailure::of_answer(StatusCode::from_u16(status).unwrap(), &headers);
            assert_eq!((failure.kind, failure.status), (expected, Some(status)), "{header}");
        }
    }
}
