//! Keeping edits under a plain update, whose caller gives a whole task and may not have seen them.
//!
//! Three versions meet: the *base*, which the caller last gave or read, the *given* task and the
//! *stored* one. A piece comes from the stored task if an edit changed it and the caller did not
//! change it to something else. Every other piece is as given.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use a2a::{Artifact, Task};

use super::outline::{ArtifactOutline, Difference, Mark, Outline, hash, sorted};
use super::row::Metadata;
use super::row::Stamp;

/// The stored task, as it was seen at one moment.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub outline: Arc<Outline>,
    pub stamp: Stamp,
}

/// What a caller last gave or read of a task, and what is known to have happened since.
#[derive(Clone)]
pub(crate) struct Base {
    pub outline: Arc<Outline>,
    /// What edits that the caller has not seen had changed by `latest`.
    pub edits: Option<Arc<Difference>>,
    pub latest: Sighting,
}

/// What a merge learned, for the next one.
#[derive(Clone)]
pub(crate) struct Merged {
    /// The task that the update met.
    pub found: Sighting,
    /// The edits that the caller has still not seen. `None` if the task is stored as given.
    pub edits: Option<Arc<Difference>>,
}

impl Base {
    pub fn may_lack_edits(&self, stored: Stamp) -> bool {
        self.edits.is_some() || stored.is_edited_since(self.latest.stamp)
    }

    /// The task to store.
    pub fn merge(&self, given: &Arc<Task>, stored: &Task, stamp: Stamp) -> (Arc<Task>, Merged) {
        let found = match stamp == self.latest.stamp {
            true => self.latest.clone(),
            false => Sighting { outline: Outline::of(stored).into(), stamp },
        };
        let mut edits = self.edits.clone().unwrap_or_default();
        if stamp.is_edited_since(self.latest.stamp) {
            let later = Difference::between(&self.latest.outline, &found.outline);
            Arc::make_mut(&mut edits).extend(&later);
        }
        let mut merge = Merge { edits: &edits, differs_from_given: false };
        let outlines =
            Three { base: &*self.outline, given: &Outline::of(given), stored: &*found.outline };
        let task = merge.task(outlines, given, stored);
        match merge.differs_from_given {
            true => (Arc::new(task), Merged { found, edits: Some(edits) }),
            false => (given.clone(), Merged { found, edits: None }),
        }
    }
}

/// Something of each of the three versions.
#[derive(Clone, Copy, Default)]
struct Three<T> {
    base: T,
    given: T,
    stored: T,
}

impl<T> Three<T> {
    fn map<U>(self, mut change: impl FnMut(T) -> U) -> Three<U> {
        Three { base: change(self.base), given: change(self.given), stored: change(self.stored) }
    }
}

/// Where one item is in each version's list, if it is there.
type Indexes = Three<Option<usize>>;

impl Indexes {
    fn within<T>(self, lists: Three<&[T]>) -> Three<Option<&T>> {
        Three {
            base: self.base.map(|at| &lists.base[at]),
            given: self.given.map(|at| &lists.given[at]),
            stored: self.stored.map(|at| &lists.stored[at]),
        }
    }
}

struct Merge<'a> {
    edits: &'a Difference,
    differs_from_given: bool,
}

impl Merge<'_> {
    fn task(&mut self, outlines: Three<&Outline>, given: &Task, stored: &Task) -> Task {
        let context = outlines.map(|it| Some(it.context));
        let context_id = self.pick(context, &given.context_id, &stored.context_id).clone();
        let status = outlines.map(|it| Some(it.status));
        let status = self.pick(status, &given.status, &stored.status).clone();

        let metadata =
            self.metadata(outlines.map(|it| &*it.metadata), &given.metadata, &stored.metadata);

        let (ours, theirs) = (items(&given.history), items(&stored.history));
        let history = self.list(outlines.map(|it| &*it.history), false, ours, theirs);

        let (ours, theirs) = (items(&given.artifacts), items(&stored.artifacts));
        let artifacts = self.artifacts(outlines.map(|it| &*it.artifacts), ours, theirs);
        Task {
            id: given.id.clone(),
            context_id,
            status,
            metadata,
            history: optional(history, &given.history, &stored.history),
            artifacts: optional(artifacts, &given.artifacts, &stored.artifacts),
        }
    }

    fn metadata(
        &mut self,
        marks: Three<&[Mark]>,
        given: &Option<Metadata>,
        stored: &Option<Metadata>,
    ) -> Option<Metadata> {
        let entries = self.list(marks, false, &sorted(given), &sorted(stored));
        let entries = entries.into_iter().map(|(key, value)| (key.clone(), value.clone()));
        optional(entries.collect(), given, stored)
    }

    fn artifacts(
        &mut self,
        outlines: Three<&[ArtifactOutline]>,
        given: &[Artifact],
        stored: &[Artifact],
    ) -> Vec<Artifact> {
        let marks = outlines.map(|list| Vec::from_iter(list.iter().map(|it| it.mark)));
        let places = self
            .align(Three { base: &marks.base, given: &marks.given, stored: &marks.stored }, false);
        let merge = |place: Indexes| {
            let outline = place.within(outlines);
            let (given, stored) =
                (place.given.map(|at| &given[at]), place.stored.map(|at| &stored[at]));
            // A part has no name, so one that is changed is one removed and another added.
            let marks = outline.map(|it| {
                let parts = it.iter().flat_map(|it| &it.parts);
                Vec::from_iter(parts.map(|&content| Mark { name: content, content }))
            });
            let marks = Three { base: &*marks.base, given: &marks.given, stored: &marks.stored };
            let [ours, theirs] = [given, stored].map(|it| it.map_or(&[][..], |it| &it.parts));
            let parts = self.list(marks, true, ours, theirs);
            let header = self.pick(outline.map(|it| it.map(|it| it.header)), given, stored);
            // One side has removed the artifact, and the other has added parts to it.
            let header = header.or(given.or(stored).filter(|_| !parts.is_empty()))?;
            let marks = outline.map(|it| it.map_or(&[][..], |it| &it.metadata));
            let [ours, theirs] = [given, stored].map(|it| it.map_or(&None, |it| &it.metadata));
            let metadata = self.metadata(marks, ours, theirs);
            Some(Artifact { parts, metadata, ..super::delta::header_of(header) })
        };
        places.into_iter().filter_map(merge).collect()
    }

    fn list<T: Clone>(
        &mut self,
        marks: Three<&[Mark]>,
        may_repeat: bool,
        given: &[T],
        stored: &[T],
    ) -> Vec<T> {
        let places = self.align(marks, may_repeat);
        let pick = |place: Indexes| {
            let hashes = place.within(marks).map(|mark| mark.map(|mark| mark.content));
            self.pick(hashes, place.given.map(|at| &given[at]), place.stored.map(|at| &stored[at]))
        };
        places.into_iter().filter_map(pick).cloned().collect()
    }

    /// The rule for one piece. A hash is `None` where that version lacks the piece.
    fn pick<T>(&mut self, hashes: Three<Option<u64>>, given: T, stored: T) -> T {
        let is_edited = hashes.stored != hashes.base
            && match hashes.stored {
                Some(piece) => self.edits.adds(piece),
                None => hashes.base.is_some_and(|piece| self.edits.removes(piece)),
            };
        if is_edited && (hashes.given == hashes.base || hashes.given.is_none()) {
            self.differs_from_given |= hashes.given != hashes.stored;
            return stored;
        }
        given
    }

    /// A place for every given and every stored item, in the stored order. An item that is not
    /// stored comes before the next given one that is.
    fn align(&mut self, marks: Three<&[Mark]>, may_repeat: bool) -> Vec<Indexes> {
        let (given_bases, stored_bases) =
            (pair(marks.given, marks.base), pair(marks.stored, marks.base));
        self.differs_from_given |= !stored_bases.iter().flatten().is_sorted();
        // Both sides may have added the same item. Equal parts are common, though, so two are the
        // same only at the same position.
        let identities = |marks: &[Mark], bases: &[Option<usize>]| {
            let identity = |(at, (mark, base)): (usize, (&Mark, &Option<usize>))| {
                let content = match base {
                    Some(base) => hash(base),
                    None => hash((mark.content, may_repeat.then_some(at))),
                };
                Mark { name: content, content }
            };
            Vec::from_iter(marks.iter().zip(bases).enumerate().map(identity))
        };
        let twins =
            pair(&identities(marks.given, &given_bases), &identities(marks.stored, &stored_bases));

        let stored = stored_bases.iter().enumerate();
        let mut places = Vec::from_iter(stored.map(|(at, &base)| {
            ((at, usize::MAX), Indexes { base, given: None, stored: Some(at) })
        }));
        let mut next_stored = places.len();
        for (at, twin) in twins.into_iter().enumerate().rev() {
            match twin {
                Some(twin) => (places[twin].1.given, next_stored) = (Some(at), twin),
                None => places.push((
                    (next_stored, at),
                    Indexes { base: given_bases[at], given: Some(at), stored: None },
                )),
            }
        }
        places.sort_by_key(|(order, _)| *order);
        places.into_iter().map(|(_, place)| place).collect()
    }
}

/// For each of `items`, where it is in `others`: an equal item if one is left, or else its namesake.
fn pair(items: &[Mark], others: &[Mark]) -> Vec<Option<usize>> {
    let (mut pairs, mut is_taken) = (vec![None; items.len()], vec![false; others.len()]);
    for key in [|mark: &Mark| mark.content, |mark: &Mark| mark.name] {
        let mut free = HashMap::<u64, VecDeque<usize>, foldhash::quality::FixedState>::default();
        for (at, other) in others.iter().enumerate().filter(|(at, _)| !is_taken[*at]) {
            free.entry(key(other)).or_default().push_back(at);
        }
        for (item, pair) in items.iter().zip(&mut pairs).filter(|(_, pair)| pair.is_none()) {
            *pair = free.get_mut(&key(item)).and_then(VecDeque::pop_front);
            pair.inspect(|at| is_taken[*at] = true);
        }
    }
    pairs
}

fn items<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

/// An empty list and an absent one differ. If nothing is left, the side that has nothing decides.
fn optional<C>(merged: C, given: &Option<C>, stored: &Option<C>) -> Option<C>
where
    for<'a> &'a C: IntoIterator,
{
    let is_empty = |list: &C| list.into_iter().next().is_none();
    let emptied = if given.as_ref().is_none_or(is_empty) { given } else { stored };
    (!is_empty(&merged) || emptied.is_some()).then_some(merged)
}
