//! A cursor over a binary file, whose every read is checked and names the field that it is for.

use rushlight_plan::{Result, refuse};

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub fn left(&self) -> usize {
        self.bytes.len() - self.at
    }

    pub fn take(&mut self, len: u64, field: &str) -> Result<&'a [u8]> {
        if len > self.left() as u64 {
            refuse!(
                "the file is truncated or damaged: {field} has a length of {len} bytes at byte {}, but only {} remain",
                self.at,
                self.left()
            );
        }
        self.at += len as usize;
        Ok(&self.bytes[self.at - len as usize..self.at])
    }

    pub fn fixed<const N: usize>(&mut self, field: &str) -> Result<[u8; N]> {
        Ok(self.take(N as u64, field)?.as_chunks().0[0])
    }

    pub fn u32(&mut self, field: &str) -> Result<u32> {
        self.fixed(field).map(u32::from_le_bytes)
    }

    pub fn u64(&mut self, field: &str) -> Result<u64> {
        self.fixed(field).map(u64::from_le_bytes)
    }
}
