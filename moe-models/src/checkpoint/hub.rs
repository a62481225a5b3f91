//! Models from the Hugging Face hub, through its standard cache.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use hf_hub::{
    HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};

use super::{
    COMPANIONS,
    files::{INDEX_FILE, SINGLE_FILE, weight_files},
};
use crate::{Config, Progress, Storage, family};

/// The files that the caller will read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Config,
    Tokenizer,
    Everything,
}

/// `owner/name[@revision]`.
pub struct Id<'a> {
    owner: &'a str,
    name: &'a str,
    revision: &'a str,
}

impl<'a> Id<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        // Each becomes part of a path in the cache.
        let is_plain = |word: &str| {
            word.starts_with(|first| first != '.')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        [owner, name].into_iter().chain(revision.split('/')).all(is_plain).then_some(Self { owner, name, revision })
    }

    /// The model's snapshot folder, or why there is none. A complete snapshot is used without asking the hub.
    pub fn fetch(&self, need: Need, progress: &Progress) -> Result<PathBuf, String> {
        let repository = hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name));
        let commit = fs::read_to_string(repository.join("refs").join(self.revision));
        let commit = commit.as_deref().map_or(self.revision, str::trim);
        let snapshot = repository.join("snapshots").join(commit);
        let has = |file: &str| snapshot.join(file).exists();
        let has_weights = || weight_files(&snapshot).is_ok_and(|files| files.iter().all(|file| has(file)));
        // Another program may have fetched the weights alone. The cache also records files that the hub lacks.
        let is_settled = |file| has(file) || repository.join(".no_exist").join(commit).join(file).exists();
        let has_tokenizer = ["tokenizer.json", "tokenizer_config.json"].into_iter().all(is_settled);
        let has_rest = || (need == Need::Tokenizer || has_weights()) && (has_tokenizer || is_offline());
        if has("config.json") && (need == Need::Config || has_rest()) {
            return Ok(snapshot);
        }
        if is_offline() {
            return Err(
                "it is no folder, it is not complete in the hub cache, and HF_HUB_OFFLINE forbids a download".into()
            );
        }
        self.download(need, progress)
    }

    fn download(&self, need: Need, progress: &Progress) -> Result<PathBuf, String> {
        let repository = HFClientSync::new().map_err(explain)?.model(self.owner, self.name);
        let get = |file: &str, revision: &str| {
            let listener = Listener { task: format!("Downloading {file}"), progress: progress.clone() };
            match repository.download_file().filename(file).revision(revision).progress(listener).send() {
                Ok(path) => Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => Ok(None),
                Err(error) => Err(explain(error)),
            }
        };
        let config = get("config.json", self.revision)?;
        let snapshot = config.as_deref().and_then(Path::parent).ok_or_else(|| NOT_FOUND.to_owned())?;
        // The branch may move meanwhile.
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        let get_companions = || COMPANIONS.into_iter().try_for_each(|file| get(file, &commit).map(drop));
        if need == Need::Tokenizer {
            get_companions()?;
        }
        if need == Need::Everything {
            // Gigabytes are not worth fetching for a model that would then be refused.
            let check = |config| family::spec(&config).and(Storage::of(&config));
            Config::read(snapshot).and_then(check).map_err(|error| error.to_string())?;
            // Weights come last, so that having them means having everything.
            get_companions()?;
            if get(SINGLE_FILE, &commit)?.is_none() {
                get(INDEX_FILE, &commit)?.ok_or("it has no weights in the safetensors format")?;
                for shard in weight_files(snapshot).map_err(|error| error.to_string())? {
                    get(&shard, &commit)?.ok_or_else(|| format!("its shard {shard} is not on the hub"))?;
                }
            }
        }
        Ok(snapshot.into())
    }
}

const NOT_FOUND: &str = "it is no folder, and the hub shows no such model or revision; check the name, \
                         and set HF_TOKEN if the model is private or gated";

fn explain(error: HFError) -> String {
    match error {
        HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::AuthRequired { .. } => {
            NOT_FOUND.into()
        }
        HFError::Forbidden { .. } => "the hub denies access; accept the model's terms there, and set HF_TOKEN".into(),
        error => format!("the download failed ({error}); check the connection, HF_ENDPOINT and free disk space"),
    }
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

struct Listener {
    task: String,
    progress: Progress,
}

impl ProgressHandler for Listener {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.progress.report(&self.task, file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                self.progress.report(&self.task, *bytes_completed, *total_bytes);
            }
            _ => {}
        }
    }
}
