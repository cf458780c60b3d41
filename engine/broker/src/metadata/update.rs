//! Derives the next [`Metadata`] snapshot from the previous one and a newer image.
//!
//! Only the topics in the [`ImageDelta`] get a new [`TopicInfo`], unless the topic defaults changed. The result equals
//! a snapshot built from the image alone, except for `delta`, `snapshot_number`, `topics_version` and `deletion_count`.

use std::sync::Arc;

use uringlog_cluster::access::AclIndex;
use uringlog_cluster::image::{ImageDelta, MetadataImage, NodeId};
use uringlog_storage::config::{LogConfig, SettingError};
use uringlog_storage::raw::{TopicId, TopicRecord};
use uringlog_storage::topic_rules::merge_defaults;

use super::{Metadata, SlotMapping, TopicInfo};
use crate::error::BrokerError;
use crate::settings::Settings;

impl Metadata {
    /// Returns the snapshot for `image`, which may be any number of versions after `self.image`. Fails if a topic's
    /// settings are invalid in this release or under this node's defaults.
    pub(crate) fn apply_image(
        &self,
        image: Arc<MetadataImage>,
        settings: &Settings,
    ) -> Result<Self, BrokerError> {
        let local_node = NodeId(settings.node_id);
        let delta = Arc::new(ImageDelta::from_images(&self.image, &image));
        let static_defaults = image.get_static_defaults(&settings.topic_defaults);
        let dynamic_config = image.get_dynamic_config(Some(local_node));
        let cluster_id = image.bootstrap.as_ref().map(|bootstrap| bootstrap.cluster_id);
        let mut next_metadata = Self {
            image: image.clone(),
            delta: delta.clone(),
            snapshot_number: self.snapshot_number + 1,
            cluster_id: uringlog_wire::format_cluster_id(cluster_id.unwrap_or_default()).into(),
            topic_defaults: merge_defaults(&static_defaults, &dynamic_config).into(),
            static_defaults: static_defaults.into(),
            dynamic_config: dynamic_config.into(),
            ..self.clone()
        };
        if !Arc::ptr_eq(&self.acl_index.access_metadata, &image.access) {
            next_metadata.acl_index = AclIndex::new(image.access.clone()).into();
        }
        // Deletions come first, since a new topic may reuse a deleted topic's name.
        delta.deleted_topic_ids.iter().for_each(|topic_id| next_metadata.remove_topic(*topic_id));

        let has_same_defaults = next_metadata.topic_defaults == self.topic_defaults;
        let stale_topic_ids = if has_same_defaults {
            delta.changed_topic_ids.clone()
        } else {
            image.topics.keys().copied().collect()
        };
        for topic in stale_topic_ids.iter().map(|topic_id| &image.topics[topic_id]) {
            let record = &topic.record;
            let config = match self.find_topic_by_id(record.id) {
                Some(previous_topic)
                    if has_same_defaults && previous_topic.record.settings == record.settings =>
                {
                    previous_topic.config.clone()
                }
                _ => next_metadata
                    .build_topic_config(record, settings)
                    .map_err(|error| BrokerError::Topic(record.name.clone(), error))?
                    .into(),
            };
            next_metadata.insert_topic(
                TopicInfo::new(topic.clone(), config, local_node, SlotMapping::new(settings))
                    .into(),
            );
        }
        Ok(next_metadata)
    }

    fn build_topic_config(
        &self,
        record: &TopicRecord,
        settings: &Settings,
    ) -> Result<LogConfig, SettingError> {
        match record.build_config(&self.topic_defaults) {
            // The controller validated `record` against the controller's defaults. This node's `*.compaction.lag.ms`
            // defaults may conflict with the topic's settings, so they are ignored rather than failing the topic.
            Err(_) if settings.is_clustered() => {
                let mut topic_defaults = (*self.topic_defaults).clone();
                topic_defaults.retain(|name, _| !name.ends_with("compaction.lag.ms"));
                record.build_config(&topic_defaults)
            }
            result => result,
        }
    }

    fn insert_topic(&mut self, topic: Arc<TopicInfo>) {
        self.topics_by_name.insert(topic.record.name.as_bytes().into(), topic.clone());
        let previous_topic = self.topics_by_id.insert(topic.record.id, topic.clone());
        self.topics_version += u64::from(
            previous_topic.is_none_or(|previous_topic| previous_topic.record != topic.record),
        );
    }

    fn remove_topic(&mut self, topic_id: TopicId) {
        let topic = self
            .topics_by_id
            .remove(&topic_id)
            .expect("each topic of the previous image has an entry");
        self.topics_by_name.remove(topic.record.name.as_bytes());
        self.topics_version += 1;
        self.deletion_count += 1;
    }
}
