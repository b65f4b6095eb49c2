//! Rows of a file whose length is not known until it is opened: a recorded count may be wrong.

use std::ops::{Range, Sub};

use roaring::RoaringBitmap;

/// Rows by position. Positions past the end of the file stand for nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RowSet {
    Only(RoaringBitmap),
    AllBut(RoaringBitmap),
}

impl RowSet {
    pub fn all() -> Self {
        Self::AllBut(RoaringBitmap::new())
    }

    pub fn none() -> Self {
        Self::Only(RoaringBitmap::new())
    }

    /// Whether it is empty in a file of any length.
    pub fn is_none(&self) -> bool {
        matches!(self, Self::Only(rows) if rows.is_empty())
    }

    pub fn contains(&self, row: u32) -> bool {
        match self {
            Self::Only(rows) => rows.contains(row),
            Self::AllBut(left_out) => !left_out.contains(row),
        }
    }

    pub fn has_any(&self, within: Range<u32>) -> bool {
        match self {
            Self::Only(rows) => rows.range(within).next().is_some(),
            Self::AllBut(left_out) => !left_out.contains_range(within),
        }
    }

    /// Its positions in a file of `count` rows.
    pub fn within(self, count: u32) -> RoaringBitmap {
        match self {
            Self::Only(mut rows) => {
                rows.remove_range(count..);
                rows
            }
            Self::AllBut(left_out) => {
                let mut rows = RoaringBitmap::new();
                rows.insert_range(0..count);
                rows - left_out
            }
        }
    }
}

impl Sub for &RowSet {
    type Output = RowSet;

    fn sub(self, other: Self) -> RowSet {
        match (self, other) {
            (RowSet::Only(rows), RowSet::Only(others)) => RowSet::Only(rows - others),
            (RowSet::Only(rows), RowSet::AllBut(spared)) => RowSet::Only(rows & spared),
            (RowSet::AllBut(left_out), RowSet::Only(others)) => RowSet::AllBut(left_out | others),
            (RowSet::AllBut(left_out), RowSet::AllBut(spared)) => RowSet::Only(spared - left_out),
        }
    }
}
