//! Read-only views of mapped files.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::Result;
use crate::error::{Context, refuse};

/// Part of a mapped file, which stays mapped while any part of it is held.
#[derive(Clone)]
pub(crate) struct Bytes {
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a whole model file.
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a pipe would block.
        if !fs::metadata(path).context(path.display())?.is_file() {
            refuse!("{} is not a regular file", path.display());
        }
        let file = File::open(path).context(path.display())?;
        // SAFETY: sound unless someone changes the file in place while a model loads from it,
        // which is the one documented exception to the promise that nothing crashes the host.
        let map = unsafe { Mmap::map(&file) }.context(path.display())?;
        super::check_not_placeholder(&map).map_err(|error| error.in_file(path))?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map) })
    }

    /// `len` bytes at `start`, if they are all there.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        self.get(start..)?.get(..len)?;
        let start = self.range.start + start;
        Some(Self { map: Arc::clone(&self.map), range: start..start + len })
    }

    /// Lets the pages of `part` leave this process's memory. They come back if read again.
    pub fn release(&self, part: Range<usize>) {
        assert!(part.end <= self.len());
        #[cfg(unix)]
        // SAFETY: on a read-only file mapping this drops only copies of what the file holds.
        // It is advice, so a refusal costs memory and nothing else.
        let _ = unsafe {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            self.map.unchecked_advise_range(advice, self.range.start + part.start, part.len())
        };
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}
