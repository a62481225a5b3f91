//! Copies of weights and tokens, as the matrix unit reads them.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use moe_core::{
    Format,
    format::{
        Bits,
        tiled::{GROUP, ROWS},
    },
};

use super::{LINES, Register, SLOTS, Span};
use crate::{
    kernel::{
        inputs::{Inputs, Quantized},
        product::Piece,
        tiled::IntegerTile,
    },
    memory::LINE,
    simd::{ByteDot, Level, Simd, prefetch},
};

/// The scale of each token of a register, for each group of a span. Groups past the last have zero, and so add nothing.
pub type TokenScales = [[f32; SLOTS]; LINES];
/// For each group of a span, the scale of each row.
pub type WeightScales = [[f32; ROWS]; SLOTS];

/// Some consecutive tiles of weights, which have the same rows.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    bits: Bits,
    codes: &'a [u8],
    /// An f16 for each row of each tile.
    scales: &'a [u8],
}

impl<'a> Strip<'a> {
    /// These `groups` of the `index`th strip of a piece.
    #[inline(always)]
    pub fn of(piece: Piece<'a>, index: usize, groups: Range<usize>) -> Self {
        let Format::Tiled(bits) = piece.matrix.format else { unreachable!("only tiled weights suit the unit") };
        let [codes, scales] = piece.bytes();
        let first = index * piece.matrix.cols.div_ceil(GROUP) + groups.start;
        let own = |bytes: &'a [u8], each: usize| &bytes[first * each..][..groups.len() * each];
        Self { bits, codes: own(codes, bits.tile_bytes()), scales: own(scales, 2 * ROWS) }
    }

    /// Writes each weight as a signed byte, so that no sum has to cancel the code for zero.
    #[inline(always)]
    pub fn unpack<S: Simd>(self, simd: S, out: &mut Span, scales: &mut WeightScales) {
        for (group, scales) in scales.iter_mut().enumerate() {
            let halves = self.scales.as_chunks().0.get(group).unwrap_or(&[0; 2 * ROWS]);
            for row in (0..ROWS).step_by(S::LANES) {
                // SAFETY: a vector from `row` stays inside the strip.
                simd.store(&mut scales[row..], unsafe { simd.load_f16(halves[2 * row..].as_ptr()) });
            }
        }
        match self.bits {
            Bits::Four => unpack::<S, 4>(simd, self.codes, out),
            Bits::Six => unpack::<S, 6>(simd, self.codes, out),
            _ => unpack::<S, 8>(simd, self.codes, out),
        }
    }
}

#[inline(always)]
fn unpack<S: Simd, const BITS: usize>(simd: S, tiles: &[u8], out: &mut Span) {
    const EACH_BYTE: i32 = 0x0101_0101;
    const SIGNED_NIBBLES: [i8; 16] = [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7];
    let (steps, lines) = IntegerTile::<BITS, 1>::PACKED;
    let nibbles = simd.table(&cast(SIGNED_NIBBLES));
    // This moves the code for zero to 128, and carries into no other byte.
    let raise = simd.splat_int((128 - (1 << (BITS - 1))) * EACH_BYTE);
    for (tile, Register(out)) in tiles.chunks_exact(LINES * LINE * BITS / 8).zip(out) {
        for (packed, out) in tile.chunks_exact(lines * LINE).zip(out.chunks_exact_mut(steps)) {
            for step in 0..steps {
                for byte in (0..LINE).step_by(4 * S::LANES) {
                    // SAFETY: `packed` is the lines of these steps, and a vector from `byte` stays inside a line.
                    let codes = unsafe { IntegerTile::<BITS, 1>::unpack(simd, packed.as_ptr().add(byte), step) };
                    let signed = match BITS {
                        4 => simd.look_up(nibbles, codes),
                        8 if S::BYTE_DOT == ByteDot::Signed => codes,
                        _ => simd.xor(simd.add_int(codes, raise), simd.splat_int(EACH_BYTE << 7)),
                    };
                    // SAFETY: a vector from `byte` stays inside the line.
                    unsafe { simd.store_f32(out[step].as_mut_ptr().add(byte), simd.reinterpret(signed)) };
                }
            }
        }
    }
}

/// Copies some `groups` of `tokens`. A register is loaded from evenly spaced lines, and an expert's tokens are scattered.
#[inline(always)]
pub fn gather(inputs: Inputs, tokens: &[u32], groups: Range<usize>, out: &mut [Span], scales: &mut [TokenScales]) {
    const BYTES: usize = size_of::<Quantized>();
    let stride = inputs.encoding.stride(inputs.cols);
    for ((tokens, out), scales) in tokens.chunks(LINES).zip(out).zip(scales) {
        for (line, (&token, scales)) in tokens.iter().zip(scales).enumerate() {
            let row = &inputs.bytes[token as usize * stride..];
            let blocks: &[Quantized] = cast_slice(&row[groups.start * BYTES..groups.end * BYTES]);
            *scales = [0.0; SLOTS];
            for group in 0..SLOTS {
                let Some(block) = blocks.get(group) else { break };
                out[group].0[line] = cast(block.bytes);
                scales[group] = block.scale;
                prefetch(std::ptr::from_ref(block).wrapping_add(SLOTS).cast(), Level::Second);
            }
        }
    }
}
