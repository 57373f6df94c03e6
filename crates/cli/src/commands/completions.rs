//! `lina completions`: prints a shell completion script.

use anyhow::Result;
use clap::Args;

use super::Exit;
use crate::output::Output;

#[derive(Args)]
pub struct CompletionsArgs {
    /// Shell to generate the script for
    shell: clap_complete::Shell,
}

pub fn run_subcommand(mut root_command: clap::Command, args: &CompletionsArgs) -> Result<Exit> {
    let mut output = Output::open_stdout()?;
    output.write_line_with(|buffer| {
        clap_complete::generate(args.shell, &mut root_command, "lina", buffer);
        Ok(())
    })?;
    output.flush()?;
    Ok(Exit::Success)
}
