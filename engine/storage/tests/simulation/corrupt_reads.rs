//! Reads, lookups, compaction and the scrub on a running partition whose segment is corrupt.

use std::ops::Range;
use std::time::Duration;

use uringlog_io::simulated::FaultConfig;
use uringlog_storage::batch::{BatchBuilder, BatchHeader, Codec};
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::fixture::{edit_file, get_segment_path, snapshot_files};
use crate::scenario::Action::{self, AdvanceClock, CreateTopic};
use crate::simulation::{Simulation, validate_batch};

const BATCH_COUNT: i64 = 20;
const BATCH_BYTES: usize = 231;
const MINUTE: Duration = Duration::from_secs(60);

/// A running partition of `BATCH_COUNT` single-record batches, four per segment. The batches are 10
/// s old, so reads treat them as uncached and verify their checksums.
struct PartitionFixture {
    simulation: Simulation,
    partition_id: PartitionId,
    first_timestamp_ms: i64,
    /// The uncorrupted bytes of each batch, indexed by offset.
    batches: Vec<bytes::Bytes>,
}

impl PartitionFixture {
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut simulation = Simulation::new(1);
        simulation
            .settings
            .extend(settings.iter().map(|&(name, value)| (name.into(), value.into())));
        simulation.restart_and_check_node(1).unwrap();
        simulation
            .run_actions(&[CreateTopic {
                topic_index: 0,
                partition_count: 1,
                retention_bytes: None,
            }])
            .unwrap();
        let partition_id = simulation.get_partition_id(0);
        let first_timestamp_ms = simulation.node_mut().now.unix_ms;
        let mut fixture =
            Self { simulation, partition_id, first_timestamp_ms, batches: Vec::new() };
        (0..BATCH_COUNT).for_each(|offset| fixture.append_record(offset));
        fixture.batches = fixture.simulation.node_mut().read_batches(partition_id).unwrap();
        assert_eq!(fixture.batches[0].len(), BATCH_BYTES);
        fixture.run_for_duration(Duration::from_secs(10));
        fixture
    }

    /// Durably appends one record with key "k", and asserts that it is assigned `offset`.
    fn append_record(&mut self, offset: i64) {
        let mut builder = BatchBuilder::default();
        builder.push(self.first_timestamp_ms + offset, Some(b"k"), Some(&[offset as u8; 160]), &[]);
        let batch = validate_batch(&builder.finish(Codec::None, None));
        let response = self.send_request(ShardRequest::Append { batch, ack: Ack::Durable });
        assert!(
            matches!(response, Ok(ShardResponse::Appended(append_result)) if append_result.base_offset.0 == offset),
            "{response:?}"
        );
    }

    fn send_request(&mut self, request: ShardRequest) -> Result<ShardResponse, Error> {
        self.simulation.node_mut().call_shard(self.partition_id, request).unwrap()
    }

    fn run_for_duration(&mut self, duration: Duration) {
        self.simulation.node_mut().run_for_duration(duration).unwrap();
    }

    /// Flips the bits of `mask` in byte `byte_index` of the batch at `offset`.
    fn corrupt_batch(&self, offset: i64, byte_index: usize, mask: u8) {
        let position = (offset % 4) as usize * BATCH_BYTES + byte_index;
        let path = get_segment_path((offset - offset % 4) as usize, "log");
        edit_file(&self.simulation, &path, |bytes| bytes[position] ^= mask);
    }

    /// Reads up to `max_bytes` from `offset`, asserts that the bytes match `batches`, and returns
    /// the offset range that was read.
    fn read_offsets(&mut self, offset: i64, max_bytes: usize) -> Result<Range<i64>, Error> {
        let read_result = self
            .simulation
            .node_mut()
            .read_records(self.partition_id, Offset(offset), max_bytes)
            .unwrap()?;
        let ReadRecords::Slice { slice, end_offset, .. } = read_result.records else {
            panic!("no records at offset {offset}");
        };
        let bytes = self.simulation.node_mut().read_slice(slice).unwrap();
        let expected_bytes = self.batches[offset as usize..end_offset.0 as usize].concat();
        assert!(!bytes.is_empty() && bytes == expected_bytes, "wrong bytes at offset {offset}");
        Ok(offset..end_offset.0)
    }

    /// Reads from each of `offsets` in order, and returns the offsets whose read fails with
    /// `Error::CorruptRange`.
    fn find_corrupt_offsets(&mut self, offsets: impl Iterator<Item = i64>) -> Vec<i64> {
        let is_corrupt = |offset: &i64| match self.read_offsets(*offset, 10_000) {
            Ok(_) => false,
            Err(Error::CorruptRange(_)) => true,
            Err(error) => panic!("offset {offset}: {error}"),
        };
        offsets.filter(is_corrupt).collect()
    }

    fn get_scrub_counters(&mut self) -> ScrubCounters {
        self.simulation.node_mut().get_shard(self.partition_id).get_scrub_counters()
    }

    fn mark_partition_redundant(&mut self) {
        self.simulation
            .node_mut()
            .get_shard(self.partition_id)
            .set_redundant(self.partition_id, true);
    }

    fn is_online(&mut self) -> bool {
        self.simulation
            .node_mut()
            .get_shard(self.partition_id)
            .get_replica_position(self.partition_id)
            .is_ok()
    }

    fn is_healthy(&mut self) -> bool {
        self.simulation.node_mut().get_shard(self.partition_id).collect_gauges()[0].is_healthy
    }

    fn find_offset_by_time(&mut self, offset: i64) -> i64 {
        let query = OffsetQuery::Timestamp(self.first_timestamp_ms + offset);
        self.simulation.node_mut().find_offset(self.partition_id, query).unwrap().unwrap().offset.0
    }
}

#[test]
fn any_changed_byte_fails_only_the_reads_of_its_batch() {
    for index_interval_bytes in ["100", "4096"] {
        for offset in [8, 9, 11, 19] {
            for byte_index in (0..70).chain([BATCH_BYTES - 1]) {
                for mask in [0x01, 0x80] {
                    let mut fixture =
                        PartitionFixture::new(&[("index.interval.bytes", index_interval_bytes)]);
                    fixture.corrupt_batch(offset, byte_index, mask);
                    // Reads in ascending offset order use cached segment positions. Reads in
                    // descending order first seek past the corrupt batch.
                    let corrupt_offsets = match mask {
                        0x01 => fixture.find_corrupt_offsets(0..BATCH_COUNT),
                        _ => fixture.find_corrupt_offsets((0..BATCH_COUNT).rev()),
                    };
                    assert_eq!(corrupt_offsets, [offset], "byte {byte_index}, mask {mask}");
                    assert_eq!(fixture.get_scrub_counters().corrupt_range_count, 1);
                    fixture.append_record(BATCH_COUNT);
                }
            }
        }
    }
}

#[test]
fn uncached_bytes_of_active_segment_are_verified() {
    let mut fixture = PartitionFixture::new(&[("internal.segment.bytes", "100000")]);
    assert_eq!(fixture.read_offsets(0, BATCH_BYTES), Ok(0..1));
    fixture.append_record(BATCH_COUNT);
    fixture.corrupt_batch(2, 100, 1);
    assert_eq!(fixture.read_offsets(1, 100_000), Ok(1..2));
    let error_message = fixture.read_offsets(2, 100_000).unwrap_err().to_string();
    for expected in ["00000000000000000000.log", "byte 462", "offsets 2 to 2"] {
        assert!(error_message.contains(expected), "{error_message}");
    }
}

#[test]
fn zeroed_range_over_several_batches_ends_at_the_next_indexed_batch() {
    let mut fixture = PartitionFixture::new(&[("internal.segment.bytes", "100000")]);
    edit_file(&fixture.simulation, &get_segment_path(0, "log"), |bytes| bytes[512..1024].fill(0));
    assert_eq!(fixture.find_corrupt_offsets((0..BATCH_COUNT).rev()), [4, 3, 2]);
}

#[test]
fn segment_truncated_while_running_fails_only_the_missing_offsets() {
    let mut fixture = PartitionFixture::new(&[]);
    edit_file(&fixture.simulation, &get_segment_path(4, "log"), |bytes| bytes.truncate(500));
    assert_eq!(fixture.find_corrupt_offsets(0..BATCH_COUNT), [6, 7]);
}

#[test]
fn time_lookup_never_skips_a_record_in_a_corrupt_batch() {
    // Byte 38 of a batch is in its max timestamp, byte 16 is its magic, and byte 100 is in its
    // record value.
    for (byte_index, mask) in [(38, 0x80), (16, 1), (100, 1)] {
        let mut fixture = PartitionFixture::new(&[]);
        fixture.corrupt_batch(9, byte_index, mask);
        let actual_offsets = [8, 9, 11, 12].map(|offset| fixture.find_offset_by_time(offset));
        assert_eq!(actual_offsets, [8, 9, 11, 12], "byte {byte_index}");
        fixture.append_record(BATCH_COUNT);
    }
}

#[test]
fn index_is_not_rebuilt_from_a_corrupt_segment() {
    let mut fixture = PartitionFixture::new(&[]);
    fixture.corrupt_batch(11, 7, 0x40);
    edit_file(&fixture.simulation, &get_segment_path(8, "index"), |bytes| bytes[..8].fill(0));
    let original_files = snapshot_files(&fixture.simulation, "t0-0");
    assert_eq!(fixture.read_offsets(9, 1), Ok(9..10));
    fixture.run_for_duration(Duration::from_secs(1));
    assert!(snapshot_files(&fixture.simulation, "t0-0") == original_files);
    assert_eq!(fixture.find_corrupt_offsets(0..BATCH_COUNT), [11]);
}

#[test]
fn compaction_stops_before_a_corrupt_segment() {
    let mut fixture = PartitionFixture::new(&[]);
    fixture.corrupt_batch(9, 100, 1);
    let corrupt_segment_bytes = fixture.simulation.disk.read_contents(&get_segment_path(8, "log"));
    let config = config::LogConfig::new([("cleanup.policy", "compact")]).unwrap();
    fixture.send_request(ShardRequest::Configure(config.into())).unwrap();
    fixture.run_for_duration(Duration::from_secs(10));
    assert_eq!(
        fixture.simulation.disk.read_contents(&get_segment_path(8, "log")),
        corrupt_segment_bytes
    );
    assert_eq!(fixture.find_corrupt_offsets(8..BATCH_COUNT), [9]);
    let compacted_segment_bytes =
        fixture.simulation.disk.read_contents(&get_segment_path(0, "log")).unwrap();
    assert_eq!(BatchHeader::parse(&compacted_segment_bytes).unwrap().record_count, 0);
    fixture.append_record(BATCH_COUNT);
}

#[test]
fn truncation_fails_if_retained_range_has_corrupt_batch() {
    // Byte 6 of a batch is in its base offset, and byte 15 is in its leader epoch.
    for byte_index in [6, 15] {
        let mut fixture = PartitionFixture::new(&[]);
        fixture.corrupt_batch(9, byte_index, 1);
        assert!(
            fixture.send_request(ShardRequest::Truncate(Offset(11))).is_err(),
            "byte {byte_index}"
        );
        assert_eq!(fixture.find_corrupt_offsets(0..BATCH_COUNT), [9]);
        fixture.send_request(ShardRequest::Truncate(Offset(9))).unwrap();
        fixture.append_record(9);
        assert_eq!(fixture.find_corrupt_offsets(0..10), []);
    }
}

#[test]
fn deleting_a_corrupt_segment_makes_the_partition_healthy_again() {
    let mut fixture = PartitionFixture::new(&[]);
    fixture.corrupt_batch(1, 100, 1);
    assert_eq!(fixture.find_corrupt_offsets(0..BATCH_COUNT), [1]);
    assert!(!fixture.is_healthy());
    fixture.send_request(ShardRequest::Trim(Some(Offset(4)))).unwrap();
    assert!(fixture.is_healthy());
}

#[test]
fn verify_request_checks_cached_bytes() {
    let mut fixture = PartitionFixture::new(&[]);
    fixture.append_record(BATCH_COUNT);
    fixture.corrupt_batch(BATCH_COUNT, 100, 1);
    fixture.send_request(ShardRequest::Verify(Offset(BATCH_COUNT))).unwrap();
    fixture.run_for_duration(Duration::ZERO);
    assert_eq!(fixture.find_corrupt_offsets(BATCH_COUNT..=BATCH_COUNT), [BATCH_COUNT]);
}

#[test]
fn corrupt_redundant_partition_goes_offline_regardless_of_event_order() {
    for is_redundant_first in [true, false] {
        let mut fixture = PartitionFixture::new(&[]);
        if is_redundant_first {
            fixture.mark_partition_redundant();
        }
        fixture.corrupt_batch(9, 100, 1);
        let error = fixture.read_offsets(9, 1).unwrap_err();
        assert_eq!(matches!(error, Error::CorruptRange(_)), !is_redundant_first);
        assert_eq!(fixture.is_online(), !is_redundant_first);
        fixture.mark_partition_redundant();
        assert!(!fixture.is_online());
    }
}

#[test]
fn read_error_takes_only_redundant_partition_offline() {
    let mut fixture = PartitionFixture::new(&[]);
    fixture
        .simulation
        .disk
        .set_faults(FaultConfig { read_error_probability: 1.0, ..FaultConfig::default() });
    assert!(matches!(fixture.read_offsets(0, 1), Err(Error::Unavailable(_))));
    fixture.run_for_duration(MINUTE);
    assert!(fixture.is_online());
    fixture.mark_partition_redundant();
    fixture.run_for_duration(6 * MINUTE);
    assert!(!fixture.is_online());
}

#[test]
fn unreadable_sector_fails_only_the_batch_that_covers_it() {
    let mut fixture = PartitionFixture::new(&[]);
    let unreadable_position = Some(BATCH_BYTES as u64 + 100);
    fixture
        .simulation
        .disk
        .set_faults(FaultConfig { unreadable_position, ..FaultConfig::default() });
    assert_eq!(fixture.read_offsets(0, 10_000), Ok(0..1));
    assert_eq!(fixture.find_corrupt_offsets(0..8), [1, 5]);
    assert_eq!(fixture.get_scrub_counters().corrupt_range_count, 2);
}

#[test]
fn every_scrub_pass_detects_corruption_masked_by_page_cache() {
    let mut fixture = PartitionFixture::new(&[]);
    let log_bytes = BATCH_COUNT as u64 * BATCH_BYTES as u64;
    fixture.run_for_duration(MINUTE);
    assert_eq!(fixture.get_scrub_counters().scrubbed_bytes, log_bytes);
    for (pass_count, base_offset) in [(2, 4), (3, 16)] {
        fixture
            .simulation
            .disk
            .corrupt_durable_byte(&get_segment_path(base_offset, "log"), BATCH_BYTES + 100);
        fixture.run_for_duration(5 * MINUTE);
        assert_eq!(fixture.get_scrub_counters().scrubbed_bytes, pass_count * log_bytes);
        assert_eq!(fixture.get_scrub_counters().corrupt_range_count, pass_count - 1);
    }
    assert_eq!(fixture.find_corrupt_offsets(0..BATCH_COUNT), [5, 17]);
    fixture.append_record(BATCH_COUNT);
}

#[test]
fn scrub_respects_rate_limit() {
    const MEBIBYTE: u64 = 1 << 20;
    let mut simulation = Simulation::new(1);
    simulation.options.scrub = ScrubOptions::with_rate(MEBIBYTE, 5 * MINUTE);
    simulation.settings.insert("internal.segment.bytes".into(), "100000000".into());
    simulation.restart_and_check_node(1).unwrap();
    simulation
        .run_actions(&[CreateTopic { topic_index: 0, partition_count: 1, retention_bytes: None }])
        .unwrap();
    let id = simulation.get_partition_id(0);
    (0..14).for_each(|_| assert_eq!(simulation.append_batch(id, 1, 700_000, Ack::Written), None));
    simulation.node_mut().run_for_duration(Duration::from_secs(35)).unwrap();
    let scrubbed_bytes = simulation.node_mut().get_shard(id).get_scrub_counters().scrubbed_bytes;
    assert!((5 * MEBIBYTE..8 * MEBIBYTE).contains(&scrubbed_bytes), "{scrubbed_bytes}");
}

#[test]
fn scrub_reports_no_corruption_during_random_appends_truncations_and_deletions() {
    let mut scrubbed_bytes = 0;
    for seed in 0..100 {
        let mut simulation = Simulation::new(seed);
        simulation.options.scrub = ScrubOptions::with_rate(1 << 30, Duration::from_millis(1));
        simulation.restart_and_check_node(1).unwrap();
        simulation
            .run_actions(&[CreateTopic {
                topic_index: 0,
                partition_count: 2,
                retention_bytes: None,
            }])
            .unwrap();
        let id = simulation.get_partition_id(0);
        for _ in 0..200 {
            let action = Action::generate_random(&mut simulation.rng);
            simulation.run_actions(&[AdvanceClock(1), action]).unwrap();
        }
        let scrub_counters = simulation.node_mut().get_shard(id).get_scrub_counters();
        assert_eq!(scrub_counters.corrupt_range_count, 0, "seed {seed}");
        scrubbed_bytes += scrub_counters.scrubbed_bytes;
    }
    assert!(scrubbed_bytes > 0);
}
