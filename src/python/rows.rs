//! Rows that can be read any number of times, by Python or through Arrow's C stream interface.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ffi::FFI_ArrowSchema;
use arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use arrow::util::pretty::pretty_format_batches_with_schema;
use arrow_pyarrow::FromPyArrow;
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use datafusion_iceberg_changes::{
    BatchWriter, OutputFormat, OutputStyle, Result, escape_controls, relabelled,
};
use futures::{StreamExt, TryStreamExt, stream};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::debezium::Messages;
use crate::engine::{Held, TICK, block_on, wait};
use crate::errors::{invalid, message_of, raised};
use crate::source::{BatchStream, Source};

enum Content {
    Memory(Vec<RecordBatch>),
    Lazy(Held<Box<dyn Source>>),
}

/// A schema, and rows that are in memory or yet to be read.
#[pyclass(frozen, module = "iceberg_changes._native")]
pub struct Rows {
    /// Only this one is exported: the interface sends a batch's arrays without their types.
    schema: SchemaRef,
    content: Content,
}

impl Rows {
    pub fn lazy(schema: &Schema, source: impl Source + 'static) -> Self {
        Rows {
            schema: without_field_ids(schema),
            content: Content::Lazy(Held::new(Box::new(source))),
        }
    }

    pub fn of_batch(batch: RecordBatch) -> Self {
        Rows { schema: batch.schema(), content: Content::Memory(vec![batch]) }
    }

    async fn open(&self) -> Result<BatchStream> {
        match &self.content {
            Content::Memory(batches) => Ok(stream::iter(batches.clone()).map(Ok).boxed()),
            Content::Lazy(source) => source.get()?.open().await,
        }
    }

    fn exported_schema(&self, py: Python<'_>) -> PyResult<FFI_ArrowSchema> {
        raised(py, FFI_ArrowSchema::try_from(self.schema.as_ref()).map_err(Into::into))
    }

    async fn read_all(&self) -> Result<Vec<RecordBatch>> {
        self.open().await?.try_collect().await
    }

    fn source(&self) -> Result<Option<&dyn Source>> {
        match &self.content {
            Content::Memory(_) => Ok(None),
            Content::Lazy(source) => Ok(Some(source.get()?.as_ref())),
        }
    }

    /// They as a table of a query. A feed stays one, so that a `WHERE` keeps its deletes.
    pub async fn provider(&self) -> Result<Arc<dyn TableProvider>> {
        if let Some(provider) = self.source()?.and_then(Source::provider) {
            return Ok(provider);
        }
        let mut batches = Vec::new();
        for batch in self.read_all().await? {
            batches.push(relabelled(&batch, &self.schema)?);
        }
        Ok(Arc::new(MemTable::try_new(self.schema.clone(), vec![batches])?))
    }
}

#[pymethods]
impl Rows {
    /// Reads another library's Arrow stream into memory.
    #[staticmethod]
    fn of_stream(py: Python<'_>, frame: &Bound<'_, PyAny>) -> PyResult<Self> {
        let reader = ArrowArrayStreamReader::from_pyarrow_bound(frame)?;
        let schema = without_field_ids(&reader.schema());
        // The library may need the GIL on a thread of its own.
        let batches = py.detach(|| reader.collect::<Result<_, _>>());
        Ok(Rows { schema, content: Content::Memory(raised(py, batches.map_err(Into::into))?) })
    }

    #[getter]
    fn column_names(&self) -> Vec<String> {
        self.schema.fields().iter().map(|field| field.name().clone()).collect()
    }

    /// Reads them into memory, where exporting them cannot fail.
    fn collect(&self, py: Python<'_>) -> PyResult<Rows> {
        Ok(Rows {
            schema: self.schema.clone(),
            content: Content::Memory(wait(py, self.read_all())?),
        })
    }

    fn batches(&self, py: Python<'_>) -> PyResult<Batches> {
        let stream = Some(Held::new(wait(py, self.open())?));
        Ok(Batches { schema: self.schema.clone(), stream: stream.into() })
    }

    /// As `batches`, with an empty one whenever it has waited long. Polars reads on a thread of its
    /// own, and stops for Ctrl-C only between two batches.
    fn batches_with_pauses(this: Py<Self>) -> Batches {
        let schema = this.get().schema.clone();
        let no_rows = RecordBatch::new_empty(schema.clone());
        let batches = stream::once(async move { this.get().open().await }).try_flatten().boxed();
        let paused = stream::unfold((batches, no_rows), async |(mut batches, no_rows)| {
            let next = tokio::time::timeout(TICK, batches.next()).await;
            Some((next.unwrap_or_else(|_| Some(Ok(no_rows.clone())))?, (batches, no_rows)))
        });
        Batches { schema, stream: Some(Held::new(paused.boxed())).into() }
    }

    /// Their columns alone.
    fn empty(&self) -> Rows {
        Rows::of_batch(RecordBatch::new_empty(self.schema.clone()))
    }

    /// The first `count` as lines of JSON, unless that might not end, or change something.
    fn preview(&self, py: Python<'_>, count: usize) -> PyResult<Option<Vec<u8>>> {
        wait(py, async {
            if self.source()?.is_some_and(|source| !source.can_preview()) {
                return Ok(None);
            }
            let (mut batches, mut lines, mut left) = (self.open().await?, Vec::new(), count);
            let (format, style) = (OutputFormat::Jsonl, OutputStyle::default());
            let mut writer = BatchWriter::new(&mut lines, format, style, self.schema.clone())?;
            while left > 0
                && let Some(batch) = batches.try_next().await?
            {
                let first = batch.slice(0, left.min(batch.num_rows()));
                left -= first.num_rows();
                writer.write(&first)?;
            }
            writer.finish()?;
            Ok(Some(lines))
        })
    }

    fn debezium(&self, py: Python<'_>, keyed: bool) -> PyResult<Messages> {
        wait(py, async {
            let source = self.source()?.ok_or_else(|| invalid("these rows are not a feed's"))?;
            Ok(Messages::new(source.events().await?, keyed))
        })
    }

    /// Reads them, and draws them as a table.
    fn draw(&self, py: Python<'_>) -> PyResult<String> {
        wait(py, async {
            let table =
                pretty_format_batches_with_schema(self.schema.clone(), &self.read_all().await?)?;
            Ok(escape_controls(&table.to_string(), &['\n']).into_owned())
        })
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        PyCapsule::new(py, self.exported_schema(py)?, Some(c"arrow_schema".into()))
    }

    /// The protocol lets a producer ignore `requested_schema`.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        #[allow(unused_variables)] requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // Later, a schema that cannot be exported would fail inside a C callback.
        self.exported_schema(py)?;
        let reader: Box<dyn RecordBatchReader + Send> = match &self.content {
            Content::Memory(batches) => Box::new(RecordBatchIterator::new(
                batches.clone().into_iter().map(Ok),
                self.schema.clone(),
            )),
            Content::Lazy(_) => Box::new(Exported {
                batches: self.batches(py)?,
                python_thread: thread::current().id(),
            }),
        };
        PyCapsule::new(py, FFI_ArrowArrayStream::new(reader), Some(c"arrow_array_stream".into()))
    }
}

/// One read of some [`Rows`], a batch at a time.
#[pyclass(module = "iceberg_changes._native")]
pub struct Batches {
    schema: SchemaRef,
    /// `None` after a failure, so that asking again cannot pass for the end of the rows.
    /// The mutex is never locked: it only makes the stream `Sync`.
    stream: parking_lot::Mutex<Option<Held<BatchStream>>>,
}

impl Batches {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let failed = || invalid("this read has failed or was interrupted; start another");
        let mut stream = self.stream.get_mut().take().ok_or_else(failed)?;
        let batch = stream.get_mut()?.try_next().await?;
        let rest = if batch.is_some() { stream } else { Held::new(stream::empty().boxed()) };
        *self.stream.get_mut() = Some(rest);
        Ok(batch)
    }

    fn wait_for_batch(&mut self, py: Python<'_>) -> PyResult<Option<RecordBatch>> {
        // A signal's or a logger's exception may come when a batch has been taken.
        wait(py, self.next_batch()).inspect_err(|_| *self.stream.get_mut() = None)
    }
}

#[pymethods]
impl Batches {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Rows>> {
        let batch = self.wait_for_batch(py)?;
        Ok(batch.map(|batch| Rows {
            schema: self.schema.clone(),
            content: Content::Memory(vec![batch]),
        }))
    }
}

/// A read that another library drives, from any thread, with or without the GIL.
struct Exported {
    batches: Batches,
    /// The thread that asked for the stream. Another may not take the GIL, which this one may
    /// hold while it waits for that.
    python_thread: ThreadId,
}

impl Iterator for Exported {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = if thread::current().id() == self.python_thread {
            Python::attach(|py| {
                self.batches.wait_for_batch(py).map_err(|error| as_text(py, &error))
            })
        } else {
            block_on(self.batches.next_batch()).map_err(|error| message_of(&error))
        };
        batch.map_err(|message| ArrowError::ExternalError(message.into())).transpose()
    }
}

impl RecordBatchReader for Exported {
    fn schema(&self) -> SchemaRef {
        self.batches.schema.clone()
    }
}

/// The interface carries only text, so Ctrl-C is raised again for when the other library returns.
fn as_text(py: Python<'_>, exception: &PyErr) -> String {
    let text = escape_controls(&exception.to_string(), &['\n']).into_owned();
    if exception.is_instance_of::<PyKeyboardInterrupt>(py) {
        let module = py.import("iceberg_changes._interrupt");
        module.and_then(|module| module.call_method0("raise_on_return")).ok();
    }
    text
}

/// PyIceberg would match rows that have the source's ids to another table's columns by those ids.
fn without_field_ids(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(schema.fields().iter().map(without_id).collect::<Vec<_>>()))
}

fn without_id(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(without_id).collect()),
        DataType::List(element) => DataType::List(without_id(element)),
        DataType::Map(entries, sorted) => DataType::Map(without_id(entries), *sorted),
        other => other.clone(),
    };
    let mut field = Field::clone(field).with_data_type(data_type);
    field.metadata_mut().remove("PARQUET:field_id");
    Arc::new(field)
}
