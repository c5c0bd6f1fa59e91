//! Running child processes, and waiting for their effects.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

use super::Output;

const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(15);

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting until {description}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Runs `command`, and asserts that it succeeds.
#[track_caller]
pub fn capture_stdout(command: &mut Command) -> String {
    let output = Output::from(expect_started(command.output(), command));
    assert_eq!(output.exit_code, 0, "{command:?}: {}{}", output.stdout, output.stderr);
    output.stdout
}

#[track_caller]
fn expect_started<T>(result: std::io::Result<T>, command: &Command) -> T {
    result.unwrap_or_else(|error| panic!("cannot start {command:?}, which `make test` installs: {error}"))
}

/// A child process. Dropping it kills its whole process group.
pub struct Process {
    child: Option<Child>,
}

impl Process {
    pub fn start(command: &mut Command) -> Process {
        Process { child: Some(expect_started(command.process_group(0).spawn(), command)) }
    }

    /// Starts `command` with its standard streams redirected to /dev/null.
    pub fn start_server(command: &mut Command) -> Process {
        Process::start(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub fn wait_for_output(mut self) -> Output {
        self.child.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            // The process may have exited already.
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
    }
}
