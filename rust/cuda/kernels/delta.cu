// The gated delta rule for keys of KEY_DIM values, as in rust/kernels/src/delta. Three kernels run in
// order: the convolution, the recurrence, and the update of the convolution's history.

#include "math.cuh"

constexpr float KEY_EPSILON = 1e-6f;
// A warp takes one tile of a state, so that a lane is a value column.
static_assert(DELTA_TILE_COLUMNS == WARP);

struct DeltaLayer {
    const DeltaParams& p;

    DEVICE u32 first_value() const { return 2 * p.key_heads * KEY_DIM; }
    DEVICE u32 channels() const { return first_value() + p.value_heads * p.value_dim; }
    // Of the projections, and of the prepared rows, which have decays and then betas after the channels.
    DEVICE u32 width() const { return channels() + 2 * p.value_heads; }
    DEVICE u32 tiles_per_head() const { return div_ceil(p.value_dim, WARP); }

    DEVICE float* matrices(u32 frame) const { return reinterpret_cast<float*>(p.layer + frame * p.page_bytes); }
    DEVICE float* history(u32 frame) const { return matrices(frame) + p.value_heads * tiles_per_head() * KEY_DIM * WARP; }
    DEVICE const float* projections(u32 row) const { return p.input + u64(row) * p.input_stride; }

    // A channel's input at some `index`, where the sequence's first token comes after its history.
    DEVICE float input(const RecurrentSequence& sequence, u32 index, u32 channel) const {
        if (index < p.taps - 1) return history(sequence.frame)[index * channels() + channel];
        return projections(sequence.row + index - (p.taps - 1))[channel];
    }

    // After so many tokens the state is written to a frame: a checkpoint's, or last the sequence's own.
    DEVICE u32 save_after(const RecurrentSequence& sequence, u32 save) const { return p.words[sequence.saves + 2 * save]; }
    DEVICE u32 save_to(const RecurrentSequence& sequence, u32 save) const { return p.words[sequence.saves + 2 * save + 1]; }
};

// A block is one warp, with one head of one token's queries, keys or values.
KERNEL(delta_prepare, DeltaParams, WARP) {
    const DeltaLayer layer{p};
    const u32 row = blockIdx.x, value_head = blockIdx.y - 2 * p.key_heads;
    const RecurrentSequence sequence = p.sequences[p.sequence_of_row[row]];
    const bool is_value = blockIdx.y >= 2 * p.key_heads;
    const u32 first = is_value ? layer.first_value() + value_head * p.value_dim : blockIdx.y * KEY_DIM;
    float* out = p.prepared + u64(row) * layer.width();
    for (u32 channel = first + lane(); channel < first + (is_value ? p.value_dim : KEY_DIM); channel += WARP) {
        float sum = 0.0f;
        for (u32 tap = 0; tap < p.taps; ++tap) {
            const float x = layer.input(sequence, row - sequence.row + tap, channel);
            sum = fmaf(x, p.convolution[tap * layer.channels() + channel], sum);
        }
        out[channel] = silu(sum);
    }
    if (!is_value) {
        __syncwarp();
        const float scale = blockIdx.y < p.key_heads ? 1.0f / sqrtf(float(KEY_DIM)) : 1.0f;
        const float factor = scale / sqrtf(fold_partials(add_squares(0.0f, out + first, KEY_DIM)) + KEY_EPSILON);
        __syncwarp();
        for (u32 at = lane(); at < KEY_DIM; at += WARP) out[first + at] *= factor;
    } else if (lane() == 0) {
        const float* raw = layer.projections(row) + layer.channels();
        const float step = softplus(raw[p.value_heads + value_head] + p.decay_bias[value_head]);
        out[layer.channels() + value_head] = exponential(p.decay_rate[value_head] * step);
        out[layer.channels() + p.value_heads + value_head] = sigmoid(raw[value_head]);
    }
}

// The tokens whose inputs are in shared memory at a time.
constexpr u32 STAGED_TOKENS = 8;

struct alignas(16) StagedTokens {
    // Each token also sums what the next one's key recalls.
    float keys[STAGED_TOKENS + 1][KEY_DIM];
    float queries[STAGED_TOKENS][KEY_DIM];
    float values[STAGED_TOKENS][WARP];
    float decays[STAGED_TOKENS], betas[STAGED_TOKENS];
};

// A block is one warp, which keeps one tile of one sequence's state in registers.
KERNEL(delta_recurrence, DeltaParams, WARP) {
    SHARED(StagedTokens, staged);
    const DeltaLayer layer{p};
    const RecurrentSequence sequence = p.sequences[blockIdx.x];
    const u32 head = blockIdx.y / layer.tiles_per_head(), column = blockIdx.y % layer.tiles_per_head() * WARP + lane();
    const u32 key_head = p.alternating ? head % p.key_heads : head / (p.value_heads / p.key_heads);
    const u32 own = blockIdx.y * KEY_DIM * WARP + lane();
    const auto prepared = [&](u32 token) {
        return p.prepared + u64(sequence.row + lesser(token, sequence.tokens - 1)) * layer.width();
    };

    float state[KEY_DIM], recalled = 0.0f;
    UNROLL for (u32 key = 0; key < KEY_DIM; ++key) state[key] = layer.matrices(sequence.frame)[own + key * WARP];
    NO_UNROLL for (u32 token = 0, save = 0;; ++token) {
        for (; save < sequence.save_count && layer.save_after(sequence, save) == token; ++save) {
            float* saved = layer.matrices(layer.save_to(sequence, save)) + own;
            UNROLL for (u32 key = 0; key < KEY_DIM; ++key) saved[key * WARP] = state[key];
        }
        if (token == sequence.tokens) return;

        const u32 index = token % STAGED_TOKENS;
        if (index == 0) {
            __syncwarp();
            UNROLL for (u32 i = 0; i <= STAGED_TOKENS; ++i) {
                const float* row = prepared(token + i);
                for (u32 key = lane(); key < KEY_DIM; key += WARP) {
                    staged.keys[i][key] = __ldg(row + (p.key_heads + key_head) * KEY_DIM + key);
                    if (i < STAGED_TOKENS) staged.queries[i][key] = __ldg(row + key_head * KEY_DIM + key);
                }
                if (i == STAGED_TOKENS) continue;
                staged.values[i][lane()] = column < p.value_dim ? __ldg(row + layer.first_value() + head * p.value_dim + column) : 0.0f;
                if (lane() == 0) {
                    staged.decays[i] = __ldg(row + layer.channels() + head);
                    staged.betas[i] = __ldg(row + layer.channels() + p.value_heads + head);
                }
            }
            __syncwarp();
        }
        if (token == 0) {
            UNROLL for (u32 key = 0; key < KEY_DIM; ++key) recalled = fmaf(staged.keys[0][key], state[key], recalled);
        }

        const float decay = staged.decays[index];
        const float delta = fmaf(-decay, recalled, staged.values[index][lane()]) * staged.betas[index];
        float sum = 0.0f;
        recalled = 0.0f;
        UNROLL for (u32 key = 0; key < KEY_DIM; ++key) {
            state[key] = fmaf(staged.keys[index][key], delta, state[key] * decay);
            sum = fmaf(staged.queries[index][key], state[key], sum);
            recalled = fmaf(staged.keys[index + 1][key], state[key], recalled);
        }
        if (column < p.value_dim) p.out[(u64(sequence.row + token) * p.value_heads + head) * p.value_dim + column] = sum;
    }
}

// A thread has one column of one sequence's projections. It writes the convolution's history beside
// each saved state, and keeps the draft tokens' projections until it is known which are accepted.
KERNEL(delta_remember, DeltaParams, COLUMN_THREADS) {
    const DeltaLayer layer{p};
    const RecurrentSequence sequence = p.sequences[blockIdx.x];
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= layer.width()) return;
    for (u32 draft = 0; draft < sequence.drafts; ++draft) {
        const float* projections = layer.projections(sequence.row + sequence.tokens - sequence.drafts + draft);
        p.draft_inputs[u64(sequence.first_draft + draft) * layer.width() + column] = projections[column];
    }
    if (column >= layer.channels()) return;
    for (u32 save = 0; save < sequence.save_count; ++save) {
        float* history = layer.history(layer.save_to(sequence, save));
        for (u32 tap = 0; tap < p.taps - 1; ++tap) {
            history[tap * layer.channels() + column] = layer.input(sequence, layer.save_after(sequence, save) + tap, column);
        }
    }
}
