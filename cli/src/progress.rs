//! A benchmark's progress bar and signal handling.
//!
//! The first termination signal stops the run and deletes its topics, which requires a responsive
//! cluster. A second signal exits immediately, and reports the topics and directories that were not
//! deleted.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use uringlog_bench::ProgressListener;
use uringlog_harness::SessionObserver;

use crate::process::TerminationSignals;

const STATUS_LINE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
struct InterruptState {
    /// The number of the termination signal received, if any.
    signal: Option<u8>,
    topic_pattern: Option<String>,
    scratch_directories: Vec<PathBuf>,
}

pub(crate) struct ProgressReporter {
    progress_bar: ProgressBar,
    /// The estimated total duration of the completed steps.
    completed_duration_s: f64,
    /// The estimated duration of the current step.
    step_duration_s: f64,
    last_status_time: Instant,
    interrupt_state: Arc<Mutex<InterruptState>>,
}

fn lock_interrupt_state(interrupt_state: &Mutex<InterruptState>) -> MutexGuard<'_, InterruptState> {
    interrupt_state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ProgressReporter {
    /// Creates a reporter, and blocks the termination signals. Must be called before any thread is
    /// spawned.
    pub(crate) fn new() -> io::Result<Self> {
        let interrupt_state = Arc::new(Mutex::new(InterruptState::default()));
        let handler_state = interrupt_state.clone();
        TerminationSignals::block_signals()?.spawn_handler(move |signal| {
            let mut interrupt_state = lock_interrupt_state(&handler_state);
            if interrupt_state.signal.replace(signal as u8).is_none() {
                return;
            }
            for directory in &interrupt_state.scratch_directories {
                if let Err(error) = std::fs::remove_dir_all(directory) {
                    eprintln!("warning: cannot delete {}: {error}", directory.display());
                }
            }
            if let Some(topic_pattern) = interrupt_state
                .topic_pattern
                .as_ref()
                .filter(|_| interrupt_state.scratch_directories.is_empty())
            {
                eprintln!("warning: topic {topic_pattern} was not deleted");
            }
            std::process::exit(128 + signal as i32);
        });
        let progress_style =
            ProgressStyle::with_template("{bar:30} {percent:>3}%, {prefix} left  {wide_msg}");
        let progress_bar =
            ProgressBar::new(1).with_style(progress_style.expect("the template is valid"));
        Ok(Self {
            progress_bar,
            completed_duration_s: 0.0,
            step_duration_s: 0.0,
            last_status_time: Instant::now(),
            interrupt_state,
        })
    }

    pub(crate) fn clear_progress_bar(&self) {
        self.progress_bar.finish_and_clear();
    }

    /// Returns the exit code for an interrupted command: 128 plus the signal number.
    pub(crate) fn get_exit_code(&self) -> ExitCode {
        ExitCode::from(128 + lock_interrupt_state(&self.interrupt_state).signal.unwrap_or(0))
    }
}

impl ProgressListener for ProgressReporter {
    fn should_continue(&mut self, completed_fraction: f64) -> bool {
        self.progress_bar.set_position(
            ((self.completed_duration_s + completed_fraction * self.step_duration_s) * 1e3) as u64,
        );
        lock_interrupt_state(&self.interrupt_state).signal.is_none()
    }

    fn set_active_topics(&mut self, topic_pattern: Option<&str>) {
        lock_interrupt_state(&self.interrupt_state).topic_pattern = topic_pattern.map(String::from);
    }

    fn report_warning(&mut self, message: &str) {
        self.progress_bar.suspend(|| eprintln!("warning: {message}"));
    }
}

impl SessionObserver for ProgressReporter {
    fn begin_step(&mut self, description: &str, step_duration_s: f64, remaining_duration_s: f64) {
        self.completed_duration_s += self.step_duration_s;
        self.step_duration_s = step_duration_s;
        let remaining_time = HumanDuration(Duration::from_secs(remaining_duration_s as u64));
        // The bar is hidden if stderr is not a terminal, so print a periodic status line.
        if self.progress_bar.is_hidden() && self.last_status_time.elapsed() >= STATUS_LINE_INTERVAL
        {
            eprintln!("about {remaining_time} left; now {description}");
            self.last_status_time = Instant::now();
        }
        self.progress_bar
            .set_length(((self.completed_duration_s + remaining_duration_s) * 1e3) as u64);
        self.progress_bar.set_prefix(format!("{remaining_time:#}"));
        self.progress_bar.set_message(description.to_string());
    }

    fn set_scratch_directories(&mut self, directories: Vec<PathBuf>) {
        lock_interrupt_state(&self.interrupt_state).scratch_directories = directories;
    }
}
