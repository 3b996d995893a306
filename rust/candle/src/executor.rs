//! Runs a plan's operations, each of which is a closure that holds its weights.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Tensor};
use rushlight_kernels::{Activation, PAGE_TOKENS, Pool, Write};
use rushlight_plan::{
    self as plan, CacheKind, Executor, Frames, Loaded, Op, Page, PageList, Plan, Progress, Rope,
    RowReader, Segment, Slot, lock,
};

use crate::attention;
use crate::batch::{Batch, split_cos_sin};
use crate::cache::Cache;
use crate::error::{Result, at_edge};
use crate::experts::Experts;
use crate::matrix::{STAND_IN, Uploader};
use crate::operations::Operations;
use crate::recurrent::{RecurrentLayer, States};
use crate::rows::{activate, download, flat, gate, gather, rotate_parts, within};
use crate::upload::{Upload, frame, indexes, place};

/// Positions that a shift moves at a time.
const SHIFT_STEP: usize = 4096;

pub(crate) struct CandleExecutor {
    steps: Vec<Step>,
    model: Model,
    /// The number of slots, and the one that has the result.
    slots: (usize, Slot),
    /// What the last pass gave.
    rows: Vec<f32>,
    drafts: DraftInputs,
}

/// Each recurrent layer with its inputs for the draft tokens of a batch, if that has any.
type DraftInputs = Vec<(Arc<RecurrentLayer>, Tensor)>;

/// What the steps share.
struct Model {
    operations: Operations,
    /// For each cache group, unless it is recurrent.
    caches: Vec<Option<Cache>>,
    /// The recurrent group, with its index.
    states: Option<(usize, States)>,
    ropes: Vec<Rope>,
    /// 0, 1, 2 and so on, for masks.
    ruler: Tensor,
}

impl Model {
    fn describe<'a>(
        &self,
        segments: &[Segment<'a>],
        positions: fn(&Segment<'a>) -> Range<usize>,
    ) -> Result<Batch> {
        let paged = self.operations.attend_paged.is_some();
        Batch::new(segments, positions, &self.caches, paged, &self.ropes, &self.ruler)
    }
}

type Step = Box<dyn Fn(&Model, &mut Pass<'_, '_>) -> Result<()> + Send>;

struct Pass<'a, 's> {
    segments: &'a [Segment<'s>],
    batch: Batch,
    slots: Vec<Option<Tensor>>,
    to_states: bool,
    drafts: DraftInputs,
    /// Set by a step that ends the pass early.
    result: Option<Vec<f32>>,
}

impl Pass<'_, '_> {
    fn get(&self, slot: Slot) -> &Tensor {
        self.slots[slot.0].as_ref().expect("a plan writes a slot before it reads it")
    }

    fn set(&mut self, slot: Slot, write: Write, value: Tensor) -> Result<()> {
        let value = if write == Write::Add { (self.get(slot) + value)? } else { value };
        self.slots[slot.0] = Some(value);
        Ok(())
    }
}

/// A step that computes one slot.
fn writing(
    out: Slot,
    write: Write,
    compute: impl Fn(&Model, &Pass<'_, '_>) -> Result<Tensor> + Send + 'static,
) -> Step {
    Box::new(move |model, pass| pass.set(out, write, compute(model, pass)?))
}

fn step(op: Op, attends_after_last_write: bool, uploader: &mut Uploader<'_, '_>) -> Result<Step> {
    use Write::Replace;
    Ok(match op {
        Op::Embed { table, scale, out } => {
            let weight = &uploader.weights[table];
            // A lookup table stays in its file, and only a batch's rows are uploaded.
            if let Some(reader) = RowReader::new(weight) {
                let (reader, width) = (Mutex::new(reader), weight.shape.columns);
                return Ok(writing(out, Replace, move |model, pass| {
                    let tokens = || pass.segments.iter().flat_map(|it| it.tokens).copied();
                    let mut rows = vec![0.0; tokens().count() * width];
                    lock(&reader).read(tokens(), &mut rows)?;
                    let rows = Tensor::new(rows, model.ruler.device())?.reshape(((), width))?;
                    Ok((rows * f64::from(scale))?)
                }));
            }
            let table = uploader.matrix(table..table + 1)?;
            writing(out, Replace, move |_, pass| {
                Ok((table.rows(&pass.batch.tokens)? * f64::from(scale))?)
            })
        }
        Op::EmbedPositions { table, out } => {
            let table = uploader.matrix(table..table + 1)?;
            writing(out, Replace, move |_, pass| table.rows(&pass.batch.positions))
        }
        Op::LayerNorm { input, norm, out } => {
            let (weight, bias) = (uploader.vector(&norm.weight)?, uploader.vector(&norm.bias)?);
            let epsilon = norm.epsilon;
            writing(out, Replace, move |model, pass| {
                let centred = pass.get(input).broadcast_sub(&pass.get(input).mean_keepdim(1)?)?;
                Ok((model.operations.norm)(&centred, &weight, epsilon)?.broadcast_add(&bias)?)
            })
        }
        Op::Activate { slot, activation } => writing(slot, Replace, move |_, pass| {
            activate(pass.get(slot), activation, &pass.get(slot).ones_like()?)
        }),
        Op::RmsNorm { input, weight, epsilon, out, write } => {
            let weight = uploader.vector(&weight)?;
            writing(out, write, move |model, pass| {
                (model.operations.norm)(pass.get(input), &weight, epsilon)
            })
        }
        Op::HeadNorm { slot, columns, weight, epsilon } => {
            let (size, weight) = (weight.len(), uploader.vector(&weight)?);
            writing(slot, Replace, move |model, pass| {
                within(pass.get(slot), (1, columns.start, columns.len()), |x| {
                    let heads = x.reshape(((), size))?;
                    Ok((model.operations.norm)(&heads, &weight, epsilon)?.reshape(x.shape())?)
                })
            })
        }
        Op::Linear { input, parts, out, write } => {
            let matrix = uploader.matrix(parts)?;
            writing(out, write, move |model, pass| matrix.apply(&model.operations, pass.get(input)))
        }
        Op::Gated { input, gate: first, activation, out } => {
            let matrix = uploader.matrix(first..first + 2)?;
            writing(out, Replace, move |model, pass| {
                gate(&matrix.apply(&model.operations, pass.get(input))?, activation)
            })
        }
        Op::Gate { gates, activation, slot } => writing(slot, Replace, move |_, pass| {
            activate(&gather(pass.get(gates.slot), gates.runs)?, activation, pass.get(slot))
        }),
        Op::HeadGate { gates, slot } => writing(slot, Replace, move |_, pass| {
            let (gates, x) = (pass.get(gates), pass.get(slot));
            let heads = x.reshape((gates.elem_count(), ()))?;
            let gates = gates.reshape(((), 1))?.broadcast_as(heads.shape())?;
            Ok(activate(&gates, Activation::Sigmoid, &heads)?.reshape(x.shape())?)
        }),
        Op::Copy { from, out, write } => {
            writing(out, write, move |_, pass| gather(pass.get(from.slot), from.runs))
        }
        Op::Recurrent { input, recurrence, cache, out } => {
            let layer = Arc::new(RecurrentLayer::new(&recurrence, cache.index, uploader.device)?);
            Box::new(move |model, pass| {
                let (group, states) =
                    model.states.as_ref().expect("the plan has a recurrent group");
                let (outputs, drafts) =
                    layer.run_batch(states, *group, pass.get(input), pass.segments)?;
                pass.drafts.extend(drafts.map(|rows| (Arc::clone(&layer), rows)));
                pass.set(out, Replace, outputs)
            })
        }
        Op::States { slot } => Box::new(move |_, pass| {
            if pass.to_states {
                pass.result = Some(download(pass.get(slot))?);
            }
            Ok(())
        }),
        Op::PerHead { input, heads, out } => {
            let (count, shape) = (heads.len(), uploader.weights[heads.start].shape);
            let matrix = uploader.matrix(heads)?;
            let all = Tensor::arange(0, (count * shape.rows) as u32, uploader.device)?;
            // These matrices are small, and one product of them widened beats a launch for each.
            writing(out, Replace, move |_, pass| {
                let weights = matrix.rows(&all)?.reshape((count, shape.rows, shape.columns))?;
                let rows = pass.get(input).dim(0)?;
                let x = pass.get(input).reshape((rows, count, ()))?;
                let heads = within(&x, (2, 0, shape.columns), |x| {
                    Ok(flat(&x.transpose(0, 1)?)?.matmul(&weights.t()?)?.transpose(0, 1)?)
                })?;
                Ok(heads.reshape((rows, ()))?)
            })
        }
        Op::Rope { slot, parts, rope } => writing(slot, Replace, move |model, pass| {
            let Rope { frequencies, pairing, .. } = &model.ropes[rope];
            rotate_parts(pass.get(slot), parts, 2 * frequencies.len(), |x| {
                (model.operations.rotate)(x, &pass.batch.cos_sin[rope], *pairing)
            })
        }),
        Op::Attention { queries, kv, cache: layer, scale, sinks, out } => {
            let sinks = (!sinks.is_empty()).then(|| uploader.vector(&sinks)).transpose()?;
            writing(out, Replace, move |Model { operations, caches, .. }, pass| {
                let paged =
                    caches[layer.group].as_ref().zip(pass.batch.paging[layer.group].as_ref());
                let (cache, paging) = paged.expect("the group has keys and values");
                if let Some(kv) = kv {
                    let ((rows, width), heads) = (pass.get(kv).dims2()?, cache.heads);
                    let new = pass.get(kv).narrow(1, width - heads.kv_width(), heads.kv_width())?;
                    cache.store(
                        layer.index,
                        &paging.targets,
                        &new.reshape((rows, (), heads.dim))?,
                    )?;
                }
                let queries = pass.get(queries);
                attention::apply(
                    operations,
                    queries,
                    (cache, layer.index),
                    (scale, sinks.as_ref()),
                    &paging.groups,
                )
            })
        }
        Op::Experts { input, scores, routing, weights, activation, out, write } => {
            let experts = Experts::load(routing, weights, activation, uploader)?;
            writing(out, write, move |model, pass| {
                experts.apply(&model.operations, pass.get(input), pass.get(scores))
            })
        }
        Op::Scale { slot, factor } => {
            writing(slot, Replace, move |_, pass| Ok((pass.get(slot) * f64::from(factor))?))
        }
        Op::SoftCap { slot, cap } => writing(slot, Replace, move |_, pass| {
            Ok(((pass.get(slot) / f64::from(cap))?.tanh()? * f64::from(cap))?)
        }),
        Op::KeepOutputs { slots } => Box::new(move |model, pass| {
            pass.result = pass.batch.outputs.is_none().then(Vec::new);
            let Some(outputs) = pass.batch.outputs.clone() else { return Ok(()) };
            for &slot in &slots {
                pass.set(slot, Replace, flat(pass.get(slot))?.index_select(&outputs, 0)?)?;
            }
            if attends_after_last_write {
                pass.batch = model.describe(pass.segments, Segment::output_positions)?;
            }
            Ok(())
        }),
    })
}

impl CandleExecutor {
    /// Uploads a plan's weights, and allocates so many pages of each cache group.
    pub fn load(
        plan: Plan,
        device: &Device,
        operations: Operations,
        pages: &[usize],
        pool: &mut Pool,
        progress: &mut Progress<'_>,
    ) -> Result<Loaded> {
        let Plan { ropes, cache, ops, slots, logits, weights, .. } = plan;
        let (mut caches, mut frames) = (Vec::new(), Vec::<Arc<dyn Frames>>::new());
        let mut states = None;
        for (group, &count) in cache.groups.iter().zip(pages) {
            let layers = group.layers.len();
            match group.kind {
                CacheKind::Attention { heads, window, rope } => {
                    let cache = Cache::new((heads, window, rope), layers, count, device)?;
                    frames.push(Arc::new(cache.clone()));
                    caches.push(Some(cache));
                }
                CacheKind::Recurrent { values } => {
                    let all = States::new(values, layers, count, device)?;
                    frames.push(Arc::new(all.clone()));
                    states = Some((caches.len(), all));
                    caches.push(None);
                }
            }
        }
        let positions = pages.iter().max().map_or(1, |pages| pages * PAGE_TOKENS);
        let ruler = Tensor::from_iter((0..positions).map(|at| at as f32), device)?;
        let model = Model { operations, caches, states, ropes, ruler };
        let attends_after_last_write = !cache.shared_layers.is_empty();
        let mut uploader = Uploader::new(device, &weights, pool, progress);
        let steps = ops.into_iter().map(|op| step(op, attends_after_last_write, &mut uploader));
        let steps = steps.collect::<Result<_>>()?;
        device.synchronize()?;
        let note = |format| format!("candle has no {format}, so those weights became {STAND_IN}");
        let slots = (slots.len(), logits);
        Ok(Loaded {
            executor: Box::new(Self { steps, model, slots, rows: Vec::new(), drafts: Vec::new() }),
            frames,
            notes: uploader.converted.iter().map(note).collect(),
            warnings: Vec::new(),
        })
    }

    fn run(&mut self, segments: &[Segment<'_>], to_states: bool) -> Result<Vec<f32>> {
        let Self { steps, model, slots: (count, logits), drafts, .. } = self;
        let batch = model.describe(segments, Segment::positions)?;
        let mut pass = Pass {
            segments,
            batch,
            slots: vec![None; *count],
            to_states,
            drafts: Vec::new(),
            result: None,
        };
        drafts.clear();
        for step in steps {
            step(model, &mut pass)?;
            drafts.append(&mut pass.drafts);
            if let Some(result) = pass.result {
                // Otherwise a prompt would queue up on the device, beyond the reach of cancelling.
                model.ruler.device().synchronize()?;
                return Ok(result);
            }
        }
        download(pass.get(*logits))
    }

    fn move_back(
        &self,
        group: usize,
        pages: &[Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        let Model { operations, caches, ropes, ruler, .. } = &self.model;
        let cache = caches[group].as_ref().expect("only keys and values are shifted");
        let (heads, rope, mut upload) = (cache.heads, &ropes[cache.rope], Upload::default());
        let held = &pages[positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)];
        let frames = upload.add(held.iter().map(frame));
        let places = upload.add(positions.clone().map(|at| place(pages, at - distance)));
        let cos_sin = upload.add_floats(rope.cos_sin_back(distance));
        let read = upload.send(ruler.device())?;
        let (frames, targets) = (indexes(read(&frames)?)?, cache.targets(&read(&places)?)?);
        let cos_sin = split_cos_sin(&read(&cos_sin)?, rope)?;

        for layer in 0..cache.layers() {
            let cells = cache.gather(layer, &frames)?;
            let cells = cells.narrow(1, positions.start % PAGE_TOKENS, positions.len())?;
            let rotary = (2, heads.latent.unwrap_or(0), 2 * rope.frequencies.len());
            let moved = within(&cells, (0, 0, heads.kv), |keys| {
                within(&keys, rotary, |x| {
                    // All keys rotate alike, as if they were the heads of one token.
                    let heads = x.reshape((1, (), rotary.2))?;
                    Ok((operations.rotate)(&heads, &cos_sin, rope.pairing)?.reshape(x.shape())?)
                })
            })?;
            cache.store(layer, &targets, &moved.transpose(0, 1)?)?;
        }
        Ok(())
    }
}

impl Executor for CandleExecutor {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> plan::Result<&mut [f32]> {
        self.rows = at_edge(|| self.run(batch, false))?;
        Ok(&mut self.rows)
    }

    fn embed(&mut self, batch: &mut [Segment<'_>]) -> plan::Result<&mut [f32]> {
        self.rows = at_edge(|| self.run(batch, true))?;
        Ok(&mut self.rows)
    }

    fn accept_drafts(&mut self, pages: &mut [PageList], drafts: Range<usize>) -> plan::Result<()> {
        let Some((group, states)) = &self.model.states else { return Ok(()) };
        let accept = |(layer, rows): &(Arc<RecurrentLayer>, Tensor)| {
            let accepted = rows.narrow(0, drafts.start, drafts.len())?;
            layer.accept(states, frame(&pages[*group][0]), &accepted)
        };
        at_edge(|| self.drafts.iter().try_for_each(accept))
    }

    fn shift(
        &mut self,
        group: usize,
        pages: &mut [Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> plan::Result<()> {
        for start in positions.clone().step_by(SHIFT_STEP) {
            let piece = start..positions.end.min(start + SHIFT_STEP);
            at_edge(|| self.move_back(group, pages, piece, distance))?;
        }
        Ok(())
    }
}
