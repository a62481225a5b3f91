//! `prune` and `upcycle`.

use serde_json::{Value, json};

use crate::{
    analyze::{failures, run, with_texts},
    fixture,
};

#[test]
fn each_criterion_keeps_the_experts_that_transformers_ranks_highest() {
    let cli = with_texts();
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("routing/gpt_oss.json")).unwrap()).unwrap();
    let tokens = expected["tokens"].to_string().replace(['[', ']'], "");
    for (criterion, keys) in [("reap", &["reap"][..]), ("frequency", &["load"]), ("total", &["reap", "load"])] {
        let best = |layer: &Value| {
            let score = |expert: usize| keys.iter().map(|key| layer[key][expert].as_f64().unwrap()).product::<f64>();
            let mut experts = [0, 1, 2, 3];
            experts.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
            json!([experts[0].min(experts[1]), experts[0].max(experts[1])])
        };
        let words =
            format!("prune @gpt_oss --keep 2 --kv f32 --criterion {criterion} --tokens {tokens} -o {criterion}");
        assert_eq!(
            run(&cli, &words)["kept"],
            expected["layers"].as_array().unwrap().iter().map(best).collect::<Value>()
        );
    }
}

#[test]
fn a_pruned_model_talks_and_a_quantised_one_stays_quantised() {
    let cli = with_texts();
    let whole = run(&cli, "quantize MODEL --weights q8 -o q8");
    let pruned = run(&cli, "prune q8 --keep 1 --experts-per-token 1 --calibration prose --calibration markup -o one");
    assert!(pruned["bytes"].as_u64() < whole["bytes"].as_u64());
    assert_eq!(run(&cli, "inspect one")["total_parameters"], pruned["total_parameters"]);
    assert_eq!(run(&cli, "run one -p hi -n 2 --ignore-eos")["tokens"].as_array().unwrap().len(), 2);
}

#[test]
fn experts_that_calibration_never_reached_are_named() {
    let cli = with_texts();
    let output = cli.command("prune mixtral --keep 2 --tokens 5 --json -o", &[&cli.path("out")]).output().unwrap();
    let notes = String::from_utf8(output.stderr.clone()).unwrap();
    let kept = crate::parse(output)["kept"][1].take();
    let gone: Vec<_> = (0..4).filter(|&expert| kept[0] != expert && kept[1] != expert).collect();
    assert!(notes.contains("never reached") && notes.contains(&format!("layer 1: experts {gone:?}")), "{notes}");
}

#[test]
fn upcycling_adds_the_copies_and_the_routers() {
    let cli = with_texts();
    let dense = run(&cli, "inspect @llama")["total_parameters"].as_u64().unwrap();
    let upcycled = run(&cli, "upcycle @llama --experts 4 --experts-per-token 2 -o moe");
    assert_eq!(upcycled["total_parameters"], dense + 2 * (3 * 3 * 24 * 32 + 4 * 32));
    assert_eq!(run(&cli, "analyze moe --tokens 5,9,2")["experts"], 4);
}

#[test]
fn each_mistake_is_named_and_leaves_no_folder() {
    let cli = with_texts();
    insta::assert_snapshot!(failures(
        &cli,
        &[
            "prune MODEL --keep 3 -o out",
            "prune MODEL --keep 3 --calibration prose --adapter lora -o out",
            "prune MODEL --keep 5 --calibration prose -o out",
            "prune MODEL --keep 1 --calibration prose -o out",
            "prune MODEL --keep 3 --calibration absent -o out",
            "prune MODEL --keep 3 --calibration prose -o .",
            "prune @deepseek_v32 --keep 5 --criterion random -o out",
            "prune @mixtral --keep 3 --calibration prose -o out",
            "prune @llama --keep 3 --criterion random -o out",
            "upcycle @mixtral --experts 4 --experts-per-token 2 -o out",
            "upcycle @llama --experts 4 --experts-per-token 5 -o out",
            "upcycle @llama --experts 4 --experts-per-token 2 --weights q4 -o out",
            "upcycle @llama --experts 4 --experts-per-token 2 -o .",
        ]
    ));
    assert!(!cli.path("out").exists());
}
