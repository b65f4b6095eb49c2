//! `LiveChangesExec`, the leaf of a query that follows a table.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use datafusion::prelude::SessionContext;
use futures::{Stream, TryStreamExt};
use itertools::Itertools;

use crate::exec::{Verdict, apply_order};
use crate::feed::{ChangeFeed, FeedEvent};
use crate::model::{Error, FIRST_RETRY_DELAY, Result, default_retries, printable, relabelled};
use crate::request::{BoundFeed, Query};

#[derive(Clone)]
pub(crate) struct LiveChangesExec {
    feed: Arc<BoundFeed>,
    query: Query,
    poll_interval: Duration,
    state: SessionState,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LiveChangesExec {
    pub fn new(
        feed: Arc<BoundFeed>,
        query: Query,
        poll_interval: Duration,
        state: SessionState,
    ) -> Result<Self> {
        let schema = Arc::new(feed.schema.project(&query.projection)?);
        // A rollback takes the sequence number back.
        let ordering = apply_order(&query.output, &query.projection, &schema, false)?;
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, [ordering]),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Unbounded { requires_infinite_memory: false },
        ));
        Ok(Self { feed, query, poll_interval, state, properties, metrics: Default::default() })
    }

    fn rows(self) -> impl Stream<Item = Result<RecordBatch>> {
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(0);
        let unjudged = MetricBuilder::new(&self.metrics).counter("deletes_unjudged", 0);
        let Self { feed, query, poll_interval, state, .. } = self;
        // The query's columns are fixed, so an edit of one that is added later must be no change.
        let columns = feed.output.columns.iter().map(|column| column.name.clone());
        let mut events =
            ChangeFeed::new(feed.source.clone(), feed.options.clone().with_columns(columns))
                .with_from(feed.bounds.from.clone())
                .with_to(feed.bounds.to.clone())
                .with_follow(poll_interval)
                .with_retries(default_retries(true), FIRST_RETRY_DELAY)
                .stream(&SessionContext::new_with_state(state));
        try_stream! {
            let (verdict, schema) = (Verdict::new(&query)?, feed.output.schema_with_field_ids());
            while let Some(event) = events.try_next().await? {
                match event {
                    FeedEvent::Start { cursor, .. } => feed.check_uuid(cursor.table_uuid.as_deref())?,
                    FeedEvent::Begin(step) if step.schema != schema => {
                        let problem = format!(
                            "the schema changed under a query that follows the table ({}); run it again from {}",
                            step.schema_changes.iter().format(", "),
                            step.base_snapshot_id.map_or("NULL".to_owned(), |id| format!("snapshot {id}"))
                        );
                        let error = Error::schema_changed(problem, step.cursor.schema_id, &step.schema_changes);
                        Err(error.in_table(feed.source.name()))?;
                    }
                    FeedEvent::Rows(rows) => {
                        let passed = verdict.on_labelled(&relabelled(&rows, &feed.schema)?)?;
                        unjudged.add(passed.unjudged);
                        let rows = passed.rows;
                        if rows.num_rows() > 0 {
                            output_rows.add(rows.num_rows());
                            yield rows.project(&query.projection)?;
                        }
                    }
                    _ => {}
                }
            }
        }
    }
}

impl ExecutionPlan for LiveChangesExec {
    fn name(&self) -> &str {
        "LiveChangesExec"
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
        _: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let (is_restricted, table) = (self.query.is_restricted, self.feed.source.name().to_owned());
        let rows = self
            .clone()
            .rows()
            .map_err(move |error| error.concealed_if(is_restricted).in_table(&table));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows.err_into())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for LiveChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let conjuncts = self.query.filters.conjuncts.iter().map(|conjunct| &conjunct.expr);
        let decisions = [
            format!("table={}", self.feed.source.name()),
            format!("from={}", self.feed.bounds.from),
            format!("poll_interval={:?}", self.poll_interval),
            format!("where=[{}]", conjuncts.format(", ")),
            format!("projection=[{}]", self.schema().fields().iter().map(|f| f.name()).join(", ")),
        ];
        let decisions = decisions.iter().map(|decision| printable(decision));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", decisions.format("\n")),
            _ => write!(f, "{}: {}", self.name(), decisions.format(", ")),
        }
    }
}

/// A session's own `Debug` may hold credentials.
impl fmt::Debug for LiveChangesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
