//! Decompresses a block of S2, which is Snappy with an additional operation that repeats the last offset.

use bytes::Buf;

use super::MAX_DECODED_BYTES;

/// A literal's length code from this value on gives the number of bytes that hold the length.
const FIRST_LONG_LITERAL_CODE: usize = 60;
const MIN_SHORT_COPY_LENGTH: usize = 4;

/// Returns `None` for invalid input, and for output above [`MAX_DECODED_BYTES`].
pub fn decompress_block(mut input: &[u8]) -> Option<Vec<u8>> {
    let total_length = read_varint(&mut input).filter(|&length| length <= MAX_DECODED_BYTES)?;
    let mut output = Vec::new();
    let mut offset = 0;
    while let Ok(tag) = input.try_get_u8() {
        let code = usize::from(tag >> 2);
        let length = match tag & 0b11 {
            0 => {
                let length = match code.checked_sub(FIRST_LONG_LITERAL_CODE) {
                    Some(extra_width) => read_integer(&mut input, extra_width + 1)?,
                    None => code,
                };
                output.extend_from_slice(input.split_off(..=length)?);
                continue;
            }
            1 => match (code >> 3) << 8 | read_integer(&mut input, 1)? {
                0 => read_repeat_length(&mut input, code)?,
                new_offset => {
                    offset = new_offset;
                    (code & 0b111) + MIN_SHORT_COPY_LENGTH
                }
            },
            operation => {
                offset = read_integer(&mut input, if operation == 2 { 2 } else { 4 })?;
                code + 1
            }
        };
        if !(1..=output.len()).contains(&offset) || output.len() + length > total_length {
            return None;
        }
        // The source and the destination can overlap.
        for _ in 0..length {
            output.push(output[output.len() - offset]);
        }
    }
    (output.len() == total_length).then_some(output)
}

fn read_repeat_length(input: &mut &[u8], code: usize) -> Option<usize> {
    let excess = match code {
        5 => read_integer(input, 1)? + 4,
        6 => read_integer(input, 2)? + (1 << 8),
        7 => read_integer(input, 3)? + (1 << 16),
        short => short,
    };
    Some(excess + MIN_SHORT_COPY_LENGTH)
}

fn read_integer(input: &mut &[u8], width: usize) -> Option<usize> {
    input.try_get_uint_le(width).ok()?.try_into().ok()
}

fn read_varint(input: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in (0..u32::BITS).step_by(7) {
        let byte = input.try_get_u8().ok()?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
