//! The launches of matmuls: plain, gated, by head, and of experts.

use std::ffi::CStr;
use std::ops::Range;

use rushlight_kernels::{Activation, Format, Routing};
use rushlight_plan::WeightId;

use super::list::LaunchList;
use super::rows::{Access, View};
use crate::abi::Ptr;
use crate::params::{
    ALIGN, AlignStep, COMBINE_EXPERTS, CombineExpertsStep, FEW_TOKENS, FEW_WARPS, MatmulParams,
    MatrixPart, PANEL, QUANTIZE, QuantizeStep, RouteParams, RowTile, SEGMENT, SEVERAL_TOKENS,
    SEVERAL_WARPS, SORT_THREADS, SortChoicesParams, TILED_PANELS, TILED_TOKENS, WARP,
};
use crate::programs::Program;
use crate::scratch::InputForm;

/// About half a segment of a panel in Q8_0.
const MAX_PREFETCH_BYTES: usize = 16 << 10;

/// The three kernels of a format. The discriminant is the tokens of a block.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Kernel {
    Few = FEW_TOKENS,
    Several = SEVERAL_TOKENS,
    Tiled = TILED_TOKENS,
}

impl Kernel {
    /// The tiled kernel has an eighth of the blocks or fewer, so it takes over only when the others
    /// would read the weights more than a few times.
    fn for_tokens(tokens: usize, is_quantized: bool) -> Self {
        match (tokens, is_quantized) {
            (..=FEW_TOKENS, _) | (..=SEVERAL_TOKENS, false) => Self::Few,
            (..=TILED_TOKENS, true) => Self::Several,
            _ => Self::Tiled,
        }
    }

    fn name(self) -> &'static CStr {
        match self {
            Self::Few => c"matmul_few",
            Self::Several => c"matmul_several",
            Self::Tiled => c"matmul_tiled",
        }
    }

    /// The blocks for a tile of tokens, and the threads of each.
    fn shape(self, panels: usize, columns: usize) -> (usize, usize) {
        let most_warps = match self {
            Self::Few => FEW_WARPS,
            Self::Several => SEVERAL_WARPS,
            Self::Tiled => return (panels.div_ceil(TILED_PANELS), 2 * TILED_PANELS * WARP),
        };
        // The fewest warps that take the segments in the fewest rounds.
        let segments = columns.div_ceil(SEGMENT);
        (panels, segments.div_ceil(segments.div_ceil(most_warps)) * WARP)
    }
}

/// Which rows meet which matrices.
#[derive(Clone, Copy)]
enum Grouping {
    /// Each token has a row for each of so many heads, whose matrices follow one another. With one
    /// head this is a plain matmul.
    Heads(usize),
    /// Each choice of an expert is a row of the output, and so many of those share a row of input.
    Experts { tiles: ExpertTiles, outputs_per_input: usize },
}

#[derive(Clone, Copy)]
struct ExpertTiles {
    kernel: Kernel,
    start: Ptr<RowTile>,
    order: Ptr<u32>,
    count: usize,
    /// The distance from one expert's matrices to the next one's.
    group_bytes: u64,
}

/// Where a matmul's results go.
#[derive(Clone, Copy)]
struct Output {
    start: Ptr<f32>,
    stride: usize,
    adds: bool,
}

impl LaunchList<'_> {
    pub fn linear(&mut self, x: View, parts: Range<WeightId>, out: View, adds: bool) {
        let out = Output { start: out.buffer, stride: out.row_stride, adds };
        self.matmul(x, parts, Grouping::Heads(1), out);
    }

    pub fn gated(&mut self, x: View, gate: WeightId, activation: Activation, out: View) {
        let inner = out.row_stride;
        let both = View::whole(self.model.scratch.gate_and_up, 2 * inner);
        self.linear(x, gate..gate + 2, both, false);
        self.gate(both.heads(0, inner, 1), both.heads(inner, inner, 1), activation, out);
    }

    pub fn per_head(&mut self, x: View, heads: Range<WeightId>, out: View) {
        let (shape, count) = (self.model.weights.matrix(heads.start).shape, heads.len());
        let [x_head, out_head] = [x, out].map(|view| view.row_stride / count);
        if shape.columns < x_head {
            let rest = x_head - shape.columns;
            let to = out.runs(shape.rows, rest, count, out_head);
            self.copy(x.runs(shape.columns, rest, count, x_head), to, false);
        }
        let (x, first) = (x.runs(0, shape.columns, count, x_head), heads.start..heads.start + 1);
        let out = Output { start: out.buffer, stride: out_head, adds: false };
        self.matmul(x, first, Grouping::Heads(count), out);
    }

    /// Launches the choice of each token's experts. `vectors` are the routing's.
    pub fn route(
        &mut self,
        logits: View,
        routing: &Routing,
        [bias, expert_scales, _]: [Ptr<f32>; 3],
    ) {
        let (groups, used_groups) = routing.groups.unwrap_or_default();
        let params = RouteParams {
            logits: logits.buffer,
            bias,
            expert_scales,
            choices: self.model.scratch.choices,
            weights: self.model.scratch.choice_weights,
            experts: routing.experts as u32,
            used: routing.used as u32,
            groups: groups as u32,
            used_groups: used_groups as u32,
            epsilon: routing.epsilon,
            scale: routing.scale,
            sigmoid: routing.sigmoid,
            normalize: routing.normalize,
        };
        self.launch((Program::Common, c"route"), &params, [self.rows, 1, 1], WARP);
    }

    /// Runs the experts that [`Self::route`] has chosen. `first` is the first expert's gate.
    pub fn experts(
        &mut self,
        x: View,
        (routing, first): (&Routing, WeightId),
        activation: Activation,
        (out, adds): (View, bool),
    ) {
        let (scratch, used) = (&self.model.scratch, routing.used);
        let (hidden, inner) = (x.row_stride, self.model.weights.matrix(first).shape.rows);
        let tiles = self.sort_choices(routing, first);
        let grouping = |outputs_per_input| Grouping::Experts { tiles, outputs_per_input };
        let output = |start, stride| Output { start, stride, adds: false };

        self.matmul(x, first..first + 2, grouping(used), output(scratch.gate_and_up, 2 * inner));
        let both = View::whole(scratch.gate_and_up, used * 2 * inner);
        let [gates, ups] = [0, inner].map(|start| both.runs(start, inner, used, 2 * inner));
        let gated = View::whole(scratch.expert_hidden, used * inner).heads(0, inner, used);
        self.gate(gates, ups, activation, gated);
        self.matmul(
            gated,
            first + 2..first + 3,
            grouping(1),
            output(scratch.expert_results, hidden),
        );

        let results =
            View::whole(scratch.expert_results, used * hidden).heads(0, hidden, used).columns();
        let step = CombineExpertsStep {
            results,
            out: out.columns(),
            weights: scratch.choice_weights,
            adds,
        };
        self.elementwise(COMBINE_EXPERTS, &step, &[], out);
    }

    /// Groups the choices by expert, so that each expert's weights are read once.
    fn sort_choices(&mut self, routing: &Routing, first: WeightId) -> ExpertTiles {
        let (scratch, weights, choices) =
            (&self.model.scratch, &self.model.weights, self.rows * routing.used);
        let group_bytes = self.distance(first, 3, routing.experts);
        // One token's choices are all different, and each is a tile as it stands.
        if self.rows == 1 {
            let (start, order) = (scratch.choices, Ptr::default());
            return ExpertTiles { kernel: Kernel::Few, start, order, count: choices, group_bytes };
        }
        // Popular experts get about twice the mean.
        let is_quantized =
            (first..first + 3).all(|id| weights.matrix(id).shape.format.is_quantized());
        let kernel = Kernel::for_tokens(2 * choices.div_ceil(routing.experts), is_quantized);
        let count = choices.min(routing.experts + choices / kernel as usize);
        let params = SortChoicesParams {
            choices: scratch.choices,
            tiles: scratch.expert_tiles,
            order: scratch.expert_order,
            count: choices as u32,
            experts: routing.experts as u32,
            max_tiles: count as u32,
            log2_tile_rows: (kernel as usize).ilog2(),
        };
        self.launch((Program::Common, c"sort_choices"), &params, [1; 3], SORT_THREADS);
        ExpertTiles { kernel, start: params.tiles, order: params.order, count, group_bytes }
    }

    /// The bytes from one group's matrices to the next, if each of `groups` has `period` of them.
    fn distance(&self, first: WeightId, period: usize, groups: usize) -> u64 {
        let address = |id| self.model.weights.matrix(id).panels.0;
        if groups > 1 { address(first + period) - address(first) } else { 0 }
    }

    /// Multiplies each run of `x` by the matrices `ids`, or by their counterparts in its group.
    fn matmul(&mut self, x: View, ids: Range<WeightId>, grouping: Grouping, out: Output) {
        let matrices = Vec::from_iter(ids.clone().map(|id| self.model.weights.matrix(id)));
        matrices.iter().for_each(|matrix| self.round(x, matrix.shape.format));
        let (mut column, blank) = (0, MatmulParams::default());
        let of_one_format = matrices.chunk_by(|a, b| a.shape.format == b.shape.format);
        for matrices in of_one_format.flat_map(|same| same.chunks(blank.parts.len())) {
            let (format, columns) = (matrices[0].shape.format, matrices[0].shape.columns);
            let mut params = MatmulParams {
                x: self.model.scratch.inputs[InputForm::of(format) as usize],
                out: out.start,
                tokens: self.rows as u32,
                columns: columns as u32,
                out_stride: out.stride as u32,
                outputs_per_input: 1,
                adds: out.adds,
                ..blank
            };
            for (part, matrix) in params.parts.iter_mut().zip(matrices) {
                let rows = matrix.shape.rows as u32;
                *part = MatrixPart { weights: matrix.panels, bias: matrix.bias, rows, column };
                column += rows;
            }
            let (kernel, tiles, heads) = match grouping {
                Grouping::Heads(heads) => {
                    params.group_bytes = self.distance(ids.start, 1, heads);
                    let kernel = Kernel::for_tokens(self.rows, format.is_quantized());
                    (kernel, self.rows.div_ceil(kernel as usize), heads)
                }
                Grouping::Experts { tiles, outputs_per_input } => {
                    (params.tiles, params.order) = (tiles.start, tiles.order);
                    params.group_bytes = tiles.group_bytes;
                    params.outputs_per_input = outputs_per_input as u32;
                    (tiles.kernel, tiles.count, 1)
                }
            };
            let panels = matrices.iter().map(|matrix| matrix.shape.rows.div_ceil(PANEL)).sum();
            let (blocks, threads) = kernel.shape(panels, columns);
            params.prefetch_bytes = self.prefetch_bytes(tiles * blocks * heads * threads / WARP);
            self.launch(
                (Program::Matmul(format), kernel.name()),
                &params,
                [tiles, blocks, heads],
                threads,
            );
        }
    }

    /// Few warps run on a multiprocessor, and prefetching is what keeps enough bytes in flight to use
    /// the bandwidth. What so many `warps` have prefetched must still be in the L2 cache when they
    /// load it, so they share a quarter of that.
    fn prefetch_bytes(&self, warps: usize) -> u32 {
        let context = &self.model.stream.context;
        let running = warps.min(context.multiprocessors * FEW_WARPS);
        (context.l2_bytes / 4 / running).min(MAX_PREFETCH_BYTES) as u32
    }

    /// Puts `x` in the form that weights of this format take, unless that has been done.
    fn round(&mut self, x: View, format: Format) {
        let (form, width) = (InputForm::of(format), x.runs.width());
        // Only a whole slot is ever the input of a second matmul.
        let whole = (x.runs.len == x.row_stride && x.buffer != self.model.scratch.expert_hidden)
            .then_some(x.buffer);
        if whole.is_some() && self.rounded[form as usize] == whole {
            return;
        }
        self.rounded[form as usize] = whole;
        let (out, access) = (
            self.model.scratch.inputs[form as usize],
            Access::Elementwise { width, reads: &[x], writes: None },
        );
        if form == InputForm::Int8 {
            self.step(QUANTIZE, &QuantizeStep { x: x.columns(), out }, access);
        } else {
            let to_bf16 = form == InputForm::Bf16;
            self.step(ALIGN, &AlignStep { x: x.columns(), out: out.cast(), to_bf16 }, access);
        }
    }
}
