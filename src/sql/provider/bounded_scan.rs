//! Plans a scan of a table's feed between two bounds.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::physical_plan::ExecutionPlan;

use crate::exec::{PlannedFeed, Replan};
use crate::model::{ChangesOptions, Result};
use crate::plan::DeltaPlan;
use crate::request::{BoundFeed, Bounds, Query, Window};
use crate::sql::workaround::with_rules;
use crate::table::LoadedTable;

/// Marks a session whose physical plans run on several machines:
/// `SessionConfig::new().with_extension(Arc::new(Distributed))`.
///
/// Its feeds split a large group of rewritten files by a hash shuffle, where one process would
/// share the group among its cores.
#[derive(Clone, Copy, Debug)]
pub struct Distributed;

/// What a scan of `feed` without filters reads in `table`.
pub(super) async fn plan_of(
    feed: &BoundFeed,
    table: &LoadedTable,
    session: &dyn Session,
) -> Result<DeltaPlan> {
    let (query, window) = (feed.query(session, None, &[], None)?, feed.window(table).await?);
    Ok(PlannedFeed::new(query, &window, &session.task_ctx(), false).await?.plan)
}

/// The operator for `query` on the steps that `feed` has in `table`.
pub(super) async fn scan_bounded(
    feed: &BoundFeed,
    query: Query,
    table: &LoadedTable,
    session: &dyn Session,
    is_distributed: bool,
) -> Result<Arc<dyn ExecutionPlan>> {
    let is_distributed =
        is_distributed || session.config().get_extension::<Distributed>().is_some();
    let window = feed.window(table).await?;
    let planned =
        PlannedFeed::new(query.clone(), &window, &session.task_ctx(), is_distributed).await?;
    // A column that shares its name with a change column is ambiguous to a conjunct.
    if is_distributed || with_rules(session).is_none() || feed.output.check_names().is_err() {
        return planned.into_operator();
    }
    // A bound such as '2 hours ago' would name another snapshot later.
    let bounds = Bounds { from: window.from.into(), to: window.to.into(), may_rewind: true };
    planned.with_replan(replan(table.clone(), bounds, feed.options.clone(), query)).into_operator()
}

fn replan(table: LoadedTable, bounds: Bounds, options: ChangesOptions, query: Query) -> Replan {
    Arc::new(move |conjuncts, context| {
        let (table, bounds, options, mut query) =
            (table.clone(), bounds.clone(), options.clone(), query.clone());
        query.filters.conjuncts.extend(conjuncts);
        Box::pin(async move {
            let window = Window::resolve(&table, &bounds, &options).await?;
            Ok(PlannedFeed::new(query, &window, &context, false).await?.into_spec())
        })
    })
}
