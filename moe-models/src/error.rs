//! What can be wrong with a model's files.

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
    /// A file that cannot be read, written or understood.
    #[error("{}: {problem}", path.display())]
    File {
        /// Where it is.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A model that cannot be found or fetched.
    #[error("cannot get the model `{model}`: {problem}")]
    Unavailable {
        /// Its name, as it was given.
        model: String,
        /// Why, and what to do.
        problem: String,
    },
    /// A config value that is absent, impossible or not implemented.
    #[error("config.json: `{key}` {problem}")]
    Config {
        /// The key.
        key: String,
        /// What is wrong with its value.
        problem: String,
    },
    /// A tensor that is missing, surplus, misshapen or not finite.
    #[error("tensor `{name}` {problem}")]
    Tensor {
        /// Its name in the checkpoint.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A failure of the tokenizer or the chat template.
    #[error("{0}")]
    Text(String),
    /// A failure of the backend, or a setting that it refuses.
    #[error(transparent)]
    Core(#[from] moe_core::Error),
}

impl Error {
    /// A [`File`](Self::File) error.
    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn config(key: &str, problem: impl Display) -> Self {
        Self::Config { key: key.into(), problem: problem.to_string() }
    }

    pub(crate) fn tensor(name: impl Display, problem: impl Display) -> Self {
        Self::Tensor { name: name.to_string(), problem: problem.to_string() }
    }
}

/// Names the file that a failure is about.
pub trait At<T> {
    /// The same result, whose error says that it is about `path`.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::file(path, error))
    }
}
