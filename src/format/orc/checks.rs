//! Finds the numbers that the library would take on trust, before it meets them.
//!
//! It decodes no stream on its own, so each is shown to it as a column of another type.

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use bytes::Bytes;
use orc_rust::error::OrcError;
use orc_rust::proto::column_encoding::Kind as Encoding;
use orc_rust::proto::stream::Kind as StreamKind;
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{ColumnEncoding, Stream, StripeFooter, Type};

use super::library::{Codec, Decoder, struct_of};
use crate::format::convert::NANOSECONDS;

/// The library allocates for as many items as a stripe claims, before it reads them.
pub(super) const MAX_ITEMS: u64 = 1 << 28;
const BATCH: usize = 128;

/// The streams of integers of one column in one stripe.
pub(super) struct Integers<'a> {
    pub codec: Codec,
    pub encoding: &'a ColumnEncoding,
}

impl Integers<'_> {
    /// The sum of `lengths`, or about half of it, as they are read as signed numbers. It stops
    /// soon after [`MAX_ITEMS`].
    pub fn rough_sum(&self, lengths: &[u8]) -> Result<u64, OrcError> {
        let mut decoder =
            self.decoder(Kind::Long, DataType::Int64, &[(StreamKind::Data, lengths)])?;
        let mut sum = 0u64;
        while sum <= MAX_ITEMS
            && let Ok(batch) = decoder.next_batch(BATCH, None)
        {
            let values = batch.as_primitive::<Int64Type>().values().iter();
            sum = values.fold(sum, |sum, value| sum.saturating_add(value.unsigned_abs()));
        }
        Ok(sum)
    }

    /// Whether each of `nanos` is a fraction of a second. Arrow's C++ writer stores negative ones
    /// for times before 1970, which the library would read as decades or centuries.
    pub fn are_fractions(&self, seconds: &[u8], nanos: &[u8]) -> Result<bool, OrcError> {
        const NANOS_PER_SECOND: i128 = 1_000_000_000;
        /// ORC counts seconds from 2015.
        const ORC_EPOCH: i128 = 1_420_070_400;
        let streams = [(StreamKind::Data, seconds), (StreamKind::Secondary, nanos)];
        let mut times = self.decoder(Kind::TimestampInstant, NANOSECONDS, &streams)?;
        let mut seconds = self.decoder(Kind::Long, DataType::Int64, &streams[..1])?;
        while let Ok(times) = times.next_batch(BATCH, None) {
            let seconds = seconds.next_batch(BATCH, None)?;
            let times = times.as_primitive::<Decimal128Type>().values().iter();
            let mut pairs = times.zip(seconds.as_primitive::<Int64Type>().values());
            let start = |second: i64| (i128::from(second) + ORC_EPOCH) * NANOS_PER_SECOND;
            if pairs.any(|(time, second)| time - start(*second) >= NANOS_PER_SECOND) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads `streams` as one column. Zeros are added to each, which fill the last batch.
    fn decoder(
        &self,
        kind: Kind,
        to: DataType,
        streams: &[(StreamKind, &[u8])],
    ) -> Result<Decoder, OrcError> {
        let zeros = self.codec.stored(match self.encoding.kind() {
            Encoding::Direct | Encoding::Dictionary => &[BATCH as u8 - 3, 0, 0],
            Encoding::DirectV2 | Encoding::DictionaryV2 => &[0xC0, BATCH as u8 - 1, 0, 0],
        });
        let padded = streams.iter().map(|(kind, bytes)| {
            let bytes = Bytes::from([*bytes, &zeros].concat());
            let length = Some(bytes.len() as u64);
            (Stream { kind: Some((*kind).into()), column: Some(1), length }, bytes)
        });
        let (streams, bytes) = padded.unzip();
        let columns = vec![ColumnEncoding::default(), self.encoding.clone()];
        let footer = StripeFooter { streams, columns, ..Default::default() };
        let types = vec![struct_of(&[1]), Type { kind: Some(kind.into()), ..Default::default() }];
        Ok(self.codec.decoders(types, &[to], &footer, bytes)?.swap_remove(0))
    }
}

#[cfg(test)]
mod tests {
    use orc_rust::proto::CompressionKind;

    use super::*;

    const CODEC: Codec = Codec { kind: CompressionKind::Zlib, block_bytes: None };

    fn encoding(kind: Encoding) -> ColumnEncoding {
        ColumnEncoding { kind: Some(kind.into()), ..Default::default() }
    }

    #[test]
    fn a_huge_last_length_is_seen() {
        let sum = |kind, lengths: &[u8]| {
            let integers = Integers { codec: CODEC, encoding: &encoding(kind) };
            integers.rough_sum(&CODEC.stored(lengths)).unwrap()
        };
        // Three times 4, then three times 2^40.
        assert_eq!(sum(Encoding::DirectV2, &[0, 4]), 6);
        assert!(sum(Encoding::DirectV2, &[0, 4, 0x28, 1, 0, 0, 0, 0, 0]) > MAX_ITEMS);
        assert!(
            sum(Encoding::Direct, &[0, 0, 4, 0, 0, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20]) > MAX_ITEMS
        );
    }

    #[test]
    fn negative_nanoseconds_are_seen() {
        let integers = Integers { codec: CODEC, encoding: &encoding(Encoding::DirectV2) };
        let are_fractions = |nanos: i64| {
            let three_times = [&[0x38][..], &(nanos << 3).to_be_bytes()].concat();
            integers.are_fractions(&CODEC.stored(&[0, 0]), &CODEC.stored(&three_times)).unwrap()
        };
        assert_eq!([0, 999_999_999, -1].map(are_fractions), [true, true, false]);
    }
}
