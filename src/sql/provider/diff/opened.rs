//! A diff as one scan reads it: at its sides' latest versions, as far as the access hook grants them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::Session;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, execute_stream};
use futures::StreamExt;
use futures::stream::BoxStream;

use super::comparison::{Compared, Comparison, columns_of, up_to};
use crate::exec::{DiffExec, DiffInput};
use crate::feed::{Cursor, FeedStep};
use crate::model::{
    Bound, ChangesOptions, Error, Label, Output, Pairing, Result, Shape, Side, Sides, arrow_schema,
    relabelled,
};
use crate::request::{BoundFeed, Bounds, Commit, Query, column_names};
use crate::sql::provider::bounded_scan::scan_bounded;
use crate::sql::provider::origin::Origin;
use crate::sql::provider::parameters::carries_parameters;
use crate::sql::provider::run::Run;
use crate::sql::provider::view_scan::OpenedView;
use crate::table::LoadedTable;
use crate::view::ViewChangesExec;

pub(crate) struct OpenedDiff<'a> {
    feed: &'a BoundFeed,
    /// Gives the query's other scans the same versions.
    run: Arc<Run>,
    sides: Sides<OpenedSide>,
    /// Those of the scan's filters that hold no bound.
    pub filters: Vec<Expr>,
}

struct OpenedSide {
    feed: Arc<BoundFeed>,
    rows: Rows,
    /// The snapshots that are read.
    place: String,
    /// The latest of those, or zeros.
    commit: Commit,
}

enum Rows {
    /// At a snapshot, or empty.
    Table(Box<LoadedTable>, Option<i64>),
    View(Box<OpenedView>),
}

impl<'a> OpenedDiff<'a> {
    pub async fn new(
        feed: &'a BoundFeed,
        origin: &Origin,
        filters: &[Expr],
        session: &dyn Session,
    ) -> Result<Self> {
        let name = feed.source.name();
        let not_a_diff = || Error::invalid("this is no diff").in_table(name);
        let Comparison(planned) = Comparison::behind(feed).ok_or_else(not_a_diff)?;
        let run = Run::of(session, origin.plan.as_ref());
        let bounds = origin.parameters.as_ref().map(|given| given.bounds(filters, session));
        let bounds = bounds.transpose().map_err(|error| error.in_table(name))?;
        let (from, to) = bounds.map(|bounds| (bounds.from, bounds.to)).unzip();
        let sides = Sides {
            deletes: OpenedSide::new(&planned.deletes, from, origin, session).await?,
            inserts: OpenedSide::new(&planned.inserts, to, origin, session).await?,
        };
        let columns = columns_of(&Sides::from_fn(|side| sides[side].feed.clone()));
        let columns = columns.map_err(|error| error.in_table(name))?;
        if arrow_schema(&columns) != arrow_schema(&feed.output.columns) {
            let problem = "a column may not be read, or has changed since the query was planned";
            return Err(Error::invalid(problem).in_table(name));
        }
        let filters =
            filters.iter().filter(|filter| !carries_parameters(filter)).cloned().collect();
        Ok(Self { feed, run, sides, filters })
    }

    /// `query` gives what the scan asks of a feed that has the diff's columns.
    pub async fn operator(
        &self,
        query: impl Fn(&BoundFeed) -> Result<Query>,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let operator = match self.as_window(session).await? {
            Some((feed, table)) => {
                scan_bounded(&feed, query(&feed)?, table, session, false).await?
            }
            None => {
                let Sides { deletes: a, inserts: b } = &self.sides;
                let inputs =
                    Sides { deletes: a.input(session).await?, inserts: b.input(session).await? };
                let is_restricted = a.is_restricted() || b.is_restricted();
                let query = Query { is_restricted, ..query(self.feed)? };
                Arc::new(DiffExec::new(inputs, query, b.commit)?)
            }
        };
        self.run.add(&operator);
        Ok(operator)
    }

    /// Two states of one table, in one schema, differ by its net feed, which skips the files they share.
    async fn as_window(&self, session: &dyn Session) -> Result<Option<(BoundFeed, &LoadedTable)>> {
        let Sides { deletes: a, inserts: b } = &self.sides;
        let (Rows::Table(old, from), Rows::Table(table, Some(to))) = (&a.rows, &b.rows) else {
            return Ok(None);
        };
        let identity = |table: &LoadedTable, feed: &BoundFeed| {
            let file = table.metadata_location()?.to_owned();
            Some((file, table.last_updated_ms(), feed.schema_id(), feed.options.policy.clone()))
        };
        if identity(table, &b.feed).is_none_or(|own| Some(own) != identity(old, &a.feed)) {
            return Ok(None);
        }
        let bounds = Bounds { from: (*from).into(), to: (*to).into(), may_rewind: true };
        let options = ChangesOptions {
            updates: Some(self.feed.options.key.is_some()),
            policy: b.feed.options.policy.clone(),
            columns: b.feed.options.columns.clone(),
            ..self.feed.options.clone()
        };
        let (source, schema_id) = (b.feed.source.clone(), Some(b.feed.schema_id()));
        match BoundFeed::bind(session, source, table, bounds, options, schema_id).await {
            // That concerns a replica, and a diff has none.
            Err(Error::NeedsFullReload(_)) => Ok(None),
            feed => Ok(Some((feed?, &**table))),
        }
    }

    /// All of it as one step, and that step's rows in apply order.
    pub async fn as_step(
        &self,
        session: &dyn Session,
    ) -> Result<(FeedStep, BoxStream<'static, Result<RecordBatch>>)> {
        let mut operator =
            self.operator(|feed| feed.query(session, None, &[], None), session).await?;
        if let Some(order) = operator.output_ordering().cloned() {
            operator = Arc::new(SortPreservingMergeExec::new(order, operator));
        }
        let output = &self.feed.output;
        let step = FeedStep {
            table: self.sides[Side::Insert].feed.source.name().to_owned(),
            schema: output.schema_with_field_ids(),
            columns: output.columns.clone(),
            key_field_ids: if let Pairing::Key(ids) = &output.pairing {
                ids.clone()
            } else {
                vec![]
            },
            identifier_field_ids: vec![],
            schema_changes: vec![],
            is_reload: false,
            base_snapshot_id: Some(self.sides.deletes.commit.snapshot_id),
            cursor: Cursor::of_commit(self.sides.inserts.commit),
            steps_left: 0,
        };
        let (schema, rows) = (step.schema.clone(), execute_stream(operator, session.task_ctx())?);
        Ok((step, rows.map(move |batch| relabelled(&batch?, &schema)).boxed()))
    }
}

impl OpenedSide {
    /// `bound` is the value of a parameter, and `outer` is the diff's own origin.
    async fn new(
        planned: &Compared,
        bound: Option<Bound>,
        outer: &Origin,
        session: &dyn Session,
    ) -> Result<Self> {
        let origin = Origin { plan: outer.plan.clone(), ..planned.origin.clone() };
        let bounds = bound.as_ref().map(up_to);
        if planned.feed.source.is_view() {
            let mut feed = BoundFeed::clone(&planned.feed);
            feed.bounds = bounds.unwrap_or(feed.bounds);
            let opened = OpenedView::new(&feed, &origin, &[], session).await?;
            let (view, (_, point)) = (&opened.view, opened.view.resolve(&feed.bounds).await?);
            let (place, commit) = (view.describe(&point), view.commit_at(&point, 0));
            return Ok(Self {
                feed: opened.feed.clone(),
                place,
                commit,
                rows: Rows::View(opened.into()),
            });
        }
        let (opened, mut feed, _) = origin.open_feed(&planned.feed, &[], session).await?;
        if let Some(bounds) = bounds {
            let (source, table, policy) = (opened.source, &opened.table, opened.policy);
            feed = Arc::new(feed.bound_again(session, source, table, bounds, policy).await?);
        }
        let window = feed.window(&opened.table).await?;
        let (at, commit) = (window.to, window.commits().pop().unwrap_or_default());
        let place = at.map_or("NULL".to_owned(), |id| id.to_string());
        Ok(Self { feed, place, commit, rows: Rows::Table(opened.table.into(), at) })
    }

    fn is_restricted(&self) -> bool {
        match &self.rows {
            Rows::Table(..) => self.feed.options.policy.is_some(),
            Rows::View(opened) => opened.view.is_restricted(),
        }
    }

    async fn input(&self, session: &dyn Session) -> Result<DiffInput> {
        let after = Vec::from_iter(self.feed.output.position(Label::After));
        let mut query = self.feed.query(session, Some(&after), &[], None)?;
        (query.output.pairing, query.doubts_bounds) = (Pairing::None, true);
        if matches!(self.rows, Rows::Table(..)) {
            read_text_as_views(&mut query);
        }
        let shape = query.output.shape;
        let operator = match &self.rows {
            Rows::Table(table, _) => scan_bounded(&self.feed, query, table, session, false).await?,
            Rows::View(opened) => Arc::new(ViewChangesExec::new(opened.step().await?, query)?),
        };
        Ok(DiffInput {
            operator,
            shape,
            description: format!("{} at {}", self.feed.source.name(), self.place),
        })
    }
}

/// That spares copying it, but only plain columns can be read so, and not an event's.
fn read_text_as_views(query: &mut Query) {
    let output = Output { shape: Shape::Rows, ..query.output.clone() };
    if output.taken_label().is_some() {
        return;
    }
    let filtered: Vec<_> = query.filters.filter_option.iter().flat_map(column_names).collect();
    let names = output.columns.iter().map(|column| column.name.clone());
    query.viewed = names.filter(|name| !filtered.contains(&name.as_str())).collect();
    (query.projection, query.output) = ((0..output.columns.len()).collect(), output);
}
