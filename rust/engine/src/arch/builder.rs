//! Hands an architecture its tensors, checked, and makes sure that it leaves none unused.

use std::collections::BTreeMap;
use std::ops::Range;

use rushlight_kernels::{Format, Pairing, Shape};

use crate::config::Dialect;
use crate::error::refuse;
use crate::plan::{Op, Plan, Role, Rope, Sizes, Slot, Weight, WeightId};
use crate::{Result, Tensor};

/// A tensor's name in GGUF and in transformers, without `.weight`, and the layer that it is in.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub gguf: &'static str,
    pub transformers: &'static str,
    pub layer: Option<usize>,
}

impl Name {
    pub const fn new(gguf: &'static str, transformers: &'static str) -> Self {
        Self { gguf, transformers, layer: None }
    }

    pub fn at(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }
}

pub(super) struct Builder<'a> {
    dialect: Dialect,
    unused: BTreeMap<&'a str, &'a Tensor>,
    ops: Vec<Op>,
    slots: Vec<usize>,
    weights: Vec<Weight>,
    parameters: usize,
    vectors: Vec<(String, Vec<f32>)>,
    settings: Vec<(&'static str, Vec<f32>)>,
}

impl<'a> Builder<'a> {
    pub fn new(dialect: Dialect, tensors: &'a [Tensor]) -> Result<Self> {
        let mut unused = BTreeMap::new();
        // Older checkpoints store the rotary frequencies, which transformers computes anew too.
        for tensor in tensors.iter().filter(|tensor| !tensor.name.ends_with("rotary_emb.inv_freq"))
        {
            if unused.insert(tensor.name.as_str(), tensor).is_some() {
                refuse!("tensor {} appears twice", tensor.name);
            }
        }
        Ok(Self {
            dialect,
            unused,
            ops: Vec::new(),
            slots: Vec::new(),
            weights: Vec::new(),
            parameters: 0,
            vectors: Vec::new(),
            settings: Vec::new(),
        })
    }

    pub fn slot(&mut self, width: usize) -> Slot {
        self.slots.push(width);
        Slot(self.slots.len() - 1)
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Makes a setting part of the fingerprint. Snapshots that users have stored depend on its name.
    pub fn record(&mut self, name: &'static str, values: &[f32]) {
        self.settings.push((name, values.to_vec()));
    }

    /// A tensor that has not been taken yet.
    pub fn peek(&self, name: Name) -> Option<&'a Tensor> {
        self.unused.get(self.spell(name, "weight").as_str()).copied()
    }

    /// Drops a tensor if it is the same as the given weight, and says whether the name is free.
    pub fn is_absent_or_copy(&mut self, name: Name, of: WeightId) -> bool {
        let original = &self.weights[of];
        let same = |tensor: &Tensor| {
            tensor.format == Ok(original.shape.format) && *tensor.data == *original.data
        };
        if let Some(copy) = self.peek(name).filter(|tensor| same(tensor)) {
            copy.data.release(0..copy.data.len());
            self.unused.remove(copy.name.as_str());
        }
        self.peek(name).is_none()
    }

    pub fn vector(&mut self, name: Name, len: usize) -> Result<Vec<f32>> {
        self.take_vector(&self.spell(name, "weight"), len)
    }

    /// Takes a matrix, with its bias if it has one.
    pub fn matrix(
        &mut self,
        name: Name,
        rows: usize,
        columns: usize,
        role: Role,
    ) -> Result<WeightId> {
        let (tensor, format) = self.take(&self.spell(name, "weight"), &[rows, columns])?;
        let bias = self.spell(name, "bias");
        let bias = self
            .unused
            .contains_key(bias.as_str())
            .then(|| self.take_vector(&bias, rows))
            .transpose()?;
        let shape = Shape { format, rows, columns };
        self.weights.push(Weight {
            name: tensor.name.clone(),
            role,
            shape,
            data: tensor.data.clone(),
            bias,
        });
        Ok(self.weights.len() - 1)
    }

    /// Takes matrices that multiply the same input: a name, a number of rows and a role for each.
    pub fn matrices(
        &mut self,
        parts: &[(Name, usize, Role)],
        columns: usize,
    ) -> Result<Range<WeightId>> {
        let first = self.weights.len();
        for &(name, rows, role) in parts {
            self.matrix(name, rows, columns, role)?;
        }
        Ok(first..self.weights.len())
    }

    /// Makes the embedding table the classifier too.
    pub fn tie(&mut self, table: WeightId) -> WeightId {
        self.weights[table].role = Role::Classifier;
        table
    }

    pub fn finish(mut self, sizes: Sizes, rope: Rope, logits: Slot) -> Result<Plan> {
        let pairs = match rope.pairing {
            Pairing::Adjacent => "rope adjacent",
            Pairing::Halves => "rope halves",
        };
        self.record(pairs, &rope.frequencies);
        let Self { unused, ops, slots, weights, parameters, vectors, settings, .. } = self;
        if let Some(name) = unused.keys().next() {
            refuse!(
                "tensor {name} has no place in this architecture, and ignoring it would change the results"
            );
        }
        Ok(Plan { sizes, rope, ops, slots, logits, weights, parameters, vectors, settings })
    }

    fn spell(&self, name: Name, ending: &str) -> String {
        match (self.dialect, name.layer) {
            (Dialect::Gguf, None) => format!("{}.{ending}", name.gguf),
            (Dialect::Gguf, Some(layer)) => format!("blk.{layer}.{}.{ending}", name.gguf),
            (Dialect::Transformers, None) => format!("{}.{ending}", name.transformers),
            (Dialect::Transformers, Some(layer)) => {
                format!("model.layers.{layer}.{}.{ending}", name.transformers)
            }
        }
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<(&'a Tensor, Format)> {
        let Some(tensor) = self.unused.remove(name) else {
            refuse!("tensor {name} is missing");
        };
        let format = match &tensor.format {
            Ok(format) => *format,
            Err(unknown) => {
                let names: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
                refuse!(
                    "tensor {name} is stored as {unknown}, which is not supported; these are: {}",
                    names.join(", ")
                );
            }
        };
        if tensor.shape != shape {
            refuse!(
                "tensor {name} has shape {:?}, but the model's settings imply {shape:?}",
                tensor.shape
            );
        }
        self.parameters += shape.iter().product::<usize>();
        Ok((tensor, format))
    }

    fn take_vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let (tensor, format) = self.take(name, &[len])?;
        let mut values = vec![0.0; len];
        format.dequantize(&tensor.data, &mut values);
        if !values.iter().all(|value| value.is_finite()) {
            refuse!("tensor {name} holds NaN or infinity; the file is damaged");
        }
        self.vectors.push((name.to_owned(), values.clone()));
        Ok(values)
    }
}
