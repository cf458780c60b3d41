//! The limited resources that the partitions of one shard share: disk space, file descriptors and
//! permits for background jobs.

mod disk_space;
mod fd_pressure;
mod file_cache;
mod permits;

pub(crate) use self::disk_space::DiskSpaceMonitor;
pub(crate) use self::fd_pressure::FdPressure;
pub(crate) use self::file_cache::FileCache;
pub(crate) use self::permits::{PermitKind, PermitPool, PermitState};
