//! Avro's container and encoding, for manifests and for data files.
//!
//! The Avro crates do not fit: `apache-avro` builds a generic value for every statistic, and
//! `arrow-avro` drops field ids and ends without an error at a block that is cut short.
//! Every length and count is checked against the bytes at hand before it is used.

mod cursor;
pub(crate) mod ids;
mod problem;
mod schema;

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

pub(crate) use cursor::Cursor;
pub(crate) use ids::Records;
pub(crate) use problem::{Decoded, Problem};
pub(crate) use schema::{AvroField, AvroType, Integer, Meaning};

const MAX_BLOCK_BYTES: usize = 256 << 20;
const MAX_FILE_BYTES: usize = 1 << 30;
const MAX_RECORDS: usize = 2_000_000;
const SYNC_BYTES: usize = 16;

/// What a block holds once unpacked.
pub(super) struct BlockSize {
    pub records: usize,
    pub bytes: usize,
}

/// What precedes the blocks of an object container file.
pub(crate) struct Header {
    /// A manifest's partition spec.
    pub spec_id: Option<i32>,
    /// Whether a manifest list's snapshot had a parent when it was written, if it says.
    pub has_parent: Option<bool>,
    pub schema: Arc<AvroType>,
    codec: Vec<u8>,
    sync: [u8; SYNC_BYTES],
}

impl Header {
    pub fn read(cursor: &mut Cursor, records: Records) -> Decoded<Self> {
        if cursor.array() != Ok(*b"Obj\x01") {
            return Err("it is not an Avro file".into());
        }
        let (mut schema, mut codec, mut spec_id, mut has_parent) = (None, &b"null"[..], None, None);
        cursor.items(|cursor| {
            match (cursor.sized()?, cursor.sized()?) {
                (b"avro.schema", json) => schema = Some(json),
                (b"avro.codec", name) => codec = name,
                (b"partition-spec-id" | b"partition_spec_id", id) => {
                    spec_id = serde_json::from_slice(id).ok()
                }
                // Writers spell the lack of one as null, None, 0 or -1.
                (b"parent-snapshot-id", id) => {
                    has_parent = Some(serde_json::from_slice::<i64>(id).is_ok_and(|id| id > 0))
                }
                _ => {}
            }
            Ok(())
        })?;
        let sync = cursor.array()?;
        let schema = AvroType::parse(schema.ok_or("its header has no schema")?, records)?;
        Ok(Self { spec_id, has_parent, schema, codec: codec.to_vec(), sync })
    }

    /// The packed records of a block, from the bytes that follow its [`BlockStart`].
    pub fn without_sync<'a>(&self, block: &'a [u8]) -> Decoded<&'a [u8]> {
        Ok(block
            .strip_suffix(&self.sync)
            .ok_or("a block does not end in the file's sync marker")?)
    }

    pub fn unpack<'a>(&self, packed: &'a [u8]) -> Decoded<Cow<'a, [u8]>> {
        unpack(&self.codec, packed)
    }
}

pub(crate) struct BlockStart {
    pub records: usize,
    /// The length of the rest of the block.
    pub bytes: usize,
}

impl BlockStart {
    /// Two numbers of ten bytes.
    pub const MAX_BYTES: usize = 20;

    pub fn read(cursor: &mut Cursor) -> Decoded<Self> {
        let records = cursor.varint()?.try_into().map_err(|_| "a count is negative")?;
        let packed = usize::try_from(cursor.varint()?).map_err(|_| "a length is negative")?;
        if packed > MAX_BLOCK_BYTES {
            return Err(Problem::unsupported("a block claims over 256 MiB, the limit"));
        }
        Ok(Self { records, bytes: packed + SYNC_BYTES })
    }
}

/// A manifest or manifest list with its header read.
pub(super) struct Container<'a> {
    pub header: Header,
    blocks: Cursor<'a>,
}

impl<'a> Container<'a> {
    pub fn open(file: &'a [u8], records: Records) -> Decoded<Self> {
        let mut blocks = Cursor::new(file);
        Ok(Self { header: Header::read(&mut blocks, records)?, blocks })
    }

    /// Calls `record` at the start of each record. Returns the size of each block.
    pub fn for_each(
        mut self,
        mut record: impl FnMut(&AvroType, &mut Cursor) -> Decoded<()>,
    ) -> Decoded<Vec<BlockSize>> {
        let (mut records, mut bytes, mut sizes) = (0, 0, Vec::new());
        while !self.blocks.rest().is_empty() {
            let BlockStart { records: count, bytes: length } = BlockStart::read(&mut self.blocks)?;
            let packed = self.header.without_sync(self.blocks.take(length)?)?;
            records = count.saturating_add(records);
            if records > MAX_RECORDS {
                return Err(Problem::unsupported(format!(
                    "it has over {MAX_RECORDS} records, the limit"
                )));
            }
            let block = self.header.unpack(packed)?;
            sizes.extend((count > 0).then_some(BlockSize { records: count, bytes: block.len() }));
            bytes += block.len();
            if bytes > MAX_FILE_BYTES {
                return Err(Problem::unsupported("it unpacks to over 1 GiB, the limit"));
            }
            let mut cursor = Cursor::new(&block);
            (0..count).try_for_each(|_| record(&self.header.schema, &mut cursor))?;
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
        if block.len() > MAX_BLOCK_BYTES {
            Err(Problem::unsupported(TOO_LARGE))
        } else {
            Ok(block.into())
        }
    };
    match codec {
        b"null" => Ok(packed.into()),
        b"deflate" => drain(&mut flate2::bufread::DeflateDecoder::new(packed)),
        b"bzip2" => drain(&mut bzip2::bufread::MultiBzDecoder::new(packed)),
        b"xz" => drain(&mut liblzma::bufread::XzDecoder::new_multi_decoder(packed)),
        b"zstandard" => {
            drain(&mut zstd::Decoder::with_buffer(packed).map_err(|error| failed(&error))?)
        }
        b"snappy" => {
            let (packed, checksum) =
                packed.split_last_chunk().ok_or("a block lacks its checksum")?;
            if snap::raw::decompress_len(packed).map_err(|error| failed(&error))? > MAX_BLOCK_BYTES
            {
                return Err(Problem::unsupported(TOO_LARGE));
            }
            let block =
                snap::raw::Decoder::new().decompress_vec(packed).map_err(|error| failed(&error))?;
            if crc32fast::hash(&block) != u32::from_be_bytes(*checksum) {
                return Err("a block's checksum is wrong".into());
            }
            Ok(block.into())
        }
        other => {
            let codec = other.escape_ascii();
            Err(Problem::unsupported(format!("its codec `{codec}` is not one of Avro's own")))
        }
    }
}
