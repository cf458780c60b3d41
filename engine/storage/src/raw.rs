//! The low-level storage API that the broker uses. The caller provides the thread, the clock and
//! the event loop.
//!
//! A [`DataDirectory`] contains the topics. Each partition is [recovered](ShardState::recover) by
//! one [`ShardState`], which handles [`ShardRequest`]s and yields [`ShardResponse`]s while its
//! caller drives the I/O.

pub use crate::access::AccessFile;
pub use crate::directory::{DataDirectory, DirectoryError, DirectoryMetadata, DynamicConfig};
pub use crate::embed::channel::{RequestReceiver, RequestSender};
pub use crate::embed::decoder::{LogEntry, read_entries};
pub use crate::envelope::{FileError, StoredFile, read as read_file, store as store_file};
pub use crate::error::ReplicationError;
pub use crate::ids::{LeaderEpoch, PartitionId, ProducerId, TopicId};
pub use crate::journal::JournalSet;
pub use crate::log::offset_map::compute_compaction_key_count;
pub use crate::partition::{
    IsrProgress, LeaderOffsets, PartitionGauges, ReplicaPosition, ReplicaRole, ScrubCounters,
};
pub use crate::request::{
    AbortedTransaction, AppendResult, FetchIsolation, LogOrigin, OffsetLookupResult, OffsetQuery,
    ProducerState, ReadRecords, ReadRequest, ReadResult, RequestId, SegmentPosition, ShardRequest,
    ShardResponse, WaitCondition,
};
pub use crate::shard::{
    COMPACTION_BUFFER_BYTES, PartitionExport, ScrubOptions, ShardOptions, ShardState,
};
pub use crate::time::{Clock, ClockReading};
pub use crate::topic::{
    PartitionSpec, TopicRecord, TopicStage, check_topic_name, is_reserved_topic_name,
    to_collision_key,
};
