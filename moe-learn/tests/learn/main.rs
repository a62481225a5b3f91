//! Whole models that learn.

mod families;
mod steps;

use std::path::{Path, PathBuf};

use moe_backend_cpu::Cpu;
use moe_core::{Cx, Tensor};
use moe_learn::{Learner, Row, Settings};
use moe_models::Checkpoint;

fn cpu() -> Cx {
    Cx::new(Cpu::device(2).unwrap())
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn open(cx: &Cx, folder: &Path, settings: Settings) -> Learner {
    let checkpoint = Checkpoint::open_folder(folder).unwrap();
    Learner::new(cx, &checkpoint.spec, &*checkpoint.weights, settings).unwrap()
}

/// Rows of these lengths, of ids that every tiny model has.
fn rows(lens: &[u32]) -> Vec<Row> {
    lens.iter().map(|&len| Row::next_tokens(&(0..len).map(|at| 4 + (at * at + len) % 19).collect::<Vec<_>>())).collect()
}

fn read(cx: &Cx, tensor: &Tensor) -> Vec<f32> {
    cx.read(tensor).unwrap()
}

/// Within `share` of the largest expected value.
#[track_caller]
fn assert_close(name: &str, found: &[f32], expected: &[f32], share: f32) {
    let largest = expected.iter().fold(0.0_f32, |most, value| most.max(value.abs()));
    assert_eq!(found.len(), expected.len(), "{name}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= share * largest, "{name}: {found} is not {expected}");
    }
}
