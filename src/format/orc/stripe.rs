//! Fetches the chosen columns of one stripe, and makes their decoders.

use std::ops::Range;

use arrow::array::AsArray;
use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, Int64Type};
use bytes::Bytes;
use datafusion::execution::memory_pool::MemoryReservation;
use orc_rust::error::OrcError;
use orc_rust::proto::column_encoding::Kind as Encoding;
use orc_rust::proto::stream::Kind as StreamKind;
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{ColumnEncoding, Stream, StripeFooter, Type};

use super::columns::Projection;
use super::footer::{OrcFile, Stripe};
use super::library::{Codec, Decoder, struct_of};
use crate::format::scan::hold;
use crate::model::Result;

/// The library allocates for as many items as a stripe claims, before it reads them.
const MAX_ITEMS: u64 = 1 << 28;

const VALUE_STREAMS: [StreamKind; 5] = [
    StreamKind::Present,
    StreamKind::Data,
    StreamKind::Length,
    StreamKind::DictionaryData,
    StreamKind::Secondary,
];

/// The streams of a stripe's chosen columns, as they are stored.
pub(super) struct FetchedStripe {
    /// Lists only `streams`.
    footer: StripeFooter,
    streams: Vec<Bytes>,
    _memory: MemoryReservation,
}

impl FetchedStripe {
    pub async fn fetch(
        file: &OrcFile,
        stripe: &Stripe,
        projection: &Projection,
        memory: MemoryReservation,
    ) -> Result<Self> {
        let scan = &file.scan;
        let packed = file.read(std::slice::from_ref(&stripe.footer)).await?.concat();
        let mut footer: StripeFooter =
            scan.guarded(|| file.contents.codec.decode(packed.into()))?;
        let (mut ranges, mut end) = (Vec::<Range<u64>>::new(), stripe.streams.start);
        footer.streams.retain(|stream| {
            let range = end..end.saturating_add(stream.length());
            end = range.end;
            // A kind that the library does not know would pass for `Present`.
            let is_chosen = projection.has(stream.column())
                && VALUE_STREAMS.iter().any(|kind| stream.kind.unwrap_or_default() == *kind as i32);
            ranges.extend(is_chosen.then_some(range));
            is_chosen
        });
        if end != stripe.streams.end {
            return Err(scan.corrupt("a stripe's streams do not add up to its length"));
        }
        let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        scan.files.metrics.bytes_skipped.add((end - stripe.streams.start - bytes) as usize);
        hold(&memory, bytes as usize)?;
        Ok(Self { footer, streams: file.read(&ranges).await?, _memory: memory })
    }

    pub fn bytes(&self) -> u64 {
        self.streams.iter().map(|stream| stream.len() as u64).sum()
    }

    /// A decoder for each top-level column. They take the streams.
    pub fn decoders(&mut self, file: &OrcFile, projection: &Projection) -> Result<Vec<Decoder>> {
        let (scan, codec) = (&file.scan, file.contents.codec);
        let zone = self.footer.writer_timezone.take();
        if let Some(zone) = zone.filter(|_| !projection.of_kinds(&[Kind::Timestamp]).is_empty()) {
            let unknown = || scan.file.unsupported(&format!("written in the time zone `{zone}`"));
            self.footer.writer_timezone = Some(iana_name(&zone).ok_or_else(unknown)?);
        }
        let containers = projection.of_kinds(&[Kind::List, Kind::Map]);
        for (at, encoding) in self.footer.columns.iter().enumerate() {
            let column = at as u32;
            let mut streams = self.footer.streams.iter().zip(&self.streams);
            let is_lengths =
                |stream: &Stream| stream.column() == column && stream.kind() == StreamKind::Length;
            let items = if containers.contains(&column)
                && let Some((_, lengths)) = streams.find(|(stream, _)| is_lengths(stream))
            {
                scan.guarded(|| rough_sum(codec, encoding, lengths))?
            } else {
                encoding.dictionary_size().into()
            };
            if items > MAX_ITEMS && projection.has(column) {
                return Err(scan.corrupt("a stripe's lists or dictionary claim too many items"));
            }
        }
        let (types, streams) = (projection.types.clone(), std::mem::take(&mut self.streams));
        scan.guarded(|| codec.decoders(types, &projection.data_types, &self.footer, streams))
    }
}

/// The name that the library knows for one of Java's time zones. It panics on others.
fn iana_name(zone: &str) -> Option<String> {
    let hours = zone.strip_prefix("GMT").and_then(|offset| offset.strip_suffix(":00"));
    let name = match hours.and_then(|hours| hours.parse::<i8>().ok()) {
        // These count westwards.
        Some(hours) => format!("Etc/GMT{:+}", -i32::from(hours)),
        None if zone == "Z" => "UTC".to_owned(),
        None => zone.to_owned(),
    };
    (name.starts_with(char::is_alphabetic) && name.parse::<Tz>().is_ok()).then_some(name)
}

/// The sum of a stream of `lengths`, or not much under half of it. It stops soon after the limit.
///
/// The library gives lengths out only by decoding that many items, so they are read as a column of
/// signed numbers, which halves some. Zeros at the end fill the last batch.
fn rough_sum(codec: Codec, encoding: &ColumnEncoding, lengths: &[u8]) -> Result<u64, OrcError> {
    const BATCH: usize = 128;
    let zeros: &[u8] = match encoding.kind() {
        Encoding::Direct | Encoding::Dictionary => &[BATCH as u8 - 3, 0, 0],
        Encoding::DirectV2 | Encoding::DictionaryV2 => &[0xC0, BATCH as u8 - 1, 0, 0],
    };
    let bytes = Bytes::from([lengths, &codec.stored(zeros)].concat());
    let stream = Stream {
        kind: Some(StreamKind::Data.into()),
        column: Some(1),
        length: Some(bytes.len() as u64),
    };
    let columns = vec![ColumnEncoding::default(), encoding.clone()];
    let footer = StripeFooter { streams: vec![stream], columns, ..Default::default() };
    let types = vec![struct_of(&[1]), Type { kind: Some(Kind::Long.into()), ..Default::default() }];
    let mut sum = 0u64;
    for mut decoder in codec.decoders(types, &[DataType::Int64], &footer, vec![bytes])? {
        while sum <= MAX_ITEMS
            && let Ok(batch) = decoder.next_batch(BATCH, None)
        {
            let values = batch.as_primitive::<Int64Type>().values().iter();
            sum = values.fold(sum, |sum, value| sum.saturating_add(value.unsigned_abs()));
        }
    }
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use orc_rust::proto::CompressionKind;

    use super::*;

    #[test]
    fn java_time_zones_have_iana_names() {
        assert_eq!(iana_name("GMT+08:00").as_deref(), Some("Etc/GMT-8"));
        assert_eq!(iana_name("Asia/Kolkata").as_deref(), Some("Asia/Kolkata"));
        assert_eq!(iana_name("PST").or(iana_name("+08:00")), None);
    }

    #[test]
    fn a_huge_last_length_is_seen() {
        let codec = Codec { kind: CompressionKind::Zlib, block_bytes: None };
        let sum = |kind: Encoding, lengths: &[u8]| {
            let encoding = ColumnEncoding { kind: Some(kind.into()), ..Default::default() };
            rough_sum(codec, &encoding, &codec.stored(lengths)).unwrap()
        };
        // Three times 4, then three times 2^40.
        assert_eq!(sum(Encoding::DirectV2, &[0, 4]), 6);
        assert!(sum(Encoding::DirectV2, &[0, 4, 0x28, 1, 0, 0, 0, 0, 0]) > MAX_ITEMS);
        assert!(
            sum(Encoding::Direct, &[0, 0, 4, 0, 0, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20]) > MAX_ITEMS
        );
    }
}
