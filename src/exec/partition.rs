//! Runs one partition: its share of each step in order, and within a step removals first.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tracing::Instrument;

use super::difference::{Changes, difference};
use super::group::Group;
use super::label::{Kind, Labeller};
use super::lookup::Lookup;
use super::rewrite::{Guided, read_side_by_side};
use super::rows::{Input, RowSource};
use super::schedule::{Part, Work};
use super::shelves::{Shelf, Shelves};
use crate::format::{Batches, Selection};
use crate::model::{ChangeType, Keep, Metrics, Result, Side};
use crate::plan::FileChange;
use crate::request::Commit;
use crate::request::{Predicate, column_names};
use crate::table::ContentFile;

/// How many files of a group have their deletes resolved at once.
const FILES_AT_ONCE: usize = 16;

/// Output batches. `None` ends the removals of a step, and then the step.
pub(super) type Phased = BoxStream<'static, Result<Option<RecordBatch>>>;

/// A partition's share of one step.
#[derive(Clone)]
pub(super) struct Task {
    pub source: Arc<RowSource>,
    pub work: Arc<Work>,
    pub lookup: Option<Arc<Lookup>>,
}

impl Task {
    /// The tasks for `works`. Those of one equality run share its lookup, which goes with the last.
    pub fn all(source: &Arc<RowSource>, works: &[Arc<Work>]) -> Vec<Task> {
        let runs = works.chunk_by(|a, b| a.run == b.run).flat_map(|works| {
            let run = works[0].run.and_then(|at| source.spec.equality_runs.get(at));
            let lookup = run.map(|run| Arc::new(Lookup::new(run.clone(), works.to_vec())));
            works.iter().map(move |work| Task {
                source: source.clone(),
                work: work.clone(),
                lookup: lookup.clone(),
            })
        });
        runs.collect()
    }

    async fn changed(&self, change: &FileChange) -> Result<[Input; 2]> {
        self.source.changed(&self.work, change, self.lookup.as_deref()).await
    }

    /// By [`Side`], the files of `group` that turn out to have changed rows.
    pub async fn inputs(&self, group: &Group) -> Result<[Vec<Guided>; 2]> {
        let resolving = group.changes().map(|change| self.changed(change)).collect_vec();
        let resolved: Vec<_> =
            stream::iter(resolving).buffered(FILES_AT_ONCE).boxed().try_collect().await?;
        let mut inputs: [Vec<Guided>; 2] = Default::default();
        for (sides, (_, bounds)) in resolved.into_iter().zip(&group.files) {
            for (inputs, input) in
                inputs.iter_mut().zip(sides).filter(|(_, input)| !input.rows.is_empty())
            {
                inputs.push((input, bounds.clone()));
            }
        }
        Ok(inputs)
    }

    async fn carried(&self) -> Result<Option<Shelf>> {
        let Some(lookup) = self.lookup.as_ref().filter(|_| self.work.deletes_carried_rows) else {
            return Ok(None);
        };
        let rows = lookup.resolve(&self.source).await?.carried(self.work.commit.ordinal as usize);
        Ok(Some(rows).filter(|rows| rows.rows() > 0))
    }

    /// The rows of `side` in the files that the plan says need no comparing.
    fn streamed_parts(&self, side: Side) -> Batches {
        let task = self.clone();
        let read = move |at: usize| {
            let (task, size) =
                (task.clone(), task.work.streamed[side as usize][at].change.file.size);
            let batches = async move {
                let Part { change, rows } = &task.work.streamed[side as usize][at];
                let [deletes, inserts] = task.changed(change).await?;
                let mut input = if side == Side::Delete { deletes } else { inserts };
                if let Some(rows) = rows {
                    input.rows.remove_range(..rows.start);
                    input.rows.remove_range(rows.end..);
                }
                Ok::<_, crate::model::Error>(
                    task.source.read(input, &task.source.streamed[side as usize]),
                )
            };
            (size, stream::once(batches).try_flatten().boxed())
        };
        self.source.resources.chain((0..self.work.streamed[side as usize].len()).map(read))
    }

    fn streamed_inputs(&self, side: Side, inputs: Vec<Guided>) -> Batches {
        let source = self.source.clone();
        let reads = inputs.into_iter().map(move |(input, _)| {
            (input.file.size, source.read(input, &source.streamed[side as usize]))
        });
        self.source.resources.chain(reads)
    }
}

/// Turns changed rows into output batches.
#[derive(Clone)]
pub(super) struct Emitter {
    pub metrics: Metrics,
    pub labeller: Arc<Labeller>,
    pub commit: Commit,
}

impl Emitter {
    fn emit(&self, kind: Kind<'static>, rows: Batches) -> Phased {
        let Emitter { metrics, labeller, commit } = self.clone();
        rows.map(move |rows| labeller.label(&commit, kind, &rows?, false, &metrics).map(Some))
            .boxed()
    }

    fn unpaired(&self, side: Side, rows: Batches) -> Phased {
        self.emit(Kind::Rows(ChangeType::of(side, false)), rows)
    }

    /// Empties the shelves of `changes` that go with `side`.
    pub fn changes(&self, changes: &Changes, side: Side) -> Phased {
        let drain = |shelf: &Shelf| stream::iter(shelf.drain()).boxed();
        let mut all = vec![
            self.unpaired(side, drain(&changes.unpaired[side as usize])),
            self.emit(
                Kind::Rows(ChangeType::of(side, true)),
                drain(&changes.paired[side as usize]),
            ),
        ];
        all.extend(
            (side == Side::Insert).then(|| self.emit(Kind::Updates, drain(&changes.updates))),
        );
        stream::iter(all).flatten().boxed()
    }

    /// The rows of an equality delete file as key-only deletes. A conjunct of the `filter`
    /// option drops one only if it reads nothing but the key.
    fn keys(&self, source: Arc<RowSource>, file: Arc<ContentFile>) -> Phased {
        let Emitter { metrics, labeller, commit } = self.clone();
        Box::pin(try_stream! {
            let (query, key) = (&source.spec.query, file.equality_ids().unwrap_or_default());
            let columns = query.output.columns.iter().filter(|column| key.contains(&column.id));
            let selection = Arc::new(Selection::new(columns.cloned().collect()));
            let is_in_key = |name: &&str| selection.schema.index_of(name).is_ok();
            let judging = query.filters.watch.iter().filter(|expr| column_names(expr).iter().all(is_in_key));
            let judging: Vec<_> = judging.map(|expr| Predicate::compile(expr, &selection.schema, &query.props)).try_collect()?;
            let is_unjudged = judging.len() < query.filters.watch.len();
            let mut batches = source.reader.scan(file.clone(), crate::format::RowSet::all(), selection);
            while let Some(batch) = batches.try_next().await? {
                let batch = judging.iter().try_fold(batch, |batch, predicate| predicate.filter(&batch, Keep::IfTrue))?;
                yield Some(labeller.label(&commit, Kind::Keys(key), &batch, is_unjudged, &metrics)?);
            }
        })
    }
}

pub(super) fn run(source: &Arc<RowSource>, labeller: Arc<Labeller>, works: &[Arc<Work>]) -> Phased {
    let steps = Task::all(source, works).into_iter().map(move |task| {
        let emitter = Emitter {
            metrics: task.source.resources.metrics.clone(),
            labeller: labeller.clone(),
            commit: task.work.commit,
        };
        (task.work.bytes, phases(task, emitter).try_flatten().boxed())
    });
    source.resources.chain(steps)
}

/// The streams that make up a task's output. Each is read to its end before the next is made.
fn phases(task: Task, emitter: Emitter) -> BoxStream<'static, Result<Phased>> {
    let end_of_phase = || stream::iter([Ok(None)]).boxed();
    Box::pin(try_stream! {
        let Task { source, work, .. } = &task;
        let resources = &source.resources;
        let keys = work.key_deletes.iter().map(|file| (file.size, emitter.keys(source.clone(), file.clone()))).collect_vec();
        yield resources.chain(keys.into_iter());
        yield emitter.unpaired(Side::Delete, task.streamed_parts(Side::Delete));

        let mut carried = task.carried().await?;
        let mut changes = None;
        let mut inserts = Vec::new();
        for group in &work.compared {
            // Deletes often turn out to leave one side empty, and then nothing needs comparing.
            let [old, new] = task.inputs(group).await?;
            if new.is_empty() || (old.is_empty() && carried.is_none()) {
                yield emitter.unpaired(Side::Delete, task.streamed_inputs(Side::Delete, old));
                inserts.extend(new);
                continue;
            }
            let changes = changes.get_or_insert_with(|| Changes::new(resources));
            let span = tracing::debug_span!("compare", step = work.commit.ordinal, files = group.files.len());
            let compare = async {
                let [lost, gained] = Shelves::array(resources);
                let rows = [carried.take().unwrap_or(lost), gained];
                read_side_by_side(source, group.guide, [old, new], &rows).await?;
                difference(resources, &source.spec.query.output, rows, changes).await
            };
            compare.instrument(span).await?;
            yield emitter.changes(changes, Side::Delete);
        }
        if let Some(carried) = carried {
            yield emitter.unpaired(Side::Delete, stream::iter(carried.drain()).boxed());
        }
        yield end_of_phase();

        if let Some(changes) = changes {
            yield emitter.changes(&changes, Side::Insert);
        }
        yield emitter.unpaired(Side::Insert, task.streamed_inputs(Side::Insert, inserts));
        yield emitter.unpaired(Side::Insert, task.streamed_parts(Side::Insert));
        yield end_of_phase();
    })
}
