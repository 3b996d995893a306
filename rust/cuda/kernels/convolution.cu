// The gated short convolution, as in rust/kernels/src/convolution.rs. Two kernels run in order: the
// convolution, and the update of the state. In both a thread has one channel.

#include "common.cuh"

struct ConvolutionChannel {
    const ConvolutionParams& p;
    u32 channel;

    // A row has the input gate, the output gate and the values.
    DEVICE float projection(u32 row, u32 part) const { return p.input[u64(row) * p.input_stride + part * p.channels + channel]; }
    DEVICE float& kept(u32 frame, u32 index) const {
        return reinterpret_cast<float*>(p.layer + frame * p.page_bytes)[index * p.channels + channel];
    }

    // The convolution's input at some `index`, where the sequence's first token comes after its state.
    DEVICE float input(const RecurrentSequence& sequence, u32 index) const {
        if (index < p.taps - 1) return kept(sequence.frame, index);
        const u32 row = sequence.row + index - (p.taps - 1);
        return projection(row, 0) * projection(row, 2);
    }
};

KERNEL(convolve, ConvolutionParams, COLUMN_THREADS) {
    const u32 row = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= p.channels) return;
    const ConvolutionChannel own{p, channel};
    const RecurrentSequence sequence = p.sequences[p.sequence_of_row[row]];
    float sum = p.bias[channel];
    for (u32 tap = 0; tap < p.taps; ++tap) {
        sum = fmaf(own.input(sequence, row - sequence.row + tap), p.weights[tap * p.channels + channel], sum);
    }
    p.out[u64(row) * p.channels + channel] = sum * own.projection(row, 1);
}

// Writes the state to each checkpoint's frame and last to the sequence's own, and keeps the draft
// tokens' projections until it is known which are accepted.
KERNEL(convolution_remember, ConvolutionParams, COLUMN_THREADS) {
    const u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= p.channels) return;
    const ConvolutionChannel own{p, channel};
    const RecurrentSequence sequence = p.sequences[blockIdx.x];
    for (u32 draft = 0; draft < sequence.drafts; ++draft) {
        const u32 row = sequence.row + sequence.tokens - sequence.drafts + draft;
        float* saved = p.draft_inputs + u64(sequence.first_draft + draft) * 3 * p.channels + channel;
        UNROLL for (u32 part = 0; part < 3; ++part) saved[part * p.channels] = own.projection(row, part);
    }
    for (u32 save = 0; save < sequence.save_count; ++save) {
        const u32 tokens = p.words[sequence.saves + 2 * save], frame = p.words[sequence.saves + 2 * save + 1];
        for (u32 index = 0; index < p.taps - 1; ++index) own.kept(frame, index) = own.input(sequence, tokens + index);
    }
}
