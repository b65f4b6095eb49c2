//! Writes Iceberg tables for tests and benchmarks. It shares no code with the crate.
//!
//! ```ignore
//! let mut table = TestTable::new(2, orders());
//! let first = table.append(&table.batch(json!([[1, "Ada", "SE", 10], [2, "Bo", null, 20]])));
//! table.commit(|c| c.update(Mode::CopyOnWrite, "id = 1", &[("amount", "amount + 1")]));
//! table.commit(|c| c.delete(Mode::MergeOnRead, "country IS NULL"));
//! // SELECT * FROM changes('{table.path()}', {first})
//! ```
//!
//! Every call is synchronous, works inside or outside a runtime, and panics on failure.

// Each test binary and benchmark uses its own part.
#![allow(dead_code, unused_imports)]

mod commit;
mod files;
mod formats;
mod manifests;
mod rows;
mod table;

pub use commit::{Commit, Mode, Scope};
pub use files::{Layout, TableFile};
pub use formats::{Change, commit_in_formats};
pub use rows::{lines, orders, primitive_schema};
pub use table::TestTable;
