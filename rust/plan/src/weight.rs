//! A matrix before it is loaded: part of a file, or something that is worked out from one.
#![allow(missing_docs)]

use std::ops::Range;
use std::sync::Arc;

use rushlight_files::Extent;
use rushlight_kernels::{Format, Shape};

use crate::allocate::try_zeros;
use crate::error::{Context, Result};
use crate::place::{Dialect, Order, Place};

/// What a matrix does, as far as its quantization cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Classifier,
    /// The value or down projection of a layer.
    Sensitive {
        layer: usize,
    },
    /// It chooses experts, which the least error can change.
    Router,
    /// A small matrix whose errors cost far more than its bytes do.
    HighPrecision,
    /// A table of embeddings that is never multiplied, and so may stay in its file.
    Lookup,
    /// A table of learned positions. It is small, and llama.cpp needs it in F32.
    Positions,
    /// It was trained in its block format, so another would only be larger or less accurate.
    TrainedQuantized,
    Ordinary,
}

/// A matrix of a plan.
#[derive(Clone)]
pub struct Weight {
    pub name: String,
    pub role: Role,
    pub shape: Shape,
    pub source: Source,
    pub bias: Option<Vec<f32>>,
    /// In GGUF and in transformers, whichever it came from.
    places: [Place; 2],
}

/// Fills whole rows, from this one on.
type Derive = dyn Fn(usize, &mut [f32]) -> Result<()> + Send + Sync;

/// Fills whole rows in the weight's own format, from this one on.
type Repack = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub enum Source {
    /// The rows themselves.
    Stored(Extent),
    Memory(Arc<[u8]>),
    /// What the rows are worked out from, and how.
    Derived(Vec<Extent>, Arc<Derive>),
    /// The same for rows whose bits are all in files, but in another order.
    Repacked(Vec<Extent>, Arc<Repack>),
}

impl Weight {
    /// One that no file has. Its format needn't be one that can be written.
    pub fn in_memory(shape: Shape, rows: Vec<u8>) -> Self {
        Self::new(String::new(), shape, Source::Memory(rows.into()))
    }

    pub fn new(name: String, shape: Shape, source: Source) -> Self {
        Self { name, role: Role::Ordinary, shape, source, bias: None, places: Default::default() }
    }

    pub fn place(&self, dialect: Dialect) -> &Place {
        &self.places[dialect as usize]
    }

    pub fn place_mut(&mut self, dialect: Dialect) -> &mut Place {
        &mut self.places[dialect as usize]
    }

    /// Its shape in an executor. A BF16 router is widened to F32, because rounding its input could
    /// change which experts it chooses.
    pub fn shape_as_run(&self) -> Shape {
        match (self.role, self.shape.format) {
            (Role::Router, Format::BF16) => Shape { format: Format::F32, ..self.shape },
            _ => self.shape,
        }
    }

    /// The bytes of files that it comes from.
    pub fn inputs(&self) -> &[Extent] {
        match &self.source {
            Source::Stored(bytes) => std::slice::from_ref(bytes),
            Source::Memory(_) => &[],
            Source::Derived(inputs, _) | Source::Repacked(inputs, _) => inputs,
        }
    }

    /// The `index`th run of `count` rows.
    pub fn part(&self, index: usize, count: usize) -> Self {
        self.rows(index * count..(index + 1) * count)
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (shape, first) = (Shape { rows: rows.len(), ..self.shape }, rows.start);
        let source = match self.source.clone() {
            Source::Stored(bytes) => Source::Stored(
                bytes.part(first * shape.row_bytes(), shape.bytes()).expect("the rows are its own"),
            ),
            Source::Memory(bytes) => {
                Source::Memory(bytes[first * shape.row_bytes()..][..shape.bytes()].into())
            }
            Source::Derived(inputs, derive) => {
                Source::Derived(inputs, Arc::new(move |row, out| derive(first + row, out)))
            }
            Source::Repacked(inputs, repack) => {
                Source::Repacked(inputs, Arc::new(move |row, out| repack(first + row, out)))
            }
        };
        let name = format!("{}[{first}:{}]", self.name, rows.end);
        Self {
            name,
            shape,
            source,
            role: self.role,
            bias: self.bias.as_ref().map(|bias| bias[rows].to_vec()),
            places: self.places.clone().map(|place| Place { first: place.first + first, ..place }),
        }
    }

    /// The weight with its rows and columns in the order of a place, to be encoded in any format.
    pub fn reordered(&self, &Place { order, column_order, .. }: &Place) -> Self {
        let (old, columns) = (self.clone(), self.shape.columns);
        let derive = move |first: usize, out: &mut [f32]| {
            let mut values = try_zeros(columns)?;
            for (row, out) in (first..).zip(out.chunks_exact_mut(columns)) {
                old.decode(order.source(row), &mut values)?;
                (0..).zip(out).for_each(|(column, out)| *out = values[column_order.source(column)]);
            }
            Ok(())
        };
        let reorder =
            |bias: &Vec<f32>| (0..bias.len()).map(|row| bias[order.source(row)]).collect();
        Self {
            source: Source::Derived(self.inputs().to_vec(), Arc::new(derive)),
            bias: self.bias.as_ref().map(reorder),
            ..self.clone()
        }
    }

    /// Blocks run along rows, so a quantized matrix has to be encoded anew, and more finely.
    pub fn transposed(self) -> Self {
        let Shape { format, rows, columns } = self.shape;
        let format = match format.is_quantized() {
            true if rows.is_multiple_of(Format::Q8_0.block_weights()) => Format::Q8_0,
            true => Format::F16,
            false => format,
        };
        let (name, role, inputs) = (format!("{}.T", self.name), self.role, self.inputs().to_vec());
        let places = self.places.clone().map(|place| Place { order: Order::Transposed, ..place });
        let derive = move |first: usize, out: &mut [f32]| {
            let mut whole = try_zeros(rows * columns)?;
            self.decode(0, &mut whole)?;
            for (column, out) in (first..).zip(out.chunks_exact_mut(rows)) {
                out.iter_mut()
                    .zip(whole[column..].iter().step_by(columns))
                    .for_each(|(out, x)| *out = *x);
            }
            Ok(())
        };
        let shape = Shape { format, rows: columns, columns: rows };
        Self { role, places, ..Self::new(name, shape, Source::Derived(inputs, Arc::new(derive))) }
    }

    /// Fills `out` with whole rows, from this one on. They can be trusted once a later
    /// [`Weight::check_unchanged`] has passed.
    pub fn decode(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let (Shape { format, columns, .. }, size) = (self.shape, self.shape.row_bytes());
        let range = first * size..(first + out.len() / columns) * size;
        match &self.source {
            Source::Stored(extent) => {
                format.dequantize(&extent.read_range(range).context(extent.path().display())?, out);
            }
            Source::Memory(bytes) => format.dequantize(&bytes[range], out),
            Source::Derived(_, derive) => derive(first, out)?,
            Source::Repacked(_, repack) => {
                let mut bytes = try_zeros(range.len())?;
                repack(first, &mut bytes)?;
                format.dequantize(&bytes, out);
            }
        }
        Ok(())
    }

    /// Fails if a file that it comes from was written since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.inputs().iter().try_for_each(|it| it.check_unchanged().context(it.path().display()))
    }
}
