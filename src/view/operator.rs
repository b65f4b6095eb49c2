//! `ViewChangesExec`, the leaf of a DataFusion plan that produces a view's feed.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, MetricValue, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::{TryFutureExt, TryStreamExt};
use itertools::Itertools;

use super::run::{PlannedStep, State};
use crate::exec::apply_order;
use crate::model::{Error, Metrics, Result, printable};
use crate::request::Query;

pub(crate) struct ViewChangesExec {
    step: Arc<PlannedStep>,
    query: Query,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl ViewChangesExec {
    /// It leaves the query's limit to DataFusion.
    pub fn new(step: PlannedStep, query: Query) -> Result<Self> {
        let schema = Arc::new(query.output.schema().project(&query.projection)?);
        let ordering = apply_order(&query.output, &query.projection, &schema, true)?;
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, [ordering]),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        ));
        Ok(Self { step: Arc::new(step), query, properties, metrics: Default::default() })
    }
}

impl ExecutionPlan for ViewChangesExec {
    fn name(&self) -> &str {
        "ViewChangesExec"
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
        Ok(self)
    }

    fn execute(
        &self,
        _: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let (step, query, metrics) = (self.step.clone(), self.query.clone(), Metrics::default());
        if !step.view.is_restricted() {
            metrics.publish(&self.metrics, Some(0));
        }
        let (output_rows, name) =
            (MetricBuilder::new(&self.metrics).output_rows(0), step.view.source.name().to_owned());
        let rows = async move {
            let commit = step.view.commit_at(&step.to, 0);
            Ok::<_, Error>(step.run(&query, commit, State::Unkept, (context, metrics)).await?.rows)
        };
        let rows =
            rows.try_flatten_stream().inspect_ok(move |batch| output_rows.add(batch.num_rows()));
        let rows = rows.map_err(move |error| error.in_table(&name).into());
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    /// With the counts of all that it has read.
    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.metrics.clone_inner();
        for read in self.step.reads.lock().iter().filter_map(|read| read.metrics()) {
            let counts =
                read.iter().filter(|metric| matches!(metric.value(), MetricValue::Count { .. }));
            counts.for_each(|count| all.push(count.clone()));
        }
        Some(all)
    }
}

impl DisplayAs for ViewChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (step, view, schema) = (&self.step, &self.step.view, self.schema());
        let methods = step
            .methods()
            .into_iter()
            .map(|method| format!("{}: {}", method.operation, method.strategy));
        let conjuncts = self.query.filters.conjuncts.iter().map(|conjunct| &conjunct.expr);
        // How a table is read tells of its hidden rows.
        let told = |list: String| if view.is_restricted() { String::new() } else { list };
        let decisions = [
            ("view", view.source.name().to_owned()),
            (
                "from",
                step.from
                    .as_ref()
                    .map_or("NULL".to_owned(), |from| format!("[{}]", view.describe(from))),
            ),
            ("to", format!("[{}]", view.describe(&step.to))),
            ("methods", format!("[{}]", told(methods.format(", ").to_string()))),
            ("where", format!("[{}]", conjuncts.format(", "))),
            (
                "projection",
                format!("[{}]", schema.fields().iter().map(|field| field.name()).format(", ")),
            ),
            ("fell_back", format!("[{}]", told(step.fallbacks().join(", ")))),
        ];
        let pairs = decisions.iter().filter(|(_, value)| value != "[]");
        let pairs = pairs.map(|(key, value)| format!("{key}={}", printable(value)));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", pairs.format("\n")),
            _ => write!(f, "{}: {}", self.name(), pairs.format(", ")),
        }
    }
}

/// A session's own `Debug` may hold credentials.
impl fmt::Debug for ViewChangesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
