//! Telling checkpoints apart without reading them, since no rank is to read all of one.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use moe_models::{Error, Result};

/// Spread evenly over the files. A change to 1% of the bytes is missed about once in a billion.
const SAMPLES: u64 = 2048;
const SAMPLE_BYTES: u64 = 1024;

/// A short hash of the sizes of some files, and of 2 MiB of samples from all over them.
pub fn files_digest(files: &[PathBuf]) -> Result<String> {
    let mut hash = blake3::Hasher::new();
    for path in files {
        sample(path, SAMPLES.div_ceil(files.len() as u64), &mut hash)
            .map_err(|error| Error::File { path: path.clone(), problem: error.to_string() })?;
    }
    Ok(short(hash.finalize()))
}

fn sample(path: &Path, count: u64, hash: &mut blake3::Hasher) -> io::Result<()> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    hash.update(&len.to_le_bytes());
    for start in (0..len).step_by((len / count).max(SAMPLE_BYTES) as usize) {
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut (&file).take(SAMPLE_BYTES), hash)?;
    }
    Ok(())
}

/// A short hash of a text.
pub fn text_digest(text: &str) -> String {
    short(blake3::hash(text.as_bytes()))
}

/// Enough of a hash to compare, and short enough to show.
fn short(hash: blake3::Hash) -> String {
    hash.to_hex()[..12].into()
}
