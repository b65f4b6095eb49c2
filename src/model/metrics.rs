//! Counters of the work that a query did and skipped, as `EXPLAIN ANALYZE` shows them.

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricValue, Time,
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
            /// The time that all of the operator's tasks computed.
            pub elapsed_compute: Time,
            /// Of that, the time spent on decoding data files.
            pub decode_time: Time,
            /// Of that, the time spent on aligning and fingerprinting rows.
            pub compare_time: Time,
        }

        impl Metrics {
            /// Shows these counters in `set`, for `partition` or else the whole plan.
            pub fn publish(&self, set: &ExecutionPlanMetricsSet, partition: Option<usize>) {
                let values = [
                    $(MetricValue::Count { name: stringify!($name).into(), count: self.$name.clone() },)*
                    MetricValue::SpillCount(self.spill_count.clone()),
                    MetricValue::SpilledBytes(self.spilled_bytes.clone()),
                    MetricValue::ElapsedCompute(self.elapsed_compute.clone()),
                    MetricValue::Time { name: "decode_time".into(), time: self.decode_time.clone() },
                    MetricValue::Time { name: "compare_time".into(), time: self.compare_time.clone() },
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
    /// Rows that were compared by their fingerprints, and not held.
    rows_fingerprinted,
    /// Rows that a rewrite stored mostly in the same bytes, so that few columns were decoded.
    rows_in_equal_pages,
    /// Rows that a follower read from its cache on disk.
    rows_from_cache,
    /// Deletes kept because a filter could not judge them.
    deletes_unjudged,
}

impl Metrics {
    /// For two readings of one file. The first counts it and its row groups, and the second the
    /// bytes that were skipped in the end.
    pub fn for_two_readings(&self) -> [Self; 2] {
        let Self { bytes_read, bytes_skipped, requests, footers_read, .. } = self.clone();
        [
            Self { bytes_skipped: Count::new(), ..self.clone() },
            Self { bytes_read, bytes_skipped, requests, footers_read, ..Self::default() },
        ]
    }

    /// Shows only the counters of spills in `set`.
    pub fn publish_spills(&self, set: &ExecutionPlanMetricsSet) {
        MetricBuilder::new(set).build(MetricValue::SpillCount(self.spill_count.clone()));
        MetricBuilder::new(set).build(MetricValue::SpilledBytes(self.spilled_bytes.clone()));
    }
}
