//! A hash table of encoded keys.

use std::hash::BuildHasher;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use arrow::row::Rows;
use futures::TryStreamExt;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use tokio::task::coop::consume_budget;

use super::bloom_filter::BloomFilter;
use super::keys::Key;
use crate::exec::runtime::SpillBuffer;
use crate::model::Result;

/// Numbers distinct encoded keys from 0. A matching hash alone never makes two keys equal.
#[derive(Default)]
pub(crate) struct KeyTable {
    /// Each key's number and the half of its hash that places it.
    index: HashTable<(u32, u32)>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    hasher: foldhash::fast::RandomState,
}

fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

fn key_at<'a>(bytes: &'a [u8], ends: &[usize], number: u32) -> &'a [u8] {
    let number = number as usize;
    &bytes[number.checked_sub(1).map_or(0, |previous| ends[previous])..ends[number]]
}

impl KeyTable {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn memory_size(&self) -> usize {
        self.index.allocation_size()
            + self.bytes.capacity()
            + self.ends.capacity() * size_of::<usize>()
    }

    /// The number of each key, giving new keys the next ones.
    pub fn insert(&mut self, keys: &Rows) -> Vec<usize> {
        let Self { index, bytes, ends, hasher } = self;
        index.reserve(keys.num_rows(), |(_, hash)| spread(*hash));
        bytes.reserve(keys.lengths().sum());
        let number = |key: arrow::row::Row| {
            let (key, hash) = (key.data(), hasher.hash_one(key.data()) as u32);
            let is_same = |(number, other): &(u32, u32)| {
                *other == hash && key_at(bytes, ends, *number) == key
            };
            match index.entry(spread(hash), is_same, |(_, hash)| spread(*hash)) {
                Entry::Occupied(entry) => entry.get().0 as usize,
                Entry::Vacant(entry) => {
                    entry.insert((ends.len() as u32, hash));
                    bytes.extend_from_slice(key);
                    ends.push(bytes.len());
                    ends.len() - 1
                }
            }
        };
        keys.iter().map(number).collect()
    }

    /// The distinct keys.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len() as u32).map(|number| key_at(&self.bytes, &self.ends, number))
    }

    /// A filter of the table's keys, for searches that mostly miss.
    pub fn bloom_filter(&self) -> BloomFilter {
        let mut filter = BloomFilter::with_capacity(self.len());
        self.index.iter().for_each(|(_, hash)| filter.insert(*hash));
        filter
    }

    /// The row and number of each key that is in the table, whose filter is `filter`.
    pub fn find_few<'a>(
        &'a self,
        keys: &'a Rows,
        filter: &BloomFilter,
    ) -> impl Iterator<Item = (usize, usize)> + 'a {
        // No branch depends on a key here, so the reads from memory overlap.
        let (mut passed, mut count) = (vec![0; keys.num_rows()], 0);
        for (row, key) in keys.iter().enumerate() {
            passed[count] = row;
            count += usize::from(filter.may_contain(self.hasher.hash_one(key.data()) as u32));
        }
        passed.truncate(count);
        passed.into_iter().filter_map(|row| Some((row, self.number_of(keys.row(row).data())?)))
    }

    /// Whether each of `rows` has a `key` in the table whose number `accept` accepts.
    pub async fn choose(
        &self,
        key: &Key,
        rows: &SpillBuffer,
        mut accept: impl FnMut(usize) -> bool,
    ) -> Result<BooleanBuffer> {
        if self.ends.is_empty() {
            return Ok(BooleanBuffer::new_unset(rows.rows()));
        }
        let (mut chosen, mut batches) = (BooleanBufferBuilder::new(rows.rows()), rows.read().await);
        while let Some(batch) = batches.try_next().await? {
            let keys = key.encode(&batch)?;
            self.find(&keys).for_each(|number| chosen.append(number.is_some_and(&mut accept)));
            consume_budget().await;
        }
        Ok(chosen.finish())
    }

    /// The number of each key that is in the table.
    pub fn find<'a>(&'a self, keys: &'a Rows) -> impl Iterator<Item = Option<usize>> + 'a {
        keys.iter().map(|key| self.number_of(key.data()))
    }

    pub fn number_of(&self, key: &[u8]) -> Option<usize> {
        let hash = self.hasher.hash_one(key) as u32;
        let is_same = |(number, other): &(u32, u32)| {
            *other == hash && key_at(&self.bytes, &self.ends, *number) == key
        };
        self.index.find(spread(hash), is_same).map(|(number, _)| *number as usize)
    }
}
