//! [`ImageDelta`]: the difference between two versions of a metadata image.

use std::sync::Arc;

use uringlog_storage::raw::TopicId;

use super::MetadataImage;

/// The difference between two metadata images, which lets a subscriber that has processed the older
/// image skip the unchanged topics.
///
/// The images need not be consecutive, and the newer image may be loaded from a snapshot. A
/// subscriber whose last image version is not `base_version` must ignore the delta and process the
/// whole image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageDelta {
    /// The version of the older image.
    pub base_version: u64,
    /// The topics that were created, or whose record or partitions changed, in ascending order.
    pub changed_topic_ids: Vec<TopicId>,
    /// The topics that were deleted, in ascending order.
    pub deleted_topic_ids: Vec<TopicId>,
    /// Whether a broker's registration, state or dynamic settings changed. Such a change can affect
    /// every topic through the topic defaults.
    pub affects_all_topics: bool,
}

impl ImageDelta {
    /// Compares `old_image` with `new_image`. A topic that the two images share costs one pointer comparison.
    pub fn from_images(old_image: &MetadataImage, new_image: &MetadataImage) -> Self {
        let changed_topics = new_image.topics.iter().filter(|(topic_id, topic)| {
            let old_topic = old_image.topics.get(topic_id);
            old_topic.is_none_or(|old_topic| !Arc::ptr_eq(old_topic, topic) && old_topic != *topic)
        });
        let deleted_topics =
            old_image.topics.keys().filter(|topic_id| !new_image.topics.contains_key(topic_id));
        Self {
            base_version: old_image.version,
            changed_topic_ids: changed_topics.map(|(topic_id, _)| *topic_id).collect(),
            deleted_topic_ids: deleted_topics.copied().collect(),
            affects_all_topics: old_image.brokers != new_image.brokers
                || old_image.dynamic_configs != new_image.dynamic_configs,
        }
    }

    /// Whether the topic `topic_id` was created, changed or deleted.
    pub fn contains_topic(&self, topic_id: TopicId) -> bool {
        self.changed_topic_ids.binary_search(&topic_id).is_ok()
            || self.deleted_topic_ids.binary_search(&topic_id).is_ok()
    }

    /// Whether this delta lists every topic that a subscriber must reprocess after `last_image`.
    pub fn is_applicable_to(&self, last_image: &MetadataImage) -> bool {
        self.base_version == last_image.version && !self.affects_all_topics
    }
}
