//! How often a failure that may pass is retried, and how long each wait is.
//!
//! One request to a store or catalog is retried a few times quickly, so that a query outlasts a
//! hiccup. A feed then retries its whole step, more slowly.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::error::Result;

/// The wait before a feed's first retry.
#[doc(hidden)]
pub const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Retries of one request. They are few, so that a query on a dead server fails in seconds.
pub(crate) const REQUEST_RETRIES: usize = 5;
/// No request is retried later than this after its first try.
pub(crate) const REQUEST_PATIENCE: Duration = Duration::from_secs(90);

/// A feed's retries in a row, unless its user says otherwise.
#[doc(hidden)]
pub const fn default_retries(follows: bool) -> usize {
    if follows { 20 } else { 5 }
}

/// The waits before `times` retries of a feed in a row.
pub(crate) fn retry_delays(first: Duration, times: usize) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(LONGEST_RETRY_DELAY)
        .with_max_times(times)
        .build()
}

/// Makes `request` until it succeeds, fails for good or has used its retries.
pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(
    request: impl Fn() -> F,
) -> Result<T> {
    let start = Instant::now();
    let mut delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_factor(1.5)
        .with_jitter()
        .with_max_times(REQUEST_RETRIES)
        .build();
    loop {
        let error = match request().await {
            Err(error) if error.is_retryable() => error,
            outcome => return outcome,
        };
        let delay = delays.next().map(|delay| error.retry_delay(delay));
        let Some(delay) = delay.filter(|delay| start.elapsed() + *delay < REQUEST_PATIENCE) else {
            return Err(error);
        };
        match error.retry_after() {
            Some(_) => tracing::warn!("retrying in {delay:.1?}, as the server asks: {error}"),
            None => tracing::debug!("asking again in {delay:.1?}: {error}"),
        }
        tokio::time::sleep(delay).await;
    }
}
