//! The kernels' arguments, and the constants that the kernels and the host have in common. The
//! kernels include all of this as `params.cuh`.

use rushlight_kernels::{DeltaShape, Linear};

use crate::abi::{Ptr, shared_with_kernels};

shared_with_kernels! {
    const WARP = 32;
    /// An index or an offset that is absent.
    const NONE = u32::MAX as usize;

    /// These decide the layout of weights and pages, or the order of sums, and so are the CPU's.
    const PANEL = Linear::PANEL;
    const RUN = rushlight_kernels::RUN;
    const SEGMENT = rushlight_kernels::SEGMENT;
    const SPAN = rushlight_kernels::SPAN;
    const PAGE_TOKENS = rushlight_kernels::PAGE_TOKENS;
    const DELTA_TILE_COLUMNS = DeltaShape::TILE_COLUMNS;

    /// The bytes of a run of activations that are rounded to 8 bits.
    const INT8_RUN_BYTES = RUN + 16;
    /// The tokens of a block in each matmul kernel. One tensor-core fragment has 8.
    const FEW_TOKENS = 8;
    const SEVERAL_TOKENS = 32;
    const TILED_TOKENS = 64;
    /// The most warps among which the first two divide a panel's segments. More would leave each
    /// thread too few registers.
    const FEW_WARPS = 12;
    const SEVERAL_WARPS = 8;
    /// The panels of a block in the third.
    const TILED_PANELS = 4;

    const ATTENTION_THREADS = SPAN / PAGE_TOKENS * WARP;
    const COLUMN_THREADS = 256;
    const EMBED_THREADS = 512;
    const MAX_ROW_THREADS = 1024;
    const SHIFT_THREADS = 128;
    const SORT_THREADS = 256;
    const TOP_THREADS = 256;

    /// The classes into which `top_logits.cu` divides a vocabulary.
    const TOKEN_CLASSES = 4096;
    /// The most candidates that are downloaded for a row of logits.
    const MAX_CANDIDATES = 512;
    /// These two are bounded by 48 KiB of shared memory.
    const MAX_EXPERTS = 2048;
    const MAX_HEAD_DIM = 768;

    /// The values of `GateStep::activation`.
    const SILU = 0;
    const GELU = 1;
    const SIGMOID = 2;
    const EXACT_GELU = 3;

    /// The kinds of `RowStep`.
    const NORM = 0;
    const HEAD_NORM = 1;
    const ROPE = 2;
    const STORE_KV = 3;
    const COPY = 4;
    const GATE = 5;
    const SCALE = 6;
    const SOFT_CAP = 7;
    const MERGE_SPANS = 8;
    const COMBINE_EXPERTS = 9;
    const QUANTIZE = 10;
    const ALIGN = 11;
    const CLAMPED_GATE = 12;
    const HEAD_GATE = 13;
    const LAYER_NORM = 14;
    const ACTIVATE = 15;
    ---
    /// One of the matrices whose results lie side by side. An unused one has no rows.
    struct MatrixPart {
        weights: Ptr<u8>,
        bias: Ptr<f32>,
        rows: u32,
        /// Where its results start in a row of the output.
        column: u32,
    }
    /// Some input rows that meet the same matrices: those of one head or one expert, the `group`.
    struct RowTile {
        group: u32,
        first: u32,
        count: u32,
    }
    struct MatmulParams {
        parts: [MatrixPart; 4],
        /// The input, from a `QuantizeStep` or an `AlignStep`.
        x: Ptr<u8>,
        out: Ptr<f32>,
        /// For experts, each block's rows. Otherwise the `tokens` are cut into tiles in order.
        tiles: Ptr<RowTile>,
        /// The output row of each index in those tiles, if it isn't the index itself.
        order: Ptr<u32>,
        /// The distance from one group's matrix to the next group's.
        group_bytes: u64,
        tokens: u32,
        columns: u32,
        out_stride: u32,
        /// The consecutive output rows that have the same input: a token's choices of experts.
        outputs_per_input: u32,
        /// How far ahead of its loads a warp of the split kernels prefetches its weights.
        prefetch_bytes: u32,
        adds: bool,
    }
    struct EmbedParams {
        table: Ptr<u8>,
        tokens: Ptr<u32>,
        out: Ptr<f32>,
        columns: u32,
        scale: f32,
    }

    /// In each row, `count` runs of `len` values that begin `stride` apart.
    struct Columns {
        data: Ptr<f32>,
        row_stride: u32,
        len: u32,
        count: u32,
        stride: u32,
    }
    /// The shape of one layer of a page, in cells of 16 bits.
    struct KvLayout {
        heads: u32,
        dim: u32,
        /// Of a transposed key. It is 0 in a latent cache.
        key_cells: u32,
        row_cells: u32,
        is_quantized: bool,
    }
    /// Where a row's partial results of attention are. With no `spans` it has none to merge.
    struct SplitRow {
        first_slot: u32,
        slot_stride: u32,
        spans: u32,
    }
    struct NormStep {
        x: Columns,
        out: Columns,
        weight: Ptr<f32>,
        epsilon: f32,
        adds: bool,
    }
    struct LayerNormStep {
        x: Columns,
        out: Columns,
        weight: Ptr<f32>,
        bias: Ptr<f32>,
        epsilon: f32,
    }
    struct HeadNormStep {
        x: Columns,
        weight: Ptr<f32>,
        epsilon: f32,
    }
    struct RopeStep {
        x: Columns,
        cos_sin: Ptr<f32>,
        adjacent: bool,
    }
    struct StoreKvStep {
        kv: Columns,
        /// The layer in frame 0.
        layer: Ptr<u8>,
        page_bytes: u64,
        /// For each row, `frame * PAGE_TOKENS + slot`.
        places: Ptr<u32>,
        layout: KvLayout,
    }
    struct CopyStep {
        x: Columns,
        out: Columns,
        adds: bool,
    }
    /// `out = x * activation(gates)`
    struct GateStep {
        gates: Columns,
        x: Columns,
        out: Columns,
        activation: u32,
    }
    /// `x = activation(x)`
    struct ActivateStep {
        x: Columns,
        activation: u32,
    }
    /// A `GateStep` for `Activation::ClampedSwish`.
    struct ClampedGateStep {
        gates: Columns,
        x: Columns,
        out: Columns,
        alpha: f32,
        limit: f32,
    }
    /// Each run of `x` is multiplied by the sigmoid of one of the `gates`.
    struct HeadGateStep {
        gates: Columns,
        x: Columns,
    }
    struct ScaleStep {
        x: Columns,
        factor: f32,
    }
    struct SoftCapStep {
        x: Columns,
        cap: f32,
    }
    struct MergeSpansStep {
        out: Columns,
        partials: Ptr<f32>,
        rows: Ptr<SplitRow>,
        sinks: Ptr<f32>,
    }
    struct CombineExpertsStep {
        results: Columns,
        out: Columns,
        weights: Ptr<f32>,
        adds: bool,
    }
    struct QuantizeStep {
        x: Columns,
        out: Ptr<u8>,
    }
    struct AlignStep {
        x: Columns,
        out: Ptr<f32>,
        to_bf16: bool,
    }
    /// A tagged union of the steps above.
    struct RowStep {
        kind: u32,
        fields: [u64; 10],
    }
    struct RowParams {
        steps: [RowStep; 10],
        count: u32,
        columns_per_block: u32,
    }
    struct KeepRowsParams {
        slot: Ptr<f32>,
        sources: Ptr<u32>,
        rows: u32,
        width: u32,
    }

    /// Consecutive tokens of one sequence, and the spans that one block attends them to.
    struct AttentionTile {
        row: u32,
        position: u32,
        tokens: u32,
        first_span: u32,
        spans: u32,
        /// Where the frame of `first_span`'s first page is among the batch's words.
        frames: u32,
        /// Where its first token's partial result goes, or `NONE` if it writes the output.
        slot: u32,
    }
    struct AttentionParams {
        queries: Ptr<f32>,
        out: Ptr<f32>,
        /// `[slot][head][values, greatest score, sum of weights]`
        partials: Ptr<f32>,
        layer: Ptr<u8>,
        page_bytes: u64,
        /// Each head's attention sink, or null.
        sinks: Ptr<f32>,
        tiles: Ptr<AttentionTile>,
        words: Ptr<u32>,
        query_stride: u32,
        heads: u32,
        heads_per_kv_head: u32,
        /// The query heads of one block.
        tile_heads: u32,
        /// `NONE` is full attention.
        window: u32,
        scale: f32,
    }
    struct ShiftParams {
        from: Ptr<u8>,
        to: Ptr<u8>,
        layer_bytes: u64,
        cos_sin: Ptr<f32>,
        layout: KvLayout,
        from_slot: u32,
        to_slot: u32,
        positions: u32,
        first_rotated: u32,
        pairs: u32,
        adjacent: bool,
    }

    /// One sequence's tokens in a recurrent layer, the last `drafts` of which leave no trace in its
    /// state.
    struct RecurrentSequence {
        frame: u32,
        row: u32,
        tokens: u32,
        /// Where the pairs of a count of tokens and a frame, to save the state in, are among the
        /// batch's words.
        saves: u32,
        save_count: u32,
        drafts: u32,
        /// The draft tokens of all earlier sequences.
        first_draft: u32,
    }
    struct DeltaParams {
        input: Ptr<f32>,
        prepared: Ptr<f32>,
        out: Ptr<f32>,
        draft_inputs: Ptr<f32>,
        convolution: Ptr<f32>,
        decay_rate: Ptr<f32>,
        decay_bias: Ptr<f32>,
        layer: Ptr<u8>,
        page_bytes: u64,
        sequences: Ptr<RecurrentSequence>,
        sequence_of_row: Ptr<u32>,
        words: Ptr<u32>,
        input_stride: u32,
        key_heads: u32,
        value_heads: u32,
        value_dim: u32,
        taps: u32,
        alternating: bool,
    }
    struct ConvolutionParams {
        input: Ptr<f32>,
        out: Ptr<f32>,
        draft_inputs: Ptr<f32>,
        weights: Ptr<f32>,
        bias: Ptr<f32>,
        layer: Ptr<u8>,
        page_bytes: u64,
        sequences: Ptr<RecurrentSequence>,
        sequence_of_row: Ptr<u32>,
        words: Ptr<u32>,
        input_stride: u32,
        channels: u32,
        taps: u32,
    }

    /// A `Routing`, with 0 `groups` if it has none.
    struct RouteParams {
        logits: Ptr<f32>,
        bias: Ptr<f32>,
        expert_scales: Ptr<f32>,
        /// `[token][used]`, each as a tile of one row.
        choices: Ptr<RowTile>,
        weights: Ptr<f32>,
        experts: u32,
        used: u32,
        groups: u32,
        used_groups: u32,
        epsilon: f32,
        scale: f32,
        sigmoid: bool,
        normalize: bool,
    }
    struct SortChoicesParams {
        choices: Ptr<RowTile>,
        /// Those that aren't needed get no rows.
        tiles: Ptr<RowTile>,
        order: Ptr<u32>,
        count: u32,
        experts: u32,
        max_tiles: u32,
        log2_tile_rows: u32,
    }

    /// How many of a row's greatest logits are wanted, or 0 for all.
    struct TopRequest {
        count: u32,
        /// Where its grammar's mask is among the batch's words, or `NONE`.
        mask: u32,
        mask_words: u32,
    }
    struct TopLogitsParams {
        logits: Ptr<f32>,
        requests: Ptr<TopRequest>,
        words: Ptr<u32>,
        /// `[row][TOKEN_CLASSES]`
        maxima: Ptr<f32>,
        /// `[row][count, and MAX_CANDIDATES pairs of a token and its logit]`
        out: Ptr<u32>,
        vocabulary: u32,
    }
}
