//! Tests a partition's transaction state against the list of its batches, across crashes,
//! truncations, trims and lost index files.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use uringlog_io::simulated::CrashKind;
use uringlog_storage::batch::{BatchBuilder, BatchHeader, CheckedBatch, TransactionMarker};
use uringlog_storage::raw::FetchIsolation;
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::node::split_batches;
use crate::simulation::Simulation;

const PARTITION_ID: PartitionId =
    PartitionId { topic: TopicId(uuid::Uuid::from_u128(1)), index: 0 };

/// A batch that occupies one offset. `Transactional` and `Marker` contain the producer id, and the
/// `bool` of `Marker` is true for a commit.
#[derive(Clone, Copy, Debug)]
enum SentBatch {
    NonTransactional,
    Transactional(i64),
    Marker(i64, bool),
}

struct CommittedReadResult {
    record_offsets: Vec<usize>,
    marker_offsets: Vec<usize>,
    watermarks: Watermarks,
}

struct RepairResult {
    committed_offsets: Vec<usize>,
    /// The formatted findings of the inspection that preceded the repair.
    findings_report: String,
}

struct PartitionFixture {
    simulation: Simulation,
    rng: Rng,
    sent_batches: Vec<SentBatch>,
    log_start_offset: usize,
}

impl PartitionFixture {
    fn new(seed: u64, settings: &[(&str, &str)]) -> Self {
        let mut simulation = Simulation::new(seed);
        simulation.options.abort_page_entry_count = 2;
        simulation
            .settings
            .extend(settings.iter().map(|(name, value)| (name.to_string(), value.to_string())));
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
            sent_batches: Vec::new(),
            log_start_offset: 0,
        }
    }

    fn call_shard(&mut self, request: ShardRequest) -> Result<ShardResponse, Error> {
        self.simulation.node_mut().call_shard(PARTITION_ID, request).unwrap()
    }

    /// Appends `sent_batch` durably. Every data record has the same key.
    fn append_batch(&mut self, sent_batch: SentBatch) {
        let now_ms = self.simulation.node_mut().now.unix_ms;
        let mut builder = BatchBuilder::default();
        builder.push(now_ms, Some(b"key"), Some(&[0; 100]), &[]);
        let batch = match sent_batch {
            SentBatch::NonTransactional => {
                CheckedBatch::from_builder(builder, &config::LogConfig::new([]).unwrap())
            }
            SentBatch::Transactional(producer_id) => {
                CheckedBatch::from_transactional_builder(builder, ProducerId(producer_id), 0)
            }
            SentBatch::Marker(producer_id, is_commit) => TransactionMarker {
                producer_id: ProducerId(producer_id),
                producer_epoch: 0,
                is_commit,
                coordinator_epoch: 0,
            }
            .to_batch(now_ms),
        };
        self.call_shard(ShardRequest::Append { batch, ack: Ack::Durable }).unwrap();
        self.sent_batches.push(sent_batch);
    }

    /// Returns whether a `read_committed` consumer receives the record at `offset`, or `None` if
    /// the record's transaction is open.
    fn get_record_visibility(&self, offset: usize) -> Option<bool> {
        match self.sent_batches[offset] {
            SentBatch::Transactional(producer_id) => {
                self.sent_batches[offset..].iter().find_map(|later_batch| match *later_batch {
                    SentBatch::Marker(marker_producer_id, is_commit)
                        if marker_producer_id == producer_id =>
                    {
                        Some(is_commit)
                    }
                    _ => None,
                })
            }
            sent_batch => Some(matches!(sent_batch, SentBatch::NonTransactional)),
        }
    }

    /// Reads from `start_offset` to the last stable offset, filtering as a Kafka client does.
    fn read_committed_records(&mut self, start_offset: usize) -> CommittedReadResult {
        let mut offset = Offset(start_offset as i64);
        let mut record_offsets = Vec::new();
        let mut marker_offsets = Vec::new();
        loop {
            let read_request = ReadRequest {
                offset,
                start_position: None,
                max_bytes: self.rng.usize(..900),
                allows_seek: true,
                isolation: FetchIsolation::LastStable,
                wait_condition: None,
            };
            let Ok(ShardResponse::Read(read_result)) =
                self.call_shard(ShardRequest::Read(read_request))
            else {
                panic!("the read at offset {offset} failed")
            };
            let ReadRecords::Slice { slice, .. } = read_result.records else {
                let watermarks = read_result.watermarks;
                return CommittedReadResult { record_offsets, marker_offsets, watermarks };
            };
            // As in Kafka's clients, only a marker ends an aborted transaction.
            let mut aborted_transactions: BTreeSet<_> = read_result
                .aborted_transactions
                .iter()
                .map(|transaction| (transaction.producer_id, transaction.first_offset))
                .collect();
            for bytes in
                split_batches(self.simulation.node_mut().read_slice(slice).unwrap()).unwrap()
            {
                let header = BatchHeader::parse(&bytes).unwrap();
                let producer_id = header.producer().map_or(ProducerId(-1), |producer| producer.id);
                let active_abort = aborted_transactions
                    .range((producer_id, Offset(0))..=(producer_id, header.base_offset))
                    .next()
                    .copied();
                match TransactionMarker::from_batch(&header, &bytes) {
                    Some(marker) => {
                        marker_offsets.push(header.base_offset.0 as usize);
                        aborted_transactions.retain(|abort_key| {
                            marker.is_commit || Some(*abort_key) != active_abort
                        });
                    }
                    None if active_abort.is_none() && header.record_count > 0 => {
                        record_offsets.push(header.base_offset.0 as usize)
                    }
                    None => {}
                }
                offset = header.end_offset();
            }
        }
    }

    fn check_log(&mut self) {
        let last_stable_offset = (0..self.sent_batches.len())
            .find(|offset| self.get_record_visibility(*offset).is_none())
            .unwrap_or(self.sent_batches.len());
        let start_offset = self.rng.usize(self.log_start_offset..=self.sent_batches.len());
        let CommittedReadResult { record_offsets, watermarks, .. } =
            self.read_committed_records(start_offset);
        assert_eq!(
            watermarks.last_stable.0 as usize,
            last_stable_offset.max(self.log_start_offset)
        );
        assert_eq!(
            record_offsets,
            Vec::from_iter(
                (start_offset..last_stable_offset)
                    .filter(|offset| self.get_record_visibility(*offset) == Some(true))
            )
        );
    }

    fn restart_node(&mut self, inject_corruption: impl FnOnce(&mut Self)) {
        self.simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
        inject_corruption(self);
        self.simulation.start_node(1).unwrap();
    }

    fn list_abort_index_files(&self) -> Vec<std::path::PathBuf> {
        self.simulation
            .disk
            .list_files()
            .into_iter()
            .filter(|path| path.to_string_lossy().contains("aborted-"))
            .collect()
    }

    fn run_for_duration(&mut self, duration_seconds: u64) {
        self.simulation.node_mut().run_for_duration(Duration::from_secs(duration_seconds)).unwrap();
    }
}

#[test]
fn read_committed_returns_only_committed_records() {
    let mut corrupted_file_count = 0;
    for seed in crate::crashes::get_seeds() {
        println!("seed {seed}");
        let mut fixture = PartitionFixture::new(seed, &[]);
        let is_trimmed = seed % 2 == 0;
        for _ in 0..300 {
            let producer_id = fixture.rng.i64(0..3);
            let end_offset = fixture.sent_batches.len();
            let rng = &mut fixture.rng;
            let is_commit = rng.u8(..3) == 0;
            let random_offset = rng.usize(fixture.log_start_offset..=end_offset);
            let truncation_distance = rng.usize(..30);
            match rng.u8(..100) {
                0..5 => fixture.append_batch(SentBatch::NonTransactional),
                5..45 => fixture.append_batch(SentBatch::Transactional(producer_id)),
                45..75 => fixture.append_batch(SentBatch::Marker(producer_id, is_commit)),
                75..78 => fixture.run_for_duration(6),
                78..80 => fixture.restart_node(|_| {}),
                80..82 => fixture.restart_node(|fixture| {
                    for index_path in fixture.list_abort_index_files() {
                        fixture.simulation.disk.replace_file(
                            &index_path,
                            fixture.rng.bool().then(|| b"corrupt".into()),
                        );
                        corrupted_file_count += 1;
                    }
                }),
                // Truncates only if `is_trimmed` is false: `sent_batches` keeps trimmed batches,
                // but the partition cannot rebuild its transaction state from deleted records.
                82..84 if !is_trimmed => {
                    let offset = end_offset.saturating_sub(truncation_distance);
                    fixture.call_shard(ShardRequest::Truncate(Offset(offset as i64))).unwrap();
                    fixture.sent_batches.truncate(offset);
                }
                84 if !is_trimmed => fixture.restart_node(|fixture| {
                    fixture.simulation.disk.replace_file("/var/data/t-0/checkpoint".as_ref(), None)
                }),
                82 if random_offset + 40 < end_offset => {
                    fixture
                        .call_shard(ShardRequest::Trim(Some(Offset(random_offset as i64))))
                        .unwrap();
                    fixture.log_start_offset = random_offset;
                }
                _ => fixture.check_log(),
            }
        }
    }
    assert!(corrupted_file_count > crate::crashes::get_seeds().count(), "{corrupted_file_count}");
}

#[test]
fn abort_index_files_are_trimmed_and_rebuilt_if_lost() {
    let mut fixture = PartitionFixture::new(1, &[]);
    (0..40)
        .flat_map(|_| [SentBatch::Transactional(1), SentBatch::Marker(1, false)])
        .for_each(|sent_batch| fixture.append_batch(sent_batch));
    fixture.run_for_duration(6);
    let index_paths = fixture.list_abort_index_files();
    assert_eq!(index_paths.len(), 19);
    fixture.restart_node(|fixture| {
        fixture.simulation.disk.replace_file(&index_paths[3], None);
        assert_eq!(
            fixture
                .simulation
                .inspect_directory()
                .unwrap()
                .iter_findings()
                .map(|finding| &finding.path)
                .collect::<Vec<_>>(),
            [&index_paths[3]]
        );
    });
    assert_eq!(fixture.read_committed_records(0).record_offsets, []);
    fixture.run_for_duration(1);
    assert_eq!(fixture.list_abort_index_files(), index_paths);
    fixture.call_shard(ShardRequest::Trim(Some(Offset(40)))).unwrap();
    assert_eq!(fixture.list_abort_index_files(), index_paths[10..]);
}

#[test]
fn retention_stops_at_an_open_transaction() {
    let mut fixture = PartitionFixture::new(1, &[("retention.ms", "1000")]);
    [SentBatch::NonTransactional; 12]
        .into_iter()
        .chain([SentBatch::Transactional(1)])
        .chain([SentBatch::NonTransactional; 12])
        .for_each(|sent_batch| fixture.append_batch(sent_batch));
    fixture.run_for_duration(60);
    assert_eq!(
        fixture.read_committed_records(12).watermarks,
        Watermarks { log_start: Offset(10), high_watermark: Offset(25), last_stable: Offset(12) }
    );
    fixture.append_batch(SentBatch::Marker(1, true));
    fixture.run_for_duration(60);
    assert_eq!(fixture.read_committed_records(26).watermarks.log_start, Offset(26));
}

#[test]
fn compaction_retains_last_committed_value_and_required_markers() {
    let settings = [
        ("cleanup.policy", "compact"),
        ("delete.retention.ms", "100000"),
        ("max.compaction.lag.ms", "1000"),
    ];
    let mut fixture = PartitionFixture::new(1, &settings);
    let commit_marker = SentBatch::Marker(1, true);
    let abort_marker = SentBatch::Marker(1, false);
    [
        SentBatch::Transactional(1),
        commit_marker,
        SentBatch::Transactional(1),
        commit_marker,
        SentBatch::Transactional(1),
        abort_marker,
    ]
    .into_iter()
    .for_each(|sent_batch| fixture.append_batch(sent_batch));
    fixture.run_for_duration(30);
    // Compaction must not let a record of an open transaction supersede an earlier value.
    fixture.append_batch(SentBatch::Transactional(2));
    for (duration_seconds, expected_markers) in [(30, vec![1, 3, 5]), (200, vec![3])] {
        fixture.run_for_duration(duration_seconds);
        fixture.restart_node(|_| {});
        let CommittedReadResult { record_offsets, marker_offsets, watermarks } =
            fixture.read_committed_records(0);
        assert_eq!(
            (record_offsets, marker_offsets, watermarks.last_stable),
            (vec![2], expected_markers, Offset(6))
        );
    }
    fixture.append_batch(SentBatch::Marker(2, true));
    fixture.run_for_duration(200);
    fixture.restart_node(|fixture| {
        fixture.simulation.disk.replace_file("/var/data/t-0/checkpoint".as_ref(), None)
    });
    let CommittedReadResult { record_offsets, marker_offsets, watermarks } =
        fixture.read_committed_records(0);
    assert_eq!(
        (record_offsets, marker_offsets, watermarks.last_stable),
        (vec![6], vec![7], Offset(8))
    );
}

/// Appends `batches`, kills the node, corrupts the batch at `corrupt_offset`, repairs and restarts.
/// Returns the committed offsets and the inspection findings.
fn read_records_after_repair(
    batches: &[SentBatch],
    corrupt_offset: usize,
    is_checkpointed: bool,
) -> RepairResult {
    let mut fixture = PartitionFixture::new(1, &[("internal.segment.bytes", "100000")]);
    batches.iter().for_each(|batch| fixture.append_batch(*batch));
    if is_checkpointed {
        fixture.run_for_duration(10);
    }
    let simulation = &mut fixture.simulation;
    simulation.simulate_crash(CrashKind::Process).unwrap();
    crate::fixture::edit_file(
        simulation,
        &crate::node::get_root_path().join(format!("t-0/{:020}.log", 0)),
        |bytes| {
            let stored_batches = split_batches(bytes.clone().into()).unwrap();
            let end_position: usize =
                stored_batches[..=corrupt_offset].iter().map(|batch| batch.len()).sum();
            bytes[end_position - 8] ^= 1;
        },
    );
    let inspection = simulation.inspect_directory().unwrap();
    let findings_report = inspection.iter_findings().map(ToString::to_string).collect();
    assert_eq!(inspection.repair(&mut simulation.disk.create_io(), 0).unwrap(), []);
    simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
    assert_eq!(simulation.inspect_directory().unwrap().iter_findings().next(), None);
    simulation.start_node(1).unwrap();
    let CommittedReadResult { record_offsets, watermarks, .. } = fixture.read_committed_records(0);
    assert_eq!(watermarks.last_stable, watermarks.high_watermark, "a transaction is left open");
    RepairResult { committed_offsets: record_offsets, findings_report }
}

#[test]
fn repair_restores_a_dropped_marker_from_the_checkpoint() {
    use SentBatch::{Marker, Transactional};
    for is_commit in [false, true] {
        let batches = [
            Transactional(1),
            Transactional(2),
            Marker(1, is_commit),
            Transactional(1),
            Marker(1, !is_commit),
            Marker(2, true),
        ];
        let expected_offsets: &[usize] = if is_commit { &[0, 1] } else { &[1, 3] };
        assert_eq!(
            read_records_after_repair(&batches, 2, true).committed_offsets,
            expected_offsets
        );
        let expected_offsets: &[usize] = if is_commit { &[0] } else { &[] };
        assert_eq!(
            read_records_after_repair(&[Transactional(1), Marker(1, is_commit)], 1, true)
                .committed_offsets,
            expected_offsets
        );
    }
}

#[test]
fn repair_aborts_and_reports_the_transactions_whose_marker_may_be_lost() {
    use SentBatch::{Marker, Transactional};
    let batches = [
        Transactional(1),
        Transactional(2),
        Transactional(2),
        Marker(2, false),
        Transactional(2),
        Marker(2, true),
        Marker(1, true),
    ];
    let RepairResult { committed_offsets, findings_report } =
        read_records_after_repair(&batches, 3, false);
    assert_eq!(committed_offsets, [4]);
    assert!(
        findings_report.contains("producer 1 with records at offsets 0 to 0"),
        "{findings_report}"
    );
    assert!(
        findings_report.contains("producer 2 with records at offsets 1 to 2"),
        "{findings_report}"
    );
}

#[test]
fn repair_of_a_data_batch_changes_no_transaction_outcome() {
    use SentBatch::{Marker, NonTransactional, Transactional};
    let batches = [
        Transactional(1),
        Transactional(2),
        NonTransactional,
        Transactional(1),
        Marker(1, true),
        Marker(2, false),
    ];
    for is_checkpointed in [false, true] {
        assert_eq!(
            read_records_after_repair(&batches, 2, is_checkpointed).committed_offsets,
            [0, 3]
        );
    }
}

#[test]
fn idle_producer_expires_unless_it_has_an_open_transaction() {
    let mut fixture = PartitionFixture::new(1, &[("producer.id.expiration.ms", "600000")]);
    for sent_batch in
        [SentBatch::Transactional(1), SentBatch::Marker(1, true), SentBatch::Transactional(2)]
    {
        fixture.append_batch(sent_batch);
    }
    for (duration_seconds, expected_ids) in [(500, vec![1, 2]), (500, vec![2])] {
        fixture.run_for_duration(duration_seconds);
        let Ok(ShardResponse::Producers(producers)) =
            fixture.call_shard(ShardRequest::DescribeProducers)
        else {
            panic!("DescribeProducers failed")
        };
        let active_producers =
            producers.iter().filter(|producer| producer.last_append_ms.is_some());
        assert_eq!(Vec::from_iter(active_producers.map(|producer| producer.id.0)), expected_ids);
    }
}
