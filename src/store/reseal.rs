//! Seals a group of tasks with the current key, in one transaction beside their runs.
//!
//! Each text is replaced where it is. No version is made and no lease is taken, so a run notices nothing.

use std::collections::HashMap;

use super::SqlTaskStore;
use crate::db::Session;
use crate::db::queries::resealing::{self, StaleRow, Staleness, StoredHeaders};
use crate::db::queries::{listing, push, tasks};
use crate::error::{Error, Result};
use crate::model::body::labels;
use crate::model::push::PushRow;
use crate::model::query::{Filter, Parts};
use crate::model::row::{Labels, TaskRow};
use crate::model::scope::Scope;
use crate::model::write::{Op, Write};
use crate::options::{Key, Series};
use crate::vault::seal;

#[derive(Clone, Copy)]
pub(super) struct Resealer<'a> {
    pub store: &'a SqlTaskStore,
    pub key: &'a Key,
    /// Otherwise only push configs and stored headers are sealed.
    pub includes_tasks: bool,
}

/// What became of a group.
#[derive(Default)]
pub(super) struct Resealed {
    pub tasks: u64,
    pub push_configs: u64,
    /// The tasks that others have locked, and that were passed over.
    pub locked: u64,
    /// A task of which anything cannot be read is left as it is.
    pub unreadable: HashMap<String, Error>,
}

/// All that one task's stale values are replaced by.
#[derive(Default)]
struct Replacement {
    rows: Vec<StaleRow>,
    headers: Option<StoredHeaders>,
    labels: Option<Labels>,
    push: Option<Vec<PushRow>>,
    push_configs: u64,
}

/// The locked tasks that can still be resealed, and the errors of the others.
#[derive(Default)]
struct Replacements {
    by_task: HashMap<String, Replacement>,
    unreadable: HashMap<String, Error>,
}

impl Replacements {
    fn add(&mut self, id: &str, add: impl FnOnce(&mut Replacement) -> Result<()>) {
        if let Some(Err(error)) = self.by_task.get_mut(id).map(add) {
            self.by_task.remove(id);
            self.unreadable.insert(id.to_owned(), error);
        }
    }
}

impl Resealer<'_> {
    /// Whether the task's own text is to be sealed, and not only its secrets.
    pub fn covers(self, is_sealed: bool) -> bool {
        self.includes_tasks && self.store.task_key(is_sealed).is_some()
    }

    pub async fn reseal(self, ids: &[String]) -> Result<Resealed> {
        let mut session = self.store.db().transaction().await?;
        let resealed = self.reseal_in(&mut session, ids).await;
        match resealed {
            Ok(_) => session.commit().await?,
            Err(_) => session.rollback().await,
        }
        resealed
    }

    async fn reseal_in(self, session: &mut Session, ids: &[String]) -> Result<Resealed> {
        let (locked, busy) = tasks::lock_free(&mut *session, ids).await?;
        let (mut rows, mut new) = (HashMap::<String, TaskRow>::new(), Replacements::default());
        for (id, row) in locked {
            new.by_task.insert(id.clone(), Replacement::default());
            new.add(&id, |_| row.map(|row| drop(rows.insert(id.clone(), row))));
        }
        // What was seen before the lock may have changed.
        let ids = Vec::from_iter(rows.keys().cloned());
        let stale = resealing::staleness(&mut *session, &ids, self.key).await?;
        self.add_texts(session, &stale, &mut new).await?;
        self.add_secrets(session, &stale, &mut new).await?;

        let Replacements { by_task, unreadable } = new;
        let mut resealed =
            Resealed { locked: busy.len() as u64, unreadable, ..Resealed::default() };
        let (mut texts, mut headers, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        for (id, Replacement { rows: own, headers: own_headers, labels, push, push_configs }) in
            by_task
        {
            let is_covered = self.covers(rows[&id].sealed_by.is_some());
            resealed.tasks += u64::from(!own.is_empty() || own_headers.is_some());
            resealed.push_configs += push_configs;
            texts.extend(own);
            headers.extend(own_headers);
            let seal_with = is_covered.then(|| self.key.name.clone());
            writes.push(Write { seal_with, ..self.store.write(&id, Op::Reseal { labels, push }) });
        }
        resealing::replace_rows(&mut *session, &ids, texts).await?;
        resealing::replace_headers(&mut *session, &headers).await?;
        let writes = Vec::from_iter(writes.iter().map(|write| (write, &rows[&write.id])));
        self.store.shared.writer.apply_locked(session, &writes).await?;
        Ok(resealed)
    }

    async fn add_texts(
        self,
        session: &mut Session,
        stale: &[Staleness],
        new: &mut Replacements,
    ) -> Result<()> {
        let covered = stale.iter().filter(|it| it.text_bytes > 0 && self.covers(it.is_sealed));
        let ids = Vec::from_iter(covered.clone().map(|it| it.id.clone()));
        let vault = self.store.vault();
        for (id, row) in resealing::stale_rows(&mut *session, &ids, self.key).await? {
            new.add(&id, |task| {
                let (mut row, mut series) = (row?, Series::default());
                row.replace_each(|place, stored| {
                    seal(self.key, &mut series, place, &vault.open(place, stored)?)
                })?;
                task.rows.push(row);
                Ok(())
            });
        }
        // A hash cannot be opened, so labels are made again from the task's metadata.
        let ids = Vec::from_iter(covered.filter(|it| it.has_labels).map(|it| it.id.clone()));
        let parts = Parts { artifacts: false, history: Some(0) };
        for (id, read) in
            ids.iter().zip(listing::tasks(session, &Filter::default(), &ids, parts).await?)
        {
            new.add(id, |task| {
                let read = read?;
                vault.key_of(&read.row)?;
                task.labels = Some(labels(read.task.metadata.as_ref()));
                Ok(())
            });
        }
        Ok(())
    }

    async fn add_secrets(
        self,
        session: &mut Session,
        stale: &[Staleness],
        new: &mut Replacements,
    ) -> Result<()> {
        let ids = Vec::from_iter(stale.iter().filter(|it| it.has_secrets).map(|it| it.id.clone()));
        let vault = self.store.vault();
        for StoredHeaders { task_id, key_id, text } in
            resealing::stale_headers(&mut *session, &ids, self.key).await?
        {
            new.add(&task_id.clone(), |task| {
                let plain = vault.open_headers(&task_id, key_id.as_deref(), &text)?;
                let (key_id, text) = vault.seal_headers(&task_id, plain)?;
                task.headers = Some(StoredHeaders { task_id, key_id, text });
                Ok(())
            });
        }
        for (id, mut configs) in push::configs(session, &ids, &Scope::ALL).await? {
            new.add(&id, |task| {
                for row in
                    configs.iter_mut().filter(|it| it.key_id.as_deref() != Some(self.key.id()))
                {
                    *row = vault.seal_config(&id, &vault.open_config(&id, row)?)?;
                    task.push_configs += 1;
                }
                task.push = (task.push_configs > 0).then_some(configs);
                Ok(())
            });
        }
        Ok(())
    }
}
