//! One step of a view, as a stream's consumer sees it.

use datafusion::execution::SessionState;
use futures::{StreamExt, TryStreamExt};

use super::cursor::Cursor;
use super::event::FeedStep;
use crate::model::{Bound, Error, Metrics, Pairing, Result, relabelled};
use crate::request::Bounds;
use crate::view::{PlannedStep, Point, State, StepRows, View};

pub(crate) struct ViewStep {
    pub described: FeedStep,
    planned: PlannedStep,
}

impl ViewStep {
    pub async fn new(view: &View, from: Option<Point>, to: Point, is_reload: bool) -> Result<Self> {
        let base_snapshot_id = Cursor::of_view(view, from.as_ref())?.snapshot_id;
        let mut cursor = Cursor::of_view(view, Some(&to))?;
        let planned = PlannedStep::new(view.clone(), from, to).await?;
        if !view.is_restricted() {
            cursor.fell_back = planned.fallbacks();
        }
        let key = if let Pairing::Key(ids) = &view.output.pairing { ids.clone() } else { vec![] };
        let described = FeedStep {
            table: view.source.name().to_owned(),
            schema: view.output.schema_with_field_ids(),
            columns: view.output.columns.clone(),
            key_field_ids: key,
            identifier_field_ids: vec![],
            schema_changes: vec![],
            is_reload,
            base_snapshot_id,
            cursor,
            steps_left: 0,
        };
        Ok(Self { described, planned })
    }

    /// Its rows, in the described schema. A replica that has their key needs no `pairs`.
    pub async fn run(&self, ordinal: i32, pairs: bool, state: State<'_>) -> Result<StepRows> {
        let (view, schema) = (&self.planned.view, self.described.schema.clone());
        let session: &SessionState = view.session();
        let bounds = Bounds { from: Bound::Open, to: Bound::Open, may_rewind: false };
        let mut query = view.feed(bounds)?.query(session, None, &[], None)?;
        if !pairs {
            query.output.pairing = Pairing::None;
        }
        let commit = view.commit_at(&self.planned.to, ordinal);
        let step = self
            .planned
            .run(&query, commit, state, (session.task_ctx(), Metrics::default()))
            .await?;
        let rows = step.rows.and_then(move |rows| std::future::ready(relabelled(&rows, &schema)));
        Ok(StepRows { rows: rows.boxed(), ..step })
    }
}

/// The point that `to` stands for. A follower's must be a branch of each table.
pub(crate) async fn head_of(view: &View, to: &Bound, follows: bool) -> Result<Point> {
    for (bound, table) in view.each_table(to, "to")?.iter().zip(&view.tables).filter(|_| follows) {
        let is_branch = |name: &String| {
            name == "main" || table.loaded.refs().any(|(own, to)| own == name && to.is_branch())
        };
        let problem = match bound {
            _ if table.source.is_frozen() => "one version of a table cannot be followed".to_owned(),
            Bound::Open => continue,
            Bound::Named(name) if is_branch(name) => continue,
            _ => format!("only a branch can be followed, and {bound} is not one"),
        };
        return Err(Error::invalid(problem).in_table(table.loaded.name()));
    }
    Ok(view.resolve(&Bounds { from: Bound::Open, to: to.clone(), may_rewind: true }).await?.1)
}
