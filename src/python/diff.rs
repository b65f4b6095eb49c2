//! The changes that turn one table or view into another, pinned to a version of each.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangesOptions, ChangesTableProvider, Result, Shape, TableSource,
};
use pyo3::prelude::*;

use crate::engine::wait;
use crate::feed::Range;
use crate::rows::Rows;
use crate::session::Session;
use crate::source::{BatchStream, Events, Source, one_step};
use crate::table::{Frozen, Options, Table};

/// A table, and the bound that it is read at.
type Side = (Table, Option<String>);

/// The diff's name, and its rows.
#[pyfunction]
pub fn diff(
    py: Python<'_>,
    session: &Session,
    a: Side,
    b: Side,
    options: Options,
) -> PyResult<(String, Rows)> {
    wait(py, async {
        let (options, ctx) = (options.parse()?, session.ctx.get()?.clone());
        let (a, from) = (a.0.frozen(session).await?, Bound::from(a.1.as_deref()));
        let (b, to) = (b.0.frozen(session).await?, Bound::from(b.1.as_deref()));
        let (state, asked) =
            (ctx.state(), ((a.0.clone(), from.clone()), (b.0.clone(), to.clone())));
        // Its errors name the bounds as they were given.
        ChangesTableProvider::try_diff(&state, asked.0, asked.1, options.clone()).await?;
        let (a, b) = (pin(session, a, from).await?, pin(session, b, to).await?);
        let provider = ChangesTableProvider::try_diff(&state, a, b, options).await?;
        let (name, schema) = (provider.source().name().to_owned(), provider.schema());
        Ok((name, Rows::lazy(&schema, Diff { ctx, provider })))
    })
}

async fn pin(session: &Session, table: Frozen, bound: Bound) -> Result<(TableSource, Bound)> {
    // These take any table, whatever its columns are called.
    let options =
        ChangesOptions::new().with_net(true).with_shape(Shape::Events).with_updates(false);
    let range = Range::pin(session, table, (Bound::Open, bound), &options).await?;
    Ok((range.source, range.to))
}

struct Diff {
    ctx: SessionContext,
    provider: ChangesTableProvider,
}

#[async_trait]
impl Source for Diff {
    async fn open(&self) -> Result<BatchStream> {
        Ok(self.provider.read_diff(&self.ctx.state()).await?.1)
    }

    async fn events(&self) -> Result<Events> {
        let (step, rows) = self.provider.read_diff(&self.ctx.state()).await?;
        Ok(one_step(step, rows))
    }

    fn provider(&self) -> Option<Arc<dyn TableProvider>> {
        Some(Arc::new(self.provider.clone()))
    }
}
