//! Host configuration checks, and hardware baseline measurements.

mod baselines;

use std::fs;
use std::io;

use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;
use uringlog_bench::{FileSystemInfo, HostInfo};
use uringlog_io::Backend;

pub(crate) use self::baselines::measure_sustained_write;
pub use self::baselines::{BaselineKind, HardwareBaselines};

/// The recommended `RLIMIT_NOFILE`, which allows 10,000 partitions and 10,000 connections.
const RECOMMENDED_OPEN_FILES: u64 = 20_000;
const RECOMMENDED_FREE_BYTES: u64 = 20 << 30;

/// The result of one host configuration check.
#[derive(Clone, Debug, Serialize)]
pub struct HostCheck {
    /// The name of the checked property.
    pub subject: &'static str,
    /// The value of the property `subject` on the checked host.
    #[serde(rename = "found")]
    pub observed_value: String,
    /// The recommended change, or `None` if `observed_value` is acceptable.
    pub advice: Option<&'static str>,
}

/// Returns the hard limit on open files, to which a process can raise its soft limit.
pub(crate) fn get_open_file_limit() -> io::Result<u64> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(hard_limit)
}

fn read_kernel_setting(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|contents| contents.trim().into())
}

fn check_file_system(file_system: &FileSystemInfo) -> HostCheck {
    let advice = match &*file_system.name {
        _ if file_system.in_memory => Some(
            "the file system is in memory, so syncs are not durable; choose a disk with --data-dir",
        ),
        "ext4" | "xfs" => None,
        "overlay" => Some("mount an ext4 or XFS volume in the container"),
        _ => Some("use local ext4 or XFS; other file systems are not tested"),
    };
    HostCheck { subject: "File system", observed_value: file_system.name.clone(), advice }
}

/// Checks the configuration of `host` and of the data directory's file system, `file_system`.
pub fn run_host_checks(
    host: &HostInfo,
    file_system: &FileSystemInfo,
) -> io::Result<Vec<HostCheck>> {
    let build_check = |subject, observed_value: String, needs_change: bool, advice| HostCheck {
        subject,
        observed_value,
        advice: needs_change.then_some(advice),
    };
    let io_uring_error = Backend::detect().1;
    let open_file_limit = get_open_file_limit()?;
    let governor = read_kernel_setting("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor");
    let clock_source =
        read_kernel_setting("/sys/devices/system/clocksource/clocksource0/current_clocksource")
            .unwrap_or_default();
    let cpu_quota = read_kernel_setting("/sys/fs/cgroup/cpu.max")
        .filter(|cpu_quota| !cpu_quota.starts_with("max"));
    let load_average = nix::sys::sysinfo::sysinfo()?.load_average().0;
    Ok(vec![
        build_check(
            "io_uring",
            io_uring_error.clone().unwrap_or(format!("available, on Linux {}", host.kernel)),
            io_uring_error.is_some(),
            "use Linux 5.15 or later, set kernel.io_uring_disabled=0, and allow the io_uring \
             calls in any seccomp profile",
        ),
        check_file_system(file_system),
        build_check(
            "Free disk",
            bytesize::ByteSize(file_system.free_bytes).to_string(),
            file_system.free_bytes < RECOMMENDED_FREE_BYTES,
            "free at least 20 GiB, which long benchmark runs require",
        ),
        build_check(
            "Open files",
            open_file_limit.to_string(),
            open_file_limit < RECOMMENDED_OPEN_FILES,
            "raise the hard limit to 20,000 or more (ulimit -Hn, LimitNOFILE)",
        ),
        build_check(
            "Cores",
            host.cores.to_string(),
            host.cores < 2,
            "allow at least two cores, so that the generator and the broker do not share one",
        ),
        build_check(
            "CPU quota",
            cpu_quota.clone().unwrap_or("none".into()),
            cpu_quota.is_some(),
            "replace the quota with a cpuset, because throttling increases tail latency",
        ),
        build_check(
            "CPU governor",
            governor.clone().unwrap_or("not under this kernel's control".into()),
            governor.is_some_and(|governor| governor != "performance"),
            "run: cpupower frequency-set -g performance",
        ),
        build_check(
            "Clock source",
            clock_source.clone(),
            ["hpet", "acpi_pm", "jiffies", "xen"].contains(&&*clock_source),
            "use tsc, because this clock source is slow to read",
        ),
        build_check(
            "Load",
            format!("{load_average:.2} over the last minute"),
            load_average > 0.25 * host.cores as f64,
            "stop other workloads before running a benchmark",
        ),
    ])
}
