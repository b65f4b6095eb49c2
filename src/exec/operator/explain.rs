//! The decisions that `EXPLAIN` shows.

use itertools::Itertools;

use crate::model::{Pairing, printable};
use crate::plan::{DeltaPlan, Strategy};
use crate::request::{Query, Rule};
use crate::table::Content;

/// Counts and choices, never lists of files.
pub(super) fn decisions(query: &Query, plan: &DeltaPlan) -> Vec<(String, String)> {
    let (output, filters, schema) = (&query.output, &query.filters, query.output.schema());
    let id = |id: Option<i64>| id.map_or("NULL".to_owned(), |id| id.to_string());
    let list = |items: Vec<String>| (!items.is_empty()).then(|| format!("[{}]", items.join(", ")));
    let files = (0..plan.steps.len())
        .flat_map(|step| plan.files(step))
        .counts_by(|file| file.content == Content::Data);
    let count = |count: usize| (count > 0).then(|| count.to_string());
    let steps_of =
        |strategy| count(plan.steps.iter().filter(|step| step.strategy == strategy).count());
    let conjuncts = |rule| {
        list(
            filters
                .conjuncts
                .iter()
                .filter(|c| c.rule == rule)
                .map(|c| c.expr.to_string())
                .collect(),
        )
    };
    let pairing = match &output.pairing {
        Pairing::None => None,
        Pairing::Key(ids) => list(ids.iter().map(|id| output.name_of(*id)).collect()),
        Pairing::RowId => Some("_row_id".to_owned()),
    };
    let projection = query.projection.iter().map(|at| schema.field(*at).name()).join(", ");
    let decisions = [
        ("table", Some(plan.table.clone())),
        ("from", Some(id(plan.from))),
        ("to", Some(id(plan.to))),
        ("steps", Some(plan.steps.len().to_string())),
        ("compactions_skipped", steps_of(Strategy::Compaction)),
        ("key_only_steps", steps_of(Strategy::Keys)),
        ("data_files", Some(files.get(&true).unwrap_or(&0).to_string())),
        ("delete_files", files.get(&false).map(usize::to_string)),
        ("compared_groups", steps_of(Strategy::Compare)),
        ("equality_runs", count(plan.equality_runs.len())),
        ("pair_by", pairing),
        ("filter", list(filters.filter_option.iter().map(ToString::to_string).collect())),
        ("where_keeping_deletes", conjuncts(Rule::KeepDeletes)),
        ("where", conjuncts(Rule::Plain)),
        ("projection", Some(format!("[{projection}]"))),
        ("limit", query.limit.map(|limit| limit.to_string())),
        ("fell_back", list(plan.fallbacks().map(ToString::to_string).unique().collect())),
    ];
    let is_public = |key| ["table", "from", "to", "projection", "limit"].contains(&key);
    decisions
        .into_iter()
        .filter(|(key, _)| !query.is_restricted || is_public(*key))
        .chain([("restricted", query.is_restricted.then(|| "true".to_owned()))])
        .filter_map(|(key, value)| Some((key.to_owned(), printable(&value?))))
        .collect()
}
