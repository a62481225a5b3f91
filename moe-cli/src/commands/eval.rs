//! `eval`: log probabilities, perplexity, and the distance to another model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use moe_core::CacheType;
use moe_engine::{
    Settings,
    score::{self, Chunking, TextDivergence},
};
use moe_models::{Checkpoint, text::Spellings};
use serde_json::json;

use crate::{
    input::{self, TokenIds},
    options::{Host, ModelOptions, count},
    output::{Bars, bar, show_line, show_table},
    parallel::Parallel,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
#[command(after_help = "Examples:
  moe-cli eval MODEL --tokens 5,9,2 --kv f32
  moe-cli eval MODEL --weights q8 --text book.txt --chunks 8 --against MODEL")]
pub struct Eval {
    /// A hub id (owner/name[@revision]), a checkpoint folder or a GGUF file
    model: String,
    /// Print the log probability of each of these ids after the first
    #[arg(long, value_name = "IDS", group = "input")]
    tokens: Option<TokenIds>,
    /// The encoder's input, for a model that has one; --tokens is then the decoder's
    #[arg(long, value_name = "IDS", conflicts_with = "text")]
    source_tokens: Option<TokenIds>,
    /// Score the second half of each chunk of this text
    #[arg(long, value_name = "FILE", group = "input")]
    text: Option<PathBuf>,
    /// Tokens in a chunk
    #[arg(long, value_name = "N", default_value_t = 512, conflicts_with = "tokens", value_parser = count().range(3..))]
    context: usize,
    /// Score only the first N chunks
    #[arg(long, value_name = "N", conflicts_with = "tokens", value_parser = count())]
    chunks: Option<usize>,
    /// Compare with this model, run as stored with an f32 cache and exact products
    #[arg(long, value_name = "MODEL", conflicts_with = "tokens")]
    against: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
    #[command(flatten)]
    parallel: Parallel,
}

impl Eval {
    pub fn execute(self) -> Result<()> {
        if !self.parallel.leads()? {
            return self.parallel.follow(&self.options, &self.model);
        }
        match (&self.tokens, &self.text) {
            (Some(TokenIds(tokens)), _) => self.score_tokens(tokens),
            (None, path) => self.score_text(path.as_ref().expect("the parser requires --tokens or --text")),
        }
    }

    fn score_tokens(&self, tokens: &[u32]) -> Result<()> {
        let host = self.options.host_for(&self.model, None)?;
        let checkpoint = self.options.checkpoint(&self.model)?;
        let Some(mut runner) = self.parallel.runner(&host, &checkpoint)? else { return Ok(()) };
        let start = self.source_tokens.as_ref().map(|TokenIds(source)| runner.encode(source)).transpose()?;
        let logprobs = score::logprobs_after(&mut runner, start.unwrap_or_default(), tokens)?;
        if self.json {
            return Ok(show_line(json!({ "logprobs": logprobs }))?);
        }
        let mut lines = tokens[1..].iter().zip(logprobs);
        Ok(lines.try_for_each(|(token, logprob)| show_line(format_args!("{token}\t{logprob:.6}")))?)
    }

    fn score_text(&self, path: &Path) -> Result<()> {
        let text = input::read_file(path)?;
        let host = self.options.host_for(&self.model, self.against.as_deref())?;
        let mut engine = self.parallel.engine(&host, &self.options.checkpoint(&self.model)?)?;
        let tokens = engine.tokenizer()?.encode(&text, Spellings::Literal)?;
        let start_token = engine.tokenizer()?.start_token()?;
        let chunking = Chunking { context: self.context, max_chunks: self.chunks.unwrap_or(usize::MAX), start_token };

        let exact = Host { settings: Settings { cache: CacheType::F32, precision: None, ..host.settings }, ..host };
        let open = |model: &String| {
            let checkpoint = Checkpoint::open(model, &Bars::default().progress())?;
            exact.runner(&checkpoint.spec, &*checkpoint.weights)
        };
        let mut reference = self.against.as_ref().map(open).transpose()?;

        let bar = bar("{pos}/{len} chunks").with_message("Scoring");
        let score = score::text(engine.runner_mut(), reference.as_mut(), &tokens, chunking, move |done, all| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
        })?;
        if self.json {
            return Ok(show_line(json!({
                "perplexity": score.perplexity,
                "kl": score.against.map(|against| against.kl),
                "top1_agreement": score.against.map(|against| against.top1_agreement),
                "against_perplexity": score.against.map(|against| against.perplexity),
                "chunks": score.chunks,
                "scored_tokens": score.tokens,
            }))?);
        }
        let mut rows = vec![
            ("scored", format!("{} tokens in {} chunks of {}", score.tokens, score.chunks, self.context)),
            ("perplexity", format!("{:.4}", score.perplexity)),
        ];
        if let Some(TextDivergence { kl, top1_agreement, perplexity }) = score.against {
            rows.extend([
                ("perplexity of the other", format!("{perplexity:.4}")),
                ("mean KL", format!("{kl:.6}")),
                ("top-1 agreement", format!("{:.2}%", 100.0 * top1_agreement)),
            ]);
        }
        Ok(show_table(&rows)?)
    }
}
