//! SQL, and a table's snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{DataFrame, SQLOptions};
use datafusion_iceberg_changes::{
    Error, Result, commit_log, is_live, list_snapshots, register_table,
};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::wait;
use crate::errors::invalid;
use crate::parameters::{Parameter, with_parameters};
use crate::rows::Rows;
use crate::session::Session;
use crate::source::{BatchStream, Source};
use crate::table::Table;

/// Plans `query`, which runs at each read.
#[pyfunction]
pub fn sql(
    py: Python<'_>,
    session: &Session,
    query: &str,
    tables: BTreeMap<String, Table>,
    frames: BTreeMap<String, Py<Rows>>,
    parameters: BTreeMap<String, Parameter>,
) -> PyResult<Rows> {
    wait(py, async {
        let ctx = session.ctx.get()?;
        for (name, table) in tables {
            register_table(ctx, &name, table.source_for_any_thread(session).await?).await?;
        }
        for (name, rows) in &frames {
            ctx.register_table(name, rows.get().provider().await?)?;
        }
        session.resolver.get()?.register_for(ctx, query).await?;
        let frame =
            with_parameters(datafusion_iceberg_changes::sql(ctx, query).await?, parameters)?;
        // Planning changes types, as in a UNION, so only the physical plan knows the schema.
        let plan = frame.clone().create_physical_plan().await?;
        let (schema, is_live) = (plan.schema(), is_live(&plan));
        Ok(Rows::lazy(
            &plan.schema(),
            Query { frame, schema, is_live, planned: Mutex::new(Some(plan)) },
        ))
    })
}

struct Query {
    frame: DataFrame,
    schema: SchemaRef,
    is_live: bool,
    /// For the first read. A physical plan runs only once.
    planned: Mutex<Option<Arc<dyn ExecutionPlan>>>,
}

#[async_trait]
impl Source for Query {
    async fn open(&self) -> Result<BatchStream> {
        let planned = self.planned.lock().take();
        let plan = match planned {
            Some(plan) => plan,
            None => self.frame.clone().create_physical_plan().await?,
        };
        let batches = execute_stream(plan.clone(), Arc::new(self.frame.task_ctx()))?;
        let schema = self.schema.clone();
        let batches = batches.map_err(Error::from).map(move |batch| check_types(batch?, &schema));
        let at_end = stream::poll_fn(move |_| {
            warn_of_unjudged_deletes(plan.as_ref());
            Poll::Ready(None)
        });
        Ok(batches.chain(at_end).boxed())
    }

    fn provider(&self) -> Option<Arc<dyn TableProvider>> {
        Some(self.frame.clone().into_view())
    }

    fn can_preview(&self) -> bool {
        let only_reads = SQLOptions::new().with_allow_dml(false);
        !self.is_live && only_reads.verify_plan(self.frame.logical_plan()).is_ok()
    }
}

/// Another library reads the buffers as the schema describes them, and does not check.
fn check_types(batch: RecordBatch, schema: &Schema) -> Result<RecordBatch> {
    let fits = |(column, field): (&ArrayRef, &FieldRef)| {
        column.data_type().equals_datatype(field.data_type())
    };
    if batch.num_columns() == schema.fields().len()
        && batch.columns().iter().zip(schema.fields()).all(fits)
    {
        return Ok(batch);
    }
    Err(invalid("the query's columns have changed since it was planned; call sql() again"))
}

fn warn_of_unjudged_deletes(plan: &dyn ExecutionPlan) {
    let unjudged = unjudged_deletes(plan);
    if unjudged > 0 {
        let deletes = if unjudged == 1 { "delete" } else { "deletes" };
        tracing::warn!(
            "kept {unjudged} {deletes} for which the filter is unknown, as it is on a NULL; \
             to leave such deletes out, write WHERE (…) IS TRUE"
        );
    }
}

fn unjudged_deletes(plan: &dyn ExecutionPlan) -> usize {
    let own = plan.metrics().and_then(|metrics| metrics.sum_by_name("deletes_unjudged"));
    let below = plan.children().into_iter().map(|child| unjudged_deletes(child.as_ref()));
    own.map_or(0, |count| count.as_usize()) + below.sum::<usize>()
}

#[pyfunction]
pub fn snapshots(py: Python<'_>, session: &Session, table: Table) -> PyResult<Rows> {
    wait(py, async {
        let table = table.load(session).await?;
        Ok(Rows::of_batch(list_snapshots(&table, &commit_log(&table).await?)?))
    })
}
