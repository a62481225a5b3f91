//! What can stop a run.

use std::{fmt::Display, path::Path};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with its cause in words.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A key of a recipe that is unknown, or whose value cannot work.
    #[error("recipe: `{key}`: {problem}")]
    Recipe {
        /// Its dotted path.
        key: String,
        /// What is wrong, and what would work.
        problem: String,
    },
    /// A run that does not fit the memory that its job has.
    #[error(
        "the model and its optimiser take {}M, and a step with passes of {tokens} tokens {}M more; train fewer \
         parameters, as the recipe `lora` does, lower `data.micro_batch`, or set `recompute`",
        model.div_ceil(1 << 20), step.div_ceil(1 << 20)
    )]
    Memory {
        /// The bytes that do not depend on the batch.
        model: u64,
        /// The rest.
        step: u64,
        /// In one micro-batch.
        tokens: usize,
    },
    /// A loss or a weight that is NaN or infinite.
    #[error("training diverged at step {step}: {what} is not finite; {}", way_out(*saved))]
    Diverged {
        /// Counted from 1.
        step: u64,
        /// What showed it.
        what: &'static str,
        /// The step of the checkpoint that is left.
        saved: Option<u64>,
    },
    /// A file that cannot be read, written or used, or a fault in a model.
    #[error(transparent)]
    Model(#[from] moe_models::Error),
    /// A failure of the backend, or a setting that it refuses.
    #[error(transparent)]
    Core(#[from] moe_core::Error),
}

fn way_out(saved: Option<u64>) -> String {
    let kept = saved.map_or("nothing was saved".into(), |step| format!("the checkpoint of step {step} is intact"));
    format!("{kept}. Lower `optimizer.rate` or lengthen `schedule.warmup`, and add --resume")
}

impl Error {
    pub(crate) fn recipe(key: impl Display, problem: impl Display) -> Self {
        Self::Recipe { key: key.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        moe_models::Error::file(path, problem).into()
    }

    /// Blames the recipe's `table` for a setting that was refused.
    pub(crate) fn in_table(table: &str, error: impl Into<Self>) -> Self {
        use moe_core::Error::Setting;
        match error.into() {
            Self::Core(Setting { field, problem })
            | Self::Model(moe_models::Error::Core(Setting { field, problem }))
            | Self::Model(moe_models::Error::Config { key: field, problem }) => {
                Self::recipe(format_args!("{table}.{field}"), problem)
            }
            other => other,
        }
    }
}
