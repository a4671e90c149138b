//! Reads the values of flags: times, states and pairs.

use std::time::{Duration, SystemTime};

use a2a::TaskState;
use chrono::{DateTime, NaiveDate, NaiveTime, Utc};

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|cause| format!("{cause}; write it as 90s, 15min, 2h, 30d or 6months"))
}

pub fn age(text: &str) -> Result<Duration, String> {
    refuse_bare_m(text).and_then(|()| duration(text))
}

/// An `m` could be minutes or months, unless hours come before it or seconds after it.
fn refuse_bare_m(text: &str) -> Result<(), String> {
    let words =
        |is_in: fn(&char) -> bool| text.split(move |c| !is_in(&c)).filter(|it| !it.is_empty());
    let units = Vec::from_iter(words(char::is_ascii_alphabetic));
    let numbers = words(|c| c.is_ascii_digit() || *c == '.');
    for (at, (unit, number)) in units.iter().zip(numbers).enumerate() {
        let is_on_a_clock = (at > 0 && units[at - 1].starts_with('h'))
            || units.get(at + 1).is_some_and(|next| next.starts_with('s'));
        if *unit == "M" || (*unit == "m" && !is_on_a_clock) {
            return Err(format!(
                "{number}{unit} is ambiguous; write {number}min or {number}months"
            ));
        }
    }
    Ok(())
}

/// A time, or how long ago.
pub fn when(text: &str) -> Result<DateTime<Utc>, String> {
    refuse_bare_m(text)?;
    let ago =
        || Utc::now().checked_sub_signed(chrono::Duration::from_std(duration(text).ok()?).ok()?);
    let time = ago().or_else(|| time(text).ok());
    time.ok_or_else(|| "write it as 2h, 2026-03-01 or 2026-03-01T09:00:00Z".to_owned())
}

pub fn from_now(text: &str) -> Result<DateTime<Utc>, String> {
    let delay = chrono::Duration::from_std(age(text)?).ok();
    delay
        .and_then(|delay| Utc::now().checked_add_signed(delay))
        .ok_or_else(|| "it is too long".to_owned())
}

pub fn time(text: &str) -> Result<DateTime<Utc>, String> {
    let zoned = DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc());
    let unzoned = || humantime::parse_rfc3339_weak(text).ok().map(SystemTime::into);
    let day = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc());
    let time = zoned.or_else(unzoned).or_else(day);
    time.ok_or_else(|| "write it as 2026-03-01 or 2026-03-01T09:00:00Z".to_owned())
}

pub fn state(text: &str) -> Result<TaskState, String> {
    let name = text.to_uppercase().replace('-', "_").replace("CANCELLED", "CANCELED");
    let name = format!("TASK_STATE_{}", name.trim_start_matches("TASK_STATE_"));
    serde_json::from_value(name.into()).map_err(|_| {
        "the states are submitted, working, input-required, auth-required, completed, failed, \
         canceled, rejected and unspecified"
            .to_owned()
    })
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
