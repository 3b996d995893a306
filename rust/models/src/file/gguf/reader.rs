//! Reads GGUF versions 2 and 3. No count in a file sizes an allocation before its bytes are seen.

use std::path::{Path, PathBuf};

use rushlight_files::Extent;
use rushlight_kernels::Format;
use rushlight_plan::{Context, Result, refuse};
use serde_json::Value;

use super::Metadata;
use crate::file::{Reader, Tensor, open_model_file};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;
/// Far more metadata entries or tensors than any model has.
const MAX_ENTRIES: u64 = 1 << 20;

/// The contents of a file, or of all the parts of a split one.
pub(crate) struct Gguf {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    pub files: Vec<Extent>,
}

impl Gguf {
    /// Opens a file, and its other parts if it is any part of a split one.
    pub fn open(path: &Path) -> Result<Self> {
        let opened = Self::read(open_model_file(path)?)?;
        let count = opened.metadata.values.get("split.count").and_then(Value::as_u64).unwrap_or(0);
        if count <= 1 {
            return Ok(opened);
        }
        let mut whole =
            Self { metadata: Metadata::default(), tensors: Vec::new(), files: Vec::new() };
        for index in 0..count {
            let path = part_path(path, index, count)?;
            if !path.exists() {
                refuse!(
                    "{} is missing: it is part {} of {count} of this model",
                    path.display(),
                    index + 1
                );
            }
            let part = Self::read(open_model_file(&path)?)?;
            if part.metadata.values.get("split.no").and_then(Value::as_u64) != Some(index) {
                refuse!(
                    "{}: split.no says that this is not part {} of {count}",
                    path.display(),
                    index + 1
                );
            }
            if index == 0 {
                whole.metadata = part.metadata;
            }
            whole.tensors.extend(part.tensors);
            whole.files.extend(part.files);
        }
        Ok(whole)
    }

    /// Reads the header of one file, even if that is only a part.
    pub fn read(file: Extent) -> Result<Self> {
        let parsed = parse(&file);
        // A change to the file explains any other failure, so it is reported first.
        file.check_unchanged().context(file.path().display())?;
        let (metadata, tensors) = parsed.map_err(|error| error.in_file(file.path()))?;
        Ok(Self { metadata, tensors, files: vec![file] })
    }
}

/// Parts are named `<stem>-00001-of-00003.gguf`.
fn part_path(any_part: &Path, index: u64, count: u64) -> Result<PathBuf> {
    let ending = format!("-of-{count:05}.gguf");
    let name = any_part.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let Some((stem, _)) = name.strip_suffix(&ending).and_then(|name| name.rsplit_once('-')) else {
        refuse!(
            "{} is one of {count} parts, so its name must end like -00001{ending}",
            any_part.display()
        );
    };
    Ok(any_part.with_file_name(format!("{stem}-{:05}{ending}", index + 1)))
}

fn parse(file: &Extent) -> Result<(Metadata, Vec<Tensor>)> {
    let mut reader = Reader::of_header(file);
    match &reader.fixed("the magic number")? {
        MAGIC => {}
        b"lmgg" | b"fmgg" | b"tjgg" => refuse!("this is a GGML file, which GGUF has replaced"),
        other => refuse!("not a GGUF file: its magic number is \"{}\"", other.escape_ascii()),
    }
    match reader.u32("the version")? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => refuse!("big-endian GGUF is not supported"),
        version => refuse!("GGUF version {version} is not supported; versions 2 and 3 are"),
    }
    let tensor_count = reader.count("the tensor count")?;
    let entry_count = reader.count("the metadata count")?;

    let mut metadata = Metadata::default();
    for index in 0..entry_count {
        metadata.read(index, &mut reader, file)?;
    }
    let alignment = match metadata.values.get("general.alignment") {
        None => DEFAULT_ALIGNMENT,
        Some(value) => match value.as_u64() {
            Some(alignment @ 1..=0xffff_ffff) => alignment as usize,
            _ => refuse!("general.alignment is {value}, but must be a positive 32-bit integer"),
        },
    };

    let headers =
        (0..tensor_count).map(|index| reader.tensor(index)).collect::<Result<Vec<_>>>()?;
    let data_start = reader.at.next_multiple_of(alignment);
    let tensors = headers.into_iter().map(|header| header.locate(file, data_start, alignment));
    Ok((metadata, tensors.collect::<Result<_>>()?))
}

struct TensorHeader {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: usize,
}

impl TensorHeader {
    fn locate(self, file: &Extent, data_start: usize, alignment: usize) -> Result<Tensor> {
        let Self { name, shape, kind, offset } = self;
        let weights = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
        let Some(weights @ 1..0x1000_0000_0000_0000) = weights else {
            refuse!("tensor {name} has shape {shape:?}; a dimension is 0 or impossibly large");
        };
        let Some(format) = Format::from_id(kind) else {
            let data = file.part(0, 0).expect("nothing is always there");
            return Ok(Tensor { name, shape, format: Err(type_name(kind)), data, scales: None });
        };
        let block = format.block_weights();
        if shape.last().is_none_or(|columns| columns % block != 0) {
            refuse!(
                "tensor {name} has shape {shape:?}, but {format} needs rows of a multiple of {block}"
            );
        }
        if offset % alignment != 0 {
            refuse!(
                "tensor {name} has offset {offset}, which the alignment {alignment} doesn't divide"
            );
        }
        let (start, len) =
            (data_start.saturating_add(offset), weights / block * format.block_bytes());
        let Some(data) = file.part(start, len) else {
            refuse!(
                "the file is truncated: tensor {name} ends at byte {}, but the file has {}; download it again",
                start.saturating_add(len),
                file.len()
            );
        };
        Ok(Tensor { name, shape, format: Ok(format), data, scales: None })
    }
}

/// The name of a tensor type that has no kernels here.
fn type_name(kind: u32) -> String {
    let name = match kind {
        9 => "Q8_1",
        15 => "Q8_K",
        19 => "IQ1_S",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        _ => return format!("unknown type {kind}"),
    };
    name.to_owned()
}

impl Reader<'_> {
    fn count(&mut self, field: &str) -> Result<u64> {
        match self.u64(field)? {
            count @ 0..=MAX_ENTRIES => Ok(count),
            count => refuse!("the file is damaged: {field} is {count}"),
        }
    }

    fn tensor(&mut self, index: u64) -> Result<TensorHeader> {
        let name = self.name(&format!("the name string of tensor {index}"))?;
        let field = &format!("tensor {name}");
        let rank @ 1..=4 = self.u32(field)? else {
            refuse!("{field} must have 1 to 4 dimensions");
        };
        let mut shape =
            (0..rank).map(|_| Ok(self.u64(field)? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(TensorHeader { name, shape, kind: self.u32(field)?, offset: self.u64(field)? as usize })
    }
}
