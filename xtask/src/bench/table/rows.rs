//! What the table times, as `xtask/bench/rows.toml` has it.

use std::{collections::BTreeMap, fs, num::NonZeroUsize};

use anyhow::Result;
use serde::Deserialize;

use crate::process::root;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rows {
    /// The values of variables that the command line does not give.
    pub defaults: BTreeMap<String, String>,
    /// Variables that name a file or a folder, and the commands that make it as `out`.
    pub inputs: BTreeMap<String, String>,
    #[serde(rename = "row")]
    pub rows: Vec<Row>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub name: String,
    /// Makes one row of each. It replaces `{}` in the commands, and its first word does so in the name.
    #[serde(default)]
    each: Vec<String>,
    /// What the numbers on a command's last line are. Without any, the row has the time from launch to exit.
    #[serde(default)]
    pub rates: Vec<String>,
    pub rounds: Option<NonZeroUsize>,
    pub run: String,
    pub peer: Option<Peer>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peer {
    pub name: String,
    pub run: String,
}

impl Rows {
    pub fn read() -> Result<Self> {
        let file: Self = toml::from_str(&fs::read_to_string(root().join("xtask/bench/rows.toml"))?)?;
        Ok(Self { rows: file.rows.iter().flat_map(Row::variants).collect(), ..file })
    }
}

impl Row {
    fn variants(&self) -> Vec<Self> {
        let variant = |words: &String| Self {
            name: self.name.replace("{}", words.split(' ').next().unwrap_or_default()),
            run: self.run.replace("{}", words),
            peer: self.peer.clone().map(|peer| Peer { run: peer.run.replace("{}", words), ..peer }),
            ..self.clone()
        };
        if self.each.is_empty() { vec![self.clone()] } else { self.each.iter().map(variant).collect() }
    }
}

#[test]
fn every_row_has_a_name_of_its_own_and_no_gap_left() {
    let rows = Rows::read().unwrap().rows;
    let names: std::collections::HashSet<_> = rows.iter().map(|row| &row.name).collect();
    assert!(names.len() == rows.len() && names.contains(&"start/q4".to_owned()));
    assert!(rows.iter().all(|row| !row.name.contains("{}") && !row.run.contains("{}")));
}
