//! A manifest entry's counts and bounds, left in Avro until a column is asked for.

use super::avro::{Cursor, Decoded};

/// A map from field id to a count or a bound.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Statistic {
    Values,
    Nulls,
    Nans,
    Lower,
    Upper,
}

impl Statistic {
    const ALL: [Self; 5] = [Self::Values, Self::Nulls, Self::Nans, Self::Lower, Self::Upper];
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Statistics {
    /// The maps, one after the other.
    encoded: Box<[u8]>,
    /// Where each map starts, by [`Statistic`].
    starts: [usize; Statistic::ALL.len()],
}

impl Statistics {
    pub(super) fn new(maps: &[(Statistic, &[u8])]) -> Self {
        let mut encoded = Vec::with_capacity(maps.iter().map(|(_, map)| map.len()).sum());
        let starts = Statistic::ALL.map(|wanted| {
            let start = encoded.len();
            if let Some((_, map)) = maps.iter().find(|(which, _)| *which == wanted) {
                encoded.extend_from_slice(map);
            }
            start
        });
        Self { encoded: encoded.into(), starts }
    }

    pub(super) fn count(&self, which: Statistic, field_id: i32) -> Option<u64> {
        self.find(which, field_id, Cursor::varint)?.try_into().ok()
    }

    pub(super) fn bound(&self, which: Statistic, field_id: i32) -> Option<&[u8]> {
        self.find(which, field_id, Cursor::sized)
    }

    pub(super) fn memory_size(&self) -> usize {
        self.encoded.len()
    }

    fn find<'a, T>(
        &'a self,
        which: Statistic,
        field_id: i32,
        read: fn(&mut Cursor<'a>) -> Decoded<T>,
    ) -> Option<T> {
        let start = self.starts[which as usize];
        let end = self.starts.get(which as usize + 1).copied().unwrap_or(self.encoded.len());
        let mut found = None;
        let entries = Cursor::new(&self.encoded[start..end]).items(|cursor| {
            let (key, value) = (cursor.varint()?, read(cursor)?);
            if key == i64::from(field_id) {
                found = Some(value);
            }
            Ok(())
        });
        entries.ok().and(found)
    }
}
