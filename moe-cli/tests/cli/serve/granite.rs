//! OpenAI's own client against the real Granite checkpoint, which is downloaded if it is not in the hub cache.

use std::{
    env,
    process::{Command, Stdio},
};

use super::Server;

#[test]
fn the_openai_client_works_with_real_granite() {
    let Some(python) = env::var_os("MOE_TEST_OPENAI_PYTHON") else {
        return moe_testing::skip_outside_ci("MOE_TEST_OPENAI_PYTHON does not name a Python that has `openai`");
    };
    let mut command = Command::new(env!("CARGO_BIN_EXE_moe-cli"));
    command.args(["serve", "--api-key", "sesame"]).stderr(Stdio::piped());
    let server = Server::start(command);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../moe-serve/scripts/openai_client.py");
    let output =
        Command::new(python).args([script, &format!("http://{}/v1", server.address), "sesame"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
