//! Tests compaction against the list of all sent records, with injected faults and crashes at any
//! step.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use fastrand::Rng;
use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::batch::{
    BatchBuilder, BatchHeader, BatchProducer, Codec, HEADER_BYTES, RecordIter,
};
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::model::require;
use crate::simulation::{Simulation, is_invariant_violation, validate_batch};

const PARTITION_ID: PartitionId =
    PartitionId { topic: TopicId(uuid::Uuid::from_u128(1)), index: 0 };

#[derive(PartialEq)]
struct SentRecord {
    timestamp_ms: i64,
    key: u8,
    value: Option<Vec<u8>>,
}

struct CompactedLog {
    simulation: Simulation,
    rng: Rng,
    sent_records: Vec<SentRecord>,
    /// The number of `sent_records` acknowledged as durable.
    durable_record_count: usize,
    /// The indexes in `sent_records` of the records in a torn tail, whose offsets recovery skipped.
    skipped_offsets: BTreeSet<usize>,
    /// The leader epoch of the last append.
    append_epoch: LeaderEpoch,
}

impl CompactedLog {
    fn new(seed: u64, settings: &[(&str, &str)]) -> Self {
        let mut simulation = Simulation::new(seed);
        simulation.options.compaction_key_count_max = [5, 1000][seed as usize % 2];
        let default_settings = [
            ("cleanup.policy", "compact"),
            ("delete.retention.ms", "20000"),
            ("min.cleanable.dirty.ratio", "0.1"),
        ];
        simulation.settings.extend(
            default_settings
                .iter()
                .chain(settings)
                .map(|(name, value)| (name.to_string(), value.to_string())),
        );
        let settings = simulation.settings.clone();
        let topic = TopicRecord {
            id: PARTITION_ID.topic,
            name: "t".into(),
            partition_count: 1,
            initial_unclean_start_count: 0,
            settings,
        };
        simulation.start_node(1).unwrap().create_topic(&topic).unwrap();
        Self {
            simulation,
            rng: Rng::with_seed(seed),
            sent_records: Vec::new(),
            durable_record_count: 0,
            skipped_offsets: BTreeSet::new(),
            append_epoch: LeaderEpoch(0),
        }
    }

    fn append_records(&mut self, records: Vec<SentRecord>, ack: Ack) -> io::Result<()> {
        let mut builder = BatchBuilder::default();
        records.iter().for_each(|SentRecord { timestamp_ms, key, value }| {
            builder.push(*timestamp_ms, Some(&[*key]), value.as_deref(), &[])
        });
        // Each batch starts at sequence 0, so a reused producer id needs a higher epoch.
        let producer = BatchProducer {
            id: ProducerId(self.rng.i64(0..3)),
            epoch: self.sent_records.len() as i16,
            base_sequence: 0,
        };
        let bytes = builder.finish(
            [Codec::None, Codec::Lz4][self.rng.usize(..2)],
            self.rng.bool().then_some(producer),
        );
        let node = self.simulation.node_mut();
        self.append_epoch = LeaderEpoch(node.directory.metadata.unclean_start_count);
        let request_id = node.send_request(
            PARTITION_ID,
            ShardRequest::Append { batch: validate_batch(&bytes), ack },
        );
        if !matches!(node.responses.get(&request_id), Some(Err(_))) {
            self.sent_records.extend(records);
        }
        if ack == Ack::Durable && node.wait_for_response(request_id)?.is_ok() {
            self.durable_record_count = self.sent_records.len();
        }
        Ok(())
    }

    fn run_workload(&mut self, step_count: usize) -> io::Result<()> {
        for _ in 0..step_count {
            let rng = &mut self.rng;
            let node = self.simulation.node_mut();
            match rng.u8(..10) {
                0..6 => {
                    let record_count = rng.usize(1..4);
                    let generate_record = |_| SentRecord {
                        timestamp_ms: node.now.unix_ms - rng.i64(0..9),
                        key: rng.u8(..12),
                        value: (rng.u8(..4) > 0).then(|| vec![rng.u8(..); 70]),
                    };
                    let records = (0..record_count).map(generate_record).collect();
                    let ack = if rng.bool() { Ack::Durable } else { Ack::Written };
                    self.append_records(records, ack)?;
                }
                6 => node.advance_clock(Duration::from_secs(6)),
                7 => self.check_log().map(drop)?,
                _ => (0..rng.u8(..60)).try_for_each(|_| node.run_iteration())?,
            }
        }
        Ok(())
    }

    /// Reads the log, possibly during compaction, and checks that each key's latest value matches
    /// `sent_records`. Returns the offsets of the records in the log.
    fn check_log(&mut self) -> io::Result<Vec<usize>> {
        let (batches, watermarks) = self.simulation.node_mut().read_log(PARTITION_ID)?;
        let end_offset = watermarks.high_watermark.0 as usize;
        let mut stored_offsets = Vec::new();
        let mut actual = BTreeMap::new();
        require!(
            (self.durable_record_count..=self.sent_records.len()).contains(&end_offset),
            "the log ends at {end_offset}"
        );
        for bytes in batches {
            let header = BatchHeader::parse(&bytes).unwrap();
            let mut decompression_buffer = Vec::new();
            for record in RecordIter::new(
                header
                    .codec()
                    .unwrap()
                    .decompress(&bytes[HEADER_BYTES..], 1 << 20, &mut decompression_buffer)
                    .unwrap(),
            ) {
                let record = record.unwrap();
                let offset = header.base_offset.plus(record.offset_delta).0 as usize;
                let stored_record = SentRecord {
                    timestamp_ms: header.get_record_timestamp_ms(record.timestamp_delta_ms),
                    key: record.key.unwrap()[0],
                    value: record.value.map(Vec::from),
                };
                require!(
                    self.sent_records[offset] == stored_record,
                    "the record at offset {offset} has changed"
                );
                if stored_offsets.last() < Some(&offset) {
                    stored_offsets.push(offset);
                    actual.insert(stored_record.key, stored_record.value);
                }
            }
        }
        let mut expected: BTreeMap<_, _> = (0..end_offset)
            .filter(|offset| !self.skipped_offsets.contains(offset))
            .map(|offset| &self.sent_records[offset])
            .map(|record| (record.key, record.value.clone()))
            .collect();
        [&mut expected, &mut actual]
            .into_iter()
            .for_each(|latest_values| latest_values.retain(|_, value| value.is_some()));
        require!(actual == expected, "the latest values are {actual:?}, not {expected:?}");
        Ok(stored_offsets)
    }

    fn crash_and_check_log(&mut self, crash_kind: CrashKind) -> io::Result<()> {
        self.simulation.simulate_crash(crash_kind)?;
        let corruption = self
            .simulation
            .inspect_directory()
            .unwrap()
            .iter_findings()
            .find(|finding| finding.is_corruption)
            .cloned();
        require!(corruption.is_none(), "verify reports {corruption:?}");
        let end_offset = self
            .simulation
            .start_node(1)?
            .find_offset(PARTITION_ID, OffsetQuery::Latest)?
            .unwrap()
            .offset;
        require!(
            end_offset.0 as usize >= self.durable_record_count,
            "the log ends at {end_offset}"
        );
        // Only recovery writes a batch with a leader epoch above `append_epoch`.
        for bytes in self.simulation.node_mut().read_batches(PARTITION_ID)? {
            let header = BatchHeader::parse(&bytes).unwrap();
            let offsets = header.base_offset.0 as usize..header.end_offset().0 as usize;
            if header.leader_epoch > self.append_epoch
                && !self.skipped_offsets.contains(&offsets.start)
            {
                require!(
                    offsets.start >= self.durable_record_count,
                    "durable offsets {offsets:?} are skipped"
                );
                self.skipped_offsets.extend(offsets);
            }
        }
        self.sent_records.truncate(end_offset.0 as usize);
        self.durable_record_count = self.sent_records.len();
        self.check_log().map(drop)
    }

    /// Runs the node for `duration_seconds`, calls `check_log`, and returns the offsets that compaction has
    /// retained.
    fn run_and_check_log(&mut self, duration_seconds: u64) -> Vec<usize> {
        self.simulation.node_mut().run_for_duration(Duration::from_secs(duration_seconds)).unwrap();
        self.check_log().unwrap()
    }

    fn append_record(&mut self, key: u8, value_bytes: Option<usize>) {
        let now_ms = self.simulation.node_mut().now.unix_ms;
        let value =
            value_bytes.map(|value_bytes| (0..value_bytes).map(|_| self.rng.u8(..)).collect());
        self.append_records(vec![SentRecord { timestamp_ms: now_ms, key, value }], Ack::Durable)
            .unwrap();
    }
}

#[test]
fn crashes_and_faults_in_compaction_preserve_latest_values() {
    let mut removed_record_count = 0;
    for seed in crate::crashes::get_seeds() {
        let mut log = CompactedLog::new(seed, &[]);
        for _ in 0..4 {
            let mut sample_probability =
                |probability: f64| if log.rng.u8(..5) == 0 { probability } else { 0.0 };
            log.simulation.disk.set_faults(FaultConfig {
                write_error_probability: sample_probability(0.01),
                sync_error_probability: sample_probability(0.01),
                open_error_probability: sample_probability(0.02),
                ..FaultConfig::default()
            });
            log.simulation.disk.halt_after(log.rng.u64(..1500));
            let result = log.run_workload(80);
            assert!(!result.as_ref().is_err_and(is_invariant_violation), "seed {seed}: {result:?}");
            if log.rng.bool() {
                log.simulation.simulate_crash(CrashKind::Process).unwrap();
                log.simulation.disk.halt_after(log.rng.u64(..60));
                drop(log.simulation.start_node(1));
            }
            log.crash_and_check_log(CrashKind::PowerLoss)
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        }
        removed_record_count += log.sent_records.len() - log.check_log().unwrap().len();
    }
    assert!(
        removed_record_count > 20 * crate::crashes::get_seeds().count(),
        "{removed_record_count}"
    );
}

#[test]
fn crash_at_every_compaction_step_preserves_latest_values() {
    for crash_step in 0.. {
        let mut log = CompactedLog::new(crash_step, &[]);
        (0..16).for_each(|index| log.append_record(index % 5, (index != 12).then_some(300)));
        log.simulation.disk.halt_after(crash_step);
        let is_complete =
            log.simulation.node_mut().run_for_duration(Duration::from_secs(11)).is_ok();
        log.crash_and_check_log(
            [CrashKind::PowerLoss, CrashKind::Process][crash_step as usize / 2 % 2],
        )
        .unwrap();
        let remaining_offsets = log.run_and_check_log(60);
        assert!(
            remaining_offsets.len() < 8,
            "after step {crash_step}, offsets {remaining_offsets:?} remain"
        );
        if is_complete {
            return assert!(crash_step > 40);
        }
    }
}

#[test]
fn tombstone_is_retained_for_delete_retention_ms() {
    let mut log = CompactedLog::new(1, &[]);
    [(1, Some(9)), (2, Some(9)), (1, None), (3, Some(900))]
        .into_iter()
        .for_each(|(key, value)| log.append_record(key, value));
    assert_eq!(log.run_and_check_log(15), [1, 2, 3]);
    log.crash_and_check_log(CrashKind::PowerLoss).unwrap();
    assert_eq!(log.run_and_check_log(20), [1, 3]);
}

#[test]
fn min_lag_delays_compaction_and_max_lag_forces_it() {
    let mut log = CompactedLog::new(
        1,
        &[("min.compaction.lag.ms", "60000"), ("max.compaction.lag.ms", "120000")],
    );
    [900, 900, 9, 9].into_iter().for_each(|value_bytes| log.append_record(1, Some(value_bytes)));
    assert_eq!(
        [50, 30, 60].map(|duration_seconds| log.run_and_check_log(duration_seconds)),
        [vec![0, 1, 2, 3], vec![1, 2, 3], vec![3]]
    );
}

#[test]
fn scrub_reports_no_corruption_while_compaction_replaces_segments() {
    for seed in 0..50 {
        let mut log = CompactedLog::new(seed, &[]);
        log.simulation.options.scrub = ScrubOptions::with_rate(1 << 30, Duration::from_millis(50));
        log.crash_and_check_log(CrashKind::Process).unwrap();
        log.run_workload(300).unwrap();
        let scrub_counters = log.simulation.node_mut().get_shard(PARTITION_ID).get_scrub_counters();
        assert!(scrub_counters.scrubbed_bytes > 0, "seed {seed}");
        assert_eq!(scrub_counters.corrupt_range_count, 0, "seed {seed}");
    }
}
