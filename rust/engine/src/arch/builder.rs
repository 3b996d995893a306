//! Hands an architecture its tensors, checked, and makes sure that it leaves none unused.

use std::collections::BTreeMap;
use std::ops::Range;

use rushlight_kernels::{Format, Shape};

use super::fp8;
use super::names::Name;
use crate::config::{Config, Dialect};
use crate::error::refuse;
use crate::plan::{Op, Plan, Rope, Sizes, Slot, WeightId};
use crate::weight::{Role, Source, Weight};
use crate::{Result, Tensor};

pub(super) struct Builder<'a> {
    dialect: Dialect,
    /// The rows and columns that share a scale, if weights may be FP8.
    fp8_block: Option<[usize; 2]>,
    unused: BTreeMap<String, &'a Tensor>,
    slot_names: Vec<(&'static str, usize)>,
    /// Its sizes and its slot of logits are set at the end.
    plan: Plan,
}

impl<'a> Builder<'a> {
    pub fn new(config: &Config, tensors: &'a [Tensor]) -> Result<Self> {
        let mut unused = BTreeMap::new();
        // Older checkpoints store the rotary frequencies, which transformers computes anew too.
        for tensor in tensors.iter().filter(|tensor| !tensor.name.ends_with("rotary_emb.inv_freq"))
        {
            if unused.insert(tensor.name.clone(), tensor).is_some() {
                refuse!("tensor {} appears twice", tensor.name);
            }
        }
        let (dialect, fp8_block) = (config.dialect, fp8::block(config)?);
        Ok(Self { dialect, fp8_block, unused, slot_names: Vec::new(), plan: Plan::default() })
    }

    /// Gives the tensors other names, and drops those that get none.
    pub fn rename(&mut self, new: impl Fn(&str) -> Option<String>) {
        let renamed = |(name, tensor): (String, _)| Some((new(&name)?, tensor));
        self.unused = std::mem::take(&mut self.unused).into_iter().filter_map(renamed).collect();
    }

    /// Layers that ask for the same name and width share a slot.
    pub fn slot(&mut self, name: &'static str, width: usize) -> Slot {
        Slot(self.slot_names.iter().position(|&slot| slot == (name, width)).unwrap_or_else(|| {
            self.slot_names.push((name, width));
            self.plan.slots.push(width);
            self.plan.slots.len() - 1
        }))
    }

    pub fn width(&self, slot: Slot) -> usize {
        self.plan.slots[slot.0]
    }

    pub fn push(&mut self, op: Op) {
        self.plan.ops.push(op);
    }

    /// Makes a setting part of the fingerprint. Snapshots that users have stored depend on its name.
    pub fn record(&mut self, name: &'static str, values: &[f32]) {
        match self.plan.settings.iter_mut().find(|(known, _)| *known == name) {
            Some((_, earlier)) => earlier.extend(values),
            None => self.plan.settings.push((name, values.to_vec())),
        }
    }

    /// A tensor that has not been taken yet.
    pub fn peek(&self, name: Name<'_>) -> Option<&'a Tensor> {
        self.unused.get(&self.weight_name(name)).copied()
    }

    /// Drops a tensor, if there is one.
    pub fn ignore(&mut self, name: Name<'_>) {
        self.unused.remove(&self.weight_name(name));
    }

    /// Drops a tensor that has no elements.
    pub fn ignore_if_empty(&mut self, name: Name<'_>) {
        if self.peek(name).is_some_and(|tensor| tensor.shape.contains(&0)) {
            self.ignore(name);
        }
    }

    /// Drops a tensor if it is the same as the given weight, and says whether the name is free.
    pub fn is_absent_or_copy(&mut self, name: Name<'_>, of: WeightId) -> bool {
        let original = &self.plan.weights[of];
        let same = |tensor: &Tensor| {
            tensor.format == Ok(original.shape.format) && *tensor.data == *original.inputs()[0]
        };
        if let Some(copy) = self.peek(name).filter(|tensor| same(tensor)) {
            copy.data.release(0..copy.data.len());
            self.ignore(name);
        }
        self.peek(name).is_none()
    }

    pub fn vector(&mut self, name: Name<'_>, len: usize) -> Result<Vec<f32>> {
        self.take_vector(&self.weight_name(name), len)
    }

    /// The vector with this name and ending, if there is one.
    pub fn optional_vector(
        &mut self,
        name: Name<'_>,
        ending: &str,
        len: usize,
    ) -> Result<Option<Vec<f32>>> {
        let name = self.spell(name, ending);
        self.unused.contains_key(&name).then(|| self.take_vector(&name, len)).transpose()
    }

    /// Takes a matrix with its bias, or a stack of matrices as all their rows.
    pub fn take(&mut self, name: Name<'_>, shape: &[usize], role: Role) -> Result<Weight> {
        let full_name = self.weight_name(name);
        let tensor = self.remove(&full_name, shape)?;
        let (&columns, outer) = shape.split_last().expect("a matrix has columns");
        let (format, source) = match self.fp8_block.filter(|_| fp8::is_stored_so(tensor)) {
            Some(block) => {
                let scales = self
                    .remove(&format!("{full_name}_scale_inv"), &fp8::scales_shape(shape, block))?;
                self.plan.needs_converting = true;
                (Format::F16, fp8::source(tensor, shape, block, (scales, format_of(scales)?)))
            }
            None => (format_of(tensor)?, Source::Stored(tensor.data.clone())),
        };
        let shape = Shape { format, rows: outer.iter().product(), columns };
        let bias =
            if outer.len() == 1 { self.optional_vector(name, ".bias", shape.rows)? } else { None };
        Ok(Weight { name: tensor.name.clone(), role, shape, source, bias })
    }

    pub fn add(&mut self, weights: impl IntoIterator<Item = Weight>) -> Range<WeightId> {
        let first = self.plan.weights.len();
        self.plan.weights.extend(weights);
        first..self.plan.weights.len()
    }

    /// Takes a matrix, and adds it.
    pub fn matrix(
        &mut self,
        name: Name<'_>,
        shape: [usize; 2],
        role: Role,
    ) -> Result<Range<WeightId>> {
        let weight = self.take(name, &shape, role)?;
        Ok(self.add([weight]))
    }

    /// Makes the embedding table the classifier too.
    pub fn tie(&mut self, table: WeightId) -> Range<WeightId> {
        self.plan.weights[table].role = Role::Classifier;
        table..table + 1
    }

    pub fn finish(
        self,
        sizes: Sizes,
        (ropes, layer_ropes): (Vec<Rope>, Vec<usize>),
        logits: Slot,
    ) -> Result<Plan> {
        if let Some(tensor) = self.unused.values().next() {
            refuse!(
                "tensor {} has no place in this architecture, and ignoring it would change the results",
                tensor.name
            );
        }
        Ok(Plan { sizes, ropes, layer_ropes, logits, ..self.plan })
    }

    /// transformers leaves the ending off a stack of experts.
    fn weight_name(&self, name: Name<'_>) -> String {
        let bare = self.spell(name, "");
        if self.unused.contains_key(&bare) { bare } else { bare + ".weight" }
    }

    fn spell(&self, name: Name<'_>, ending: &str) -> String {
        match (self.dialect, name.layer) {
            (Dialect::Gguf, None) => format!("{}{ending}", name.gguf),
            (Dialect::Gguf, Some(layer)) => format!("blk.{layer}.{}{ending}", name.gguf),
            (Dialect::Transformers, None) => format!("{}{ending}", name.transformers),
            (Dialect::Transformers, Some(layer)) => {
                format!("model.layers.{layer}.{}{ending}", name.transformers)
            }
        }
    }

    fn remove(&mut self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let Some(tensor) = self.unused.remove(name) else {
            refuse!("tensor {name} is missing");
        };
        // Some files store a stack of matrices as one.
        let is_flat = |&[a, b, c]: &[usize; 3]| tensor.shape == [a.saturating_mul(b), c];
        if tensor.shape != shape && !shape.try_into().is_ok_and(is_flat) {
            refuse!(
                "tensor {name} has shape {:?}, but the model's settings imply {shape:?}",
                tensor.shape
            );
        }
        self.plan.parameters += shape.iter().product::<usize>();
        Ok(tensor)
    }

    fn take_vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = self.remove(name, &[len])?;
        let mut values = vec![0.0; len];
        format_of(tensor)?.dequantize(&tensor.data, &mut values);
        if !values.iter().all(|value| value.is_finite()) {
            refuse!("tensor {name} holds NaN or infinity; the file is damaged");
        }
        self.plan.vectors.push((tensor.name.clone(), values.clone()));
        Ok(values)
    }
}

fn format_of(tensor: &Tensor) -> Result<Format> {
    match &tensor.format {
        Ok(format) => Ok(*format),
        Err(unknown) => {
            let names: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
            refuse!(
                "tensor {} is stored as {unknown}, which is not supported; these are: {}",
                tensor.name,
                names.join(", ")
            );
        }
    }
}
