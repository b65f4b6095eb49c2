//! A reader's place in a view: a place in each of its tables.

use super::belonging::{another_table, check_not_ahead, is_of_table};
use super::format::{Cursor, TableCursor, ViewCursor, fingerprint};
use crate::model::{ChangesOptions, Error, Remedy, Result};
use crate::view::{Point, View};

impl Cursor {
    /// At `point`, or before the view has any rows.
    pub(crate) fn of_view(view: &View, point: Option<&Point>) -> Result<Self> {
        let commit =
            point.map(|point| view.commit_at(point, 0)).filter(|commit| commit.snapshot_id != 0);
        let tables = point.map(|point| {
            let tables = view.tables.iter().zip(point).map(|(table, id)| TableCursor {
                name: view.short_name(table),
                source: table.source.full_name().ok(),
                cursor: Cursor::at(
                    &table.loaded,
                    *id,
                    table.loaded.current_schema_id(),
                    &ChangesOptions::new(),
                ),
            });
            tables.collect()
        });
        let (query, columns) = (view.query_fingerprint()?, view.columns_fingerprint());
        Ok(Cursor {
            version: Self::VERSION_OF_VIEW,
            table_uuid: None,
            snapshot_id: commit.map(|commit| commit.snapshot_id),
            sequence_number: commit.map_or(0, |commit| commit.sequence_number),
            timestamp_ms: commit.map_or(0, |commit| commit.timestamp_ms),
            schema_id: 0,
            options_fingerprint: fingerprint(&view.options),
            fell_back: Vec::new(),
            manifest_list: None,
            total_files: None,
            view: Some(Box::new(ViewCursor { query, columns, tables })),
        })
    }

    /// Checks that it was written for the query and the options of `view`.
    pub(crate) fn check_view(&self, view: &View) -> Result<&ViewCursor> {
        let problem = match &self.view {
            _ if self.version > Self::VERSION_OF_VIEW => "by a newer release",
            None => "for a table, and not for a query",
            Some(own) if own.query != view.query_fingerprint()? => "for another query",
            Some(_) if self.options_fingerprint != fingerprint(&view.options) => {
                "with other options"
            }
            Some(own) => return Ok(own),
        };
        let problem = format!(
            "the replica's position was written {problem}; repeat that, or load the replica again"
        );
        Err(Error::invalid(problem).with_remedy(Remedy::Reload))
    }

    /// Its point in `view`, which gets those of its snapshots that have expired and can be read.
    pub(crate) async fn point_in(&self, view: &mut View) -> Result<Option<Point>> {
        let own = self.check_view(view)?;
        let Some(cursors) = &own.tables else { return Ok(None) };
        if own.columns != view.columns_fingerprint() || cursors.len() != view.tables.len() {
            return Err(Error::needs_full_reload("the columns that the view reads have changed"));
        }
        for (TableCursor { cursor, .. }, table) in cursors.iter().zip(&mut view.tables) {
            let table = &mut table.loaded;
            if !is_of_table(cursor, table) {
                let cause = another_table(cursor, table);
                let error = Error::needs_full_reload(
                    "it was dropped and created again, or is another table",
                );
                return Err(error.caused_by(cause).in_table(table.name()));
            }
            check_not_ahead(cursor, table).map_err(|error| error.in_table(table.name()))?;
            if let Some(snapshot) = cursor.snapshot_in(table) {
                table.recall(snapshot).await?;
            }
        }
        Ok(Some(cursors.iter().map(|table| table.cursor.snapshot_id).collect()))
    }
}
