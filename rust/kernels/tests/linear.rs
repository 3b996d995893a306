//! What surrounds a bare matmul: fused parts, biases, residuals and gating. The Python tests check
//! the matmuls themselves against the `gguf` package.

use std::sync::Arc;

use rushlight_kernels::{
    Activation, Cpu, Format, Isa, Linear, Matrix, Packer, Pool, ScratchSize, Shape, Write,
};

const COLUMNS: usize = 256;

fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn matrix(rng: &mut fastrand::Rng, format: Format, rows: usize) -> Matrix {
    let shape = Shape { format, rows, columns: COLUMNS };
    let mut bytes = vec![0; shape.bytes()];
    format.quantize(&noise(rng, rows * COLUMNS), &mut bytes);
    let mut packer = Packer::new([shape]).unwrap();
    packer.write(&mut setup(Isa::best(), 1).0, 0, 0, &bytes);
    packer.finish().remove(0)
}

fn setup(isa: Isa, tokens: usize) -> (Cpu, Linear) {
    let shape = Shape { format: Format::F32, rows: 1, columns: COLUMNS };
    let size = ScratchSize::default().and(tokens, &Packer::new([shape]).unwrap().finish());
    (Cpu { isa, pool: Pool::new(3).unwrap() }, Linear::new(size, 3).unwrap())
}

/// One matrix, one token.
fn alone(matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let (mut cpu, mut linear) = setup(Isa::best(), 1);
    let mut out = vec![f32::NAN; matrix.shape().rows];
    linear.apply(&mut cpu, x, std::slice::from_ref(matrix), &mut out, Write::Replace);
    out
}

#[test]
fn fused_parts_add_to_the_output_what_each_gives_alone() {
    let rng = &mut fastrand::Rng::with_seed(6);
    let parts: Vec<_> = Format::ALL
        .iter()
        .filter(|format| format.is_writable())
        .zip([1, 31, 32, 33, 70].into_iter().cycle())
        .map(|(&format, rows)| matrix(rng, format, rows))
        .collect();
    let x = noise(rng, 131 * COLUMNS);
    let outputs = x.chunks(COLUMNS).flat_map(|x| parts.iter().flat_map(|part| alone(part, x)));
    let expected: Vec<_> = outputs.map(|output| 1.0 + output).collect();
    for isa in Isa::available() {
        let (mut cpu, mut linear) = setup(isa, 131);
        let mut out = vec![1.0; expected.len()];
        linear.apply(&mut cpu, &x, &parts, &mut out, Write::Add);
        assert!(out == expected, "{isa:?}");
    }
}

#[test]
fn gating_follows_its_formula_with_a_bias() {
    let rng = &mut fastrand::Rng::with_seed(7);
    let (gate, up, bias) =
        (matrix(rng, Format::Q4_K, 45), matrix(rng, Format::F16, 45), noise(rng, 45));
    let x = noise(rng, 70 * COLUMNS);
    for isa in Isa::available() {
        let (mut cpu, mut linear) = setup(isa, 70);
        let mut out = vec![f32::NAN; 70 * 45];
        linear.gated(
            &mut cpu,
            &x,
            &[gate.clone().with_bias(&bias), up.clone()],
            Activation::Silu,
            &mut out,
        );
        for (x, out) in x.chunks(COLUMNS).zip(out.chunks(45)) {
            for (row, (gate, up)) in alone(&gate, x).into_iter().zip(alone(&up, x)).enumerate() {
                let gate = gate + bias[row];
                assert!((out[row] - gate / (1.0 + (-gate).exp()) * up).abs() < 1e-4, "{isa:?}");
            }
        }
    }
}

#[test]
fn every_format_gives_the_scalar_kernels_bits_packed_or_borrowed() {
    if let Ok(expected) = std::env::var("RUSHLIGHT_EXPECTED_KERNELS") {
        assert_eq!(Isa::best().name(), expected);
    }
    let rng = &mut fastrand::Rng::with_seed(8);
    for &format in Format::ALL {
        let shape = Shape { format, rows: 45, columns: 2 * COLUMNS };
        let (mut bytes, mut weights) = (vec![0; shape.bytes()], vec![0.0; format.block_weights()]);
        // Any codes, under scales that are finite and moderate.
        for block in bytes.chunks_mut(format.block_bytes()) {
            while {
                rng.fill(block);
                format.dequantize(block, &mut weights);
                !weights.iter().all(|weight| weight.abs() < 1e9)
            } {}
        }
        for tokens in [1, 2, 3, 9] {
            let x = noise(rng, tokens * shape.columns);
            let mut outputs = Vec::new();
            for isa in Isa::available() {
                let (mut cpu, mut packer) = (setup(isa, 1).0, Packer::new([shape]).unwrap());
                packer.write(&mut cpu, 0, 0, &bytes);
                let both =
                    [packer.finish().remove(0), Matrix::borrowed(shape, Arc::new(bytes.clone()))];
                let mut linear = Linear::new(ScratchSize::default().and(tokens, &both), 3).unwrap();
                for matrix in both.chunks(1) {
                    let mut out = vec![f32::NAN; tokens * shape.rows];
                    linear.apply(&mut cpu, &x, matrix, &mut out, Write::Replace);
                    outputs.push(out);
                }
            }
            assert!(outputs.windows(2).all(|pair| pair[0] == pair[1]), "{format}, {tokens} tokens");
        }
    }
}
