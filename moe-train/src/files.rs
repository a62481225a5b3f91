//! Files that are whole or absent, whenever the process dies.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use crate::{Result, error::At};

/// Lets `write` make a file beside `path`, then syncs that and renames it.
pub(crate) fn replace_with<T>(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<T>) -> Result<T> {
    let partial = path.with_added_extension("partial");
    let attempt = || {
        let mut file = BufWriter::with_capacity(1 << 20, File::create(&partial).at(path)?);
        let made = write(&mut file)?;
        file.into_inner().at(path)?.sync_all().at(path)?;
        fs::rename(&partial, path).at(path)?;
        sync_parent(path).map(|()| made)
    };
    // The failure to report is the first one.
    attempt().inspect_err(|_| drop(fs::remove_file(&partial)))
}

pub(crate) fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace_with(path, |file| file.write_all(contents.as_ref()).at(path))
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    if path.exists() { fs::remove_file(path).at(path) } else { Ok(()) }
}

pub(crate) fn sync_parent(path: &Path) -> Result<()> {
    match path.parent().filter(|_| cfg!(unix)) {
        Some(folder) => File::open(folder).and_then(|folder| folder.sync_all()).at(folder),
        None => Ok(()),
    }
}

/// A text file without its byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path).at(path)?.trim_start_matches('\u{feff}').into())
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| format!("is damaged: {error}")).at(path)
}

pub(crate) fn pretty(value: &serde_json::Value) -> String {
    format!("{value:#}\n")
}
