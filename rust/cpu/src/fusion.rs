//! Finds the norms and gates whose result only the next matmul reads. Those can round it for that
//! matmul at once, and leave their slot unwritten.

use rushlight_kernels::{Matrix, Rounding, Write};
use rushlight_plan::{Op, Slot};

/// For each operation that can hand its result to the next, how that wants it rounded.
pub(crate) fn roundings(ops: &[Op], matrices: &[Matrix], logits: Slot) -> Vec<Option<Rounding>> {
    let mut roundings = vec![None; ops.len()];
    for index in (1..ops.len()).rev() {
        let (Op::RmsNorm { out: result, write: Write::Replace, .. }
        | Op::Gated { out: result, .. }) = ops[index - 1]
        else {
            continue;
        };
        let weights = match ops[index] {
            Op::Linear { input, ref parts, out, .. } if input == result && out != logits => {
                &matrices[parts.clone()]
            }
            // The kernel of a gate takes rounded rows only if it also leaves such rows.
            Op::Gated { input, gate, .. } if input == result && roundings[index].is_some() => {
                &matrices[gate..gate + 2]
            }
            _ => continue,
        };
        let next_use = ops[index + 1..].iter().find_map(|op| use_of(op, result));
        if next_use != Some(Use::Reads) && result != logits {
            roundings[index - 1] = Rounding::of(weights);
        }
    }
    roundings
}

#[derive(PartialEq)]
enum Use {
    Reads,
    Overwrites,
}

/// What an operation does with the values that a slot has before it, if anything.
fn use_of(op: &Op, slot: Slot) -> Option<Use> {
    let uses = |inputs: &[Slot], out: Slot, write: Write| {
        if inputs.contains(&slot) || out == slot && write == Write::Add {
            Some(Use::Reads)
        } else {
            (out == slot).then_some(Use::Overwrites)
        }
    };
    let reads = |inputs: &[Slot]| inputs.contains(&slot).then_some(Use::Reads);
    match *op {
        Op::Embed { out, .. } | Op::EmbedPositions { out, .. } => uses(&[], out, Write::Replace),
        Op::RmsNorm { input, out, write, .. } | Op::Linear { input, out, write, .. } => {
            uses(&[input], out, write)
        }
        Op::Gated { input, out, .. }
        | Op::LayerNorm { input, out, .. }
        | Op::PerHead { input, out, .. }
        | Op::Recurrent { input, out, .. } => uses(&[input], out, Write::Replace),
        Op::Copy { from, out, write } => uses(&[from.slot], out, write),
        Op::Attention { queries, kv, out, .. } => {
            uses(&[queries, kv.unwrap_or(queries)], out, Write::Replace)
        }
        Op::Experts { input, scores, out, write, .. } => uses(&[input, scores], out, write),
        Op::Gate { gates, slot: gated, .. } => reads(&[gates.slot, gated]),
        Op::HeadGate { gates, slot: gated } => reads(&[gates, gated]),
        Op::HeadNorm { slot: own, .. }
        | Op::Rope { slot: own, .. }
        | Op::Activate { slot: own, .. }
        | Op::Scale { slot: own, .. }
        | Op::SoftCap { slot: own, .. }
        | Op::States { slot: own } => reads(&[own]),
        Op::KeepOutputs { ref slots } => reads(slots),
    }
}
