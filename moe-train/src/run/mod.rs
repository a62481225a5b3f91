//! A run from its start, or from its checkpoint, to its end.

mod output;
mod steps;

use std::{path::Path, sync::Arc};

use moe_core::{Cx, Load, description::Registry};
use moe_learn::{Alone, Learner, Team};
use moe_models::{Checkpoint, ModelSpec, Param, Progress, model::RoutedExperts};
pub(crate) use output::Finished;

use crate::{
    Error, Recipe, Record, Result, Summary,
    blueprint::Blueprint,
    data::{self, Dataset, Source, Vocabulary},
    health,
    metrics::Metrics,
    state::{Folder, Header, Identity},
};

/// What a run is given besides its recipe.
#[derive(Clone)]
pub struct Job<'a> {
    /// Text, or JSON lines.
    pub data: &'a Path,
    /// Where everything is written. It must be new or empty, unless the run is resumed.
    pub folder: &'a Path,
    /// The model to fine-tune, with the name that an adapter should know it by.
    pub base: Option<(&'a str, &'a Checkpoint)>,
    /// Whether to continue from the folder's checkpoint. Without one, the run starts from the beginning.
    pub resume: bool,
    /// What the kinds under the recipe's `moe` mean.
    pub registry: Arc<Registry>,
    /// The bytes that are free on the device, to refuse at once a model that cannot fit.
    pub memory: Option<u64>,
    /// Shows the download of a tokenizer.
    pub progress: Progress,
    /// The ranks that train together. All must see `data` and `folder`; only the first writes.
    pub team: Arc<dyn Team>,
}

impl<'a> Job<'a> {
    /// A new model, with the built-in strategies.
    pub fn new(data: &'a Path, folder: &'a Path) -> Self {
        let (registry, progress) = Default::default();
        Self { data, folder, base: None, resume: false, registry, memory: None, progress, team: Arc::new(Alone) }
    }

    fn writes(&self) -> bool {
        self.team.rank() == 0
    }

    pub(crate) fn checkpoint(&self) -> Option<&'a Checkpoint> {
        self.base.map(|(_, checkpoint)| checkpoint)
    }
}

/// Follows a run, and may stop it. `()` does neither.
pub trait Observer {
    /// The steps after the first `done` of `steps` begin.
    fn begin(&mut self, _folder: &Path, _done: u64, _steps: u64) {}

    /// A step is done. `loads` has each Mixture-of-Experts block's, with the number of its layer.
    fn step(&mut self, _record: &Record, _loads: &[(usize, Load)]) {}

    /// A note or a warning, for people.
    fn note(&mut self, _text: &str) {}

    /// Asked after each step. If so, the run saves and returns.
    fn wants_stop(&mut self) -> bool {
        false
    }
}

impl Observer for () {}

/// A recipe that has been checked against its model. Nothing has been written yet.
pub(crate) struct Prepared<'a> {
    source: Source,
    vocabulary: Vocabulary,
    blueprint: Blueprint<'a>,
    settings: moe_learn::Settings,
}

impl<'a> Prepared<'a> {
    pub fn new(cx: &Cx, recipe: &Recipe, job: &Job<'a>) -> Result<Self> {
        recipe.check()?;
        let source = Source::open(job.data)?;
        let vocabulary = match (&recipe.data.tokenizer, job.checkpoint()) {
            (None, Some(base)) => Vocabulary::of(base)?
                .ok_or_else(|| Error::recipe("data.tokenizer", "the model has none; name one, or `bytes`"))?,
            (name, _) => Vocabulary::new(name.as_deref().unwrap_or("bytes"), source.is_chat(), &job.progress)?,
        };
        let blueprint = Blueprint::new(cx, recipe, job.checkpoint(), &vocabulary, &job.registry)?;
        let settings = recipe.settings(&blueprint.spec)?;
        let trained = blueprint.spec.params().filter(|param| settings.trains(param));
        let held = |param: &Param| {
            if RoutedExperts::holds(param) { job.team.share(param.count, 0).len() } else { param.count }
        };
        let trained: u64 = trained.map(|param| held(&param) as u64 * param.matrix_len()).sum();
        // Its value, its gradient and two moments, and with several passes the sum of their gradients.
        let each = size_of::<f32>() as u64 * if recipe.micro_batch() < recipe.data.batch { 5 } else { 4 };
        if let Some(memory) = job.memory.filter(|memory| trained > memory / each) {
            let [needed, memory] = [trained as f64 * each as f64, memory as f64].map(|bytes| bytes / 1e9);
            let problem = format!(
                "{trained} parameters need {needed:.1} GB with their gradients and moments, and {memory:.1} are free; \
                 train fewer, use the recipe `lora`, or choose a smaller model"
            );
            return Err(Error::recipe("trained", problem));
        }
        // The rows of a conversation may be far shorter than the context.
        if let Some(memory) = job.memory.filter(|_| !source.is_chat()) {
            require_room_for_pass(recipe, &blueprint.spec, job.team.share(recipe.micro_batch(), 0).len(), memory)?;
        }
        if recipe.lora.is_some() {
            let mut adapted = blueprint.spec.params().filter(|param| settings.adapts(param));
            adapted.try_for_each(|param| crate::adapter::check_target(&blueprint.config, &blueprint.spec, &param))?;
        }
        Ok(Self { source, vocabulary, blueprint, settings })
    }
}

/// Refuses a pass of `rows` whose activations cannot fit. It counts only those that every family keeps for its gradient.
fn require_room_for_pass(recipe: &Recipe, spec: &ModelSpec, rows: usize, memory: u64) -> Result<()> {
    // The input of each of a layer's two blocks and, unless they are computed again, that input normalised.
    let per_layer = spec.width * if recipe.recompute { 2 } else { 4 };
    let tokens = rows * recipe.data.context;
    let needed = tokens as f64 * (spec.layers.len() * per_layer * size_of::<f32>()) as f64;
    if needed <= memory as f64 {
        return Ok(());
    }
    let [needed, memory] = [needed, memory as f64].map(|bytes| bytes / 1e9);
    let problem = format!(
        "a pass of {tokens} tokens needs over {needed:.1} GB, and {memory:.1} are free; lower this, which keeps the batch"
    );
    Err(Error::recipe("data.micro_batch", problem))
}

/// Trains on the backend of `cx`, and leaves a checkpoint or an adapter in the job's folder.
pub fn train(cx: &Cx, recipe: &Recipe, job: &Job, observer: &mut dyn Observer) -> Result<Summary> {
    let prepared = Prepared::new(cx, recipe, job)?;
    let folder = if job.writes() { Folder::open(job.folder, job.resume)? } else { Folder::visit(job.folder) };
    Run::start(cx, recipe, job, prepared, &folder, observer).inspect_err(|_| folder.abandon())?.finish(observer)
}

struct Run<'a> {
    cx: &'a Cx,
    recipe: &'a Recipe,
    job: &'a Job<'a>,
    folder: &'a Folder,
    vocabulary: Vocabulary,
    blueprint: Blueprint<'a>,
    dataset: Dataset,
    learner: Learner,
    metrics: Metrics,
    header: Header,
    /// The step of the checkpoint on disk.
    saved: Option<u64>,
}

impl<'a> Run<'a> {
    fn start(
        cx: &'a Cx,
        recipe: &'a Recipe,
        job: &'a Job<'a>,
        Prepared { source, vocabulary, blueprint, settings }: Prepared<'a>,
        folder: &'a Folder,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let (saved, tokens) = (folder.saved()?, folder.private("tokens.bin"));
        // A chat template may write today's date, so tokenising again could change the rows.
        let token_bytes = || tokens.metadata().map_or(0, |file| file.len());
        let digest = if !job.writes() || saved.as_ref().is_some_and(|saved| saved.header.token_bytes == token_bytes()) {
            source.digest()?
        } else {
            let data::Encoded { digest, cut, left_out } =
                data::encode(source, &vocabulary, recipe.data.context, &tokens)?;
            if cut + left_out > 0 {
                observer.note(&format!(
                    "warning: conversations longer than `data.context`: {cut} cut short, and {left_out} left out"
                ));
            }
            digest
        };
        let identity = Identity::new(recipe, digest, job.checkpoint())?;
        let mut header = Header { step: 0, initial_valid_loss: None, token_bytes: token_bytes(), identity };
        match &saved {
            Some(saved) => {
                let refuse = |problem| Error::file(job.folder, format!("{problem}; choose a new folder"));
                let changes = header.identity.changes_since(&saved.header.identity).map_err(refuse)?;
                if saved.header.step > recipe.steps {
                    return Err(Error::recipe("steps", format!("the run has already taken {}", saved.header.step)));
                }
                if !changes.is_empty() {
                    observer.note(&format!("note: this changes {}", changes.join(", ")));
                }
                header =
                    Header { step: saved.header.step, initial_valid_loss: saved.header.initial_valid_loss, ..header };
            }
            None if job.resume => observer.note("note: there is no checkpoint yet, so the run starts from step 1"),
            None => {}
        }
        if job.base.is_some() && !recipe.model.0.is_empty() {
            observer.note("note: --from gives the model, so the recipe's [model] is not used");
        }

        // The other ranks also wait here for the tokens.
        if job.team.of_first(header.step as u32)? != header.step as u32 || !tokens.exists() {
            return Err(Error::file(job.folder, "is not the folder that rank 0 writes; all ranks must share one"));
        }
        let dataset = Dataset::open(&tokens, &vocabulary, &recipe.data)?;
        let learner = Learner::in_team(cx, &blueprint.spec, &blueprint, settings, job.team.clone())?;
        saved.iter().try_for_each(|saved| saved.restore(&learner))?;
        health::cautions(learner.model()).iter().for_each(|caution| observer.note(caution));
        let (metrics, saved) = (Metrics::unwritten(job.folder), saved.map(|saved| saved.header.step));
        let mut run = Self { cx, recipe, job, folder, vocabulary, blueprint, dataset, learner, metrics, header, saved };
        if let Some((name, _)) = job.base.filter(|_| run.header.step == 0) {
            run.score_base(name)?;
        }
        if job.writes() {
            run.metrics = Metrics::open(job.folder, run.header.step)?;
        }
        Ok(run)
    }
}
