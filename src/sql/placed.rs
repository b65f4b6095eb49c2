//! A rule, with where it belongs in one of a session's lists.

use std::fmt;
use std::sync::Arc;

/// Where a rule goes in its list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Ahead of all that the list has.
    First,
    /// Behind all that the list has.
    Last,
    /// Just ahead of the first rule of this name, or else last.
    Before(&'static str),
    /// Just behind the last rule of this name, or else last.
    After(&'static str),
}

/// One of the rules of a [`ChangesExtension`](crate::ChangesExtension).
pub struct Placed<R: ?Sized> {
    /// The rule.
    pub rule: Arc<R>,
    /// Where it goes.
    pub place: Place,
}

impl<R: ?Sized> Placed<R> {
    /// Adds those of `placed` whose names `rules` lack. Those with the same place keep their order.
    pub(crate) fn insert_all(placed: &[Self], rules: &mut Vec<Arc<R>>, name: fn(&R) -> &str) {
        let theirs = std::mem::take(rules);
        let is_new = |ours: &&Self| theirs.iter().all(|rule| name(rule) != name(&ours.rule));
        let placed: Vec<_> = placed.iter().filter(is_new).collect();
        let slot = |place| match place {
            Place::First => Some(0),
            Place::Last => None,
            Place::Before(other) => theirs.iter().position(|rule| name(rule) == other),
            Place::After(other) => {
                theirs.iter().rposition(|rule| name(rule) == other).map(|at| at + 1)
            }
        };
        for at in 0..=theirs.len() {
            let here = placed.iter().filter(|ours| slot(ours.place).unwrap_or(theirs.len()) == at);
            rules.extend(here.map(|ours| ours.rule.clone()).chain(theirs.get(at).cloned()));
        }
    }
}

impl<R: ?Sized> Clone for Placed<R> {
    fn clone(&self) -> Self {
        Self { rule: self.rule.clone(), place: self.place }
    }
}

impl<R: ?Sized + fmt::Debug> fmt::Debug for Placed<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {:?}", self.place, self.rule)
    }
}
