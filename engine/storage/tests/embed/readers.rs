//! Model-based tests of readers and followers across segment rolls, trims, truncations and
//! restarts.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::*;

/// One operation of a test case. `fraction`, and the `u8` of `Trim` and `Truncate`, select an
/// offset from the log start (0) to the log end (255).
#[derive(Clone, Debug)]
enum LogOperation {
    Append(Vec<(u8, u8)>),
    Trim(u8),
    Truncate(u8),
    Restart,
    Seek { reader_index: usize, start_kind: u8, fraction: u8 },
    Read { reader_index: usize, read_count: u8 },
}

fn build_steps_strategy() -> impl Strategy<Value = Vec<LogOperation>> {
    let seek_strategy =
        (0..4_usize, 0..4_u8, any::<u8>()).prop_map(|(reader_index, start_kind, fraction)| {
            LogOperation::Seek { reader_index, start_kind, fraction }
        });
    let read_strategy = (0..4_usize, 1..12_u8)
        .prop_map(|(reader_index, read_count)| LogOperation::Read { reader_index, read_count });
    let step_strategy = prop_oneof![
        8 => prop::collection::vec(any::<(u8, u8)>(), 1..6).prop_map(LogOperation::Append),
        1 => any::<u8>().prop_map(LogOperation::Trim),
        2 => any::<u8>().prop_map(LogOperation::Truncate),
        1 => Just(LogOperation::Restart),
        2 => seek_strategy,
        8 => read_strategy,
    ];
    prop::collection::vec(step_strategy, 0..80)
}

enum RecordSource {
    Reader(Reader),
    Follower(Follower),
}

/// A reader or follower, and its expected state.
struct ReaderState {
    source: RecordSource,
    next_offset: usize,
    min_timestamp_ms: i64,
    /// The lowest offset below `next_offset` at which the log has been truncated, if any.
    truncation_offset: Option<usize>,
    /// A copy of the log's records from before each truncation. A follower may have buffered these
    /// records.
    log_snapshots: Vec<Vec<(i64, Vec<u8>)>>,
}

struct Simulation {
    directory: tempfile::TempDir,
    shard: Option<(Shard, LogId)>,
    codec: &'static str,
    /// Each record's timestamp and value, by offset.
    records: Vec<(i64, Vec<u8>)>,
    log_start_offset: usize,
    sequence_number: u32,
    readers: Vec<ReaderState>,
}

impl Simulation {
    fn open_shard(&mut self) {
        self.shard = None;
        let mut options = Options::default();
        options.memory_bytes = 256 << 10;
        let mut shard = Shard::open_with(&self.directory, &options).unwrap();
        let topic =
            shard.topic("log", &build_segment_options(2000).set("compression.type", self.codec));
        self.shard = Some((shard, topic.unwrap().logs()[0]));
    }

    fn interpolate_offset(&self, fraction: u8) -> usize {
        self.log_start_offset
            + (self.records.len() - self.log_start_offset) * usize::from(fraction) / 255
    }

    /// Creates a shard reader if `reader_index` is even, and a `Follower` if it is odd.
    fn create_reader(&mut self, reader_index: usize, start_kind: u8, fraction: u8) -> ReaderState {
        let target_offset = self.interpolate_offset(fraction);
        let end_offset = self.records.len();
        let timestamp_ms = self
            .records
            .get(target_offset)
            .map_or(i64::from(self.sequence_number) + 100, |(timestamp_ms, _)| *timestamp_ms);
        let offset_for_timestamp = (self.log_start_offset..end_offset).find(
            |offset| matches!(self.records[*offset], (record_ms, _) if record_ms >= timestamp_ms),
        );
        let (start, next_offset, min_timestamp_ms) = match start_kind {
            0 => (Start::Earliest, self.log_start_offset, 0),
            1 => (Start::Latest, end_offset, 0),
            2 => (Start::Offset(Offset(target_offset as i64)), target_offset, 0),
            _ => (
                Start::Time(timestamp_ms),
                offset_for_timestamp.unwrap_or(end_offset),
                timestamp_ms,
            ),
        };
        let (shard, log) = self.shard.as_mut().unwrap();
        shard.flush().unwrap();
        let source = match reader_index % 2 {
            0 => RecordSource::Reader(shard.reader(*log, start)),
            _ => RecordSource::Follower(Follower::open(&self.directory, "log", 0, start).unwrap()),
        };
        ReaderState {
            source,
            next_offset,
            min_timestamp_ms,
            truncation_offset: None,
            log_snapshots: Vec::new(),
        }
    }

    fn seek_reader(&mut self, reader_index: usize, start_kind: u8, fraction: u8) {
        let reader_state = self.create_reader(reader_index, start_kind, fraction);
        *self.readers.get_mut(reader_index).unwrap() = reader_state;
        // A reader resolves its start position on its first read.
        self.check_next_read(reader_index);
    }

    fn check_next_read(&mut self, reader_index: usize) {
        let reader_state = &mut self.readers[reader_index];
        let (shard, _) = self.shard.as_mut().unwrap();
        let result = match &mut reader_state.source {
            RecordSource::Reader(reader) => shard.try_next(reader),
            RecordSource::Follower(follower) => shard.flush().and_then(|()| follower.try_next()),
        };
        let result =
            result.map(|entry| entry.map(|entry| (entry.timestamp_ms, to_offset_value(entry))));
        let is_follower = reader_index % 2 == 1;
        while self
            .records
            .get(reader_state.next_offset)
            .is_some_and(|(timestamp_ms, _)| *timestamp_ms < reader_state.min_timestamp_ms)
            && reader_state.truncation_offset.is_none()
            && reader_state.next_offset >= self.log_start_offset
        {
            reader_state.next_offset += 1;
        }
        match result {
            Ok(Some((timestamp_ms, (offset, value)))) => {
                let offset = offset as usize;
                let record = (timestamp_ms, value);
                let is_current = reader_state.truncation_offset.is_none()
                    && self.records.get(offset) == Some(&record);
                let is_in_snapshot = reader_state
                    .log_snapshots
                    .iter()
                    .any(|snapshot| snapshot.get(offset) == Some(&record));
                assert!(
                    is_current || (is_follower && is_in_snapshot),
                    "the record read at offset {offset} is not in the log"
                );
                assert!(
                    offset == reader_state.next_offset
                        || (reader_state.min_timestamp_ms > 0 && offset > reader_state.next_offset)
                );
                if !is_current {
                    reader_state.truncation_offset = Some(0);
                }
                reader_state.next_offset = offset + 1;
                reader_state.min_timestamp_ms = 0;
            }
            Ok(None) => assert!(
                reader_state.truncation_offset.is_none()
                    && reader_state.next_offset == self.records.len()
            ),
            Err(Error::Overtaken { offset, log_start }) => {
                assert!(
                    offset < log_start
                        && log_start.0 == self.log_start_offset as i64
                        && reader_state.next_offset < self.log_start_offset
                );
            }
            Err(Error::Cut(truncation_offset)) => {
                assert!(
                    reader_state.truncation_offset.is_some()
                        && (is_follower
                            || truncation_offset
                                == reader_state
                                    .truncation_offset
                                    .map(|truncation_offset| Offset(truncation_offset as i64)))
                );
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn apply_step(&mut self, step: LogOperation) {
        match step {
            LogOperation::Append(record_specs) => {
                let (shard, log) = self.shard.as_mut().unwrap();
                let base_offset = self.records.len();
                self.records.extend(record_specs.into_iter().map(|(size_factor, jitter_ms)| {
                    self.sequence_number += 1;
                    let value =
                        self.sequence_number.to_be_bytes().repeat(1 + usize::from(size_factor) / 8);
                    (i64::from(self.sequence_number) + i64::from(jitter_ms % 8), value)
                }));
                let batch: Vec<_> = self.records[base_offset..]
                    .iter()
                    .map(|(timestamp_ms, value)| Record::new(value).timestamp_ms(*timestamp_ms))
                    .collect();
                assert_eq!(shard.append_batch(*log, &batch), Ok(Offset(base_offset as i64)));
            }
            LogOperation::Trim(fraction) => {
                self.log_start_offset = self.interpolate_offset(fraction);
                let (shard, log) = self.shard.as_mut().unwrap();
                let start_offset = Offset(self.log_start_offset as i64);
                assert_eq!(shard.trim(*log, start_offset), Ok(start_offset));
            }
            LogOperation::Truncate(fraction) => {
                let truncation_offset = self.interpolate_offset(fraction);
                let (shard, log) = self.shard.as_mut().unwrap();
                shard.cut(*log, Offset(truncation_offset as i64)).unwrap();
                for reader_state in &mut self.readers {
                    reader_state.log_snapshots.push(self.records.clone());
                    if truncation_offset < reader_state.next_offset {
                        reader_state.truncation_offset = Some(
                            reader_state
                                .truncation_offset
                                .map_or(truncation_offset, |previous_offset| {
                                    previous_offset.min(truncation_offset)
                                }),
                        );
                    }
                }
                self.records.truncate(truncation_offset);
            }
            LogOperation::Restart => {
                self.open_shard();
                [0, 2].into_iter().for_each(|reader_index| self.seek_reader(reader_index, 0, 0));
            }
            LogOperation::Seek { reader_index, start_kind, fraction } => {
                self.seek_reader(reader_index, start_kind, fraction)
            }
            LogOperation::Read { reader_index, read_count } => {
                (0..read_count).for_each(|_| self.check_next_read(reader_index))
            }
        }
    }
}

fn run_steps(steps: Vec<LogOperation>, is_compressed: bool) -> Result<(), TestCaseError> {
    let mut simulation = Simulation {
        directory: tempfile::tempdir().unwrap(),
        shard: None,
        codec: if is_compressed { "lz4" } else { "producer" },
        records: Vec::new(),
        log_start_offset: 0,
        sequence_number: 0,
        readers: Vec::new(),
    };
    simulation.open_shard();
    simulation.readers =
        (0..4).map(|reader_index| simulation.create_reader(reader_index, 2, 0)).collect();
    steps.into_iter().for_each(|step| simulation.apply_step(step));
    simulation.shard = None;
    let mut io = uringlog_io::Io::new(uringlog_io::IoOptions::new(Backend::Plain))?;
    let inspection = inspect::Inspection::new(&mut io, simulation.directory.path(), 0)?;
    prop_assert_eq!(inspection.iter_findings().next(), None);
    Ok(())
}

proptest! {
    #![proptest_config(Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..Config::default()
    })]

    #[test]
    fn readers_never_skip_repeat_or_fabricate_a_record(
        steps in build_steps_strategy(),
        is_compressed in any::<bool>(),
    ) {
        run_steps(steps, is_compressed)?;
    }
}
