//! Reads Avro's binary encoding, led by the writer's schema.

use arrow::datatypes::TimeUnit;

use super::problem::{Decoded, Problem};
use super::schema::{AvroType, Integer, Meaning};
use crate::model::Value;

const ENDS_EARLY: &str = "it ends in the middle of a value";
const WRONG_TYPE: &str = "a field has the wrong Avro type";

/// A position in encoded bytes. The typed readers see through unions and give `None` for null.
#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn take(&mut self, length: usize) -> Decoded<&'a [u8]> {
        Ok(self.rest.split_off(..length).ok_or(ENDS_EARLY)?)
    }

    #[inline]
    pub fn varint(&mut self) -> Decoded<i64> {
        let mut zigzag = 0u64;
        for (at, byte) in self.rest.iter().enumerate().take(10) {
            zigzag |= u64::from(byte & 0x7f) << (7 * at);
            if byte & 0x80 == 0 {
                self.rest = &self.rest[at + 1..];
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        Err(ENDS_EARLY.into())
    }

    /// Bytes that follow their length.
    pub fn sized(&mut self) -> Decoded<&'a [u8]> {
        let length = self.varint()?.try_into().map_err(|_| "a length is negative")?;
        self.take(length)
    }

    /// Calls `item` at the start of each item of an array or map, and counts them.
    pub fn items(&mut self, mut item: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<usize> {
        let mut items = 0;
        loop {
            let count = self.varint()?;
            if count == 0 {
                return Ok(items);
            }
            if count < 0 {
                // The block's size in bytes.
                self.varint()?;
            }
            for _ in 0..count.unsigned_abs() {
                let before = self.rest.len();
                item(self)?;
                if self.rest.len() == before {
                    return Err("an array's items take no bytes".into());
                }
                items += 1;
            }
        }
    }

    /// The kind of the value that follows.
    pub fn branch<'k>(&mut self, kind: &'k AvroType) -> Decoded<&'k AvroType> {
        let AvroType::Union(branches) = kind else { return Ok(kind) };
        self.one_of(branches)
    }

    /// The one of a union's or enum's `choices` whose index follows.
    #[inline]
    pub fn one_of<'c, T>(&mut self, choices: &'c [T]) -> Decoded<&'c T> {
        let choice = usize::try_from(self.varint()?).ok().and_then(|at| choices.get(at));
        Ok(choice.ok_or("a union or enum has no such branch")?)
    }

    pub fn skip(&mut self, kind: &AvroType) -> Decoded<()> {
        match self.branch(kind)? {
            AvroType::Null => Ok(()),
            AvroType::Varint(_) => self.varint().map(drop),
            AvroType::Boolean => self.take(1).map(drop),
            AvroType::Float => self.take(4).map(drop),
            AvroType::Double => self.take(8).map(drop),
            kind @ AvroType::Bytes { .. } => self.bytes(kind).map(drop),
            AvroType::Record(fields) => fields.iter().try_for_each(|field| self.skip(&field.kind)),
            AvroType::Array(item) => self.items(|cursor| cursor.skip(&item.kind)).map(drop),
            AvroType::Map(entry) => {
                let skip = |cursor: &mut Self| {
                    cursor.skip(&entry.key.kind).and_then(|()| cursor.skip(&entry.value.kind))
                };
                self.items(skip).map(drop)
            }
            AvroType::Union(_) => Err(WRONG_TYPE.into()),
        }
    }

    /// An int or long, which must fit `T`.
    pub fn integer<T: TryFrom<i64>>(&mut self, kind: &AvroType) -> Decoded<Option<T>> {
        match self.branch(kind)? {
            AvroType::Null => Ok(None),
            AvroType::Varint(_) => {
                Ok(Some(self.varint()?.try_into().map_err(|_| "a number is out of range")?))
            }
            _ => Err(WRONG_TYPE.into()),
        }
    }

    /// A count or size that a writer recorded. `None` if no file could have it, as with -1.
    pub fn quantity(&mut self, kind: &AvroType) -> Decoded<Option<u64>> {
        const BEYOND_ANY_FILE: u64 = 1 << 44;
        let recorded = self.integer::<i64>(kind)?.and_then(|number| number.try_into().ok());
        Ok(recorded.filter(|number| *number < BEYOND_ANY_FILE))
    }

    pub fn bytes(&mut self, kind: &AvroType) -> Decoded<Option<&'a [u8]>> {
        match self.branch(kind)? {
            AvroType::Null => Ok(None),
            AvroType::Bytes { size: Some(size), .. } => self.take(*size).map(Some),
            AvroType::Bytes { size: None, .. } => self.sized().map(Some),
            _ => Err(WRONG_TYPE.into()),
        }
    }

    pub fn text(&mut self, kind: &AvroType) -> Decoded<Option<&'a str>> {
        Ok(self
            .bytes(kind)?
            .map(str::from_utf8)
            .transpose()
            .map_err(|_| "a string is not UTF-8")?)
    }

    /// A value of any primitive type.
    pub fn value(&mut self, kind: &AvroType) -> Decoded<Option<Value>> {
        let value = match self.branch(kind)? {
            AvroType::Null => return Ok(None),
            AvroType::Boolean => Value::Int(self.array::<1>()?[0].into()),
            // Iceberg has no times in milliseconds.
            AvroType::Varint(Integer::TimeMillis | Integer::Timestamp(TimeUnit::Millisecond)) => {
                Value::Int(i128::from(self.varint()?) * 1000)
            }
            AvroType::Varint(_) => Value::Int(self.varint()?.into()),
            AvroType::Float => Value::float(f32::from_le_bytes(self.array()?).into()),
            AvroType::Double => Value::float(f64::from_le_bytes(self.array()?)),
            kind @ AvroType::Bytes { meaning, .. } => {
                let bytes = self.bytes(kind)?.unwrap_or_default();
                match meaning {
                    Meaning::Decimal { .. } => {
                        Value::decimal(bytes).ok_or("a decimal is out of range")?
                    }
                    Meaning::Uuid if let Ok(uuid) = uuid::Uuid::try_parse_ascii(bytes) => {
                        Value::Bytes(uuid.into_bytes().into())
                    }
                    _ => Value::Bytes(bytes.into()),
                }
            }
            _ => return Err(WRONG_TYPE.into()),
        };
        Ok(Some(value))
    }

    /// Calls `field` with the id and kind of each field of a record, to read or skip it.
    pub fn record(
        &mut self,
        kind: &AvroType,
        mut field: impl FnMut(i32, &AvroType, &mut Self) -> Decoded<()>,
    ) -> Decoded<()> {
        match self.branch(kind)? {
            AvroType::Null => Ok(()),
            AvroType::Record(fields) => {
                fields.iter().try_for_each(|each| field(each.id, &each.kind, self))
            }
            _ => Err(WRONG_TYPE.into()),
        }
    }

    /// The items of an array; none for null.
    pub fn list<T>(
        &mut self,
        kind: &AvroType,
        mut read: impl FnMut(&AvroType, &mut Self) -> Decoded<T>,
    ) -> Decoded<Vec<T>> {
        const MAX_ITEMS: usize = 1024;
        let mut items = Vec::new();
        match self.branch(kind)? {
            AvroType::Null => {}
            AvroType::Array(item) => {
                _ = self.items(|cursor| {
                    if items.len() == MAX_ITEMS {
                        let reason = format!("a list has over {MAX_ITEMS} items, the limit");
                        return Err(Problem::unsupported(reason));
                    }
                    items.push(read(&item.kind, cursor)?);
                    Ok(())
                })?
            }
            _ => return Err(WRONG_TYPE.into()),
        }
        Ok(items)
    }

    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(ENDS_EARLY)?;
        self.rest = rest;
        Ok(*bytes)
    }
}
