//! One step of a view, from one point to another.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::execution::TaskContext;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use super::derivation::Derivation;
use super::scans::{PlannedScan, expired};
use super::stages::{Batches, Reads, Stages};
use super::state::{State, StateChange, StateEntry, entries};
use crate::model::{Metrics, Result, Side, Sides};
use crate::plan::DeltaPlan;
use crate::request::{Commit, Query};
use crate::view::compiled::View;
use crate::view::node::{Op, Scan};
use crate::view::point::Point;

/// A change of fewer rows is always derived, since either way is quick.
const LEAST_ROWS_TO_COMPUTE_AGAIN: usize = 100_000;

pub(crate) struct PlannedStep {
    pub view: View,
    /// `None` stands for no rows, which even empty tables need not give.
    pub from: Option<Point>,
    pub to: Point,
    /// Whether so much has changed that computing both sides is cheaper.
    pub is_computed_again: bool,
    /// The change of each scan whose table has moved, by its place.
    scans: HashMap<usize, PlannedScan>,
    pub(in crate::view) reads: Reads,
}

pub(crate) struct StepRows {
    /// In apply order.
    pub rows: Batches,
    /// What to store with them.
    #[cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code))]
    pub state: BoxStream<'static, Result<Vec<StateEntry>>>,
}

impl PlannedStep {
    /// It reads manifests, and opens no data file.
    pub async fn new(view: View, from: Option<Point>, to: Point) -> Result<Self> {
        let mut planning = Vec::new();
        for scan in view.root.scans() {
            let table = view.table_at(scan);
            let (view, from, to) = (&view, from.as_ref().and_then(|from| from[table]), to[table]);
            if from != to {
                // Its window would call the snapshot a mistake.
                if let Some(gone) =
                    to.filter(|id| view.tables[table].loaded.snapshot(*id).is_none())
                {
                    return Err(expired(view, scan, gone));
                }
                planning.push(async move {
                    PlannedScan::change(view, scan, from, to)
                        .await
                        .map(|planned| (scan.at, planned))
                });
            }
        }
        let scans: HashMap<_, _> = try_join_all(planning).await?.into_iter().collect();
        let mut step =
            Self { view, from, to, is_computed_again: false, scans, reads: Reads::default() };
        step.is_computed_again = step.from.is_some() && step.has_mostly_changed().await?;
        Ok(step)
    }

    async fn has_mostly_changed(&self) -> Result<bool> {
        let changed = self.scans.values().map(PlannedScan::expected_rows).sum::<Result<usize>>()?;
        if changed < LEAST_ROWS_TO_COMPUTE_AGAIN
            || self.view.root.derived().iter().all(|node| node.op.is_linear())
        {
            return Ok(false);
        }
        let (mut whole, scans): (usize, Vec<_>) = (0, self.view.root.scans().collect());
        for scan in scans {
            if let Some(at) = self.to[self.view.table_at(scan)] {
                whole += PlannedScan::rows(&self.view, scan, at, &[]).await?.expected_rows()?;
            }
        }
        Ok(2 * changed > whole)
    }

    pub(in crate::view) fn plan_of(&self, scan: &Scan) -> Option<&DeltaPlan> {
        self.scans.get(&scan.at).map(|planned| &planned.plan)
    }

    /// Does all but the last of its work. The rows are those of `query`, with the labels of `commit`.
    pub async fn run(
        &self,
        query: &Query,
        commit: Commit,
        state: State<'_>,
        (context, metrics): (Arc<TaskContext>, Metrics),
    ) -> Result<StepRows> {
        let (view, root) = (&self.view, &*self.view.root);
        let mut state_of_stages = view.state.clone();
        let (mut context, mut _step) = (context, None);
        if let Some(cache) = &view.cache {
            _step = Some(cache.begin_step().await);
            if self.from.is_none() {
                cache.forget_all();
            }
            state_of_stages.config_mut().set_extension(cache.clone());
            context = state_of_stages.task_ctx();
        }
        let stages =
            Stages::new(state_of_stages, context, metrics, self.reads.clone(), view.is_distributed);
        let is_rebuilt = matches!(state, State::Rebuilt);
        let stored = match state {
            State::Kept(stored) => Some(tokio::sync::Mutex::new(stored as _)),
            State::Unkept | State::Rebuilt => None,
        };
        let derivation = Derivation {
            view,
            points: Sides { deletes: self.from.as_ref().unwrap_or(&self.to), inserts: &self.to },
            scans: &self.scans,
            stages: &stages,
            stored,
            scan_changes: Mutex::default(),
            summaries: Mutex::default(),
            state_changes: Mutex::default(),
        };
        for node in root.derived().into_iter().filter(|_| is_rebuilt) {
            if node.summary().is_some() {
                let (rows, key_width) =
                    (derivation.hold_whole(node).await?, node.group_columns().len());
                derivation.state_changes.lock().push(StateChange {
                    part: node.id,
                    key_width,
                    rows,
                    touched: vec![],
                });
            } else if let (Op::Top(top), Some(room)) = (&node.op, node.rows_to_keep()) {
                derivation.rebuild_top(node, top, room).await?;
            }
        }
        let schema = Arc::new(Schema::new(view.columns.clone()));
        let rows = if self.from.is_none() {
            let rows =
                stages.stream(derivation.rows(root, Side::Insert, &[]).await?, &schema).await?;
            stages.differ.inserts(query, commit, rows)?
        } else {
            let change = match self.is_computed_again && derivation.stored.is_none() {
                true => derivation.both_sides(root).await?,
                false => derivation.change(root, None).await?,
            };
            stages.differ.step(query, commit, stages.fill_both(change.plans(), &schema).await?)?
        };
        if let Some(cache) = &view.cache {
            let changed = self
                .scans
                .values()
                .flat_map(|scan| &scan.plan.steps)
                .flat_map(|step| step.changes());
            changed
                .filter(|change| change.head.is_none())
                .for_each(|gone| cache.forget(&gone.file));
        }
        Ok(StepRows { rows, state: entries(derivation.state_changes.into_inner()) })
    }
}
