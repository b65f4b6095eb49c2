//! ORC's run-length encodings of integers.
//!
//! The library has no decoder for a stream on its own, and takes some numbers on trust. These are
//! read here first.

use std::io::{self, BufRead, ErrorKind};

use orc_rust::proto::ColumnEncoding;
use orc_rust::proto::column_encoding::Kind as Encoding;

/// The integers of one unpacked stream.
pub(super) struct Integers<R> {
    input: R,
    is_version_2: bool,
    is_signed: bool,
}

impl<R: BufRead> Integers<R> {
    pub fn new(input: R, encoding: &ColumnEncoding, is_signed: bool) -> Self {
        let is_version_2 = matches!(encoding.kind(), Encoding::DirectV2 | Encoding::DictionaryV2);
        Self { input, is_version_2, is_signed }
    }

    pub fn values(mut self) -> impl Iterator<Item = io::Result<i64>> {
        itertools::Itertools::flatten_ok(std::iter::from_fn(move || self.run().transpose()))
    }

    fn run(&mut self) -> io::Result<Option<Vec<i64>>> {
        if self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let header = self.byte()?;
        if !self.is_version_2 {
            return self.run_of_version_1(header).map(Some);
        }
        if header >> 6 == 0 {
            let value = self.packed(1, 8 * (u32::from(header >> 3 & 7) + 1))?[0];
            return Ok(Some(vec![self.signed(value); usize::from(header & 7) + 3]));
        }
        let count = (usize::from(header & 1) << 8 | usize::from(self.byte()?)) + 1;
        let code = header >> 1 & 31;
        Ok(Some(match header >> 6 {
            1 => self.packed(count, width(code))?.into_iter().map(|raw| self.signed(raw)).collect(),
            2 => self.patched_run(count, width(code))?,
            _ => self.delta_run(count, code)?,
        }))
    }

    fn run_of_version_1(&mut self, header: u8) -> io::Result<Vec<i64>> {
        if header >= 128 {
            return (u32::from(header)..256).map(|_| self.number()).collect();
        }
        let (step, first) = (i64::from(self.byte()?.cast_signed()), self.number()?);
        Ok((0..i64::from(header) + 3).map(|at| first.wrapping_add(at * step)).collect())
    }

    /// Offsets from a base, of which a few get further high bits.
    fn patched_run(&mut self, count: usize, bits: u32) -> io::Result<Vec<i64>> {
        let (third, fourth) = (self.byte()?, self.byte()?);
        let (base_bits, patch_bits) = (8 * (u32::from(third >> 5) + 1), width(third & 31));
        let (base, sign) = (self.packed(1, base_bits)?[0], 1 << (base_bits - 1));
        let base = if base & sign == 0 { base.cast_signed() } else { -(base ^ sign).cast_signed() };
        let mut offsets = self.packed(count, bits)?;
        let needed = patch_bits + u32::from(fourth >> 5) + 1;
        let entry_bits = (0..32).map(width).find(|bits| *bits >= needed).ok_or_else(malformed)?;
        let mut at = 0;
        for entry in self.packed(usize::from(fourth & 31), entry_bits)? {
            at += (entry >> patch_bits) as usize;
            let patch = (entry & ((1 << patch_bits) - 1)).checked_shl(bits).unwrap_or(0);
            *offsets.get_mut(at).ok_or_else(malformed)? |= patch;
        }
        Ok(offsets.into_iter().map(|offset| base.wrapping_add_unsigned(offset)).collect())
    }

    /// A first value and a first step. The later steps are that one, or are listed without its sign.
    fn delta_run(&mut self, count: usize, code: u8) -> io::Result<Vec<i64>> {
        let first = self.number()?;
        let step = unzigzag(varint(&mut self.input)?) as i64;
        let mut steps = vec![step; count - 1];
        if code > 0 && count > 2 {
            for (at, size) in self.packed(count - 2, width(code))?.into_iter().enumerate() {
                let size = size.cast_signed();
                steps[at + 1] = if step < 0 { size.wrapping_neg() } else { size };
            }
        }
        let later = steps.into_iter().scan(first, |value, step| {
            *value = value.wrapping_add(step);
            Some(*value)
        });
        Ok([first].into_iter().chain(later).collect())
    }

    /// `count` numbers of `bits` bits each, highest bit first, up to the end of a byte.
    fn packed(&mut self, count: usize, bits: u32) -> io::Result<Vec<u64>> {
        let (mut held, mut held_bits) = (0u128, 0);
        let mut next = || {
            while held_bits < bits {
                (held, held_bits) = (held << 8 | u128::from(self.byte()?), held_bits + 8);
            }
            held_bits -= bits;
            Ok((held >> held_bits & ((1 << bits) - 1)) as u64)
        };
        (0..count).map(|_| next()).collect()
    }

    fn number(&mut self) -> io::Result<i64> {
        let raw = varint(&mut self.input)?;
        Ok(self.signed(raw as u64))
    }

    fn signed(&self, raw: u64) -> i64 {
        if self.is_signed { unzigzag(raw.into()) as i64 } else { raw.cast_signed() }
    }

    fn byte(&mut self) -> io::Result<u8> {
        byte(&mut self.input)
    }
}

/// The number of bits that a header's five stand for.
fn width(code: u8) -> u32 {
    match u32::from(code) {
        code @ ..24 => code + 1,
        code @ ..28 => 26 + 2 * (code - 24),
        code => 40 + 8 * (code - 28),
    }
}

fn byte(input: &mut impl BufRead) -> io::Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).map(|()| byte[0])
}

pub(super) fn varint(input: &mut impl BufRead) -> io::Result<u128> {
    let mut value = 0;
    for shift in (0..u128::BITS).step_by(7) {
        let byte = byte(input)?;
        value |= u128::from(byte & 127) << shift;
        if byte < 128 {
            return Ok(value);
        }
    }
    Err(malformed())
}

pub(super) fn unzigzag(raw: u128) -> i128 {
    (raw >> 1).cast_signed() ^ -(raw & 1).cast_signed()
}

/// Appends `value` as a decimal's stream holds it.
pub(super) fn push_signed(stream: &mut Vec<u8>, value: i128) {
    let mut raw = (value << 1 ^ value >> 127).cast_unsigned();
    while raw >= 128 {
        stream.push(raw as u8 | 128);
        raw >>= 7;
    }
    stream.push(raw as u8);
}

fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a run of integers is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(kind: Encoding, bytes: &[u8]) -> Vec<i64> {
        let encoding = ColumnEncoding { kind: Some(kind.into()), ..Default::default() };
        Integers::new(bytes, &encoding, false).values().map(Result::unwrap).collect()
    }

    #[test]
    fn each_kind_of_run_decodes() {
        assert_eq!(
            decoded(Encoding::Direct, &[1, 0xff, 9, 0xfe, 2, 0x80, 1]),
            [9, 8, 7, 6, 2, 128]
        );
        let of_version_2 = |bytes: &[u8]| decoded(Encoding::DirectV2, bytes);
        assert_eq!(of_version_2(&[0x08, 1, 2]), [258; 3]);
        assert_eq!(of_version_2(&[0x46, 2, 0x1f, 0x30]), [1, 15, 3]);
        // From -1, with 4 bits each. The second gets a 3 above those.
        assert_eq!(of_version_2(&[0x86, 1, 1, 1, 0x81, 0x25, 0xe0]), [1, 52]);
        assert_eq!(of_version_2(&[0xc0, 2, 5, 1]), [5, 4, 3]);
        assert_eq!(of_version_2(&[0xc6, 3, 2, 2, 0x47]), [2, 3, 7, 14]);
    }

    #[test]
    fn decimals_are_written_as_they_are_read() {
        for value in [0, -1, 64, i128::MAX, i128::MIN] {
            let mut stream = Vec::new();
            push_signed(&mut stream, value);
            assert_eq!(unzigzag(varint(&mut &stream[..]).unwrap()), value);
        }
    }
}
