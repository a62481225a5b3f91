//! Files that appear whole or not at all.

use std::{
    fs::File,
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
