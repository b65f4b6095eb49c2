//! `iceberg_changes._native`: the engine as the Python package calls it.
//!
//! Arguments arrive checked and in one form, and rows leave by Arrow's C stream interface.
//! `iceberg_changes/_native.pyi` gives the Python types.

#[cfg(all(target_os = "linux", feature = "mimalloc"))]
#[path = "../allocator.rs"]
mod allocator;
mod debezium;
mod diff;
mod engine;
mod errors;
mod feed;
mod follow;
mod logs;
mod parameters;
mod query;
mod rows;
mod session;
mod source;
mod spool;
mod sync;
mod table;

use std::ffi::OsString;
use std::io::Write;

use pyo3::prelude::*;

/// Runs the `iceberg-changes` command, and returns its exit code.
#[pyfunction]
fn run_command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    let when_short = || {
        #[cfg(all(target_os = "linux", feature = "mimalloc"))]
        allocator::return_freed_memory_soon();
    };
    let code = py.detach(|| datafusion_iceberg_changes::run_command_with(args, when_short));
    // Python's exit does not flush Rust's buffer.
    std::io::stdout().flush().ok();
    code
}

/// Retries in a row, unless the caller says otherwise.
#[pyfunction]
fn default_retries(follows: bool) -> usize {
    datafusion_iceberg_changes::default_retries(follows)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{default_retries, run_command};
    #[pymodule_export]
    use crate::debezium::Messages;
    #[pymodule_export]
    use crate::diff::diff;
    #[pymodule_export]
    use crate::engine::at_exit;
    #[pymodule_export]
    use crate::feed::Window;
    #[pymodule_export]
    use crate::follow::{CursorFile, Step, Steps};
    #[pymodule_export]
    use crate::query::{snapshots, sql};
    #[pymodule_export]
    use crate::rows::{Batches, Rows};
    #[pymodule_export]
    use crate::session::Session;
    #[pymodule_export]
    use crate::sync::{sync, verify};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
