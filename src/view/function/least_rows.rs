//! A group's few least rows, so that the least is still known after it has left.
//!
//! Rows are bytes in Arrow's row format. Of 5, 1, 1, 9 with room for two, it keeps 1 twice and 5 once, and
//! is *cut*: it knows all rows up to 5 and none beyond. Its bytes are part of a view's stored state.

use std::iter::repeat_n;

use smallvec::SmallVec;

use crate::model::{Error, Result, push_varints, take_varints};

/// How many of a group's least rows are shown. It has room for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::view) struct Depth(pub usize);

impl Depth {
    pub const ONE: Self = Self(1);

    pub(super) const fn most_rows(self) -> usize {
        self.0 + self.0 / 2 + 5
    }

    /// It takes a second spare row and more only while those before have fewer bytes.
    fn most_bytes(self) -> usize {
        96 * self.0
    }
}

pub(super) const FEW_ROWS: usize = Depth::ONE.most_rows();

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    row: SmallVec<[u8; 24]>,
    copies: i64,
    /// No row that comes before it has a greater rank. It is not stored.
    rank: i64,
}

/// The same rows give the same value, in whatever order or parts they are added.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct LeastRows {
    /// Distinct, and in order.
    entries: Vec<Entry>,
    is_cut: bool,
}

/// How many rows are left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::view) enum Supply {
    Ample,
    /// It is worth refilling, if the group's table is read anyway.
    Low,
    /// Not all of the rows that are shown are known.
    Out,
}

impl LeastRows {
    /// Adding a row of a greater rank changes nothing.
    pub fn greatest_rank(&self) -> i64 {
        self.entries.last().filter(|_| self.is_cut).map_or(i64::MAX, |entry| entry.rank)
    }

    pub fn add(&mut self, row: &[u8], copies: i64, rank: i64, depth: Depth) {
        let before = self.entries.len();
        self.count(row, copies, rank);
        if self.entries.len() > before {
            self.trim(depth);
        }
    }

    /// Adds the rows of `other`, or with a `sign` of -1 takes them out.
    fn add_all(&mut self, other: &Self, sign: i64) {
        if other.is_cut {
            let last = other.entries.last().map(|entry| &entry.row);
            let reaches = |own: &Self| own.entries.last().map(|entry| &entry.row) <= last;
            if !(self.is_cut && reaches(self)) {
                self.entries.retain(|entry| Some(&entry.row) <= last);
                self.is_cut = false;
            }
        }
        for entry in &other.entries {
            self.count(&entry.row, sign * entry.copies, entry.rank);
        }
        self.is_cut |= other.is_cut;
    }

    pub fn merge(&mut self, other: Self, depth: Depth) {
        if *self == Self::default() {
            *self = other;
            return;
        }
        self.add_all(&other, 1);
        self.trim(depth);
    }

    /// What is known of it once the rows `leaving` have gone and those `entering` have come.
    pub fn changed(mut self, leaving: &Self, entering: &Self, depth: Depth) -> Self {
        self.add_all(entering, 1);
        self.add_all(leaving, -1);
        self.entries.retain(|entry| entry.copies != 0);
        if self.entries.iter().any(|entry| entry.copies < 0) {
            return Self { entries: vec![], is_cut: true };
        }
        self.trim(depth);
        self
    }

    fn count(&mut self, row: &[u8], copies: i64, rank: i64) {
        match self.entries.binary_search_by(|entry| entry.row[..].cmp(row)) {
            Ok(at) => self.entries[at].copies += copies,
            Err(at) if self.is_cut && at == self.entries.len() => {}
            Err(at) => {
                // Most groups have one row, or as many as there is room for.
                let most = Depth::ONE.most_bytes().div_ceil(row.len().max(1)).clamp(2, FEW_ROWS);
                let room = if self.entries.is_empty() { 1 } else { most + 1 };
                self.entries.reserve_exact(room.saturating_sub(self.entries.len()));
                self.entries.insert(at, Entry { row: SmallVec::from_slice(row), copies, rank });
            }
        }
    }

    fn trim(&mut self, depth: Depth) {
        let mut bytes = 0;
        let is_too_many = |(at, entry): (usize, &Entry)| {
            let is_full = at == depth.most_rows() || (at > depth.0 && bytes >= depth.most_bytes());
            bytes += entry.row.len();
            is_full
        };
        if let Some(room) = self.entries.iter().enumerate().position(is_too_many) {
            self.entries.truncate(room);
            self.is_cut = true;
        }
    }

    /// The memory that it points to.
    pub fn heap_bytes(&self) -> usize {
        let spilled = self.entries.iter().filter(|entry| entry.row.spilled());
        self.entries.capacity() * size_of::<Entry>()
            + spilled.map(|entry| entry.row.capacity()).sum::<usize>()
    }

    /// Whether it is cut. Then for each row its copies, how many bytes it shares with the row before and
    /// how many more it has, as varints, and those bytes.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(self.is_cut.into());
        let mut before: &[u8] = &[];
        for Entry { row, copies, .. } in &self.entries {
            let shared = before.iter().zip(row).take_while(|(a, b)| a == b).count();
            push_varints(out, [*copies as usize, shared, row.len() - shared]);
            out.extend(&row[shared..]);
            before = row;
        }
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        let (is_cut, rows) = written_rows(bytes)?;
        let mut entries = SmallVec::<[Entry; FEW_ROWS]>::new();
        for written in rows {
            let (copies, shared, more) = written?;
            let before = entries.last().map_or(&[][..], |entry| &entry.row);
            let mut row = SmallVec::from_slice(before.get(..shared).ok_or_else(cut_short)?);
            row.extend_from_slice(more);
            entries.push(Entry { row, copies: copies as i64, rank: i64::MAX });
        }
        Ok(Self { entries: entries.into_vec(), is_cut })
    }

    /// The least of the rows that have these `bytes`.
    pub fn least_in(bytes: &[u8]) -> Result<Option<&[u8]>> {
        Ok(written_rows(bytes)?.1.next().transpose()?.map(|(_, _, row)| row))
    }

    /// The rows that are shown, in order and each as often as it occurs.
    pub fn shown(&self, depth: Depth) -> impl Iterator<Item = &[u8]> {
        let copies = self.entries.iter().map(|entry| repeat_n(&*entry.row, entry.copies as usize));
        copies.flatten().take(depth.0)
    }

    pub fn supply_in(bytes: &[u8], depth: Depth) -> Result<Supply> {
        let (is_cut, rows) = written_rows(bytes)?;
        if !is_cut {
            return Ok(Supply::Ample);
        }
        let (mut count, mut all_copies, mut bytes) = (0, 0, 0);
        for row in rows {
            let (copies, shared, more) = row?;
            (count, all_copies, bytes) =
                (count + 1, all_copies + copies, bytes + shared + more.len());
        }
        let could_be_many_more = count <= depth.0 + 2 && 3 * bytes <= 2 * depth.most_bytes();
        Ok(match count <= depth.0 || could_be_many_more {
            _ if all_copies < depth.0 => Supply::Out,
            true => Supply::Low,
            false => Supply::Ample,
        })
    }
}

/// A row's copies, how many bytes it shares with the row before, and its other bytes.
type WrittenRow<'a> = (usize, usize, &'a [u8]);

/// Whether what [`LeastRows::write`] wrote is cut, and its rows.
fn written_rows(bytes: &[u8]) -> Result<(bool, impl Iterator<Item = Result<WrittenRow<'_>>>)> {
    let (is_cut, mut rest) = bytes.split_first().ok_or_else(cut_short)?;
    let rows = std::iter::from_fn(move || {
        (!rest.is_empty()).then(|| {
            let [copies, shared, more] = take_varints(&mut rest).ok_or_else(cut_short)?;
            Ok((copies, shared, rest.split_off(..more).ok_or_else(cut_short)?))
        })
    });
    Ok((*is_cut != 0, rows))
}

fn cut_short() -> Error {
    Error::bug("a group's least rows are cut short")
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::SliceRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn of(rows: &[Vec<u8>], depth: Depth) -> LeastRows {
        let mut least = LeastRows::default();
        rows.iter().for_each(|row| least.add(row, 1, i64::MAX, depth));
        least
    }

    fn some_rows(random: &mut StdRng, most: usize) -> Vec<Vec<u8>> {
        let count = random.random_range(0..=most);
        let row = |value: u8| vec![value; if value.is_multiple_of(5) { 60 } else { 3 }];
        (0..count).map(|_| row(random.random_range(0..30))).collect()
    }

    #[test]
    fn order_and_parts_do_not_show() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let (mut rows, depth) = (some_rows(&mut random, 20), Depth(random.random_range(1..5)));
            let whole = of(&rows, depth);
            rows.shuffle(&mut random);
            let (one, other) = rows.split_at(random.random_range(0..=rows.len()));
            let (mut merged, mut bytes) = (of(one, depth), Vec::new());
            of(other, depth).write(&mut bytes);
            merged.merge(LeastRows::read(&bytes).unwrap(), depth);
            assert_eq!(merged, whole);
        }
    }

    #[test]
    fn what_it_knows_after_any_changes_is_true() {
        for depth in [Depth::ONE, Depth(4)] {
            let (mut random, mut outs) = (StdRng::seed_from_u64(2), 0);
            let (mut rows, mut known) = (Vec::new(), LeastRows::default());
            for _ in 0..5000 {
                rows.shuffle(&mut random);
                let leaving = rows.split_off(rows.len().saturating_sub(random.random_range(0..11)));
                let entering = some_rows(&mut random, 9);
                rows.extend(entering.clone());
                known = known.changed(&of(&leaving, depth), &of(&entering, depth), depth);
                let all = of(&rows, depth);
                assert!(all.entries.starts_with(&known.entries) && (known.is_cut || known == all));
                let mut bytes = Vec::new();
                known.write(&mut bytes);
                if LeastRows::supply_in(&bytes, depth).unwrap() == Supply::Out {
                    (known, outs) = (all, outs + 1);
                }
                rows.sort();
                assert!(known.shown(depth).eq(rows.iter().take(depth.0)));
            }
            assert!((1..1000).contains(&outs), "{outs}");
        }
    }
}
