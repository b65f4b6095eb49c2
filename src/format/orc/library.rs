//! Calls `orc-rust` on chosen streams.
//!
//! Its reader drops field ids, projects only top-level columns and trusts every length. So it is
//! shown a small made-up file, whose footers hold just the chosen columns and have been checked.

use std::io::{self, BufRead, BufReader, Read};

use arrow::datatypes::DataType;
use bytes::buf::Reader;
use bytes::{Buf, Bytes};
use orc_rust::array_decoder::{ArrayBatchDecoder, array_decoder_factory};
use orc_rust::compression::Decompressor;
use orc_rust::error::OrcError;
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{CompressionKind, Footer, PostScript, StripeFooter, StripeInformation, Type};
use orc_rust::reader::ChunkReader;
use orc_rust::reader::metadata::{FileMetadata, read_metadata};
use orc_rust::stripe::{Stripe, StripeMetadata};
use prost::Message;

pub(super) const MAX_FOOTER_BYTES: u64 = 256 << 20;

pub(super) type Decoder = Box<dyn ArrayBatchDecoder>;

/// How a file's streams and footers are compressed.
#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub kind: CompressionKind,
    pub block_bytes: Option<u64>,
}

impl Codec {
    pub fn decode<M: Message + Default>(self, packed: Bytes) -> io::Result<M> {
        let (unpacked, mut bytes) = (self.unpacked(packed)?, Vec::new());
        if unpacked.take(MAX_FOOTER_BYTES).read_to_end(&mut bytes)? as u64 == MAX_FOOTER_BYTES {
            return Err(io::Error::other("a footer unpacks to over 256 MiB, the limit"));
        }
        Ok(M::decode(&bytes[..])?)
    }

    pub fn unpacked(self, packed: Bytes) -> io::Result<impl BufRead + use<>> {
        let no_columns = self.metadata(vec![struct_of(&[])]).map_err(io::Error::other)?;
        Ok(BufReader::new(Decompressor::new(packed, no_columns.compression(), Vec::new())))
    }

    /// `bytes` as chunks that are marked as not compressed.
    pub fn stored(self, bytes: &[u8]) -> Vec<u8> {
        const CHUNK_BYTES: usize = 1 << 20;
        if self.kind == CompressionKind::None {
            return bytes.to_vec();
        }
        let with_header =
            |chunk: &[u8]| [&(chunk.len() * 2 + 1).to_le_bytes()[..3], chunk].concat();
        bytes.chunks(CHUNK_BYTES).flat_map(with_header).collect()
    }

    /// A decoder for each child of the first of `types`, as the matching one of `data_types`.
    /// `streams` are the bytes of those that `footer` lists.
    pub fn decoders(
        self,
        types: Vec<Type>,
        data_types: &[DataType],
        footer: &StripeFooter,
        streams: Vec<Bytes>,
    ) -> Result<Vec<Decoder>, OrcError> {
        let (metadata, footer) = (self.metadata(types)?, self.stored(&footer.encode_to_vec()));
        let place = StripeInformation {
            data_length: Some(streams.iter().map(|stream| stream.len() as u64).sum()),
            footer_length: Some(footer.len() as u64),
            ..Default::default()
        };
        let mut file = Parts::new(streams.into_iter().chain([footer.into()]));
        let place = StripeMetadata::try_from(&place)?;
        let stripe = Stripe::new(&mut file, &metadata, metadata.root_data_type(), &place)?;
        let columns = stripe.columns().iter().zip(data_types);
        columns.map(|(column, to)| array_decoder_factory(column, to, &stripe)).collect()
    }

    fn metadata(self, types: Vec<Type>) -> Result<FileMetadata, OrcError> {
        let footer = self.stored(&Footer { types, ..Default::default() }.encode_to_vec());
        let postscript = PostScript {
            footer_length: Some(footer.len() as u64),
            metadata_length: Some(0),
            compression: Some(self.kind.into()),
            compression_block_size: self.block_bytes,
            ..Default::default()
        };
        let postscript = postscript.encode_to_vec();
        read_metadata(&mut Bytes::from(
            [&footer[..], &postscript, &[postscript.len() as u8]].concat(),
        ))
    }
}

/// A struct of the columns with these ids.
pub(super) fn struct_of(columns: &[u32]) -> Type {
    Type {
        kind: Some(Kind::Struct.into()),
        subtypes: columns.to_vec(),
        field_names: columns.iter().map(u32::to_string).collect(),
        ..Default::default()
    }
}

/// A file whose parts are each read whole, with where they start.
struct Parts(Vec<(u64, Bytes)>);

impl Parts {
    fn new(parts: impl Iterator<Item = Bytes>) -> Self {
        let placed = parts.scan(0, |end, part| {
            let start = std::mem::replace(end, *end + part.len() as u64);
            Some((start, part))
        });
        Self(placed.collect())
    }

    /// An empty part starts where the next one does, and is passed over.
    fn at(&self, offset: u64) -> io::Result<Bytes> {
        let earlier = &self.0[..self.0.partition_point(|(start, _)| *start <= offset)];
        let part = earlier.last().filter(|(start, _)| *start == offset);
        Ok(part.ok_or(io::ErrorKind::InvalidInput)?.1.clone())
    }
}

impl ChunkReader for Parts {
    type T = Reader<Bytes>;

    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(start, part)| start + part.len() as u64)
    }

    fn get_read(&self, offset: u64) -> io::Result<Self::T> {
        self.at(offset).map(Buf::reader)
    }

    fn get_bytes(&self, offset: u64, length: u64) -> io::Result<Bytes> {
        Ok(self.at(offset)?.slice(..length as usize))
    }
}
