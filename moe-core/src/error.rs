//! What can go wrong below the level of files and requests.

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with its cause in words.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Operands whose shapes or types do not fit together.
    #[error("{op}: {problem}")]
    Operands {
        /// The op or call that refused them.
        op: &'static str,
        /// What does not fit.
        problem: String,
    },
    /// A setting that can never work.
    #[error("`{field}`: {problem}")]
    Setting {
        /// The setting's name, as a description spells it.
        field: String,
        /// Why it cannot work, and what would.
        problem: String,
    },
    /// Something valid that this backend cannot do.
    #[error("the {backend} backend does not support {what}")]
    Unsupported {
        /// The backend's name.
        backend: String,
        /// The op, format or size.
        what: String,
    },
    /// An allocation that the device refused.
    #[error(
        "out of memory on {device} while allocating {bytes} bytes; use smaller weights or a shorter context, \
         or offload experts with a lower --device-memory (for the host, --memory)"
    )]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size asked for.
        bytes: usize,
    },
    /// A missing driver, a lost device or a failed call into one.
    #[error("{0}")]
    Device(String),
    /// A read during [`Cx::record`](crate::Cx::record), when no value exists yet.
    #[error("tensors have no values while a plan is recorded; do work that needs them in `Cx::on_host`")]
    ReadWhileRecording,
}

impl Error {
    /// An [`Error::Operands`].
    pub fn operands(op: &'static str, problem: impl Into<String>) -> Self {
        Self::Operands { op, problem: problem.into() }
    }

    /// An [`Error::Setting`].
    pub fn setting(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Setting { field: field.into(), problem: problem.into() }
    }
}
