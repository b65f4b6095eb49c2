//! A scan of a view's feed, or of its plan.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;

use super::origin::Origin;
use super::parameters::carries_parameters;
use super::query_tables::QueryTables;
use super::run::Run;
use crate::catalog::TableSource;
use crate::model::{ChangesOptions, Error, Result};
use crate::request::{BoundFeed, Bounds};
use crate::view::{PlannedStep, Types, View};

/// In a session's config, what the providers share of the query that reads a view's feed.
pub(super) struct OuterPlan(pub Option<Arc<QueryTables>>);

pub(super) fn state_of(session: &dyn Session) -> Result<SessionState> {
    let state = session.as_any().downcast_ref::<SessionState>().cloned();
    state.ok_or_else(|| Error::invalid("a view's changes need DataFusion's own SessionState"))
}

/// Checks the bounds and options against the view `source`.
pub(crate) async fn bind_view(
    session: &dyn Session,
    source: &TableSource,
    bounds: Bounds,
    options: &ChangesOptions,
) -> Result<BoundFeed> {
    let view = View::open(source, options, Types::OfQuery, &state_of(session)?).await?;
    view.resolve(&bounds).await?;
    view.feed(bounds)
}

/// A view as one scan may read it.
pub(super) struct OpenedView {
    /// Gives the query's other scans the same versions.
    pub run: Arc<Run>,
    pub view: View,
    pub feed: Arc<BoundFeed>,
    /// Those of the scan's filters that hold no bound.
    pub filters: Vec<Expr>,
}

impl OpenedView {
    pub async fn new(
        feed: &BoundFeed,
        origin: &Origin,
        filters: &[Expr],
        session: &dyn Session,
    ) -> Result<Self> {
        let bounds = origin.parameters.as_ref().map(|given| given.bounds(filters, session));
        let bounds = bounds.transpose().map_err(|error| error.in_table(feed.source.name()))?;
        let filters =
            filters.iter().filter(|filter| !carries_parameters(filter)).cloned().collect();
        let (run, mut state) = (Run::of(session, origin.plan.as_ref()), state_of(session)?);
        state.config_mut().set_extension(Arc::new(OuterPlan(origin.plan.clone())));
        let view = View::open(&feed.source, &feed.options, Types::OfQuery, &state).await?;
        let feed = Arc::new(view.feed(bounds.unwrap_or_else(|| feed.bounds.clone()))?);
        Ok(Self { run, view, feed, filters })
    }

    pub async fn step(&self) -> Result<PlannedStep> {
        let (from, to) = self.view.resolve(&self.feed.bounds).await?;
        PlannedStep::new(self.view.clone(), from, to).await
    }
}
