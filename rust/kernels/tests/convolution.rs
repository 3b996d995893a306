//! The short convolution against its formula, and against itself under every way of dividing it.

use rushlight_kernels::{Cpu, Isa, Pool, ShortConvolution, StateUpdate};

const TOKENS: usize = 40;
/// Columns after a row's projections, which belong to other operations.
const EXTRA: usize = 5;

fn textbook(layer: &ShortConvolution, rows: &[f32], token: usize, channel: usize) -> f64 {
    let (channels, taps) = (layer.channels(), layer.taps());
    let at = |token: usize, part: usize| {
        f64::from(rows[token * (3 * channels + EXTRA) + part * channels + channel])
    };
    let term = |age: usize| {
        let weight = layer.weights[(taps - 1 - age) * channels + channel];
        f64::from(weight) * at(token - age, 0) * at(token - age, 2)
    };
    let sum: f64 = (0..taps.min(token + 1)).map(term).sum();
    at(token, 1) * (sum + f64::from(layer.bias[channel]))
}

#[test]
fn it_is_right_and_the_same_however_it_is_divided() {
    let mut rng = fastrand::Rng::with_seed(5);
    for (channels, taps) in [(1024, 3), (51, 7), (3, 2)] {
        let mut noise = |len: usize| Vec::from_iter((0..len).map(|_| 2.0 * rng.f32() - 1.0));
        let layer = ShortConvolution { weights: noise(taps * channels), bias: noise(channels) };
        let width = layer.input_width() + EXTRA;
        let rows = noise(TOKENS * width);

        let run = |isa: Isa, threads: usize, chunk: usize| {
            let mut cpu = Cpu { isa, pool: Pool::new(threads).unwrap() };
            let mut state = vec![0.0; layer.state_len()];
            let mut out = vec![f32::NAN; TOKENS * channels];
            for (rows, out) in rows.chunks(chunk * width).zip(out.chunks_mut(chunk * channels)) {
                let (before, mut tried) = (state.clone(), vec![f32::NAN; out.len()]);
                layer.apply(&mut cpu, rows, &mut state, StateUpdate::Discard, &mut tried);
                assert!(state == before);
                layer.apply(&mut cpu, rows, &mut state, StateUpdate::Keep, out);
                assert!(tried == out);
            }
            (out, state)
        };
        let whole = run(Isa::named("scalar").unwrap(), 1, TOKENS);
        for (at, &got) in whole.0.iter().enumerate() {
            let expected = textbook(&layer, &rows, at / channels, at % channels);
            assert!((f64::from(got) - expected).abs() < 1e-5, "{taps} taps: {got} for {expected}");
        }
        for isa in Isa::available() {
            for (threads, chunk) in [(1, TOKENS), (3, 1), (2, 2), (4, 17)] {
                assert!(run(isa, threads, chunk) == whole, "{isa:?}, {taps} taps, {chunk} at once");
            }
        }
    }
}
