//! The host and file system properties that are recorded with benchmark results.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uringlog_io::cores;

/// The kernel, CPU and memory of the host that runs the load generator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostInfo {
    /// The kernel release, as in `uname -r`.
    pub kernel: String,
    /// The CPU model, if /proc/cpuinfo reports one.
    pub cpu: Option<String>,
    /// The number of cores that the process may use.
    pub cores: usize,
    /// The host's total RAM in bytes.
    pub memory_bytes: u64,
}

impl HostInfo {
    /// Detects the properties of the local host.
    pub fn detect() -> io::Result<Self> {
        let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu_model =
            cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        Ok(Self {
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into(),
            cpu: cpu_model.map(|(_, name)| name.trim().into()),
            cores: cores::get_allowed_cores()?.len(),
            memory_bytes: nix::sys::sysinfo::sysinfo()?.ram_total(),
        })
    }
}

impl std::fmt::Display for HostInfo {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kernel, cpu, cores, memory_bytes } = self;
        let cpu = cpu.as_deref().unwrap_or("unknown processor");
        let memory_gib = *memory_bytes as f64 / f64::from(1 << 30);
        write!(formatter, "{cpu}, {cores} cores, {memory_gib:.1} GiB, Linux {kernel}")
    }
}

/// The properties of a mounted file system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileSystemInfo {
    /// The file system type, such as `ext4`.
    pub name: String,
    /// Whether the file system is tmpfs or ramfs, on which a sync has no effect.
    pub in_memory: bool,
    /// The disk space available to unprivileged users, in bytes.
    pub free_bytes: u64,
}

impl FileSystemInfo {
    /// Detects the properties of the file system that contains `path`.
    pub fn from_path(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let mount_table = std::fs::read_to_string("/proc/self/mounts")?;
        let containing_mounts = mount_table.lines().filter_map(|line| {
            let mut fields = line.split(' ').skip(1);
            let mount_point = PathBuf::from(fields.next()?.replace("\\040", " "));
            Some((path.starts_with(&mount_point).then_some(mount_point)?, fields.next()?))
        });
        let name = containing_mounts
            .max_by_key(|(mount_point, _)| mount_point.components().count())
            .map_or("unknown", |(_, name)| name);
        let file_system_stats = nix::sys::statvfs::statvfs(&path)?;
        Ok(Self {
            name: name.into(),
            in_memory: matches!(name, "tmpfs" | "ramfs"),
            free_bytes: file_system_stats
                .blocks_available()
                .saturating_mul(file_system_stats.fragment_size()),
        })
    }
}
