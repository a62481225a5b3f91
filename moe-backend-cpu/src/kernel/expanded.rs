//! Copies of a few rows in a form that the tiles read, for formats that are smaller than any such form.

use std::{cell::RefCell, ops::Range};

use moe_core::{
    Format,
    format::{Bits, tiled::ROWS},
};

use super::{
    ahead::Ahead,
    banded::{Band, codebook},
    trellis,
};
use crate::{
    memory::{LINE, Line},
    simd::{Isa, with_simd},
    weights::{Matrix, Shape},
};

/// Lends `bytes` of this thread's memory for copies of weights, which start on a line. Calls must not nest.
pub fn with_room(bytes: usize, work: impl FnOnce(&mut [u8])) {
    thread_local!(static ROOM: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
    ROOM.with_borrow_mut(|room| {
        room.resize(bytes.div_ceil(LINE).max(room.len()), bytemuck::Zeroable::zeroed());
        work(&mut bytemuck::cast_slice_mut(room)[..bytes]);
    });
}

/// Calls `work` with a matrix of `rows`, which start with a tile: q2 and q3 as q8, and a codebook's indices as their
/// codes. Meanwhile as many bytes are prefetched from `next`.
pub fn with_rows(isa: Isa, matrix: Matrix, rows: Range<usize>, next: *const u8, work: impl FnOnce(Matrix)) {
    let padded = rows.len().next_multiple_of(ROWS);
    let codes = &matrix.codes[rows.start * matrix.row_bytes[0]..][..padded * matrix.row_bytes[0]];
    let scales = &matrix.scales[rows.start * matrix.row_bytes[1]..][..padded * matrix.row_bytes[1]];
    let ahead = Ahead::new(&[], next, 0, LINE, false);
    if let (Format::Gguf(kind), Some(band)) = (matrix.format, Band::of(matrix.format, matrix.cols)) {
        let shape = Shape { rows: rows.len(), row_bytes: band.expanded_bytes().map(|bytes| bytes / ROWS), ..*matrix };
        return with_room(padded * shape.row_bytes[0], |room| {
            with_simd!(isa, |simd| codebook::expand(simd, kind, codes, room, ahead));
            work(Matrix::from_tiles(&shape, room, scales));
        });
    }
    let shape = Shape::new(Format::Tiled(Bits::Eight), rows.len(), matrix.cols);
    with_room(padded * (shape.row_bytes[0] + shape.row_bytes[1]), |room| {
        let (bytes, halves) = room.split_at_mut(padded * shape.row_bytes[0]);
        with_simd!(isa, |simd| match matrix.format {
            Format::Tiled(Bits::Two) => trellis::expand::<_, 2>(simd, [codes, scales], [bytes, halves], ahead),
            Format::Tiled(Bits::Three) => trellis::expand::<_, 3>(simd, [codes, scales], [bytes, halves], ahead),
            other => unreachable!("{other} is read in place"),
        });
        work(Matrix::from_tiles(&shape, bytes, halves));
    });
}
