//! An operator that gives the streams that it was handed, as the input of one of DataFusion's.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::TryStreamExt;
use parking_lot::Mutex;

use crate::format::Batches;
use crate::model::Error;

pub(crate) struct StandIn {
    properties: Arc<PlanProperties>,
    /// By partition. Running one takes its stream.
    streams: Mutex<HashMap<usize, Batches>>,
}

impl StandIn {
    /// With the partitions and the order of `plan`, and no streams yet.
    pub fn like(plan: &Arc<dyn ExecutionPlan>) -> Arc<Self> {
        Arc::new(Self { properties: plan.properties().clone(), streams: Mutex::default() })
    }

    /// With one partition.
    pub fn of(schema: SchemaRef, rows: Batches) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { properties: properties.into(), streams: Mutex::new([(0, rows)].into()) })
    }

    pub fn hand(&self, partition: usize, rows: Batches) {
        self.streams.lock().insert(partition, rows);
    }
}

impl ExecutionPlan for StandIn {
    fn name(&self) -> &str {
        "StandIn"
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
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.streams.lock().remove(&partition);
        let rows = rows.ok_or_else(|| Error::bug("an operator ran again without a reset"))?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows.err_into())))
    }
}

impl DisplayAs for StandIn {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
