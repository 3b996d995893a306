//! Reads GGUF versions 2 and 3. No count in a file sizes an allocation before its bytes are seen.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rushlight_kernels::Format;
use serde_json::{Map, Value};

use super::{Bytes, Tensor};
use crate::error::refuse;
use crate::{Error, Result};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const DEFAULT_ALIGNMENT: usize = 32;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MAX_NESTING: usize = 8;
/// Far more metadata entries or tensors than any model has.
const MAX_ENTRIES: u64 = 1 << 20;

/// The contents of a file, or of all the parts of a split one.
pub(crate) struct Gguf {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    pub files: Vec<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Metadata {
    /// Every entry. An array stands here as a description of itself.
    pub values: Map<String, Value>,
    arrays: HashMap<String, Array>,
}

/// An array that has been checked to be whole, and is decoded on demand.
struct Array {
    kind: u32,
    len: usize,
    bytes: Bytes,
}

impl Metadata {
    /// Every entry, with the short arrays outside the tokenizer decoded.
    pub fn settings(&self) -> Map<String, Value> {
        const SHORT: usize = 1024;
        let mut settings = self.values.clone();
        for (key, array) in &self.arrays {
            if array.len <= SHORT
                && !key.starts_with("tokenizer.")
                && let Ok(Some(items)) = self.array(key, Some)
            {
                settings.insert(key.clone(), items.into());
            }
        }
        settings
    }

    /// The array at `key`, if there is one, with `convert` applied to its elements.
    pub fn array<T>(
        &self,
        key: &str,
        convert: impl Fn(Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(array) = self.arrays.get(key) else { return Ok(None) };
        if array.len as u64 > 8 * MAX_ENTRIES {
            refuse!("{key} has {} elements, which is more than any vocabulary", array.len);
        }
        let mut reader = Reader { file: &array.bytes, at: 0 };
        let wrong_type = || Error::Load(format!("{key} holds elements of the wrong type"));
        let element = |_| convert(reader.scalar(array.kind, key)?).ok_or_else(wrong_type);
        (0..array.len).map(element).collect::<Result<_>>().map(Some)
    }
}

impl Gguf {
    /// Opens a file, and its other parts if it is any part of a split one.
    pub fn open(path: &Path) -> Result<Self> {
        let opened = Self::open_one(path)?;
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
            let part = Self::open_one(&path)?;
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
            whole.files.push(path);
        }
        Ok(whole)
    }

    fn open_one(path: &Path) -> Result<Self> {
        let file = Bytes::map(path)?;
        let (metadata, tensors) = parse(&file).map_err(|error| error.in_file(path))?;
        Ok(Self { metadata, tensors, files: vec![path.to_owned()] })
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

fn parse(file: &Bytes) -> Result<(Metadata, Vec<Tensor>)> {
    let mut reader = Reader { file, at: 0 };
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
        reader.entry(index, &mut metadata)?;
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
    fn locate(self, file: &Bytes, data_start: usize, alignment: usize) -> Result<Tensor> {
        let Self { name, shape, kind, offset } = self;
        let weights = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
        let Some(weights @ 1..0x1000_0000_0000_0000) = weights else {
            refuse!("tensor {name} has shape {shape:?}; a dimension is 0 or impossibly large");
        };
        let Some(format) = Format::from_id(kind) else {
            let data = file.part(0, 0).expect("nothing is always there");
            return Ok(Tensor { name, shape, format: Err(type_name(kind)), data });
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
        Ok(Tensor { name, shape, format: Ok(format), data })
    }
}

/// The name of a tensor type that has no kernels here.
fn type_name(kind: u32) -> String {
    let name = match kind {
        3 => "Q4_1",
        7 => "Q5_1",
        9 => "Q8_1",
        10 => "Q2_K",
        11 => "Q3_K",
        13 => "Q5_K",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        20 => "IQ4_NL",
        21 => "IQ3_S",
        22 => "IQ2_S",
        23 => "IQ4_XS",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        _ => return format!("unknown type {kind}"),
    };
    name.to_owned()
}

/// A cursor whose every read names the `field` that it is for.
struct Reader<'a> {
    file: &'a Bytes,
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: u64, field: &str) -> Result<&'a [u8]> {
        let rest = &self.file[self.at..];
        if len > rest.len() as u64 {
            refuse!(
                "the file is truncated or damaged: {field} has a length of {len} bytes at byte {}, but only {} remain",
                self.at,
                rest.len()
            );
        }
        self.at += len as usize;
        Ok(&rest[..len as usize])
    }

    fn fixed<const N: usize>(&mut self, field: &str) -> Result<[u8; N]> {
        Ok(self.take(N as u64, field)?.as_chunks().0[0])
    }

    fn u32(&mut self, field: &str) -> Result<u32> {
        self.fixed(field).map(u32::from_le_bytes)
    }

    fn u64(&mut self, field: &str) -> Result<u64> {
        self.fixed(field).map(u64::from_le_bytes)
    }

    fn count(&mut self, field: &str) -> Result<u64> {
        match self.u64(field)? {
            count @ 0..=MAX_ENTRIES => Ok(count),
            count => refuse!("the file is damaged: {field} is {count}"),
        }
    }

    fn string_bytes(&mut self, field: &str) -> Result<&'a [u8]> {
        let len = self.u64(field)?;
        self.take(len, field)
    }

    fn name(&mut self, field: &str) -> Result<String> {
        match self.string_bytes(field)? {
            name if name.len() <= 0xffff => Ok(String::from_utf8_lossy(name).into_owned()),
            name => refuse!("the file is damaged: {field} has a string length of {}", name.len()),
        }
    }

    fn scalar(&mut self, kind: u32, field: &str) -> Result<Value> {
        // JSON has no NaN, and a null would read as a missing setting.
        let float = |x: f64| if x.is_finite() { x.into() } else { x.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed(field)?).into(),
            1 => i8::from_le_bytes(self.fixed(field)?).into(),
            2 => u16::from_le_bytes(self.fixed(field)?).into(),
            3 => i16::from_le_bytes(self.fixed(field)?).into(),
            4 => self.u32(field)?.into(),
            5 => i32::from_le_bytes(self.fixed(field)?).into(),
            6 => float(f32::from_le_bytes(self.fixed(field)?).into()),
            7 => (self.fixed(field)? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string_bytes(field)?).into(),
            10 => self.u64(field)?.into(),
            11 => i64::from_le_bytes(self.fixed(field)?).into(),
            12 => float(f64::from_le_bytes(self.fixed(field)?)),
            _ => refuse!("{field} has unknown value type {kind}"),
        })
    }

    fn array(&mut self, field: &str, depth: usize) -> Result<Array> {
        let (kind, len) = (self.u32(field)?, self.u64(field)?);
        let start = self.at;
        if depth == MAX_NESTING {
            refuse!("{field} nests arrays more than {MAX_NESTING} deep");
        } else if len > (self.file.len() - start) as u64 {
            refuse!("the file is truncated or damaged: {field} has an array length of {len}");
        }
        for _ in 0..len {
            match kind {
                ARRAY => _ = self.array(field, depth + 1)?,
                STRING => _ = self.string_bytes(field)?,
                _ => _ = self.scalar(kind, field)?,
            }
        }
        let bytes = self.file.part(start, self.at - start).expect("these bytes were just read");
        Ok(Array { kind, len: len as usize, bytes })
    }

    fn entry(&mut self, index: u64, metadata: &mut Metadata) -> Result<()> {
        let key = self.name(&format!("the key string of metadata entry {index}"))?;
        let value = match self.u32(&key)? {
            ARRAY => {
                let array = self.array(&key, 0)?;
                let description = format!("[{} elements]", array.len);
                metadata.arrays.insert(key.clone(), array);
                description.into()
            }
            kind => self.scalar(kind, &key)?,
        };
        if metadata.values.insert(key.clone(), value).is_some() {
            refuse!("metadata key {key:?} appears twice");
        }
        Ok(())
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
