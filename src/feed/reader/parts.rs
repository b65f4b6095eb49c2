//! Plans a long window in two parts at once, so that its first rows do not wait for the rest.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use crate::exec::{Ordered, PlannedFeed};
use crate::model::{Result, spawn};
use crate::plan::DeltaPlan;
use crate::request::{Query, Window};

/// A shorter window is planned about as soon as its first steps are.
const LONG_WINDOW: usize = 64;
const FIRST_STEPS: usize = 8;

/// Planned steps, and their rows in apply order.
pub(super) struct Part {
    pub plan: Arc<DeltaPlan>,
    pub rows: BoxStream<'static, Result<Ordered>>,
    /// How many steps of the window come after these.
    pub steps_after: usize,
    /// Those steps, which are being planned.
    pub rest: Option<BoxFuture<'static, Result<Part>>>,
}

impl Part {
    /// The first part of `window`.
    pub async fn first(window: &Window<'_>, query: Query, task: &Arc<TaskContext>) -> Result<Self> {
        // Equality deletes are sought in the table once for each part, so they all stay in one.
        let leading = window.heads.iter().take(FIRST_STEPS);
        let count = leading
            .take_while(|head| head.summary("added-equality-deletes").is_none_or(|n| n == "0"))
            .count();
        if window.heads.len() < LONG_WINDOW || count == 0 {
            return Self::plan(window, query, task).await;
        }
        let rest = {
            let later = window.steps(count..window.heads.len()).detach();
            let (query, task) = (query.clone(), task.clone());
            spawn(async move { Self::plan(&later.window()?, query, &task).await })
        };
        let first = Self::plan(&window.steps(0..count), query, task).await?;
        Ok(Self { steps_after: window.heads.len() - count, rest: Some(rest.boxed()), ..first })
    }

    /// All of `window` as one part.
    pub async fn plan(window: &Window<'_>, query: Query, task: &Arc<TaskContext>) -> Result<Self> {
        let planned = PlannedFeed::new(query, window, task, false).await?;
        let (plan, rows) = planned.in_apply_order(task.clone())?;
        Ok(Self { plan: Arc::new(plan), rows, steps_after: 0, rest: None })
    }
}
