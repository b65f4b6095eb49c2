//! A feed as a DataFusion table.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use foldhash::quality::FixedState;
use futures::stream::BoxStream;
use itertools::Itertools;

use super::bounded_scan::{Distributed, plan_of, scan_bounded};
use super::diff::{Comparison, OpenedDiff};
use super::named_scan::named_scan;
use super::origin::{Origin, projection_in};
use super::view_scan::{OpenedView, bind_view};
use crate::catalog::TableSource;
use crate::feed::FeedStep;
use crate::model::{Bound, ChangesOptions, Error, Output, Result};
use crate::plan::DeltaPlan;
use crate::request::{BoundFeed, Bounds, Conjunct, Query, Rule, is_self_contained};
use crate::sql::live::LiveChangesExec;
use crate::sql::marks::Mark;
use crate::view::ViewChangesExec;

/// The names of the analyzer's and the optimizer's half of the keep-deletes rule.
pub(crate) const MARK_FILTERS: &str = "iceberg_changes_mark_filters";
pub(crate) const KEEP_DELETES: &str = "iceberg_changes_keep_deletes";

/// The changes of an Iceberg table between two bounds, as a table.
///
/// Its schema is fixed when it is made. Each query loads the source and resolves the bounds
/// again, so an open `to` reaches the latest commit. All scans of one query see one version.
///
/// A filter on it keeps the deletes that it cannot judge, behind an engine's wrapper too. That takes
/// the rules that [`register`](crate::register) adds, so a scan without them is an error, unless
/// [`with_pushed_filters_only`](Self::with_pushed_filters_only) or
/// [`with_plain_sql`](Self::with_plain_sql) says otherwise.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion::prelude::{SessionContext, col, lit};
/// use datafusion_iceberg_changes::{Bound, ChangesOptions, ChangesTableProvider, TableSource};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ctx = SessionContext::new();
/// datafusion_iceberg_changes::register(&ctx)?;
/// let table = TableSource::path("tests/fixtures/tables/copy_on_write/table");
/// let options = ChangesOptions::new().with_key(["id"]);
/// let feed = ChangesTableProvider::try_new(&ctx.state(), table, "main~1", Bound::Open, options).await?;
///
/// let updates = ctx.read_table(Arc::new(feed))?.filter(col("_change_type").eq(lit("UPDATE_AFTER")))?;
/// assert_eq!(updates.count().await?, 2);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ChangesTableProvider {
    pub(crate) feed: Arc<BoundFeed>,
    pub(crate) mark: Arc<Mark>,
    /// The `WHERE` conjuncts that the keep-deletes rule moved here.
    pub(crate) moved: Vec<Expr>,
    pub(crate) filtering: Filtering,
    /// Whether this is the provider of a scan made by [`Self::named_scan`].
    pub(crate) is_named: bool,
    /// Whether its partitions may run on different machines.
    pub(crate) is_distributed: bool,
    pub(crate) origin: Origin,
    /// How often it looks for new commits, if it follows its table.
    pub(crate) follow: Option<Duration>,
}

/// What sees to it that the filters on a feed keep its deletes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Filtering {
    /// The keep-deletes rule must, and has not met this provider.
    NeedsRule,
    /// The rule if it runs, and else the feed, for the filters that DataFusion pushes down.
    PushedOnly,
    /// The rule has the query's filters in hand. What is pushed down after it is plain SQL.
    Settled,
    /// Nothing: all filters are plain SQL.
    Plain,
}

/// The snapshots that a feed's bounds stand for. `None` is the empty table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotRange {
    /// The snapshot that the feed starts after.
    pub from: Option<i64>,
    /// The snapshot that it ends at, and so the next `from`.
    pub to: Option<i64>,
}

impl ChangesTableProvider {
    /// Loads the table, and checks the bounds and options against it. It reads no manifest.
    pub async fn try_new(
        session: &dyn Session,
        source: impl Into<TableSource>,
        from: impl Into<Bound>,
        to: impl Into<Bound>,
        options: ChangesOptions,
    ) -> Result<Self> {
        let (source, bounds) =
            (source.into(), Bounds { from: from.into(), to: to.into(), may_rewind: false });
        if source.is_view() {
            return Ok(bind_view(session, &source, bounds, &options).await?.into());
        }
        let table = source.load(session).await?;
        Ok(BoundFeed::bind(session, source, &table, bounds, options, None).await?.into())
    }

    /// The changes that turn one table or view into another, each at a bound, as `diff()` gives them.
    /// An open bound is the current snapshot.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use datafusion::prelude::SessionContext;
    /// use datafusion_iceberg_changes::{Bound, ChangesOptions, ChangesTableProvider, TableSource};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let ctx = SessionContext::new();
    /// datafusion_iceberg_changes::register(&ctx)?;
    /// let staging = (TableSource::path("tests/fixtures/tables/branches/table"), "audit");
    /// let production = (TableSource::path("tests/fixtures/tables/copy_on_write/table"), Bound::Open);
    /// let options = ChangesOptions::new().with_key(["id"]);
    /// let diff = ChangesTableProvider::try_diff(&ctx.state(), production, staging, options).await?;
    /// assert!(ctx.read_table(Arc::new(diff))?.count().await? > 0);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn try_diff(
        session: &dyn Session,
        (a, from): (impl Into<TableSource>, impl Into<Bound>),
        (b, to): (impl Into<TableSource>, impl Into<Bound>),
        options: ChangesOptions,
    ) -> Result<Self> {
        let bounds = Bounds { from: from.into(), to: to.into(), may_rewind: false };
        Ok(Comparison::of_sources(session, a.into(), b.into(), bounds, options).await?.into())
    }

    /// A diff as one step, and its rows in apply order. For the command and the Python package.
    #[doc(hidden)]
    pub async fn read_diff(
        &self,
        session: &dyn Session,
    ) -> Result<(FeedStep, BoxStream<'static, Result<RecordBatch>>)> {
        OpenedDiff::new(&self.feed, &self.origin, &[], session).await?.as_step(session).await
    }

    /// Makes it an unbounded source in apply order, which waits for commits on the branch `to`, as
    /// [`ChangeFeed::with_follow`](crate::ChangeFeed::with_follow) does. Dropping a query's stream
    /// stops it. Its session must be [registered](crate::register).
    pub fn with_follow(self, poll_interval: Duration) -> Self {
        Self { follow: Some(poll_interval), ..self }.marked_anew()
    }

    /// Lets it be scanned without the keep-deletes rule. It then keeps unjudged deletes only for the
    /// filters that DataFusion pushes into it, after its optimizer has rewritten them. A filter with
    /// a subquery, and one that a wrapper holds back, drops them.
    pub fn with_pushed_filters_only(self) -> Self {
        Self { filtering: Filtering::PushedOnly, ..self }.marked_anew()
    }

    /// Makes every filter on it plain SQL, as [`ChangesOptions::plain_sql`] does. It needs no rule.
    pub fn with_plain_sql(self) -> Self {
        Self { filtering: Filtering::Plain, ..self }.marked_anew()
    }

    pub(crate) fn marked_anew(self) -> Self {
        let keeps_deletes = matches!(self.filtering, Filtering::NeedsRule | Filtering::PushedOnly);
        Self {
            mark: Mark::of_feed(&self.feed.schema, keeps_deletes, self.follow.is_some()),
            ..self
        }
    }

    /// Where its table is.
    pub fn source(&self) -> &TableSource {
        &self.feed.source
    }

    /// Its `from` and its `to`, as they were given.
    pub fn bounds(&self) -> (&Bound, &Bound) {
        (&self.feed.bounds.from, &self.feed.bounds.to)
    }

    /// The options that it was made with.
    pub fn options(&self) -> &ChangesOptions {
        &self.feed.options
    }

    /// The id of the Iceberg schema that the output has.
    pub fn schema_id(&self) -> i32 {
        self.feed.schema_id()
    }

    /// What the bounds stand for now. It reads no manifest.
    pub async fn snapshot_range(&self, session: &dyn Session) -> Result<SnapshotRange> {
        let table = self.feed.source.load(session).await?;
        let window = self.feed.window(&table).await?;
        Ok(SnapshotRange { from: window.from, to: window.to })
    }

    /// What a view's bounds stand for now, each as a list of `name=snapshot id`. The second is the
    /// next `from`. The first is `None` if `from` is open.
    pub async fn view_range(&self, session: &dyn Session) -> Result<(Option<String>, String)> {
        let OpenedView { view, .. } = self.open_view(session).await?;
        let (from, to) = view.resolve(&self.feed.bounds).await?;
        Ok((from.map(|from| view.describe(&from)), view.describe(&to)))
    }

    pub(super) async fn open_view(&self, session: &dyn Session) -> Result<OpenedView> {
        if Comparison::behind(&self.feed).is_some() {
            return Err(Error::invalid("a diff has no window").in_table(self.source().name()));
        }
        if !self.source().is_view() {
            return Err(
                Error::invalid("this is a table, and not a view").in_table(self.source().name())
            );
        }
        OpenedView::new(&self.feed, &self.origin, &[], session).await
    }

    /// What a scan without filters would read now. It opens no data file.
    pub async fn plan(&self, session: &dyn Session) -> Result<DeltaPlan> {
        plan_of(&self.feed, &self.feed.source.load(session).await?, session).await
    }

    /// How the filters that reach a scan in `session` treat deletes.
    fn rule_for_pushed(&self, session: &dyn Session) -> Result<Rule> {
        // The rule cannot reach a provider behind a wrapper, to say that it has run.
        let has_rules = |state: &SessionState| {
            state.analyzer().rules.iter().any(|rule| rule.name() == MARK_FILTERS)
                && state.optimizers().iter().any(|rule| rule.name() == KEEP_DELETES)
        };
        let has_rules = || session.as_any().downcast_ref().is_some_and(has_rules);
        match self.filtering {
            Filtering::Settled | Filtering::Plain => Ok(Rule::Plain),
            _ if self.mark.was_found_wrapped() && has_rules() => Ok(Rule::Plain),
            Filtering::PushedOnly => Ok(Rule::KeepDeletes),
            Filtering::NeedsRule if has_rules() => Err(Error::invalid(
                "the keep-deletes rule did not meet this feed, so a filter could drop a delete; \
                 put it in the plan before that is analyzed, behind a wrapper that forwards its \
                 schema's fields with the change type, or choose `with_pushed_filters_only` or \
                 `with_plain_sql` on the provider",
            )),
            Filtering::NeedsRule => Err(lacks_rules()),
        }
    }

    /// A scan of it in the place of the scan `like`, whose name tells it from any other feed.
    pub(crate) fn named_scan(self, like: Option<&TableScan>) -> DataFusionResult<LogicalPlan> {
        let conjuncts = self.moved.iter().map(|conjunct| format!(" WHERE {conjunct}")).join("");
        // An expression prints without its parentheses, so its text does not identify it.
        let hash = FixedState::default().hash_one(&self.moved);
        let hash = if self.moved.is_empty() { String::new() } else { format!(" #{hash:016x}") };
        let live = if self.follow.is_some() { " followed" } else { "" };
        let name = format!("{}{live}{conjuncts}{hash}", self.feed.name);
        named_scan(&name, &self.origin.clone(), Self { is_named: true, ..self }, like)
    }

    pub(crate) fn output(&self) -> &Output {
        &self.feed.output
    }
}

pub(crate) fn lacks_rules() -> Error {
    Error::invalid(
        "the query was planned without the rules that keep a filter from dropping a delete; add \
         `datafusion_iceberg_changes::register(&ctx)?;`, or choose `with_pushed_filters_only` or \
         `with_plain_sql` on the provider. `register` must come after the session's rules are set, \
         and before the query is planned",
    )
}

pub(super) fn pushdown_of(filter: &Expr) -> TableProviderFilterPushDown {
    match is_self_contained(filter) {
        true => TableProviderFilterPushDown::Exact,
        false => TableProviderFilterPushDown::Unsupported,
    }
}

impl From<BoundFeed> for ChangesTableProvider {
    fn from(feed: BoundFeed) -> Self {
        let is_plain = feed.options.plain_sql;
        Self {
            mark: Mark::of_feed(&feed.schema, !is_plain, false),
            feed: Arc::new(feed),
            moved: vec![],
            filtering: if is_plain { Filtering::Plain } else { Filtering::NeedsRule },
            is_named: false,
            is_distributed: false,
            origin: Origin::default(),
            follow: None,
        }
    }
}

#[async_trait]
impl TableProvider for ChangesTableProvider {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        if self.is_named { None } else { self.clone().named_scan(None).ok().map(Cow::Owned) }
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        Ok(filters.iter().copied().map(pushdown_of).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let rule = self.rule_for_pushed(session).map_err(|e| e.in_table(self.source().name()))?;
        let query = |feed: &BoundFeed, pushed: Vec<Expr>| {
            let projection = projection_in(&feed.schema, &self.feed.schema, projection)?;
            // An engine's row policy is among the pushed filters, and must hide rows from the others.
            let pushed = pushed.into_iter().map(|expr| Conjunct { expr, rule });
            let moved = self.moved.iter().cloned();
            let conjuncts =
                pushed.chain(moved.map(|expr| Conjunct { expr, rule: Rule::KeepDeletes }));
            let limit = limit.filter(|_| self.follow.is_none());
            feed.query(session, Some(&projection), &conjuncts.collect_vec(), limit)
        };
        if Comparison::behind(&self.feed).is_some() {
            if self.follow.is_some() {
                return Err(Error::invalid("a diff cannot be followed").into());
            }
            let opened = OpenedDiff::new(&self.feed, &self.origin, filters, session).await?;
            return Ok(opened
                .operator(|feed| query(feed, opened.filters.clone()), session)
                .await?);
        }
        if self.source().is_view() {
            let mut opened = OpenedView::new(&self.feed, &self.origin, filters, session).await?;
            opened.view.is_distributed = session.config().get_extension::<Distributed>().is_some();
            let query = query(&opened.feed, opened.filters.clone())?;
            let operator = match self.follow {
                Some(poll_interval) => live(opened.feed, query, poll_interval, session)?,
                None => Arc::new(ViewChangesExec::new(opened.step().await?, query)?),
            };
            opened.run.add(&operator);
            return Ok(operator);
        }
        let (opened, feed, pushed) = self.origin.open_feed(&self.feed, filters, session).await?;
        let query = query(&feed, pushed)?;
        let operator = match self.follow {
            Some(poll_interval) => live(feed, query, poll_interval, session)?,
            None => scan_bounded(&feed, query, &opened.table, session, self.is_distributed).await?,
        };
        Ok(opened.finish(operator))
    }
}

fn live(
    feed: Arc<BoundFeed>,
    query: Query,
    poll_interval: Duration,
    session: &dyn Session,
) -> Result<Arc<dyn ExecutionPlan>> {
    let has_rules =
        |state: &&SessionState| state.optimizers().iter().any(|rule| rule.name() == KEEP_DELETES);
    let state = session.as_any().downcast_ref().filter(has_rules).ok_or_else(|| {
        Error::invalid("a feed can follow its table only in a session that was given to `register`")
    })?;
    Ok(Arc::new(LiveChangesExec::new(feed, query, poll_interval, state.clone())?))
}
