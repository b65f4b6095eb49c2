//! What a call of a table function asks for, and the provider that answers it.

use std::sync::Arc;
use std::time::Duration;

use datafusion::catalog::TableProvider;
use datafusion::execution::SessionState;

use super::arguments::Arguments;
use super::loaded_calls::CallKey;
use crate::model::{Bound, ChangesOptions, Error, Result, Shape};
use crate::request::{BoundFeed, Bounds};
use crate::sql::function_names::Function;
use crate::sql::provider::{
    ChangesTableProvider, Comparison, History, Listing, Operand, Origin, QueryTables,
    TableRowsProvider, bind_view,
};
use crate::sql::resolve::{Found, Lookup, Named, shown};

pub(super) struct Call {
    function: Function,
    table: String,
    /// The second side of a diff.
    other_table: Option<String>,
    guess_version: bool,
    pub bounds: Bounds,
    options: ChangesOptions,
    follow: Option<Duration>,
    /// Whether one of Spark's clauses was rewritten to it.
    is_clause: bool,
}

impl Call {
    pub fn parse(key: &CallKey) -> Result<Self> {
        let mut arguments =
            Arguments::new(key.function.usage(), &key.arguments, key.has_parameters)?;
        let table = arguments.table(key.function.tables()[0])?;
        let name = shown(&table);
        let mut call = Self::read(key.function, table, arguments).map_err(|e| e.in_table(&name))?;
        // Each run has its own bounds, so the columns are the table's current ones.
        if key.has_parameters {
            (call.bounds.from, call.bounds.to) = (Bound::Open, Bound::Open);
        }
        Ok(call)
    }

    fn read(function: Function, table: String, mut arguments: Arguments) -> Result<Self> {
        let other_table = function.tables().get(1).map(|name| arguments.table(name)).transpose()?;
        let (guess_version, is_clause) = (arguments.guess_version()?, arguments.is_clause());
        let may_follow = matches!(function, Function::Changes | Function::Events) && !is_clause;
        let follow = if may_follow { arguments.follow()? } else { None };
        let up_to = |to| Bounds { from: Bound::Open, to, may_rewind: false };
        let bounds = match function {
            Function::Snapshots => up_to(Bound::Open),
            Function::TableAt if is_clause => up_to(arguments.as_of_bound()?),
            Function::TableAt => up_to(arguments.one_bound()?),
            Function::Diff => arguments.diff_bounds()?,
            _ if is_clause => arguments.clause_bounds()?,
            _ => arguments.bounds()?,
        };
        let options = match function {
            Function::Snapshots | Function::TableAt => {
                arguments.finish().map(|()| ChangesOptions::new())
            }
            Function::History => arguments.history_options(),
            Function::Diff => arguments.diff_options(),
            Function::Events => arguments.options(ChangesOptions::new().with_shape(Shape::Events)),
            _ if is_clause => arguments.clause_options(),
            _ => arguments.options(ChangesOptions::new()),
        }?;
        Ok(Self { function, table, other_table, guess_version, bounds, options, follow, is_clause })
    }

    pub async fn provider(
        self,
        state: &SessionState,
        tables: &QueryTables,
    ) -> Result<Arc<dyn TableProvider>> {
        let name = shown(&self.table);
        self.load(state, tables).await.map_err(|error: Error| error.in_table(&name))
    }

    async fn load(
        self,
        state: &SessionState,
        tables: &QueryTables,
    ) -> Result<Arc<dyn TableProvider>> {
        let Self { function, guess_version, bounds, options, follow, is_clause, .. } = self;
        let lookup = Lookup { state, tables, guess_version };
        let named = lookup.find_table_or_view(&self.table).await?;
        if let Some(other) = &self.other_table {
            let b = lookup.find_table_or_view(other).await;
            let (a, b) =
                (operand(named), operand(b.map_err(|error| error.in_table(&shown(other)))?));
            let feed = Comparison::bind(state, a, b, bounds, options).await?;
            return Ok(Arc::new(ChangesTableProvider::from(feed)));
        }
        let Found { request, source, table, policy } = match named {
            Named::Table(found) => *found,
            Named::View(view) => {
                if !matches!(function, Function::Changes | Function::Events | Function::Plan)
                    || is_clause
                {
                    return Err(Error::invalid(
                        "this is a view, which only changes(), change_events(), change_plan() and diff() take",
                    ));
                }
                let feed = bind_view(state, &view, bounds, &options).await?;
                return Ok(match function {
                    Function::Plan => Arc::new(Listing::steps(Arc::new(feed), Origin::default())?),
                    _ => Arc::new(ChangesTableProvider { follow, ..feed.into() }.marked_anew()),
                });
            }
        };
        if function == Function::TableAt {
            let rows =
                TableRowsProvider::at(request, source, &table, policy, (bounds.to, is_clause));
            return Ok(Arc::new(rows.await?));
        }
        let origin = Origin::of(request);
        if function == Function::Snapshots {
            return Ok(Arc::new(Listing::snapshots(source, &table, policy, origin)));
        }
        let options = ChangesOptions { policy, ..options };
        let feed = BoundFeed::bind(state, source, &table, bounds, options, None).await?;
        Ok(match function {
            Function::History => Arc::new(History::new(Arc::new(feed), origin)?),
            Function::Plan => Arc::new(Listing::steps(Arc::new(feed), origin)?),
            _ => Arc::new(ChangesTableProvider { origin, follow, ..feed.into() }.marked_anew()),
        })
    }
}

fn operand(named: Named) -> Operand {
    match named {
        Named::Table(found) => {
            let Found { request, source, table, policy } = *found;
            Operand::Table {
                source,
                table: table.into(),
                policy,
                origin: Origin::of(request).into(),
            }
        }
        Named::View(view) => Operand::View(view),
    }
}
