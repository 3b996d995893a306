//! The containers that models come in. Nothing here knows what a tensor is for.

pub(crate) mod atomic;
pub(crate) mod gguf;
pub(crate) mod llama2c;
mod mapping;
mod reader;
pub(crate) mod safetensors;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use rushlight_kernels::Format;
use serde_json::{Map, Value};

pub(crate) use self::mapping::{Bytes, Extent, map_file};
use self::reader::Reader;
use crate::Result;
use crate::error::{Context, refuse};

/// A tensor in a mapped file.
#[derive(Clone)]
pub struct Tensor {
    /// As the file spells it.
    pub name: String,
    /// Outermost first, so a matrix is `[rows, columns]`.
    pub shape: Vec<usize>,
    /// Its format, or the name of one that has no kernels here.
    pub format: Result<Format, String>,
    /// Empty if the format is unknown.
    pub(crate) data: Bytes,
    /// If `data` is signed bytes, the F32 scales of its equal groups.
    pub(crate) scales: Option<Bytes>,
}

impl Tensor {
    /// Its size in the file, or 0 if the format is unknown.
    pub fn bytes(&self) -> usize {
        self.data.len() + self.scales.as_ref().map_or(0, |scales| scales.len())
    }

    /// Its format, if that has kernels.
    pub(crate) fn known_format(&self) -> Result<Format> {
        self.format.clone().or_else(|unknown| {
            let names: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
            refuse!(
                "tensor {} is stored as {unknown}, which is not supported; these are: {}",
                self.name,
                names.join(", ")
            )
        })
    }
}

/// What kind of model a path means.
pub(crate) enum Container<'a> {
    /// Or any other file, which GGUF's reader then explains.
    Gguf,
    Llama2c(Bytes),
    /// One in Hugging Face's layout, which the path is or lies in.
    Folder(&'a Path),
}

impl<'a> Container<'a> {
    pub fn of(path: &'a Path) -> Result<Self> {
        let ending = path.extension().unwrap_or_default();
        if fs::metadata(path).context(path.display())?.is_dir() {
            return Ok(Self::Folder(path));
        } else if let Some(folder) =
            path.parent().filter(|_| ending == "safetensors" || ending == "json")
        {
            return Ok(Self::Folder(folder));
        }
        let file = Bytes::map(path)?;
        Ok(if llama2c::is_checkpoint(&file) { Self::Llama2c(file) } else { Self::Gguf })
    }
}

/// Refuses the usual leftovers of a failed download by name.
pub(crate) fn check_not_placeholder(bytes: &[u8]) -> Result<()> {
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    if bytes.is_empty() {
        refuse!("the file is empty; download it again");
    } else if start.starts_with(b"version https://git-lfs") {
        refuse!("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
    } else if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") {
        refuse!("this is an HTML page, not a model file; download from the file's direct link");
    }
    Ok(())
}

/// Reads a UTF-8 file without its byte-order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.context(path.display())?,
    };
    check_not_placeholder(&bytes).map_err(|error| error.in_file(path))?;
    let mut text =
        String::from_utf8(bytes).context(format_args!("{} is not UTF-8", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}

/// Reads a JSON object, or `None` if there is no such file.
pub(crate) fn read_json(path: &Path) -> Result<Option<Map<String, Value>>> {
    let parse = |text: String| {
        serde_json::from_str(&text).context(format_args!("{} is not a JSON object", path.display()))
    };
    read_text(path)?.map(parse).transpose()
}
