//! Positioned reads and file identity on Unix.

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
