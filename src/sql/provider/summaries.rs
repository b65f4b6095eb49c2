//! What a snapshot's summary says of who wrote it.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, MapBuilder, StringBuilder};
use arrow::datatypes::{DataType, Field};
use itertools::Itertools;

use crate::model::Result;
use crate::table::Snapshot;

/// The type of [`summaries`].
pub(crate) fn summary_type() -> DataType {
    let entry =
        vec![Field::new("keys", DataType::Utf8, false), Field::new("values", DataType::Utf8, true)];
    DataType::Map(Arc::new(Field::new_struct("entries", entry, false)), false)
}

/// For each of `snapshots`, a map of the entries of its summary that are `wanted`.
pub(crate) fn summaries(
    snapshots: &[Snapshot],
    wanted: fn(&str, &str) -> bool,
) -> Result<ArrayRef> {
    let mut maps = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    for snapshot in snapshots {
        for (key, value) in snapshot.summary_entries() {
            let value = text_of(value);
            if wanted(key, &value) {
                maps.keys().append_value(key);
                maps.values().append_value(value);
            }
        }
        maps.append(true)?;
    }
    Ok(Arc::new(maps.finish()))
}

/// A summary's value, which some writers do not quote.
pub(super) fn text_of(value: &serde_json::Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| Cow::Owned(value.to_string()), Cow::Borrowed)
}

/// The sum of the counts that the summary has under `keys`.
pub(super) fn count(snapshot: &Snapshot, keys: &[&str]) -> Option<i64> {
    let counts = keys.iter().filter_map(|key| snapshot.summary(key)?.parse().ok());
    counts.reduce(i64::saturating_add)
}

/// Whether an entry is the writer's own, rather than what Iceberg's libraries record of any commit.
pub(crate) fn is_writers_own(key: &str, value: &str) -> bool {
    const NAMES: [&str; 5] = [
        "operation",
        "engine-name",
        "engine-version",
        "iceberg-version",
        "partition-summaries-included",
    ];
    const COUNTS: [&str; 7] =
        ["added-", "deleted-", "removed-", "total-", "changed-", "manifests-", "entries-"];
    let is_count =
        COUNTS.iter().any(|start| key.starts_with(start)) && value.parse::<i64>().is_ok();
    !(NAMES.contains(&key) || is_count || key.starts_with("partitions."))
}

/// The name and version of the engine, as far as it recorded them.
pub(crate) fn engine(snapshot: &Snapshot) -> Option<String> {
    let name = snapshot.summary("engine-name")?;
    Some([name].into_iter().chain(snapshot.summary("engine-version")).join(" "))
}
