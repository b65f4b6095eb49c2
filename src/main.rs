//! The `iceberg-changes` binary.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    ExitCode::from(datafusion_iceberg_changes::run_command(std::env::args_os()))
}
