//! One table of every command and interface, each beside a peer that does the same job.

mod rows;
mod shell;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rows::{Row, Rows};
use shell::{Shell, Timing};

use super::median;
use crate::process::{build_cli, root};

#[derive(clap::Args)]
pub struct Options {
    /// Only the rows whose names start with one of these
    names: Vec<String>,
    /// A path that rows need; xtask/bench/rows.toml lists them. A command that lacks one is left out
    #[arg(long, value_name = "NAME=PATH", value_parser = assignment)]
    with: Vec<(String, String)>,
    /// Where inputs are made, and kept for the next run [default: target/bench]
    #[arg(long)]
    folder: Option<PathBuf>,
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// Time one side of each row, and not both
    #[arg(long)]
    only: Option<Side>,
    /// Make the inputs of the rows and print their names, but time nothing
    #[arg(long)]
    prepare: bool,
    /// Time this moe-cli instead of building one
    #[arg(long)]
    cli: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Side {
    Moe,
    Peer,
}

/// Commands run in folders of their own, so a path becomes absolute. A hub id stays as it is.
fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=PATH")?;
    let path = std::path::absolute(value).ok().filter(|path| path.exists());
    Ok((name.into(), path.map_or(value.into(), |path| path.display().to_string())))
}

pub fn run(options: &Options) -> Result<()> {
    let Rows { defaults, inputs, mut rows } = Rows::read()?;
    for name in &options.names {
        ensure!(rows.iter().any(|row| row.name.starts_with(name)), "no row's name starts with `{name}`");
    }
    rows.retain(|row| options.names.is_empty() || options.names.iter().any(|name| row.name.starts_with(name)));
    let cli = options.cli.clone().map_or_else(build_cli, |path| Ok(std::path::absolute(path)?))?;
    let own = [("moe", cli.display().to_string()), ("root", root().display().to_string())];
    let own = own.into_iter().chain([("threads", options.threads.to_string())]).map(|(name, it)| (name.into(), it));
    let variables = defaults.into_iter().chain(own).chain(options.with.clone()).collect();
    let shell = Shell::new(variables, inputs, &options.folder.clone().unwrap_or(root().join("target/bench")))?;
    if !options.prepare {
        println!("| Row | Measures | moe | Peak MB | Peer | Its figure | Peak MB | Ratio |");
        println!("|---|---|--:|--:|---|--:|--:|--:|");
    }
    let mut failures = 0;
    for row in &rows {
        match line(&shell, row, options) {
            Ok(line) => println!("{line}"),
            Err(error) => {
                eprintln!("{}: {error:#}", row.name);
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} rows failed", rows.len());
    Ok(())
}

/// Times our command and the peer's in alternation.
fn line(shell: &Shell, row: &Row, options: &Options) -> Result<String> {
    let mut commands = Vec::new();
    for (side, command) in [(Side::Moe, Some(&row.run)), (Side::Peer, row.peer.as_ref().map(|peer| &peer.run))] {
        let command = command.filter(|_| options.only.is_none_or(|only| only == side));
        let lacking = command.map_or(Ok(None), |command| shell.prepare(command))?;
        lacking.iter().for_each(|name| eprintln!("{}: a command is left out; it needs --with {name}=PATH", row.name));
        commands.push(command.filter(|_| lacking.is_none()));
    }
    if options.prepare {
        return Ok(row.name.clone());
    }
    let mut sides = [Vec::new(), Vec::new()];
    for _ in 0..row.rounds.map_or(1, usize::from) {
        for (command, timings) in commands.iter().zip(&mut sides) {
            timings.extend(command.map(|command| shell.time(command, row.rates.len())).transpose()?);
        }
    }
    Ok(cells(row, &sides))
}

fn cells(row: &Row, [ours, theirs]: &[Vec<Timing>; 2]) -> String {
    let figures = |rounds: usize, of: &dyn Fn(usize, usize) -> f64| {
        let medians = (0..row.rates.len().max(1)).filter(|_| rounds > 0);
        let medians = medians.map(|figure| rounded(median((0..rounds).map(|round| of(round, figure)))));
        medians.collect::<Vec<_>>().join(" / ")
    };
    let side = |timings: &[Timing]| {
        let peak = timings.iter().map(|timing| timing.peak_bytes).max().map(|bytes| (bytes / 1_000_000).to_string());
        let values = figures(timings.len(), &|round, figure| timings[round].figures[figure]);
        format!("{values} | {}", peak.unwrap_or_default())
    };
    // Above one, we are the faster.
    let ratio = |round: usize, figure: usize| {
        let ratio = ours[round].figures[figure] / theirs[round].figures[figure];
        if row.rates.is_empty() { ratio.recip() } else { ratio }
    };
    let ratios = figures(ours.len().min(theirs.len()), &ratio);
    let measures = if row.rates.is_empty() { "seconds".into() } else { row.rates.join(" / ") };
    let peer = row.peer.as_ref().filter(|_| !theirs.is_empty()).map_or("", |peer| &peer.name);
    format!("| `{}` | {measures} | {} | {peer} | {} | {ratios} |", row.name, side(ours), side(theirs))
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1].iter().take_while(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

#[test]
fn a_ratio_is_the_median_over_rounds_and_above_one_where_we_are_faster() {
    let timings = |figures: [f64; 3]| figures.map(|it| Timing { figures: vec![it], peak_bytes: it as u64 * 1_000_000 });
    let sides = [timings([1.0, 2.0, 9.0]).into(), timings([4.0, 6.0, 9.0]).into()];
    let mut row: Row = toml::from_str("name = 'a'\nrun = ''\npeer = { name = 'b', run = '' }").unwrap();
    assert_eq!(cells(&row, &sides), "| `a` | seconds | 2.00 | 9 | b | 6.00 | 9 | 3.00 |");
    row.rates.push("decode".into());
    assert_eq!(cells(&row, &sides), "| `a` | decode | 2.00 | 9 | b | 6.00 | 9 | 0.33 |");
    let [ours, _] = sides;
    assert_eq!(cells(&row, &[ours, Vec::new()]), "| `a` | decode | 2.00 | 9 |  |  |  |  |");
}
