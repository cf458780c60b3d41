//! [`Follower`]: reads a partition's files while another process writes them.
//!
//! A follower shares only the files with the writer. To find a transaction's outcome, it reads
//! ahead to the marker with a second [`SegmentCursor`].

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use uringlog_io::{Backend, DirectoryWatcher, Disk, Io, IoOptions, block_on};

use super::segment_cursor::SegmentCursor;
use super::transaction_filter::TransactionFilter;
use super::{Entry, Start};
use crate::error::Error;
use crate::topic::check_topic_name;

const SEGMENT_SWAP_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum number of offsets by which `lookahead_cursor` may lag `get_blocked_offset()`. If the
/// lag exceeds `LOOKAHEAD_LAG_MAX`, the cursor is reopened instead of advanced.
const LOOKAHEAD_LAG_MAX: i32 = 1000;

/// Reads one partition of a data directory that another process may own. It takes no lock and
/// modifies no file.
///
/// A follower sees a record once it is written, even if it is not yet durable. It reads on the
/// caller's thread and waits on inotify, so the directory must be on this host.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// # Engine::open(directory.path())?.log("orders")?.append("paid", Ack::Written)?.wait()?;
/// let mut follower = Follower::open(directory.path(), "orders", 0, Start::Earliest)?;
/// assert_eq!(follower.try_next()?.unwrap().value, Some(&b"paid"[..]));
/// # Ok::<(), Error>(())
/// ```
pub struct Follower {
    io: Io,
    watcher: DirectoryWatcher,
    cursor: SegmentCursor,
    is_read_committed: bool,
    /// A second cursor that reads ahead of `cursor` to find transaction markers.
    lookahead_cursor: Option<Box<SegmentCursor>>,
}

impl Follower {
    /// Opens a follower at `start` in `partition_index` of `topic_name`, in the data directory at `path`. It
    /// returns only committed records, as [`Log::reader`](crate::Log::reader) does.
    pub fn open(
        path: impl AsRef<Path>,
        topic_name: &str,
        partition_index: u32,
        start: Start,
    ) -> Result<Self, Error> {
        Self::open_committed(path, topic_name, partition_index, start)
    }

    /// An alias of [`open`](Self::open), whose name states the `read_committed` isolation level.
    pub fn open_committed(
        path: impl AsRef<Path>,
        topic_name: &str,
        partition_index: u32,
        start: Start,
    ) -> Result<Self, Error> {
        Self::new(path.as_ref(), topic_name, partition_index, start, true)
    }

    /// Like [`open`](Self::open), but the follower also returns the records of open and aborted
    /// transactions, with no indication of their outcome.
    pub fn open_uncommitted(
        path: impl AsRef<Path>,
        topic_name: &str,
        partition_index: u32,
        start: Start,
    ) -> Result<Self, Error> {
        Self::new(path.as_ref(), topic_name, partition_index, start, false)
    }

    fn new(
        path: &Path,
        topic_name: &str,
        partition_index: u32,
        start: Start,
        is_read_committed: bool,
    ) -> Result<Self, Error> {
        check_topic_name(topic_name).map_err(Error::invalid)?;
        let directory: Arc<Path> =
            std::path::absolute(path)?.join(format!("{topic_name}-{partition_index}")).into();
        let watcher = DirectoryWatcher::new(&directory).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::UnknownPartition,
            _ => Error::Failed(format!("cannot watch {}: {error}", directory.display()).into()),
        })?;
        let mut io = Io::new(IoOptions::new(Backend::Plain))?;
        let cursor = retry_during_segment_swap(&watcher, || {
            block_on(&mut io, async |disk| {
                open_cursor(disk, &directory, start, is_read_committed).await
            })?
        })?;
        Ok(Self { io, watcher, cursor, is_read_committed, lookahead_cursor: None })
    }

    /// Repositions the follower at `start`.
    pub fn seek(&mut self, start: Start) -> Result<(), Error> {
        let directory = self.cursor.directory.clone();
        let is_read_committed = self.is_read_committed;
        let open_cursor_blocking = || {
            block_on(&mut self.io, async |disk| {
                open_cursor(disk, &directory, start, is_read_committed).await
            })?
        };
        self.cursor = retry_during_segment_swap(&self.watcher, open_cursor_blocking)?;
        self.lookahead_cursor = None;
        self.cursor.is_stale = true;
        Ok(())
    }

    /// Returns the next record, or `None` at the end of the log. After `None`, the follower's file
    /// descriptor becomes readable when there may be more records.
    pub fn try_next(&mut self) -> Result<Option<Entry<'_>>, Error> {
        self.next_timeout(Duration::ZERO)
    }

    /// Returns the next record, or `None` if none is appended within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Entry<'_>>, Error> {
        let mut start_time = None;
        while !self.cursor.decoder.advance_record()? {
            let has_entry_change = self.watcher.drain_events()?;
            let Self { io, cursor, lookahead_cursor, .. } = self;
            [&mut *cursor]
                .into_iter()
                .chain(lookahead_cursor.as_deref_mut())
                .for_each(|cursor| cursor.is_stale |= has_entry_change);
            let load_batches_blocking = || {
                let load_result = block_on(io, async |disk| {
                    load_batches_or_markers(disk, cursor, lookahead_cursor).await
                })?;
                load_result.inspect_err(|_| cursor.is_stale = true)
            };
            if !retry_during_segment_swap(&self.watcher, load_batches_blocking)? {
                match timeout.saturating_sub(start_time.get_or_insert_with(Instant::now).elapsed())
                {
                    Duration::ZERO => return Ok(None),
                    remaining_time => self.watcher.wait_for_event(remaining_time)?,
                }
            }
        }
        Ok(Some(self.cursor.decoder.current_entry()))
    }
}

async fn open_cursor(
    disk: &Disk,
    directory: &Arc<Path>,
    mut start: Start,
    is_read_committed: bool,
) -> Result<SegmentCursor, Error> {
    if is_read_committed && start == Start::Latest {
        start =
            Start::Offset(SegmentCursor::find_last_stable_offset(disk, directory.clone()).await?);
    }
    let mut cursor = SegmentCursor::open(disk, directory.clone(), start).await?;
    if is_read_committed {
        cursor.decoder.transaction_filter = TransactionFilter::Markers(Default::default());
    }
    Ok(cursor)
}

/// Loads more batches into `cursor`. If `cursor` is blocked on a transaction's outcome, advances
/// `lookahead_cursor` to find the marker instead. Returns false at the end of the log.
async fn load_batches_or_markers(
    disk: &Disk,
    cursor: &mut SegmentCursor,
    lookahead_cursor: &mut Option<Box<SegmentCursor>>,
) -> Result<bool, Error> {
    let Some(blocked_offset) = cursor.decoder.get_blocked_offset() else {
        return cursor.load_batches(disk).await;
    };
    // Compaction may have removed the buffered batch, and later its transaction marker.
    if cursor.is_stale && cursor.revalidate_position(disk).await? {
        *lookahead_cursor = None;
        return Ok(true);
    }
    let is_within_lag_limit = |lookahead_cursor: &SegmentCursor| {
        lookahead_cursor.decoder.next_offset.plus(LOOKAHEAD_LAG_MAX) >= blocked_offset
    };
    let mut marker_cursor = match lookahead_cursor
        .take()
        .filter(|lookahead_cursor| is_within_lag_limit(lookahead_cursor))
    {
        Some(existing_cursor) => existing_cursor,
        None => SegmentCursor::open(disk, cursor.directory.clone(), Start::Offset(blocked_offset))
            .await?
            .into(),
    };
    let mut has_progress = false;
    while let Some((header, marker)) = marker_cursor.decoder.skip_batch()? {
        has_progress = true;
        let marker = marker.filter(|_| header.base_offset > blocked_offset);
        marker.into_iter().for_each(|marker| {
            cursor.decoder.transaction_filter.record_marker(header.base_offset, marker)
        });
    }
    has_progress = has_progress
        || match marker_cursor.load_batches(disk).await {
            Err(Error::Overtaken { log_start, .. }) if log_start <= blocked_offset => {
                return Ok(true);
            }
            load_result => load_result?,
        };
    *lookahead_cursor = Some(marker_cursor);
    Ok(has_progress)
}

/// Retries `operation` for up to `SEGMENT_SWAP_TIMEOUT`, while it fails with an error that a
/// concurrent segment swap in the writer process can cause.
fn retry_during_segment_swap<T>(
    watcher: &DirectoryWatcher,
    mut operation: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let mut start_time = None;
    loop {
        let result = operation();
        let Err(error) = &result else { return result };
        let remaining_time = SEGMENT_SWAP_TIMEOUT
            .saturating_sub(start_time.get_or_insert_with(Instant::now).elapsed());
        if let Error::Unavailable(_) = error {
            watcher.wait_for_event(remaining_time)?;
        }
        if remaining_time.is_zero()
            || !(watcher.drain_events()? || matches!(error, Error::Unavailable(_)))
        {
            return result;
        }
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Follower")
            .field("directory", &self.cursor.directory)
            .finish_non_exhaustive()
    }
}
