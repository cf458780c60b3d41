//! Decodes a Fetch request into reusable arrays, because a client without a fetch session lists
//! every partition in every request.

use std::ops::Range;

use super::{
    FLEXIBLE_MIN_VERSION, LEADER_EPOCH_MIN_VERSION, LOG_START_MIN_VERSION,
    READ_REPLICA_MIN_VERSION, REPLICA_ID_MAX_VERSION, SESSIONS_MIN_VERSION, TOPIC_IDS_MIN_VERSION,
};
use crate::fields::FieldReader;
use crate::{Header, ProtocolError};

/// A decoded Fetch request. Reusing one value for successive frames avoids allocations.
#[derive(Debug, Default)]
pub struct FetchRequestView {
    /// The maximum time to wait for `min_bytes`. It may be negative.
    pub max_wait_ms: i32,
    /// The number of record bytes that completes the wait. It may be negative.
    pub min_bytes: i32,
    /// The limit on the record bytes of the response. It may be negative.
    pub max_bytes: i32,
    /// Whether the isolation level is `read_committed`.
    pub is_read_committed: bool,
    /// The fetch session's id, or 0 for none.
    pub session_id: i32,
    /// The fetch session's epoch: 0 to create a session, -1 for no session, and otherwise the
    /// sequence number of an incremental request.
    pub session_epoch: i32,
    /// The topics to fetch, in request order.
    pub topics: Vec<TopicEntry>,
    /// The partitions of all of `topics`, in request order.
    pub partitions: Vec<PartitionEntry>,
    /// The topics with partitions to remove from the fetch session.
    pub forgotten_topics: Vec<TopicEntry>,
    /// The partition indexes of all of `forgotten_topics`.
    pub forgotten_partitions: Vec<i32>,
}

/// One topic of a [`FetchRequestView`].
#[derive(Clone, Debug)]
pub struct TopicEntry {
    /// The byte range in the request frame of the topic's name, or from [`TOPIC_IDS_MIN_VERSION`] of
    /// its id.
    pub identifier_range: Range<usize>,
    /// The indexes of this topic's entries in `partitions` or `forgotten_partitions`.
    pub partitions: Range<usize>,
}

/// One partition of a [`FetchRequestView`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionEntry {
    /// The partition index.
    pub index: i32,
    /// The leader epoch that the client expects, or -1 for any.
    pub leader_epoch: i32,
    /// The offset to read from.
    pub fetch_offset: i64,
    /// The limit on the partition's record bytes. It may be negative.
    pub max_bytes: i32,
}

impl FetchRequestView {
    /// Decodes the request in `frame` into `self`. After an error, `self` must not be used.
    pub fn read(&mut self, header: &Header, frame: &[u8]) -> Result<(), ProtocolError> {
        let version = header.version;
        let mut reader = header.get_body_reader(frame)?;
        if version <= REPLICA_ID_MAX_VERSION {
            let _replica_id = reader.read_i32()?;
        }
        self.max_wait_ms = reader.read_i32()?;
        self.min_bytes = reader.read_i32()?;
        self.max_bytes = reader.read_i32()?;
        self.is_read_committed = reader.read_fixed_bytes()? == [1];
        let has_session_fields = version >= SESSIONS_MIN_VERSION;
        self.session_id = if has_session_fields { reader.read_i32()? } else { 0 };
        self.session_epoch = if has_session_fields { reader.read_i32()? } else { -1 };
        read_topics(&mut reader, version, &mut self.topics, &mut self.partitions, |reader| {
            read_partition(reader, version)
        })?;
        self.forgotten_topics.clear();
        if has_session_fields {
            read_topics(
                &mut reader,
                version,
                &mut self.forgotten_topics,
                &mut self.forgotten_partitions,
                FieldReader::read_i32,
            )?;
        }
        if version >= READ_REPLICA_MIN_VERSION {
            let _rack_id = reader.read_string()?;
        }
        reader.skip_tagged_fields()
    }
}

/// Replaces the contents of `topics` and `partitions` with the array of topics at `reader`.
fn read_topics<'a, P>(
    reader: &mut FieldReader<'a>,
    version: i16,
    topics: &mut Vec<TopicEntry>,
    partitions: &mut Vec<P>,
    read_partition: impl Fn(&mut FieldReader<'a>) -> Result<P, ProtocolError>,
) -> Result<(), ProtocolError> {
    topics.clear();
    partitions.clear();
    for _ in 0..reader.read_array_length()? {
        let identifier_range = reader.read_topic_identifier(version >= TOPIC_IDS_MIN_VERSION)?;
        let partition_indexes = reader.read_nested_array_range(partitions.len())?;
        for _ in partition_indexes.clone() {
            partitions.push(read_partition(reader)?);
        }
        topics.push(TopicEntry { identifier_range, partitions: partition_indexes });
        reader.skip_tagged_fields()?;
    }
    Ok(())
}

#[inline(always)]
fn read_partition(
    reader: &mut FieldReader<'_>,
    version: i16,
) -> Result<PartitionEntry, ProtocolError> {
    let index = reader.read_i32()?;
    let leader_epoch = if version >= LEADER_EPOCH_MIN_VERSION { reader.read_i32()? } else { -1 };
    let fetch_offset = reader.read_i64()?;
    if version >= FLEXIBLE_MIN_VERSION {
        let _last_fetched_epoch = reader.read_i32()?;
    }
    if version >= LOG_START_MIN_VERSION {
        let _log_start_offset = reader.read_i64()?;
    }
    let max_bytes = reader.read_i32()?;
    reader.skip_tagged_fields()?;
    Ok(PartitionEntry { index, leader_epoch, fetch_offset, max_bytes })
}
