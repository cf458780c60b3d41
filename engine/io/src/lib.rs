//! The I/O driver through which uringlog performs all file and socket I/O.
//!
//! A caller submits an [`Op`] under a `u64` token and later reaps a [`Completion`] with the same
//! token. While the operation is in flight, the driver owns its buffers and descriptors. Operations
//! are unordered: submit a dependent operation only after its prerequisite has completed.

#![allow(unsafe_code)]

mod aligned;
mod backend_driver;
mod blocking;
mod child;
mod chunks;
mod compute;
pub mod cores;
mod counters;
pub mod descriptors;
mod disk;
mod driver;
mod file_read;
mod handle;
mod histogram;
mod jobs;
mod log_throttle;
mod mailbox;
mod op;
mod path_error;
mod plain;
mod ring;
mod send_queue;
pub mod simulated;
mod syscalls;
mod watch;

pub use aligned::{DIRECT_ALIGNMENT, allocate_aligned_buffer};
pub use blocking::run_disk_job;
pub use child::set_parent_death_signal;
pub use chunks::ChunkList;
pub use compute::ComputeTask;
pub use counters::IoCounters;
pub use disk::{Disk, is_media_error, is_resource_exhausted};
pub use driver::{Backend, Io, IoOptions};
pub use handle::{File, Notifier, OpenMode, Socket};
pub use histogram::DurationHistogram;
pub use jobs::{JobSet, block_on, run_jobs};
pub use log_throttle::LogThrottle;
pub use mailbox::{Mailbox, MailboxSender, create_mailboxes};
pub use op::{Completion, DiskSpace, FileWrite, Op, OpOutput};
pub use send_queue::{FileSlice, SendQueue};
pub use watch::DirectoryWatcher;
