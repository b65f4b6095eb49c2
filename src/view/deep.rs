//! Recursion over a view's operators, which may be hundreds deep.

use futures::future::{BoxFuture, poll_fn};

/// What one level may take, with the planning of a stage at the bottom.
const RED_ZONE_BYTES: usize = 1 << 20;
const STACK_BYTES: usize = 8 << 20;

pub(super) fn deep<T>(level: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(RED_ZONE_BYTES, STACK_BYTES, level)
}

pub(super) fn deep_future<'a, T>(level: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    let mut level = Box::pin(level);
    Box::pin(poll_fn(move |context| deep(|| level.as_mut().poll(context))))
}
