//! `merge`: a model with its adapter added, as a checkpoint folder.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::DecimalBytes;
use moe_models::checkpoint::{Save, require_unused};
use serde_json::json;

use crate::{
    options::ModelOptions,
    output::{Bars, show_line, show_table},
};

#[derive(clap::Args)]
#[command(mut_arg("adapter", |adapter| adapter.required(true)))]
#[command(after_help = "Example:
  moe-cli merge MODEL --adapter adapter -o tuned")]
pub struct Merge {
    /// A hub id (owner/name[@revision]), a checkpoint folder or a GGUF file
    model: String,
    /// The folder to write, which must be new or empty
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
}

impl Merge {
    pub fn execute(self) -> Result<()> {
        require_unused(&self.output)?;
        let host = self.options.host()?;
        let source = self.options.checkpoint(&self.model)?;
        host.budgets.require_room_to_write(&source)?;
        let config = source.config_of_copy()?;
        let save = Save::new(&config, &*source.weights, source.storage.float).with_files_of(&source)?;
        let bytes = save.write(&self.output, &Bars::default().progress())?;
        if self.json {
            return Ok(show_line(json!({ "bytes": bytes }))?);
        }
        let weights = format!("{} in {}", DecimalBytes(bytes), source.storage.float);
        Ok(show_table(&[("folder", self.output.display().to_string()), ("weights", weights)])?)
    }
}
