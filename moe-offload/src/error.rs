//! What can go wrong in placing a model.

use crate::budget::Size;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A kind of memory that has a budget.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// That of the process.
    Host,
    /// That of a GPU.
    Device,
}

/// A failure, with its cause in words.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A budget in which the model cannot run at all.
    #[error("{} of {} is too little for this model; the smallest budget that works is {}", Size(*budget), memory.name(), Size(*smallest))]
    TooSmall {
        /// Which budget.
        memory: Memory,
        /// Its bytes.
        budget: u64,
        /// The fewest that would do, in whole mebibytes.
        smallest: u64,
    },
    /// A routing trace that does not fit the model.
    #[error("the routing trace is of another model: its layers or their experts differ")]
    ForeignTrace,
    /// A failure of the checkpoint.
    #[error(transparent)]
    Model(#[from] moe_models::Error),
    /// A failure of the runner or of a trace.
    #[error(transparent)]
    Engine(#[from] moe_engine::Error),
    /// A failure of a backend or of a read.
    #[error(transparent)]
    Core(#[from] moe_core::Error),
}

impl Memory {
    fn name(self) -> &'static str {
        match self {
            Self::Host => "memory",
            Self::Device => "device memory",
        }
    }
}
