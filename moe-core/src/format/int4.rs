//! [`Format::Int4`] as block FP8, which holds it exactly and which every backend takes.

use std::collections::HashMap;

use bytes::Bytes;
use half::bf16;

use super::{Format, HostMatrix};
use crate::Result;

/// The E4M3 code of each nibble's value, from -8 to 7.
const AS_E4M3: [u8; 16] = [0xd0, 0xce, 0xcc, 0xca, 0xc8, 0xc4, 0xc0, 0xb8, 0, 0x38, 0x40, 0x44, 0x48, 0x4a, 0x4c, 0x4e];

/// The E4M3 codes of the values that the nibbles of [`Format::Int4`] stand for.
pub fn int4_to_e4m3(nibbles: &[u8]) -> Bytes {
    let pairs = nibbles.iter().map(|byte| [byte & 15, byte >> 4].map(|nibble| AS_E4M3[usize::from(nibble)]));
    pairs.collect::<Vec<_>>().into_flattened().into()
}

/// Matrices in `Format::Int4 { group }` as FP8. Those that share their bytes still do.
pub(crate) fn widen_int4(matrices: &[HostMatrix], group: usize) -> Result<Vec<HostMatrix>> {
    let mut done = HashMap::new();
    let widen = |matrix: &HostMatrix| {
        let (codes, scales) = done.entry([matrix.codes.as_ptr(), matrix.scales.as_ptr()]).or_insert_with(|| {
            let scales = matrix.scales.as_chunks().0.iter().map(|&scale| bf16::from_le_bytes(scale).to_f32());
            (int4_to_e4m3(&matrix.codes), scales.flat_map(f32::to_le_bytes).collect::<Bytes>())
        });
        let format = Format::Fp8 { block_rows: 1, block_cols: group };
        HostMatrix::new(format, [matrix.rows, matrix.cols], codes.clone(), scales.clone())
    };
    matrices.iter().map(widen).collect()
}
