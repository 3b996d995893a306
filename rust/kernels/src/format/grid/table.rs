//! A grid as the kernels look it up, which is built from its bitmap at compile time.

/// An entry has the level of each weight of a vector: 8 levels of 2 bits, or 4 in a nibble each.
/// The even weights are in its low byte and the odd ones in its high byte, the first lowest.
/// The last entry is padding.
#[repr(align(64))]
pub(super) struct Table<const ENTRIES: usize>(pub [u16; ENTRIES]);

impl<const ENTRIES: usize> Table<ENTRIES> {
    /// For vectors of 8 weights with 3 levels.
    pub const fn of_octets(bitmap: &str) -> Self {
        Self::new(bitmap.as_bytes(), 8, 3)
    }

    /// For vectors of 4 weights with 8 levels.
    pub const fn of_quads(bitmap: &str) -> Self {
        Self::new(bitmap.as_bytes(), 4, 8)
    }

    const fn new(bitmap: &[u8], weights: usize, levels: usize) -> Self {
        let (mut entries, mut count, mut number) = ([0; ENTRIES], 0, 0);
        while number < 4 * bitmap.len() {
            let bits = (bitmap[number / 4] as char).to_digit(16).expect("it is hexadecimal");
            if bits >> (number % 4) & 1 == 1 {
                let (mut digits, mut weight) = (number, 0);
                while weight < weights {
                    entries[count] |= ((digits % levels) as u16) << position(weight, weights);
                    (digits, weight) = (digits / levels, weight + 1);
                }
                count += 1;
            }
            number += 1;
        }
        assert!(count + 1 == ENTRIES);
        Self(entries)
    }
}

/// The lowest bit of a weight's level, in an entry of so many `weights`.
pub(super) const fn position(weight: usize, weights: usize) -> usize {
    weight % 2 * 8 + weight / 2 * (16 / weights)
}
