//! Starts the job's commands and hooks: without a shell, and each in a new process group.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

/// Dropping it kills the process group, unless the child has exited.
pub struct Subprocess {
    pub child: Child,
}

impl Subprocess {
    /// `arguments[0]` is the program: relative to `working_directory` if it contains a `/`, and otherwise in `PATH`.
    pub fn spawn(arguments: &[String], working_directory: &Path, stdout: Stdio) -> Result<Subprocess> {
        let program = &arguments[0];
        let program_path = if program.contains('/') { working_directory.join(program) } else { program.into() };
        let child = Command::new(program_path)
            .args(&arguments[1..])
            .current_dir(working_directory)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(stdout)
            .spawn()
            .with_context(|| format!("cannot start `{program}`"))?;
        Ok(Subprocess { child })
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
