//! Finds which rows of a data file a step changed, and reads the watched ones among them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::lookup::Lookup;
use super::resources::Resources;
use super::schedule::Work;
use super::spec::ExecSpec;
use crate::format::{Batches, FileReader, Selection, position_field};
use crate::model::{Keep, PruningPredicate, Result, Side, arrow_schema};
use crate::plan::FileChange;
use crate::request::Query;
use crate::request::cannot_fail;
use crate::request::{Predicate, column_names};
use crate::storage::Cache;
use crate::table::ContentFile;

/// How many delete files of one data file are fetched at once.
const DELETE_FILES_AT_ONCE: usize = 8;

/// A way of reading rows: which columns are kept, and which filters apply on the way.
pub(super) struct Sieve {
    selection: Arc<Selection>,
    predicates: Vec<(Predicate, Keep)>,
    /// The leading columns of `selection`; the rest serve the predicates only.
    kept: Vec<usize>,
}

impl Sieve {
    /// For rows of `side` that are changes as they stand, or for `None`, rows to compare.
    /// `with_positions` adds each row's position as a last column.
    pub fn new(query: &Query, side: Option<Side>, with_positions: bool) -> Result<Self> {
        let (mut fields, test): (Vec<NestedFieldRef>, PruningPredicate) = match side {
            Some(side) => (query.streamed_columns(), query.one_side_test(side)),
            None => (query.compared_columns(), query.both_sides_test()),
        };
        fields.extend(with_positions.then(position_field));
        let kept = (0..fields.len()).collect();
        let watched = query.filters.watch.iter().flat_map(column_names).collect_vec();
        let extra = query
            .table_columns
            .iter()
            .filter(|column| watched.contains(&&*column.name) && !fields.contains(column));
        fields.extend(extra.cloned().collect_vec());

        let watch = query.filters.watch.iter().map(|expr| (expr, Keep::IfTrue));
        let early = query
            .before_comparing()
            .filter(|c| side.is_none() && cannot_fail(&c.expr, &query.table_columns))
            .map(|c| (&c.expr, c.rule.on(Side::Delete)));
        let schema = arrow_schema(&fields);
        let predicates = watch
            .chain(early)
            .map(|(expr, keep)| Ok((Predicate::compile(expr, &schema, &query.props)?, keep)));
        let predicates = predicates.collect::<Result<_>>()?;
        Ok(Self { selection: Arc::new(Selection::new(fields).with_test(test)), predicates, kept })
    }

    /// Reads the strings that no predicate needs as views, for rows that will mostly be dropped.
    pub fn with_views(self) -> Self {
        let is_free =
            |name: &str| self.predicates.iter().all(|(predicate, _)| !predicate.reads(name));
        Self {
            selection: Arc::new(Arc::unwrap_or_clone(self.selection).with_views(is_free)),
            ..self
        }
    }

    fn apply(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for (predicate, keep) in &self.predicates {
            batch = predicate.filter(&batch, *keep)?;
        }
        Ok(if self.kept.len() < batch.num_columns() { batch.project(&self.kept)? } else { batch })
    }
}

/// Chosen rows of a data file.
pub(super) struct Input {
    pub file: Arc<ContentFile>,
    pub rows: RoaringBitmap,
}

/// Reads changed rows for one partition.
pub(super) struct RowSource {
    pub spec: Arc<ExecSpec>,
    pub resources: Resources,
    pub reader: FileReader,
    /// Decoded position delete files, each of which may serve many data files.
    pub positions: Arc<Cache>,
    /// By [`Side`].
    pub streamed: [Arc<Sieve>; 2],
    pub compared: Arc<Sieve>,
    /// As `compared`, with views.
    pub aligned: Arc<Sieve>,
}

impl RowSource {
    pub fn read(&self, input: Input, sieve: &Arc<Sieve>) -> Batches {
        let (sieve, batches) = (
            sieve.clone(),
            self.reader.scan(
                input.file,
                crate::format::RowSet::Only(input.rows),
                sieve.selection.clone(),
            ),
        );
        batches.map(move |batch| sieve.apply(batch?)).boxed()
    }

    /// The positions of `data` that `deletes` name.
    pub async fn deleted(
        &self,
        data: &ContentFile,
        deletes: &[Arc<ContentFile>],
    ) -> Result<RoaringBitmap> {
        let reads = deletes.iter().map(|file| self.positions_in(file)).collect_vec();
        let mut reads = stream::iter(reads).buffer_unordered(DELETE_FILES_AT_ONCE).boxed();
        let mut deleted = RoaringBitmap::new();
        while let Some(positions) = reads.try_next().await? {
            if let Some(positions) = positions.get(&data.path) {
                deleted |= positions;
            }
        }
        Ok(deleted)
    }

    async fn positions_in(
        &self,
        file: &Arc<ContentFile>,
    ) -> Result<Arc<HashMap<String, RoaringBitmap>>> {
        let load = async {
            let positions = self.reader.deleted_positions(file).await?;
            let size = positions
                .iter()
                .map(|(path, rows)| path.len() + rows.serialized_size() + 128)
                .sum();
            Ok((positions, size))
        };
        let (path, offset, ..) = file.identity();
        self.positions.get_or_load(format!("{offset} {path}"), &Default::default(), load).await
    }

    /// By [`Side`], the rows of a file that are live in only one of the step's two states.
    pub async fn changed(
        self: &Arc<Self>,
        work: &Work,
        change: &FileChange,
        lookup: Option<&Lookup>,
    ) -> Result<[Input; 2]> {
        let FileChange { file, base, head, .. } = change;
        file.check_readable()?;
        let step = work.commit.ordinal as usize;
        let live = async |deletes: &Option<Vec<Arc<ContentFile>>>| match deletes {
            Some(deletes) => Ok::<_, crate::model::Error>(
                crate::format::RowSet::all().within(file.record_count as u32)
                    - self.deleted(file, deletes).await?,
            ),
            None => Ok(RoaringBitmap::new()),
        };
        let (mut at_base, mut at_head) = futures::try_join!(live(base), live(head))?;
        let mut left_to_keys = RoaringBitmap::new();
        if let Some(lookup) = lookup.filter(|_| change.has_equality_deletes) {
            let [dead_at_base, dead_at_head] = lookup.resolve(self).await?.dead(file, step);
            if work.has_key_deletes {
                left_to_keys = &at_head & &dead_at_head;
            }
            at_base -= dead_at_base;
            at_head -= dead_at_head;
        }
        let sides = [&at_base - &at_head - left_to_keys, at_head - at_base];
        Ok(sides.map(|rows| Input { file: file.clone(), rows }))
    }
}
