//! Expressions on jobs that both queries and SQLite's writes use. `a2a_apply_v3` has Postgres's writes.

use crate::db::Dialect;

/// Whether a queued job is of a task that has not begun, as opposed to one that has woken or been answered.
pub(in crate::db) const IS_NEW: &str = "(attempt = 0 OR is_new_message)";

/// The round of a `job` that joins the queue, which is served in order of round.
///
/// An owner's next run goes in the next even round after their last. An owner who has none goes in the
/// next odd round after the one being served. So a newcomer waits for one round, and no stream of newcomers
/// can keep a round from ending. An owner's new tasks and those that go on are counted apart, so that a run
/// which wakes does not wait for its owner's whole backlog. The round -1 is for interrupted runs.
pub(in crate::db) fn next_round(dialect: Dialect, job: &str) -> String {
    let in_queue =
        format!("agent = {job}.agent AND coalesce(replica_id, 0) = coalesce({job}.replica_id, 0)");
    let floor = highest_floor(dialect, &format!("{job}.agent AND {job}.replica_id IS NULL"));
    format!(
        "coalesce((SELECT (round | 1) + 1 FROM a2a_jobs WHERE {in_queue} AND owner = {job}.owner \
         AND {IS_NEW} = {job}.is_new AND round >= {floor} ORDER BY round DESC LIMIT 1), \
         (SELECT (round + 1) | 1 FROM a2a_jobs WHERE {in_queue} AND state = 'queued' \
         AND coalesce(round, -2) >= {floor} ORDER BY coalesce(round, -2) LIMIT 1), {floor})"
    )
}

/// The lowest round for a run that joins an agent's shared queue. See `runs/floor.rs`.
pub(in crate::db) fn highest_floor(dialect: Dialect, agent: &str) -> String {
    let highest =
        format!("(SELECT coalesce(max(queue_floor), 0) FROM a2a_heartbeats WHERE agent = {agent})");
    dialect.pick("0".to_owned(), highest)
}

/// The place of the last queued run in the context of `job`. A place is a time, made later if need be
/// so that a context's order does not depend on replicas' clocks.
pub(in crate::db) fn last_place(job: &str) -> String {
    format!(
        "(SELECT place FROM a2a_jobs WHERE agent = {job}.agent AND owner = {job}.owner \
         AND context_id = {job}.context_id AND place IS NOT NULL ORDER BY place DESC LIMIT 1)"
    )
}

/// A column of the first signal that has the name which the job `r` names, and is not consumed.
pub(in crate::db) fn first_signal(column: &str) -> String {
    format!(
        "(SELECT {column} FROM a2a_signals WHERE task_id = r.task_id AND name = r.signal \
         AND payload IS NOT NULL ORDER BY name, position LIMIT 1)"
    )
}
