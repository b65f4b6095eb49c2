//! The two sides of a step, and pairs with one value for each.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// Which of a step's two states a changed row belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Side {
    /// In the base only.
    Delete = 0,
    /// In the head only.
    Insert = 1,
}

impl Side {
    /// Both sides, in apply order.
    pub const BOTH: [Side; 2] = [Side::Delete, Side::Insert];
}

/// One value for each [`Side`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sides<T> {
    pub deletes: T,
    pub inserts: T,
}

impl<T> Sides<T> {
    pub fn from_fn(mut value: impl FnMut(Side) -> T) -> Self {
        Self { deletes: value(Side::Delete), inserts: value(Side::Insert) }
    }

    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Sides<U> {
        Sides { deletes: convert(self.deletes), inserts: convert(self.inserts) }
    }
}

impl Sides<bool> {
    pub const BOTH: Self = Self { deletes: true, inserts: true };

    pub fn any(self) -> bool {
        self.deletes || self.inserts
    }
}

impl<T> Index<Side> for Sides<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Delete => &self.deletes,
            Side::Insert => &self.inserts,
        }
    }
}

impl<T> IndexMut<Side> for Sides<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Delete => &mut self.deletes,
            Side::Insert => &mut self.inserts,
        }
    }
}
