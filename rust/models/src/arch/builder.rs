//! Hands an architecture its tensors, checked, and makes sure that it leaves none unused.

use std::collections::BTreeMap;
use std::ops::Range;

use rushlight_kernels::{Format, Shape};
use rushlight_plan::{
    CacheGroup, CacheKind, CacheLayer, Dialect, Op, Plan, Result, Role, Rope, Sizes, Slot, Source,
    Weight, WeightId, refuse,
};

use super::names::Name;
use super::scaled;
use crate::config::{Config, Key};
use crate::file::gguf::Encode;
use crate::model_plan::{AsGguf, Classifier};
use crate::{ModelPlan, Tensor};

/// Norms, biases and the like are held several times over. gpt-oss-120b has 60% of this.
const MAX_VECTOR_VALUES: usize = 1 << 26;
/// Each expert has three matrices in each layer, which gives the largest models a fifth of this.
const MAX_MATRICES: usize = 1 << 19;

pub(super) struct Builder<'a> {
    dialect: Dialect,
    /// The rows and columns that share a scale, if weights may be FP8.
    fp8_block: Option<[usize; 2]>,
    unused: BTreeMap<String, &'a Tensor>,
    slot_names: Vec<(&'static str, usize)>,
    /// Its sizes and its slot of logits are set at the end.
    plan: Plan,
    gguf: AsGguf,
    needs_converting: bool,
    /// Whether the checkpoint was saved for embeddings, and so may have no classifier.
    pub is_for_embeddings: bool,
    /// A reranker's head.
    pub classifier: Option<Classifier>,
    pub warnings: Vec<String>,
    /// The values of all the vectors that have been taken.
    vector_values: usize,
}

impl<'a> Builder<'a> {
    pub fn new(config: &Config, in_gguf: &'static str, tensors: &'a [Tensor]) -> Result<Self> {
        let mut unused = BTreeMap::new();
        // A model for embeddings is saved without its classifier, and so without this prefix.
        let bare_tables = ["embed_tokens.weight", "language_model.embed_tokens.weight"];
        let is_bare = tensors.iter().any(|tensor| bare_tables.contains(&&*tensor.name));
        let prefix = if is_bare { "model." } else { "" };
        // Older checkpoints store the rotary frequencies, which transformers computes anew too.
        for tensor in tensors.iter().filter(|tensor| !tensor.name.ends_with("rotary_emb.inv_freq"))
        {
            let prefix = if tensor.name.starts_with("lm_head.") { "" } else { prefix };
            if unused.insert(format!("{prefix}{}", tensor.name), tensor).is_some() {
                refuse!("tensor {} appears twice", tensor.name);
            }
        }
        let (dialect, fp8_block) = (config.dialect, scaled::fp8_block(config)?);
        let (plan, gguf) = (Plan::default(), AsGguf { architecture: in_gguf, ..AsGguf::default() });
        Ok(Self {
            dialect,
            fp8_block,
            unused,
            slot_names: Vec::new(),
            plan,
            gguf,
            needs_converting: false,
            is_for_embeddings: is_bare || config.is_for_embeddings,
            classifier: None,
            warnings: Vec::new(),
            vector_values: 0,
        })
    }

    /// The architecture's name in GGUF.
    pub fn family(&self) -> &'static str {
        self.gguf.architecture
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

    /// Puts a layer in the cache group of this kind.
    pub fn cache(&mut self, kind: CacheKind, layer: usize) -> CacheLayer {
        self.plan.cache.add(kind, layer)
    }

    /// Records that a layer reads the keys and values of an earlier `source` layer, and returns
    /// where those are.
    pub fn share_cache(&mut self, layer: usize, source: usize) -> CacheLayer {
        let cache = &mut self.plan.cache;
        cache.shared_layers.push(layer);
        let find = |(group, own): (usize, &CacheGroup)| {
            Some(CacheLayer { group, index: own.layers.iter().position(|&it| it == source)? })
        };
        cache.groups.iter().enumerate().find_map(find).expect("the source has a cache")
    }

    /// Makes a setting part of the fingerprint. Snapshots that users have stored depend on its name.
    pub fn record(&mut self, name: &'static str, values: &[f32]) {
        match self.plan.settings.iter_mut().find(|(known, _)| *known == name) {
            Some((_, earlier)) => earlier.extend(values),
            None => self.plan.settings.push((name, values.to_vec())),
        }
    }

    /// Says what a setting would be in GGUF, unless that has been said.
    pub fn state(&mut self, key: Key<'_>, value: impl Encode) {
        if !self.gguf.settings.values.contains_key(key.0) {
            self.gguf.settings.set(key.0, value);
        }
    }

    /// The same for a size of each layer: one number if all are equal, and else a list.
    pub fn state_for_layers(&mut self, key: Key<'_>, sizes: Vec<usize>) {
        match sizes[..] {
            [first, ..] if sizes.iter().all(|&size| size == first) => self.state(key, first),
            _ => self.state(key, Vec::from_iter(sizes.iter().map(|&size| size as i32))),
        }
    }

    /// Says what a vector would be in GGUF, if that isn't what was taken under its name.
    pub fn state_vector(&mut self, name: Name<'_>, ending: &str, values: &[f32]) {
        self.gguf.vectors.insert(name.spell(Dialect::Gguf) + ending, values.to_vec());
    }

    /// The same for a small tensor of any shape, whose `name` is complete with its ending.
    pub fn state_parameter(&mut self, name: Name<'_>, shape: &[usize], values: Vec<f32>) {
        self.gguf.shapes.insert(name.spell(Dialect::Gguf), shape.to_vec());
        self.gguf.vectors.insert(name.spell(Dialect::Gguf), values);
    }

    /// Says that a GGUF file of the model pairs a head's values otherwise for RoPE.
    pub fn state_other_pairing(&mut self) {
        self.gguf.has_other_pairing = true;
    }

    /// A tensor that has not been taken yet.
    pub fn peek(&self, name: Name<'_>) -> Option<&'a Tensor> {
        self.unused.get(&self.weight_name(name)).copied()
    }

    /// Fails if a tensor is missing, without taking it.
    pub fn expect(&self, name: Name<'_>) -> Result<()> {
        if self.peek(name).is_none() {
            refuse!("tensor {} is missing", self.weight_name(name));
        }
        Ok(())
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
    pub fn is_absent_or_copy(&mut self, name: Name<'_>, of: WeightId) -> Result<bool> {
        let (original, Some(tensor)) = (&self.plan.weights[of], self.peek(name)) else {
            return Ok(true);
        };
        let is_copy = tensor.format == Ok(original.shape.format)
            && tensor.has_same_bytes(&original.inputs()[0])?;
        if is_copy {
            self.ignore(name);
        }
        Ok(self.peek(name).is_none())
    }

    pub fn vector(&mut self, name: Name<'_>, len: usize) -> Result<Vec<f32>> {
        let values = self.take_values(&self.weight_name(name), &[len])?;
        self.state_vector(name, ".weight", &values);
        Ok(values)
    }

    /// Takes a small tensor of any shape, whose `name` is complete with its ending.
    pub fn parameter(&mut self, name: Name<'_>, shape: &[usize]) -> Result<Vec<f32>> {
        self.take_values(&self.spell(name, ""), shape)
    }

    /// The vector with this name and ending, if there is one.
    pub fn optional_vector(
        &mut self,
        name: Name<'_>,
        ending: &str,
        len: usize,
    ) -> Result<Option<Vec<f32>>> {
        let spelled = self.spell(name, ending);
        self.unused.contains_key(&spelled).then(|| self.take_values(&spelled, &[len])).transpose()
    }

    /// Takes a matrix with its bias, or a stack of matrices as all their rows.
    pub fn take(&mut self, name: Name<'_>, shape: &[usize], role: Role) -> Result<Weight> {
        let full_name = self.weight_name(name);
        let tensor = self.remove(&full_name, shape)?;
        let (&columns, outer) = shape.split_last().expect("a matrix has columns");
        let scaled = match self.fp8_block.filter(|_| scaled::is_fp8(tensor)) {
            Some(block) => {
                let scales = scaled::fp8_scales_shape(shape, block);
                let scales = self.remove(&format!("{full_name}_scale_inv"), &scales)?;
                // Activations aren't rounded to FP8 here, so they need no scale.
                self.unused.remove(&self.spell(name, ".activation_scale"));
                Some(scaled::fp8(tensor, shape, block, scales)?)
            }
            None => scaled::int8(tensor),
        };
        self.needs_converting |= scaled.is_some();
        let (format, source) = match scaled {
            Some(source) => (Format::F16, source),
            None => (tensor.known_format()?, Source::Stored(tensor.data.clone())),
        };
        let rows = outer.iter().product();
        let mut weight = Weight::new(tensor.name.clone(), Shape { format, rows, columns }, source);
        weight.role = role;
        if outer.len() == 1 {
            weight.bias = self.optional_vector(name, ".bias", rows)?;
        }
        for dialect in [Dialect::Gguf, Dialect::Transformers] {
            *weight.place_mut(dialect) = name.place(dialect, shape, 0);
        }
        Ok(weight)
    }

    /// Takes a tensor that the architecture reads by itself, and that holds so many of the model's
    /// `parameters`. Its `name` is complete with its ending.
    pub fn take_raw(
        &mut self,
        name: Name<'_>,
        shape: &[usize],
        parameters: usize,
    ) -> Result<&'a Tensor> {
        let before = self.plan.parameters;
        let tensor = self.remove(&self.spell(name, ""), shape)?;
        self.plan.parameters = before.saturating_add(parameters);
        Ok(tensor)
    }

    /// Takes a tensor that has several matrices one after another, each with its usual name and its
    /// rows. Adapters and converted files know the matrices by those names.
    pub fn take_fused<const N: usize>(
        &mut self,
        name: Name<'_>,
        parts: [(Name<'_>, usize); N],
        columns: usize,
    ) -> Result<[Weight; N]> {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        let (whole, mut end) = (self.take(name, &[rows, columns], Role::Ordinary)?, 0);
        Ok(parts.map(|(part, rows)| {
            end += rows;
            let (mut weight, part) =
                (whole.rows(end - rows..end), Name { layer: name.layer, ..part });
            for dialect in [Dialect::Gguf, Dialect::Transformers] {
                *weight.place_mut(dialect) = part.place(dialect, &[rows, columns], 0);
            }
            weight
        }))
    }

    /// Fails if so many more matrices are too many. Call it before cutting a stack into them.
    pub fn check_room_for(&self, matrices: usize) -> Result<()> {
        if self.plan.weights.len() + matrices > MAX_MATRICES {
            refuse!(
                "the model has over {MAX_MATRICES} matrices, counting each expert's and head's"
            );
        }
        Ok(())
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

    pub fn finish(self, sizes: Sizes, ropes: Vec<Rope>, logits: Slot) -> Result<ModelPlan> {
        if let Some(tensor) = self.unused.values().next() {
            refuse!(
                "tensor {} has no place in this architecture, and ignoring it would change the results",
                tensor.name
            );
        }
        let plan = Plan { sizes, ropes, logits, ..self.plan };
        let Self { needs_converting, gguf, classifier, warnings, .. } = self;
        Ok(ModelPlan { plan, needs_converting, gguf, classifier, warnings, ..ModelPlan::default() })
    }

    /// transformers leaves the ending off a stack of experts.
    fn weight_name(&self, name: Name<'_>) -> String {
        let bare = self.spell(name, "");
        if self.unused.contains_key(&bare) { bare } else { bare + ".weight" }
    }

    fn spell(&self, name: Name<'_>, ending: &str) -> String {
        name.spell(self.dialect) + ending
    }

    fn remove(&mut self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let Some(tensor) = self.unused.remove(name) else {
            refuse!("tensor {name} is missing");
        };
        // Some files store a stack of matrices as one.
        let is_flat = |&[a, b, c]: &[usize; 3]| tensor.shape == [a.saturating_mul(b), c];
        // Converters drop dimensions of size 1.
        let squeezed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        if squeezed(&tensor.shape) != squeezed(shape) && !shape.try_into().is_ok_and(is_flat) {
            refuse!(
                "tensor {name} has shape {:?}, but the model's settings imply {shape:?}",
                tensor.shape
            );
        }
        self.plan.parameters += shape.iter().product::<usize>();
        Ok(tensor)
    }

    fn take_values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.remove(name, shape)?;
        self.vector_values += shape.iter().product::<usize>();
        if self.vector_values > MAX_VECTOR_VALUES {
            refuse!(
                "with tensor {name}, the norms and biases have over {MAX_VECTOR_VALUES} values"
            );
        }
        let values = tensor.values()?;
        if !values.iter().all(|value| value.is_finite()) {
            refuse!("tensor {name} holds NaN or infinity; the file is damaged");
        }
        self.plan.vectors.push((tensor.name.clone(), values.clone()));
        Ok(values)
    }
}
