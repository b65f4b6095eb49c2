//! The changes between two bounds, pinned to one version of the table.

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangeFeed, ChangesTableProvider, FIRST_RETRY_DELAY, FeedEvent, LoadedTable, Result,
    list_steps,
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
            let (options, table) = (options.parse()?, table.load(session).await?);
            let ctx = session.ctx.get()?.clone();
            let state = ctx.state();
            let bind = |from: Bound, to: Bound| {
                ChangesTableProvider::try_new(&state, table.clone(), from, to, options.clone())
            };
            let range = bind(start.into(), end.into()).await?.snapshot_range(&state).await?;
            let (from, to) = (Bound::from(range.from), pinned_end(&table, end.into(), range.to));
            let provider = bind(from.clone(), to.clone()).await?;
            let feed = ChangeFeed::new(table.clone(), options.clone())
                .with_from(from)
                .with_to(to)
                .with_retries(retries, FIRST_RETRY_DELAY);
            Ok(Window {
                table: table.name().to_owned(),
                start_snapshot_id: range.from,
                end_snapshot_id: range.to,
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
            Ok(Rows::of_batch(list_steps(&provider.plan(&ctx.state()).await?)?))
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
