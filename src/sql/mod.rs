//! The feed in DataFusion. Each of these uses only those before it:
//!
//! | Module | Job |
//! |---|---|
//! | `access`, `marks`, `placed`, `function_names` | The access hook; knowing our providers; a rule's place |
//! | `workaround`, `live` | DataFusion's bugs; queries that follow a table |
//! | `provider` | The table providers |
//! | `resolve` | A name to a table |
//! | `function`, `rule` | The SQL functions; the keep-deletes rule and the others |
//! | `statement`, `extension` | Running a statement; installing all of it |
//! | `query_view` | A view that is given as SQL |

mod access;
mod extension;
mod function;
mod function_names;
mod live;
mod marks;
mod placed;
mod provider;
mod query_view;
mod resolve;
mod rule;
mod statement;
mod workaround;

pub use access::{Grant, TableAccess, TableRequest};
pub use extension::{ChangesExtension, register};
pub use live::is_live;
pub use placed::{Place, Placed};
pub use provider::{
    ChangesTableProvider, Distributed, LogEntry, SnapshotRange, TableRowsProvider, commit_log,
    list_snapshots, list_steps,
};
#[cfg(feature = "proto")]
pub(crate) use provider::{Filtering, Listed, Listing, Origin};
#[cfg(feature = "proto")]
pub(crate) use resolve::wait_for;
pub use resolve::{register_catalog, register_table};
pub use statement::{load_tables, parse_sql, sql, sql_with_options};
#[cfg(feature = "proto")]
pub(crate) use workaround::{Fence, FenceExec, Irreversible};

/// Those that our plans may call, which a machine that decodes one may not have registered.
#[cfg(feature = "proto")]
pub(crate) fn scalar_functions()
-> impl Iterator<Item = std::sync::Arc<datafusion::logical_expr::ScalarUDF>> {
    function::scalar_functions().chain(workaround::functions())
}
