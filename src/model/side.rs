//! The two sides of a step, and pairs with one value for each.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// Which of a step's two states a changed row belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Side {
    /// In the base only.
    Delete,
    /// In the head only.
    Insert,
}

impl Side {
    pub fn other(self) -> Side {
        match self {
            Side::Delete => Side::Insert,
            Side::Insert => Side::Delete,
        }
    }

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

    pub fn try_from_fn<E>(mut value: impl FnMut(Side) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self { deletes: value(Side::Delete)?, inserts: value(Side::Insert)? })
    }

    pub fn take(self, side: Side) -> T {
        match side {
            Side::Delete => self.deletes,
            Side::Insert => self.inserts,
        }
    }

    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Sides<U> {
        Sides { deletes: convert(self.deletes), inserts: convert(self.inserts) }
    }
}

impl<T> IntoIterator for Sides<T> {
    type Item = (Side, T);
    type IntoIter = std::array::IntoIter<(Side, T), 2>;

    /// In apply order.
    fn into_iter(self) -> Self::IntoIter {
        [(Side::Delete, self.deletes), (Side::Insert, self.inserts)].into_iter()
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
