//! Text and token ids, as people save and type them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow};

/// Far more than any context holds. Texts to score, analyse or train on are streamed, and have no limit.
const MAX_TEXT_MIB: u64 = 256;

pub fn read_file(path: &Path) -> Result<String> {
    let read = || read_text(File::open(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Text without what editors and shells add to it: a byte-order mark, carriage returns and the final line break.
pub fn read_text(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take((MAX_TEXT_MIB << 20) + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() as u64 <= MAX_TEXT_MIB << 20, "it is larger than the limit of {MAX_TEXT_MIB} MiB");
    clean(bytes, true, true)
}

/// The same for a piece of a text, which may be its first and its last.
pub fn clean(bytes: Vec<u8>, is_first: bool, is_last: bool) -> Result<String> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| anyhow!("it is not UTF-8 text; save it as UTF-8"))?;
    let mut text = if is_first { text.trim_start_matches('\u{feff}') } else { &text }.replace("\r\n", "\n");
    text.truncate(text.strip_suffix('\n').filter(|_| is_last).map_or(text.len(), str::len));
    Ok(text)
}

/// A list such as `5,9,2`.
#[derive(Debug, Clone)]
pub struct TokenIds(pub Vec<u32>);

impl std::str::FromStr for TokenIds {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let id = |id: &str| id.trim().parse().map_err(|_| format!("`{id}` is not a token id; write ids as 5,9,2"));
        list.split(',').map(id).collect::<Result<_, _>>().map(Self)
    }
}
