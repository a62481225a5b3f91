//! The work that a [`Backend`](crate::Backend) does, as plain data.
//!
//! Shapes use `T` for tokens, `D` for the model's width, `E` for experts, `k` for edges per token, `H` and `G` for query
//! and cache heads, and `R` and `C` for any rows and columns. Tensors are f32 unless they hold indices, which are u32.
//! Any axis of an activation may have size zero.
//!
//! Whatever changes from step to step is in tensors and never in a field, so that recorded ops can be replayed.
//! Backends should destructure ops without `..`: a new field then breaks their build rather than being ignored.

mod attention;
mod check;
mod composite;
mod dense;
mod function;
mod index;
mod operands;
mod recurrent;
mod sparse;
mod training;

use std::{ops::Deref, sync::Arc};

pub use attention::*;
pub use check::matrix_dims;
pub use composite::*;
pub use dense::*;
pub use function::*;
pub use index::*;
pub use operands::Access;
pub use recurrent::*;
pub use sparse::*;
pub use training::*;

use crate::{Error, Result, pool::Pool};

macro_rules! ops {
    (primitive: $($primitive:ident),*; composite: $($composite:ident),*; specialized: $($specialized:ident),*) => {
        ops!(@all $($primitive,)* $($composite,)* $($specialized),*);

        impl Op {
            /// Whether the op has a lowering, so that a backend may decline it.
            pub fn is_composite(&self) -> bool {
                matches!(self, $(Self::$composite(_))|*) || self.is_specialized()
            }

            /// Whether it is a composite that only a few model families use, or only training. Most are lowered on the host.
            pub fn is_specialized(&self) -> bool {
                matches!(self, $(Self::$specialized(_))|* | Self::Training(_))
            }
        }
    };
    (@all $($name:ident),*) => {
        /// One unit of a backend's work.
        #[derive(Debug, Clone)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
            /// See [`Training`].
            Training(Training),
        }

        impl Op {
            /// The name of the variant.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
                    Self::Training(op) => op.name(),
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

ops! {
    primitive: Unary, Binary, Reduce, Transpose, Concat, Norm, MatMul, Gather, Take, Put, TopK, Group, Combine,
        Angles, Rope, Store, Attention;
    composite: Project, AddNorm, RotateStore, Route, ExpertGlu, Sample;
    specialized: Slice, Cast, CausalConv, LinearAttention, PoolBlocks, SelectEntries, ExpandBlocks, SparseAttention, BiasedAttention
}

/// An op whose shapes and types fit, and whose outputs share memory with no other operand. Kernels rely on both.
///
/// Its clones share the op, which is large, so a backend keeps those of a plan at little cost.
#[derive(Debug, Clone)]
pub struct CheckedOp(Arc<Op>);

impl CheckedOp {
    /// Checks `op`.
    pub fn new(op: impl Into<Op>) -> Result<Self> {
        let mut op = op.into();
        check::check(&mut op).map_err(|problem| Error::operands(op.name(), problem))?;
        Ok(Self(Arc::new(op)))
    }

    /// The op, to take apart or change.
    pub fn into_inner(self) -> Op {
        Arc::unwrap_or_clone(self.0)
    }

    /// Lets go of the op's temporaries from `pool`, so that later ops of a plan can reuse their memory.
    pub(crate) fn without_leases(mut self, pool: &Arc<Pool>) -> Self {
        Arc::make_mut(&mut self.0).operands_mut().into_iter().for_each(|(tensor, _)| pool.release(tensor));
        self
    }
}

impl Deref for CheckedOp {
    type Target = Op;

    fn deref(&self) -> &Op {
        &self.0
    }
}
