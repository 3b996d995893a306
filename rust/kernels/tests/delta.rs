//! The delta rule against the textbook recurrence in double precision, and against itself however
//! it is divided.

use rushlight_kernels::{Cpu, DeltaRule, DeltaShape, DeltaWeights, Isa, Pool, StateUpdate};

const TOKENS: usize = 45;
/// Columns after a token's projections, which the kernel has to pass over.
const EXTRA: usize = 5;

fn textbook(shape: DeltaShape, weights: &DeltaWeights, rows: &[f32]) -> Vec<f64> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, alternating } = shape;
    let (channels, width) = (shape.channels(), shape.input_width() + EXTRA);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let mut states = vec![vec![vec![0.0; value_dim]; key_dim]; value_heads];
    let mut out = Vec::new();
    for token in 0..TOKENS {
        let at = |token: usize, column: usize| f64::from(rows[token * width + column]);
        let convolved = |channel: usize| {
            let term = |back: usize| {
                f64::from(weights.convolution[(taps - 1 - back) * channels + channel])
                    * at(token - back, channel)
            };
            let x: f64 = (0..taps.min(token + 1)).map(term).sum();
            x * sigmoid(x)
        };
        let unit = |head: usize| {
            let x: Vec<_> = (head * key_dim..(head + 1) * key_dim).map(convolved).collect();
            let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
            Vec::from_iter(x.iter().map(|x| x / length))
        };
        for (head, state) in states.iter_mut().enumerate() {
            let shared =
                if alternating { head % key_heads } else { head * key_heads / value_heads };
            let (query, key) = (unit(shared), unit(key_heads + shared));
            let alpha =
                at(token, channels + value_heads + head) + f64::from(weights.decay_bias[head]);
            let decay = (f64::from(weights.decay_rate[head]) * alpha.exp().ln_1p()).exp();
            state.iter_mut().flatten().for_each(|x| *x *= decay);
            for column in 0..value_dim {
                let value = convolved(2 * key_heads * key_dim + head * value_dim + column);
                let recalled: f64 = state.iter().zip(&key).map(|(row, k)| row[column] * k).sum();
                let delta = sigmoid(at(token, channels + head)) * (value - recalled);
                state.iter_mut().zip(&key).for_each(|(row, k)| row[column] += k * delta);
                let read: f64 = state.iter().zip(&query).map(|(row, q)| row[column] * q).sum();
                out.push(read / (key_dim as f64).sqrt());
            }
        }
    }
    out
}

#[test]
fn it_is_right_and_the_same_however_it_is_divided() {
    let mut rng = fastrand::Rng::with_seed(5);
    for (key_heads, value_heads, key_dim, value_dim, taps, alternating) in [
        (1, 1, 128, 128, 4, false),
        (2, 6, 16, 32, 4, false),
        (2, 6, 10, 45, 3, true),
        (3, 3, 7, 3, 1, true),
    ] {
        let shape = DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, alternating };
        let (width, out_width) = (shape.input_width() + EXTRA, shape.output_width());
        let mut noise = |len: usize| Vec::from_iter((0..len).map(|_| 4.0 * rng.f32() - 2.0));
        let weights = DeltaWeights {
            convolution: noise(taps * shape.channels()),
            decay_rate: noise(value_heads).iter().map(|x| -0.2 * x.exp()).collect(),
            decay_bias: noise(value_heads),
        };
        let rows = noise(TOKENS * width);

        let run = |isa: Isa, threads: usize, chunk: usize| {
            let mut cpu = Cpu { isa, pool: Pool::new(threads).unwrap() };
            let mut kernel = DeltaRule::new(shape, chunk, threads).unwrap();
            let (mut state, mut out) =
                (vec![0.0; shape.state_len()], vec![f32::NAN; TOKENS * out_width]);
            for (rows, out) in rows.chunks(chunk * width).zip(out.chunks_mut(chunk * out_width)) {
                let (before, mut tried) = (state.clone(), vec![f32::NAN; out.len()]);
                kernel.apply(
                    &mut cpu,
                    &weights,
                    rows,
                    &mut state,
                    StateUpdate::Discard,
                    &mut tried,
                );
                assert!(state == before);
                kernel.apply(&mut cpu, &weights, rows, &mut state, StateUpdate::Keep, out);
                assert!(tried == out);
            }
            (out, state)
        };
        let whole = run(Isa::named("scalar").unwrap(), 1, TOKENS);
        for (&got, expected) in whole.0.iter().zip(textbook(shape, &weights, &rows)) {
            assert!((f64::from(got) - expected).abs() < 1e-5, "{shape:?}: {got} for {expected}");
        }
        for isa in Isa::available() {
            for (threads, chunk) in [(1, TOKENS), (3, 1), (2, 2), (4, 17)] {
                assert!(
                    run(isa, threads, chunk) == whole,
                    "{isa:?} {shape:?} in chunks of {chunk}"
                );
            }
        }
    }
}
