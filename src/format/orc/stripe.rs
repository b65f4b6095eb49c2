//! Fetches the chosen columns of one stripe, and makes their decoders.

use std::ops::Range;

use arrow::array::timezone::Tz;
use bytes::Bytes;
use datafusion::execution::memory_pool::MemoryReservation;
use orc_rust::proto::StripeFooter;
use orc_rust::proto::stream::Kind as StreamKind;
use orc_rust::proto::r#type::Kind;

use super::checks::{Integers, MAX_ITEMS};
use super::columns::Projection;
use super::footer::{OrcFile, Stripe};
use super::library::Decoder;
use crate::format::scan::hold;
use crate::model::Result;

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
        if let Some(zone) = zone.filter(|_| projection.has_local_timestamps()) {
            let unknown = || scan.file.unsupported(&format!("written in the time zone `{zone}`"));
            self.footer.writer_timezone = Some(iana_name(&zone).ok_or_else(unknown)?);
        }
        projection.columns.iter().try_for_each(|column| self.check(file, *column))?;
        let (types, streams) = (projection.types.clone(), std::mem::take(&mut self.streams));
        scan.guarded(|| codec.decoders(types, &projection.data_types, &self.footer, streams))
    }

    fn check(&self, file: &OrcFile, column: u32) -> Result<()> {
        let (scan, contents) = (&file.scan, &file.contents);
        let encoding = self.footer.columns.get(column as usize);
        let encoding = encoding.ok_or_else(|| scan.corrupt("a stripe lacks a column"))?;
        let integers = Integers { codec: contents.codec, encoding };
        // Of two streams of a kind, the library takes the last.
        let stream = |kind: StreamKind| {
            let mut all = self.footer.streams.iter().zip(&self.streams);
            let found = all.rfind(|(stream, _)| stream.column() == column && stream.kind() == kind);
            found.map_or(&[][..], |(_, bytes)| bytes)
        };
        let items = match contents.types[column as usize].kind() {
            Kind::List | Kind::Map => {
                scan.guarded(|| integers.rough_sum(stream(StreamKind::Length)))?
            }
            Kind::Timestamp | Kind::TimestampInstant if !contents.is_from_java => {
                let (seconds, nanos) = (stream(StreamKind::Data), stream(StreamKind::Secondary));
                if !scan.guarded(|| integers.are_fractions(seconds, nanos))? {
                    return Err(scan
                        .file
                        .unsupported("written with negative nanoseconds in a timestamp"));
                }
                0
            }
            _ => encoding.dictionary_size().into(),
        };
        if items > MAX_ITEMS {
            return Err(scan.corrupt("a stripe's lists or dictionary claim too many items"));
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_time_zones_have_iana_names() {
        assert_eq!(iana_name("GMT+08:00").as_deref(), Some("Etc/GMT-8"));
        assert_eq!(iana_name("Asia/Kolkata").as_deref(), Some("Asia/Kolkata"));
        assert_eq!(iana_name("PST").or(iana_name("+08:00")), None);
    }
}
