//! Writing a quantised checkpoint, which appears whole or not at all.

use std::path::Path;

use moe_core::HostMatrix;
use rayon::prelude::*;

use super::{Output, Quantizer, Recipe};
use crate::{
    Checkpoint, Error, Param, Progress, Result,
    checkpoint::{
        Existing,
        folder::{finish, publish},
    },
};

/// Writes `source`, quantised, into the new or empty `folder`. Its config comes last, so it opens only when it is whole.
pub fn export(
    source: &Checkpoint,
    recipe: Recipe,
    quantizer: &dyn Quantizer,
    folder: &Path,
    progress: &Progress,
) -> Result<()> {
    publish(folder, Existing::Refuse, |files| write(source, recipe, quantizer, files, progress))
}

/// Writes `source`, quantised, into the empty `folder`, and syncs it.
pub(super) fn write(
    source: &Checkpoint,
    recipe: Recipe,
    quantizer: &dyn Quantizer,
    folder: &Path,
    progress: &Progress,
) -> Result<()> {
    if source.storage.recipe.is_some() {
        return Err(Error::file(source.folder(), "is already quantised; use it as stored, or convert the original"));
    }
    let mut config = source.config_of_copy()?;
    let output = Output::create(source, recipe, folder, progress)?;
    quantizer.calibrate(source, &output, progress)?;
    write_remaining(source, quantizer, &output)?;
    output.sync()?;
    // That of a wrapped text model would win over ours.
    config.0.get_mut("text_config").and_then(|text| text.as_object_mut()?.remove("quantization_config"));
    config.0.insert("quantization_config".into(), recipe.to_config());
    finish(folder, &config, &source.companions()?)
}

/// Writes the matrices that calibration has not. It holds one per thread, so the model need not fit in memory.
fn write_remaining(source: &Checkpoint, quantizer: &dyn Quantizer, output: &Output) -> Result<()> {
    let write = |param: &Param, index, matrix: &HostMatrix| match output.recipe().bits(param) {
        Some(bits) => output.put(param, index, &quantizer.quantize(param, index, matrix, bits)?),
        None => output.write(param, index, matrix),
    };
    let mut jobs = Vec::new();
    for param in source.spec.params() {
        let is_lacking = |index: &usize| !output.has(&param, *index);
        if let Some(located) = source.weights.locate(&param)? {
            jobs.extend(located.into_iter().enumerate().filter(|(index, _)| is_lacking(index)).map(|job| (param, job)));
            continue;
        }
        let matrices = source.weights.checked(&param)?;
        (0..param.count)
            .into_par_iter()
            .filter(is_lacking)
            .try_for_each(|index| write(&param, index, &matrices[index]))?;
    }
    // A bridge hands jobs out in order, so both files are walked from start to end.
    jobs.into_iter().par_bridge().try_for_each(|(param, (index, located))| write(&param, index, &located.read()?))
}
