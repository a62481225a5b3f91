//! Results on stdout; notes and progress on stderr. Nothing here panics on a closed pipe, as `println!` would.

use std::{
    fmt::Display,
    io::{self, Write},
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use moe_models::Progress;

use crate::parallel;

/// Writes part of a result at once.
pub fn show(text: impl Display) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")?;
    stdout.flush()
}

pub fn show_line(text: impl Display) -> io::Result<()> {
    show(format_args!("{text}\n"))
}

/// Labels and their values, in two columns.
pub fn show_table(rows: &[(&str, String)]) -> io::Result<()> {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    rows.iter().try_for_each(|(label, value)| show_line(format_args!("{label:width$}  {value}")))
}

pub fn note(text: impl Display) {
    if parallel::follows() {
        return;
    }
    // With stderr gone there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{text}");
}

/// A bar that is drawn only on a terminal, and clears itself. `amount` is an indicatif template.
pub fn bar(amount: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {amount}, {{eta}} left"));
    ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
        .with_style(style.expect("our templates are valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Shows downloads and conversions, one after another, until it is dropped.
pub struct Bars(ProgressBar);

impl Default for Bars {
    fn default() -> Self {
        Self(bar("{bytes}/{total_bytes}"))
    }
}

impl Bars {
    pub fn progress(&self) -> Progress {
        let bar = self.0.clone();
        Progress::new(move |task, done, total| {
            if bar.message() != task {
                bar.set_message(task.to_owned());
                bar.reset();
                if bar.is_hidden() {
                    note(task);
                }
            }
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
        })
    }
}
