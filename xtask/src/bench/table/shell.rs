//! Running the table's commands, and making the inputs that they name.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use wait4::Wait4;

use crate::process::{require_success, root};

pub struct Shell {
    variables: BTreeMap<String, String>,
    inputs: BTreeMap<String, String>,
    folder: PathBuf,
}

/// One run of one command.
pub struct Timing {
    /// The rates that it printed, or its seconds.
    pub figures: Vec<f64>,
    /// That of its largest process, with the mapped files that it touched.
    pub peak_bytes: u64,
}

impl Shell {
    /// `inputs` are made in `folder`, unless `variables` has them.
    pub fn new(
        mut variables: BTreeMap<String, String>,
        mut inputs: BTreeMap<String, String>,
        folder: &Path,
    ) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let folder = folder.canonicalize()?;
        inputs.retain(|name, _| !variables.contains_key(name));
        variables.extend(inputs.keys().map(|name| (name.clone(), folder.join(name).display().to_string())));
        Ok(Self { variables, inputs, folder })
    }

    /// Makes the inputs of `command`, or returns a variable that nothing gives.
    pub fn prepare<'a>(&'a self, command: &'a str) -> Result<Option<&'a str>> {
        let names = command.split('$').skip(1).filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next());
        for name in names.filter(|name| name.starts_with(char::is_lowercase)) {
            if !self.variables.contains_key(name) {
                return Ok(Some(name));
            }
            if let Some(maker) = self.inputs.get(name).filter(|_| !self.folder.join(name).exists()) {
                if let Some(lacking) = self.prepare(maker)? {
                    return Ok(Some(lacking));
                }
                let scratch = TempDir::new_in(&self.folder)?;
                self.run(maker, scratch.path(), 0)?;
                fs::rename(scratch.path().join("out"), self.folder.join(name))?;
            }
        }
        Ok(None)
    }

    /// Runs a command that prints so many `rates`, in an empty folder.
    pub fn time(&self, command: &str, rates: usize) -> Result<Timing> {
        self.run(command, TempDir::new_in(&self.folder)?.path(), rates)
    }

    fn run(&self, command: &str, scratch: &Path, rates: usize) -> Result<Timing> {
        let [output, messages] = ["stdout", "stderr"].map(|name| scratch.join(name));
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut bash = Command::new("bash");
        bash.args(["-c", command]).current_dir(scratch).envs(&self.variables).env("PORT", port.to_string());
        bash.env("BASH_ENV", root().join("xtask/bench/prelude.sh"));
        bash.stdin(Stdio::null()).stdout(File::create(&output)?).stderr(File::create(&messages)?);
        let start = Instant::now();
        let ended = bash.spawn().context("cannot start bash")?.wait4()?;
        let mut figures = vec![start.elapsed().as_secs_f64()];
        require_success(command, ended.status, &String::from_utf8_lossy(&fs::read(messages)?))?;
        if rates > 0 {
            let output = fs::read_to_string(output)?;
            let line = output.lines().last().unwrap_or_default();
            figures = line.split_whitespace().map_while(|word| word.parse().ok()).take(rates).collect();
            ensure!(figures.len() == rates, "{command:?} should end with {rates} numbers, not with {line:?}");
        }
        Ok(Timing { figures, peak_bytes: ended.rusage.maxrss })
    }
}

#[test]
fn a_command_gets_its_inputs_once_and_gives_its_rates_and_its_peak() {
    let map = |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let inputs = map(&[("one", "echo $size > out"), ("two", "cat $one $one > out"), ("three", "cp $absent out")]);
    let folder = TempDir::new().unwrap();
    let shell = Shell::new(map(&[("size", "50000000")]), inputs, folder.path()).unwrap();
    assert_eq!([shell.prepare("cat $two").unwrap(), shell.prepare("cat $three").unwrap()], [None, Some("absent")]);
    fs::write(folder.path().join("two"), "7 8\n").unwrap();
    shell.prepare("cat $two").unwrap();
    let timing = shell.time("dd if=/dev/zero of=/dev/null count=1 bs=$size; echo 1; cat $two", 2).unwrap();
    assert_eq!(timing.figures, [7.0, 8.0]);
    assert!((50..100).contains(&(timing.peak_bytes / 1_000_000)), "{}", timing.peak_bytes);
    assert!(shell.time("echo 1 null", 2).is_err() && shell.time("false | cat", 0).is_err());
}
