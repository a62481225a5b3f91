//! The fewest aligned reads that bring some matrices into one buffer.

use std::{ops::Range, path::Path, sync::Arc};

use bytes::Bytes;
use moe_core::HostMatrix;
use moe_models::{Extent, Located, Result};

/// Direct reads need offsets, lengths and buffers that are multiples of the device's block, which is at most this.
pub const BLOCK: usize = 4096;
/// Large enough for a disk's full speed, and small enough that an urgent read is not long behind one.
const LONGEST_READ: usize = 2 << 20;

/// One read.
#[derive(Debug, Clone)]
pub struct Span {
    pub file: Arc<Path>,
    pub start: u64,
    /// The bytes that must exist. The rest of the last block may be past the end of the file.
    pub needed: usize,
}

impl Span {
    pub fn len(&self) -> usize {
        self.needed.next_multiple_of(BLOCK)
    }

    fn end(&self) -> u64 {
        self.start + self.len() as u64
    }
}

/// Spans that fill a buffer one after another, and where that leaves each extent.
pub struct Layout {
    /// Extents that touch or overlap are read together.
    runs: Vec<Span>,
}

impl Layout {
    pub fn new(matrices: &[Located]) -> Self {
        let mut extents: Vec<_> = matrices.iter().flat_map(Located::extents).collect();
        extents.sort_by_key(|extent| (extent.file.as_os_str(), extent.range.start));
        let mut runs = Vec::<Span>::new();
        for Extent { file, range } in extents {
            let start = range.start - range.start % BLOCK as u64;
            match runs.last_mut().filter(|run| run.file == *file && start <= run.end()) {
                Some(run) => run.needed = run.needed.max((range.end - run.start) as usize),
                None => runs.push(Span { file: file.clone(), start, needed: (range.end - start) as usize }),
            }
        }
        Self { runs }
    }

    /// The size of the buffer.
    pub fn len(&self) -> usize {
        self.runs.iter().map(Span::len).sum()
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.runs.iter().flat_map(|run| {
            (0..run.needed).step_by(LONGEST_READ).map(|skipped| Span {
                file: run.file.clone(),
                start: run.start + skipped as u64,
                needed: (run.needed - skipped).min(LONGEST_READ),
            })
        })
    }

    /// The matrices that it was made for, from the filled buffer.
    pub fn assemble(&self, matrices: &[Located], buffer: &Bytes) -> Result<Vec<HostMatrix>> {
        let view = |extent| buffer.slice(self.find(extent));
        matrices.iter().map(|matrix| matrix.assemble(&matrix.extents().iter().map(view).collect::<Vec<_>>())).collect()
    }

    fn find(&self, Extent { file, range }: &Extent) -> Range<usize> {
        let index = self.runs.iter().take_while(|run| run.file != *file || run.end() < range.end).count();
        let start =
            self.runs[..index].iter().map(Span::len).sum::<usize>() + (range.start - self.runs[index].start) as usize;
        start..start + (range.end - range.start) as usize
    }
}

/// The codes and the scales of each matrix.
pub fn pieces(matrices: &[HostMatrix]) -> impl Iterator<Item = &Bytes> {
    matrices.iter().flat_map(|matrix| [matrix.codes(), matrix.scales()])
}

/// The bytes of `matrices` that are views of `buffer`.
pub fn bytes_within(matrices: &[HostMatrix], buffer: &[u8]) -> usize {
    pieces(matrices).filter(|piece| buffer.as_ptr_range().contains(&piece.as_ptr())).map(Bytes::len).sum()
}

/// The same matrices, with each of their [`pieces`] replaced in turn.
pub fn with_pieces(matrices: &[HostMatrix], mut other: impl FnMut(&Bytes) -> Bytes) -> Result<Vec<HostMatrix>> {
    let moved = |old: &HostMatrix| {
        Ok(HostMatrix::new(old.format(), [old.rows(), old.cols()], other(old.codes()), other(old.scales()))?)
    };
    matrices.iter().map(moved).collect()
}

/// The same matrices, none of which is a view of `buffer`.
pub fn copy_out(matrices: &[HostMatrix], buffer: &[u8]) -> Result<Vec<HostMatrix>> {
    // Even an empty piece may keep its buffer alive.
    let is_view = |piece: &Bytes| piece.is_empty() || buffer.as_ptr_range().contains(&piece.as_ptr());
    with_pieces(matrices, |piece| if is_view(piece) { Bytes::copy_from_slice(piece) } else { piece.clone() })
}
