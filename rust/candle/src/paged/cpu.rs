//! Paged attention on candle's CPU device: an online softmax, a page at a time.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rushlight_kernels::PAGE_TOKENS;

use super::operands::{PagedAttention, ROW_WORDS};

/// Takes the operands that [`PagedAttention`] describes, and a `result` of zeros.
pub(super) fn attend(
    op: PagedAttention,
    queries: &[f32],
    cells: &[f16],
    table: &[u32],
    result: &mut [f32],
) {
    let PagedAttention { heads, scale, has_sinks, .. } = op;
    let (queries, sinks) = queries.split_at(op.queries_len());
    let (dim, band) = (heads.dim, heads.queries / heads.kv);
    let part_len = cells.len() / (op.first_value_part() + heads.kv);
    let mut scratch = vec![0.0; PAGE_TOKENS * dim];
    let each_head = queries.chunks_exact(dim).zip(result.chunks_exact_mut(heads.value_dim()));
    for (index, (query, out)) in each_head.enumerate() {
        let (row, kv_head) = (index / heads.queries, index % heads.queries / band);
        let [frames, first, end] = table.as_chunks::<ROW_WORDS>().0[row].map(|it| it as usize);
        let keys = &cells[kv_head * part_len..];
        let values = &keys[op.first_value_part() * part_len..];
        // `out` and `total` are sums with the weights `exp(score - top)`.
        let (mut top, mut total) =
            if has_sinks { (sinks[index % heads.queries], 1.0) } else { (f32::MIN, 0.0) };
        for page in first / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let seen = first.max(page * PAGE_TOKENS)..end.min((page + 1) * PAGE_TOKENS);
            let place = table[frames + page] as usize * PAGE_TOKENS + seen.start % PAGE_TOKENS;
            let span = place * dim..(place + seen.len()) * dim;
            let widened = &mut scratch[..span.len()];

            keys[span.clone()].convert_to_f32_slice(widened);
            let scores = &mut [0.0; PAGE_TOKENS][..seen.len()];
            for (score, key) in scores.iter_mut().zip(widened.chunks_exact(dim)) {
                *score = scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
            }
            let new_top = scores.iter().copied().fold(top, f32::max);
            let rescale = (top - new_top).exp();
            (top, total) = (new_top, total * rescale);
            out.iter_mut().for_each(|sum| *sum *= rescale);

            values[span].convert_to_f32_slice(widened);
            for (score, value) in scores.iter().zip(widened.chunks_exact(dim)) {
                let weight = (score - top).exp();
                total += weight;
                // The zip ends before the rotary part of a latent.
                out.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        out.iter_mut().for_each(|sum| *sum /= total);
    }
}
