//! Scalar reads and writes of the fields that many block formats have.

use half::f16;

/// The `i`th of 32 codes in 16 bytes, whose low nibbles come first.
pub(super) fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 16] >> (i / 16 * 4) & 15
}

pub(super) fn read_half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores `value` in half precision, and returns what was stored.
pub(super) fn write_half(value: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(value);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}
