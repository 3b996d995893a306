//! Reads the safetensors files of a Hugging Face model folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rushlight_kernels::Format;
use rushlight_plan::{Result, refuse};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{Tensor, read_json};
use crate::file::map_model_file;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files that hold a folder's weights.
pub(crate) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(SINGLE).exists() {
        return Ok(vec![folder.join(SINGLE)]);
    }
    let path = folder.join(INDEX);
    let Some(index) = read_json(&path)? else {
        refuse!(
            "{} has neither {SINGLE} nor {INDEX}; pickled weights (.bin, .pth) are not read",
            folder.display()
        );
    };
    let Some(map) = index.get("weight_map").and_then(|map| map.as_object()) else {
        refuse!("{} has no weight_map", path.display());
    };
    let mut names = BTreeSet::new();
    for value in map.values() {
        match value.as_str() {
            Some(name) if Path::new(name).file_name() == Some(name.as_ref()) => names.insert(name),
            _ => refuse!("{} names {value}, which is not a file beside it", path.display()),
        };
    }
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

/// The tensors of one file, in the order of their bytes.
pub(crate) fn read(path: &Path) -> Result<Vec<Tensor>> {
    let file = map_model_file(path)?;
    let (header_len, header) = match SafeTensors::read_metadata(&file) {
        Ok(parsed) => parsed,
        Err(SafeTensorError::MetadataIncompleteBuffer) => {
            refuse!(
                "{}: the file is truncated, or longer than its header says; download it again",
                path.display()
            )
        }
        Err(error) => refuse!("{}: not a valid safetensors file: {error}", path.display()),
    };
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let format = match info.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::BF16),
            other => Err(format!("{other:?}")),
        };
        let (start, end) = info.data_offsets;
        let data = file.part(size_of::<u64>() + header_len + start, end - start);
        Tensor {
            name,
            shape: info.shape.clone(),
            format,
            data: data.expect("read_metadata checks the offsets"),
            scales: None,
        }
    };
    Ok(entries.into_iter().map(tensor).collect())
}
