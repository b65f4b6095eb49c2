//! The tables of `snapshots()` and `change_plan()`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int32Array, Int64Array, ListBuilder, RecordBatch, StringArray,
    StringBuilder, TimestampMicrosecondArray, new_null_array,
};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::bounded_scan::plan_of;
use super::changes::ChangesTableProvider;
use super::commit_log::LogEntry;
use super::named_scan::named_scan;
use super::origin::Origin;
use super::summaries::{count, engine, is_writers_own, summaries, summary_type};
use super::view_scan::OpenedView;
use crate::catalog::TableSource;
use crate::model::{Error, Policy, Result};
use crate::plan::{DeltaPlan, Step};
use crate::request::BoundFeed;
use crate::sql::marks::Mark;
use crate::table::{Content, ContentFile, LoadedTable, Snapshot};
use crate::view::Method;

/// A listing of the version of a table that the query which scans it sees.
#[derive(Clone, Debug)]
pub(crate) struct Listing {
    pub listed: Listed,
    /// The name of its [`named_scan`], unless this is that scan's provider.
    pub scan_name: Option<String>,
    pub origin: Origin,
    mark: Arc<Mark>,
}

#[derive(Clone, Debug)]
pub(crate) enum Listed {
    Snapshots {
        source: TableSource,
        policy: Option<Arc<Policy>>,
        /// The stores and caches of the session that made it.
        #[cfg(feature = "proto")]
        files: Box<crate::storage::Files>,
    },
    Steps(Arc<BoundFeed>),
}

impl Listing {
    pub fn snapshots(
        source: TableSource,
        table: &LoadedTable,
        policy: Option<Arc<Policy>>,
        origin: Origin,
    ) -> Self {
        let name = format!("snapshots({})", table.versioned_name(table.current_schema_id()));
        let listed = Listed::Snapshots {
            source,
            policy,
            #[cfg(feature = "proto")]
            files: Box::new(table.files.clone()),
        };
        let mark = Mark::of_table(&schema_of(snapshot_columns()));
        Self { listed, scan_name: Some(name), origin, mark }
    }

    pub fn steps(feed: Arc<BoundFeed>, origin: Origin) -> Result<Self> {
        check_unrestricted(&feed)?;
        let scan_name = Some(format!("plan of {}", feed.name));
        let mark = Mark::of_table(&schema_of(STEP_COLUMNS));
        Ok(Self { listed: Listed::Steps(feed), scan_name, origin, mark })
    }
}

fn check_unrestricted(feed: &BoundFeed) -> Result<()> {
    if feed.options.policy.is_none() { Ok(()) } else { Err(restricted(feed)) }
}

fn restricted(feed: &BoundFeed) -> Error {
    let problem = "access to the table is restricted, and a plan would tell of all its files";
    Error::invalid(problem).in_table(feed.source.name())
}

/// `snapshots` without what writers record of a commit's rows.
fn without_summaries(snapshots: &RecordBatch) -> Result<RecordBatch> {
    let columns = snapshots.schema_ref().fields().iter().zip(snapshots.columns());
    let columns = columns.map(|(field, column)| match field.name().as_str() {
        "operation" | "summary" => new_null_array(field.data_type(), column.len()),
        _ => column.clone(),
    });
    Ok(RecordBatch::try_new(snapshots.schema(), columns.collect())?)
}

#[async_trait]
impl TableProvider for Listing {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        let (name, named) = (self.scan_name.as_ref()?, Self { scan_name: None, ..self.clone() });
        named_scan(name, &self.origin, named, None).ok().map(Cow::Owned)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let operator = |rows: RecordBatch| {
            let schema = rows.schema();
            MemorySourceConfig::try_new_exec(&[vec![rows]], schema, projection.cloned())
        };
        let (opened, rows) = match &self.listed {
            Listed::Steps(feed) if feed.source.is_view() => {
                let opened = OpenedView::new(feed, &self.origin, filters, session).await?;
                let operator: Arc<dyn ExecutionPlan> = operator(list_methods(&opened).await?)?;
                opened.run.add(&operator);
                return Ok(operator);
            }
            Listed::Snapshots { source, policy, .. } => {
                let opened = self.origin.open(source, policy, session).await?;
                let columns = (0..self.mark.schema.fields().len()).collect_vec();
                let rows = list_snapshots(&opened.table, &[])?.project(&columns)?;
                let rows = if opened.policy.is_some() { without_summaries(&rows)? } else { rows };
                (opened, rows)
            }
            Listed::Steps(feed) => {
                let (opened, feed, _) = self.origin.open_feed(feed, filters, session).await?;
                check_unrestricted(&feed)?;
                let rows = list_steps(&plan_of(&feed, &opened.table, session).await?)?;
                (opened, rows)
            }
        };
        Ok(opened.finish(operator(rows)?))
    }
}

fn schema_of(columns: impl IntoIterator<Item = (&'static str, DataType)>) -> SchemaRef {
    let fields = columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true));
    Arc::new(Schema::new(fields.collect::<Fields>()))
}

fn snapshot_columns() -> [(&'static str, DataType); 8] {
    [
        ("snapshot_id", DataType::Int64),
        ("parent_id", DataType::Int64),
        ("sequence_number", DataType::Int64),
        ("committed_at", DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        ("operation", DataType::Utf8),
        ("refs", DataType::new_list(DataType::Utf8, true)),
        ("is_current", DataType::Boolean),
        ("summary", summary_type()),
    ]
}

/// A row for each retained snapshot of `table`, oldest first, from its metadata alone.
///
/// The columns are those of `snapshots()`, then the writer's counts of rows in files, which are not
/// counts of changed rows: `added_rows`, `removed_rows`, `added_deletes` and `total_rows`. Last come
/// the writer's `engine`, the `properties` that it added to the summary, and by `commits` the id of
/// the commit before the snapshot's own.
pub fn list_snapshots(table: &LoadedTable, commits: &[LogEntry]) -> Result<RecordBatch> {
    let previous_ids = commits.iter().flat_map(|commit| {
        commit.snapshots().map(|snapshot| (snapshot.snapshot_id, commit.previous_id))
    });
    let previous_ids: HashMap<_, _> = previous_ids.collect();
    let snapshots = || table.snapshots().iter();
    let numbers = |value: &dyn Fn(&Snapshot) -> Option<i64>| -> ArrayRef {
        Arc::new(snapshots().map(value).collect::<Int64Array>())
    };
    let count = |keys: &[&str]| numbers(&|snapshot| count(snapshot, keys));
    let times: TimestampMicrosecondArray =
        snapshots().map(|snapshot| snapshot.timestamp_ms.checked_mul(1000)).collect();
    let operations: StringArray = snapshots().map(Snapshot::operation).collect();
    let names =
        table.refs().map(|(name, reference)| (reference.snapshot_id, name)).into_group_map();
    let mut refs = ListBuilder::new(StringBuilder::new());
    for snapshot in snapshots() {
        refs.append_value(names.get(&snapshot.snapshot_id).into_iter().flatten().map(Some));
    }
    let current = table.metadata.current_snapshot_id;
    let is_current: BooleanArray =
        snapshots().map(|snapshot| Some(current == Some(snapshot.snapshot_id))).collect();
    let columns = vec![
        numbers(&|snapshot| Some(snapshot.snapshot_id)),
        numbers(&|snapshot| snapshot.parent_snapshot_id),
        numbers(&|snapshot| Some(snapshot.sequence_number)),
        Arc::new(times.with_timezone("UTC")),
        Arc::new(operations),
        Arc::new(refs.finish()),
        Arc::new(is_current),
        summaries(table.snapshots(), |_, _| true)?,
        count(&["added-records"]),
        count(&["deleted-records"]),
        count(&["added-position-deletes", "added-equality-deletes"]),
        count(&["total-records"]),
        Arc::new(snapshots().map(engine).collect::<StringArray>()),
        summaries(table.snapshots(), is_writers_own)?,
        numbers(&|snapshot| *previous_ids.get(&snapshot.snapshot_id)?),
    ];
    let counts = ["added_rows", "removed_rows", "added_deletes", "total_rows"];
    let fields = snapshot_columns().into_iter().chain(counts.map(|name| (name, DataType::Int64)));
    let fields = fields.chain([("engine", DataType::Utf8), ("properties", summary_type())]);
    let fields = fields.chain([("previous_commit_id", DataType::Int64)]);
    Ok(RecordBatch::try_new(schema_of(fields), columns)?)
}

const STEP_COLUMNS: [(&str, DataType); 9] = [
    ("ordinal", DataType::Int32),
    ("base_snapshot_id", DataType::Int64),
    ("snapshot_id", DataType::Int64),
    ("operation", DataType::Utf8),
    ("strategy", DataType::Utf8),
    ("data_files", DataType::Int64),
    ("delete_files", DataType::Int64),
    ("bytes", DataType::Int64),
    ("fell_back", DataType::Utf8),
];

/// A row for each step of `plan`, with the columns of `change_plan()`.
pub fn list_steps(plan: &DeltaPlan) -> Result<RecordBatch> {
    let numbers = |value: &dyn Fn(&Step) -> Option<i64>| -> ArrayRef {
        Arc::new(plan.steps.iter().map(value).collect::<Int64Array>())
    };
    let texts = |value: &dyn Fn(&Step) -> Option<String>| -> ArrayRef {
        Arc::new(plan.steps.iter().map(value).collect::<StringArray>())
    };
    let files = |step: &Step| plan.files(step.ordinal as usize);
    let fell_back = |step: &Step| plan.fell_back.iter().chain(&step.fell_back).join("; ");
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from_iter_values(plan.steps.iter().map(|step| step.ordinal))),
        numbers(&|step| step.base),
        numbers(&|step| Some(step.head)),
        texts(&|step| step.operation.clone()),
        texts(&|step| Some(step.strategy.to_string())),
        numbers(&|step| Some(files(step).filter(|f| f.content == Content::Data).count() as i64)),
        numbers(&|step| Some(files(step).filter(|f| f.content != Content::Data).count() as i64)),
        numbers(&|step| Some(files(step).map(|f| f.bytes()).fold(0, i64::saturating_add_unsigned))),
        texts(&|step| Some(fell_back(step)).filter(|reasons| !reasons.is_empty())),
    ];
    Ok(RecordBatch::try_new(schema_of(STEP_COLUMNS), columns)?)
}

impl ChangesTableProvider {
    /// The rows of `change_plan()`, for a table or a view.
    pub async fn list_plan(&self, session: &dyn Session) -> Result<RecordBatch> {
        match self.source().is_view() {
            true => list_methods(&self.open_view(session).await?).await,
            false => list_steps(&self.plan(session).await?),
        }
    }
}

/// A row for each scan and operator of a view's step, with the columns of `change_plan()`.
async fn list_methods(opened: &OpenedView) -> Result<RecordBatch> {
    if opened.view.is_restricted() {
        return Err(restricted(&opened.feed));
    }
    let step = opened.step().await?;
    let methods = step.methods();
    let numbers = |value: &dyn Fn(&Method) -> Option<i64>| -> ArrayRef {
        Arc::new(methods.iter().map(value).collect::<Int64Array>())
    };
    let texts = |value: &dyn Fn(&Method) -> Option<String>| -> ArrayRef {
        Arc::new(methods.iter().map(value).collect::<StringArray>())
    };
    let total = |value: &dyn Fn(&ContentFile) -> u64| {
        numbers(&|method| {
            Some(
                method.plan?.files(0).map(|file| value(file)).fold(0, i64::saturating_add_unsigned),
            )
        })
    };
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from_value(0, methods.len())),
        numbers(&|method| method.snapshots.0),
        numbers(&|method| method.snapshots.1),
        texts(&|method| Some(method.operation.clone())),
        texts(&|method| Some(method.strategy.clone())),
        total(&|file| (file.content == Content::Data).into()),
        total(&|file| (file.content != Content::Data).into()),
        total(&|file| file.bytes()),
        texts(&|method| method.fell_back.clone()),
    ];
    Ok(RecordBatch::try_new(schema_of(STEP_COLUMNS), columns)?)
}
