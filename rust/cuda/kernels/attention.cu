// Causal attention over a paged cache, with the arithmetic of rust/kernels/src/attention.
//
// A block has a tile of up to TILE_QUERIES queries (tokens times heads) that share a KV head. For a
// prompt it walks all their spans of 256 positions. In decoding each span is a block of its own,
// whose partial result a later step merges (flash decoding). A span takes three phases:
//
//   1. Each warp scores one page of keys.
//   2. Half a warp takes the softmax of each query, and rounds its weights.
//   3. Each warp multiplies all the weights by some dimensions of the values.
//
// Both matmuls are in 16-bit integers, which the tensor cores do exactly as four of 8 bits.

#include "attention_page.cuh"

constexpr u32 SPAN_PAGES = SPAN / PAGE_TOKENS;
static_assert(ATTENTION_THREADS == SPAN_PAGES * WARP);
// A tensor-core fragment has 16 queries.
constexpr u32 FRAGMENTS = TILE_QUERIES / 16;
constexpr u32 PADDED_DIM = (HEAD_DIM + 31) / 32 * 32;
constexpr u32 WARP_CHUNKS = (CHUNKS + SPAN_PAGES - 1) / SPAN_PAGES;

// A query's 16-bit integers. The padding puts the rows of a fragment in different banks.
template <u32 LEN, u32 BYTES = 2 * LEN>
struct alignas(16) Int16Row {
    u8 high[LEN], low[LEN], padding[BYTES - 2 * LEN + 16];

    DEVICE void set(u32 index, u32 code) { high[index] = u8(code >> 8), low[index] = u8(code); }
};

// One query's scores for a span, and then in their place its rounded weights.
union SpanRow {
    float scores[SPAN];
    Int16Row<SPAN, 4 * SPAN> weights;
};

// What a span does to a query's totals.
enum class Effect : u32 { Nothing, Start, Merge };

// One query's state in the online softmax.
struct QueryState {
    // What one step of the rounded query stands for.
    float query_step;
    float maximum, sum;
    // Of the latest span:
    Effect effect;
    Rescaling rescaling;
    float weight_step;
};

struct alignas(16) Workspace {
    float key_scales[SPAN], value_scales[SPAN];
    Int16Row<PADDED_DIM> queries[TILE_QUERIES];
    SpanRow rows[TILE_QUERIES];
    QueryState states[TILE_QUERIES];
    HeadPage pages[SPAN_PAGES];
};

// Positions, counted from the start of a span.
struct Visible {
    u32 start, end;

    DEVICE bool has(u32 position) const { return start <= position && position < end; }
    DEVICE bool has_page(u32 page) const { return start / PAGE_TOKENS <= page && page * PAGE_TOKENS < end; }
};

// A block's queries, which are ordered `[token][head]`.
struct Queries {
    const AttentionParams& p;
    AttentionTile tile;

    DEVICE u32 count() const { return tile.tokens * p.tile_heads; }
    DEVICE u32 token(u32 query) const { return query / p.tile_heads; }
    DEVICE u32 head(u32 query) const { return blockIdx.y * p.tile_heads + query % p.tile_heads; }
    DEVICE u32 first_seen(u32 token) const { return saturating_sub(tile.position + token + 1, p.window); }

    // What any of the tokens from `first` to `last` attends to.
    DEVICE Visible visible(u32 span, u32 first, u32 last) const {
        const auto within = [&](u32 position) { return lesser(saturating_sub(position, span * SPAN), SPAN); };
        return {within(first_seen(first)), within(tile.position + last + 1)};
    }
};

// The fragment of 16 rows and 32 columns that starts at `column` of `row_of(0)`.
template <class RowOf>
DEVICE Int16Fragment<4> load_fragment(RowOf row_of, u32 column) {
    Int16Fragment<4> fragment;
    UNROLL for (u32 word = 0; word < 4; ++word) {
        const auto& row = row_of(quad() + word % 2 * 8);
        const u32 at = column + word / 2 * 16 + 4 * quad_lane();
        fragment.high[word] = *reinterpret_cast<const u32*>(&row.high[at]);
        fragment.low[word] = *reinterpret_cast<const u32*>(&row.low[at]);
    }
    return fragment;
}

// What one step of an integer stands for, when so many `terms` with this sum of magnitudes and this
// largest one are rounded.
DEVICE float step_for(u32 terms, float sum, float largest) {
    return greater(sum / (float(1 << (31 - MAGNITUDE_BITS)) - float(terms)), largest / 32767.0f);
}

// A warp takes each query.
DEVICE void round_queries(const Queries& queries, Workspace& shared) {
    const AttentionParams& p = queries.p;
    for (u32 query = warp(); query < queries.count(); query += SPAN_PAGES) {
        const u64 row = queries.tile.row + queries.token(query);
        const float* values = p.queries + row * p.query_stride + queries.head(query) * HEAD_DIM;
        float x[PADDED_DIM / WARP];
        u32 largest_bits = 0, sum = 0;
        UNROLL for (u32 i = 0; i < PADDED_DIM / WARP; ++i) {
            x[i] = i * WARP + lane() < HEAD_DIM ? values[i * WARP + lane()] : 0.0f;
            largest_bits = greater(largest_bits, bits_of(x[i]) & 0x7fffffff);
        }
        const float largest = greater(from_bits(max_of_lanes<WARP>(largest_bits)), 1e-20f);
        const float finest = 32767.0f / largest;
        UNROLL for (const float value : x) sum += round_scaled(fabsf(value), finest) & 0xffff;
        const float step = step_for(HEAD_DIM, float(sum_of_lanes<WARP>(sum) + HEAD_DIM) / finest, largest);
        const float factor = copysignf(1.0f, p.scale) / step;
        UNROLL for (u32 i = 0; i < PADDED_DIM / WARP; ++i) shared.queries[query].set(i * WARP + lane(), round_scaled(x[i], factor));
        if (lane() == 0) {
            shared.states[query].query_step = greater(step * fabsf(p.scale), 1e-30f);
            shared.states[query].effect = Effect::Nothing;
        }
    }
}

// Phase 1, for this warp's page.
DEVICE void score_page(u32 queries, HeadPage page, Workspace& shared) {
    const u32 first = warp() * PAGE_TOKENS;
    page.find_key_scales(shared.key_scales + first);
    page.find_value_scales(shared.value_scales + first);
    __syncwarp();
    const Floats* scales = reinterpret_cast<const Floats*>(shared.key_scales + first);

    u32 dots[FRAGMENTS][4][4] = {};
    NO_UNROLL for (u32 dim = 0; dim < PADDED_DIM; dim += 32) {
        Int16Fragment<2> keys[4];
        page.round_keys(dim, scales[quad()], keys);
        UNROLL for (u32 f = 0; f < FRAGMENTS; ++f) {
            if (16 * f >= queries) continue;
            const auto rounded = load_fragment([&](u32 row) -> auto& { return shared.queries[16 * f + row]; }, dim);
            UNROLL for (u32 i = 0; i < 4; ++i) mma_int16(dots[f][i], rounded, keys[i]);
        }
    }
    UNROLL for (u32 f = 0; f < FRAGMENTS; ++f) {
        UNROLL for (u32 element = 0; element < 4; ++element) {
            const u32 query = 16 * f + element / 2 * 8 + quad(), column = 2 * quad_lane() + element % 2;
            if (query >= queries) continue;
            Floats scores = scales[column];
            UNROLL for (u32 i = 0; i < 4; ++i) scores.at[i] *= float(int(dots[f][i][element]));
            *reinterpret_cast<Floats*>(&shared.rows[query].scores[first + 4 * column]) = scores;
        }
    }
}

// `2^(x * factor)`, or 0 below 2^-60.
DEVICE float power_of_two(float x, float factor) {
    const float shifted = fmaf(x, factor, ROUNDING_BIAS), fraction = fmaf(x, factor, ROUNDING_BIAS - shifted);
    const float coefficients[] = {0.055906467f, 0.24024099f, 0.6931242f, 1.0f};
    float power = 0.009582856f;
    UNROLL for (const float coefficient : coefficients) power = fmaf(power, fraction, coefficient);
    // A GPU's NaN has low bits, which as an exponent would make the result finite.
    const u32 exponent = shifted == shifted ? bits_of(shifted) << 23 : 0;
    return shifted < ROUNDING_BIAS - 60.0f ? 0.0f : from_bits(bits_of(power) + exponent);
}

// Phase 2. Lane i of half a warp has positions i and i + 16 of each page, which on the CPU add to
// partial sum i.
DEVICE void softmax(const Queries& queries, u32 span, Workspace& shared) {
    constexpr u32 OWN = SPAN / PARTIALS;
    const auto position = [](u32 i) { return i * PARTIALS + lane() % PARTIALS; };
    for (u32 first = 2 * warp(); first < queries.count(); first += 2 * SPAN_PAGES) {
        const u32 query = lesser(first + lane() / PARTIALS, queries.count() - 1), token = queries.token(query);
        const bool is_own = first + lane() / PARTIALS < queries.count();
        const Visible visible = queries.visible(span, token, token);
        SpanRow& row = shared.rows[query];
        QueryState& state = shared.states[query];

        float x[OWN], maximum = -infinity();
        UNROLL for (u32 i = 0; i < OWN; ++i) {
            x[i] = visible.has(position(i)) ? row.scores[position(i)] : -infinity();
            maximum = greater(maximum, x[i]);
        }
        maximum = max_of_lanes<PARTIALS>(maximum);

        const float factor_of_scores = state.query_step * LOG2_E;
        float sum = 0.0f, scaled_sum = 0.0f, largest = 0.0f;
        UNROLL for (u32 i = 0; i < OWN; i += 2) {
            float weights[2];
            UNROLL for (u32 j = 0; j < 2; ++j) {
                // A masked position's weight is exactly 0, but its scale may be anything.
                const float scale = shared.value_scales[position(i + j)];
                weights[j] = power_of_two(x[i + j] - maximum, factor_of_scores);
                x[i + j] = weights[j] * (visible.has(position(i + j)) ? scale : 0.0f);
                largest = greater(largest, x[i + j]);
            }
            sum += weights[0] + weights[1];
            scaled_sum += x[i] + x[i + 1];
        }
        sum = sum_of_lanes<PARTIALS>(sum);
        const float step = step_for(SPAN, sum_of_lanes<PARTIALS>(scaled_sum), max_of_lanes<PARTIALS>(largest));
        maximum *= state.query_step;
        __syncwarp();
        if (!is_own) continue;

        const float factor = 1.0f / step;
        UNROLL for (u32 i = 0; i < OWN; ++i) row.weights.set(position(i), round_scaled(x[i], factor));
        if (lane() % PARTIALS != 0) continue;
        state.weight_step = step;
        if (visible.start >= visible.end) {
            state.effect = Effect::Nothing;
        } else if (span == queries.tile.first_span || queries.first_seen(token) >= span * SPAN) {
            state.effect = Effect::Start, state.maximum = maximum, state.sum = sum;
        } else {
            state.effect = Effect::Merge, state.rescaling = Rescaling::between(state.maximum, maximum);
            state.maximum = greater(state.maximum, maximum), state.sum = state.rescaling.merge(state.sum, sum);
        }
    }
}

// A thread's weighted sums of values: `[chunk][8 queries]`, for query g and dimensions 4t to 4t + 3.
using Totals = Floats[WARP_CHUNKS][2 * FRAGMENTS];

// Phase 3.
DEVICE void add_values(u32 queries, Visible visible, const Workspace& shared, Totals& totals) {
    UNROLL for (u32 c = 0; c < WARP_CHUNKS; ++c) {
        const u32 chunk = c * SPAN_PAGES + warp();
        if (chunk >= CHUNKS) continue;
        u32 dots[FRAGMENTS][2][4] = {};
        NO_UNROLL for (u32 page = visible.start / PAGE_TOKENS; page * PAGE_TOKENS < visible.end; ++page) {
            Int16Fragment<2> values[2];
            shared.pages[page].round_values(chunk, shared.value_scales + page * PAGE_TOKENS, values);
            UNROLL for (u32 f = 0; f < FRAGMENTS; ++f) {
                if (16 * f >= queries) continue;
                const auto row_of = [&](u32 row) -> auto& { return shared.rows[16 * f + row].weights; };
                const Int16Fragment<4> weights = load_fragment(row_of, page * PAGE_TOKENS);
                UNROLL for (u32 i = 0; i < 2; ++i) mma_int16(dots[f][i], weights, values[i]);
            }
        }
        UNROLL for (u32 eighth = 0; eighth < 2 * FRAGMENTS; ++eighth) {
            if (8 * eighth + quad() >= queries) continue;
            const QueryState state = shared.states[8 * eighth + quad()];
            UNROLL for (u32 dim = 0; dim < 4; ++dim) {
                const float value = float(int(dots[eighth / 2][dim % 2][eighth % 2 * 2 + dim / 2])) * state.weight_step;
                float& total = totals[c][eighth].at[dim];
                if (state.effect == Effect::Start) total = value;
                if (state.effect == Effect::Merge) total = state.rescaling.merge(total, value);
            }
        }
    }
}

// Writes each query's result, or for a tile that is split its partial result.
DEVICE void write_results(const Queries& queries, const Workspace& shared, const Totals& totals) {
    const AttentionParams& p = queries.p;
    const AttentionTile& tile = queries.tile;
    UNROLL for (u32 eighth = 0; eighth < 2 * FRAGMENTS; ++eighth) {
        const u32 query = 8 * eighth + quad();
        if (query >= queries.count()) continue;
        const QueryState state = shared.states[query];
        const bool is_split = tile.slot != NONE;
        if (is_split && state.effect == Effect::Nothing) continue;
        const u64 index = u64((is_split ? tile.slot : tile.row) + queries.token(query)) * p.heads + queries.head(query);
        float* out = is_split ? p.partials + index * (VALUE_DIM + 2) : p.out + index * VALUE_DIM;
        const float factor = is_split ? 1.0f : softmax_factor(state.maximum, state.sum, p.sinks, queries.head(query));
        UNROLL for (u32 i = 0; i < 4 * WARP_CHUNKS; ++i) {
            const u32 dim = (i / 4 * SPAN_PAGES + warp()) * CHUNK + 4 * quad_lane() + i % 4;
            if (dim < VALUE_DIM) out[dim] = totals[i / 4][eighth].at[i % 4] * factor;
        }
        if (is_split && warp() == 0 && quad_lane() == 0) out[VALUE_DIM] = state.maximum, out[VALUE_DIM + 1] = state.sum;
    }
}

KERNEL(attention, AttentionParams, ATTENTION_THREADS) {
    SHARED(Workspace, shared);
    const Queries queries{p, p.tiles[blockIdx.x]};
    const AttentionTile& tile = queries.tile;
    if (tile.tokens == 0) return;
    const u32 kv_head = queries.head(0) / p.heads_per_kv_head;
    round_queries(queries, shared);

    Totals totals = {};
    for (u32 index = 0; index < tile.spans; ++index) {
        const u32 span = tile.first_span + index;
        const Visible visible = queries.visible(span, 0, tile.tokens - 1);
        __syncthreads();
        if (visible.has_page(warp())) {
            const u8* layer = p.layer + p.words[tile.frames + index * SPAN_PAGES + warp()] * p.page_bytes;
            const HeadPage page{reinterpret_cast<const u16*>(layer) + kv_head * (KEY_CELLS + ROW_CELLS) * PAGE_TOKENS};
            if (lane() == 0) shared.pages[warp()] = page;
            score_page(queries.count(), page, shared);
        }
        __syncthreads();
        softmax(queries, span, shared);
        __syncthreads();
        add_values(queries.count(), visible, shared, totals);
    }
    write_results(queries, shared, totals);
}
