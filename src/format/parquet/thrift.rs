//! The few Thrift structures that the `parquet` crate keeps to itself, or refuses.

/// Why bytes are not the structure that they should be.
#[derive(Debug, PartialEq)]
pub(super) enum Malformed {
    EndsEarly,
    Invalid,
}

type Parsed<T> = Result<T, Malformed>;

// The compact protocol's types.
const STOP: u8 = 0;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I32: u8 = 5;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;
const STRUCT: u8 = 12;

// Field ids, from parquet.thrift.
const FILE_SCHEMA: i64 = 2;
const FILE_ROW_GROUPS: i64 = 4;
const ELEMENT_CHILDREN: i64 = 5;
const GROUP_COLUMNS: i64 = 1;
const CHUNK_METADATA: i64 = 3;
const METADATA_BLOOM_FILTER_LENGTH: i64 = 15;
const PAGE_TYPE: i64 = 1;
const PAGE_UNPACKED_SIZE: i64 = 2;
const PAGE_STORED_SIZE: i64 = 3;
const PAGE_DATA_V1: i64 = 5;
const PAGE_DATA_V2: i64 = 8;
const DATA_VALUES: i64 = 1;
const DATA_V2_ROWS: i64 = 3;

/// What comes before a page's bytes.
#[derive(Default)]
pub(super) struct PageHeader {
    pub kind: PageKind,
    /// The bytes of the header and the page.
    pub stored_bytes: usize,
    pub unpacked_bytes: usize,
    /// Of a data page, NULLs included.
    pub values: u32,
    /// Only version 2 of data pages tells.
    pub rows: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum PageKind {
    Data,
    Dictionary,
    #[default]
    Index,
}

impl PageHeader {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let (mut reader, mut header, mut kind) = (Reader { rest: bytes }, Self::default(), None);
        reader.fields(|reader, id, field_type| {
            match (id, field_type) {
                (PAGE_TYPE, I32) => kind = Some(reader.size()?),
                (PAGE_UNPACKED_SIZE, I32) => header.unpacked_bytes = reader.size()? as usize,
                (PAGE_STORED_SIZE, I32) => header.stored_bytes = reader.size()? as usize,
                (PAGE_DATA_V1 | PAGE_DATA_V2, STRUCT) => {
                    reader.fields(|reader, inner, field_type| {
                        match (id, inner, field_type) {
                            (_, DATA_VALUES, I32) => header.values = reader.size()?,
                            (PAGE_DATA_V2, DATA_V2_ROWS, I32) => header.rows = Some(reader.size()?),
                            _ => reader.skip(field_type, 0)?,
                        }
                        Ok(())
                    })?
                }
                _ => reader.skip(field_type, 0)?,
            }
            Ok(())
        })?;
        header.kind = match kind {
            Some(0 | 3) => PageKind::Data,
            Some(1) => PageKind::Index,
            Some(2) => PageKind::Dictionary,
            _ => return Err(Malformed::Invalid),
        };
        header.stored_bytes += bytes.len() - reader.rest.len();
        Ok(header)
    }
}

/// How deeply the schema in a footer nests, as far as it can be read.
pub(super) fn schema_depth(footer: &[u8]) -> usize {
    let (mut deepest, mut children_left) = (0, Vec::<u32>::new());
    // The decoder reports what is malformed, and nothing after the schema matters here.
    let _ = Reader { rest: footer }.fields(|reader, id, field_type| {
        if (id, field_type) != (FILE_SCHEMA, LIST) {
            return reader.skip(field_type, 0);
        }
        for _ in 0..reader.list()?.length {
            while children_left.pop_if(|left| *left == 0).is_some() {}
            if let Some(left) = children_left.last_mut() {
                *left -= 1;
            }
            reader.fields(|reader, id, field_type| match id {
                ELEMENT_CHILDREN => reader.size().map(|children| children_left.push(children)),
                _ => reader.skip(field_type, 0),
            })?;
            deepest = deepest.max(children_left.len());
        }
        Err(Malformed::EndsEarly)
    });
    deepest
}

/// A footer without the list that old Dremio put where `bloom_filter_length` now is.
pub(super) fn without_dremio_lists(footer: &[u8]) -> Parsed<Vec<u8>> {
    let mut repaired = Vec::with_capacity(footer.len());
    let path = [FILE_ROW_GROUPS, GROUP_COLUMNS, CHUNK_METADATA];
    copy_struct(&mut Reader { rest: footer }, &path, &mut repaired)?;
    Ok(repaired)
}

/// Copies a struct, less the unwanted field of the structs at the end of `path`.
fn copy_struct(reader: &mut Reader, path: &[i64], out: &mut Vec<u8>) -> Parsed<()> {
    reader.fields(|reader, id, field_type| {
        let start = reader.rest;
        let inner_path = path.split_first().filter(|(next, _)| **next == id).map(|(_, rest)| rest);
        if path.is_empty() && id == METADATA_BLOOM_FILTER_LENGTH && field_type != I32 {
            return reader.skip(field_type, 0);
        }
        // The long form of a field's header does not depend on the field before it.
        let mut zigzag = u16::try_from(id).map(u32::from).map_err(|_| Malformed::Invalid)? << 1;
        out.push(field_type);
        while zigzag >= 0x80 {
            out.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        out.push(zigzag as u8);
        match (inner_path, field_type) {
            (Some(path), STRUCT) => copy_struct(reader, path, out),
            (Some(path), LIST) => {
                let list = reader.list()?;
                out.extend(&start[..start.len() - reader.rest.len()]);
                (0..list.length).try_for_each(|_| copy_struct(reader, path, out))
            }
            _ => {
                reader.skip(field_type, 0)?;
                out.extend(&start[..start.len() - reader.rest.len()]);
                Ok(())
            }
        }
    })?;
    out.push(STOP);
    Ok(())
}

struct Reader<'a> {
    rest: &'a [u8],
}

struct ListHeader {
    item_type: u8,
    length: u64,
}

impl Reader<'_> {
    fn byte(&mut self) -> Parsed<u8> {
        self.rest.split_off_first().copied().ok_or(Malformed::EndsEarly)
    }

    fn advance(&mut self, bytes: u64) -> Parsed<()> {
        let bytes = bytes.try_into().map_err(|_| Malformed::Invalid)?;
        self.rest.split_off(..bytes).map(drop).ok_or(Malformed::EndsEarly)
    }

    fn varint(&mut self) -> Parsed<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(Malformed::Invalid)
    }

    /// A signed integer that must not be negative.
    fn size(&mut self) -> Parsed<u32> {
        let zigzag = u32::try_from(self.varint()?).ok().filter(|zigzag| zigzag % 2 == 0);
        zigzag.map(|zigzag| zigzag / 2).ok_or(Malformed::Invalid)
    }

    fn list(&mut self) -> Parsed<ListHeader> {
        let byte = self.byte()?;
        let length = if byte >> 4 == 0x0f { self.varint()? } else { (byte >> 4).into() };
        Ok(ListHeader { item_type: byte & 0x0f, length })
    }

    /// Calls `field` with the id and type of each field of a struct, to read or skip it.
    fn fields(&mut self, mut field: impl FnMut(&mut Self, i64, u8) -> Parsed<()>) -> Parsed<()> {
        let mut id = 0;
        loop {
            let byte = self.byte()?;
            if byte & 0x0f == STOP {
                return Ok(());
            }
            id = if byte >> 4 == 0 { self.size()?.into() } else { id + i64::from(byte >> 4) };
            field(self, id, byte & 0x0f)?;
        }
    }

    fn skip(&mut self, field_type: u8, depth: usize) -> Parsed<()> {
        const MAX_DEPTH: usize = 32;
        // A field's type holds its truth value, but an item needs a byte for it.
        let skip_item = |reader: &mut Self, item_type| match item_type {
            TRUE | FALSE => reader.advance(1),
            _ => reader.skip(item_type, depth + 1),
        };
        match field_type {
            _ if depth > MAX_DEPTH => Err(Malformed::Invalid),
            TRUE | FALSE => Ok(()),
            BYTE => self.advance(1),
            I16 | I32 | I64 => self.varint().map(drop),
            DOUBLE => self.advance(8),
            BINARY => self.varint().and_then(|length| self.advance(length)),
            LIST | SET => {
                let list = self.list()?;
                (0..list.length).try_for_each(|_| skip_item(self, list.item_type))
            }
            MAP => {
                let length = self.varint()?;
                let types = if length == 0 { 0 } else { self.byte()? };
                (0..length).try_for_each(|_| {
                    skip_item(self, types >> 4).and_then(|()| skip_item(self, types & 0x0f))
                })
            }
            STRUCT => self.fields(|reader, _, field_type| reader.skip(field_type, depth + 1)),
            _ => Err(Malformed::Invalid),
        }
    }
}
