//! Reading and writing a run's files.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use moe_models::{At, NewFile};

use crate::{Error, Result};

/// Lets `write` make a file that takes the place of `path` once it is whole.
pub(crate) fn replace_with<T>(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<T>) -> Result<T> {
    let new = NewFile::create(path)?;
    let mut file = BufWriter::with_capacity(1 << 20, new.file());
    let made = write(&mut file)?;
    file.flush().at(path)?;
    drop(file);
    Ok(new.finish().map(|()| made)?)
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    Ok(if path.exists() { fs::remove_file(path).at(path) } else { Ok(()) }?)
}

/// What `read` finds at `path`, where there must be a file.
pub(crate) fn required<T>(path: &Path, read: fn(&Path) -> moe_models::Result<Option<T>>) -> Result<T> {
    read(path)?.ok_or_else(|| Error::file(path, "does not exist"))
}

pub(crate) fn pretty(value: &serde_json::Value) -> String {
    format!("{value:#}\n")
}
