//! Finds the data files that a step's changed position deletes and vectors may name.

use std::collections::{BTreeSet, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::context::Context;
use super::live::{Difference, FETCHES_AT_ONCE, File, Live, surplus};
use crate::model::Result;
use crate::table::ManifestFile;

/// Past this many candidates, reading a delete file costs less than planning for them all.
const MOST_CANDIDATES: usize = 64;

/// The data files in both of a step's snapshots whose position deletes may differ.
pub(super) async fn affected_files(
    context: &Context<'_>,
    base: &mut Live,
    difference: &Difference,
) -> Result<Vec<File>> {
    let table = context.window.table;
    let partitions: HashSet<_> = difference.changed_positions().map(|f| &f.partition).collect();
    if partitions.is_empty() {
        return Ok(vec![]);
    }
    // Summaries say where to look first. A path that is not found there is sought everywhere.
    let is_data = |manifest: &ManifestFile| !manifest.holds_deletes;
    let is_likely = |manifest: &ManifestFile| {
        is_data(manifest) && partitions.iter().any(|of| context.evidence.may_hold(manifest, of))
    };
    base.read(table, is_likely).await?;

    let (named, unnamed): (Vec<_>, Vec<_>) =
        difference.changed_positions().partition(|deletes| deletes.referenced_file.is_some());
    let mut paths: BTreeSet<String> =
        named.iter().filter_map(|deletes| deletes.referenced_file.clone()).collect();
    if !unnamed.is_empty() {
        let candidates = candidates(base, &unnamed);
        if base.unread(is_data).is_empty() && candidates.len() <= MOST_CANDIDATES.max(unnamed.len())
        {
            paths.extend(candidates);
        } else {
            let reads = unnamed.iter().map(|file| context.reader.deleted_positions(file));
            let mut reads = stream::iter(reads.collect_vec()).buffered(FETCHES_AT_ONCE).boxed();
            while let Some(positions) = reads.try_next().await? {
                paths.extend(positions.into_keys());
            }
        }
    }

    let added: HashSet<&str> = difference.added_data().map(|file| file.path.as_str()).collect();
    if paths.iter().any(|path| base.data_at(path).is_empty() && !added.contains(path.as_str())) {
        base.read(table, is_data).await?;
    }
    Ok(surplus(paths.iter().flat_map(|path| base.data_at(path)), difference.removed_data()))
}

/// The paths of the data files that `deletes` reach.
fn candidates(base: &Live, deletes: &[&File]) -> Vec<String> {
    let by_partition = deletes.iter().into_group_map_by(|deletes| &deletes.partition);
    let all_are_known = by_partition.keys().all(|partition| partition.is_known());
    let is_reached = |data: &&File| {
        if !(all_are_known && data.partition.is_known()) {
            return deletes.iter().any(|file| file.partition.may_equal(&data.partition));
        }
        by_partition.get(&data.partition).into_iter().flatten().any(|file| file.may_name(data))
    };
    base.data().filter(is_reached).map(|data| data.path.clone()).collect()
}
