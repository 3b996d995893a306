// The small operations, which work on each token's row by itself.
//
// All that lie between two matmuls are the steps of one launch, with a barrier after each. A block
// has one row. If every step is elementwise, the host may also divide the columns among blocks.

#include "kv_cells.cuh"

constexpr u32 STAGED_VALUES = 4096;

struct RowScratch {
    float staged[STAGED_VALUES];
    float mean, inverse_rms;
};

DEVICE u32 width_of(const Columns& columns) { return columns.count * columns.len; }

// The start of one run of columns in this block's row.
DEVICE float* run_of(const Columns& columns, u32 run) {
    return columns.data + u64(blockIdx.x) * columns.row_stride + run * columns.stride;
}

DEVICE float& element(const Columns& columns, u32 index) {
    return columns.count == 1 ? run_of(columns, 0)[index] : run_of(columns, index / columns.len)[index % columns.len];
}

// The elements of an elementwise step that this block takes.
struct Share {
    u32 start, end;

    DEVICE Share(const RowParams& p, u32 width) {
        start = blockIdx.y * p.columns_per_block;
        end = lesser(width, start + p.columns_per_block);
    }

    template <class Work>
    DEVICE void for_each(Work work) const {
        for (u32 index = start + threadIdx.x; index < end; index += blockDim.x) work(index);
    }
};

DEVICE float inverse_rms(float partial_squares, u32 len, float epsilon) {
    return 1.0f / sqrtf(fold_partials(partial_squares) / float(len) + epsilon);
}

// Only 16 lanes can add up a row in the CPU's order, so all threads bring it near first, less `shift`.
// The first warp's lanes return their partial sums.
template <class Add>
DEVICE float sum_staged(const float* x, u32 len, float shift, RowScratch& scratch, Add add) {
    float partial = 0.0f;
    for (u32 first = 0; first < len; first += STAGED_VALUES) {
        const u32 count = lesser(STAGED_VALUES, len - first);
        if (first > 0) __syncthreads();
        for (u32 at = threadIdx.x; at < count; at += blockDim.x) scratch.staged[at] = x[first + at] - shift;
        __syncthreads();
        if (warp() == 0) partial = add(partial, count);
    }
    return partial;
}

// Leaves in `scratch` the inverse of the root mean square of `x - shift`.
DEVICE void find_inverse_rms(const float* x, u32 len, float shift, float epsilon, RowScratch& scratch) {
    const float partial = sum_staged(x, len, shift, scratch, [&](float sum, u32 count) { return add_squares(sum, scratch.staged, count); });
    if (warp() == 0) {
        const float scale = inverse_rms(partial, len, epsilon);
        if (lane() == 0) scratch.inverse_rms = scale;
    }
    __syncthreads();
}

DEVICE void run(const LayerNormStep& step, RowScratch& scratch) {
    const float* x = run_of(step.x, 0);
    float* out = run_of(step.out, 0);
    const float partial = sum_staged(x, step.x.len, 0.0f, scratch, [&](float sum, u32 count) {
        for (u32 at = lane() % PARTIALS; at < count; at += PARTIALS) sum += scratch.staged[at];
        return sum;
    });
    if (warp() == 0) {
        const float mean = fold_partials(partial) / float(step.x.len);
        if (lane() == 0) scratch.mean = mean;
    }
    __syncthreads();
    find_inverse_rms(x, step.x.len, scratch.mean, step.epsilon, scratch);
    for (u32 at = threadIdx.x; at < step.x.len; at += blockDim.x) {
        out[at] = fmaf((x[at] - scratch.mean) * scratch.inverse_rms, step.weight[at], step.bias[at]);
    }
}

DEVICE void run(const NormStep& step, RowScratch& scratch) {
    const float* x = run_of(step.x, 0);
    float* out = run_of(step.out, 0);
    find_inverse_rms(x, step.x.len, 0.0f, step.epsilon, scratch);
    for (u32 at = threadIdx.x; at < step.x.len; at += blockDim.x) {
        const float normed = x[at] * scratch.inverse_rms * step.weight[at];
        out[at] = step.adds ? out[at] + normed : normed;
    }
}

// Half a warp takes each head.
DEVICE void run(const HeadNormStep& step) {
    for (u32 first = 2 * warp(); first < step.x.count; first += 2 * warps()) {
        const u32 head = first + lane() / PARTIALS, len = head < step.x.count ? step.x.len : 0;
        float* x = run_of(step.x, lesser(head, step.x.count - 1));
        const float scale = inverse_rms(add_squares(0.0f, x, len), step.x.len, step.epsilon);
        for (u32 at = lane() % PARTIALS; at < len; at += PARTIALS) x[at] = x[at] * scale * step.weight[at];
    }
}

DEVICE void run(const RopeStep& step) {
    const u32 pairs = step.x.len / 2;
    const float* cos_sin = step.cos_sin + u64(blockIdx.x) * step.x.len;
    for (u32 index = threadIdx.x; index < step.x.count * pairs; index += blockDim.x) {
        rotate_pair(run_of(step.x, index / pairs), cos_sin, index % pairs, pairs, step.adjacent);
    }
}

DEVICE void run(const StoreKvStep& step) {
    const u32 place = step.places[blockIdx.x], units = units_of(step.layout);
    u8* layer = step.layer + place / PAGE_TOKENS * step.page_bytes;
    for (u32 index = threadIdx.x; index < step.kv.count * units; index += blockDim.x) {
        const u32 part = index / units;
        Cells::of(step.layout, layer, part, place % PAGE_TOKENS).write(step.layout, run_of(step.kv, part), index % units);
    }
}

DEVICE void run(const RowParams& p, const CopyStep& step) {
    Share(p, width_of(step.out)).for_each([&](u32 index) {
        float &out = element(step.out, index), x = element(step.x, index);
        out = step.adds ? out + x : x;
    });
}

DEVICE float activated(float x, u32 activation) {
    return activation == SILU ? silu(x) : activation == GELU ? gelu(x) : activation == SIGMOID ? sigmoid(x) : exact_gelu(x);
}

DEVICE void run(const RowParams& p, const GateStep& step) {
    Share(p, width_of(step.out)).for_each([&](u32 index) {
        element(step.out, index) = element(step.x, index) * activated(element(step.gates, index), step.activation);
    });
}

DEVICE void run(const RowParams& p, const ActivateStep& step) {
    Share(p, width_of(step.x)).for_each([&](u32 index) { element(step.x, index) = activated(element(step.x, index), step.activation); });
}

DEVICE void run(const RowParams& p, const ClampedGateStep& step) {
    const auto capped = [&](float x) { return x > step.limit ? step.limit : x; };
    Share(p, width_of(step.out)).for_each([&](u32 index) {
        const float gate = capped(element(step.gates, index)), x = 1.0f - capped(-capped(element(step.x, index)));
        element(step.out, index) = x * (gate / (1.0f + exponential(-step.alpha * gate)));
    });
}

DEVICE void run(const RowParams& p, const HeadGateStep& step) {
    Share(p, width_of(step.x)).for_each([&](u32 index) { element(step.x, index) *= sigmoid(element(step.gates, index / step.x.len)); });
}

DEVICE void run(const RowParams& p, const ScaleStep& step) {
    Share(p, width_of(step.x)).for_each([&](u32 index) { element(step.x, index) *= step.factor; });
}

DEVICE void run(const RowParams& p, const SoftCapStep& step) {
    Share(p, width_of(step.x)).for_each([&](u32 index) {
        float& x = element(step.x, index);
        x = step.cap * hyperbolic_tangent(x / step.cap);
    });
}

// Merges the partial results of a row whose attention was split over spans. Each has its values,
// then its greatest score, and then the sum of its weights.
DEVICE void run(const RowParams& p, const MergeSpansStep& step) {
    const SplitRow row = step.rows[blockIdx.x];
    if (row.spans == 0) return;
    const u32 dim = step.out.len, heads = step.out.count;
    Share(p, width_of(step.out)).for_each([&](u32 index) {
        const float* partial = step.partials + (u64(row.first_slot) * heads + index / dim) * (dim + 2);
        float total = partial[index % dim], maximum = partial[dim], sum = partial[dim + 1];
        for (u32 span = 1; span < row.spans; ++span) {
            partial += u64(row.slot_stride) * heads * (dim + 2);
            const Rescaling rescaling = Rescaling::between(maximum, partial[dim]);
            total = rescaling.merge(total, partial[index % dim]);
            sum = rescaling.merge(sum, partial[dim + 1]);
            maximum = greater(maximum, partial[dim]);
        }
        element(step.out, index) = total * softmax_factor(maximum, sum, step.sinks, index / dim);
    });
}

// Adds a token's experts in the order in which it chose them.
DEVICE void run(const RowParams& p, const CombineExpertsStep& step) {
    const float* weights = step.weights + blockIdx.x * step.results.count;
    Share(p, width_of(step.out)).for_each([&](u32 index) {
        float &out = element(step.out, index), sum = step.adds ? out : 0.0f;
        for (u32 choice = 0; choice < step.results.count; ++choice) {
            sum = fmaf(run_of(step.results, choice)[index], weights[choice], sum);
        }
        out = sum;
    });
}

// Rounds to 8 bits, as rust/kernels/src/activations.rs does. Eight lanes take each run of 32.
DEVICE void run(const RowParams& p, const QuantizeStep& step) {
    const Share share(p, width_of(step.x));
    Int8Run* runs = reinterpret_cast<Int8Run*>(step.out) + u64(blockIdx.x) * (width_of(step.x) / RUN);
    for (u32 first = share.start + 4 * WARP * warp(); first < share.end; first += 4 * blockDim.x) {
        const u32 index = first + 4 * lane();
        float x[4] = {};
        u32 largest = 0;
        if (index < share.end) {
            const float* values = &element(step.x, index);
            UNROLL for (u32 i = 0; i < 4; ++i) x[i] = values[i];
        }
        // Comparing bits orders magnitudes correctly, and lets a NaN win and reach the output.
        UNROLL for (const float value : x) largest = greater(largest, bits_of(value) & 0x7fffffff);
        const float scale = from_bits(max_of_lanes<8>(largest)) / 127.0f;
        const float inverse = scale < SMALLEST_NORMAL ? 0.0f : 1.0f / scale;
        u32 codes = 0, sum = 0;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 code = round_scaled(x[i], inverse) - bits_of(ROUNDING_BIAS);
            codes |= (code & 255) << 8 * i, sum += code;
        }
        const u32 own_half = sum_of_lanes<4>(sum), other_half = __shfl_xor_sync(WHOLE_WARP, own_half, 4);
        if (index >= share.end) continue;
        runs[index / RUN].codes[lane() % 8] = codes;
        if (lane() % 8 == 0) {
            const float all = float(int(own_half + other_half));
            runs[index / RUN].factors = {{scale, scale * all, scale * float(int(own_half)), scale * float(int(other_half))}};
        }
    }
}

// An input of BF16 weights, scaled and rounded as in rust/kernels/src/bf16.rs.
DEVICE float round_to_bf16(float x) {
    const u32 bits = bits_of(x * 0x1p48f);
    const u32 rounded = x != x ? bits : bits + 0x7fff + (bits >> 16 & 1);
    return fabsf(x) < 0x1p-32f ? 0.0f : from_bits(rounded & 0xffff0000);
}

// Makes each run of columns a row of a dense matmul's input, padded with zeros to 16 bytes.
DEVICE void run(const RowParams& p, const AlignStep& step) {
    const u32 len = step.x.len, padded = div_ceil(len, 4) * 4;
    Share(p, width_of(step.x)).for_each([&](u32 index) {
        float* out = step.out + (u64(blockIdx.x) * step.x.count + index / len) * padded;
        const float x = element(step.x, index);
        out[index % len] = step.to_bf16 ? round_to_bf16(x) : x;
        if (index % len == 0) {
            for (u32 at = len; at < padded; ++at) out[at] = 0.0f;
        }
    });
}

template <class Fields>
DEVICE const Fields& fields_of(const RowStep& step) {
    static_assert(sizeof(Fields) <= sizeof(step.fields));
    return *reinterpret_cast<const Fields*>(step.fields);
}

KERNEL(row_steps, RowParams, MAX_ROW_THREADS) {
    SHARED(RowScratch, scratch);
    NO_UNROLL for (u32 index = 0; index < p.count; ++index) {
        if (index > 0) __syncthreads();
        const RowStep& step = p.steps[index];
        switch (step.kind) {
            case NORM: run(fields_of<NormStep>(step), scratch); break;
            case LAYER_NORM: run(fields_of<LayerNormStep>(step), scratch); break;
            case HEAD_NORM: run(fields_of<HeadNormStep>(step)); break;
            case ROPE: run(fields_of<RopeStep>(step)); break;
            case STORE_KV: run(fields_of<StoreKvStep>(step)); break;
            case COPY: run(p, fields_of<CopyStep>(step)); break;
            case GATE: run(p, fields_of<GateStep>(step)); break;
            case ACTIVATE: run(p, fields_of<ActivateStep>(step)); break;
            case CLAMPED_GATE: run(p, fields_of<ClampedGateStep>(step)); break;
            case HEAD_GATE: run(p, fields_of<HeadGateStep>(step)); break;
            case SCALE: run(p, fields_of<ScaleStep>(step)); break;
            case SOFT_CAP: run(p, fields_of<SoftCapStep>(step)); break;
            case MERGE_SPANS: run(p, fields_of<MergeSpansStep>(step)); break;
            case COMBINE_EXPERTS: run(p, fields_of<CombineExpertsStep>(step)); break;
            case QUANTIZE: run(p, fields_of<QuantizeStep>(step)); break;
            case ALIGN: run(p, fields_of<AlignStep>(step)); break;
        }
    }
}

// Moves the rows that go on to the start of their slot. A thread has one column, and takes the rows
// in order, since one may be written where another has yet to be read.
KERNEL(keep_rows, KeepRowsParams, COLUMN_THREADS) {
    const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= p.width) return;
    for (u32 row = 0; row < p.rows; ++row) {
        p.slot[u64(row) * p.width + column] = p.slot[u64(p.sources[row]) * p.width + column];
    }
}
