//! Turns chosen columns of rows into bytes that are equal exactly when the values are.
//!
//! NULL equals NULL, NaN equals NaN, 0.0 differs from -0.0, and a map's order does not matter.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, UInt32Array, make_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use arrow::row::{RowConverter, Rows, SortField};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use iceberg::spec::{NestedFieldRef, Type};
use itertools::Itertools;

use crate::model::{Error, Result};

/// Some fields of a batch, each as its column's index and then its place in each struct.
#[derive(Clone, Debug)]
pub(super) struct Key(Vec<Vec<usize>>);

impl Key {
    pub fn columns(indexes: impl IntoIterator<Item = usize>) -> Self {
        Self(indexes.into_iter().map(|at| vec![at]).collect())
    }

    /// The fields `ids` of batches that have the columns `columns`.
    pub fn fields(columns: &[NestedFieldRef], ids: &[i32]) -> Result<Self> {
        fn path(fields: &[NestedFieldRef], id: i32) -> Option<Vec<usize>> {
            fields.iter().enumerate().find_map(|(at, field)| match &*field.field_type {
                _ if field.id == id => Some(vec![at]),
                Type::Struct(record) => Some([vec![at], path(record.fields(), id)?].concat()),
                _ => None,
            })
        }
        let paths = ids.iter().map(|id| path(columns, *id)).collect::<Option<_>>();
        paths.map(Self).ok_or_else(|| Error::bug("a key field is not among the columns read"))
    }

    /// The key's values. A field inside a NULL struct is NULL.
    pub fn arrays(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let descend = |parent: ArrayRef, at: &usize| {
            let child = parent.as_struct().column(*at);
            let nulls = NullBuffer::union(parent.nulls(), child.nulls());
            Ok(make_array(child.to_data().into_builder().nulls(nulls).build()?))
        };
        self.0
            .iter()
            .map(|path| path[1..].iter().try_fold(batch.column(path[0]).clone(), descend))
            .collect()
    }

    pub fn encode(&self, batch: &RecordBatch) -> Result<Rows> {
        encode(&self.arrays(batch)?)
    }
}

pub(super) fn encode(arrays: &[ArrayRef]) -> Result<Rows> {
    let arrays: Vec<_> = arrays.iter().map(with_sorted_maps).try_collect()?;
    let converter = RowConverter::new(
        arrays.iter().map(|array| SortField::new(array.data_type().clone())).collect(),
    )?;
    Ok(converter.convert_columns(&arrays)?)
}

fn has_map(data_type: &DataType) -> bool {
    match data_type {
        DataType::Map(..) => true,
        DataType::List(element) => has_map(element.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_map(field.data_type())),
        _ => false,
    }
}

/// Replaces each map by the sorted list of its entries.
fn with_sorted_maps(array: &ArrayRef) -> Result<ArrayRef> {
    let field = |array: &ArrayRef| Arc::new(Field::new("", array.data_type().clone(), true));
    let list = |offsets: &_, values: ArrayRef| {
        Ok(Arc::new(ListArray::try_new(
            field(&values),
            Clone::clone(offsets),
            values,
            array.nulls().cloned(),
        )?) as _)
    };
    match array.data_type() {
        data_type if !has_map(data_type) => Ok(array.clone()),
        DataType::List(_) => list(
            array.as_list::<i32>().offsets(),
            with_sorted_maps(array.as_list::<i32>().values())?,
        ),
        DataType::Map(..) => {
            let map = array.as_map();
            let (first, last) = (map.offsets()[0], map.offsets()[map.len()]);
            let entries = map.entries().slice(first as usize, (last - first) as usize);
            let entries = with_sorted_maps(&(Arc::new(entries) as ArrayRef))?;
            let encoded = encode(std::slice::from_ref(&entries))?;
            let mut order = (0..entries.len() as u32).collect_vec();
            for (start, end) in
                map.offsets().iter().map(|offset| (offset - first) as usize).tuple_windows()
            {
                order[start..end].sort_unstable_by_key(|entry| encoded.row(*entry as usize));
            }
            let offsets = arrow::buffer::OffsetBuffer::from_lengths(map.offsets().lengths());
            list(&offsets, take(&entries, &UInt32Array::from(order), None)?)
        }
        _ => {
            let children: Vec<_> =
                array.as_struct().columns().iter().map(with_sorted_maps).try_collect()?;
            Ok(Arc::new(StructArray::try_new(
                children.iter().map(field).collect(),
                children,
                array.nulls().cloned(),
            )?))
        }
    }
}

/// Numbers distinct encoded keys from 0. A matching hash alone never makes two keys equal.
#[derive(Default)]
pub(super) struct KeyTable {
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

    /// A filter of the table's keys, for searches that mostly miss.
    pub fn screen(&self) -> Screen {
        let mut screen = Screen(vec![0; (self.len() / 4).next_power_of_two()]);
        for (_, hash) in &self.index {
            let (word, bits) = screen.place(*hash);
            screen.0[word] |= bits;
        }
        screen
    }

    /// The row and number of each key that is in the table, whose screen is `screen`.
    pub fn find_few<'a>(
        &'a self,
        keys: &'a Rows,
        screen: &Screen,
    ) -> impl Iterator<Item = (usize, usize)> + 'a {
        // No branch depends on a key here, so the reads from memory overlap.
        let (mut passed, mut count) = (vec![0; keys.num_rows()], 0);
        for (row, key) in keys.iter().enumerate() {
            let (word, bits) = screen.place(self.hasher.hash_one(key.data()) as u32);
            passed[count] = row;
            count += usize::from(screen.0[word] & bits == bits);
        }
        passed
            .into_iter()
            .take(count)
            .filter_map(|row| Some((row, self.number_of(keys.row(row).data())?)))
    }

    /// The number of each key that is in the table.
    pub fn find<'a>(&'a self, keys: &'a Rows) -> impl Iterator<Item = Option<usize>> + 'a {
        keys.iter().map(|key| self.number_of(key.data()))
    }

    fn number_of(&self, key: &[u8]) -> Option<usize> {
        let hash = self.hasher.hash_one(key) as u32;
        let is_same = |(number, other): &(u32, u32)| {
            *other == hash && key_at(&self.bytes, &self.ends, *number) == key
        };
        self.index.find(spread(hash), is_same).map(|(number, _)| *number as usize)
    }
}

/// A Bloom filter of two to four bytes a key, with each key's bits in one word.
pub(super) struct Screen(Vec<u64>);

impl Screen {
    fn place(&self, hash: u32) -> (usize, u64) {
        let mixed = u64::from(hash).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let bits = 1 << (mixed >> 58) | 1 << (mixed >> 52 & 63) | 1 << (mixed >> 46 & 63);
        (hash as usize & (self.0.len() - 1), bits)
    }
}
