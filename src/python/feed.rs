//! The changes between two bounds, pinned to one version of the table.

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangeFeed, ChangesTableProvider, FIRST_RETRY_DELAY, FeedEvent, LoadedTable, Result,
    TableSource,
};
use futures::{StreamExt, TryStreamExt};
use pyo3::prelude::*;

use crate::engine::{Held, wait};
use crate::errors::raised;
use crate::rows::{BatchStream, Rows, Source};
use crate::session::Session;
use crate::table::{Options, Table};

/// A feed whose bounds and options have been checked, and whose manifests have not been read.
#[pyclass(frozen, module = "iceberg_changes._native")]
pub struct Window {
    #[pyo3(get)]
    table: String,
    #[pyo3(get)]
    start_snapshot_id: Option<i64>,
    #[pyo3(get)]
    end_snapshot_id: Option<i64>,
    /// A view's bounds, as lists of its tables' snapshots.
    #[pyo3(get)]
    view_range: Option<(Option<String>, String)>,
    pinned: Held<Pinned>,
}

#[derive(Clone)]
struct Pinned {
    ctx: SessionContext,
    feed: ChangeFeed,
    provider: ChangesTableProvider,
}

#[pymethods]
impl Window {
    #[new]
    fn new(
        py: Python<'_>,
        session: &Session,
        table: Table,
        start: Option<&str>,
        end: Option<&str>,
        options: Options,
        retries: usize,
    ) -> PyResult<Self> {
        wait(py, async {
            let (options, ctx) = (options.parse()?, session.ctx.get()?.clone());
            let (source, loaded): (TableSource, _) = match table {
                Table::View { .. } => (table.source_for_any_thread(session).await?, None),
                _ => table.load(session).await.map(|table| (table.clone().into(), Some(table)))?,
            };
            let state = ctx.state();
            let bind = |from: Bound, to: Bound| {
                ChangesTableProvider::try_new(&state, source.clone(), from, to, options.clone())
            };
            let asked = bind(start.into(), end.into()).await?;
            let (mut snapshot_ids, mut view_range) = ((None, None), None);
            let (from, to) = match &loaded {
                Some(table) => {
                    let range = asked.snapshot_range(&state).await?;
                    snapshot_ids = (range.from, range.to);
                    (Bound::from(range.from), pinned_end(table, end.into(), range.to))
                }
                None => {
                    let (from, to) = view_range.insert(asked.view_range(&state).await?);
                    // As an end, NULL would mean the latest commit.
                    (from.as_deref().into(), to.replace("=NULL", "=1970-01-01").as_str().into())
                }
            };
            let provider = bind(from.clone(), to.clone()).await?;
            let feed = ChangeFeed::new(source.clone(), options.clone())
                .with_from(from)
                .with_to(to)
                .with_retries(retries, FIRST_RETRY_DELAY);
            Ok(Window {
                table: source.name().to_owned(),
                start_snapshot_id: snapshot_ids.0,
                end_snapshot_id: snapshot_ids.1,
                view_range,
                pinned: Held::new(Pinned { ctx, feed, provider }),
            })
        })
    }

    fn rows(&self, py: Python<'_>) -> PyResult<Rows> {
        let pinned = raised(py, self.pinned.get())?;
        Ok(Rows::lazy(&pinned.provider.schema(), pinned.clone()))
    }

    fn plan(&self, py: Python<'_>) -> PyResult<Rows> {
        wait(py, async {
            let Pinned { ctx, provider, .. } = self.pinned.get()?;
            Ok(Rows::of_batch(provider.list_plan(&ctx.state()).await?))
        })
    }
}

/// A time such as `1 hour ago` moves even in a frozen table, so it gives way to its snapshot.
/// A branch stays, since it means the current schema and its snapshot's id may mean an older one.
fn pinned_end(table: &LoadedTable, end: Bound, snapshot_id: Option<i64>) -> Bound {
    match (&end, snapshot_id) {
        (Bound::Named(name), Some(id)) if table.refs().all(|(known, _)| known != name) => id.into(),
        // The empty table has no id, and 1970 is before any commit.
        (Bound::Named(_), None) if table.current_snapshot().is_some() => {
            Bound::Time(Default::default())
        }
        _ => end,
    }
}

#[async_trait]
impl Source for Pinned {
    async fn open(&self) -> Result<BatchStream> {
        let mut events = self.feed.clone().stream(&self.ctx);
        // The first event says that the window has been planned.
        events.try_next().await?;
        let rows = events.try_filter_map(async |event| match event {
            FeedEvent::Rows(batch) => Ok(Some(batch)),
            _ => Ok(None),
        });
        Ok(rows.boxed())
    }
}
