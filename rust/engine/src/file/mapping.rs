//! Read-only views of mapped files.
#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::Result;
use crate::error::Context;

/// Part of a mapped file, which stays mapped while any part of it is held.
#[derive(Clone)]
pub(crate) struct Bytes {
    map: Arc<Mmap>,
    /// The file, with its state when it was mapped.
    file: Arc<(File, Metadata)>,
    range: Range<usize>,
}

/// Part of an open file. Unlike a mapping, it is safe to read after someone has changed the file.
pub(crate) struct Extent {
    file: Arc<(File, Metadata)>,
    pub range: Range<usize>,
}

/// Maps a whole file.
pub(crate) fn map_file(path: &Path) -> io::Result<(File, Mmap)> {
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
    /// Maps a whole model file.
    pub fn map(path: &Path) -> Result<Self> {
        let (file, map) = map_file(path).context(path.display())?;
        let state = file.metadata().context(path.display())?;
        super::check_not_placeholder(&map).map_err(|error| error.in_file(path))?;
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

/// What the standard library has in no portable form.
#[cfg(unix)]
pub(super) mod os {
    use std::fs::{self, File, Metadata};
    use std::io;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::Path;

    pub fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(out, offset)
    }

    /// Where the file is, its size, and its times, one of which `touch` can't set back.
    pub fn identity(_: &File, state: &Metadata) -> io::Result<[u64; 7]> {
        let [a, b, c, d] = [state.mtime(), state.mtime_nsec(), state.ctime(), state.ctime_nsec()]
            .map(i64::cast_unsigned);
        Ok([state.dev(), state.ino(), state.len(), a, b, c, d])
    }

    /// Whether `path`, in the folder where the file was opened, still names it.
    pub fn is_named(file: &File, path: &Path) -> io::Result<bool> {
        let inode = file.metadata()?.ino();
        Ok(fs::symlink_metadata(path).is_ok_and(|named| named.ino() == inode))
    }
}

#[cfg(windows)]
pub(super) mod os {
    use std::fs::{File, Metadata};
    use std::io::{self, ErrorKind};
    use std::os::windows::fs::{FileExt, OpenOptionsExt};
    use std::os::windows::io::AsRawHandle;
    use std::path::Path;

    use windows_sys::Win32::Storage::FileSystem::{
        BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_FLAG_OPEN_REPARSE_POINT, FileBasicInfo,
        GetFileInformationByHandle, GetFileInformationByHandleEx,
    };

    /// Each read names its own offset, so threads may share the file.
    pub fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < out.len() {
            match file.seek_read(&mut out[done..], offset + done as u64)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }

    pub fn identity(file: &File, state: &Metadata) -> io::Result<[u64; 7]> {
        let mut info = FILE_BASIC_INFO::default();
        let (handle, size) = (file.as_raw_handle(), size_of_val(&info) as u32);
        // SAFETY: the handle is open, and `info` is the structure of this class, of `size` bytes.
        check(unsafe {
            GetFileInformationByHandleEx(handle, FileBasicInfo, (&raw mut info).cast(), size)
        })?;
        let [volume, high, low] = place(file)?.map(u64::from);
        let [a, b, c] =
            [info.CreationTime, info.LastWriteTime, info.ChangeTime].map(i64::cast_unsigned);
        Ok([volume, high, low, state.len(), a, b, c])
    }

    pub fn is_named(file: &File, path: &Path) -> io::Result<bool> {
        // A handle that asks for no access conflicts with no other.
        let named =
            File::options().access_mode(0).custom_flags(FILE_FLAG_OPEN_REPARSE_POINT).open(path);
        match named {
            Ok(named) => Ok(place(&named)? == place(file)?),
            Err(_) => Ok(false),
        }
    }

    /// The file's volume, and the halves of its index there.
    fn place(file: &File) -> io::Result<[u32; 3]> {
        let mut info = BY_HANDLE_FILE_INFORMATION::default();
        // SAFETY: the handle is open, and `info` is the structure that the call fills.
        check(unsafe { GetFileInformationByHandle(file.as_raw_handle(), &raw mut info) })?;
        Ok([info.dwVolumeSerialNumber, info.nFileIndexHigh, info.nFileIndexLow])
    }

    fn check(succeeded: i32) -> io::Result<()> {
        if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
