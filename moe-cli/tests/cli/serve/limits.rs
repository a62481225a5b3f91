//! Refusals, disconnects and shutting down.

use std::process::Command;

use serde_json::{Map, json};

use super::{CHAT, Response, Server, TEXT, chat, with};

#[test]
fn each_bad_request_gets_its_status_and_names_its_cause() {
    let server = Server::new(" --context 100");
    let said = |role, content| json!({ "messages": [{ "role": role, "content": content }] });
    let schema = |schema| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } });
    let patterns = |count| Vec::from_iter((0..count).map(|word: u8| json!({ "pattern": format!("a{word}") })));
    let changes = [
        json!({ "messages": [] }),
        said("user<|turn|>", json!("a")),
        said("user", json!(null)),
        said("user", json!([{ "type": "image_url" }])),
        said("tool", json!("a")),
        said("user", json!("a".repeat(100))),
        json!({ "max_tokens": 0 }),
        json!({ "max_tokens": -1 }),
        json!({ "max_tokens": u64::MAX }),
        json!({ "n": 65 }),
        json!({ "temperature": "hot" }),
        json!({ "top_p": 1.5 }),
        json!({ "seed": 0.5 }),
        json!({ "stop": [""] }),
        json!({ "logit_bias": { "260": 1 } }),
        json!({ "logprobs": true, "top_logprobs": 21 }),
        json!({ "tool_choice": "required" }),
        json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] }),
        schema(json!({ "type": "colour" })),
        schema(
            json!({ "anyOf": [{ "properties": (0..1001).map(|key| (key.to_string(), json!({}))).collect::<Map<_, _>>() }] }),
        ),
        schema(json!({ "$ref": "#/$defs/missing" })),
        schema(json!({ "pattern": "a?".repeat(400_000) })),
        schema(json!({ "patternProperties": { format!("(?si){}", r"\p{Any}".repeat(100)): {} } })),
        schema(json!({ "anyOf": patterns(129) })),
        schema(json!({ "allOf": patterns(13) })),
        schema(json!({ "multipleOf": 4_000_000_000_u64 })),
        schema(json!({ "multipleOf": 1e-10 })),
        schema(json!({ "allOf": [{ "multipleOf": 65537 }, { "multipleOf": 65539 }] })),
        schema(json!({ "type": "integer", "maximum": i64::MIN })),
        schema(json!({ "type": "integer", "exclusiveMinimum": i64::MAX })),
    ];
    let mut responses: Vec<_> = changes.map(|change| server.post(CHAT, &with(&chat("a", 1), change))).into();
    let prompts = [json!([]), json!([5, 260]), json!(5)];
    responses.extend(prompts.map(|prompt| server.post(TEXT, &json!({ "prompt": prompt }))));
    let bodies = [&b""[..], b"{}", b"{\"messages\": [", b"{\"messages\": \"\xff\"}", &vec![b' '; (16 << 20) + 1]];
    responses.extend(bodies.map(|body| Response::read(server.send("POST", CHAT, "", body))));
    responses.extend([CHAT, "/v1/embeddings"].map(|path| server.get(path, "")));
    let line =
        |response: &Response| format!("{} {}", response.status, response.json()["error"]["message"].as_str().unwrap());
    insta::assert_snapshot!(responses.iter().map(line).collect::<Vec<_>>().join("\n"));

    let saved = format!("\u{feff}{:#}\n", chat("a", 1)).replace('\n', "\r\n");
    assert_eq!(Response::read(server.send("POST", CHAT, "", saved.as_bytes())).status, 200);
}

#[test]
fn multiples_and_the_bounds_of_whole_types_are_followed() {
    let server = Server::new("");
    let answer = |schema| {
        let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
        let reply = server.post(CHAT, &with(&chat("a", 30), json!({ "response_format": format }))).json();
        reply["choices"][0]["message"]["content"].as_str().unwrap_or_else(|| panic!("{reply}")).parse::<f64>().unwrap()
    };
    assert_eq!(answer(json!({ "type": "integer", "multipleOf": 997, "minimum": 7000, "maximum": 8500 })), 7976.0);
    assert!(answer(json!({ "type": "integer", "minimum": i64::MIN, "maximum": -1 })) <= -1.0);
    assert!(answer(json!({ "type": "integer", "minimum": 1, "maximum": u64::MAX })) >= 1.0);
}

#[test]
fn the_deepest_schema_does_not_end_the_server() {
    let server = Server::new("");
    let status = |links: usize| {
        let link = |index: usize| {
            (index.to_string(), json!({ "items": { "$ref": format!("#/$defs/{}", (index + 1) % links) } }))
        };
        let schema = json!({ "$ref": "#/$defs/0", "$defs": (0..links).map(link).collect::<Map<_, _>>() });
        let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
        server.post(CHAT, &with(&chat("a", 4), json!({ "response_format": format }))).status
    };
    assert_eq!([3332, 3333].map(status), [200, 400]);
}

#[test]
fn callers_need_the_key_and_pages_need_an_allowed_origin() {
    let server = Server::new(" --api-key sesame --allow-origin http://localhost:3000");
    let key = "Authorization: Bearer sesame\r\n";
    let statuses = ["", "Authorization: Bearer sesam\r\n", key].map(|headers| server.get("/v1/models", headers).status);
    assert_eq!(
        (statuses, server.get("/metrics", "").status, server.get("/health", "").status),
        ([401, 401, 200], 401, 200)
    );

    let from = |server: &Server, port| {
        let response = server.get("/v1/models", &format!("{key}Origin: http://localhost:{port}\r\n"));
        (response.status, response.head.contains("access-control-allow-origin"))
    };
    assert_eq!(
        [from(&server, 3000), from(&server, 3001), from(&Server::new(""), 3000)],
        [(200, true), (403, false), (403, false)]
    );
}

/// Answers one at a time on the slowest backend, so that a request lasts until a test has done with it.
const SLOW: &str = " --backend reference --max-sequences 1 --max-queue 64 --no-speculation";

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::new(SLOW);
    for stream in [false, true] {
        let long = server.open(CHAT, &with(&chat("a", 990), json!({ "n": 64, "stream": stream })));
        server.await_answers(64.0);
        let refused = server.post(CHAT, &with(&chat("a", 1), json!({ "n": 64 })));
        assert_eq!((refused.status, &refused.json()["error"]["type"]), (429, &json!("rate_limit_error")));
        drop(long);
        server.await_answers(0.0);
        server.ask(CHAT, &chat("a", 1));
    }
    assert!(server.metric("moe_cancellations_total") > 64.0);
}

#[test]
fn sigterm_lets_requests_finish_within_the_drain_time() {
    for (options, n, finishes) in [("", 4, true), (" --drain-seconds 0", 64, false)] {
        let mut server = Server::new(&format!("{SLOW}{options}"));
        let stream = server.open(CHAT, &with(&chat("a", 150), json!({ "n": n, "stream": true })));
        stream.peek(&mut [0]).unwrap();
        assert!(
            Command::new("sh").args(["-c", &format!("kill -TERM {}", server.child.id())]).status().unwrap().success()
        );
        assert_eq!(Response::read(stream).body.matches(r#""finish_reason":"length""#).count() == n, finishes);
        assert!(server.child.wait().unwrap().success());
    }
}
