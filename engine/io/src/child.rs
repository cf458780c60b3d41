//! Child processes that cannot outlive their parent.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

/// Configures `command` so that the child receives SIGKILL when the thread that spawned it exits
/// for any reason. The child starts with an empty signal mask.
pub fn set_parent_death_signal(command: &mut Command) -> &mut Command {
    let pre_exec_hook = || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prctl` and `pthread_sigmask` are async-signal-safe, and neither allocates.
    unsafe { command.pre_exec(pre_exec_hook) }
}
