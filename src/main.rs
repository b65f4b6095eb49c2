//! The `iceberg-changes` binary.

mod allocator;

use std::process::ExitCode;

use datafusion_iceberg_changes::run_command_with;

fn main() -> ExitCode {
    ExitCode::from(run_command_with(std::env::args_os(), allocator::return_freed_memory_soon))
}
