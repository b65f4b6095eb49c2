//! `ChangesExec`, the leaf of a DataFusion plan that produces a feed.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use async_stream::try_stream;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::config::ConfigOptions;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, Metric, MetricValue, MetricsSet,
};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::TryStreamExt;
use futures::stream::{BoxStream, select_all};
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::dynamic_filters::{DynamicFilters, Replan};
use super::estimate::{expected_rows, total};
use super::exec_spec::{ExecSpec, Role};
use super::output_stream::output_stream;
use super::shuffled_rows::read_shares;
use crate::exec::emit::{StepItem, StepStream};
use crate::exec::runtime::{Cores, Resources};
use crate::exec::schedule::StepWork;
use crate::exec::source::{RowSource, StepSource, file_reader, positions_cache};
use crate::exec::step::run_steps;
use crate::model::{Error, Metrics, Result, Side};
use crate::request::{Query, column_names};
use crate::storage::{Cache, Files};

/// An item of a feed in apply order.
pub(crate) enum Ordered {
    Rows(RecordBatch),
    /// The step at this index of the plan is complete.
    End {
        step: usize,
    },
}

#[derive(Clone)]
pub(crate) struct ChangesExec {
    pub spec: Arc<ExecSpec>,
    pub files: Files,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    shared: Arc<Shared>,
    /// `None` if it takes none.
    dynamic: Option<DynamicFilters>,
    /// The work that is left by the dynamic filters, as they were when its first partition started.
    narrowed: Arc<OnceCell<Arc<ExecSpec>>>,
}

/// What the partitions that run in one process share.
#[derive(Debug, Default)]
struct Shared {
    cores: OnceLock<Arc<Cores>>,
    positions: OnceLock<Arc<Cache>>,
}

impl ChangesExec {
    /// The counters of `files` are shown as those of planning.
    pub fn new(spec: Arc<ExecSpec>, files: Files) -> Result<Self> {
        let metrics = ExecutionPlanMetricsSet::new();
        files.metrics.publish(&metrics, None);
        Ok(Self {
            properties: spec.properties(spec.partitions.len().max(1))?,
            spec,
            files,
            metrics,
            shared: Arc::default(),
            dynamic: None,
            narrowed: Arc::default(),
        })
    }

    pub(super) fn with_replan(self, replan: Replan) -> Self {
        Self { dynamic: Some(DynamicFilters { filters: vec![], replan }), ..self }
    }

    /// This operator, if it can give any of its `columns` as `Utf8View`, with those that it can.
    pub fn with_views(&self, columns: &[usize]) -> Result<Option<Self>> {
        let Query { output, projection, filters, .. } = &self.spec.query;
        let conjuncts = filters.conjuncts.iter().map(|conjunct| &conjunct.expr);
        let filtered = conjuncts.chain(filters.row_filters()).flat_map(column_names).collect_vec();
        let schema = self.schema();
        let of_table = columns.iter().filter(|at| projection[**at] < output.table_columns().len());
        let viewed = of_table.map(|at| schema.field(*at)).filter(|field| {
            *field.data_type() == DataType::Utf8 && !filtered.contains(&field.name().as_str())
        });
        let viewed = viewed.map(|field| field.name().clone()).collect_vec();
        let is_plain = self.spec.role == Role::Everything
            && self.dynamic.as_ref().is_none_or(|dynamic| dynamic.filters.is_empty());
        if viewed.is_empty() || !is_plain {
            return Ok(None);
        }
        let mut spec = ExecSpec::clone(&self.spec);
        spec.query.viewed.extend(viewed);
        Self::new(Arc::new(spec), self.files.clone()).map(Some)
    }

    fn resources(&self, partition: usize, context: Arc<TaskContext>) -> Resources {
        let metrics = Metrics::default();
        metrics.publish(&self.metrics, Some(partition));
        let cores = self.shared.cores.get_or_init(|| Cores::new(&context)).clone();
        let mut resources = Resources::new(context, cores, metrics);
        resources.may_stop_early = self.spec.query.limit.is_some();
        resources
    }

    fn run(&self, partition: usize, resources: Resources) -> Result<StepStream> {
        let works = self.spec.partitions.get(partition).map_or(&[][..], Vec::as_slice);
        self.run_works(&self.spec, self.spec.query.clone(), works, resources)
    }

    fn run_works(
        &self,
        spec: &Arc<ExecSpec>,
        query: Query,
        works: &[Arc<StepWork>],
        resources: Resources,
    ) -> Result<StepStream> {
        let files = Files { metrics: Metrics::clone(&resources.metrics), ..self.files.clone() };
        let window_bytes = resources.share as u64 / 4;
        let reader = file_reader(files, spec.layouts.clone(), &resources.context, window_bytes);
        let positions = self.shared.positions.get_or_init(positions_cache).clone();
        let source = Arc::new(RowSource::new(query, reader, resources, positions)?);
        let steps = StepSource::all(&source, works, &spec.equality_runs);
        match spec.role {
            Role::Read => Ok(read_shares(spec.clone(), steps)),
            _ => run_steps(&source, steps),
        }
    }

    /// A join's filter is complete before the join asks for a row, so the window is planned again
    /// with it. A top-k's tightens as rows come, so ever longer rounds of steps each look at it anew.
    fn run_filtered(
        self,
        dynamic: DynamicFilters,
        partition: usize,
        resources: Resources,
    ) -> StepStream {
        Box::pin(try_stream! {
            let spec = self.narrowed.get_or_try_init(|| self.narrow(&dynamic, &resources.context)).await?;
            let mut works = spec.partitions.get(partition).map_or(&[][..], Vec::as_slice);
            let mut steps = 1;
            while !works.is_empty() {
                // The steps of an equality run share one lookup.
                let may_end_at = |end: &usize| works[*end].run.is_none() || works[*end].run != works[*end - 1].run;
                let (round, rest) = works.split_at((steps..works.len()).find(may_end_at).unwrap_or(works.len()));
                let mut query = spec.query.clone();
                let conjuncts = &mut query.filters.conjuncts;
                for new in dynamic.conjuncts(&self.schema()) {
                    if conjuncts.iter().all(|planned| planned.expr != new.expr) {
                        conjuncts.push(new);
                    }
                }
                let mut items = self.run_works(spec, query, round, resources.clone())?;
                while let Some(item) = items.try_next().await? {
                    yield item;
                }
                (works, steps) = (rest, 2 * steps);
            }
        })
    }

    async fn narrow(
        &self,
        dynamic: &DynamicFilters,
        context: &TaskContext,
    ) -> Result<Arc<ExecSpec>> {
        let (conjuncts, partitions) =
            (dynamic.conjuncts(&self.schema()), self.spec.partitions.len());
        if conjuncts.is_empty() || partitions == 0 {
            return Ok(self.spec.clone());
        }
        let config = context.session_config().clone().with_target_partitions(partitions);
        let context =
            TaskContext::default().with_session_config(config).with_runtime(context.runtime_env());
        let spec = (dynamic.replan)(conjuncts, Arc::new(context)).await?;
        if spec.partitions.len() > partitions {
            return Err(Error::bug("a dynamic filter added partitions"));
        }
        Ok(spec)
    }

    /// All partitions as one stream in apply order, with an end for each of the `steps` steps.
    pub fn in_apply_order(
        &self,
        steps: usize,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<Ordered>>> {
        let spec = self.spec.clone();
        let start = |at| {
            let resources = self.resources(at, context.clone());
            Ok((self.run(at, resources.clone())?, resources))
        };
        let partitions = (0..spec.partitions.len()).map(start).collect::<Result<Vec<_>>>()?;
        Ok(Box::pin(try_stream! {
            let partitions = partitions.into_iter().map(|(items, resources)| resources.ahead(items));
            let works = spec.partitions.iter().map(|works| works.iter().peekable());
            let mut partitions = partitions.zip(works).collect_vec();
            for step in 0..steps {
                let mut busy = Vec::new();
                for (stream, works) in &mut partitions {
                    busy.extend(works.next_if(|work| work.commit.ordinal as usize == step).map(|_| stream));
                }
                for _phase in Side::BOTH {
                    let mut batches = select_all(busy.iter_mut().map(|stream| until_end_of_phase(stream)));
                    while let Some(batch) = batches.try_next().await.map_err(|error| error.in_table(&spec.table))? {
                        yield Ordered::Rows(batch);
                    }
                }
                yield Ordered::End { step };
            }
        }))
    }
}

/// A partition's rows up to the end of its step's removals, or of its step.
fn until_end_of_phase(partition: &mut StepStream) -> BoxStream<'_, Result<RecordBatch>> {
    let ended_early = || Error::bug("a partition ended early");
    Box::pin(try_stream! {
        while let StepItem::Rows(batch) = partition.try_next().await?.ok_or_else(ended_early)? {
            if batch.num_rows() > 0 {
                yield batch;
            }
        }
    })
}

impl ExecutionPlan for ChangesExec {
    fn name(&self) -> &str {
        "ChangesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![]
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        // Ballista copies a plan this way, to give each task its own metrics.
        let copy = Self::new(self.spec.clone(), self.files.clone())?;
        Ok(Arc::new(Self { shared: self.shared.clone(), dynamic: self.dynamic.clone(), ..copy }))
    }

    fn reset_state(self: Arc<Self>) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        // Dynamic filters are of one run.
        Ok(Arc::new(Self::new(self.spec.clone(), self.files.clone())?))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> DataFusionResult<Arc<Statistics>> {
        if self.spec.query.is_restricted {
            return Ok(Arc::new(Statistics::new_unknown(&self.schema())));
        }
        let partitions = self.spec.partitions.iter().enumerate();
        let chosen = partitions.filter(|(at, _)| partition.is_none_or(|wanted| wanted == *at));
        let rows = total(chosen.flat_map(|(_, works)| works).map(|work| expected_rows(work)));
        // DataFusion multiplies the counts of a join's sides.
        let rows =
            (rows.min(u32::MAX.into()) as usize).min(self.spec.query.limit.unwrap_or(usize::MAX));
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(rows)),
        ))
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        pushed: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> DataFusionResult<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let offered = pushed.parent_filters.iter().map(|offer| offer.filter.clone());
        let offered =
            offered.filter(|filter| filter.is::<DynamicFilterPhysicalExpr>()).collect_vec();
        // It promises nothing, so whoever offers a filter goes on applying it.
        let answer = FilterPushdownPropagation::all_unsupported(pushed);
        Ok(match self.dynamic.clone() {
            // A limit counts the rows before any such filter.
            Some(mut dynamic) if !offered.is_empty() && self.spec.query.limit.is_none() => {
                dynamic.filters.extend(offered);
                let filtered = Self { dynamic: Some(dynamic), ..self.clone() };
                answer.with_updated_node(Arc::new(filtered) as Arc<dyn ExecutionPlan>)
            }
            _ => answer,
        })
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let resources = self.resources(partition, context);
        let items = match self.dynamic.clone().filter(|dynamic| !dynamic.filters.is_empty()) {
            Some(dynamic) => self.clone().run_filtered(dynamic, partition, resources),
            None => {
                let items = self.run(partition, resources);
                items.map_err(|error| error.concealed_if(self.spec.query.is_restricted))?
            }
        };
        Ok(output_stream(&self.spec, self.schema(), items, &self.metrics, partition))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let all = self.metrics.clone_inner();
        if !self.spec.query.is_restricted {
            return Some(all);
        }
        let mut public = MetricsSet::new();
        let is_public =
            |metric: &&Arc<Metric>| matches!(metric.value(), MetricValue::OutputRows(_));
        all.iter().filter(is_public).for_each(|metric| public.push(metric.clone()));
        Some(public)
    }
}

impl DisplayAs for ChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs = self.spec.decisions.iter().map(|(key, value)| format!("{key}={value}"));
        let filters = self.dynamic.as_ref().map_or(0, |dynamic| dynamic.filters.len());
        let pairs = pairs.chain((filters > 0).then(|| format!("dynamic_filters={filters}")));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", pairs.format("\n")),
            _ => write!(f, "{}: {}", self.name(), pairs.format(", ")),
        }
    }
}

/// DataFusion puts this into some errors, where files and filters have no place.
impl fmt::Debug for ChangesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
