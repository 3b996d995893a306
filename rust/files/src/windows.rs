//! Positioned reads and file identity on Windows.
#![allow(unsafe_code)]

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
