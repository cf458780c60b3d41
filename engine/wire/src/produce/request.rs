//! Decodes a Produce request into byte ranges of its frame.

use std::ops::Range;

use super::TOPIC_IDS_MIN_VERSION;
use crate::{Header, ProtocolError, TopicRef};

/// A decoded Produce request. Reusing one value for successive frames avoids allocations.
#[derive(Debug, Default)]
pub struct ProduceRequestView {
    /// The byte range of the transactional id in the request frame, or `None` if the id is null.
    pub transactional_id: Option<Range<usize>>,
    /// The `acks` field, which has not been validated.
    pub acks: i16,
    /// The maximum time that an acks=all request waits for replication, in milliseconds. It may be 0 or negative.
    pub timeout_ms: i32,
    /// The request's topics, in request order.
    pub topics: Vec<TopicEntry>,
    /// The partitions of all of `topics`, in request order.
    pub partitions: Vec<PartitionEntry>,
}

/// One topic of a [`ProduceRequestView`].
#[derive(Clone, Debug)]
pub struct TopicEntry {
    identifier_range: Range<usize>,
    uses_topic_id: bool,
    /// The indexes of this topic's entries in [`ProduceRequestView::partitions`].
    pub partitions: Range<usize>,
}

/// One partition of a [`ProduceRequestView`].
#[derive(Clone, Debug)]
pub struct PartitionEntry {
    /// The partition index.
    pub index: i32,
    /// The byte range of the partition's records in the request frame. The range is empty if the records are null.
    pub records: Range<usize>,
}

impl TopicEntry {
    /// Returns the topic's name or id. `frame_suffix` is the frame without its first `skipped_bytes`.
    #[inline]
    pub fn get_topic_ref<'a>(&self, frame_suffix: &'a [u8], skipped_bytes: usize) -> TopicRef<'a> {
        let topic_identifier = &frame_suffix[self.identifier_range.start - skipped_bytes
            ..self.identifier_range.end - skipped_bytes];
        TopicRef::from_identifier(topic_identifier, self.uses_topic_id)
    }
}

impl ProduceRequestView {
    /// Decodes the request in `frame` into `self`. After an error, `self` must not be used.
    pub fn read(&mut self, header: &Header, frame: &[u8]) -> Result<(), ProtocolError> {
        self.topics.clear();
        self.partitions.clear();
        let uses_topic_id = header.version >= TOPIC_IDS_MIN_VERSION;
        let mut reader = header.get_body_reader(frame)?;
        self.transactional_id = reader.read_string()?;
        self.acks = reader.read_i16()?;
        self.timeout_ms = reader.read_i32()?;
        for _ in 0..reader.read_array_length()? {
            let topic_identifier = reader.read_topic_identifier(uses_topic_id)?;
            let partitions = reader.read_nested_array_range(self.partitions.len())?;
            for _ in partitions.clone() {
                let index = reader.read_i32()?;
                let records = reader.read_bytes()?.unwrap_or(reader.position..reader.position);
                self.partitions.push(PartitionEntry { index, records });
                reader.skip_tagged_fields()?;
            }
            self.topics.push(TopicEntry {
                identifier_range: topic_identifier,
                uses_topic_id,
                partitions,
            });
            reader.skip_tagged_fields()?;
        }
        reader.skip_tagged_fields()
    }
}
