//! GGUF's typed keys and values, read from a file or set by us.

use std::collections::HashMap;
use std::sync::Arc;

use rushlight_files::Extent;
use rushlight_kernels::Shared;
use rushlight_plan::{Context, Error, Result, refuse};
use serde_json::{Map, Value};

use crate::file::Reader;

const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MAX_NESTING: usize = 8;
const MAX_ELEMENTS: u64 = 1 << 23;

#[derive(Clone, Default)]
pub(crate) struct Metadata {
    /// Every entry. An array stands here as a description of itself, and is decoded on demand.
    pub values: Map<String, Value>,
    /// The same as a file has them, which is a type and then a value, checked to be whole.
    encoded: HashMap<String, Shared>,
}

/// What an entry can be. llama.cpp insists on each key's exact type.
pub(crate) trait Encode {
    const KIND: u32;

    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! encode {
    ($($type:ty = $kind:expr, |$value:ident| $bytes:expr;)*) => {$(
        impl Encode for $type {
            const KIND: u32 = $kind;

            fn encode(&self, out: &mut Vec<u8>) {
                let $value = self;
                out.extend($bytes);
            }
        }
    )*};
}

encode! {
    u8 = 0, |byte| [*byte];
    usize = 4, |size| (*size as u32).to_le_bytes();
    i32 = 5, |number| number.to_le_bytes();
    f32 = 6, |number| number.to_le_bytes();
    bool = 7, |flag| [u8::from(*flag)];
    &str = STRING, |text| (text.len() as u64).to_le_bytes().into_iter().chain(text.bytes());
}

impl<T: Encode> Encode for Vec<T> {
    const KIND: u32 = ARRAY;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(T::KIND.to_le_bytes());
        out.extend((self.len() as u64).to_le_bytes());
        self.iter().for_each(|element| element.encode(out));
    }
}

impl Metadata {
    /// Reads the entry that `reader` has come to in `file`.
    pub(super) fn read(
        &mut self,
        index: u64,
        reader: &mut Reader<'_>,
        file: &Extent,
    ) -> Result<()> {
        let key = reader.name(&format!("the key string of metadata entry {index}"))?;
        let start = reader.at;
        if self.values.insert(key.clone(), reader.value(&key)?).is_some() {
            refuse!("metadata key {key:?} appears twice");
        }
        let bytes = file.read_range(start..reader.at).context(&key)?;
        self.encoded.insert(key, Arc::new(bytes));
        Ok(())
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        for key in self.values.keys() {
            key.as_str().encode(out);
            out.extend((*self.encoded[key]).as_ref());
        }
    }

    pub fn set<T: Encode>(&mut self, key: &str, value: T) {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        value.encode(&mut bytes);
        let value = Reader::new(&bytes).value(key).expect("what we encode, we can decode");
        self.values.insert(key.to_owned(), value);
        self.encoded.insert(key.to_owned(), Arc::new(bytes));
    }

    /// Takes on the entries of `other`, under the names that `rename` gives some of them.
    pub fn copy(&mut self, other: &Self, rename: impl Fn(&str) -> Option<String>) {
        for (key, value) in &other.values {
            if let Some(name) = rename(key) {
                self.values.insert(name.clone(), value.clone());
                self.encoded.insert(name, Arc::clone(&other.encoded[key]));
            }
        }
    }

    /// Every entry, with the short arrays outside the tokenizer decoded.
    pub fn settings(&self) -> Map<String, Value> {
        const SHORT: u64 = 1024;
        // A decoded element takes up to 72 times its size in the file, so their total is bounded.
        let (mut settings, mut budget) = (self.values.clone(), 256 * SHORT);
        for (key, value) in &mut settings {
            if self.elements(key).is_some_and(|(_, len, _)| len <= SHORT.min(budget))
                && !key.starts_with("tokenizer.")
                && let Ok(Some(items)) = self.array(key, Some)
            {
                budget -= items.len() as u64;
                *value = items.into();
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
        let Some((kind, len, mut reader)) = self.elements(key) else { return Ok(None) };
        if len > MAX_ELEMENTS {
            refuse!("{key} has {len} elements, which is more than any vocabulary");
        }
        let wrong_type = || Error::Load(format!("{key} holds elements of the wrong type"));
        let element = |_| convert(reader.scalar(kind, key)?).ok_or_else(wrong_type);
        (0..len).map(element).collect::<Result<_>>().map(Some)
    }

    /// The number of an array's elements and the bytes that they take in the file, or zeros.
    pub fn array_size(&self, key: &str) -> (usize, usize) {
        let len = self.elements(key).map_or(0, |(_, len, _)| len.min(MAX_ELEMENTS) as usize);
        (len, self.encoded.get(key).map_or(0, |bytes| (**bytes).as_ref().len()))
    }

    /// The type of an array's elements, their number, and a reader of them.
    fn elements(&self, key: &str) -> Option<(u32, u64, Reader<'_>)> {
        let mut reader = Reader::new((**self.encoded.get(key)?).as_ref());
        reader.u32(key).ok().filter(|&kind| kind == ARRAY)?;
        Some((reader.u32(key).ok()?, reader.u64(key).ok()?, reader))
    }
}

impl Reader<'_> {
    pub(super) fn name(&mut self, field: &str) -> Result<String> {
        match self.string_bytes(field)? {
            name if name.len() <= 0xffff => Ok(String::from_utf8_lossy(name).into_owned()),
            name => refuse!("the file is damaged: {field} has a string length of {}", name.len()),
        }
    }

    fn string_bytes(&mut self, field: &str) -> Result<&[u8]> {
        let len = self.u64(field)?;
        self.take(len, field)
    }

    fn value(&mut self, field: &str) -> Result<Value> {
        match self.u32(field)? {
            ARRAY => Ok(format!("[{} elements]", self.skip_array(field, 0)?).into()),
            kind => self.scalar(kind, field),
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

    /// Returns the number of its elements.
    fn skip_array(&mut self, field: &str, depth: usize) -> Result<u64> {
        let (kind, len) = (self.u32(field)?, self.u64(field)?);
        if depth == MAX_NESTING {
            refuse!("{field} nests arrays more than {MAX_NESTING} deep");
        } else if len > self.left() as u64 {
            refuse!("the file is truncated or damaged: {field} has an array length of {len}");
        }
        for _ in 0..len {
            match kind {
                ARRAY => _ = self.skip_array(field, depth + 1)?,
                STRING => _ = self.string_bytes(field)?,
                _ => _ = self.scalar(kind, field)?,
            }
        }
        Ok(len)
    }
}
