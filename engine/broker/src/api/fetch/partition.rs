//! One partition of a fetch session, and its outstanding read.
//!
//! A partition has at most one outstanding read. Each read has an id that is unique on its reactor,
//! so the response to a cancelled read is ignored.

use uringlog_storage::raw::{
    AbortedTransaction, FetchIsolation, ReadRecords, ReadRequest, SegmentPosition, ShardRequest,
    ShardResponse, WaitCondition,
};
use uringlog_storage::{Error, Offset, Watermarks};
use uringlog_wire::ResponseError;
use uringlog_wire::fetch::{FetchPartitionResponse, PartitionEntry};

use crate::api::errors;
use crate::context::{InternalResponse, ReactorContext, RequestId};
use crate::metadata::PartitionRoute;

const STORAGE_ERROR_VERSION_MIN: i16 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadMode {
    /// Returns the records that can be located without a seek.
    Immediate,
    /// Returns records, reading the index and the segment if necessary to locate the fetch offset.
    Seek,
    /// Like `Immediate`, but only once the partition's watermarks change.
    WaitForChange,
}

/// The request fields that apply to the reads of every partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ReadOptions {
    pub(super) version: i16,
    pub(super) max_bytes: usize,
    pub(super) is_read_committed: bool,
}

#[derive(Debug)]
pub(super) struct PartitionFetch {
    /// The key of the partition's topic in `FetchSession::topics`.
    pub(super) topic_key: usize,
    /// The partition's fields in the last request that listed it, or with the predicted
    /// `fetch_offset` if the partition is in `FetchSession::unconfirmed_offsets`.
    pub(super) entry: PartitionEntry,
    /// The `FetchSession::request_number` of that request.
    pub(super) request_number: u64,
    /// Whether the partition is in `FetchSession::active_keys`.
    pub(super) is_active: bool,
    /// The route to the partition's shard, or the partition's error code if routing or a read
    /// failed.
    pub(super) route: Result<PartitionRoute, ResponseError>,
    outstanding_read: Option<(RequestId, ReadMode)>,
    start_position: Option<SegmentPosition>,
    watermarks: Option<Watermarks>,
    /// The watermarks in the last response that listed the partition without an error.
    reported_watermarks: Option<Watermarks>,
    pub(super) records: ReadRecords,
    /// The number of bytes available from the fetch offset, if `records` is `SeekRequired` and the
    /// shard reported the number.
    pub(super) available_bytes: Option<usize>,
    /// The aborted transactions that overlap `records`, for a `read_committed` fetch.
    aborted_transactions: Vec<AbortedTransaction>,
    /// Whether `select_slices` selected `records` for the response.
    pub(super) is_in_response: bool,
}

/// Converts the request field `value` to `usize`. A negative `value` becomes 0.
pub(super) fn clamp_to_usize(value: i32) -> usize {
    usize::try_from(value).unwrap_or(0)
}

impl PartitionFetch {
    pub(super) fn new(topic_key: usize, entry: PartitionEntry) -> Self {
        Self {
            topic_key,
            entry,
            request_number: 0,
            is_active: false,
            route: Err(ResponseError::UnknownTopicOrPartition),
            outstanding_read: None,
            start_position: None,
            watermarks: None,
            reported_watermarks: None,
            records: ReadRecords::None,
            available_bytes: None,
            aborted_transactions: Vec::new(),
            is_in_response: false,
        }
    }

    pub(super) fn get_max_bytes(&self, options: ReadOptions) -> usize {
        clamp_to_usize(self.entry.max_bytes).min(options.max_bytes)
    }

    pub(super) fn has_outstanding_read(&self) -> bool {
        self.outstanding_read.is_some()
    }

    /// Sets `route` for a new fetch, and discards the results of earlier reads.
    pub(super) fn reset_route(
        &mut self,
        context: &mut ReactorContext,
        route: Result<PartitionRoute, ResponseError>,
    ) {
        self.cancel_read(context);
        self.route = route;
        self.start_position = None;
        self.watermarks = None;
        self.discard_records();
    }

    /// If `records` ends at the end of the partition, discards it, advances `entry.fetch_offset` past
    /// it, and returns the previous `fetch_offset`.
    pub(super) fn advance_fetch_offset(&mut self, context: &mut ReactorContext) -> Option<i64> {
        let ReadRecords::Slice { end_offset, has_more: false, .. } = self.records else {
            return None;
        };
        self.cancel_read(context);
        self.start_position = None;
        self.discard_records();
        Some(std::mem::replace(&mut self.entry.fetch_offset, end_offset.0))
    }

    pub(super) fn discard_records(&mut self) {
        self.records = ReadRecords::None;
        self.aborted_transactions = Vec::new();
        self.is_in_response = false;
    }

    /// Sends a read of up to `max_bytes`, which replaces a waiting read. Returns false if the
    /// partition has an error. `request_id` lacks only its `sequence_number`.
    pub(super) fn send_read_request(
        &mut self,
        context: &mut ReactorContext,
        request_id: RequestId,
        options: ReadOptions,
        max_bytes: usize,
        read_mode: ReadMode,
    ) -> bool {
        let Ok(route) = self.route else { return false };
        self.cancel_read(context);
        let request_id =
            RequestId { sequence_number: context.next_sequence_number(), ..request_id };
        self.outstanding_read = Some((request_id, read_mode));
        let known_watermarks = self.watermarks.filter(|_| read_mode == ReadMode::WaitForChange);
        let read_request = ReadRequest {
            offset: Offset(self.entry.fetch_offset),
            start_position: self.start_position,
            max_bytes,
            allows_seek: read_mode == ReadMode::Seek,
            isolation: FetchIsolation::from_read_committed(options.is_read_committed),
            wait_condition: known_watermarks.map(WaitCondition::WatermarksChange),
        };
        context.router.send_partition_request(request_id, route, ShardRequest::Read(read_request));
        true
    }

    pub(super) fn send_waiting_read(
        &mut self,
        context: &mut ReactorContext,
        request_id: RequestId,
        options: ReadOptions,
    ) {
        let max_bytes = self.get_max_bytes(options);
        self.send_read_request(context, request_id, options, max_bytes, ReadMode::WaitForChange);
    }

    pub(super) fn cancel_read(&mut self, context: &mut ReactorContext) {
        if let (Some((request_id, _)), Ok(route)) = (self.outstanding_read.take(), self.route) {
            context.router.send_partition_request(request_id, route, ShardRequest::CancelRead);
        }
    }

    /// Ends the outstanding read and returns its mode, if its id is `request_id`.
    pub(super) fn complete_read(&mut self, request_id: RequestId) -> Option<ReadMode> {
        let (_, read_mode) = self.outstanding_read.take_if(|(id, _)| *id == request_id)?;
        Some(read_mode)
    }

    pub(super) fn record_read_result(&mut self, options: ReadOptions, response: InternalResponse) {
        let (error_code, watermarks) = match response {
            InternalResponse::Shard(Ok(ShardResponse::Read(read_result))) => {
                self.available_bytes = read_result.available_bytes;
                self.start_position = read_result.start_position;
                self.watermarks = Some(read_result.watermarks);
                self.aborted_transactions = read_result.aborted_transactions;
                self.records = read_result.records;
                return;
            }
            InternalResponse::Shard(Err(error)) => (
                errors::map_storage_error(&error, options.version >= STORAGE_ERROR_VERSION_MIN),
                if let Error::OffsetOutOfRange(watermarks) = error {
                    Some(watermarks)
                } else {
                    None
                },
            ),
            unexpected_response => (
                errors::report_unexpected_response("ShardResponse::Read", &unexpected_response),
                None,
            ),
        };
        self.route = Err(error_code);
        self.watermarks = watermarks;
        self.discard_records();
    }

    /// Returns the number of record bytes that the response has for this partition.
    pub(super) fn get_response_bytes(&self) -> usize {
        match &self.records {
            ReadRecords::Slice { slice, .. } if self.is_in_response => slice.length,
            _ => 0,
        }
    }

    /// Returns whether an incremental response must list the partition.
    pub(super) fn has_unreported_change(&self) -> bool {
        self.is_in_response || self.route.is_err() || self.watermarks != self.reported_watermarks
    }

    /// Builds the partition's entry of a response, and records that its watermarks are reported.
    #[inline]
    pub(super) fn build_response(&mut self, options: ReadOptions) -> FetchPartitionResponse {
        self.reported_watermarks = self.watermarks.filter(|_| self.route.is_ok());
        let get_watermark = |select_field: fn(Watermarks) -> Offset| {
            self.watermarks.map_or(-1, |watermarks| select_field(watermarks).0)
        };
        let aborted_transactions = (self.aborted_transactions.iter())
            .filter(|_| self.is_in_response)
            .map(|transaction| (transaction.producer_id.0, transaction.first_offset.0));
        FetchPartitionResponse {
            index: self.entry.index,
            error: self.route.err(),
            high_watermark: get_watermark(|watermarks| watermarks.high_watermark),
            log_start_offset: get_watermark(|watermarks| watermarks.log_start),
            last_stable_offset: get_watermark(|watermarks| watermarks.last_stable),
            aborted_transactions: options.is_read_committed.then(|| aborted_transactions.collect()),
            records: match &self.records {
                ReadRecords::Slice { slice, .. } if self.is_in_response => Some(slice.clone()),
                _ => None,
            },
        }
    }
}
