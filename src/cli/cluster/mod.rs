//! `scheduler`, `executor` and `sql --ballista`.
//!
//! The client plans the query, so it alone needs the catalog, and every task reads one window.

mod announce;
mod args;
mod client;
pub mod executor;
mod job_error;
mod offload;
pub mod scheduler;
mod settings;
pub mod sql;
mod watchdog;

pub use args::{ClusterArgs, ExecutorArgs, SchedulerArgs};
