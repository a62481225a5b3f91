//! Files that appear whole or not at all.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::{Error, Result, error::At};

/// A file that takes its name, in place of any older one, when it is finished. If it is dropped, nothing changes.
#[derive(Debug)]
pub struct NewFile {
    path: PathBuf,
    draft: NamedTempFile,
}

impl NewFile {
    /// Starts the file, so that a bad path is reported before any slow work.
    pub fn create(path: &Path) -> Result<Self> {
        if path.exists() && !path.is_file() {
            return Err(Error::file(path, "is not a plain file; give the name of a file to write"));
        }
        // A link keeps pointing at the file.
        let target = path.canonicalize().or_else(|_| std::path::absolute(path)).at(path)?;
        let (folder, name) = (target.parent().unwrap_or(&target), target.file_name().unwrap_or_default());
        // A draft that a killed process leaves is in plain sight. Unlike a temporary file, it has the usual permissions.
        let draft =
            tempfile::Builder::new().prefix(name).suffix(".partial").make_in(folder, |path| File::create_new(path));
        Ok(Self { draft: draft.at(path)?, path: target })
    }

    /// Fails unless any older file is empty or of the same kind: one that has this `start`.
    pub fn require_same_kind(&self, start: &[u8]) -> Result<()> {
        let (path, mut found) = (&self.path, Vec::new());
        if path.exists() {
            File::open(path).and_then(|old| old.take(start.len() as u64).read_to_end(&mut found)).at(path)?;
        }
        if !found.is_empty() && found != start {
            return Err(Error::file(path, "is a file of another kind, so it is not replaced; choose another name"));
        }
        Ok(())
    }

    /// Where it will be.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What to write to.
    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    /// Syncs it, and gives it its name.
    pub fn finish(self) -> Result<()> {
        self.file().sync_all().at(&self.path)?;
        self.draft.persist(&self.path).map(drop).at(&self.path)
    }
}
