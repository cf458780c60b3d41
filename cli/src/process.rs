//! Process-wide setup of signals, resource limits and logging, which the library crates never
//! modify.

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use uringlog_io::{Backend, Io, IoOptions};

/// SIGINT, SIGTERM and SIGHUP, which stay blocked and pending until a handler is spawned.
pub(crate) struct TerminationSignals(SigSet);

impl TerminationSignals {
    /// Blocks SIGINT, SIGTERM and SIGHUP. Must be called before any thread is spawned, so that all
    /// threads inherit the signal mask.
    pub(crate) fn block_signals() -> io::Result<Self> {
        // `sigwait` receives a blocked signal even if it is ignored, as SIGHUP is under nohup.
        let ignored_mask = procfs::process::Process::myself()
            .and_then(|process| process.status())
            .map_err(io::Error::other)?
            .sigign;
        let sighup =
            Some(Signal::SIGHUP).filter(|signal| ignored_mask >> (*signal as u32 - 1) & 1 == 0);
        let signals =
            SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM].into_iter().chain(sighup));
        signals.thread_block()?;
        Ok(Self(signals))
    }

    /// Spawns a thread that calls `handler` for each signal.
    pub(crate) fn spawn_handler(self, mut handler: impl FnMut(Signal) + Send + 'static) {
        std::thread::spawn(move || {
            while let Ok(signal) = self.0.wait() {
                handler(signal);
            }
        });
    }
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit.
pub(crate) fn raise_open_file_limit() -> io::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?)
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogFormat {
    /// Timestamp, level, message and NAME=VALUE fields
    Text,
    /// One JSON object per line, with the same fields
    Json,
}

pub(crate) fn init_stderr_logging(is_quiet: bool, format: LogFormat) {
    let log_level = if is_quiet { tracing::Level::WARN } else { tracing::Level::INFO };
    // Disable `log_internal_errors`: reporting a failed stderr write to stderr would panic the
    // logging thread.
    let format_layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let format_layer = match format {
        LogFormat::Text => format_layer.boxed(),
        LogFormat::Json => format_layer.json().flatten_event(true).boxed(),
    };
    // Disable openraft's logging of every failed RPC to an unreachable node. The broker logs a
    // summary instead.
    let target_filter =
        Targets::new().with_default(log_level).with_target("openraft", LevelFilter::OFF);
    tracing_subscriber::registry().with(format_layer).with(target_filter).init();
}

/// Creates a blocking I/O driver, for a command that reads files on the main thread.
pub(crate) fn create_file_io() -> io::Result<Io> {
    Io::new(IoOptions::new(Backend::Plain))
}
