//! Attention against the textbook formula, and against itself under every way of dividing it.

use std::ops::Range;

use rushlight_kernels::{
    Attention, Cpu, Heads, History, Isa, KvType, Layer, PAGE_TOKENS, Pool, f16,
};

const SCALE: f32 = 0.3;

struct Sequence {
    heads: Heads,
    /// `[position][queries, keys, values]`
    qkv: Vec<f32>,
    pages: Vec<Vec<f16>>,
}

#[derive(Clone)]
struct Window<'a>(&'a Sequence, Range<usize>);

impl History for Window<'_> {
    fn positions(&self) -> Range<usize> {
        self.1.clone()
    }

    fn page(&self, index: usize) -> &[u8] {
        bytemuck::cast_slice(&self.0.pages[index])
    }
}

impl Sequence {
    /// Positions that haven't been stored hold NaN. The padding of a value is zero, as in a new page.
    fn random(heads: Heads, len: usize, rng: &mut fastrand::Rng) -> Self {
        let value = |index: usize| match heads.storage {
            KvType::F16 => f16::from_f32(4.0 * rng.f32() - 2.0).to_f32(),
            // With 127/64 in each block, these lose nothing.
            KvType::Q8_0 if index.is_multiple_of(32) => 127.0 / 64.0,
            KvType::Q8_0 => f32::from(rng.i8(-127..)) / 64.0,
        };
        let qkv: Vec<_> = (0..len * heads.qkv_width()).map(value).collect();
        let mut pages = vec![vec![f16::NAN; heads.layer_len()]; len.div_ceil(PAGE_TOKENS)];
        for (position, row) in qkv.chunks(heads.qkv_width()).enumerate() {
            let parts = heads.kv_width() / heads.dim;
            for part in parts - heads.kv..parts {
                let (start, _) = heads.cells(part, position % PAGE_TOKENS);
                pages[position / PAGE_TOKENS][start..][..heads.layout(1).value_size]
                    .fill(f16::ZERO);
            }
            heads.store(
                &row[heads.queries * heads.dim..],
                &mut pages[position / PAGE_TOKENS],
                position % PAGE_TOKENS,
            );
        }
        Self { heads, qkv, pages }
    }

    fn textbook(&self, position: usize, query: usize, window: usize) -> Vec<f64> {
        let Heads { queries, kv, dim, latent, .. } = self.heads;
        let vector = |position: usize, head: usize| {
            self.qkv[position * self.heads.qkv_width() + head * dim..][..dim]
                .iter()
                .map(|&x| f64::from(x))
        };
        let key_head = queries + query / (queries / kv);
        let mut total = sinks(self.heads).get(query).map_or(0.0, |&sink| f64::from(sink).exp());
        let mut out = vec![0.0; self.heads.value_dim()];
        let value_head = if latent.is_some() { key_head } else { key_head + kv };
        for past in (position + 1).saturating_sub(window)..=position {
            let score: f64 =
                vector(position, query).zip(vector(past, key_head)).map(|(q, k)| q * k).sum();
            let weight = (score * f64::from(SCALE)).exp();
            total += weight;
            out.iter_mut().zip(vector(past, value_head)).for_each(|(out, v)| *out += weight * v);
        }
        out.into_iter().map(|x| x / total).collect()
    }
}

/// Heads that share their keys three or more ways get sinks, from ones that take nothing to one that
/// takes everything.
fn sinks(heads: Heads) -> Vec<f32> {
    let count = if heads.queries >= 3 * heads.kv { heads.queries } else { 0 };
    [6.0, -90.0, 9.0, 2.0, 120.0].into_iter().cycle().take(count).collect()
}

fn attend(isa: Isa, threads: usize, window: usize, batch: &[Window<'_>]) -> Vec<f32> {
    let heads = batch[0].0.heads;
    let rows = |Window(sequence, at): &Window<'_>| {
        sequence.qkv[at.start * heads.qkv_width()..at.end * heads.qkv_width()].to_vec()
    };
    let qkv: Vec<_> = batch.iter().flat_map(rows).collect();
    let tokens = qkv.len() / heads.qkv_width();
    let mut out = vec![f32::NAN; tokens * heads.queries * heads.value_dim()];
    let mut cpu = Cpu { isa, pool: Pool::new(threads).unwrap() };
    Attention::new(heads, tokens, threads).unwrap().apply(
        &mut cpu,
        &qkv,
        &|index| batch[index].clone(),
        batch.len(),
        (Layer { scale: SCALE, window: Some(window) }, &sinks(heads)),
        &mut out,
    );
    out
}

#[test]
fn it_is_right_and_the_same_however_it_is_divided() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (queries, kv, dim, latent, len, window) in [
        (6, 2, 64, None, 530, 999),
        (2, 2, 6, None, 800, 999),
        (7, 1, 48, None, 300, 999),
        (30, 1, 20, None, 260, 999),
        (1, 1, 128, None, 1, 999),
        (2, 1, 16, None, 800, 270),
        (1, 1, 16, None, 600, 5),
        (32, 1, 72, Some(64), 300, 999),
        (3, 1, 26, Some(20), 530, 999),
        (2, 1, 7, None, 70, 999),
        (4, 2, 128, None, 300, 40),
        (2, 1, 96, Some(40), 300, 999),
        (4, 1, 96, None, 530, 270),
        (2, 2, 32, None, 310, 999),
    ] {
        let storage = if dim % 32 == 0 && len <= 300 { KvType::Q8_0 } else { KvType::F16 };
        let heads = Heads { queries, kv, dim, latent, storage };
        let dim = heads.value_dim();
        let (sequence, neighbour) =
            (Sequence::random(heads, len, &mut rng), Sequence::random(heads, 300, &mut rng));
        let whole = attend(Isa::best(), 1, window, &[Window(&sequence, 0..len)]);
        for _ in 0..40 {
            let (position, query) = (rng.usize(..len), rng.usize(..queries));
            for (&got, expected) in whole[(position * queries + query) * dim..]
                .iter()
                .zip(sequence.textbook(position, query, window))
            {
                assert!(
                    (f64::from(got) - expected).abs() < 2e-3,
                    "{heads:?} at {position}: {got} for {expected}"
                );
            }
        }
        for isa in Isa::available() {
            for round in 0..12 {
                let start = if round == 0 { len - 1 } else { rng.usize(..len) };
                let end = len.min(start + if round % 2 == 0 { 1 } else { rng.usize(1..40) });
                let batch = [Window(&neighbour, 299..300), Window(&sequence, start..end)];
                let part = attend(isa, [1, 2, 3, 16][rng.usize(..4)], window, &batch);
                let width = queries * dim;
                assert!(
                    part[width..] == whole[start * width..end * width],
                    "{isa:?} {heads:?} at {start}..{end}"
                );
            }
        }
    }
}

#[test]
fn storing_many_tokens_at_once_gives_the_cells_of_one_at_a_time() {
    let mut rng = fastrand::Rng::with_seed(6);
    for (dim, storage) in
        [(64, KvType::F16), (16, KvType::F16), (6, KvType::F16), (32, KvType::Q8_0)]
    {
        let heads = Heads { queries: 2, kv: 2, dim, latent: None, storage };
        let stride = heads.kv_width() + 3;
        let extremes = [f32::NAN, f32::NEG_INFINITY, 65_519.0, 65_520.0, -1e9, 3e-8, -0.0];
        let value = |_| match rng.usize(..50) {
            index @ 0..7 if storage == KvType::F16 => extremes[index],
            _ => rng.f32() - 0.5,
        };
        let kv: Vec<_> = (0..PAGE_TOKENS * stride).map(value).collect();
        for slots in [0..32, 3..30, 31..32, 7..12] {
            let mut expected = vec![f16::ONE; heads.layer_len()];
            for (slot, row) in slots.clone().zip(kv.chunks(stride)) {
                heads.store(&row[..heads.kv_width()], &mut expected, slot);
            }
            for isa in Isa::available() {
                let mut page = vec![f16::ONE; heads.layer_len()];
                heads.store_rows(isa, (&kv, stride), &mut page, slots.clone());
                let is_same = page.iter().zip(&expected).all(|(a, b)| a.to_bits() == b.to_bits());
                assert!(is_same, "{isa:?} {heads:?} at {slots:?}");
            }
        }
    }
}

#[test]
fn more_deep_streams_than_there_are_shared_spans_agree() {
    let sequence = Sequence::random(
        Heads { queries: 2, kv: 1, dim: 16, ..Heads::default() },
        3000,
        &mut fastrand::Rng::with_seed(5),
    );
    let batch: Vec<_> =
        (2800..3000).map(|position| Window(&sequence, position..position + 1)).collect();
    assert!(
        attend(Isa::best(), 3, 3000, &batch)
            == attend(Isa::best(), 1, 3000, &[Window(&sequence, 2800..3000)])
    );
}

#[test]
fn extreme_values_overflow_no_sum_and_a_nan_reaches_the_output() {
    let heads = Heads { queries: 1, kv: 1, dim: 512, ..Heads::default() };
    let constant = |[query, key, value]: [f32; 3]| {
        let row = [query, key, value].map(|it| [it; 512]).concat();
        let mut page = vec![f16::ZERO; heads.layer_len()];
        (0..PAGE_TOKENS).for_each(|slot| heads.store(&row[512..], &mut page, slot));
        Sequence { heads, qkv: row.repeat(256), pages: vec![page; 8] }
    };
    for isa in Isa::available() {
        // The largest mantissa, in every term, makes each integer sum as large as it can be.
        for row @ [.., value] in
            [[1e15, 65_504.0, -65_504.0], [0.0, 0.0, 1.999], [-1e-30, 6e-8, 6e-8]]
        {
            let mut sequence = constant(row);
            // A key of the other sign must then get no weight, unless all scores are about zero.
            let other = [[-row[1]; 512], [if row[0] > 1.0 { 0.0 } else { value }; 512]].concat();
            heads.store(&other, &mut sequence.pages[0], 0);
            let (out, stored) =
                (attend(isa, 1, 999, &[Window(&sequence, 255..256)]), f16::from_f32(value));
            assert!(
                out.iter().all(|out| (out / stored.to_f32() - 1.0).abs() < 1e-3),
                "{isa:?} {row:?}"
            );
        }
        for place in 0..3 {
            let mut row = [1.0; 3];
            row[place] = f32::NAN;
            let out = attend(isa, 1, 999, &[Window(&constant(row), 255..256)]);
            assert!(out.iter().all(|out| !out.is_finite()), "{isa:?} {row:?}");
        }
    }
}
