//! Remembers what each caller last saw of a task, so that its next update undoes nobody's edit.
//!
//! The SDK's `update` is a *plain update*: it gives a whole task, and does not say which version it
//! was made from. An *edit* is a write that is made from the stored task, such as `append_message`. A
//! plain update that is stored as given would erase any edit since its caller last looked. So we note
//! each task that a caller writes or reads, as that caller's *base*. `model/merge.rs` compares the base,
//! the given task and the stored one, and keeps the edits. Of two plain updates, the last still wins.
//!
//! A base is an *outline*, which has hashes and no text. So it is small, and no erased text stays in
//! memory here.

use std::sync::Arc;
use std::thread::ThreadId;

use a2a::Task;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::model::merge::{Base, Merged, Sighting};
use crate::model::outline::{Difference, Outline};
use crate::model::row::Stamp;

/// How much memory each [`Tier`] may use.
const TIER_BYTES: [usize; 2] = [32 << 20, 2 << 20];

/// For each task, this many writers are remembered, and as many readers.
const CALLERS_PER_TASK: usize = 64;

/// How much memory the outlines of one task's older reads may use.
const OLD_READS_BYTES: usize = 16 << 10;

/// What one task costs beside its id, its callers and their outlines.
const ENTRY_BYTES: usize = 256;

/// One clone of the store, in one Tokio task.
///
/// The Tokio task alone would not tell callers apart. The SDK polls the agent in the same Tokio task
/// that makes its own updates, and what the agent reads must not count as seen by the SDK.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Caller {
    /// Tells this clone from the others.
    handle: u64,
    /// A future that is run by `block_on` has a thread, and no Tokio task.
    context: Result<tokio::task::Id, ThreadId>,
}

impl Caller {
    pub fn current(handle: u64) -> Self {
        Self { handle, context: tokio::task::try_id().ok_or_else(|| std::thread::current().id()) }
    }
}

/// Each tier has its own memory, so that listing many tasks cannot push out a running one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tier {
    /// Open tasks that were written or read through the SDK's `TaskStore` trait.
    Open,
    Other,
}

#[derive(Default)]
pub(crate) struct Bases(Mutex<[Shelf; 2]>);

/// The tasks of one tier.
#[derive(Default)]
struct Shelf {
    /// The least recently used comes first.
    tasks: LinkedHashMap<String, TaskBases>,
    bytes: usize,
}

struct TaskBases {
    /// The stored task, as this process last saw it.
    latest: Sighting,
    /// The oldest comes first.
    copies: Vec<SeenTask>,
    /// Callers whose update has just found the task gone, and the digest of what each gave.
    missed: Vec<(Caller, u64)>,
    weight: usize,
}

/// The task as one caller has it.
struct SeenTask {
    caller: Caller,
    obtained: Obtained,
    outline: Arc<Outline>,
    /// What edits have changed since, which this copy lacks.
    edits: Option<Arc<Difference>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Obtained {
    /// The caller wrote it.
    Given,
    Read,
    /// The caller read it without its artifacts, or with a shortened history.
    PartialRead,
}

impl Bases {
    /// The base that the caller's update, `given`, was made from. `None` if the task is not known.
    pub fn find(&self, id: &str, caller: Caller, given: &Outline) -> Option<Base> {
        let mut candidates = {
            let shelves = self.0.lock();
            shelves.iter().find_map(|shelf| shelf.tasks.get(id))?.candidates(caller)
        };
        if candidates.len() == 1 {
            return candidates.pop();
        }
        // The newest copy may be some client's later read, so we take the one most like the update.
        candidates.into_iter().min_by_key(|base| Difference::between(&base.outline, given).size())
    }

    pub fn note_read(&self, caller: Caller, task: &Task, stamp: Stamp, tier: Tier) {
        let outline = Arc::new(Outline::of(task));
        self.with_entry(task, tier, Sighting { outline, stamp }, |entry, seen| {
            entry.observe(seen.clone());
            // Readers of one version share an outline.
            let outline =
                if entry.latest.stamp == stamp { &entry.latest.outline } else { &seen.outline };
            entry.add(SeenTask {
                caller,
                obtained: Obtained::Read,
                outline: outline.clone(),
                edits: None,
            });
            entry.thin_reads();
        });
    }

    /// For a read that left out artifacts or messages. It is noted only if the task is known.
    pub fn note_partial_read(&self, caller: Caller, task: &Task) {
        for shelf in self.0.lock().iter_mut() {
            if let Some(mut entry) = shelf.take(&task.id) {
                let outline = Arc::new(Outline::of(task));
                entry.1.add(SeenTask {
                    caller,
                    obtained: Obtained::PartialRead,
                    outline,
                    edits: None,
                });
                shelf.put(entry);
            }
        }
    }

    /// Notes a write. `stored` is the result, which differs from `given` if edits were `merged` in.
    pub fn note_given(
        &self,
        caller: Caller,
        given: Arc<Outline>,
        merged: Option<Merged>,
        (stored, stamp): (&Task, Stamp),
        tier: Tier,
    ) {
        let (found, edits) = merged.map(|it| (it.found, it.edits)).unzip();
        let edits = edits.flatten();
        let outline = if edits.is_some() { Outline::of(stored).into() } else { given.clone() };
        self.with_entry(stored, tier, Sighting { outline, stamp }, |entry, seen| {
            found.into_iter().chain([seen]).for_each(|sighting| entry.observe(sighting));
            entry.add(SeenTask { caller, obtained: Obtained::Given, outline: given, edits });
        });
    }

    /// Notes that an update has found no such task. It is noted only if the task is known.
    pub fn note_missed(&self, id: &str, caller: Caller, given: &Outline) {
        if let Some(entry) = self.0.lock().iter_mut().find_map(|shelf| shelf.tasks.get_mut(id)) {
            entry.missed.retain(|(earlier, _)| *earlier != caller);
            entry.missed.insert(0, (caller, given.digest()));
            entry.missed.truncate(CALLERS_PER_TASK);
        }
    }

    /// Whether `caller` is creating the very task that its last update found deleted, as the SDK's
    /// handler does. That create is refused, since it would bring a deleted task back. The note is
    /// removed here, so a later create is allowed.
    pub fn take_missed(&self, id: &str, caller: Caller, given: &Outline) -> bool {
        self.0.lock().iter_mut().find_map(|shelf| shelf.tasks.get_mut(id)).is_some_and(|entry| {
            let own = entry.missed.extract_if(.., |(earlier, _)| *earlier == caller).next();
            own.is_some_and(|(_, digest)| digest == given.digest())
        })
    }

    fn with_entry(
        &self,
        task: &Task,
        tier: Tier,
        seen: Sighting,
        change: impl FnOnce(&mut TaskBases, Sighting),
    ) {
        let [running, other] = &mut *self.0.lock();
        let known = running.take(&task.id);
        let is_open = !task.status.state.is_terminal() && (known.is_some() || tier == Tier::Open);
        let (id, mut entry) = known.or_else(|| other.take(&task.id)).unwrap_or_else(|| {
            let (copies, missed) = (Vec::with_capacity(2), Vec::new());
            (task.id.clone(), TaskBases { latest: seen.clone(), copies, missed, weight: 0 })
        });
        change(&mut entry, seen);
        let (shelf, tier) = if is_open { (running, Tier::Open) } else { (other, Tier::Other) };
        shelf.put((id, entry));
        // The newest entry stays, however large it is.
        while shelf.bytes > TIER_BYTES[tier as usize]
            && shelf.tasks.len() > 1
            && let Some((_, oldest)) = shelf.tasks.pop_front()
        {
            shelf.bytes -= oldest.weight;
        }
    }
}

impl Shelf {
    fn take(&mut self, id: &str) -> Option<(String, TaskBases)> {
        self.tasks.remove_entry(id).inspect(|(_, entry)| self.bytes -= entry.weight)
    }

    fn put(&mut self, (id, mut entry): (String, TaskBases)) {
        let distinct = entry.copies.chunk_by(|a, b| Arc::ptr_eq(&a.outline, &b.outline));
        let edits = entry.copies.iter().flat_map(|copy| &copy.edits);
        entry.weight = ENTRY_BYTES
            + id.len()
            + entry.copies.capacity() * size_of::<SeenTask>()
            + distinct.map(|same| same[0].outline.weight).sum::<usize>()
            + edits.map(|edits| edits.weight()).sum::<usize>();
        self.bytes += entry.weight;
        self.tasks.insert(id, entry);
    }
}

impl TaskBases {
    /// The copies that the caller's update may have been made from: its own or, if it has none, those
    /// of the most similar callers. The SDK creates a task in one Tokio task, and then updates it from
    /// another through the same clone of the store.
    fn candidates(&self, caller: Caller) -> Vec<Base> {
        let closeness = |copy: &SeenTask| {
            let is_same_clone = copy.caller.handle == caller.handle;
            (is_same_clone, copy.caller.context == caller.context)
        };
        let closest = self.copies.iter().map(closeness).max();
        let copies = self.copies.iter().filter(|copy| Some(closeness(copy)) == closest);
        let mut bases = Vec::from_iter(copies.map(|copy| Base {
            outline: copy.outline.clone(),
            edits: copy.edits.clone(),
            latest: self.latest.clone(),
        }));
        // One Tokio task's calls come in order, so its last copy is the one that it has.
        if closest.is_some_and(|(_, is_same_tokio_task)| is_same_tokio_task) {
            bases.drain(..bases.len() - 1);
        }
        bases.dedup_by(|a, b| Arc::ptr_eq(&a.outline, &b.outline));
        bases
    }

    /// Takes a new look at the stored task. If it has been edited, each copy is marked as lacking that.
    ///
    /// Reads can arrive here out of order. A read from before an edit looks like the opposite edit,
    /// and the two cancel out. The next look at the task then finds the edit again.
    fn observe(&mut self, seen: Sighting) {
        if seen.stamp.is_edited_since(self.latest.stamp) {
            let edits = Difference::between(&self.latest.outline, &seen.outline);
            for copy in &mut self.copies {
                Arc::make_mut(copy.edits.get_or_insert_default()).extend(&edits);
            }
        } else if seen.stamp.is_no_later_than(self.latest.stamp) {
            return;
        }
        self.latest = seen;
    }

    fn add(&mut self, copy: SeenTask) {
        // After a write, the caller has only what it wrote. After a read, it may still update from an
        // earlier copy: the SDK reads a task for a client while its agent goes on from the one before.
        // So a read keeps what the caller last wrote, and any earlier read that lacks an edit.
        let is_given = copy.obtained == Obtained::Given;
        self.copies.retain(|old| {
            old.caller != copy.caller
                || (!is_given && (old.obtained == Obtained::Given || old.edits.is_some()))
        });
        let is_alike =
            |(_, old): &(usize, &SeenTask)| (old.obtained == Obtained::Given) == is_given;
        let alike = || self.copies.iter().enumerate().filter(is_alike);
        if alike().count() >= CALLERS_PER_TASK {
            // It is best to drop a copy that another caller also has, since it can still be found.
            let is_shared = |(at, old): &(usize, &SeenTask)| {
                self.copies[at + 1..].iter().any(|later| {
                    later.caller.handle == old.caller.handle
                        && Arc::ptr_eq(&later.outline, &old.outline)
                })
            };
            let victim = alike().find(is_shared).or(alike().next()).map_or(0, |(at, _)| at);
            self.copies.remove(victim);
        }
        self.copies.push(copy);
    }

    /// Saves memory when many clients poll a streaming task and each sees a different version. An old
    /// read that lacks no edit is given a later read's outline. The merge comes out the same, since
    /// the two differ only by plain updates.
    fn thin_reads(&mut self) {
        let reads = self.copies.iter_mut().rev();
        let mut reads =
            reads.filter(|copy| copy.obtained == Obtained::Read && copy.edits.is_none());
        let Some(mut later) = reads.next() else {
            return;
        };
        let mut bytes = 0;
        for copy in reads {
            if !Arc::ptr_eq(&copy.outline, &later.outline) {
                bytes += copy.outline.weight;
                if bytes > OLD_READS_BYTES {
                    copy.outline = later.outline.clone();
                }
            }
            later = copy;
        }
    }
}

#[test]
fn memory_is_bounded_and_no_crowd_of_readers_displaces_a_running_task() {
    let task = |id: &str, text: usize| -> Task {
        let status = serde_json::json!({"state": "TASK_STATE_WORKING"});
        let task = serde_json::json!({"id": id, "contextId": text.to_string(), "status": status});
        serde_json::from_value(task).unwrap()
    };
    let stamp = |version: usize| Stamp { version: version as i64, ..Stamp::default() };
    let (bases, agent, running) = (Bases::default(), Caller::current(0), task("running", 0));
    let given = Arc::new(Outline::of(&running));
    bases.note_given(agent, given.clone(), None, (&running, stamp(0)), Tier::Open);
    for n in 1..20_000 {
        let reader = Caller::current(n as u64);
        bases.note_read(reader, &task(&n.to_string(), 0), stamp(0), Tier::Other);
        if n < 4 * CALLERS_PER_TASK {
            bases.note_read(reader, &task("running", n), stamp(n), Tier::Open);
        }
    }
    assert!(Arc::ptr_eq(&bases.find("running", agent, &given).unwrap().outline, &given));
    let [running, other] = &*bases.0.lock();
    assert_eq!(running.tasks["running"].copies.len(), CALLERS_PER_TASK + 1);
    assert!(other.bytes <= TIER_BYTES[Tier::Other as usize] && other.tasks.len() < 10_000);
}

#[test]
fn polling_a_long_stream_takes_little_memory() {
    let status = serde_json::json!({"state": "TASK_STATE_WORKING"});
    let artifacts = serde_json::json!([{"artifactId": "a", "parts": []}]);
    let task =
        serde_json::json!({"id": "t", "contextId": "c", "status": status, "artifacts": artifacts});
    let (bases, mut task): (_, Task) = (Bases::default(), serde_json::from_value(task).unwrap());
    for version in 1..=1000 {
        task.artifacts.as_mut().unwrap()[0].parts.push(a2a::Part::text("chunk"));
        let (given, stamp) = (Outline::of(&task).into(), Stamp { version, ..Stamp::default() });
        bases.note_given(Caller::current(0), given, None, (&task, stamp), Tier::Open);
        bases.note_read(Caller::current(version as u64), &task, stamp, Tier::Open);
    }
    let bytes = bases.0.lock()[Tier::Open as usize].bytes;
    assert!(bytes < 48 << 10, "{bytes}");
}
