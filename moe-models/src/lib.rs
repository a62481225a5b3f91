//! Model families, checkpoints and tokenizers.
//!
//! A [`family`] turns a [`Config`] into a [`ModelSpec`], which lists its [`Param`]s. A [`WeightSource`] supplies each
//! of them, and the one [`Model`] runs them on any backend. A [`Checkpoint`] holds all that a folder or a
//! [GGUF file](gguf) has to offer.

pub mod checkpoint;
mod config;
mod draft;
mod error;
pub mod family;
pub mod gguf;
pub mod model;
mod new_file;
mod progress;
pub mod quantize;
mod source;
pub mod spec;
pub mod text;

pub use checkpoint::Checkpoint;
pub use config::{Config, open_plain, read_json, read_text};
pub use draft::discard_drafts;
pub use error::{At, Error, Result};
pub use model::Model;
pub use new_file::NewFile;
pub use progress::Progress;
pub use source::{Copies, Extent, Located, RandomWeights, StandIns, Storage, WeightSource};
pub use spec::{ModelSpec, Param, Role};
pub use text::{Message, Tokenizer};
