//! The simulated environment of a group coordinator: a clock, a topic catalog, and the record log
//! that the coordinator replays after a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use uringlog_cluster::TopicLookup;
use uringlog_cluster::groups::*;
use uringlog_storage::raw::ClockReading;
pub(crate) use uringlog_wire::ResponseError::{self, *};
pub(crate) use uringlog_wire::messages::*;
use uringlog_wire::protocol::StrBytes;
pub(crate) use uuid::Uuid;

pub(crate) const STEP_DURATION: Duration = Duration::from_millis(100);

pub(crate) fn get_seeds() -> Range<u64> {
    uringlog_io::simulated::get_seed_range(0..12)
}

fn build_config() -> GroupConfig {
    GroupConfig { initial_rebalance_delay: Duration::ZERO, ..GroupConfig::default() }
}

pub(crate) fn build_str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub(crate) fn get_group_id() -> GroupId {
    build_str_bytes("g").into()
}

#[derive(Default)]
pub(crate) struct TopicCatalog {
    pub(crate) topics: BTreeMap<String, (Uuid, u32)>,
    version: u64,
}

impl TopicCatalog {
    /// Adds `added_partition_count` partitions to the topic `topic_name`, creating the topic if it does not exist.
    pub(crate) fn add_partitions(&mut self, topic_name: &str, added_partition_count: u32) {
        self.version += 1;
        self.topics
            .entry(topic_name.into())
            .or_insert((Uuid::from_u128(self.version.into()), 0))
            .1 += added_partition_count;
    }

    pub(crate) fn delete_topic(&mut self, topic_name: &str) {
        self.version += 1;
        self.topics.remove(topic_name);
    }
}

impl TopicLookup for TopicCatalog {
    fn find_id_and_partition_count(&self, topic_name: &str) -> Option<(Uuid, u32)> {
        self.topics.get(topic_name).copied()
    }

    fn find_name_by_id(&self, topic_id: Uuid) -> Option<&str> {
        self.topics
            .iter()
            .find(|(_, topic)| topic.0 == topic_id)
            .map(|(topic_name, _)| &**topic_name)
    }

    fn iter_names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.topics.keys().map(String::as_str))
    }

    fn version(&self) -> u64 {
        self.version
    }
}

pub(crate) struct Simulation {
    pub(crate) rng: fastrand::Rng,
    pub(crate) now: Duration,
    pub(crate) topic_catalog: TopicCatalog,
    coordinator: GroupCoordinator<u64>,
    output: GroupOutput<u64>,
    log_records: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    last_request_id: u64,
    pending_request_ids: BTreeSet<u64>,
    responses: BTreeMap<u64, GroupResult>,
}

impl Simulation {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            topic_catalog: TopicCatalog::default(),
            coordinator: GroupCoordinator::new(build_config(), seed),
            output: GroupOutput::default(),
            log_records: Vec::new(),
            last_request_id: 0,
            pending_request_ids: BTreeSet::new(),
            responses: BTreeMap::new(),
        }
    }

    pub(crate) fn sample_one_in(&mut self, denominator: u32) -> bool {
        self.rng.u32(..denominator) == 0
    }

    fn read_clock(&self) -> ClockReading {
        ClockReading {
            monotonic: self.now,
            unix_ms: 1_700_000_000_000 + self.now.as_millis() as i64,
        }
    }

    /// Passes `request` to the coordinator, and returns the request id for `take_response`.
    pub(crate) fn send_request(&mut self, version: i16, request: GroupRequest) -> u64 {
        self.last_request_id += 1;
        self.pending_request_ids.insert(self.last_request_id);
        let envelope = GroupEnvelope { client: ClientInfo::default(), version, request };
        self.coordinator.handle_request(
            self.read_clock(),
            &self.topic_catalog,
            self.last_request_id,
            envelope,
            &mut self.output,
        );
        self.last_request_id
    }

    pub(crate) fn take_response(&mut self, request_id: u64) -> Option<GroupResult> {
        self.responses.remove(&request_id)
    }

    pub(crate) fn call_coordinator(
        &mut self,
        version: i16,
        request: GroupRequest,
    ) -> Result<GroupResponse, ResponseError> {
        let request_id = self.send_request(version, request);
        self.apply_output();
        self.take_response(request_id)
            .expect("the response must not be deferred")
            .map_err(|error| error.code)
    }

    fn apply_output(&mut self) {
        self.log_records.extend(self.output.records.drain(..).map(|record| record.encode()));
        for (request_id, result) in self.output.responses.drain(..) {
            assert!(
                self.pending_request_ids.remove(&request_id),
                "request {request_id} got two responses"
            );
            self.responses.insert(request_id, result);
        }
    }

    /// Advances `now` by `duration`. Like the broker, calls `handle_timeouts` only when the
    /// coordinator's next deadline has passed.
    pub(crate) fn run_for_duration(&mut self, duration: Duration) {
        self.now += duration;
        while self.coordinator.next_deadline().is_some_and(|deadline| deadline <= self.now) {
            self.coordinator.handle_timeouts(
                self.read_clock(),
                &self.topic_catalog,
                &mut self.output,
            );
        }
        self.apply_output();
    }

    /// Discards the records in `output`, compacts a random prefix of `log_records`, and replays `log_records` into
    /// a new coordinator.
    pub(crate) fn restart_coordinator(&mut self) {
        let compaction_end_index = self.rng.usize(..=self.log_records.len());
        let mut seen_keys = BTreeSet::new();
        let mut retained_records: Vec<_> = self
            .log_records
            .drain(..compaction_end_index)
            .rev()
            .filter(|(key, value)| seen_keys.insert(key.clone()) && value.is_some())
            .collect();
        retained_records.reverse();
        self.log_records.splice(..0, retained_records);
        self.coordinator = GroupCoordinator::new(build_config(), self.rng.u64(..));
        self.output = GroupOutput::default();
        for (key, value) in &self.log_records {
            self.coordinator.replay_record(GroupRecord::decode(key, value.as_deref()).unwrap());
        }
        self.coordinator.start_coordinator(
            self.read_clock(),
            &self.topic_catalog,
            &mut self.output,
        );
        let aborted_request_ids = std::mem::take(&mut self.pending_request_ids).into_iter();
        self.responses
            .extend(aborted_request_ids.map(|request_id| (request_id, Err(NotCoordinator.into()))));
    }

    pub(crate) fn has_no_pending_requests(&self) -> bool {
        self.pending_request_ids.is_empty()
    }

    pub(crate) fn record_count(&self) -> usize {
        self.log_records.len()
    }
}
