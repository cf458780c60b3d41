//! Topic lookup for the coordinators, and the mapping of group ids and transactional ids to internal partitions.

use uringlog_storage::raw::{PartitionId, TopicId};
use uuid::Uuid;

/// The internal topic that stores group metadata and committed offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The internal topic that stores the state of each transactional id.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Read access to the broker's current topics.
pub trait TopicLookup {
    /// Returns the id and partition count of the topic `topic_name`.
    fn find_id_and_partition_count(&self, topic_name: &str) -> Option<(Uuid, u32)>;

    /// Returns the name of the topic `topic_id`, if it exists.
    fn find_name_by_id(&self, topic_id: Uuid) -> Option<&str>;

    /// Iterates over all topic names.
    fn iter_names(&self) -> Box<dyn Iterator<Item = &str> + '_>;

    /// Returns a number that changes whenever a topic is created or deleted, or its record changes.
    fn version(&self) -> u64;
}

/// Returns the partition of the internal `topic_name` that stores the group id or transactional id `key`, or `None` if
/// the topic does not exist. As in Kafka, the mapping uses Java's `String.hashCode`.
pub fn find_coordinator_partition(
    topic_lookup: &dyn TopicLookup,
    topic_name: &str,
    key: &str,
) -> Option<PartitionId> {
    let (id, partition_count) = topic_lookup.find_id_and_partition_count(topic_name)?;
    let key_hash = key
        .encode_utf16()
        .fold(0_i32, |hash, code_unit| hash.wrapping_mul(31).wrapping_add(code_unit.into()));
    Some(PartitionId {
        topic: TopicId(id),
        index: key_hash.checked_abs().unwrap_or(0) as u32 % partition_count,
    })
}
