//! The rows of one data file that a run's equality deletes hit, and when.

use roaring::RoaringBitmap;

use crate::plan::Lifetime;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Death {
    pub row: u32,
    pub step: u32,
}

#[derive(Default)]
pub(super) struct Deaths {
    /// Hit by a delete that the run removes.
    by_removed: RoaringBitmap,
    /// Hit by a delete that is live all through the run.
    throughout: RoaringBitmap,
    /// The others. Once settled they are by row, each with its earliest step.
    during: Vec<Death>,
}

pub(crate) struct DeadRows {
    pub at_base: RoaringBitmap,
    pub at_head: RoaringBitmap,
}

impl Deaths {
    pub fn note(&mut self, row: u32, lifetime: Lifetime) {
        match lifetime {
            Lifetime::Removed => self.by_removed.extend([row]),
            Lifetime::Throughout => self.throughout.extend([row]),
            Lifetime::AddedIn(step) => self.during.push(Death { row, step: step as u32 }),
        }
    }

    /// Ends a search.
    pub fn settle(&mut self) {
        self.during.sort_unstable();
        self.during.dedup_by_key(|death| death.row);
        self.during.retain(|death| !self.throughout.contains(death.row));
    }

    pub fn during(&self) -> &[Death] {
        &self.during
    }

    pub fn in_step(&self, step: usize) -> DeadRows {
        let before = |end: usize| {
            let earlier = self.during.iter().filter(|death| (death.step as usize) < end);
            earlier.map(|death| death.row).collect::<RoaringBitmap>() | &self.throughout
        };
        DeadRows { at_base: before(step) | &self.by_removed, at_head: before(step + 1) }
    }

    /// The rows that are dead after the run.
    pub fn at_end(&self) -> RoaringBitmap {
        self.during.iter().map(|death| death.row).collect::<RoaringBitmap>() | &self.throughout
    }

    pub fn memory_size(&self) -> usize {
        self.by_removed.serialized_size()
            + self.throughout.serialized_size()
            + size_of_val(&self.during[..])
    }
}
