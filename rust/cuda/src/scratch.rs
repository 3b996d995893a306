//! The activations of a forward pass, and the buffers between its kernels. All are allocated at load.

use rushlight_kernels::Format;
use rushlight_plan::{DeviceMemory, Op, Plan, Recurrence, Result, Slot};

use crate::abi::Ptr;
use crate::params::{
    INT8_RUN_BYTES, MAX_CANDIDATES, PAGE_TOKENS, RUN, RowTile, SPAN, TOKEN_CLASSES,
};

/// The values of attention's partial results that there is room for, unless decoding a full cache
/// takes more. A batch that needs more than there is splits fewer of its sequences.
const PARTIAL_VALUES: usize = 16 << 20;
/// The words that `top_candidates` writes for a row.
pub(crate) const CANDIDATE_WORDS: usize = 1 + 2 * MAX_CANDIDATES;

/// The form in which a format's matmuls take their input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputForm {
    Int8,
    Bf16,
    F32,
}

impl InputForm {
    pub fn of(format: Format) -> Self {
        match format {
            Format::BF16 => Self::Bf16,
            Format::F32 | Format::F16 => Self::F32,
            _ => Self::Int8,
        }
    }

    fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Int8 => columns / RUN * INT8_RUN_BYTES,
            Self::Bf16 | Self::F32 => columns.next_multiple_of(4) * size_of::<f32>(),
        }
    }
}

/// The most that any operation needs for one token, in values unless it says bytes.
#[derive(Default)]
struct Needs {
    input_bytes: [usize; 3],
    gate_and_up: usize,
    expert_hidden: usize,
    expert_results: usize,
    choices: usize,
    delta_width: usize,
    recurrent_inputs: usize,
}

impl Needs {
    fn of(plan: &Plan) -> Self {
        let mut needs = Self::default();
        let raise = |most: &mut usize, size: usize| *most = size.max(*most);
        for op in &plan.ops {
            let (matrices, rows_per_token) = match op {
                Op::Linear { parts, .. } => (parts.clone(), 1),
                Op::PerHead { heads, .. } => (heads.clone(), heads.len()),
                &Op::Gated { gate, out, .. } => {
                    raise(&mut needs.gate_and_up, 2 * plan.slots[out.0]);
                    (gate..gate + 2, 1)
                }
                Op::Experts { routing, weights, .. } => {
                    let (gate, used) = (plan.weights[weights.start].shape, routing.used);
                    raise(&mut needs.gate_and_up, used * 2 * gate.rows);
                    raise(&mut needs.expert_hidden, used * gate.rows);
                    raise(&mut needs.expert_results, used * gate.columns);
                    raise(&mut needs.choices, used);
                    (weights.start..weights.start + 3, used)
                }
                Op::Recurrent { recurrence, .. } => {
                    if let Recurrence::DeltaRule(shape, _) = recurrence {
                        raise(&mut needs.delta_width, shape.input_width());
                    }
                    needs.recurrent_inputs += recurrence.input_width();
                    continue;
                }
                _ => continue,
            };
            for shape in plan.weights[matrices].iter().map(|weight| weight.shape_as_run()) {
                let form = InputForm::of(shape.format);
                raise(
                    &mut needs.input_bytes[form as usize],
                    rows_per_token * form.row_bytes(shape.columns),
                );
            }
        }
        needs
    }
}

pub(crate) struct Scratch {
    pub slots: Vec<Ptr<f32>>,
    /// A matmul's input, by [`InputForm`].
    pub inputs: [Ptr<u8>; 3],
    /// The two matmuls' results of a gated block, side by side.
    pub gate_and_up: Ptr<f32>,
    /// `[token][choice][value]`: after an expert's gate, and after its down projection.
    pub expert_hidden: Ptr<f32>,
    pub expert_results: Ptr<f32>,
    pub choices: Ptr<RowTile>,
    pub choice_weights: Ptr<f32>,
    pub expert_tiles: Ptr<RowTile>,
    pub expert_order: Ptr<u32>,
    pub partials: Ptr<f32>,
    pub partial_values: usize,
    pub delta_prepared: Ptr<f32>,
    /// `[layer][draft token][projection]`: the last batch's, until it is known which are accepted.
    pub draft_inputs: Ptr<f32>,
    pub class_maxima: Ptr<f32>,
    pub candidates: Ptr<u32>,
}

impl Scratch {
    /// `allocate` is given the bytes of each buffer.
    pub fn new(
        plan: &Plan,
        DeviceMemory { frames, limits }: DeviceMemory<'_>,
        mut allocate: impl FnMut(usize) -> Result<Ptr<u8>>,
    ) -> Result<Self> {
        fn array<T>(
            allocate: &mut impl FnMut(usize) -> Result<Ptr<u8>>,
            len: usize,
        ) -> Result<Ptr<T>> {
            allocate(len * size_of::<T>()).map(Ptr::cast)
        }
        let (needs, tokens, allocate) = (Needs::of(plan), limits.tokens, &mut allocate);
        let mut slots = Vec::new();
        for (index, width) in plan.slots.iter().enumerate() {
            let rows = if Slot(index) == plan.logits { limits.outputs } else { tokens };
            slots.push(array(allocate, rows * width)?);
        }
        let partials = plan.cache.groups.iter().zip(frames).filter_map(|(group, frames)| {
            let (heads, spans) = (group.heads()?, frames * PAGE_TOKENS / SPAN + 2);
            let of_a_token = spans * heads.queries * (heads.value_dim() + 2);
            // Twice, for drafts and for sequences that share their pages.
            Some(tokens.saturating_mul(of_a_token).min(PARTIAL_VALUES.max(2 * of_a_token)))
        });
        let partial_values = partials.max().unwrap_or(0);
        let [int8, bf16, f32] = needs.input_bytes.map(|bytes| allocate(tokens * bytes));
        Ok(Self {
            slots,
            inputs: [int8?, bf16?, f32?],
            gate_and_up: array(allocate, tokens * needs.gate_and_up)?,
            expert_hidden: array(allocate, tokens * needs.expert_hidden)?,
            expert_results: array(allocate, tokens * needs.expert_results)?,
            choices: array(allocate, tokens * needs.choices)?,
            choice_weights: array(allocate, tokens * needs.choices)?,
            expert_tiles: array(allocate, tokens * needs.choices)?,
            expert_order: array(allocate, tokens * needs.choices)?,
            partials: array(allocate, partial_values)?,
            partial_values,
            delta_prepared: array(allocate, tokens * needs.delta_width)?,
            draft_inputs: array(allocate, limits.outputs * needs.recurrent_inputs)?,
            class_maxima: array(allocate, limits.outputs * TOKEN_CLASSES)?,
            candidates: array(allocate, limits.outputs * CANDIDATE_WORDS)?,
        })
    }
}
