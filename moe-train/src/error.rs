//! What can stop a run.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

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
    /// A file or folder that cannot be read, written or used.
    #[error("{}: {problem}", path.display())]
    File {
        /// Where it is.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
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
    /// A fault in a model's files.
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
        Self::File { path: path.into(), problem: problem.to_string() }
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

/// Names the file that a failure is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::file(path, error))
    }
}
