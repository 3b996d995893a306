// Routes tokens to experts, as rust/kernels/src/experts.rs does, and groups the choices by expert.

#include "math.cuh"

// Marks the greatest of `ranks` as taken and returns its index, or the first of several that tie.
// The whole warp calls it.
DEVICE u32 take_best(float* ranks, u32 count) {
    u32 best = lane() < count ? lane() : 0;
    for (u32 index = best + WARP; index < count; index += WARP) best = ranks[index] > ranks[best] ? index : best;
    best = reduce_lanes<WARP>(best, [&](u32 a, u32 b) {
        const u32 first = lesser(a, b), second = greater(a, b);
        return ranks[second] > ranks[first] ? second : first;
    });
    __syncwarp();
    if (lane() == 0) ranks[best] = -infinity();
    __syncwarp();
    return best;
}

// Rules out the experts of all but the best groups.
DEVICE void keep_best_groups(const RouteParams& p, float* ranks, float* group_ranks) {
    const u32 size = p.experts / p.groups;
    for (u32 group = lane(); group < p.groups; group += WARP) {
        float best = ranks[group * size], second = -infinity();
        for (u32 i = 1; i < size; ++i) {
            const float rank = ranks[group * size + i];
            second = greater(second, rank > best ? best : rank);
            best = greater(best, rank);
        }
        group_ranks[group] = best + (p.bias && size > 1 ? second : 0.0f);
    }
    __syncwarp();
    for (u32 i = 0; i < p.used_groups; ++i) take_best(group_ranks, p.groups);
    for (u32 expert = lane(); expert < p.groups * size; expert += WARP) {
        if (group_ranks[expert / size] != -infinity()) ranks[expert] = -infinity();
    }
    __syncwarp();
}

// A block is one warp, with one token.
KERNEL(route, RouteParams, WARP) {
    struct Routing {
        float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], group_ranks[MAX_EXPERTS];
    };
    SHARED(Routing, shared);
    const float* logits = p.logits + u64(blockIdx.x) * p.experts;
    float greatest = -infinity();
    for (u32 expert = lane(); expert < p.experts; expert += WARP) greatest = greater(greatest, logits[expert]);
    greatest = max_of_lanes<WARP>(greatest);
    for (u32 expert = lane(); expert < p.experts; expert += WARP) {
        shared.scores[expert] = p.sigmoid ? sigmoid(logits[expert]) : exponential(logits[expert] - greatest);
    }
    __syncwarp();
    float partial = 0.0f;
    for (u32 expert = lane() % PARTIALS; expert < p.experts; expert += PARTIALS) partial += shared.scores[expert];
    const float sum = fold_partials(partial);
    __syncwarp();
    for (u32 expert = lane(); expert < p.experts; expert += WARP) {
        if (!p.sigmoid) shared.scores[expert] /= sum;
        shared.ranks[expert] = p.bias ? shared.scores[expert] + p.bias[expert] : shared.scores[expert];
    }
    __syncwarp();
    if (p.groups > 0) keep_best_groups(p, shared.ranks, shared.group_ranks);

    const u32 first = blockIdx.x * p.used;
    float total = 0.0f;
    for (u32 choice = first; choice < first + p.used; ++choice) {
        const u32 expert = take_best(shared.ranks, p.experts);
        total += shared.scores[expert];
        if (lane() == 0) p.choices[choice] = {expert, choice, 1};
    }
    __syncwarp();
    for (u32 choice = first + lane(); choice < first + p.used; choice += WARP) {
        const u32 expert = p.choices[choice].group;
        const float weight = shared.scores[expert] / (p.normalize ? total + p.epsilon : 1.0f) * p.scale;
        p.weights[choice] = p.expert_scales ? weight * p.expert_scales[expert] : weight;
    }
}

// A counting sort, in one block. The order within an expert varies, which changes no result.
KERNEL(sort_choices, SortChoicesParams, SORT_THREADS) {
    struct Counts {
        u32 choices[MAX_EXPERTS], next[MAX_EXPERTS];
    };
    SHARED(Counts, counts);
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) counts.choices[expert] = 0;
    for (u32 tile = threadIdx.x; tile < p.max_tiles; tile += blockDim.x) p.tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < p.count; choice += blockDim.x) {
        atomicAdd(&counts.choices[p.choices[choice].group], 1u);
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 first = 0, tile = 0;
        for (u32 earlier = 0; earlier < expert; ++earlier) {
            first += counts.choices[earlier];
            tile += (counts.choices[earlier] + (1 << p.log2_tile_rows) - 1) >> p.log2_tile_rows;
        }
        counts.next[expert] = first;
        for (u32 done = 0; done < counts.choices[expert]; done += 1 << p.log2_tile_rows) {
            p.tiles[tile++] = {expert, first + done, lesser(1 << p.log2_tile_rows, counts.choices[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < p.count; choice += blockDim.x) {
        p.order[atomicAdd(&counts.next[p.choices[choice].group], 1u)] = choice;
    }
}
