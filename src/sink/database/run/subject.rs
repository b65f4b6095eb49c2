//! What a replica is a copy of: a table, or a view of several.

use std::sync::Arc;

use datafusion::execution::SessionState;
use itertools::Itertools;
use parking_lot::Mutex;

use super::moment::{Pinned, Version, at_one_moment, check_followable};
use crate::catalog::TableSource;
use crate::model::{Bound, ChangesOptions, Error, Result};
use crate::table::LoadedTable;
use crate::view::{Types, View};

/// Clones share a view's plan, so that a poll only loads its tables.
#[derive(Clone)]
pub(super) struct Subject {
    pub source: TableSource,
    pub to: Bound,
    options: ChangesOptions,
    view: Arc<Mutex<Option<View>>>,
}

/// A subject as it was loaded.
#[derive(Clone)]
pub(super) struct Loaded {
    pub view: Option<View>,
    /// Each of its tables, with its source and its part of `to`.
    pub tables: Vec<(TableSource, Bound, Pinned)>,
}

impl Subject {
    pub fn new(source: TableSource, to: Bound, options: ChangesOptions) -> Self {
        Self { source, to, options, view: Arc::default() }
    }

    pub async fn load(&self, state: &SessionState) -> Result<Loaded> {
        if !self.source.is_view() {
            let table = Pinned::at_head(self.source.load(state).await?);
            return Ok(Loaded {
                view: None,
                tables: vec![(self.source.clone(), self.to.clone(), table)],
            });
        }
        let earlier = self.view.lock().clone();
        let view = match earlier {
            Some(view) => view.reopen(state).await?,
            None => View::open(&self.source, &self.options, Types::OfTable, state).await?,
        };
        *self.view.lock() = Some(view.clone());
        let tables = view.tables.iter().zip(view.each_table(&self.to, "to")?);
        let tables = tables
            .map(|(table, to)| (table.source.clone(), to, Pinned::at_head(table.loaded.clone())));
        Ok(Loaded { tables: tables.collect(), view: Some(view) })
    }
}

impl Loaded {
    pub fn versions(&self) -> Vec<Version> {
        self.tables.iter().map(|(_, to, pinned)| pinned.version(to)).collect()
    }

    pub fn check_followable(&self) -> Result<()> {
        self.tables
            .iter()
            .try_for_each(|(source, to, pinned)| check_followable(source, &pinned.table, to))
    }

    /// Whether snapshots of a table have expired meanwhile, which explains a missing file.
    pub async fn lost_snapshots(&self, state: &SessionState) -> bool {
        for (source, _, Pinned { table, .. }) in &self.tables {
            let is_gone = |now: LoadedTable| {
                table.snapshots().iter().any(|old| now.snapshot(old.snapshot_id).is_none())
            };
            if source.load(state).await.is_ok_and(is_gone) {
                return true;
            }
        }
        false
    }
}

/// Loads all tables of `subjects` at one moment. The first may have been `polled` just now. The error
/// comes with the place of its subject.
pub(super) async fn load_together(
    state: &SessionState,
    subjects: &[&Subject],
    mut polled: Option<Loaded>,
) -> Result<Vec<Loaded>, (usize, Error)> {
    let (mut views, mut tables) = (Vec::new(), Vec::new());
    for (at, subject) in subjects.iter().enumerate() {
        let loaded = match polled.take() {
            None if subject.source.is_view() => {
                Some(subject.load(state).await.map_err(|error| (at, error))?)
            }
            polled => polled,
        };
        match &loaded {
            Some(loaded) if subjects.len() == 1 && loaded.tables.len() == 1 => {
                return Ok(vec![loaded.clone()]);
            }
            Some(loaded) => tables.extend(
                loaded.tables.iter().map(|(source, to, _)| (at, (source.clone(), to.clone()))),
            ),
            None => tables.push((at, (subject.source.clone(), subject.to.clone()))),
        }
        views.push(loaded.and_then(|loaded| loaded.view));
    }
    let (owners, tables): (Vec<_>, Vec<_>) = tables.into_iter().unzip();
    let pinned = at_one_moment(state, &tables).await.map_err(|(at, error)| (owners[at], error))?;
    let mut all = views.into_iter().map(|view| Loaded { view, tables: vec![] }).collect_vec();
    for ((at, (source, to)), pinned) in owners.into_iter().zip(tables).zip(pinned) {
        let Loaded { view, tables } = &mut all[at];
        if let Some(planned) = view.as_mut().map(|view| &mut view.tables[tables.len()].loaded) {
            if (planned.uuid(), planned.current_schema_id())
                != (pinned.table.uuid(), pinned.table.current_schema_id())
            {
                return Err((
                    at,
                    Error::unavailable("its columns changed while it was loaded")
                        .in_table(source.name()),
                ));
            }
            *planned = pinned.table.clone();
        }
        tables.push((source, to, pinned));
    }
    Ok(all)
}
