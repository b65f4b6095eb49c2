//! Opens an ORC file: its postscript, its footer and the statistics of its stripes.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use orc_rust::proto::{
    ColumnStatistics, CompressionKind, Footer, Metadata, PostScript, StripeInformation, Type,
};
use prost::Message;

use super::library::{Codec, MAX_FOOTER_BYTES};
use crate::format::scan::Scan;
use crate::model::Result;
use crate::table::avro::Problem;

/// A remote file up to this size is fetched whole with its footer.
const SMALL_REMOTE_FILE: u64 = 1 << 20;
const REMOTE_TAIL: u64 = 64 << 10;
const LOCAL_TAIL: u64 = 4 << 10;
/// A chunk's header has 23 bits for its length.
const MAX_BLOCK_BYTES: u64 = 1 << 23;

pub(super) struct Contents {
    pub codec: Codec,
    /// By column id.
    pub types: Vec<Type>,
    pub stripes: Vec<Stripe>,
    /// Whether its writer is known to be right about more than the bounds of integers and dates.
    pub has_known_writer: bool,
    pub is_from_java: bool,
    total_rows: Option<u64>,
}

pub(super) struct Stripe {
    /// Counted from the start of the file.
    pub rows: Range<u32>,
    pub streams: Range<u64>,
    pub footer: Range<u64>,
    /// By column id. Empty if the file has none that decode.
    pub statistics: Vec<ColumnStatistics>,
}

/// An ORC file whose footer has been read.
pub(super) struct OrcFile {
    pub scan: Scan,
    pub contents: Arc<Contents>,
    tail: Tail,
}

/// The bytes fetched from `start` to the end of the file.
#[derive(Default)]
struct Tail {
    start: u64,
    bytes: Bytes,
}

impl Tail {
    /// `None` if no ORC file ends at `size`.
    async fn fetch(scan: &Scan, size: u64) -> Result<Option<Self>> {
        if size == 0 {
            return Ok(None);
        }
        let length = match size {
            _ if scan.files.is_local(&scan.file.path) => LOCAL_TAIL,
            ..=SMALL_REMOTE_FILE if !scan.selection.fields.is_empty() => size,
            _ => REMOTE_TAIL,
        };
        let start = size.saturating_sub(length);
        let bytes = scan.files.try_read_range(&scan.file.path, start..size).await?;
        Ok(bytes.map(|bytes| Self { start, bytes }).filter(|tail| tail.postscript().is_some()))
    }

    /// The postscript, and where it starts.
    fn postscript(&self) -> Option<(PostScript, u64)> {
        let (length, rest) = self.bytes.split_last()?;
        let start = rest.len().checked_sub((*length).into())?;
        let postscript = PostScript::decode(&rest[start..]).ok()?;
        (postscript.magic() == "ORC").then_some((postscript, self.start + start as u64))
    }

    fn get(&self, range: &Range<u64>) -> Option<Bytes> {
        let within =
            range.start.checked_sub(self.start)? as usize..(range.end - self.start) as usize;
        (within.end <= self.bytes.len()).then(|| self.bytes.slice(within))
    }
}

impl OrcFile {
    pub async fn open(scan: &Scan) -> Result<Self> {
        let (files, mut tail) = (&scan.files, Tail::default());
        let load = async {
            files.metrics.footers_read.add(1);
            let mut fetched = Tail::fetch(scan, scan.file.size).await?;
            if fetched.is_none() {
                // Some writers record the wrong size.
                fetched = Tail::fetch(scan, files.size(&scan.file.path).await?).await?;
            }
            tail = fetched.unwrap_or_default();
            Contents::read(scan, &tail).await
        };
        let key = files.cache_key(&scan.file.path, "ORC footer");
        let contents =
            files.caches.footers.get_or_load(key, &files.metrics.footer_cache_hits, load).await?;

        // Stripes that agree with neither the footer's total nor the manifest's are damaged.
        let rows = u64::from(contents.rows());
        if Some(rows) != contents.total_rows && (rows == 0 || rows != scan.file.record_count) {
            return Err(scan.corrupt("its footer's row counts do not add up"));
        }
        Ok(Self { scan: scan.clone(), contents, tail })
    }

    /// The bytes of each of `ranges`, in as few requests as is wise.
    pub async fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (files, path) = (&self.scan.files, &self.scan.file.path);
        let at_hand = |range: &Range<u64>| match range.is_empty() {
            true => Some(Bytes::new()),
            false => self.tail.get(range),
        };
        let missing: Vec<_> =
            ranges.iter().filter(|range| at_hand(range).is_none()).cloned().collect();
        let requests = files.coalesce(path, &missing);
        let answers = files.read_ranges(path, requests.clone()).await?;
        let fetched = |range: &Range<u64>| {
            let at = requests.partition_point(|request| request.end < range.end);
            let offset = |position: u64| (position - requests[at].start) as usize;
            answers[at].slice(offset(range.start)..offset(range.end))
        };
        Ok(ranges.iter().map(|range| at_hand(range).unwrap_or_else(|| fetched(range))).collect())
    }
}

impl Contents {
    pub fn rows(&self) -> u32 {
        self.stripes.last().map_or(0, |last| last.rows.end)
    }

    /// Also gives its size in memory.
    async fn read(scan: &Scan, tail: &Tail) -> Result<(Self, usize)> {
        let (postscript, end) =
            tail.postscript().ok_or_else(|| scan.corrupt("it does not end in an ORC footer"))?;
        let codec = codec_of(scan, &postscript)?;
        let length = postscript.footer_length().saturating_add(postscript.metadata_length());
        if length > end {
            return Err(scan.corrupt("its footer is misplaced"));
        }
        if length > MAX_FOOTER_BYTES {
            return Err(
                scan.undecodable(Problem::unsupported("its footer is over 256 MiB, the limit"))
            );
        }
        let range = end - length..end;
        let mut bytes = match tail.get(&range) {
            Some(bytes) => bytes,
            None => scan.files.read_range(&scan.file.path, range).await?,
        };
        let statistics = bytes.split_to(postscript.metadata_length() as usize);
        let footer: Footer = scan.guarded(|| codec.decode(bytes))?;
        if footer.encryption.as_ref().is_some_and(|encryption| !encryption.variants.is_empty()) {
            return Err(scan.file.unsupported("encrypted"));
        }
        let statistics = scan.guarded(|| codec.decode::<Metadata>(statistics)).unwrap_or_default();
        let columns: usize =
            statistics.stripe_stats.iter().map(|stripe| stripe.col_stats.len()).sum();
        let memory = 4 * (footer.encoded_len() + statistics.encoded_len())
            + size_of_val(&footer.types[..])
            + columns * size_of::<ColumnStatistics>();

        let is_complete = statistics.stripe_stats.len() == footer.stripes.len();
        let mut statistics = statistics.stripe_stats.into_iter().filter(|_| is_complete);
        let mut stripes: Vec<Stripe> = Vec::new();
        for place in &footer.stripes {
            let mut stripe = stripe_after(scan, stripes.last(), place, end - length)?;
            stripe.statistics = statistics.next().unwrap_or_default().col_stats;
            stripes.push(stripe);
        }
        // ORC's own libraries for Java and C++, and Trino. The first release ordered strings wrongly.
        let has_known_writer =
            matches!(footer.writer(), 0 | 1 | 4) && postscript.writer_version() > 0;
        let (is_from_java, total_rows) = (footer.writer() == 0, footer.number_of_rows);
        Ok((
            Self {
                codec,
                types: footer.types,
                stripes,
                has_known_writer,
                is_from_java,
                total_rows,
            },
            memory,
        ))
    }
}

fn codec_of(scan: &Scan, postscript: &PostScript) -> Result<Codec> {
    if let Some(version @ 1..) = postscript.version.first() {
        return Err(scan.file.unsupported(&format!("in the draft version {version} of ORC")));
    }
    let number = postscript.compression.unwrap_or_default();
    let kind = CompressionKind::try_from(number)
        .map_err(|_| scan.file.unsupported(&format!("compressed with ORC's codec {number}")))?;
    if postscript.compression_block_size() > MAX_BLOCK_BYTES {
        return Err(scan.corrupt("its compression blocks are over 8 MiB"));
    }
    Ok(Codec { kind, block_bytes: postscript.compression_block_size })
}

/// The stripe at `place`, which must lie between the `previous` one and `limit`.
fn stripe_after(
    scan: &Scan,
    previous: Option<&Stripe>,
    place: &StripeInformation,
    limit: u64,
) -> Result<Stripe> {
    let (first_row, earliest) = previous.map_or((0, 0), |last| (last.rows.end, last.footer.end));
    let streams_end =
        place.offset().saturating_add(place.index_length()).saturating_add(place.data_length());
    let footer = streams_end..streams_end.saturating_add(place.footer_length());
    if place.offset() < earliest || footer.end > limit || place.footer_length() > MAX_FOOTER_BYTES {
        return Err(scan.corrupt("a stripe is misplaced"));
    }
    let end =
        u32::try_from(place.number_of_rows()).ok().and_then(|rows| first_row.checked_add(rows));
    let end = end.ok_or_else(|| scan.too_long())?;
    Ok(Stripe {
        rows: first_row..end,
        streams: place.offset()..streams_end,
        footer,
        statistics: Vec::new(),
    })
}
