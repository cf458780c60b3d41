//! Helpers that run the `uringlog` binary and wait for conditions.

use std::io::{BufRead, BufReader, Write};
use std::panic::Location;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

pub(crate) use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::unistd::Pid;

/// The timeout of `wait_until!`.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn build_command(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uringlog"));
    command
        .args(arguments.split(' '))
        .current_dir(directory)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // `serve` rejects tmpfs unless `--temporary` is passed, and `directory` may be on tmpfs.
    if arguments.starts_with("serve ") {
        command.arg("--temporary");
    }
    command
}

/// A child process that is killed on drop, so that it does not outlive a failed test.
pub(crate) struct ChildProcess(Option<Child>);

impl ChildProcess {
    pub(crate) fn start(directory: &Path, arguments: &str) -> Self {
        Self::spawn(&mut build_command(directory, arguments))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    /// Starts a broker with `flags` on an ephemeral port, and returns the process and its address.
    pub(crate) fn start_broker(directory: &Path, flags: &str) -> (Self, String) {
        let mut broker = Self::start(directory, &format!("serve --listen 127.0.0.1:0 {flags}"));
        let address =
            broker.read_first_line().split(' ').nth(4).expect("the broker must start").into();
        (broker, address)
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.as_ref().unwrap().id() as i32), signal).unwrap();
    }

    pub(crate) fn read_first_line(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.0.as_mut().unwrap().stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        line
    }

    pub(crate) fn kill_child_process(&self) {
        let pid = self.0.as_ref().unwrap().id();
        let child_pids =
            std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        kill(Pid::from_raw(child_pids.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    }

    pub(crate) fn signal_and_wait(self, signal: Signal) -> Output {
        self.send_signal(signal);
        self.wait()
    }

    /// Waits for the child process to exit. Sends SIGKILL after 120 s, so that a test cannot hang.
    pub(crate) fn wait(mut self) -> Output {
        let child = self.0.take().unwrap();
        let (_exit_sender, exit_receiver) = mpsc::channel::<()>();
        let pid = Pid::from_raw(child.id() as i32);
        std::thread::spawn(move || {
            (exit_receiver.recv_timeout(Duration::from_secs(120))
                == Err(mpsc::RecvTimeoutError::Timeout))
            .then(|| kill(pid, Signal::SIGKILL))
        });
        child.wait_with_output().unwrap()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

pub(crate) fn decode_utf8(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

pub(crate) fn list_directory(directory: &Path) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Implements `wait_until!`, which passes the source text of `condition` as `condition_text`.
#[track_caller]
pub(crate) fn wait_until(condition_text: &str, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(
            start_time.elapsed() < TEST_TIMEOUT,
            "wait_until at {} timed out after {TEST_TIMEOUT:?}; condition: {condition_text}",
            Location::caller()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs the binary with `input` on stdin. Returns its exit code, and stdout followed by stderr.
pub(crate) fn run_cli(directory: &Path, arguments: &str, input: &str) -> (i32, String) {
    let mut child = build_command(directory, arguments).stdin(Stdio::piped()).spawn().unwrap();
    // A write error is ignored, because the child process may exit without reading stdin.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        format!("{}{}", decode_utf8(&output.stdout), decode_utf8(&output.stderr)),
    )
}
