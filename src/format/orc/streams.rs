//! A stripe's streams, checked and mended before the library meets them.
//!
//! A column that it would misread is decoded here, and shown to it as one of plain decimals.

use std::io::{self, BufRead};

use bytes::Bytes;
use itertools::{Itertools, process_results};
use orc_rust::proto::stream::Kind as StreamKind;
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{ColumnEncoding, Stream, StripeFooter, Type};

use super::footer::OrcFile;
use super::integers::{Integers, push_signed, unzigzag, varint};
use super::library::Codec;
use super::timestamps::{Clock, is_past_known_offsets};
use crate::model::Result;
use crate::table::avro::Problem;

/// The library allocates for as many items as a stripe claims, before it reads them.
const MAX_ITEMS: u64 = 1 << 29;
const NANOSECOND_DIGITS: u32 = 9;

pub(super) struct Streams {
    /// Lists only `bytes`.
    pub footer: StripeFooter,
    pub bytes: Vec<Bytes>,
}

impl Streams {
    /// Readies `column`, which the library is to decode as the type `shown`.
    pub fn prepare(&mut self, file: &OrcFile, column: u32, shown: &mut Type) -> Result<()> {
        let (scan, contents) = (&file.scan, &file.contents);
        let encoding = self.footer.columns.get(column as usize);
        let encoding = encoding.ok_or_else(|| scan.corrupt("a stripe lacks a column"))?;
        let streams = Column { streams: self, codec: contents.codec, column, encoding };
        let stored = &contents.types[column as usize];
        let items = match stored.kind() {
            Kind::List | Kind::Map => scan.guarded(|| streams.items())?,
            _ => encoding.dictionary_size().into(),
        };
        if items > MAX_ITEMS {
            let reason = "a stripe's lists or dictionary claim more items than the limit";
            return Err(scan.undecodable(Problem::unsupported(reason)));
        }
        let (values, scale) = match stored.kind() {
            Kind::Timestamp | Kind::TimestampInstant => {
                let zone = self.footer.writer_timezone.as_deref();
                let zone = zone.filter(|zone| stored.kind() == Kind::Timestamp && !is_utc(zone));
                if !scan.guarded(|| streams.has_misread_times(zone, contents.is_from_java))? {
                    return Ok(());
                }
                (scan.guarded(|| streams.times(zone))?, NANOSECOND_DIGITS)
            }
            Kind::Decimal if stored.precision() == 0 && shown.scale.is_some() => {
                (scan.guarded(|| streams.decimals(shown.scale()))?, shown.scale())
            }
            _ => return Ok(()),
        };
        let reason = "a decimal or timestamp does not fit its column";
        let values = values.ok_or_else(|| scan.undecodable(Problem::unsupported(reason)))?;
        self.show_as_decimals(contents.codec, column, &values, scale);
        *shown = decimal_type(Some(scale));
        Ok(())
    }

    /// Of two streams of a kind, the library takes the last.
    fn show_as_decimals(&mut self, codec: Codec, column: u32, values: &[i128], scale: u32) {
        const LONGEST_RUN: usize = 130;
        let mut data = Vec::new();
        values.iter().for_each(|value| push_signed(&mut data, *value));
        let scales = [127, 0, 2 * scale as u8].repeat(values.len().div_ceil(LONGEST_RUN));
        for (kind, bytes) in [(StreamKind::Data, data), (StreamKind::Secondary, scales)] {
            let bytes = codec.stored(&bytes);
            let (kind, length) = (Some(kind.into()), Some(bytes.len() as u64));
            self.footer.streams.push(Stream { kind, column: Some(column), length });
            self.bytes.push(bytes.into());
        }
        self.footer.columns[column as usize] = ColumnEncoding::default();
    }
}

pub(super) fn decimal_type(scale: Option<u32>) -> Type {
    Type { kind: Some(Kind::Decimal.into()), precision: Some(38), scale, ..Default::default() }
}

fn is_utc(zone: &str) -> bool {
    matches!(zone.trim_start_matches("Etc/"), "UTC" | "GMT")
}

/// The streams of one column.
struct Column<'a> {
    streams: &'a Streams,
    codec: Codec,
    column: u32,
    encoding: &'a ColumnEncoding,
}

impl Column<'_> {
    fn stream(&self, kind: StreamKind) -> io::Result<impl BufRead + use<>> {
        let mut all = self.streams.footer.streams.iter().zip(&self.streams.bytes);
        let found =
            all.rfind(|(stream, _)| stream.column() == self.column && stream.kind() == kind);
        self.codec.unpacked(found.map(|(_, bytes)| bytes.clone()).unwrap_or_default())
    }

    fn integers(
        &self,
        kind: StreamKind,
        is_signed: bool,
    ) -> io::Result<impl Iterator<Item = io::Result<i64>> + use<>> {
        Ok(Integers::new(self.stream(kind)?, self.encoding, is_signed).values())
    }

    /// The sum of its lengths.
    fn items(&self) -> io::Result<u64> {
        let add = |sum: u64, length: i64| sum.saturating_add(length.cast_unsigned());
        self.integers(StreamKind::Length, false)?.fold_ok(0, add)
    }

    fn has_misread_times(&self, zone: Option<&str>, is_from_java: bool) -> io::Result<bool> {
        let any = |kind, is_signed, test: fn(i64) -> bool| {
            process_results(self.integers(kind, is_signed)?, |mut values| values.any(test))
        };
        Ok((zone.is_some() && any(StreamKind::Data, true, is_past_known_offsets)?)
            || (!is_from_java && any(StreamKind::Secondary, false, i64::is_negative)?))
    }

    /// In nanoseconds. `None` if one is out of range.
    fn times(&self, zone: Option<&str>) -> io::Result<Option<Vec<i128>>> {
        let zone = zone.map(str::parse).transpose().map_err(io::Error::other)?;
        let Some(clock) = Clock::new(zone) else { return Ok(None) };
        let pairs = self
            .integers(StreamKind::Data, true)?
            .zip(self.integers(StreamKind::Secondary, false)?);
        pairs.map(|(seconds, nanos)| Ok(clock.nanoseconds(seconds?, nanos?))).collect()
    }

    /// Hive 0.11's values, each of which has a scale of its own. `None` if one would lose digits.
    fn decimals(&self, scale: u32) -> io::Result<Option<Vec<i128>>> {
        let mut data = self.stream(StreamKind::Data)?;
        let rescaled = |own_scale: io::Result<i64>| {
            let (value, own_scale) = (unzigzag(varint(&mut data)?), own_scale?);
            let shift = i64::from(scale).saturating_sub(own_scale);
            let factor = shift.unsigned_abs().try_into().ok().and_then(|n| 10i128.checked_pow(n));
            let value = factor.and_then(|factor| match shift {
                0.. => value.checked_mul(factor),
                _ => (value % factor == 0).then(|| value / factor),
            });
            Ok(value.filter(|value| value.unsigned_abs() < 10u128.pow(38)))
        };
        self.integers(StreamKind::Secondary, true)?.map(rescaled).collect()
    }
}
