//! `--memory`.

use std::fs;

use serde_json::{Value, json};

use crate::{CHAT_MODEL, Cli, failure, parse};

/// The budget that the program names when `words` get too little.
pub fn smallest(cli: &Cli, words: &str) -> String {
    let message = failure(cli.command(&format!("{words} --memory 1M"), &[]).output().unwrap());
    let named = message
        .strip_prefix("[1] error: 1M of memory is too little for this model; the smallest budget that works is ");
    let budget = named.and_then(|rest| rest.strip_suffix("; raise --memory, or use smaller --weights"));
    budget.unwrap_or_else(|| panic!("{message}")).into()
}

#[test]
fn the_smallest_budget_offloads_says_so_and_changes_no_token() {
    let (cli, words) = (Cli::new(), format!("run {CHAT_MODEL} --backend cpu -p Hello -n 24 --temperature 1 --seed 3"));
    let run = |budget: &str| {
        cli.command(&format!("{words} --step-tokens 4096 --json --memory {budget}"), &[]).output().unwrap()
    };
    let (roomy, tight) = (run("8G"), run(&smallest(&cli, &words)));
    let notes = String::from_utf8_lossy(&tight.stderr).into_owned();
    assert!(roomy.stderr.is_empty() && notes.starts_with("Offloading ") && notes.lines().count() == 1, "{notes}");
    let [roomy, tight] = [roomy, tight].map(parse);
    assert_eq!(tight["tokens"], roomy["tokens"]);
    let report = |json: &Value| ["hit_rate", "bytes_read", "stall_seconds", "offload"].map(|key| json[key].clone());
    assert_eq!(report(&roomy), [json!(1.0), json!(0), json!(0.0), Value::Null]);
    assert!(tight["bytes_read"].as_u64() > Some(0) && tight["hit_rate"].as_f64().unwrap() < 1.0, "{tight}");
    assert!(tight["stall_seconds"].is_f64() && tight["offload"]["misses"].as_u64() > Some(0), "{tight}");
}

#[test]
fn a_model_that_fits_runs_the_ordinary_plan_and_bench_reports_one_that_does_not() {
    let (cli, words) =
        (Cli::new(), "bench mixtral --backend cpu --prompt-tokens 16 --new-tokens 4 -r 1 --step-tokens 4096");
    let plan = |budget: &str| {
        let output = cli.command(&format!("{words} --print-plan --json --memory {budget}"), &[]).output().unwrap();
        (String::from_utf8_lossy(&output.stderr).contains("on host"), parse(output))
    };
    let [(is_roomy_cut, roomy), (is_tight_cut, tight)] = ["8G", &smallest(&cli, words)].map(plan);
    assert!(!is_roomy_cut && is_tight_cut && roomy["decode_offload"].is_null());
    let uses = ["hits", "prefetched", "misses"].map(|key| tight["decode_offload"][key].as_u64().unwrap());
    assert_eq!(uses.iter().sum::<u64>(), 4 * 2 * 2, "steps, layers and experts of the timed run");
}

#[test]
fn calibration_writes_the_same_weights_when_it_must_offload() {
    let cli = Cli::new();
    let convert = |budget: &str| {
        cli.json(&format!("quantize mixtral --weights q4 --memory {budget} -o"), &[&cli.path(budget)]);
        fs::read(cli.path(budget).join("model.safetensors")).unwrap()
    };
    assert!(convert("8G") == convert(&smallest(&cli, "eval mixtral --backend cpu --tokens 5,9")));
}
