//! Writes any checkpoint that can be run as a GGUF file that llama.cpp reads too.
//!
//! Nothing here knows an architecture: a plan says where each of its weights would lie in GGUF, and
//! what the settings would be.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use rushlight_files::Replacement;
use rushlight_kernels::{Format, Pool, Shape};
use rushlight_plan::{
    Context, Dialect, Error, Op, Order, Plan, Progress, Result, Role, Rope, Weight, refuse,
};

use crate::file::gguf::{self, Entry, Metadata};
use crate::quantize::Use;
use crate::{Checkpoint, ModelPlan, Recipe, arch};

/// Entries that describe how the source is stored, or that the tokenizer replaces.
const LEFT_BEHIND: [&str; 4] = ["split.", "quantize.", "general.alignment", "tokenizer."];

impl Checkpoint {
    /// Writes it to `target`, all at once or not at all. Returns the bytes in each format.
    pub fn convert(
        &self,
        target: &Path,
        recipe: Recipe,
        threads: usize,
        progress: &mut Progress<'_>,
    ) -> Result<BTreeMap<Format, usize>> {
        let real = |path: &Path| fs::canonicalize(path).ok();
        if self.files.iter().any(|file| real(file.path()) == real(target)) {
            let cause = "is the source itself; name another file";
            return Err(Error::Invalid(format!("{} {cause}", target.display())));
        }
        let mut pool = Pool::new(threads).context(format_args!("can't start {threads} threads"))?;
        let plan = self.plan()?;
        let (metadata, entries) = (self.metadata(&plan, recipe)?, entries(&plan, recipe));

        let failure = &format!("can't write {}", target.display());
        let mut new = Replacement::begin_with_progress(target, &mut *progress)?.context(failure)?;
        let (out, progress) = ((&mut new.file, &**failure), (progress, "converting"));
        gguf::write(out, &metadata, &entries, &mut pool, progress)?;
        self.check_unchanged()?;
        let written = Self::open(&new.partial)?;
        let lost = match arch::plan(&written.config, &written.tensors) {
            Ok(written) => difference(&plan, &written.plan).map(str::to_owned),
            Err(cause) => Some(format!("settings (in the new file, {cause})")),
        };
        if let Some(lost) = lost {
            refuse!("GGUF has no way to say this model's {lost}; run it as it is, with quantize=");
        }
        new.finish().context(failure)?;

        let mut formats = BTreeMap::new();
        entries.iter().for_each(|entry| *formats.entry(entry.format).or_default() += entry.bytes());
        Ok(formats)
    }

    fn metadata(&self, planned: &ModelPlan, recipe: Recipe) -> Result<Metadata> {
        let ModelPlan { plan, gguf, .. } = planned;
        let (mut metadata, architecture) = (Metadata::default(), gguf.architecture);
        metadata.set("general.architecture", architecture);
        metadata.set("general.type", "model");
        metadata.copy(&self.about()?, |key| {
            (!LEFT_BEHIND.iter().any(|start| key.starts_with(start))).then(|| key.into())
        });
        metadata.set("general.file_type", recipe.file_type);
        metadata.set("general.quantization_version", 2_usize);
        metadata.copy(&gguf.settings, |key| Some(format!("{architecture}.{key}")));
        self.sentence_settings(planned)?.state(architecture, &mut metadata)?;
        let named = metadata.values.contains_key("general.name");
        let rows = Some(plan.sizes.vocabulary);
        metadata.copy(&self.vocabulary()?.to_gguf(rows, architecture)?, |key| {
            (key.starts_with("tokenizer.") || key == "general.name" && !named).then(|| key.into())
        });
        if let Some(encoder) = &plan.encoder {
            let types = encoder.token_types.len() / plan.sizes.hidden;
            metadata.set("tokenizer.ggml.token_type_count", types.max(1));
        }
        Ok(metadata)
    }
}

/// The plan's weights put together again, in the order of the plan, and then its vectors.
fn entries(ModelPlan { plan, gguf, .. }: &ModelPlan, recipe: Recipe) -> Vec<Entry> {
    let (mut entries, mut found) = (Vec::<Entry>::new(), HashMap::new());
    let (mut vectors, mut shapes) = (gguf.vectors.clone(), gguf.shapes.clone());
    for weight in &plan.weights {
        let place = weight.place(Dialect::Gguf);
        let is_in_order = place.order == Order::Same && place.column_order == Order::Same;
        let part = if is_in_order { weight.clone() } else { weight.reordered(place) };
        if let Some(bias) = &part.bias {
            let name = format!("{}.bias", place.tensor);
            if let [experts, rows, _] = place.shape[..] {
                shapes.insert(name.clone(), vec![experts, rows]);
            }
            vectors.entry(name).or_default().extend(bias);
        }
        let index = *found.entry(&place.tensor).or_insert(entries.len());
        if index == entries.len() {
            let (name, shape) = (format!("{}.weight", place.tensor), place.shape.clone());
            entries.push(Entry { name, shape, format: Format::F32, parts: Vec::new() });
        }
        // The last part decides, which in a fused tensor is the values.
        if !matches!(weight.role, Role::Router | Role::Positions) {
            entries[index].format = recipe.shape(weight, plan.sizes.layers, Use::File).format;
        }
        entries[index].parts.push(part);
    }
    entries.extend(vectors.into_iter().map(|(name, values)| {
        let shape = Shape { format: Format::F32, rows: 1, columns: values.len() };
        let parts = vec![Weight::in_memory(shape, bytemuck::cast_slice(&values).to_vec())];
        let shape = shapes.remove(&name).unwrap_or(vec![values.len()]);
        Entry { name, shape, format: Format::F32, parts }
    }));
    entries
}

/// What the file that was `written` would compute otherwise than its source.
fn difference(
    ModelPlan { plan: source, gguf, .. }: &ModelPlan,
    written: &Plan,
) -> Option<&'static str> {
    let near = |a: &[f32], b: &[f32]| {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-5 * a.abs())
    };
    let numbers = |rope: &Rope| {
        let long = rope.long.iter().flat_map(|(_, frequencies)| frequencies);
        rope.frequencies.iter().chain(long).chain([&rope.magnitude]).copied().collect::<Vec<_>>()
    };
    let same_rope = |(a, b): (&Rope, &Rope)| {
        near(&numbers(a), &numbers(b)) && (a.pairing != b.pairing) == gguf.has_other_pairing
    };
    if !source.ropes.iter().zip(&written.ropes).all(same_rope) {
        return Some("RoPE");
    }
    let kinds = |plan: &Plan| plan.ops.iter().map(std::mem::discriminant::<Op>).collect::<Vec<_>>();
    let is_kept = |(name, values): &&(&str, Vec<f32>)| {
        written.settings.iter().any(|(other, kept)| name == other && near(values, kept))
    };
    let lost = source.settings.iter().find(|setting| !is_kept(setting)).map(|(name, _)| *name);
    lost.or((kinds(source) != kinds(written)).then_some("layers"))
}
