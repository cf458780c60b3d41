//! The Fetch handler. Shards respond with watermarks and file slices, so record bytes are never
//! copied between cores.
//!
//! 1. Each [active](session) partition is read with `ReadMode::Immediate`.
//! 2. A partition that needs a seek is read with `ReadMode::Seek`, if `max_bytes` is not reached.
//! 3. If less than `min_bytes` is available, the fetch waits for the `ReadMode::WaitForChange` reads.
//!
//! A seek verifies the checksums of records that are not assumed cached, so a fetch that waits for
//! `min_bytes` defers its seeks until the wait ends.

mod partition;
mod session;

use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::access::QuotaType;
use uringlog_io::SendQueue;
use uringlog_storage::raw::ReadRecords;
use uringlog_wire::fetch::{FetchRequestView, FetchResponseWriter};
use uringlog_wire::{Header, ProtocolError, ResponseError};

use self::partition::{ReadMode, ReadOptions, clamp_to_usize};
pub(crate) use self::session::FetchSession;
use self::session::{FINAL_EPOCH, INITIAL_EPOCH, NO_SESSION_ID};
use crate::context::{ClientSession, MemoryPool, ReactorContext, RequestId, Requester};
use crate::quotas::RateLimiter;

/// The maximum number of files that one fetch keeps open until its response is sent. Each seek or
/// uncached slice may hold one file. After `OPEN_FILES_MAX` files, the remaining partitions return
/// no records.
const OPEN_FILES_MAX: usize = 256;
/// The limit on one fetch's open files while `MemoryPool::Files` is exhausted.
const EXHAUSTED_POOL_FILES_MAX: usize = 1;
/// The upper limit on `max_wait_ms`, so that the connection of an unreachable client is released.
const WAIT_TIME_MAX: Duration = Duration::from_secs(600);
/// The throttle time of a fetch that cannot wait because `max.waiting.fetch.partitions` is reached.
/// Throttling prevents the client from busy-polling.
const THROTTLE_TIME_MS: i32 = 100;
/// The age at which a waiting fetch reads its file slices again, since their pages may have been
/// evicted from the page cache.
const SLICE_AGE_MAX: Duration = Duration::from_secs(2);

/// The partitions that a response lists.
enum ResponseScope {
    /// Every partition of the request, by its key in `FetchSession::partitions`.
    Full(Vec<usize>),
    /// The partitions with records, an error or new watermarks.
    Incremental,
    /// No partition, because the client exceeds its quota or the request has a session error.
    Empty(Option<ResponseError>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WaitState {
    NotStarted,
    /// The fetch waits for `min_bytes`, and has a timer for its `deadline`.
    Waiting,
    /// The wait has ended, and the deferred seeks are running.
    Ended,
}

pub(crate) struct PendingFetch {
    header: Header,
    /// The id from which the id of each read is derived.
    request_id: RequestId,
    rate_limiter: Option<Arc<RateLimiter>>,
    scope: ResponseScope,
    min_bytes: usize,
    deadline: Duration,
    /// Whether `max_wait_ms` and `min_bytes` are both positive.
    is_long_poll: bool,
    /// Whether the session is within `max.waiting.fetch.partitions`. If not, the fetch does not
    /// wait, and closes the session.
    is_session_charged: bool,
    wait_state: WaitState,
    seek_count: usize,
    charged_file_count: usize,
    /// The time at which this fetch first waited while holding a `ReadRecords::Slice`.
    slice_retention_start_time: Option<Duration>,
}

impl PendingFetch {
    /// Applies the request in `frame` to `session`, and starts its reads.
    pub(super) fn handle_fetch(
        context: &mut ReactorContext,
        client: &ClientSession,
        session: &mut FetchSession,
        request_id: RequestId,
        header: Header,
        frame: &[u8],
    ) -> Result<Self, ProtocolError> {
        let mut request = std::mem::take(&mut context.fetch_request);
        request.read(&header, frame)?;
        let mut fetch = Self::new(context, client, request_id, header, &request);
        let is_full_request = matches!(request.session_epoch, INITIAL_EPOCH | FINAL_EPOCH);
        fetch.scope = if is_full_request {
            ResponseScope::Full(session.apply_full_request(
                context,
                header.version,
                &request,
                frame,
            ))
        } else {
            let result =
                session.apply_incremental_request(context, header.version, &request, frame);
            result.map_or_else(
                |error| ResponseScope::Empty(Some(error)),
                |()| ResponseScope::Incremental,
            )
        };
        session.idle_start_time = None;
        if !matches!(fetch.scope, ResponseScope::Empty(_)) {
            fetch.start_reads(context, client, session, &request);
        }
        context.fetch_request = request;
        Ok(fetch)
    }

    fn new(
        context: &ReactorContext,
        client: &ClientSession,
        request_id: RequestId,
        header: Header,
        request: &FetchRequestView,
    ) -> Self {
        let max_wait_time = Duration::from_millis(clamp_to_usize(request.max_wait_ms) as u64);
        Self {
            header,
            request_id: RequestId { requester: Requester::Fetch, ..request_id },
            rate_limiter: client.get_rate_limiter(QuotaType::Fetch).cloned(),
            scope: ResponseScope::Empty(None),
            min_bytes: clamp_to_usize(request.min_bytes),
            deadline: context.now.monotonic + max_wait_time.min(WAIT_TIME_MAX),
            is_long_poll: request.max_wait_ms > 0 && request.min_bytes > 0,
            is_session_charged: true,
            wait_state: WaitState::NotStarted,
            seek_count: 0,
            charged_file_count: 0,
            slice_retention_start_time: None,
        }
    }

    fn start_reads(
        &mut self,
        context: &mut ReactorContext,
        client: &ClientSession,
        session: &mut FetchSession,
        request: &FetchRequestView,
    ) {
        let allowed_bytes =
            self.rate_limiter.as_ref().map_or(usize::MAX, |limiter| limiter.get_fetch_bytes_max());
        let max_bytes =
            clamp_to_usize(request.max_bytes).min(context.shared.settings.fetch_bytes_max);
        let options = ReadOptions {
            version: self.header.version,
            max_bytes: max_bytes.min(allowed_bytes),
            is_read_committed: request.is_read_committed,
        };
        // The response of a waiting read can be in transit from another reactor. A fetch that does
        // not wait for it reads every partition, so that it returns every acknowledged record.
        session.set_options(context, options, !self.is_long_poll);
        self.is_session_charged = session.try_charge_memory(context);
        // As in Kafka, a client that exceeds its fetch quota gets a throttle time and no records.
        if self.rate_limiter.as_ref().is_none_or(|limiter| limiter.record_bytes(0).is_zero()) {
            return session.start_reads(context, &client.authorizer, self.request_id);
        }
        if let ResponseScope::Full(_) = self.scope {
            session.id = NO_SESSION_ID;
        }
        self.scope = ResponseScope::Empty(None);
    }

    /// Sends the next reads of the fetch, or writes the response to `send_queue` and returns
    /// `None`.
    pub(super) fn poll_fetch(
        mut self,
        context: &mut ReactorContext,
        session: &mut FetchSession,
        should_skip_wait: bool,
        send_queue: &mut SendQueue,
    ) -> Option<Self> {
        if session.pending_read_count > 0 {
            return Some(self);
        }
        let is_response_ready =
            matches!(self.scope, ResponseScope::Empty(_)) || self.select_slices(context, session);
        if session.pending_read_count > 0 {
            return Some(self);
        }
        let should_wait = !is_response_ready
            && !should_skip_wait
            && self.wait_state != WaitState::Ended
            && context.now.monotonic < self.deadline;
        if should_wait && self.is_session_charged {
            self.continue_wait(context, session);
            return Some(self);
        }
        if self.wait_state == WaitState::Waiting && self.end_wait(context, session) {
            return self.poll_fetch(context, session, should_skip_wait, send_queue);
        }
        let throttle_time_ms = if should_wait { THROTTLE_TIME_MS } else { 0 };
        self.write_fetch_response(context, session, throttle_time_ms, send_queue);
        if !self.is_session_charged {
            session.close_session(context);
        } else if !matches!(self.scope, ResponseScope::Empty(_)) {
            session.end_fetch(context, self.request_id, self.is_long_poll && !should_skip_wait);
        }
        session.idle_start_time = Some(context.now.monotonic);
        None
    }

    fn continue_wait(&mut self, context: &mut ReactorContext, session: &mut FetchSession) {
        if std::mem::replace(&mut self.wait_state, WaitState::Waiting) == WaitState::NotStarted {
            context.deadlines.insert((self.deadline, self.request_id.key));
        }
        let has_slice =
            |key: &usize| matches!(session.partitions[*key].records, ReadRecords::Slice { .. });
        if session.active_keys.iter().any(has_slice) {
            self.slice_retention_start_time.get_or_insert(context.now.monotonic);
        }
        session.wait_for_changes(context, self.request_id);
    }

    /// Enters `WaitState::Ended`. Returns whether any partition needs a seek before the response is
    /// written.
    fn end_wait(&mut self, context: &mut ReactorContext, session: &mut FetchSession) -> bool {
        context.deadlines.remove(&(self.deadline, self.request_id.key));
        let has_stale_slices = self
            .slice_retention_start_time
            .is_some_and(|start_time| context.now.monotonic >= start_time + SLICE_AGE_MAX);
        let mut needs_seek = false;
        for &key in &session.active_keys {
            let partition = &mut session.partitions[key];
            if has_stale_slices && matches!(partition.records, ReadRecords::Slice { .. }) {
                partition.records = ReadRecords::SeekRequired;
            }
            needs_seek |= matches!(partition.records, ReadRecords::SeekRequired);
        }
        self.wait_state = WaitState::Ended;
        self.seek_count = 0;
        needs_seek
    }

    /// Selects, in the order of `active_keys`, the slices that fit in `max_bytes`, and starts seeks
    /// for the remaining bytes. Returns whether the response is ready: a partition failed,
    /// `max_bytes` or `OPEN_FILES_MAX` was reached, or `min_bytes` is available.
    fn select_slices(&mut self, context: &mut ReactorContext, session: &mut FetchSession) -> bool {
        let options = session.options;
        let mut remaining_bytes = options.max_bytes;
        let mut available_bytes = 0;
        let is_pool_exhausted = context.admission.is_exhausted(MemoryPool::Files)
            && self.charged_file_count <= EXHAUSTED_POOL_FILES_MAX;
        let file_count_max =
            if is_pool_exhausted { EXHAUSTED_POOL_FILES_MAX } else { OPEN_FILES_MAX };
        let mut file_count = 0;
        // The first batch is included even if it exceeds `max_bytes`, so that an oversized batch
        // cannot block a consumer.
        let mut is_first_batch = true;
        let mut is_response_full = false;
        let mut has_error = session.partitions.is_empty();
        for &key in &session.active_keys {
            let partition = &mut session.partitions[key];
            let max_bytes = partition.get_max_bytes(options);
            let limit_bytes = max_bytes.min(remaining_bytes);
            has_error |= partition.route.is_err();
            partition.is_in_response = false;
            let selected_bytes = match &partition.records {
                ReadRecords::None => continue,
                ReadRecords::Slice { slice, has_more, .. }
                    if is_first_batch
                        || (slice.length <= limit_bytes
                            && (slice.is_likely_cached || file_count < file_count_max)) =>
                {
                    partition.is_in_response = true;
                    file_count += usize::from(!slice.is_likely_cached);
                    available_bytes +=
                        if *has_more { slice.length.max(max_bytes) } else { slice.length };
                    slice.length
                }
                ReadRecords::SeekRequired
                    if self.wait_state == WaitState::Waiting
                        && let Some(length) = partition.available_bytes
                        && length <= limit_bytes =>
                {
                    available_bytes += length;
                    length
                }
                ReadRecords::SeekRequired
                    if (is_first_batch || (remaining_bytes > 0 && !is_response_full))
                        && self.seek_count < file_count_max =>
                {
                    let request_id = RequestId { part_index: key as u32, ..self.request_id };
                    partition.send_read_request(
                        context,
                        request_id,
                        options,
                        limit_bytes,
                        ReadMode::Seek,
                    );
                    self.seek_count += 1;
                    session.pending_read_count += 1;
                    limit_bytes
                }
                _ => {
                    is_response_full = true;
                    0
                }
            };
            remaining_bytes = remaining_bytes.saturating_sub(selected_bytes);
            is_first_batch = false;
        }
        let uncharged_file_count =
            file_count.max(self.seek_count).saturating_sub(self.charged_file_count);
        self.charged_file_count += uncharged_file_count;
        context.opened_file_count += uncharged_file_count;
        has_error || is_response_full || available_bytes >= self.min_bytes
    }

    fn write_fetch_response(
        &self,
        context: &mut ReactorContext,
        session: &mut FetchSession,
        throttle_time_ms: i32,
        send_queue: &mut SendQueue,
    ) {
        let iter_active_partitions =
            || session.active_keys.iter().map(|key| (*key, &session.partitions[*key]));
        let fetched_bytes =
            iter_active_partitions().map(|(_, partition)| partition.get_response_bytes()).sum();
        context.metrics.fetched_bytes += fetched_bytes as u64;
        let quota_throttle_ms = (self.rate_limiter.as_ref())
            .map_or(0, |rate_limiter| rate_limiter.record_bytes(fetched_bytes).as_millis() as i32);
        let (listed_keys, error): (&[usize], _) = match &self.scope {
            ResponseScope::Full(requested_keys) => (requested_keys, None),
            ResponseScope::Incremental => {
                let changed_partitions = iter_active_partitions()
                    .filter(|(_, partition)| partition.has_unreported_change());
                (&Vec::from_iter(changed_partitions.map(|(key, _)| key)), None)
            }
            ResponseScope::Empty(error) => (&[], *error),
        };
        let get_topic_key = |key: &usize| session.partitions[*key].topic_key;
        let keys_by_topic = Vec::from_iter(
            listed_keys.chunk_by(|left, right| get_topic_key(left) == get_topic_key(right)),
        );
        let has_session = error.is_none() && self.is_session_charged;
        let mut writer = FetchResponseWriter::new(
            &self.header,
            error,
            throttle_time_ms.max(quota_throttle_ms),
            if has_session { session.id } else { NO_SESSION_ID },
            keys_by_topic.len(),
        );
        for keys in keys_by_topic {
            session.write_topic(&mut writer, keys);
        }
        writer.finish_response(send_queue);
    }
}
