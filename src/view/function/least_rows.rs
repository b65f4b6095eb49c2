//! A group's few least rows, so that the least is still known after it has left.
//!
//! Rows are bytes in Arrow's row format. Of 5, 1, 1, 9 with room for two, it keeps 1 twice and 5 once, and
//! is *cut*: it knows all rows up to 5 and none beyond. Its bytes are part of a view's stored state.

use smallvec::SmallVec;

use crate::model::{Error, Result, push_varints, take_varints};

pub(super) const MOST_ROWS: usize = 6;
/// It takes a third row and more only while those before have fewer bytes.
const MOST_BYTES: usize = 96;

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
    /// The least row is not known.
    Out,
}

impl LeastRows {
    /// Adding a row of a greater rank changes nothing.
    pub fn greatest_rank(&self) -> i64 {
        self.entries.last().filter(|_| self.is_cut).map_or(i64::MAX, |entry| entry.rank)
    }

    pub fn add(&mut self, row: &[u8], copies: i64, rank: i64) {
        self.count(row, copies, rank);
        self.trim();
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

    pub fn merge(&mut self, other: Self) {
        if *self == Self::default() {
            *self = other;
            return;
        }
        self.add_all(&other, 1);
        self.trim();
    }

    /// What is known of it once the rows `leaving` have gone and those `entering` have come.
    pub fn changed(mut self, leaving: &Self, entering: &Self) -> Self {
        self.add_all(entering, 1);
        self.add_all(leaving, -1);
        self.entries.retain(|entry| entry.copies != 0);
        if self.entries.iter().any(|entry| entry.copies < 0) {
            return Self { entries: vec![], is_cut: true };
        }
        self.trim();
        self
    }

    fn count(&mut self, row: &[u8], copies: i64, rank: i64) {
        match self.entries.binary_search_by(|entry| entry.row[..].cmp(row)) {
            Ok(at) => self.entries[at].copies += copies,
            Err(at) if self.is_cut && at == self.entries.len() => {}
            Err(at) => {
                // Most groups have one row, or as many as there is room for.
                let most = MOST_ROWS.min(MOST_BYTES.div_ceil(row.len().max(1)).max(2));
                let room = if self.entries.is_empty() { 1 } else { most + 1 };
                self.entries.reserve_exact(room.saturating_sub(self.entries.len()));
                self.entries.insert(at, Entry { row: SmallVec::from_slice(row), copies, rank });
            }
        }
    }

    fn trim(&mut self) {
        let mut bytes = 0;
        let is_too_many = |(at, entry): (usize, &Entry)| {
            let is_full = at == MOST_ROWS || (at >= 2 && bytes >= MOST_BYTES);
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
        let mut entries = SmallVec::<[Entry; MOST_ROWS]>::new();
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

    pub fn supply_in(bytes: &[u8]) -> Result<Supply> {
        let (is_cut, mut rows) = written_rows(bytes)?;
        let (count, bytes) = rows.try_fold((0, 0), |(count, bytes), row| {
            row.map(|(_, shared, more)| (count + 1, bytes + shared + more.len()))
        })?;
        Ok(match count {
            _ if !is_cut => Supply::Ample,
            0 => Supply::Out,
            1 => Supply::Low,
            _ if 2 * count <= MOST_ROWS && 3 * bytes <= 2 * MOST_BYTES => Supply::Low,
            _ => Supply::Ample,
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

    fn of(rows: &[Vec<u8>]) -> LeastRows {
        let mut least = LeastRows::default();
        rows.iter().for_each(|row| least.add(row, 1, i64::MAX));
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
            let mut rows = some_rows(&mut random, 20);
            let whole = of(&rows);
            rows.shuffle(&mut random);
            let (one, other) = rows.split_at(random.random_range(0..=rows.len()));
            let (mut merged, mut bytes) = (of(one), Vec::new());
            of(other).write(&mut bytes);
            merged.merge(LeastRows::read(&bytes).unwrap());
            assert_eq!(merged, whole);
        }
    }

    #[test]
    fn what_it_knows_after_any_changes_is_true() {
        let (mut random, mut outs) = (StdRng::seed_from_u64(2), 0);
        let (mut rows, mut known) = (Vec::new(), LeastRows::default());
        for _ in 0..5000 {
            rows.shuffle(&mut random);
            let leaving = rows.split_off(rows.len().saturating_sub(random.random_range(0..11)));
            let entering = some_rows(&mut random, 9);
            rows.extend(entering.clone());
            known = known.changed(&of(&leaving), &of(&entering));
            let all = of(&rows);
            assert!(all.entries.starts_with(&known.entries) && (known.is_cut || known == all));
            let mut bytes = Vec::new();
            known.write(&mut bytes);
            if LeastRows::supply_in(&bytes).unwrap() == Supply::Out {
                (known, outs) = (all, outs + 1);
            }
        }
        assert!((1..1000).contains(&outs), "{outs}");
    }
}
