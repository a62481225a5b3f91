//! A text file as chunks of tokens, in memory that does not grow with the file.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use moe_models::{Tokenizer, text::Spellings};

use crate::{input, output::bar};

/// The usual tokens in a chunk.
pub const CONTEXT: usize = 512;
/// Bytes that are tokenised at once.
const BLOCK: usize = 1 << 15;

/// An open text file.
pub struct Corpus<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Corpus<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self { path, file: File::open(path).with_context(|| format!("cannot read {}", path.display()))? })
    }

    /// Calls `visit` with up to `most` chunks of `context` tokens, and returns how many tokens they had.
    ///
    /// They are the chunks that `eval` scores, and then any shorter rest.
    pub fn for_each_chunk(
        self,
        tokenizer: &Tokenizer,
        context: usize,
        most: Option<usize>,
        mut visit: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<u64> {
        let (start, size) = (tokenizer.start_token()?, self.file.metadata()?.len());
        let bar = bar("{pos}/{len} tokens").with_message(format!("Running on {}", self.path.display()));
        let (mut blocks, mut tokens) = (Blocks::new(self.file), Vec::new());
        let (mut done, limit) = (0, most.map_or(u64::MAX, |most| most as u64 * context as u64));
        while done < limit {
            while tokens.len() < context && !blocks.has_ended {
                blocks
                    .tokenize(tokenizer, &mut tokens)
                    .with_context(|| format!("cannot read {}", self.path.display()))?;
                let so_far = done + tokens.len() as u64;
                bar.set_length(limit.min(so_far.max((so_far as f64 * size as f64 / blocks.bytes as f64) as u64)));
            }
            let mut chunk: Vec<_> = tokens.drain(..context.min(tokens.len())).collect();
            let Some(first) = chunk.first_mut() else { break };
            *first = start.unwrap_or(*first);
            visit(&chunk)?;
            done += chunk.len() as u64;
            bar.set_position(done);
        }
        ensure!(done > 0, "{} is empty", self.path.display());
        Ok(done)
    }
}

/// Reads text block by block.
struct Blocks<R> {
    source: R,
    unread: Vec<u8>,
    /// How many have been tokenised.
    bytes: u64,
    has_ended: bool,
}

impl<R: Read> Blocks<R> {
    fn new(source: R) -> Self {
        Self { source, unread: Vec::new(), bytes: 0, has_ended: false }
    }

    /// Appends the tokens of the next block.
    fn tokenize(&mut self, tokenizer: &Tokenizer, tokens: &mut Vec<u32>) -> Result<()> {
        self.has_ended = self.source.by_ref().take(BLOCK as u64).read_to_end(&mut self.unread)? < BLOCK;
        let end = if self.has_ended { self.unread.len() } else { boundary(&self.unread) };
        let text = input::clean(self.unread.drain(..end).collect(), self.bytes == 0, self.has_ended)?;
        // A tokenizer treats the start of a text specially, so later blocks go after a word whose tokens are dropped.
        let lead = if self.bytes == 0 { None } else { Some(if text.starts_with(' ') { "a" } else { "a\n" }) };
        self.bytes += end as u64;
        if !text.is_empty() {
            let encode = |text: &str| tokenizer.encode(text, Spellings::Literal);
            let (all, before) =
                (encode(&format!("{}{text}", lead.unwrap_or_default()))?, lead.map(encode).transpose()?);
            let shared = all.iter().zip(before.unwrap_or_default()).take_while(|(a, b)| **a == *b).count();
            tokens.extend(&all[shared..]);
        }
        Ok(())
    }
}

/// A late place to cut where no token spans the cut: before the space between two words, or else at the start of a
/// line. Failing both it is the start of a character.
fn boundary(bytes: &[u8]) -> usize {
    let last = |fits: fn(&[u8]) -> bool| bytes.windows(3).rposition(fits).map(|at| at + 1);
    let is_late = |at: &usize| *at > bytes.len() / 2;
    let between_words =
        last(|near| near[0].is_ascii_alphanumeric() && near[1] == b' ' && near[2].is_ascii_alphabetic());
    let line = || last(|near| near[0] == b'\n' && near[1].is_ascii_alphabetic() | (near[1] >= 0xc0));
    let character = || last(|near| near[0] != b'\r' && near[1] & 0xc0 != 0x80);
    between_words.filter(is_late).or_else(|| line().filter(is_late)).or_else(character).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use moe_models::Checkpoint;

    use super::*;

    #[test]
    fn blocks_give_the_tokens_of_the_whole_text_however_it_was_saved() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/granitemoeshared");
        let tokenizer = Checkpoint::open_folder(&fixture).unwrap().tokenizer().unwrap().unwrap();
        for unit in ["some words, and é more\n", "漢字だけ\n", "🦀", "\n"] {
            let text = unit.repeat(3 * BLOCK / unit.len()) + ".";
            let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
            let (mut blocks, mut tokens) = (Blocks::new(saved.as_bytes()), Vec::new());
            while !blocks.has_ended {
                blocks.tokenize(&tokenizer, &mut tokens).unwrap();
                assert!(blocks.unread.len() <= BLOCK);
            }
            assert!(tokens == tokenizer.encode(&text, Spellings::Literal).unwrap(), "{unit:?}");
        }
    }
}
