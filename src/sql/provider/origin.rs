//! How a provider came by its table, and what each scan of it therefore works out again.
//!
//! A plan may outlive a commit, and be run by another user or with other parameters. So a scan loads
//! the table, asks the access hook and reads the bounds anew.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::Session;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;

use super::parameters::{Parameters, carries_parameters};
use super::query_tables::QueryTables;
use super::run::Run;
use crate::catalog::TableSource;
use crate::model::{Error, Policy, Result};
use crate::request::BoundFeed;
use crate::sql::access::{TableRequest, hook_of, no_such_table};
use crate::table::LoadedTable;

#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    /// What to ask the access hook. `None` for a feed that the engine made itself.
    pub request: Option<TableRequest>,
    pub parameters: Option<Parameters>,
    /// Once the analyzer has run, the same for all providers of one plan.
    pub plan: Option<Arc<QueryTables>>,
    /// Whether its session has an access hook, which a scan elsewhere would not ask.
    #[cfg_attr(not(feature = "proto"), allow(dead_code))]
    pub needs_grant: bool,
}

/// A table as one scan may read it.
pub(super) struct Opened {
    run: Arc<Run>,
    pub source: TableSource,
    pub table: LoadedTable,
    pub policy: Option<Arc<Policy>>,
    /// Whether the access hook chose another source or policy than the provider has.
    is_regranted: bool,
}

impl Origin {
    pub fn of(request: TableRequest) -> Self {
        Self { request: Some(request), ..Self::default() }
    }

    /// `source` and `policy` are the provider's, which stand unless the session has a hook to ask.
    pub(super) async fn open(
        &self,
        source: &TableSource,
        policy: &Option<Arc<Policy>>,
        session: &dyn Session,
    ) -> Result<Opened> {
        let run = Run::of(session, self.plan.as_ref());
        let Some((hook, request)) = hook_of(session).zip(self.request.as_ref()) else {
            let table = run.tables.load(source, session).await;
            let table = table.map_err(|error| error.concealed_if(policy.is_some()))?;
            let (source, policy) = (source.clone(), policy.clone());
            return Ok(Opened { run, source, table, policy, is_regranted: false });
        };
        let grant = hook.grant(request, session).await?;
        let grant = grant.ok_or_else(|| no_such_table().in_table(source.name()))?;
        let (granted, table, granted_policy) =
            run.tables.load_granted(grant, source.name(), session).await?;
        let is_regranted = !granted.is_same_table(source) || granted_policy != *policy;
        Ok(Opened { run, source: granted, table, policy: granted_policy, is_regranted })
    }

    /// `feed` as a scan with `filters` reads it now, and the filters that are left.
    pub(super) async fn open_feed(
        &self,
        feed: &Arc<BoundFeed>,
        filters: &[Expr],
        session: &dyn Session,
    ) -> Result<(Opened, Arc<BoundFeed>, Vec<Expr>)> {
        let bounds = self.parameters.as_ref().map(|given| given.bounds(filters, session));
        let bounds = bounds.transpose().map_err(|error| error.in_table(feed.source.name()))?;
        let filters =
            filters.iter().filter(|filter| !carries_parameters(filter)).cloned().collect();
        let opened = self.open(&feed.source, &feed.options.policy, session).await?;
        if bounds.is_none() && !opened.is_regranted {
            return Ok((opened, feed.clone(), filters));
        }
        if !opened.is_regranted {
            feed.check_uuid(opened.table.uuid())?;
        }
        let (source, policy) = (opened.source.clone(), opened.policy.clone());
        let bounds = bounds.unwrap_or_else(|| feed.bounds.clone());
        let feed = feed.bound_again(session, source, &opened.table, bounds, policy).await?;
        Ok((opened, Arc::new(feed), filters))
    }
}

impl Opened {
    /// Ends the scan, so that the query's other scans see the same versions.
    pub fn finish(self, operator: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        self.run.add(&operator);
        operator
    }
}

/// Where the columns that a plan wants of the schema `planned` are in the schema `now`.
pub(super) fn projection_in(
    now: &Schema,
    planned: &Schema,
    projection: Option<&Vec<usize>>,
) -> Result<Vec<usize>> {
    let all = (0..planned.fields().len()).collect();
    let place = |at: &usize| {
        let wanted = planned.field(*at);
        // A table's column may have the name of a change column, so its own place comes first.
        let mut places = [*at].into_iter().chain(0..now.fields().len());
        places.find(|at| now.fields().get(*at).is_some_and(|field| **field == *wanted)).ok_or_else(
            || {
                Error::invalid(format!(
                    "the column `{}` may not be read, or has changed since the query was planned",
                    wanted.name()
                ))
            },
        )
    };
    projection.unwrap_or(&all).iter().map(place).collect()
}
