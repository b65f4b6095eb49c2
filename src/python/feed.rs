//! The changes between two bounds, pinned to one version of the table.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangeFeed, ChangesOptions, ChangesTableProvider, FIRST_RETRY_DELAY, FeedEvent,
    LoadedTable, Result, TableSource,
};
use futures::{StreamExt, TryStreamExt};
use pyo3::prelude::*;

use crate::engine::{Held, wait};
use crate::errors::raised;
use crate::rows::Rows;
use crate::session::Session;
use crate::source::{BatchStream, Events, Source};
use crate::table::{Frozen, Options, Table};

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
            let table = table.frozen(session).await?;
            let range = Range::pin(session, table, (start.into(), end.into()), &options).await?;
            let Range { source, from, to, snapshot_ids, view_range } = range;
            let state = ctx.state();
            let provider = ChangesTableProvider::try_new(
                &state,
                source.clone(),
                from.clone(),
                to.clone(),
                options.clone(),
            )
            .await?;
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

    /// Only the columns at `projection` of the rows for which `condition` is true. A view is
    /// computed whole in any case, and gives all.
    fn selected(
        &self,
        py: Python<'_>,
        projection: Vec<usize>,
        condition: Option<String>,
    ) -> PyResult<Rows> {
        if self.view_range.is_some() {
            return self.rows(py);
        }
        let pinned = raised(py, self.pinned.get())?.clone();
        let schema = raised(py, pinned.provider.schema().project(&projection).map_err(Into::into))?;
        let feed = pinned.feed.with_selection(projection, condition);
        Ok(Rows::lazy(&schema, Pinned { feed, ..pinned }))
    }

    fn plan(&self, py: Python<'_>) -> PyResult<Rows> {
        wait(py, async {
            let Pinned { ctx, provider, .. } = self.pinned.get()?;
            Ok(Rows::of_batch(provider.list_plan(&ctx.state()).await?))
        })
    }
}

/// Bounds that stand for the same snapshots at each read.
pub struct Range {
    pub source: TableSource,
    from: Bound,
    pub to: Bound,
    snapshot_ids: (Option<i64>, Option<i64>),
    view_range: Option<(Option<String>, String)>,
}

impl Range {
    pub async fn pin(
        session: &Session,
        (source, loaded): Frozen,
        (start, end): (Bound, Bound),
        options: &ChangesOptions,
    ) -> Result<Self> {
        let state = session.ctx.get()?.state();
        let asked = ChangesTableProvider::try_new(
            &state,
            source.clone(),
            start,
            end.clone(),
            options.clone(),
        )
        .await?;
        if let Some(table) = &loaded {
            let range = asked.snapshot_range(&state).await?;
            let (from, to) = (range.from.into(), pinned_end(table, end, range.to));
            return Ok(Self {
                source,
                from,
                to,
                snapshot_ids: (range.from, range.to),
                view_range: None,
            });
        }
        let (start, end) = asked.view_range(&state).await?;
        // As an end, NULL would mean the latest commit.
        let (from, to) =
            (start.as_deref().into(), end.replace("=NULL", "=1970-01-01").as_str().into());
        Ok(Self { source, from, to, snapshot_ids: (None, None), view_range: Some((start, end)) })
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
        let rows = self.events().await?.try_filter_map(async |event| match event {
            FeedEvent::Rows(batch) => Ok(Some(batch)),
            _ => Ok(None),
        });
        Ok(rows.boxed())
    }

    async fn events(&self) -> Result<Events> {
        let mut events = self.feed.clone().stream(&self.ctx);
        // The first event says that the window has been planned.
        events.try_next().await?;
        Ok(events)
    }

    fn provider(&self) -> Option<Arc<dyn TableProvider>> {
        Some(Arc::new(self.provider.clone()))
    }
}
