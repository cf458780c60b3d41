//! inotify events for the changes that another process makes in a directory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

/// An inotify watch. Its descriptor becomes readable when a file in the directory is written,
/// created, renamed or deleted.
#[derive(Debug)]
pub struct DirectoryWatcher(Inotify);

impl DirectoryWatcher {
    /// Starts watching `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        use AddWatchFlags as Flags;
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let event_mask =
            Flags::IN_MODIFY | Flags::IN_CREATE | Flags::IN_MOVED_TO | Flags::IN_DELETE;
        inotify.add_watch(directory, event_mask)?;
        Ok(Self(inotify))
    }

    /// Consumes the pending events. Returns whether a directory entry may have changed.
    pub fn drain_events(&self) -> io::Result<bool> {
        let mut has_entry_change = false;
        loop {
            match self.0.read_events() {
                Ok(events) => {
                    has_entry_change |=
                        events.iter().any(|event| event.mask != AddWatchFlags::IN_MODIFY);
                }
                Err(Errno::EAGAIN) => return Ok(has_entry_change),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Waits up to `timeout` for an inotify event. A signal can end the wait early.
    pub fn wait_for_event(&self, timeout: Duration) -> io::Result<()> {
        let timeout = timeout.min(Duration::from_secs(1 << 30));
        match ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None)
        {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsFd for DirectoryWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
