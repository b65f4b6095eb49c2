//! Fetches the chosen columns of one stripe, and makes their decoders.

use std::ops::Range;

use arrow::array::timezone::Tz;
use datafusion::execution::memory_pool::MemoryReservation;
use orc_rust::proto::StripeFooter;
use orc_rust::proto::stream::Kind as StreamKind;

use super::columns::Projection;
use super::footer::{OrcFile, Stripe};
use super::library::Decoder;
use super::streams::Streams;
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
    streams: Streams,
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
        Ok(Self { streams: Streams { footer, bytes: file.read(&ranges).await? }, _memory: memory })
    }

    pub fn bytes(&self) -> u64 {
        self.streams.bytes.iter().map(|stream| stream.len() as u64).sum()
    }

    /// A decoder for each top-level column. They take the streams.
    pub fn decoders(&mut self, file: &OrcFile, projection: &Projection) -> Result<Vec<Decoder>> {
        let (scan, codec) = (&file.scan, file.contents.codec);
        let footer = &mut self.streams.footer;
        if let Some(zone) =
            footer.writer_timezone.take().filter(|_| projection.has_local_timestamps())
        {
            let unknown = || scan.file.unsupported(&format!("written in the time zone `{zone}`"));
            footer.writer_timezone = Some(iana_name(&zone).ok_or_else(unknown)?);
        }
        let mut types = projection.types.clone();
        for column in &projection.columns {
            self.streams.prepare(file, *column, &mut types[*column as usize])?;
        }
        let bytes = std::mem::take(&mut self.streams.bytes);
        scan.guarded(|| codec.decoders(types, &projection.data_types, &self.streams.footer, bytes))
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
