//! Reads an equality delete file as key-only deletes.

use std::sync::Arc;

use futures::StreamExt;
use itertools::Itertools;

use super::row_source::RowSource;
use crate::format::{Batches, RowSet, Selection};
use crate::model::{Keep, PruningPredicate, Result};
use crate::request::{Predicate, column_names};
use crate::table::ContentFile;

pub(crate) struct KeyDeletes {
    /// With the key's columns alone.
    pub batches: Batches,
    /// Whether the `filter` option reads other columns, and so could not judge them.
    pub is_unjudged: bool,
}

/// A conjunct drops a row only if it reads nothing but the key.
pub(crate) fn read_key_deletes(source: &RowSource, file: &Arc<ContentFile>) -> Result<KeyDeletes> {
    let (query, key) = (&source.query, file.equality_ids().unwrap_or_default());
    let columns = query.output.columns.iter().filter(|column| key.contains(&column.id));
    let tests = query.pushdown(vec![]).key_only.into_iter();
    let tests = tests.filter(|(reads, _)| reads.iter().all(|id| key.contains(id)));
    let test = PruningPredicate::And(tests.map(|(_, test)| test).collect());
    let selection = Selection::new(columns.cloned().collect()).with_test(test);

    let is_in_key = |name: &&str| selection.schema.index_of(name).is_ok();
    let judging =
        query.filters.filter_option.iter().filter(|expr| column_names(expr).iter().all(is_in_key));
    let judging: Vec<_> = judging
        .map(|expr| Predicate::compile(expr, &selection.schema, &query.props))
        .try_collect()?;
    let is_unjudged = judging.len() < query.filters.filter_option.len();
    let batches = source.reader.scan(file.clone(), RowSet::all(), Arc::new(selection));
    let filter = move |batch: Result<_>| {
        judging.iter().try_fold(batch?, |batch, predicate| predicate.filter(&batch, Keep::IfTrue))
    };
    Ok(KeyDeletes { batches: batches.map(filter).boxed(), is_unjudged })
}
