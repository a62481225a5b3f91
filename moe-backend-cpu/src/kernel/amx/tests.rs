use bytemuck::{cast_slice, cast_slice_mut};
use moe_core::{
    HostMatrix,
    format::{Bits, tiled::round_to_nearest},
};
use ndarray::Array2;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;
use crate::{
    kernel::{BLOCK, product},
    memory::Line,
    simd::{Isa, with_simd},
    weights::{Matrix, Shape},
};

/// `TDPBSSD` as Intel's manual defines it.
struct Model(Span);

impl MatrixUnit for Model {
    fn exchange(&mut self, slot: usize, sums: &mut Register, Register(a): &Register, Register(b): &Register) {
        *sums = self.0[slot];
        for (a, c) in a.iter().zip(&mut self.0[slot].0) {
            for (n, sum) in cast_slice_mut::<u8, i32>(c).iter_mut().enumerate() {
                let term = |k: usize| i32::from(a[k].cast_signed()) * i32::from(b[k / 4][4 * n + k % 4].cast_signed());
                *sum = (0..LINE).map(term).sum();
            }
        }
    }
}

/// Compares `unit` with the vector kernel, which gets one token at a time and so never uses a unit itself.
fn assert_same_bits<U: MatrixUnit>(mut unit: U) {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut compared = 0;
    // The last has one batch in each span, so sums of three spans are on their way at once.
    let cases = [
        (Bits::Four, 100, 200, 70),
        (Bits::Four, 100, 400, 70),
        (Bits::Six, 64, 64, 16),
        (Bits::Eight, 7, 130, 9),
        (Bits::Eight, 7, 1300, 9),
    ];
    for (bits, rows, cols, count) in cases {
        let mut noise = |rows| Array2::from_shape_simple_fn((rows, cols), || rng.random_range(-1.0..1.0_f32));
        let host = round_to_nearest(&HostMatrix::from_f32(noise(rows).view()).unwrap(), bits).unwrap();
        let shape = Shape::new(host.format(), rows, cols);
        let matrix = Matrix::from_tiles(&shape, host.codes(), host.scales());
        let x = noise(count);
        let tokens: Vec<u32> = (0..count as u32).rev().collect();
        for isa in Isa::available() {
            let encoding = Encoding::Int8(bits);
            let mut lines = vec![Line::zeroed(); count * encoding.stride(cols) / LINE];
            for (row, out) in x.outer_iter().zip(cast_slice_mut(&mut lines).chunks_mut(encoding.stride(cols))) {
                encoding.encode(isa, row.as_slice().unwrap(), out);
            }
            let inputs = Inputs { encoding, cols, bytes: cast_slice(&lines) };
            let of_height = |height| (0..rows.div_ceil(height)).map(move |index| Piece::new(matrix, height, index));
            let pieces = of_height(BLOCK).chain(of_height(BLOCK / 2));
            for piece in pieces.filter(|&piece| suits(piece, inputs, count)) {
                let mut found = vec![[f32::NAN; BLOCK]; count];
                let fetch = Fetch::default();
                with_simd!(isa, |simd| super::product(simd, &mut unit, piece, fetch, inputs, &tokens, &mut found));
                for (&token, found) in tokens.iter().zip(&found) {
                    let mut expected = [[0.0; BLOCK]];
                    product::product(isa, piece, fetch, inputs, &[token], &mut expected);
                    let [found, expected] = [found, &expected[0]].map(|y| y.map(f32::to_bits));
                    assert_eq!(found[piece.places()], expected[piece.places()], "{isa} {bits:?}");
                    compared += 1;
                }
            }
        }
    }
    assert!(compared > 0);
}

#[test]
fn a_model_of_the_unit_gives_the_bits_of_the_vector_kernel() {
    assert_same_bits(Model(Span::zeroed()));
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[test]
#[ignore = "needs a CPU with AMX"]
fn the_unit_itself_gives_the_bits_of_the_vector_kernel() {
    assert_same_bits(Amx::start().expect("this CPU has AMX"));
}
