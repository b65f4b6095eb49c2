//! Finds a data file's live rows by key. Memory is eight bytes for each; the keys are on disk.

use std::io;

use foldhash::HashSet;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::budget::Claim;
use super::disk_values::DiskValues;
use crate::exec::source::file_id::FileId;

#[derive(Clone, Copy)]
struct Entry {
    hash: u32,
    row: u32,
}

/// A file's rows, by the hashes of their keys.
pub(super) struct RowsByHash {
    entries: Vec<Entry>,
    memory: Claim,
}

impl RowsByHash {
    pub const BYTES_PER_ROW: u64 = size_of::<Entry>() as u64;

    pub fn new(memory: Claim) -> Self {
        Self { entries: vec![], memory }
    }

    /// Adds the file's next rows.
    pub fn add(&mut self, hashes: impl ExactSizeIterator<Item = u32>) -> io::Result<()> {
        if !self.memory.try_grow(hashes.len() as u64 * Self::BYTES_PER_ROW) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let rows = self.entries.len() as u32..;
        self.entries.extend(hashes.zip(rows).map(|(hash, row)| Entry { hash, row }));
        Ok(())
    }

    /// Makes it ready to be searched.
    pub fn finish(&mut self) {
        self.entries.sort_unstable_by_key(|entry| entry.hash);
        self.entries.shrink_to_fit();
    }

    /// The rows that have one of `hashes`, in order.
    pub fn rows_with(&self, hashes: &HashSet<u32>) -> Vec<u32> {
        /// About how many entries can be looked at in the time of one binary search.
        const SEARCH_COST: usize = 32;
        let mut rows = if self.entries.len() < SEARCH_COST * hashes.len() {
            let entries = self.entries.iter().filter(|entry| hashes.contains(&entry.hash));
            entries.map(|entry| entry.row).collect_vec()
        } else {
            let with_hash = |hash: &u32| {
                let (hash, first) =
                    (*hash, self.entries.partition_point(|entry| entry.hash < *hash));
                self.entries[first..].iter().take_while(move |entry| entry.hash == hash)
            };
            hashes.iter().flat_map(with_hash).map(|entry| entry.row).collect_vec()
        };
        rows.sort_unstable();
        rows
    }
}

pub(crate) struct KeyIndex {
    pub(super) file: FileId,
    pub(super) columns: Vec<NestedFieldRef>,
    pub(super) rows: RowsByHash,
    pub(super) keys: DiskValues,
    /// The digest of the deletes whose rows have been removed; 0 for none.
    pub applied: u64,
}

impl KeyIndex {
    /// The rows whose key has one of `hashes` and gets a number from `number_of`, with that number.
    pub fn find(
        &self,
        hashes: &HashSet<u32>,
        number_of: impl Fn(&[u8]) -> Option<usize>,
    ) -> io::Result<Vec<(u32, usize)>> {
        let rows = self.rows.rows_with(hashes);
        let mut found = Vec::new();
        self.keys
            .read(&rows, |row, key| found.extend(number_of(key).map(|number| (row, number))))?;
        Ok(found)
    }

    /// Takes out the `dead` rows, after which the deletes with the digest `applied` hit none.
    pub fn remove(&mut self, dead: &RoaringBitmap, applied: u64) {
        self.applied = applied;
        let Some(last) = dead.max() else { return };
        let mut is_dead = vec![0u64; last as usize / 64 + 1];
        dead.iter().for_each(|row| is_dead[row as usize / 64] |= 1 << (row % 64));
        let is_live = |row: u32| {
            is_dead.get(row as usize / 64).is_none_or(|bits| bits >> (row % 64) & 1 == 0)
        };
        let RowsByHash { entries, memory } = &mut self.rows;
        entries.retain(|entry| is_live(entry.row));
        if entries.len() < entries.capacity() / 2 {
            entries.shrink_to_fit();
            memory.shrink_to(size_of_val(&entries[..]) as u64);
        }
    }
}
