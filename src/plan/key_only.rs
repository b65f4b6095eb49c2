//! Decides whether a step's equality deletes can come out as keys alone.
//!
//! A replica applies a key-only row to all of its rows, and knows nothing of files, partitions
//! or sequence numbers. That is right only if the delete reaches the same rows in the table.

use iceberg::spec::Transform;

use super::context::Context;
use super::evidence::is_computed_alike;
use super::live::{Difference, Live};
use crate::model::{Result, ordered_type};
use crate::table::{ManifestFile, PartitionField};

/// Why the step at `ordinal` must resolve its equality deletes to whole rows, if it must.
pub(super) async fn obstacle(
    context: &Context<'_>,
    ordinal: usize,
    base: &mut Live,
    difference: &Difference,
) -> Result<Option<&'static str>> {
    // A manifest that claims to be empty is no obstacle, once it is seen to be.
    let seems_empty = |list: &ManifestFile| !list.holds_deletes && list.live_files == Some(0);
    base.read(context.window.table, seems_empty).await?;
    Ok(find_obstacle(context, ordinal, base, difference))
}

fn find_obstacle(
    context: &Context,
    ordinal: usize,
    base: &Live,
    difference: &Difference,
) -> Option<&'static str> {
    let (window, columns, layouts) =
        (context.window, &context.output.columns, &context.reader.layouts);
    let head = window.heads[ordinal];
    if window.net {
        return Some("`net` is on");
    }
    if window.is_bridge(ordinal) {
        return Some("the step is a bridge");
    }
    if difference.removed_data().chain(difference.removed_equality()).next().is_some() {
        return Some("the step also removes files");
    }
    difference.added_equality().find_map(|file| {
        let key = file.equality_ids().unwrap_or_default();
        let fields = layouts.partition(file).map(|(field, _)| field);
        let mut fields = fields.filter(|field| field.transform != Transform::Void);
        let is_fixed_by_key = |field: &PartitionField| {
            let source = columns.iter().find(|column| Some(column.id) == field.source_id);
            let kind = source.filter(|at| key.contains(&at.id)).and_then(|at| ordered_type(at));
            kind.is_some_and(|kind| is_computed_alike(field.transform, kind))
        };
        let mut data = base.manifests_in_use().filter(|manifest| !manifest.holds_deletes);
        if !key.iter().all(|id| columns.iter().any(|column| column.id == *id)) {
            Some("a key column is outside the output")
        } else if file.sequence_number != head.sequence_number {
            Some("a delete file is older than its commit")
        } else if layouts.is_global(file) {
            None
        } else if !fields.all(is_fixed_by_key) {
            Some("a delete reaches one partition, which its key does not fix")
        } else if data.any(|manifest| manifest.spec_id != Some(file.partition.spec_id)) {
            Some("a delete reaches one partition spec, and data files of another are live")
        } else {
            None
        }
    })
}
