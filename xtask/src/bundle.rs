//! Packs what a GPU machine needs to verify and time the GPU backends, without Rust or a network.

use std::{
    fs::{self, DirEntry},
    io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::process::{output, root};

/// Each program's name in the bundle, then the package, kind and name of its cargo target.
const PROGRAMS: &[[&str; 4]] = &[
    ["moe-cli", "moe-cli", "bin", "moe-cli"],
    ["cuda-tests", "moe-backend-cuda", "test", "hardware"],
    ["cuda-layer-speed", "moe-backend-cuda", "example", "layer_speed"],
    ["vulkan-tests", "moe-backend-vulkan", "test", "device"],
];
const MOST_BYTES: u64 = 60 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// The folder to make
    #[arg(short, long, default_value = "target/gpu-bundle")]
    out: PathBuf,
    /// A checkpoint folder with an `expected.json`, to check besides the fixtures
    #[arg(long = "case", value_name = "FOLDER", num_args = 1..)]
    cases: Vec<PathBuf>,
    /// The cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
}

/// Copies a folder without Python's caches, and returns its size.
fn copy_folder(from: &Path, to: &Path) -> Result<u64> {
    fs::create_dir_all(to)?;
    let copy = |entry: io::Result<DirEntry>| match entry? {
        entry if entry.file_name() == "__pycache__" => Ok(0),
        entry if entry.path().is_dir() => copy_folder(&entry.path(), &to.join(entry.file_name())),
        entry => Ok(fs::copy(entry.path(), to.join(entry.file_name()))?),
    };
    fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))?.map(copy).sum()
}

/// Builds the programs, strips and compresses them into `out`, and returns their size.
fn add_programs(profile: &str, out: &Path) -> Result<u64> {
    fs::create_dir_all(out)?;
    let mut build = Command::new(env!("CARGO"));
    build.current_dir(root()).args(["build", "--message-format=json-render-diagnostics", "--profile", profile]);
    // The whole workspace's features, so that what `cargo test --workspace` built is reused.
    build.arg("--workspace");
    for [_, _, kind, target] in PROGRAMS {
        build.args([&format!("--{kind}"), *target]);
    }
    let messages: Vec<serde_json::Value> =
        output(&mut build)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let add = |[name, package, _, target]: &[&str; 4]| {
        let manifest = root().join(package).join("Cargo.toml");
        let built = messages.iter().filter(|message| message["manifest_path"].as_str() == manifest.to_str());
        let built = built
            .filter(|message| message["target"]["name"] == *target)
            .find_map(|message| message["executable"].as_str());
        output(
            Command::new("strip")
                .arg(built.with_context(|| format!("cargo built no {target}"))?)
                .arg("-o")
                .arg(out.join(name)),
        )?;
        output(Command::new("gzip").arg("-f").arg(out.join(name)))?;
        Ok(fs::metadata(out.join(format!("{name}.gz")))?.len())
    };
    PROGRAMS.iter().map(add).sum()
}

pub fn run(Options { out, cases, profile }: &Options) -> Result<()> {
    let mut bytes = copy_folder(&root().join("xtask/gpu"), out)?;
    bytes += copy_folder(&root().join("fixtures"), &out.join("fixtures"))?;
    for case in cases {
        ensure!(case.join("expected.json").exists(), "{} has no expected.json", case.display());
        bytes += copy_folder(case, &out.join("cases").join(case.canonicalize()?.file_name().unwrap_or_default()))?;
    }
    bytes += add_programs(profile, &out.join("programs"))?;
    ensure!(bytes <= MOST_BYTES, "the bundle has {} MiB, and should have at most 60; give fewer cases", bytes >> 20);
    eprintln!("Copy {} ({} MiB) to the GPU machine, and run `python3 run.py` in it.", out.display(), bytes >> 20);
    Ok(())
}
