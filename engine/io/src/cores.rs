//! CPU affinity and scheduling attributes of the current thread.

use std::io;

use core_affinity::CoreId;

/// The shortest scheduler time slice that Linux grants a thread.
const TIME_SLICE_NS: u64 = 100_000;

/// Returns the cores in the current thread's affinity mask, in ascending order.
pub fn get_allowed_cores() -> io::Result<Vec<usize>> {
    let core_ids = core_affinity::get_core_ids().ok_or_else(io::Error::last_os_error)?;
    Ok(core_ids.into_iter().map(|core| core.id).collect())
}

/// Returns the [allowed cores](get_allowed_cores), limited to the number of whole CPUs in the
/// cgroup's CPU quota.
///
/// The subset is random, so that the containers of one host do not all pin to its first cores.
pub fn select_cores_within_quota() -> io::Result<Vec<usize>> {
    let allowed_cores = get_allowed_cores()?;
    let core_count = std::thread::available_parallelism().map_or(allowed_cores.len(), usize::from);
    let mut selected_cores = fastrand::choose_multiple(allowed_cores, core_count);
    selected_cores.sort_unstable();
    Ok(selected_cores)
}

/// Returns an error if any of `requested_cores` is outside the current thread's affinity mask.
pub fn check_cores_allowed(requested_cores: &[usize]) -> io::Result<()> {
    let allowed_cores = get_allowed_cores()?;
    let Some(core) = requested_cores.iter().find(|core| !allowed_cores.contains(core)) else {
        return Ok(());
    };
    let message =
        format!("core {core} is not available to this process, which may use {allowed_cores:?}");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// Pins the current thread to `core`. Threads that it spawns later inherit the affinity.
pub fn pin_current_thread(core: usize) -> io::Result<()> {
    if core < libc::CPU_SETSIZE as usize && core_affinity::set_for_current(CoreId { id: core }) {
        return Ok(());
    }
    let message = format!("core {core} is not available to this process");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// Restricts the current thread to `cores`.
pub fn restrict_current_thread(cores: &[usize]) -> io::Result<()> {
    let mut cpu_set = nix::sched::CpuSet::new();
    cores.iter().try_for_each(|core| cpu_set.set(*core))?;
    Ok(nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &cpu_set)?)
}

/// Requests a 100 µs time slice, so that on wakeup the current thread preempts the kernel's
/// writeback workers on its core. The thread's CPU share is unchanged. Linux before 6.12 ignores
/// the request.
pub fn set_short_time_slice() {
    // SAFETY: all zeroes is a valid sched_attr.
    let mut sched_attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let attributes_size = size_of_val(&sched_attributes) as u32;
    // SAFETY: `attributes_size` is the size of `sched_attributes`.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_getattr, 0, &mut sched_attributes, attributes_size, 0)
    };
    if result == 0 && sched_attributes.sched_policy == libc::SCHED_OTHER as u32 {
        sched_attributes.sched_runtime = TIME_SLICE_NS;
        sched_attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        // SAFETY: `sched_attributes` is a valid sched_attr. If the call fails, the thread's attributes
        // are unchanged.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &sched_attributes, 0) };
    }
}

pub(crate) fn get_affinity() -> io::Result<libc::cpu_set_t> {
    // SAFETY: an all-zero `cpu_set_t` is the empty CPU set.
    let mut cpu_set: libc::cpu_set_t = unsafe { std::mem::zeroed() };
    // SAFETY: the size argument is the size of `cpu_set`.
    match unsafe { libc::sched_getaffinity(0, size_of_val(&cpu_set), &mut cpu_set) } {
        0 => Ok(cpu_set),
        _ => Err(io::Error::last_os_error()),
    }
}
