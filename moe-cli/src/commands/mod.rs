//! One module per subcommand.

mod bench;
mod cache;
mod devices;
mod eval;
mod inspect;
mod plan;
mod quantize;
mod run;
mod serve;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer a prompt, or chat
    Run(run::Run),
    /// Serve an OpenAI-compatible API
    Serve(serve::Serve),
    /// Score token ids or a text
    Eval(eval::Eval),
    /// Measure the speed of prefill and decode
    Bench(bench::Bench),
    /// Show a model's shape, parameters and memory needs
    Inspect(inspect::Inspect),
    /// Place experts on ranks by their load, and predict memory, traffic and speed
    Plan(plan::Plan),
    /// List the devices that were found, and why any is unusable
    Devices(devices::Devices),
    /// Write a model with 4-bit or 8-bit weights as a checkpoint folder
    Quantize(quantize::Quantize),
    /// List or clear the converted models that --weights keeps
    Cache(cache::Cache),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<()> {
        match self {
            Self::Run(command) => command.execute(),
            Self::Serve(command) => command.execute(),
            Self::Eval(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Inspect(command) => command.execute(),
            Self::Plan(command) => command.execute(),
            Self::Devices(command) => command.execute(),
            Self::Quantize(command) => command.execute(),
            Self::Cache(command) => command.execute(),
        }
    }
}
