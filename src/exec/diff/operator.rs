//! `DiffExec`, the leaf of a DataFusion plan that compares two inputs.
//!
//! They are not its children, since it may run them twice.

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

use super::input::DiffInput;
use super::suspects::suspects;
use crate::exec::difference::Differ;
use crate::exec::operator::apply_order;
use crate::model::{Metrics, Pairing, Result, Side, Sides, printable};
use crate::request::{Commit, Query};

/// What one buffer holds before it spills. It has several, beside two scans.
const MOST_SHARE_BYTES: usize = 32 << 20;

pub(crate) struct DiffExec {
    inputs: Sides<DiffInput>,
    query: Query,
    commit: Commit,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl DiffExec {
    /// Its rows are one step with the labels of `commit`. It leaves the query's limit to DataFusion.
    pub fn new(inputs: Sides<DiffInput>, query: Query, commit: Commit) -> Result<Self> {
        let schema = Arc::new(query.output.schema().project(&query.projection)?);
        let ordering = apply_order(&query.output, &query.projection, &schema, true)?;
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, [ordering]),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        ));
        Ok(Self { inputs, query, commit, properties, metrics: Default::default() })
    }
}

impl ExecutionPlan for DiffExec {
    fn name(&self) -> &str {
        "DiffExec"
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
        let (inputs, query, commit) = (self.inputs.clone(), self.query.clone(), self.commit);
        let metrics = Metrics::default();
        if !query.is_restricted {
            metrics.publish(&self.metrics, Some(0));
        }
        let mut differ = Differ::new(context, metrics);
        differ.0.share = differ.0.share.min(MOST_SHARE_BYTES);
        let rows = async move {
            let buckets = suspects(&differ.0, inputs, &query.output).await?;
            differ.step_of_buckets(&query, commit, buckets)
        };
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(0);
        let rows =
            rows.try_flatten_stream().inspect_ok(move |batch| output_rows.add(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows.err_into())))
    }

    /// With the counts of all that it has read.
    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.metrics.clone_inner();
        for read in Side::BOTH.iter().filter_map(|side| self.inputs[*side].operator.metrics()) {
            let counts =
                read.iter().filter(|metric| matches!(metric.value(), MetricValue::Count { .. }));
            counts.for_each(|count| all.push(count.clone()));
        }
        Some(all)
    }
}

impl DisplayAs for DiffExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (Query { output, filters, .. }, schema) = (&self.query, self.schema());
        let key = match &output.pairing {
            Pairing::Key(ids) => ids.iter().map(|id| output.name_of(*id)).join(", "),
            Pairing::None | Pairing::RowId => String::new(),
        };
        let decisions = [
            ("a", self.inputs.deletes.description.clone()),
            ("b", self.inputs.inserts.description.clone()),
            ("key", key),
            ("where", filters.conjuncts.iter().map(|conjunct| &conjunct.expr).join(", ")),
            ("projection", schema.fields().iter().map(|field| field.name()).join(", ")),
        ];
        let pairs = decisions.iter().filter(|(_, value)| !value.is_empty());
        let pairs = pairs.map(|(key, value)| format!("{key}=[{}]", printable(value)));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", pairs.format("\n")),
            _ => write!(f, "{}: {}", self.name(), pairs.format(", ")),
        }
    }
}

impl fmt::Debug for DiffExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
