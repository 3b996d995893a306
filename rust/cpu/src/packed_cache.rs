//! Keeps weights on disk in the kernels' layout, so that processes can map and share them.
//!
//! A file has the panels of some matrices back to back, then [`LABEL_BYTES`] that name their model,
//! and then a checksum. Its name is a hash of where the matrices came from, so it is never out of
//! date.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rushlight_files::{Bytes, ChecksummedFile, Extent, Found};
use rushlight_kernels::{Cpu, Matrix, Packer, Shape, Shared};
use rushlight_plan::{Context, Error, Progress, Result, StripReader, Weight, try_resize};
use xxhash_rust::xxh3::Xxh3;

/// Part of every file's name. Raise it when the layout of a panel changes.
const LAYOUT_VERSION: u8 = 1;
const EXTENSION: &str = "panels";
const LABEL_BYTES: usize = 256;
/// Writing whole, aligned huge pages lets the page cache keep the file in those.
const WRITE_BYTES: usize = 2 << 20;

/// A folder of packed weights, which holds at most `limit` bytes.
#[derive(Clone, Debug)]
pub struct PackedCache {
    /// A folder in the cache folder. It is made when it is first needed.
    pub folder: PathBuf,
    /// The least recently used files are removed to stay within this.
    pub limit: u64,
    /// The most that the disk can spare for a new file.
    pub disk_room: u64,
    /// What the model is called, for people who list the folder.
    pub label: String,
}

/// Packed matrices, with the file that they lie in.
pub(crate) struct Packed {
    pub matrices: Vec<Matrix>,
    pub file: Bytes,
}

/// Why weights weren't packed.
pub(crate) enum Failure {
    /// The cache can't have them, for this reason. The load can go on without it.
    Unavailable(String),
    /// The load has been cancelled, or the model can't be read.
    Fatal(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl PackedCache {
    /// Maps the packed form of some stored weights, which it first writes if there is none or that
    /// is damaged. Damage adds to `warnings`.
    pub(crate) fn open(
        &self,
        weights: &[&Weight],
        cpu: &mut Cpu,
        warnings: &mut Vec<String>,
        progress: &mut Progress<'_>,
    ) -> Result<Packed, Failure> {
        let path = self.folder.join(format!("{:032x}.{EXTENSION}", key(weights)?));
        let len = weights.iter().map(|it| it.shape.packed_bytes()).sum::<usize>() + LABEL_BYTES;
        let (file, size) = (self.file(&path), (len + ChecksummedFile::TRAILER_BYTES) as u64);
        let fault = match file.open(&mut *progress)? {
            Found::Intact(content) if content.len() == len => return map(&content, weights),
            Found::Missing => None,
            Found::WithoutChecksum(old) if old.len() == len => Some("have no checksum".into()),
            Found::Damaged(cause) => Some(format!("are damaged ({cause})")),
            _ => Some("are damaged (the file's end is missing or wrong)".into()),
        };
        warnings.extend(fault.map(|fault| {
            format!("the packed weights in {} {fault}, so they are made again", path.display())
        }));
        if size > self.limit {
            let limit = self.limit;
            return Err(Failure::Unavailable(format!(
                "they take {size} bytes, and RUSHLIGHT_PACKED_LIMIT is {limit}"
            )));
        }

        // Workers that start together take turns, and all but the first find the file made.
        let mut new = file.replace(&mut *progress)??;
        if let Found::Intact(content) = file.open(&mut *progress)?
            && content.len() == len
        {
            return map(&content, weights);
        }
        // A file that is of no use gives its room to the new one.
        let old_size = fs::metadata(&path).map_or(0, |state| state.len());
        let freed = file.remove().map_or(0, |()| old_size);
        self.make_room(size, self.disk_room.saturating_add(freed))?;
        self.write(weights, &mut new, cpu, progress)?;
        match new.finish()? {
            content if content.len() == len => map(&content, weights),
            _ => Err(Failure::Unavailable("the new file has been cut".into())),
        }
    }

    fn file(&self, path: &Path) -> ChecksummedFile {
        ChecksummedFile::new(path, self.folder.parent().unwrap_or(&self.folder))
    }

    /// Removes the least recently used files until one of `size` more bytes fits. A process that
    /// has a file mapped keeps it.
    fn make_room(&self, size: u64, disk_room: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            // Another process may just have removed it.
            let Ok(state) = fs::metadata(&path) else { continue };
            let is_ours = path.extension().is_some_and(|it| it == EXTENSION || it == "partial");
            if is_ours && state.len() > 0 {
                let last_use = self.file(&path).last_use().max(Some(state.modified()?));
                files.push((last_use, state.len(), path));
            }
        }
        files.sort();
        let held: u64 = files.iter().map(|&(_, bytes, _)| bytes).sum();
        let mut excess = (held + size).saturating_sub(self.limit);
        if size > disk_room.saturating_add(excess) {
            return Err(io::Error::other(format!("the disk can't spare their {size} bytes")));
        }
        for (_, bytes, path) in files {
            // A file that another process is still writing is locked.
            if excess > 0 && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                self.file(&path).remove()?;
                excess = excess.saturating_sub(bytes);
            }
        }
        Ok(())
    }

    fn write(
        &self,
        weights: &[&Weight],
        file: &mut impl Write,
        cpu: &mut Cpu,
        progress: &mut Progress<'_>,
    ) -> Result<(), Failure> {
        let (mut done, total) = (0, weights.iter().map(|weight| weight.shape.bytes()).sum());
        let (mut reader, mut pending) = (StripReader::default(), Vec::new());
        for weight in weights {
            let mut packed = 0;
            for strip in weight.strips(Packer::ROWS, weight.shape.format, &cpu.pool) {
                let shape = Shape { rows: strip.len(), ..weight.shape };
                let (start, is_last) = (pending.len(), strip.end == weight.shape.rows);
                let rows = reader.read(weight, strip, shape.format, &mut cpu.pool)?;
                try_resize(&mut pending, start + shape.packed_bytes())?;
                let panels = cpu.pack(shape, rows, &mut pending[start..]);
                // Only the end of the whole matrix is padded.
                let rest = weight.shape.packed_bytes() - packed;
                try_resize(&mut pending, start + if is_last { rest } else { panels })?;
                packed += panels;
                let whole = pending.len() / WRITE_BYTES * WRITE_BYTES;
                file.write_all(&pending[..whole])?;
                pending.drain(..whole);
                done += rows.len();
                progress("packing", done, total)?;
            }
        }
        let label = self.label.bytes().chain(std::iter::repeat(0));
        pending.extend(label.take(LABEL_BYTES));
        Ok(file.write_all(&pending)?)
    }
}

/// A hash of which bytes of which files the weights are, and of their shapes.
fn key(weights: &[&Weight]) -> Result<u128> {
    let mut hash = Xxh3::new();
    hash.update(&[LAYOUT_VERSION]);
    for weights in weights.chunk_by(|a, b| a.inputs()[0].is_of_the_same_file(&b.inputs()[0])) {
        let first = &weights[0].inputs()[0];
        let file = first.checked_identity().context(first.path().display())?;
        for weight in weights {
            let (extent, shape) = (&weight.inputs()[0], weight.shape);
            let place = [extent.range.start, shape.format as usize, shape.rows, shape.columns];
            hash.update(bytemuck::cast_slice(&file));
            hash.update(bytemuck::cast_slice(&place));
            // Scales that lie apart from their weights may be in another shard.
            for other in weight.inputs().iter().filter(|it| !it.is_of_the_same_file(extent)) {
                let file = other.checked_identity().context(other.path().display())?;
                hash.update(bytemuck::cast_slice(&file));
            }
        }
    }
    Ok(hash.digest128())
}

/// The matrices in a file of the right size.
fn map(content: &Extent, weights: &[&Weight]) -> Result<Packed, Failure> {
    let file = content.map_file()?;
    file.prefer_huge_pages();
    let (memory, mut end): (Shared, _) = (Arc::new(file.clone()), 0);
    let matrix = |weight: &&Weight| {
        end += weight.shape.packed_bytes();
        Matrix::packed(weight.shape, Arc::clone(&memory), end - weight.shape.packed_bytes())
    };
    Ok(Packed { matrices: weights.iter().map(matrix).collect(), file })
}
