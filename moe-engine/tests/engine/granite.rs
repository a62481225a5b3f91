//! The real Granite checkpoint, which is downloaded if it is not in the hub cache.

use moe_engine::{Engine, Request, score};
use moe_models::{Checkpoint, Message, Progress, family};

use crate::{cpu, exact, finish_all, read_json, shared, skip, vulkan};

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(serde::Deserialize)]
struct Case {
    system: String,
    prompt: String,
    prompt_tokens: Vec<u32>,
    greedy: Vec<u32>,
    text: String,
    logprobs: Vec<f64>,
}

#[test]
fn real_granite_matches_transformers() {
    let Some(path) = shared("oracle/granite.json") else { return };
    let cases: Vec<Case> = read_json(&path);
    let checkpoint = Checkpoint::open(GRANITE, &Progress::default()).unwrap();
    assert_eq!(checkpoint.spec, family::spec(&family::preset("granite-3.1-1b-a400m").unwrap()).unwrap());
    let mut engine = Engine::open(cpu(), &checkpoint, exact(512)).unwrap();
    for case in &cases {
        let messages = [Message::new("system", &case.system), Message::new("user", &case.prompt)];
        assert_eq!(engine.tokenizer().unwrap().chat(&messages).unwrap(), case.prompt_tokens);
        let found = score::logprobs(engine.runner_mut(), &[&case.prompt_tokens[..], &case.greedy].concat()).unwrap();
        assert_eq!(found.len(), case.logprobs.len());
        // The mean, since a near tie in one router may move a single token by more.
        let error = found.iter().zip(&case.logprobs).map(|(a, b)| (a - b).abs()).sum::<f64>() / found.len() as f64;
        assert!(error < 1e-3, "{}: mean error {error}", case.prompt);
        engine.add(Request::new(case.prompt_tokens.clone(), case.greedy.len())).unwrap();
    }
    let completions = finish_all(&mut engine);
    assert_eq!(completions.len(), cases.len());
    for (completion, case) in completions.iter().zip(&cases) {
        assert_eq!((&completion.tokens, &completion.text), (&case.greedy, &case.text));
    }
}

/// Only the start of the shortest case, because a software driver takes seconds a token.
#[test]
fn real_granite_gives_the_same_tokens_on_vulkan() {
    let Some(path) = shared("oracle/granite.json") else { return };
    let Some(device) = vulkan() else { return skip("Vulkan has no device") };
    let case = read_json::<Vec<Case>>(&path).into_iter().min_by_key(|case| case.prompt_tokens.len()).unwrap();
    let checkpoint = Checkpoint::open(GRANITE, &Progress::default()).unwrap();
    let mut engine = Engine::open(device, &checkpoint, Default::default()).unwrap();
    engine.add(Request::new(case.prompt_tokens, 6)).unwrap();
    assert_eq!(finish_all(&mut engine)[0].tokens, case.greedy[..6]);
}
