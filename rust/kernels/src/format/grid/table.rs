//! A grid as the kernels look it up, which is built from its bitmap at compile time.

/// The level of each weight of each vector, in two forms.
#[repr(C, align(64))]
pub(super) struct Table<const ENTRIES: usize> {
    /// For loads from memory. Byte `j` has the level of weight `j`, and in its high nibble that of
    /// weight `j + 4`, if the vector has 8.
    pub words: [u32; ENTRIES],
    /// For permutations of registers, which cost in proportion to a table's size: 8 levels of 2
    /// bits, or 4 in a nibble each. The even weights are in the low byte and the odd ones in the
    /// high byte, the first lowest.
    pub packed: [u16; ENTRIES],
}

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
        let mut table = Self { words: [0; ENTRIES], packed: [0; ENTRIES] };
        let (mut count, mut number) = (0, 0);
        while number < 4 * bitmap.len() {
            let bits = (bitmap[number / 4] as char).to_digit(16).expect("it is hexadecimal");
            if bits >> (number % 4) & 1 == 1 {
                let (mut digits, mut weight) = (number, 0);
                while weight < weights {
                    let level = digits % levels;
                    let packed_at = weight % 2 * 8 + weight / 2 * (16 / weights);
                    table.words[count] |= (level as u32) << position(weight);
                    table.packed[count] |= (level as u16) << packed_at;
                    (digits, weight) = (digits / levels, weight + 1);
                }
                count += 1;
            }
            number += 1;
        }
        assert!(count == ENTRIES);
        table
    }
}

/// The lowest bit of a weight's level, in one of [`Table::words`].
pub(super) const fn position(weight: usize) -> usize {
    weight % 4 * 8 + weight / 4 * 4
}
