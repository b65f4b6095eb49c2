//! Holds credentials, and replaces them before they end.

use std::sync::Arc;
use std::time::Instant;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::Mutex;

use crate::model::{Error, Result};

/// Credentials are renewed this long before they end, unless that is over half their life. It is
/// also how long they are used if nobody says when they end.
pub(crate) const RENEWAL_MARGIN: TimeDelta = TimeDelta::minutes(5);
/// The least time between two renewals that the clock asks for, however wrong it is.
const PAUSE: TimeDelta = TimeDelta::seconds(1);

/// Credentials, or what was built with them.
pub(super) trait Expiring {
    fn expiry(&self) -> Option<DateTime<Utc>>;
}

/// Of callers that need new credentials at the same time, one fetches them and the others share
/// its outcome.
pub(super) struct Renewing<T>(Mutex<State<T>>);

struct State<T> {
    held: Option<Held<T>>,
    /// The last fetch that failed, and when.
    failure: Option<(Instant, Error)>,
}

impl<T> State<T> {
    /// Awaits `fetch`, unless another caller's has failed since `asked_at`.
    async fn fetch(
        &mut self,
        asked_at: Instant,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if let Some((_, error)) = self.failure.as_ref().filter(|(at, _)| *at > asked_at) {
            return Err(error.clone());
        }
        fetch.await.inspect_err(|error| self.failure = Some((Instant::now(), error.clone())))
    }
}

struct Held<T> {
    value: Arc<T>,
    renew_at: DateTime<Utc>,
}

impl<T: Expiring> Held<T> {
    fn new(value: Arc<T>) -> Self {
        let now = Utc::now();
        let usable = match value.expiry() {
            Some(expiry) => expiry - now - RENEWAL_MARGIN.min((expiry - now) / 2),
            None => RENEWAL_MARGIN,
        };
        Held { value, renew_at: now + usable.max(PAUSE) }
    }
}

impl<T: Expiring> Renewing<T> {
    pub fn new(first: Option<Arc<T>>) -> Self {
        Renewing(Mutex::new(State { held: first.map(Held::new), failure: None }))
    }

    /// If `fetch` fails, those that it was to replace serve until they end.
    pub async fn current(&self, fetch: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let (asked_at, mut state) = (Instant::now(), self.0.lock().await);
        if let Some(held) = state.held.as_ref().filter(|held| Utc::now() < held.renew_at) {
            return Ok(held.value.clone());
        }
        let value = match (state.fetch(asked_at, fetch).await, state.held.as_ref()) {
            (Ok(new), _) => Arc::new(new),
            (Err(error), Some(old)) if old.value.expiry().is_none_or(|end| Utc::now() < end) => {
                tracing::warn!("cannot renew the credentials yet: {error}");
                old.value.clone()
            }
            (Err(error), _) => return Err(error),
        };
        Ok(state.held.insert(Held::new(value)).value.clone())
    }

    /// Newer ones than `refused`, which another caller may have fetched already.
    pub async fn replace(
        &self,
        refused: &Arc<T>,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<Arc<T>> {
        let (asked_at, mut state) = (Instant::now(), self.0.lock().await);
        if let Some(newer) = state.held.as_ref().filter(|held| !Arc::ptr_eq(&held.value, refused)) {
            return Ok(newer.value.clone());
        }
        let value = Arc::new(state.fetch(asked_at, fetch).await?);
        Ok(state.held.insert(Held::new(value)).value.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    struct Key(DateTime<Utc>);

    impl Expiring for Key {
        fn expiry(&self) -> Option<DateTime<Utc>> {
            Some(self.0)
        }
    }

    fn key(minutes: i64) -> Key {
        Key(Utc::now() + TimeDelta::minutes(minutes))
    }

    fn due(key: Key) -> Renewing<Key> {
        let held = Some(Held { value: Arc::new(key), renew_at: Utc::now() });
        Renewing(Mutex::new(State { held, failure: None }))
    }

    #[test]
    fn renewal_is_five_minutes_early_or_at_half_time() {
        for (life, seconds_early) in [(60, 300), (4, 120)] {
            let held = Held::new(Arc::new(key(life)));
            assert!((seconds_early - (held.value.0 - held.renew_at).num_seconds()).abs() < 30);
        }
    }

    #[tokio::test]
    async fn a_failed_renewal_matters_only_after_the_end() {
        let failing = || ready(Err(Error::unavailable("down")));
        assert!(due(key(4)).current(failing()).await.is_ok());
        assert!(due(key(-1)).current(failing()).await.is_err());
    }

    #[tokio::test]
    async fn those_who_waited_share_a_failure_and_the_next_caller_tries_again() {
        let keys = Renewing::new(None);
        let slow_failure = keys.current(async {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            Err(Error::unavailable("down"))
        });
        let (first, waiting) = futures::join!(slow_failure, keys.current(ready(Ok(key(60)))));
        assert!(first.is_err() && waiting.is_err());
        assert!(keys.current(ready(Ok(key(60)))).await.is_ok());
    }

    #[tokio::test]
    async fn those_who_were_refused_together_share_one_renewal() {
        let first = Arc::new(key(60));
        let keys = Renewing::new(Some(first.clone()));
        let second = keys.replace(&first, ready(Ok(key(61)))).await.unwrap();
        let third = keys.replace(&first, ready(Ok(key(62)))).await.unwrap();
        assert!(!Arc::ptr_eq(&first, &second) && Arc::ptr_eq(&second, &third));
    }
}
