//! Unsigned varints in stored bytes.

use integer_encoding::VarInt;

pub(crate) fn push_varints<const N: usize>(bytes: &mut Vec<u8>, numbers: [usize; N]) {
    for number in numbers {
        let mut digits = [0; 10];
        match number.encode_var(&mut digits) {
            1 => bytes.push(digits[0]),
            length => bytes.extend(&digits[..length]),
        }
    }
}

/// Takes them off the front of `bytes`. `None` if those end first.
pub(crate) fn take_varints<const N: usize>(bytes: &mut &[u8]) -> Option<[usize; N]> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        let length;
        (*number, length) = match bytes.first()? {
            small @ ..0x80 => (usize::from(*small), 1),
            _ => usize::decode_var(bytes)?,
        };
        bytes.split_off(..length)?;
    }
    Some(numbers)
}
