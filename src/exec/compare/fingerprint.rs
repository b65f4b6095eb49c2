//! 128-bit fingerprints of rows, under a key that is drawn at random and never leaves the process.
//!
//! It is the construction of UMAC (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999): a
//! universal hash, then a cipher. Two NH hashes of 64-bit words, with independent keys, agree on
//! different rows with a chance of at most 2^-128. A value over 128 bytes is first reduced by
//! POLYVAL (RFC 8452), which adds 2^-128 for each 16 bytes of it. AES then hides NH's structure,
//! so that fingerprints can be added up.

use aes::Aes128;
use aes::cipher::{BlockEncrypt, KeyInit};
use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, make_view};
use arrow::datatypes::DataType;
use polyval::Polyval;
use polyval::universal_hash::UniversalHash;

use super::keys::encode_with;
use crate::model::{MapOrder, Result};

/// The longest value that NH takes whole, in blocks of 16 bytes.
const MOST_BLOCKS: usize = 8;
/// A value's first block holds its length, up to `LONGEST_STATED`, and this many of its bytes.
const MOST_INLINE_BYTES: usize = 12;
const LONGEST_STATED: usize = 16 * MOST_BLOCKS + 1;
/// No value's first block is this.
const NULL_BLOCK: u128 = u128::MAX;

/// Equal for equal rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fingerprint {
    pub(super) value: u128,
    /// Further bits, which are independent of `value`.
    pub tag: u32,
}

/// The words that one of the two hashes adds to a block's halves.
#[derive(Clone, Copy)]
struct BlockKey {
    low: u64,
    high: u64,
}

/// Something of each of the two hashes.
#[derive(Clone, Copy, Default)]
struct Both<T> {
    first: T,
    second: T,
}

impl Both<u128> {
    #[inline(always)]
    fn add(&mut self, keys: &Both<BlockKey>, low: u64, high: u64) {
        let product = |key: &BlockKey| {
            u128::from(low.wrapping_add(key.low)) * u128::from(high.wrapping_add(key.high))
        };
        self.first = self.first.wrapping_add(product(&keys.first));
        self.second = self.second.wrapping_add(product(&keys.second));
    }

    #[inline(always)]
    fn add_block(&mut self, keys: &Both<BlockKey>, block: u128) {
        self.add(keys, block as u64, (block >> 64) as u64);
    }
}

struct ColumnKeys {
    /// For the block that holds a fixed-width value, or else the start of a value.
    head: Both<BlockKey>,
    blocks: [Both<BlockKey>; MOST_BLOCKS],
    long_values: Polyval,
}

pub(super) struct Fingerprinter {
    columns: Vec<ColumnKeys>,
    cipher: Aes128,
    map_order: MapOrder,
}

impl Fingerprinter {
    /// For rows of `width` columns.
    pub fn new(width: usize, map_order: MapOrder) -> Self {
        let key = || BlockKey { low: rand::random(), high: rand::random() };
        let keys = || Both { first: key(), second: key() };
        let column = |_| ColumnKeys {
            head: keys(),
            blocks: std::array::from_fn(|_| keys()),
            long_values: Polyval::new(&rand::random::<[u8; 16]>().into()),
        };
        let cipher = Aes128::new(&rand::random::<[u8; 16]>().into());
        Self { columns: (0..width).map(column).collect(), cipher, map_order }
    }

    pub fn of(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Fingerprint>> {
        let mut sums = vec![Both::<u128>::default(); rows];
        for (keys, column) in self.columns.iter().zip(columns) {
            keys.add_column(column, self.map_order, &mut sums)?;
        }
        // CBC-MAC of the two sums. Its inner block gives the tag.
        let number = |block: &aes::Block| u128::from_le_bytes((*block).into());
        let mut inner: Vec<aes::Block> =
            sums.iter().map(|sum| sum.first.to_le_bytes().into()).collect();
        self.cipher.encrypt_blocks(&mut inner);
        let chained = inner.iter().zip(&sums).map(|(block, sum)| number(block) ^ sum.second);
        let mut outer: Vec<aes::Block> = chained.map(|block| block.to_le_bytes().into()).collect();
        self.cipher.encrypt_blocks(&mut outer);
        let both = outer.iter().zip(&inner);
        Ok(both
            .map(|(outer, inner)| Fingerprint { value: number(outer), tag: number(inner) as u32 })
            .collect())
    }
}

impl ColumnKeys {
    fn add_column(
        &self,
        column: &ArrayRef,
        map_order: MapOrder,
        sums: &mut [Both<u128>],
    ) -> Result<()> {
        match (column.data_type(), column.data_type().primitive_width()) {
            (_, Some(4)) => self.add_numbers(column, column.to_data().buffer::<u32>(0), sums),
            (_, Some(8)) => self.add_numbers(column, column.to_data().buffer::<u64>(0), sums),
            (DataType::Utf8, _) => {
                self.add_bytes(
                    column.as_string::<i32>().iter().map(|v| v.map(str::as_bytes)),
                    sums,
                );
            }
            (DataType::Utf8View, _) => self.add_views(column.as_string_view(), sums),
            (DataType::LargeBinary, _) => self.add_bytes(column.as_binary::<i64>().iter(), sums),
            _ => {
                let encoded = encode_with(std::slice::from_ref(column), map_order)?;
                self.add_bytes(encoded.iter().map(|value| Some(value.data())), sums);
            }
        }
        Ok(())
    }

    /// A block is the value and 1, or for NULL two zeros.
    fn add_numbers<T: Copy + Into<u64>>(
        &self,
        column: &ArrayRef,
        values: &[T],
        sums: &mut [Both<u128>],
    ) {
        let rows = sums.iter_mut().zip(values);
        match column.nulls() {
            None => rows.for_each(|(sum, value)| sum.add(&self.head, (*value).into(), 1)),
            Some(nulls) => rows.zip(nulls).for_each(|((sum, value), is_valid)| {
                let value = if is_valid { (*value).into() } else { 0 };
                sum.add(&self.head, value, is_valid.into());
            }),
        }
    }

    fn add_bytes<'a>(
        &self,
        values: impl Iterator<Item = Option<&'a [u8]>>,
        sums: &mut [Both<u128>],
    ) {
        for (sum, value) in sums.iter_mut().zip(values) {
            match value {
                None => sum.add_block(&self.head, NULL_BLOCK),
                Some(bytes) if bytes.len() <= MOST_INLINE_BYTES => {
                    sum.add_block(&self.head, make_view(bytes, 0, 0));
                }
                Some(bytes) => self.add_long(bytes, sum),
            }
        }
    }

    /// Gives what `add_bytes` does. The view of a short value is its block.
    fn add_views(&self, column: &StringViewArray, sums: &mut [Both<u128>]) {
        for (row, (sum, view)) in sums.iter_mut().zip(column.views()).enumerate() {
            let length = *view as u32 as usize;
            if column.is_null(row) {
                sum.add_block(&self.head, NULL_BLOCK);
            } else if length <= MOST_INLINE_BYTES {
                sum.add_block(&self.head, view & u128::MAX >> (8 * (MOST_INLINE_BYTES - length)));
            } else {
                self.add_long(column.value(row).as_bytes(), sum);
            }
        }
    }

    /// The first block is the length and the first 12 bytes. Given the length, the others
    /// determine the rest, so the last may overlap the one before.
    #[inline(always)]
    fn add_long(&self, bytes: &[u8], sum: &mut Both<u128>) {
        let (start, rest) = bytes.split_at(MOST_INLINE_BYTES);
        let mut head = [0; 16];
        head[..4].copy_from_slice(&(bytes.len().min(LONGEST_STATED) as u32).to_le_bytes());
        head[4..].copy_from_slice(start);
        sum.add_block(&self.head, u128::from_le_bytes(head));
        match bytes.last_chunk() {
            None => {
                let block = rest.iter().fold(0, |block, byte| block << 8 | u128::from(*byte));
                sum.add_block(&self.blocks[0], block);
            }
            Some(last) if bytes.len() <= 16 * MOST_BLOCKS => {
                let (whole, _) = rest[..rest.len() - 1].as_chunks();
                for (keys, block) in self.blocks.iter().zip(whole) {
                    sum.add_block(keys, u128::from_le_bytes(*block));
                }
                sum.add_block(&self.blocks[whole.len()], u128::from_le_bytes(*last));
            }
            Some(_) => {
                let mut hash = self.long_values.clone();
                hash.update_padded(rest);
                sum.add_block(&self.blocks[0], u128::from_le_bytes(hash.finalize().into()));
                sum.add_block(&self.blocks[1], bytes.len() as u128);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, StringArray};
    use itertools::Itertools;

    use super::*;

    #[test]
    fn every_byte_and_the_length_count() {
        let edits = (0..200).flat_map(|length| {
            let edited = move |at| (0..length).map(|i| if i == at { 'b' } else { '\0' }).collect();
            (0..=length).map(edited).map(Some)
        });
        let values: Vec<Option<String>> = edits.chain([None]).collect();
        let hasher = Fingerprinter::new(1, MapOrder::Ignored);
        let of = |column: ArrayRef| hasher.of(&[column], values.len()).unwrap();
        let plain = of(Arc::new(StringArray::from(values.clone())));
        assert!(plain.iter().map(|print| print.value).all_unique());
        assert_eq!(plain, of(Arc::new(StringViewArray::from(values.clone()))));
    }

    /// A row whose fingerprint the other side lacks is a change, and is never compared by value.
    #[test]
    fn a_maps_order_counts_only_if_asked() {
        let (keys, values) = (["a", "b", "b", "a"], Int32Array::from(vec![1, 2, 2, 1]));
        let maps = arrow::array::MapArray::new_from_strings(keys.into_iter(), &values, &[0, 2, 4]);
        let maps: [ArrayRef; 1] = [Arc::new(maps.unwrap())];
        let are_equal =
            |order| Fingerprinter::new(1, order).of(&maps, 2).unwrap().iter().all_equal();
        assert!(are_equal(MapOrder::Ignored) && !are_equal(MapOrder::Counts));
    }

    #[test]
    fn what_lies_under_a_null_or_before_a_slice_does_not_count() {
        let nulls = Some(vec![true, false, false, true].into());
        let column: ArrayRef = Arc::new(Int32Array::new(vec![5, 7, 9, 0].into(), nulls));
        let hasher = Fingerprinter::new(1, MapOrder::Ignored);
        let whole = hasher.of(std::slice::from_ref(&column), 4).unwrap();
        assert!(whole[1] == whole[2] && whole[2] != whole[3]);
        assert_eq!(hasher.of(&[column.slice(3, 1)], 1).unwrap(), whole[3..]);
    }
}
