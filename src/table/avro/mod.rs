//! Just enough Avro to read manifests.
//!
//! The Avro crates do not fit: `apache-avro` builds a generic value for every statistic, and
//! `arrow-avro` drops field ids and ends without an error at a block that is cut short.
//! Every length and count is checked against the bytes at hand before it is used.

mod cursor;
pub(super) mod ids;
mod problem;
mod schema;

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

pub(super) use cursor::Cursor;
pub(super) use ids::Records;
pub(super) use problem::Decoded;
use problem::Problem;
pub(super) use schema::AvroType;

const MAX_BLOCK_BYTES: usize = 256 << 20;
const MAX_FILE_BYTES: usize = 1 << 30;
const MAX_RECORDS: usize = 2_000_000;
const SYNC_BYTES: usize = 16;

/// What a block holds once unpacked.
pub(super) struct BlockSize {
    pub records: usize,
    pub bytes: usize,
}

/// An object container file with its header read.
pub(super) struct Container<'a> {
    /// A manifest's partition spec.
    pub spec_id: Option<i32>,
    schema: Arc<AvroType>,
    codec: &'a [u8],
    sync: &'a [u8],
    blocks: Cursor<'a>,
}

impl<'a> Container<'a> {
    pub fn open(file: &'a [u8], records: Records) -> Decoded<Self> {
        let mut cursor =
            Cursor::new(file.strip_prefix(b"Obj\x01").ok_or("it is not an Avro file")?);
        let (mut schema, mut codec, mut spec_id) = (None, &b"null"[..], None);
        cursor.items(|cursor| {
            match (cursor.sized()?, cursor.sized()?) {
                (b"avro.schema", json) => schema = Some(json),
                (b"avro.codec", name) => codec = name,
                (b"partition-spec-id" | b"partition_spec_id", id) => {
                    spec_id = serde_json::from_slice(id).ok()
                }
                _ => {}
            }
            Ok(())
        })?;
        let schema = AvroType::parse(schema.ok_or("its header has no schema")?, records)?;
        Ok(Self { spec_id, schema, codec, sync: cursor.take(SYNC_BYTES)?, blocks: cursor })
    }

    /// Calls `record` at the start of each record. Returns the size of each block.
    pub fn for_each(
        mut self,
        mut record: impl FnMut(&AvroType, &mut Cursor) -> Decoded<()>,
    ) -> Decoded<Vec<BlockSize>> {
        let (mut records, mut bytes, mut sizes) = (0, 0, Vec::new());
        while !self.blocks.rest().is_empty() {
            let count =
                usize::try_from(self.blocks.varint()?).map_err(|_| "a count is negative")?;
            let packed = self.blocks.sized()?;
            if self.blocks.take(SYNC_BYTES)? != self.sync {
                return Err("a block does not end in the file's sync marker".into());
            }
            records = count.saturating_add(records);
            if records > MAX_RECORDS {
                return Err(format!("it has over {MAX_RECORDS} records, the limit").into());
            }
            let block = unpack(self.codec, packed)?;
            sizes.extend((count > 0).then_some(BlockSize { records: count, bytes: block.len() }));
            bytes += block.len();
            if bytes > MAX_FILE_BYTES {
                return Err("it unpacks to over 1 GiB, the limit".into());
            }
            let mut cursor = Cursor::new(&block);
            (0..count).try_for_each(|_| record(&self.schema, &mut cursor))?;
            if !cursor.rest().is_empty() {
                return Err("a block holds more than its records".into());
            }
        }
        Ok(sizes)
    }
}

fn unpack<'a>(codec: &[u8], packed: &'a [u8]) -> Decoded<Cow<'a, [u8]>> {
    const TOO_LARGE: &str = "a block unpacks to over 256 MiB, the limit";
    let failed =
        |error: &dyn std::fmt::Display| Problem::from(format!("a block does not unpack: {error}"));
    let drain = |decoder: &mut dyn Read| {
        let mut block = Vec::new();
        decoder
            .take(MAX_BLOCK_BYTES as u64 + 1)
            .read_to_end(&mut block)
            .map_err(|error| failed(&error))?;
        if block.len() > MAX_BLOCK_BYTES { Err(TOO_LARGE.into()) } else { Ok(block.into()) }
    };
    match codec {
        b"null" => Ok(packed.into()),
        b"deflate" => drain(&mut flate2::bufread::DeflateDecoder::new(packed)),
        b"bzip2" => drain(&mut bzip2::bufread::MultiBzDecoder::new(packed)),
        b"zstandard" => {
            drain(&mut zstd::Decoder::with_buffer(packed).map_err(|error| failed(&error))?)
        }
        b"snappy" => {
            let (packed, checksum) =
                packed.split_last_chunk().ok_or("a block lacks its checksum")?;
            if snap::raw::decompress_len(packed).map_err(|error| failed(&error))? > MAX_BLOCK_BYTES
            {
                return Err(TOO_LARGE.into());
            }
            let block =
                snap::raw::Decoder::new().decompress_vec(packed).map_err(|error| failed(&error))?;
            if crc32fast::hash(&block) != u32::from_be_bytes(*checksum) {
                return Err("a block's checksum is wrong".into());
            }
            Ok(block.into())
        }
        other => {
            Err(format!("its Avro codec `{}` is not one of Iceberg's", other.escape_ascii()).into())
        }
    }
}
