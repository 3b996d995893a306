// Paged attention. A threadgroup computes one head of one row. Its SIMD groups take turns with the
// row's pages, each with an online softmax of its own, and merge their results at the end.
//
// kernel.rs defines the constants and describes the arguments, and mod.rs describes the operands.

#include <metal_stdlib>
using namespace metal;

struct Arguments {
    uint heads;
    uint band;
    uint key_quads;
    uint value_quads;
    uint places;
    uint first_value_part;
    uint sinks;
    float scale;
};

kernel void paged_attention(
    device const float4* queries [[buffer(0)]],
    device const half4* cells [[buffer(1)]],
    device const uint* table [[buffer(2)]],
    device float4* result [[buffer(3)]],
    constant Arguments& args [[buffer(4)]],
    uint3 head_and_row [[threadgroup_position_in_grid]],
    uint group [[simdgroup_index_in_threadgroup]],
    uint groups [[simdgroups_per_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]
) {
    threadgroup float tops[MAX_SIMD_GROUPS];
    threadgroup float totals[MAX_SIMD_GROUPS];
    threadgroup float4 merged[MERGED_QUADS];

    const uint head = head_and_row.x;
    const uint row = head_and_row.y;
    device const uint* frames = table + table[ROW_WORDS * row];
    const uint first = table[ROW_WORDS * row + 1];
    const uint end = table[ROW_WORDS * row + 2];

    const ulong head_index = ulong(row) * args.heads + head;
    const ulong part_quads = ulong(args.places) * args.key_quads;
    device const float4* query = queries + head_index * args.key_quads;
    device const half4* keys = cells + (head / args.band) * part_quads;
    device const half4* values = keys + args.first_value_part * part_quads;

    // `sums` and `total` have the weights exp(score - top). Fast math has no infinities.
    float top = -FLT_MAX;
    float total = 0.0f;
    // An attention sink is one more score, with no value. The first SIMD group counts it.
    if (args.sinks != 0 && group == 0) {
        top = ((device const float*)queries)[args.sinks + head];
        total = 1.0f;
    }
    float4 sums[LANE_QUADS];
    for (uint i = 0; i < LANE_QUADS; i++) {
        sums[i] = float4(0.0f);
    }

    for (uint page = first / PAGE_TOKENS + group; page * PAGE_TOKENS < end; page += groups) {
        // Only the slots that the row sees are read, so the others may hold anything.
        const uint page_start = page * PAGE_TOKENS;
        const uint first_slot = max(first, page_start) - page_start;
        const uint end_slot = min(end - page_start, PAGE_TOKENS);
        const ulong offset = ulong(frames[page]) * PAGE_TOKENS * args.key_quads;

        // Each lane scores one slot.
        const bool is_seen = first_slot <= lane && lane < end_slot;
        float score = -FLT_MAX;
        if (is_seen) {
            device const half4* key = keys + offset + lane * args.key_quads;
            float product = 0.0f;
            for (uint quad = 0; quad < args.key_quads; quad++) {
                product += dot(query[quad], float4(key[quad]));
            }
            score = args.scale * product;
        }
        const float new_top = max(top, simd_max(score));
        const float rescale = exp(top - new_top);
        const float own_weight = is_seen ? exp(score - new_top) : 0.0f;
        top = new_top;
        total = total * rescale + simd_sum(own_weight);
        for (uint i = 0; i < LANE_QUADS; i++) {
            sums[i] = sums[i] * rescale;
        }

        // Each lane sums some columns of the values, so that neighbours read adjacent memory.
        for (uint slot = first_slot; slot < end_slot; slot++) {
            const float weight = simd_shuffle(own_weight, ushort(slot));
            device const half4* value = values + offset + slot * args.key_quads;
            for (uint i = 0; i < LANE_QUADS; i++) {
                const uint quad = i * LANES + lane;
                if (quad < args.value_quads) {
                    sums[i] = sums[i] + float4(value[quad]) * weight;
                }
            }
        }
    }

    if (lane == 0) {
        tops[group] = top;
        totals[group] = total;
    }
    for (uint i = 0; i < LANE_QUADS; i++) {
        const uint quad = i * LANES + lane;
        if (quad < args.value_quads) {
            merged[group * args.value_quads + quad] = sums[i];
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Each thread merges one quad of the result. A SIMD group that had no page adds zeros.
    for (uint quad = group * LANES + lane; quad < args.value_quads; quad += groups * LANES) {
        float highest = -FLT_MAX;
        for (uint other = 0; other < groups; other++) {
            highest = max(highest, tops[other]);
        }
        float4 numerator = float4(0.0f);
        float denominator = 0.0f;
        for (uint other = 0; other < groups; other++) {
            const float rescale = exp(tops[other] - highest);
            numerator = numerator + merged[other * args.value_quads + quad] * rescale;
            denominator += totals[other] * rescale;
        }
        result[head_index * args.value_quads + quad] = numerator * (1.0f / denominator);
    }
}
