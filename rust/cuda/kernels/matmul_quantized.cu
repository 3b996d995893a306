// Matmul and embedding for the quantized weights of one `FORMAT`.
//
// A run's dot product comes from the tensor cores as an exact integer. Each thread then scales and
// adds its own outputs, run after run, as rust/kernels/src/quantized.rs does.

#include "formats.cuh"
#include "math.cuh"
#include "matmul.cuh"
#ifdef GRID_WORDS
#include "grid_formats.cuh"
#endif

using Format = FORMAT;
constexpr u32 BLOCK_RUNS = Format::WEIGHTS / RUN;

// A thread's share of one run of a panel, for each half of the run.
struct WeightRun {
    Words codes[2];
    Floats scales[2], offsets[2];

    // The `run`th from the start of `blocks`.
    DEVICE WeightRun(const u8* blocks, u32 run, u32 first_row, u32 quarter) {
        const Block block{blocks + run / BLOCK_RUNS * Format::BYTES * PANEL, first_row, quarter};
        UNROLL for (u32 half = 0; half < 2; ++half) {
            codes[half] = Format::codes(block, run % BLOCK_RUNS, half);
            scales[half] = Format::scale(block, run % BLOCK_RUNS, half);
            if constexpr (Format::OFFSET) offsets[half] = Format::offset(block, run % BLOCK_RUNS, half);
        }
    }
};

// A thread's share of one run of 8 tokens: the codes of token g, and the factors of 2t and 2t + 1.
struct InputRun {
    u32 codes[2];
    Floats factors[2];
};

// Adds one run's products with 8 tokens to `sums[token]`.
DEVICE void accumulate(const WeightRun& w, const InputRun& x, Floats (&sums)[2]) {
    // A sum that starts from these bits ends as the float `ROUNDING_BIAS + dot`, since no dot product
    // reaches 2^22. Subtracting that is several times as fast as converting an integer.
    const u32 bias = bits_of(ROUNDING_BIAS);
    UNROLL for (u32 pair = 0; pair < 4; pair += 2) {
        const u32 a[4] = {w.codes[0].at[pair], w.codes[0].at[pair + 1], w.codes[1].at[pair], w.codes[1].at[pair + 1]};
        u32 first[4] = {bias, bias, bias, bias}, second[4] = {bias, bias, bias, bias};
        if constexpr (Format::SPLIT) {
            mma_16(first, a[0], a[1], x.codes[0]);
            mma_16(second, a[2], a[3], x.codes[1]);
        } else {
            mma_32(first, a, x.codes);
        }
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 row = pair + i / 2;
            const float* factors = x.factors[i % 2].at;
            const float dot = from_bits(first[i]) - ROUNDING_BIAS;
            float& sum = sums[i % 2].at[row];
            if constexpr (Format::SPLIT) {
                const float second_dot = from_bits(second[i]) - ROUNDING_BIAS;
                sum = fmaf(fmaf(second_dot, w.scales[1].at[row], dot * w.scales[0].at[row]), factors[0], sum);
            } else {
                sum = fmaf(dot * factors[0], w.scales[0].at[row], sum);
            }
            if constexpr (Format::OFFSET && Format::SPLIT) {
                sum = fmaf(factors[3], w.offsets[1].at[row], fmaf(factors[2], w.offsets[0].at[row], sum));
            } else if constexpr (Format::OFFSET) {
                sum = fmaf(factors[1], w.offsets[0].at[row], sum);
            }
        }
    }
}

// The factors that this format uses, in the fewest bytes.
template <class Load>
DEVICE Floats used_factors(Load load) {
    constexpr int COUNT = !Format::OFFSET ? 1 : Format::SPLIT ? 4 : 2;
    const Vector<u32, COUNT> words = load(Vector<u32, COUNT>{});
    Floats factors = {};
    UNROLL for (int i = 0; i < COUNT; ++i) factors.at[i] = from_bits(words.at[i]);
    return factors;
}

struct QuantizedMath {
    // Eight runs are unrolled: a whole block of any format, whose runs then share their loads.
    static constexpr u32 STAGE_RUNS = 8, STAGE_COLUMNS = STAGE_RUNS * RUN;
    static constexpr u32 RUN_PIECES = sizeof(Int8Run) / 16, STAGE_PIECES = STAGE_RUNS * RUN_PIECES;

    static DEVICE u32 panel_bytes(u32 columns) { return columns / Format::WEIGHTS * Format::BYTES * PANEL; }
    static DEVICE u32 input_bytes(u32 columns) { return columns / RUN * sizeof(Int8Run); }
    static DEVICE float segment_sum(float sum) { return sum; }

    // Multiplies up to a stage of columns. `input(run, group)` counts its runs from `start`.
    template <u32 GROUPS, class Input>
    static DEVICE void multiply_runs(const Job& job, u32 start, u32 end, Input input, ThreadSums<GROUPS>& sums) {
        const u8* blocks = job.weights + panel_bytes(start);
        const auto add_run = [&](u32 run) {
            const WeightRun weights(blocks, run, 4 * quad(), quad_lane());
            UNROLL for (u32 group = 0; group < GROUPS; ++group) accumulate(weights, input(run, group), sums.at[group]);
        };
        if constexpr (Format::UNROLLED_RUNS != 0) {
            static_assert(Format::UNROLLED_RUNS == 0 || BLOCK_RUNS == STAGE_RUNS);
            NO_UNROLL for (u32 first = 0; first < STAGE_RUNS; first += Format::UNROLLED_RUNS) {
                UNROLL for (u32 run = 0; run != Format::UNROLLED_RUNS; ++run) add_run(first + run);
            }
        } else if (BLOCK_RUNS == STAGE_RUNS || end - start == STAGE_COLUMNS) {
            UNROLL for (u32 run = 0; run < STAGE_RUNS; ++run) add_run(run);
        } else {
            NO_UNROLL for (u32 run = 0; run < (end - start) / RUN; ++run) add_run(run);
        }
    }

    static DEVICE void multiply_stage(const Job& job, u32 start, u32 end, Stage stage, u32 first_token, WarpSums& sums) {
        const auto input = [&](u32 run, u32 group) {
            const Stage pieces = stage + run * RUN_PIECES;
            const u32 token = first_token + 8 * group;
            InputRun x;
            UNROLL for (u32 i = 0; i < 2; ++i) {
                x.codes[i] = reinterpret_cast<const u32*>(&pieces[i][token + quad()])[quad_lane()];
                x.factors[i] = used_factors([&](auto words) {
                    return *reinterpret_cast<const decltype(words)*>(&pieces[2][token + 2 * quad_lane() + i]);
                });
            }
            return x;
        };
        multiply_runs(job, start, end, input, sums);
    }

    template <u32 TOKENS>
    static DEVICE void multiply_segment(const Job& job, u32 start, u32 end, float (&out)[TOKENS][PANEL]) {
        constexpr u32 GROUPS = TOKENS / 8;
        // Indexes take half the registers that pointers would.
        const auto first_run = [&](u32 token) { return job.input_row(token) * (job.p.columns / RUN); };
        u32 codes_of[GROUPS], factors_of[GROUPS][2];
        UNROLL for (u32 group = 0; group < GROUPS; ++group) {
            codes_of[group] = first_run(8 * group + quad());
            UNROLL for (u32 i = 0; i < 2; ++i) factors_of[group][i] = first_run(8 * group + 2 * quad_lane() + i);
        }

        ThreadSums<GROUPS> sums = {};
        NO_UNROLL for (u32 column = start; column < end; column += STAGE_COLUMNS) {
            const Int8Run* runs = reinterpret_cast<const Int8Run*>(job.p.x) + column / RUN;
            const auto input = [&](u32 run, u32 group) {
                InputRun x;
                UNROLL for (u32 i = 0; i < 2; ++i) {
                    x.codes[i] = __ldg(&(runs + codes_of[group] + run)->codes[4 * i + quad_lane()]);
                    x.factors[i] = used_factors([&](auto words) {
                        return load_words<sizeof(words) / 4>(&(runs + factors_of[group][i] + run)->factors);
                    });
                }
                return x;
            };
            const u32 ahead = panel_bytes(column) + job.p.prefetch_bytes;
            job.prefetch(ahead, lesser(ahead + panel_bytes(STAGE_COLUMNS), panel_bytes(end)));
            multiply_runs(job, column, lesser(end, column + STAGE_COLUMNS), input, sums);
        }
        UNROLL for (u32 i = 0; i < 2 * GROUPS; ++i) {
            *reinterpret_cast<Floats*>(&out[i / 2 * 8 + 2 * quad_lane() + i % 2][4 * quad()]) = sums.at[i / 2][i % 2];
        }
    }
};

KERNEL(matmul_few, MatmulParams, FEW_WARPS * WARP, 1) { multiply_split<QuantizedMath, FEW_TOKENS, FEW_WARPS>(p); }
KERNEL(matmul_several, MatmulParams, SEVERAL_WARPS * WARP, 1) {
    multiply_split<QuantizedMath, SEVERAL_TOKENS, SEVERAL_WARPS>(p);
}
KERNEL(matmul_tiled, MatmulParams, TILED_THREADS, 1) { multiply_tiled<QuantizedMath>(p); }

// Dequantizes a token's row. Four threads share each run.
KERNEL(embed, EmbedParams, EMBED_THREADS) {
    const u32 token = p.tokens[blockIdx.x], row = token % PANEL;
    const u8* panel = p.table + u64(token / PANEL) * QuantizedMath::panel_bytes(p.columns);
    const auto own = [&](auto rows) {
        return row % 4 == 0 ? rows.at[0] : row % 4 == 1 ? rows.at[1] : row % 4 == 2 ? rows.at[2] : rows.at[3];
    };
    for (u32 run = threadIdx.x / 4; run < p.columns / RUN; run += blockDim.x / 4) {
        const WeightRun weights(panel, run, row / 4 * 4, quad_lane());
        float* out = p.out + u64(blockIdx.x) * p.columns + run * RUN + 4 * quad_lane();
        UNROLL for (u32 i = 0; i < 8; ++i) {
            float weight = own(weights.scales[i / 4]) * signed_byte(own(weights.codes[i / 4]), i % 4);
            if constexpr (Format::OFFSET) weight += own(weights.offsets[i / 4]);
            out[i / 4 * 16 + i % 4] = weight * p.scale;
        }
    }
}
