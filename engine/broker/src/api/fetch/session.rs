//! The partitions that a connection fetches, which are retained between its requests.
//!
//! Between fetches, each partition is in one of two states. An *idle* partition has no records to
//! return, and has a read that waits for its watermarks to change. Any other partition is *active*,
//! and the next fetch reads it. The cost of a fetch therefore depends on its active partitions, and
//! not on the idle ones. A partition that has returned all its records becomes idle at the offset
//! after them, which predicts the client's next request.
//!
//! A client with a KIP-227 session lists only its changes. A full request lists every partition,
//! and is compared with the retained partitions. A session belongs to its connection, so a client
//! that reconnects gets FETCH_SESSION_ID_NOT_FOUND and creates a new session.

use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use uringlog_cluster::access::{Authorizer, Operation};
use uringlog_storage::raw::ReadRecords;
use uringlog_wire::fetch::{
    FetchRequestView, FetchResponseWriter, PartitionEntry, TOPIC_IDS_MIN_VERSION,
};
use uringlog_wire::{ResponseError, TopicRef};

use super::partition::{PartitionFetch, ReadMode, ReadOptions};
use crate::api::authorization::Authorize;
use crate::context::{InternalResponse, ReactorContext, RequestId};

/// The `session_id` of a request or a response without a session.
pub(super) const NO_SESSION_ID: i32 = 0;
/// The `session_epoch` of a full request that creates a session.
pub(super) const INITIAL_EPOCH: i32 = 0;
/// The `session_epoch` of a full request that creates no session.
pub(super) const FINAL_EPOCH: i32 = -1;
/// The number of bytes of topic names that is charged as one partition.
const NAME_BYTES_PER_PARTITION: usize = 256;
/// The time since its last fetch after which a session may be evicted.
const EVICTION_AGE_MIN: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct SessionTopic {
    /// The topic's name or id.
    identifier: Box<[u8]>,
    /// The key in `FetchSession::partitions` of each partition index.
    partition_keys: HashMap<i32, usize>,
}

impl SessionTopic {
    fn get_topic_ref(&self, options: ReadOptions) -> TopicRef<'_> {
        TopicRef::from_identifier(&self.identifier, uses_topic_ids(options.version))
    }
}

#[derive(Debug, Default)]
pub(crate) struct FetchSession {
    /// The KIP-227 session id, or `NO_SESSION_ID`.
    pub(super) id: i32,
    /// The `session_epoch` that the next incremental request must have.
    next_epoch: i32,
    topics: Slab<SessionTopic>,
    topic_keys: HashMap<Box<[u8]>, usize>,
    /// The total length of the identifiers in `topics`.
    identifier_bytes: usize,
    pub(super) partitions: Slab<PartitionFetch>,
    /// The keys of the active partitions, in the order in which they get their share of `max_bytes`.
    pub(super) active_keys: Vec<usize>,
    /// The key and the last requested offset of each partition whose `fetch_offset` is a prediction.
    unconfirmed_offsets: Vec<(usize, i64)>,
    /// Whether the last request added or removed a partition, or did not match a prediction.
    has_unpredicted_change: bool,
    pub(super) options: ReadOptions,
    /// The `Metadata::snapshot_number` under which the idle partitions were authorized and routed.
    snapshot_number: u64,
    request_number: u64,
    /// The number of outstanding reads other than `ReadMode::WaitForChange`.
    pub(super) pending_read_count: usize,
    /// The time at which the last fetch ended. `None` during a fetch.
    pub(super) idle_start_time: Option<Duration>,
    /// The number of partitions that are charged to `ReactorContext::waiting_fetches`.
    charged_partition_count: usize,
}

fn uses_topic_ids(version: i16) -> bool {
    version >= TOPIC_IDS_MIN_VERSION
}

impl FetchSession {
    /// Encodes the partitions `keys`, which all belong to one topic.
    pub(super) fn write_topic(&mut self, writer: &mut FetchResponseWriter, keys: &[usize]) {
        let topic = &self.topics[self.partitions[keys[0]].topic_key];
        let responses = keys.iter().map(|key| self.partitions[*key].build_response(self.options));
        writer.write_topic(topic.get_topic_ref(self.options), responses);
    }

    /// Replaces the partitions with those of the full `request` in `frame`. Returns their keys, in
    /// request order and without duplicates.
    pub(super) fn apply_full_request(
        &mut self,
        context: &mut ReactorContext,
        version: i16,
        request: &FetchRequestView,
        frame: &[u8],
    ) -> Vec<usize> {
        if uses_topic_ids(version) != uses_topic_ids(self.options.version) {
            self.close_session(context);
        }
        self.id =
            if request.session_epoch == INITIAL_EPOCH { fastrand::i32(1..) } else { NO_SESSION_ID };
        self.next_epoch = 1;
        let requested_keys = self.update_partitions(request, frame);
        if requested_keys.len() < self.partitions.len() {
            let omitted_partitions = (self.partitions.iter())
                .filter(|(_, partition)| partition.request_number != self.request_number);
            for key in Vec::from_iter(omitted_partitions.map(|(key, _)| key)) {
                self.remove_partition(context, key);
            }
        }
        self.active_keys.clear();
        self.active_keys
            .extend(requested_keys.iter().filter(|key| self.partitions[**key].is_active));
        requested_keys
    }

    /// Applies the changes in the incremental `request` in `frame`.
    pub(super) fn apply_incremental_request(
        &mut self,
        context: &mut ReactorContext,
        version: i16,
        request: &FetchRequestView,
        frame: &[u8],
    ) -> Result<(), ResponseError> {
        if self.id == NO_SESSION_ID || request.session_id != self.id {
            return Err(ResponseError::FetchSessionIdNotFound);
        } else if request.session_epoch != self.next_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        } else if uses_topic_ids(version) != uses_topic_ids(self.options.version) {
            return Err(ResponseError::FetchSessionTopicIdError);
        }
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        self.update_partitions(request, frame);
        for topic in &request.forgotten_topics {
            for index in &request.forgotten_partitions[topic.partitions.clone()] {
                if let Some(&topic_key) =
                    self.topic_keys.get(&frame[topic.identifier_range.clone()])
                    && let Some(&key) = self.topics[topic_key].partition_keys.get(index)
                {
                    self.remove_partition(context, key);
                }
            }
        }
        self.active_keys.retain(|key| self.partitions.contains(*key));
        if self.partitions.is_empty() {
            self.id = NO_SESSION_ID;
        }
        Ok(())
    }

    /// Adds or updates each partition that `request` lists, and returns their distinct keys.
    fn update_partitions(&mut self, request: &FetchRequestView, frame: &[u8]) -> Vec<usize> {
        self.request_number += 1;
        self.has_unpredicted_change = false;
        let mut requested_keys = Vec::with_capacity(request.partitions.len());
        for topic in request.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
            let topic_key = self.find_or_add_topic(&frame[topic.identifier_range.clone()]);
            for entry in &request.partitions[topic.partitions.clone()] {
                let key = self.update_partition(topic_key, *entry);
                let request_number = &mut self.partitions[key].request_number;
                if std::mem::replace(request_number, self.request_number) != self.request_number {
                    requested_keys.push(key);
                }
            }
        }
        while let Some((key, fetch_offset)) = self.unconfirmed_offsets.pop() {
            let partition = &mut self.partitions[key];
            if partition.request_number != self.request_number {
                partition.entry.fetch_offset = fetch_offset;
                self.has_unpredicted_change = true;
                self.activate_partition(key);
            }
        }
        requested_keys
    }

    fn find_or_add_topic(&mut self, identifier: &[u8]) -> usize {
        if let Some(topic_key) = self.topic_keys.get(identifier) {
            return *topic_key;
        }
        let topic =
            SessionTopic { identifier: identifier.into(), partition_keys: HashMap::default() };
        let topic_key = self.topics.insert(topic);
        self.topic_keys.insert(identifier.into(), topic_key);
        self.identifier_bytes += identifier.len();
        topic_key
    }

    /// Stores `entry`, activates its partition if `entry` is new or has changed, and returns the
    /// partition's key.
    #[inline]
    fn update_partition(&mut self, topic_key: usize, entry: PartitionEntry) -> usize {
        let mut is_new = false;
        let key = *self.topics[topic_key].partition_keys.entry(entry.index).or_insert_with(|| {
            is_new = true;
            self.partitions.insert(PartitionFetch::new(topic_key, entry))
        });
        if std::mem::replace(&mut self.partitions[key].entry, entry) != entry || is_new {
            self.has_unpredicted_change = true;
            self.activate_partition(key);
        }
        key
    }

    fn activate_partition(&mut self, key: usize) {
        if !std::mem::replace(&mut self.partitions[key].is_active, true) {
            self.active_keys.push(key);
        }
    }

    fn activate_all_partitions(&mut self) {
        for (key, partition) in &mut self.partitions {
            if !std::mem::replace(&mut partition.is_active, true) {
                self.active_keys.push(key);
            }
        }
    }

    /// Removes the partition `key`. The caller must remove `key` from `active_keys`.
    fn remove_partition(&mut self, context: &mut ReactorContext, key: usize) {
        self.has_unpredicted_change = true;
        let mut partition = self.partitions.remove(key);
        partition.cancel_read(context);
        let partition_keys = &mut self.topics[partition.topic_key].partition_keys;
        partition_keys.remove(&partition.entry.index);
        // `try_charge_memory` assumes that a map's capacity is proportional to its length.
        if partition_keys.len() < partition_keys.capacity() / 4 {
            partition_keys.shrink_to_fit();
        }
        if partition_keys.is_empty() {
            let topic = self.topics.remove(partition.topic_key);
            self.topic_keys.remove(&topic.identifier);
            self.identifier_bytes -= topic.identifier.len();
        }
    }

    /// Stores `options`, and activates every partition if its waiting read is outdated or if
    /// `must_read_all` is true.
    pub(super) fn set_options(
        &mut self,
        context: &ReactorContext,
        options: ReadOptions,
        must_read_all: bool,
    ) {
        let snapshot_number = context.metadata.snapshot_number;
        if must_read_all || options != self.options || snapshot_number != self.snapshot_number {
            self.activate_all_partitions();
        }
        self.options = options;
        self.snapshot_number = snapshot_number;
    }

    /// Charges the session's memory to `context.waiting_fetches`. Returns false if the limit is
    /// reached, in which case the session must be closed after the current fetch.
    pub(super) fn try_charge_memory(&mut self, context: &mut ReactorContext) -> bool {
        // A slab keeps the memory of removed entries, so its capacity is charged once it is mostly
        // vacant.
        let partition_count = self.partitions.len().max(self.partitions.capacity() / 8)
            + self.topics.len() / 2
            + self.identifier_bytes / NAME_BYTES_PER_PARTITION;
        context.waiting_fetches.release(std::mem::take(&mut self.charged_partition_count));
        let is_charged =
            context.waiting_fetches.try_acquire(partition_count, context.now.monotonic);
        self.charged_partition_count = if is_charged { partition_count } else { 0 };
        is_charged
    }

    /// Authorizes, routes and reads each active partition.
    pub(super) fn start_reads(
        &mut self,
        context: &mut ReactorContext,
        authorizer: &Authorizer,
        request_id: RequestId,
    ) {
        let metadata = context.metadata.clone();
        let mut authorized_topic = None;
        for &key in &self.active_keys {
            let topic_key = self.partitions[key].topic_key;
            authorized_topic.take_if(|(last_topic_key, _)| *last_topic_key != topic_key);
            let (_, topic) = *authorized_topic.get_or_insert_with(|| {
                let topic_ref = self.topics[topic_key].get_topic_ref(self.options);
                (topic_key, authorizer.authorize_topic(&metadata, Operation::Read, topic_ref))
            });
            let partition = &mut self.partitions[key];
            let PartitionEntry { index, leader_epoch, .. } = partition.entry;
            partition.reset_route(
                context,
                topic.and_then(|topic| topic.get_leader_route(index, leader_epoch)),
            );
            self.pending_read_count += usize::from(partition.send_read_request(
                context,
                RequestId { part_index: key as u32, ..request_id },
                self.options,
                partition.get_max_bytes(self.options),
                ReadMode::Immediate,
            ));
        }
    }

    /// Sends a waiting read to each active partition whose records can grow.
    pub(super) fn wait_for_changes(&mut self, context: &mut ReactorContext, request_id: RequestId) {
        for &key in &self.active_keys {
            let partition = &mut self.partitions[key];
            if !partition.has_outstanding_read()
                && !matches!(partition.records, ReadRecords::Slice { has_more: true, .. })
            {
                partition.send_waiting_read(
                    context,
                    RequestId { part_index: key as u32, ..request_id },
                    self.options,
                );
            }
        }
    }

    /// Stores the result of the read `request_id`, unless that read has been cancelled.
    pub(crate) fn handle_read_response(
        &mut self,
        request_id: RequestId,
        response: InternalResponse,
    ) {
        let key = request_id.part_index as usize;
        let Some(partition) = self.partitions.get_mut(key) else { return };
        let Some(read_mode) = partition.complete_read(request_id) else { return };
        self.pending_read_count -= usize::from(read_mode != ReadMode::WaitForChange);
        // A result is not kept between fetches, because its slice would hold a file open.
        if self.idle_start_time.is_none() {
            partition.record_read_result(self.options, response);
        }
        self.activate_partition(key);
    }

    /// Discards the records of the fetch that has ended. If `should_wait` is true, each partition
    /// without further records or an error becomes idle. As in Kafka, the partitions that returned
    /// records move to the end of the order, so that `max_bytes` starves no partition.
    pub(super) fn end_fetch(
        &mut self,
        context: &mut ReactorContext,
        request_id: RequestId,
        should_wait: bool,
    ) {
        self.active_keys.sort_by_key(|key| self.partitions[*key].is_in_response);
        self.active_keys.retain(|&key| {
            let partition = &mut self.partitions[key];
            if should_wait
                && partition.is_in_response
                && let Some(requested_offset) = partition.advance_fetch_offset(context)
            {
                self.unconfirmed_offsets.push((key, requested_offset));
            }
            let has_records = !matches!(partition.records, ReadRecords::None);
            partition.is_active = has_records || partition.route.is_err() || !should_wait;
            partition.discard_records();
            if partition.is_active {
                partition.cancel_read(context);
            } else if !partition.has_outstanding_read() {
                partition.send_waiting_read(
                    context,
                    RequestId { part_index: key as u32, ..request_id },
                    self.options,
                );
            }
            partition.is_active
        });
    }

    pub(crate) fn has_active_partitions(&self) -> bool {
        !self.active_keys.is_empty()
    }

    /// Returns whether the last request matched every prediction, and its response has reached the
    /// end of a partition.
    pub(crate) fn is_tailing(&self) -> bool {
        !self.has_unpredicted_change && !self.unconfirmed_offsets.is_empty()
    }

    /// Cancels every waiting read and releases the session's memory charge, so that the connection
    /// can move to another reactor. No fetch may be in progress.
    pub(crate) fn detach_from_reactor(&mut self, context: &mut ReactorContext) {
        self.partitions.iter_mut().for_each(|(_, partition)| partition.cancel_read(context));
        self.activate_all_partitions();
        context.waiting_fetches.release(std::mem::take(&mut self.charged_partition_count));
    }

    /// Removes every partition. No read other than a waiting read may be outstanding.
    pub(crate) fn close_session(&mut self, context: &mut ReactorContext) {
        self.detach_from_reactor(context);
        *self = Self { idle_start_time: self.idle_start_time, ..Self::default() };
    }

    /// Closes the session if no fetch has used it for `EVICTION_AGE_MIN`.
    pub(crate) fn evict_if_idle(&mut self, context: &mut ReactorContext) {
        if self.idle_start_time.is_some_and(|time| context.now.monotonic >= time + EVICTION_AGE_MIN)
        {
            self.close_session(context);
        }
    }
}
