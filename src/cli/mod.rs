//! The commands: parses the arguments, runs one command, and converts its error to one line and an exit code.

mod admin_client;
mod check;
mod demo;
mod error;
mod health;
mod outbox;
mod sandbox;
mod serve;
mod signals;
mod status;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::error::CommandError;
use crate::config::Config;

const EXAMPLES: &str = "\
Without a command, runs the proxy. Point your apps at http://localhost:8120/api/v2, and let them keep their keys.
A queued message is sent even if its client times out. The status page is at http://localhost:8121.

Examples:
  waspy-proxy                                    Run with the defaults
  waspy-proxy --config proxy.yaml                Run with a file of settings
  waspy-proxy --config proxy.yaml check          Validate that file
  WASPY_PROXY_LISTEN=0.0.0.0:8120 waspy-proxy    Serve other machines too
  waspy-proxy status                             See who uses the quota, and what is queued
  waspy-proxy outbox cancel --template promo     Stop a template's stored messages

Try it without a Waspy account:
  waspy-proxy demo                               Compare direct calls with the proxy
  waspy-proxy sandbox &
  WASPY_PROXY_UPSTREAM=http://localhost:8122 WASPY_PROXY_OUTBOX_STORE=$(mktemp -d)/outbox.db waspy-proxy";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    /// A YAML file of settings; without one, the defaults and the environment apply
    #[arg(long, global = true, env = "WASPY_PROXY_CONFIG", value_name = "FILE")]
    config: Option<OsString>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the settings and print those in effect, with secrets hidden
    Check,
    /// Show three apps against a faulty sandbox, directly and through the proxy
    Demo(demo::DemoArgs),
    /// Show a running proxy's quota, queue and recent failures
    Status(status::StatusArgs),
    /// Count, list, pause, cancel or retry the requests that the outbox has stored
    Outbox(outbox::OutboxArgs),
    /// Exit 0 if a running proxy is ready, and 1 if not
    Health,
    /// Serve a mock of Waspy, to develop and test against without an account
    Sandbox(sandbox::SandboxArgs),
}

pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<(), CommandError> {
    let file = cli.config.as_deref().map(Path::new);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
    let result = runtime.block_on(async {
        #[cfg(unix)]
        signals::ignore_file_size_signal()?;
        match cli.command {
            None => serve::run(file).await,
            Some(Command::Check) => check::run(&Config::load(file)?),
            Some(Command::Demo(args)) => demo::run(args).await,
            Some(Command::Status(args)) => status::run(&Config::load_admin_listen(file)?, args).await,
            Some(Command::Outbox(args)) => outbox::run(&Config::load_without_secrets(file)?, args).await,
            Some(Command::Health) => health::run(&Config::load_admin_listen(file)?).await,
            Some(Command::Sandbox(args)) => sandbox::run(args).await,
        }
    });
    // A DNS lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    result
}
