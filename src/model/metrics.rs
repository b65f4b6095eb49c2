//! Counters of the work that a query did and skipped, as `EXPLAIN ANALYZE` shows them.

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricValue,
};

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Clones count into the same totals.
        #[derive(Clone, Debug, Default)]
        pub(crate) struct Metrics {
            $($(#[$doc])* pub $name: Count,)*
            /// Spill files written.
            pub spill_count: Count,
            pub spilled_bytes: Count,
        }

        impl Metrics {
            /// Shows these counters in `set`, for `partition` or else the whole plan.
            pub fn publish(&self, set: &ExecutionPlanMetricsSet, partition: Option<usize>) {
                let values = [
                    $(MetricValue::Count { name: stringify!($name).into(), count: self.$name.clone() },)*
                    MetricValue::SpillCount(self.spill_count.clone()),
                    MetricValue::SpilledBytes(self.spilled_bytes.clone()),
                ];
                for value in values {
                    match partition {
                        Some(partition) => MetricBuilder::new(set).with_partition(partition).build(value),
                        None => MetricBuilder::new(set).build(value),
                    }
                }
            }
        }
    };
}

metrics! {
    /// Openings of data and delete files.
    files_read,
    /// Data and delete files that a filter or their deletes made needless.
    files_skipped,
    row_groups_read,
    row_groups_skipped,
    /// Rows in pages that the page index ruled out.
    page_rows_skipped,
    /// Bytes fetched from data and delete files.
    bytes_read,
    /// Bytes of those files, and of skipped ones, that were never fetched.
    bytes_skipped,
    /// Reads sent to the store, for metadata too.
    requests,
    /// Manifests fetched, manifest lists aside.
    manifests_read,
    /// Changed manifests that their partition summaries ruled out.
    manifests_skipped,
    footers_read,
    /// Manifests and manifest lists found in their caches.
    manifest_cache_hits,
    footer_cache_hits,
    /// Rows that were equal on both sides, counting both copies.
    rows_cancelled,
    /// Deletes kept because a filter could not judge them.
    deletes_unjudged,
}
