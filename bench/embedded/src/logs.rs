//! Adapters that implement [`LogWriter`] for each benchmarked log, using the log's documented API.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use commitlog::message::MessageBuf;
use protobuf::well_known_types::BytesValue;
use uringlog_storage::{Ack, Engine, LogId, Offset, Record, Shard, TopicOptions};

/// A writer for one log. Every method panics on failure.
pub trait LogWriter {
    /// Buffers one record in memory.
    fn stage(&mut self, value: &[u8]);

    /// Blocks until all records buffered by `stage` reach the acknowledgement level `ack`.
    fn commit(&mut self, ack: Ack);
}

pub struct ShardWriter {
    shard: Shard,
    log_id: LogId,
    last_offset: Offset,
    /// Whether `commit` calls `Shard::poll` in a loop instead of blocking in `Shard::wait`.
    is_polling: bool,
}

impl ShardWriter {
    pub fn open(path: &Path, topic: &TopicOptions, is_polling: bool) -> Box<dyn LogWriter> {
        let mut shard = Shard::open(path).unwrap();
        let log_id = shard.topic("log", topic).unwrap().logs()[0];
        Box::new(Self { shard, log_id, last_offset: Offset(-1), is_polling })
    }
}

impl LogWriter for ShardWriter {
    #[inline]
    fn stage(&mut self, value: &[u8]) {
        self.last_offset = self.shard.append(self.log_id, value).unwrap();
    }

    fn commit(&mut self, ack: Ack) {
        if !self.is_polling {
            return self.shard.wait(self.log_id, self.last_offset, ack).unwrap();
        }
        if ack == Ack::Durable {
            self.shard.sync(self.log_id);
        }
        while !self.shard.has_reached(self.log_id, self.last_offset, ack).unwrap() {
            self.shard.poll().unwrap();
            // Yield the CPU, so that an io_uring kernel worker on the same core can run.
            std::thread::yield_now();
        }
    }
}

/// The buffered record values, each of `value_size` bytes, concatenated in `bytes`.
#[derive(Clone, Default)]
struct StagedValues {
    bytes: Vec<u8>,
    value_size: usize,
}

impl StagedValues {
    fn push(&mut self, value: &[u8]) {
        self.value_size = value.len();
        self.bytes.extend_from_slice(value);
    }
}

#[derive(Clone)]
pub struct EngineWriter {
    log: uringlog_storage::Log,
    staged: StagedValues,
}

impl EngineWriter {
    pub fn open(path: &Path) -> Self {
        Self {
            log: Engine::open(path).unwrap().log("log").unwrap(),
            staged: StagedValues::default(),
        }
    }

    pub fn log(&self) -> &uringlog_storage::Log {
        &self.log
    }
}

impl LogWriter for EngineWriter {
    fn stage(&mut self, value: &[u8]) {
        self.staged.push(value);
    }

    fn commit(&mut self, ack: Ack) {
        let records: Vec<_> =
            self.staged.bytes.chunks(self.staged.value_size).map(Record::new).collect();
        self.log.append_batch(&records, ack).unwrap().wait().unwrap();
        self.staged.bytes.clear();
    }
}

/// A writer for the commitlog crate, which never syncs and so supports only `Ack::Written`.
pub struct CommitlogWriter {
    log: commitlog::CommitLog,
    messages: MessageBuf,
}

impl CommitlogWriter {
    pub fn open(path: &Path) -> Self {
        Self {
            log: commitlog::CommitLog::new(commitlog::LogOptions::new(path)).unwrap(),
            messages: MessageBuf::default(),
        }
    }
}

impl LogWriter for CommitlogWriter {
    fn stage(&mut self, value: &[u8]) {
        self.messages.push(value).unwrap();
    }

    fn commit(&mut self, ack: Ack) {
        assert_eq!(ack, Ack::Written);
        self.log.append(&mut self.messages).unwrap();
        self.messages.clear();
    }
}

/// A writer for the okaywal crate, which always syncs and so supports only `Ack::Durable`.
#[derive(Clone)]
pub struct OkaywalWriter {
    log: okaywal::WriteAheadLog,
    staged: StagedValues,
}

impl OkaywalWriter {
    pub fn open(path: &Path) -> Self {
        Self {
            log: okaywal::WriteAheadLog::recover(path, okaywal::LogVoid).unwrap(),
            staged: StagedValues::default(),
        }
    }
}

impl LogWriter for OkaywalWriter {
    fn stage(&mut self, value: &[u8]) {
        self.staged.push(value);
    }

    fn commit(&mut self, ack: Ack) {
        assert_eq!(ack, Ack::Durable);
        let mut entry = self.log.begin_entry().unwrap();
        entry.write_chunk(&self.staged.bytes).unwrap();
        entry.commit().unwrap();
        self.staged.bytes.clear();
    }
}

/// Reads a raft-engine entry's index from the first 8 bytes of its value.
struct PrefixIndexExtractor;

impl raft_engine::MessageExt for PrefixIndexExtractor {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        u64::from_le_bytes(*entry.value.first_chunk().unwrap())
    }
}

pub struct RaftEngineWriter {
    engine: Arc<raft_engine::Engine>,
    region_id: u64,
    last_index: u64,
    /// Entry buffers, reused across commits to avoid allocation. The first `staged_count` hold
    /// uncommitted records.
    entries: Vec<BytesValue>,
    staged_count: usize,
    batch: raft_engine::LogBatch,
}

impl RaftEngineWriter {
    pub fn open(path: &Path) -> Self {
        let config = raft_engine::Config {
            dir: path.display().to_string(),
            // Disable compression, which none of the other logs uses.
            batch_compression_threshold: raft_engine::ReadableSize(0),
            ..Default::default()
        };
        Self::new(Arc::new(raft_engine::Engine::open(config).unwrap()), 0)
    }

    fn new(engine: Arc<raft_engine::Engine>, region_id: u64) -> Self {
        Self {
            engine,
            region_id,
            last_index: 0,
            entries: Vec::new(),
            staged_count: 0,
            batch: Default::default(),
        }
    }

    /// Creates a writer for `region_id` that shares `self.engine` and its files.
    pub fn create_region_writer(&self, region_id: u64) -> Self {
        Self::new(self.engine.clone(), region_id)
    }
}

impl LogWriter for RaftEngineWriter {
    fn stage(&mut self, value: &[u8]) {
        self.staged_count += 1;
        self.last_index += 1;
        self.entries.resize_with(self.entries.len().max(self.staged_count), Default::default);
        let entry = &mut self.entries[self.staged_count - 1];
        value.clone_into(&mut entry.value);
        entry.value[..8].copy_from_slice(&self.last_index.to_le_bytes());
    }

    fn commit(&mut self, ack: Ack) {
        let staged_count = std::mem::take(&mut self.staged_count);
        self.batch
            .add_entries::<PrefixIndexExtractor>(self.region_id, &self.entries[..staged_count])
            .unwrap();
        self.engine.write(&mut self.batch, ack == Ack::Durable).unwrap();
    }
}

/// Writes raw values with `pwrite`, with no framing, checksum or index.
pub struct RawFileWriter {
    file: File,
    position: u64,
    staged: StagedValues,
}

impl RawFileWriter {
    pub fn open(path: &Path) -> Self {
        Self {
            file: File::create(path.join("log")).unwrap(),
            position: 0,
            staged: StagedValues::default(),
        }
    }
}

impl LogWriter for RawFileWriter {
    fn stage(&mut self, value: &[u8]) {
        self.staged.push(value);
    }

    fn commit(&mut self, ack: Ack) {
        self.file.write_all_at(&self.staged.bytes, self.position).unwrap();
        self.position += self.staged.bytes.len() as u64;
        self.staged.bytes.clear();
        if ack == Ack::Durable {
            self.file.sync_data().unwrap();
        }
    }
}

/// Writes raw values with tokio-uring, with no framing, checksum or index.
pub struct TokioUringWriter {
    file: tokio_uring::fs::File,
    position: u64,
    staged: StagedValues,
    runtime: tokio_uring::Runtime,
}

impl TokioUringWriter {
    pub fn open(path: &Path) -> Self {
        let runtime = tokio_uring::Runtime::new(&tokio_uring::builder()).unwrap();
        let file = runtime.block_on(tokio_uring::fs::File::create(path.join("log"))).unwrap();
        Self { file, position: 0, staged: StagedValues::default(), runtime }
    }
}

impl LogWriter for TokioUringWriter {
    fn stage(&mut self, value: &[u8]) {
        self.staged.push(value);
    }

    fn commit(&mut self, ack: Ack) {
        self.runtime.block_on(async {
            let (write_result, bytes) =
                self.file.write_all_at(std::mem::take(&mut self.staged.bytes), self.position).await;
            write_result.unwrap();
            self.position += bytes.len() as u64;
            self.staged.bytes = bytes;
            self.staged.bytes.clear();
            if ack == Ack::Durable {
                self.file.sync_data().await.unwrap();
            }
        });
    }
}

/// A log implementation to benchmark.
#[derive(Clone, Copy)]
pub struct LogUnderTest {
    pub name: &'static str,
    pub open: fn(&Path) -> Box<dyn LogWriter>,
}

pub const SHARD: LogUnderTest = LogUnderTest {
    name: "Shard",
    open: |path| ShardWriter::open(path, &TopicOptions::default(), false),
};
pub const POLLED_SHARD: LogUnderTest = LogUnderTest {
    name: "Shard, polled",
    open: |path| ShardWriter::open(path, &TopicOptions::default(), true),
};
pub const ENGINE: LogUnderTest =
    LogUnderTest { name: "Engine", open: |path| Box::new(EngineWriter::open(path)) };
pub const COMMITLOG: LogUnderTest =
    LogUnderTest { name: "commitlog", open: |path| Box::new(CommitlogWriter::open(path)) };
pub const OKAYWAL: LogUnderTest =
    LogUnderTest { name: "okaywal", open: |path| Box::new(OkaywalWriter::open(path)) };
pub const RAFT_ENGINE: LogUnderTest =
    LogUnderTest { name: "raft-engine", open: |path| Box::new(RaftEngineWriter::open(path)) };
pub const TOKIO_URING: LogUnderTest =
    LogUnderTest { name: "tokio-uring loop", open: |path| Box::new(TokioUringWriter::open(path)) };
pub const RAW_FILE: LogUnderTest =
    LogUnderTest { name: "bare system calls", open: |path| Box::new(RawFileWriter::open(path)) };

/// The logs whose `LogWriter::stage` buffers a record without writing it.
pub const STAGING_LOGS: [LogUnderTest; 3] = [SHARD, COMMITLOG, RAFT_ENGINE];
/// The logs that support `Ack::Written`.
pub const WRITTEN_ACK_LOGS: [LogUnderTest; 7] =
    [SHARD, POLLED_SHARD, ENGINE, COMMITLOG, RAFT_ENGINE, TOKIO_URING, RAW_FILE];
/// The logs that support `Ack::Durable`.
pub const DURABLE_ACK_LOGS: [LogUnderTest; 7] =
    [SHARD, POLLED_SHARD, ENGINE, OKAYWAL, RAFT_ENGINE, TOKIO_URING, RAW_FILE];
