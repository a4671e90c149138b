//! A scope as the parameters of a fixed statement.

use crate::db::Arg;
use crate::model::scope::Among;

/// Whether `column` is among those that [`args`] has bound to `$first` and the parameter after it.
pub(super) fn is_among(column: &str, first: usize) -> String {
    let name = format!("${}", first + 1);
    format!(
        "CASE CAST(${first} AS BIGINT) WHEN 0 THEN true WHEN 1 THEN {column} IS NULL \
         WHEN 2 THEN {column} = {name} ELSE coalesce({column}, {name}) = {name} END"
    )
}

pub(super) fn args(among: &Among) -> [Arg<'_>; 2] {
    let case = match among {
        Among::Any => 0,
        Among::Nobody => 1,
        Among::One(_) => 2,
        Among::OneOrNobody(_) => 3,
    };
    [Arg::Int(case), Arg::Text(among.name().unwrap_or_default())]
}
