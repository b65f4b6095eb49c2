//! The crate as a guest in a query engine.

mod access;
mod installing;
mod planning;
mod rules;
mod tenants;
mod wrappers;

use std::sync::Arc;

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    ChangesOptions, ChangesTableProvider, TableSource, register, register_table,
};
pub use wrappers::{Wrapping, wrapping_session};

use crate::harness::{Outcome, config, fixture};

fn people() -> TableSource {
    TableSource::path(fixture("copy_on_write"))
}

/// A session as `register` leaves it, with that table as `orders`.
async fn embedded() -> SessionContext {
    let ctx = SessionContext::new_with_config(config());
    register(&ctx).unwrap();
    register_table(&ctx, "orders", people()).await.unwrap();
    ctx
}

/// It deletes (4, Di, NULL, 40) and (7, Gus, SE, 70).
async fn two_deletes(ctx: &SessionContext) -> ChangesTableProvider {
    let options = ChangesOptions::new();
    ChangesTableProvider::try_new(&ctx.state(), people(), "seq:3", "seq:4", options).await.unwrap()
}

async fn register_two_deletes(ctx: &SessionContext) {
    ctx.register_table("f", Arc::new(two_deletes(ctx).await)).unwrap();
}

/// The sorted rows that plain `ctx.sql` gives, with commas between them, or else its error.
async fn ask(ctx: &SessionContext, query: &str) -> String {
    match async { Outcome::of(ctx.sql(query).await?).await }.await {
        Ok(outcome) => outcome.rows().join(","),
        Err(error) => format!("error: {error}"),
    }
}

async fn assert_refused(ctx: &SessionContext, query: &str, reason: &str) {
    let answer = ask(ctx, query).await;
    assert!(answer.starts_with("error: ") && answer.contains(reason), "{query}\n{answer}");
}
