//! Read-only views of mapped files.
#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::os;

/// Part of a mapped file, which stays mapped while any part of it is held.
#[derive(Clone)]
pub struct Bytes {
    map: Arc<Mmap>,
    /// The file, with its state when it was mapped.
    file: Arc<(File, Metadata)>,
    range: Range<usize>,
}

/// Part of an open file. Unlike a mapping, it is safe to read after someone has changed the file.
pub struct Extent {
    file: Arc<(File, Metadata)>,
    /// Its offsets in the file.
    pub range: Range<usize>,
}

fn map_file(path: &Path) -> io::Result<(File, Mmap)> {
    // Opening a pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("this is not a regular file"));
    }
    let file = File::open(path)?;
    // SAFETY: sound unless someone changes the file in place while it is in use, which is the one
    // documented exception to the promise that nothing crashes the host.
    let map = unsafe { Mmap::map(&file) }?;
    Ok((file, map))
}

impl Bytes {
    /// Maps a whole file.
    pub fn map(path: &Path) -> io::Result<Self> {
        let (file, map) = map_file(path)?;
        let state = file.metadata()?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map), file: Arc::new((file, state)) })
    }

    /// `len` bytes at `start`, if they are all there.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        self.get(start..)?.get(..len)?;
        let start = self.range.start + start;
        Some(Self { range: start..start + len, ..self.clone() })
    }

    /// The same bytes, without the mapping.
    pub fn extent(&self) -> Extent {
        Extent { file: Arc::clone(&self.file), range: self.range.clone() }
    }

    /// Keeps the whole file in memory while it is mapped.
    pub fn lock(&self) -> io::Result<()> {
        #[cfg(unix)]
        return self.map.lock();
        #[cfg(not(unix))]
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Asks for huge pages, which a system gives if its page cache has the file in large pieces.
    pub fn prefer_huge_pages(&self) {
        // Only advice: a kernel built without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::HugePage);
    }

    /// Whether both are parts of one mapping.
    pub fn is_of_the_same_file(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.map, &other.map)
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

impl Extent {
    /// Visits the bytes in order, as many at a time as fit in `scratch`.
    pub fn read(&self, scratch: &mut [u8], mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let step = scratch.len();
        for start in self.range.clone().step_by(step) {
            let piece = &mut scratch[..step.min(self.range.end - start)];
            os::read_exact_at(&self.file.0, piece, start as u64)?;
            visit(piece);
        }
        Ok(())
    }

    /// Fills `out` with the bytes from `start` on, which must lie within the extent.
    pub fn read_at(&self, start: usize, out: &mut [u8]) -> io::Result<()> {
        assert!(start + out.len() <= self.range.len());
        os::read_exact_at(&self.file.0, out, (self.range.start + start) as u64)
    }

    /// Numbers that tell the file from any other, or `None` if it was written since it was mapped.
    pub fn identity(&self) -> io::Result<Option<[u64; 7]>> {
        let (file, mapped) = &*self.file;
        let content = |state: &Metadata| (state.len(), state.modified().ok());
        let now = file.metadata()?;
        (content(&now) == content(mapped)).then(|| os::identity(file, &now)).transpose()
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}
