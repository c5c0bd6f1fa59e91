//! The man pages and shell completions that `make dist` packages.

use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;
use crate::common::error::ExitStatus;

pub fn write_manual(output_directory: &Path) -> Result<ExitStatus> {
    let man_directory = output_directory.join("man");
    std::fs::create_dir_all(&man_directory)?;
    clap_mangen::generate_to(Cli::command(), man_directory)?;

    let completions_directory = output_directory.join("completions");
    std::fs::create_dir_all(&completions_directory)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "preheat", &completions_directory)?;
    }
    Ok(ExitStatus::Success)
}
