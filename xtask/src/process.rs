//! Running other programs.

use std::{
    fmt::Debug,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

use anyhow::{Context, Result, ensure};

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// What a command prints. If it fails, the error has the end of its messages.
pub fn output(command: &mut Command) -> Result<String> {
    output_and_messages(command).map(|[output, _]| output)
}

/// The same, then what it prints to stderr.
pub fn output_and_messages(command: &mut Command) -> Result<[String; 2]> {
    let done = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let [output, messages] = [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    require_success(command, done.status, &messages)?;
    Ok([output, messages])
}

/// Unless a command succeeded, an error with the end of its messages.
pub fn require_success(command: impl Debug, status: ExitStatus, messages: &str) -> Result<()> {
    let tail: Vec<_> = messages.lines().skip(messages.lines().count().saturating_sub(10)).collect();
    ensure!(status.success(), "{command:?} ended with {status}:\n{}", tail.join("\n"));
    Ok(())
}

/// Builds the release program, and returns where it is.
pub fn build_cli() -> Result<PathBuf> {
    let status = Command::new(env!("CARGO")).args(["build", "--release"]).current_dir(root()).status()?;
    ensure!(status.success(), "the release build failed");
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    Ok(root().join(target).join("release/moe-cli"))
}
