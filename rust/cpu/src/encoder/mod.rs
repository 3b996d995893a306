//! Runs an encoder on the CPU kernels. Texts lie back to back in a batch, with no padding.

mod blocks;
mod refinement;

use std::io;
use std::ops::Range;

use rushlight_kernels::{Bidirectional, Buffer, Cpu, Heads, PackedText, Rotated};
use rushlight_plan::{
    Context, Encoder, EncoderExecutor, EncoderInput, Error, Plan, Progress, Result, Rope, RowReader,
};

use self::blocks::{Blocks, CHUNK};
use self::refinement::is_refined;
use crate::matrices::{self, Matrices, Residence};

/// The executor of encoders. A text has the same bits in any batch, and on every machine.
pub struct CpuEncoder {
    encoder: Encoder,
    heads: Heads,
    row_reader: Option<RowReader>,
    /// Each with its `[token][cosines, sines]`.
    ropes: Vec<(Rope, Buffer<f32>)>,
    /// The residual stream, `[token][hidden]`.
    x: Buffer<f32>,
    /// `[token][3 * hidden]`
    qkv: Buffer<f32>,
    /// `[token][hidden]`
    attended: Buffer<f32>,
    attention: Bidirectional,
    blocks: Blocks,
    texts: Vec<PackedText>,
    warnings: Vec<String>,
}

impl CpuEncoder {
    /// Loads the weights of an encoder's plan, for batches of up to `tokens`, in texts of up to
    /// `context` tokens.
    pub fn new(
        plan: Plan,
        mut cpu: Cpu,
        [tokens, context]: [usize; 2],
        residence: &Residence,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let Matrices { all: matrices, warnings } =
            matrices::load(&plan, residence, &mut cpu, progress)?;
        let Plan { sizes, ropes, encoder, weights, .. } = plan;
        let encoder = encoder.expect("the plan is an encoder's");
        let (hidden, heads, threads) = (sizes.hidden, sizes.heads, cpu.pool.threads());
        let with_table = |rope: Rope| {
            Buffer::zeroed(tokens * 2 * rope.frequencies.len()).map(|cos_sin| (rope, cos_sin))
        };
        let scratch = || -> io::Result<Self> {
            Ok(Self {
                row_reader: matrices::row_reader(&weights[encoder.table], residence),
                ropes: ropes.into_iter().map(with_table).collect::<io::Result<_>>()?,
                x: Buffer::zeroed(tokens * hidden)?,
                qkv: Buffer::zeroed(tokens * 3 * hidden)?,
                attended: Buffer::zeroed(tokens * hidden)?,
                attention: Bidirectional::new(heads.queries, heads.dim, context, threads)?,
                blocks: Blocks::new(&encoder, &weights, matrices, cpu)?,
                texts: Vec::new(),
                encoder,
                heads,
                warnings,
            })
        };
        scratch().context("no memory for a batch; lower batch_tokens or context_length")
    }

    /// What the user should know about the load.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn hidden(&self) -> usize {
        self.heads.queries * self.heads.dim
    }

    /// Fills the first `rows` of the residual stream with the batch's embeddings.
    fn embed(&mut self, batch: &[EncoderInput<'_>], rows: usize) -> Result<()> {
        let (hidden, Encoder { table, positions, token_types, .. }) =
            (self.hidden(), &self.encoder);
        let x = &mut self.x[..rows * hidden];
        let tokens = batch.iter().flat_map(|input| input.tokens).copied();
        if let Some(reader) = &mut self.row_reader {
            reader.read(tokens, x)?;
        } else {
            for (token, row) in tokens.zip(x.chunks_exact_mut(hidden)) {
                self.blocks.matmuls.matrices[*table].read_row(token as usize, row);
            }
        }

        let places = batch.iter().flat_map(|input| {
            (0..input.tokens.len()).map(|position| (position, position >= input.second_start))
        });
        for ((position, is_second), row) in places.clone().zip(x.chunks_exact_mut(hidden)) {
            let kind = usize::from(is_second && token_types.len() > hidden);
            for (table, index) in [(token_types, kind), (positions, position)] {
                let addend = table.get(index * hidden..).unwrap_or_default();
                row.iter_mut().zip(addend).for_each(|(x, addend)| *x += addend);
            }
        }
        self.blocks.matmuls.cpu.layer_norm(None, &self.encoder.embedding_norm, x);
        for (rope, cos_sin) in &mut self.ropes {
            rope.fill_cos_sin(places.clone().map(|(position, _)| position), cos_sin);
        }
        Ok(())
    }

    /// Runs a layer on so many `rows`. Returns the rows that are left: the queries of `self.texts`.
    fn run_layer(&mut self, index: usize, rows: usize) -> usize {
        let (hidden, encoder) = (self.hidden(), &self.encoder);
        let (layer, qkv) = (&encoder.layers[index], &mut self.qkv[..rows * 3 * hidden]);
        for chunk in chunks(rows) {
            find_refined(
                &self.texts,
                |it| it.len,
                &chunk,
                &mut self.blocks.matmuls.refinement.rows,
            );
            let x = &self.x[scaled(&chunk, hidden)];
            self.blocks.begin_layer(encoder, layer, x, &mut qkv[scaled(&chunk, 3 * hidden)]);
        }
        if let Some((rope, cos_sin)) = layer.rope.map(|index| &self.ropes[index]) {
            let parts = Rotated { start: 0, count: 2 * self.heads.queries, stride: self.heads.dim };
            let cos_sin = &cos_sin[..rows * 2 * rope.frequencies.len()];
            self.blocks.matmuls.cpu.rotate(qkv, 3 * hidden, parts, cos_sin, rope.pairing);
        }

        let mut kept = 0;
        for text in &self.texts {
            if kept != text.start {
                self.x.copy_within(
                    scaled(&(text.start..text.start + text.queries), hidden),
                    kept * hidden,
                );
            }
            kept += text.queries;
        }
        let attended = &mut self.attended[..kept * hidden];
        self.attention.attend(
            &mut self.blocks.matmuls.cpu,
            qkv,
            &self.texts,
            layer.reach,
            attended,
        );
        for chunk in chunks(kept) {
            find_refined(
                &self.texts,
                |it| it.queries,
                &chunk,
                &mut self.blocks.matmuls.refinement.rows,
            );
            let chunk = scaled(&chunk, hidden);
            self.blocks.finish_layer(encoder, layer, &attended[chunk.clone()], &mut self.x[chunk]);
        }
        kept
    }
}

/// Lists the rows of `chunk` that are refined, counted from its start. Each text has as
/// many rows as `rows_of` says.
fn find_refined(
    texts: &[PackedText],
    rows_of: fn(&PackedText) -> usize,
    chunk: &Range<usize>,
    refined: &mut Vec<usize>,
) {
    refined.clear();
    let mut start = 0;
    for text in texts {
        let positions = (0..rows_of(text)).filter(|&position| is_refined(position, text.len));
        let rows = positions.map(|position| start + position).filter(|row| chunk.contains(row));
        refined.extend(rows.map(|row| row - chunk.start));
        start += rows_of(text);
    }
}

/// Divides so many rows evenly into as few chunks as possible.
fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(CHUNK);
    (0..count).map(move |index| rows * index / count..rows * (index + 1) / count)
}

/// The values of some rows of this `width`.
fn scaled(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

impl EncoderExecutor for CpuEncoder {
    fn encode(
        &mut self,
        batch: &[EncoderInput<'_>],
        should_stop: &dyn Fn() -> bool,
    ) -> Result<&[f32]> {
        let mut rows = 0;
        self.texts.clear();
        for len in batch.iter().map(|input| input.tokens.len()) {
            self.texts.push(PackedText { start: rows, len, queries: len });
            rows += len;
        }
        self.embed(batch, rows)?;
        let layers = self.encoder.layers.len();
        for index in 0..layers {
            if should_stop() {
                return Err(Error::Cancelled);
            } else if index + 1 == layers {
                // The other tokens still give their keys and values, but needn't go on.
                self.texts.iter_mut().zip(batch).for_each(|(text, it)| text.queries = it.outputs);
            }
            rows = self.run_layer(index, rows);
        }
        let values = rows * self.hidden();
        if let Some(norm) = &self.encoder.final_norm {
            self.blocks.matmuls.cpu.layer_norm(None, norm, &mut self.x[..values]);
        }
        Ok(&self.x[..values])
    }
}
