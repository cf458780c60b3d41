//! [`MetadataDelta`]: the uncommitted records of the controller's next batch, and the image that they produce.

use std::sync::Arc;

use uringlog_storage::raw::{LeaderEpoch, PartitionId, TopicRecord};

use super::election::PartitionChangeBuilder;
use crate::image::{
    BrokerState, MetadataBatch, MetadataImage, MetadataRecord, NodeId, PartitionRegistration,
    ReplicationConfig,
};

/// A committed metadata image, and the uncommitted records that the controller will propose for it.
pub struct MetadataDelta {
    base_image: Arc<MetadataImage>,
    /// The default replication configuration of `base_image`.
    base_config: ReplicationConfig,
    /// The result of applying `records` to `base_image`.
    image: Arc<MetadataImage>,
    /// The default replication configuration of `image`.
    config: ReplicationConfig,
    records: Vec<MetadataRecord>,
    affects_all_partitions: bool,
}

impl MetadataDelta {
    /// Creates an empty delta on the committed `image`.
    pub fn new(image: Arc<MetadataImage>) -> Self {
        let config = image.get_replication_config();
        Self {
            base_image: image.clone(),
            base_config: config,
            image,
            config,
            records: Vec::new(),
            affects_all_partitions: false,
        }
    }

    /// Returns `base_image` with all `records` applied.
    pub fn image(&self) -> &MetadataImage {
        &self.image
    }

    /// Returns the batch to commit, or `None` if there are no records.
    pub fn into_batch(self) -> Option<MetadataBatch> {
        (!self.records.is_empty())
            .then_some(MetadataBatch { version: self.image.version, records: self.records })
    }

    /// Appends `record`. The caller must call
    /// [`Controller::generate_records`](super::Controller::generate_records) before it commits the
    /// batch, so that the partitions are reconciled with any changed broker state or default
    /// setting.
    pub fn append_record(&mut self, record: MetadataRecord) {
        let previous_topic = match &record {
            MetadataRecord::Topic(topic) => self.image.topics.get(&topic.id),
            _ => None,
        };
        let previous_id_and_partition_count =
            previous_topic.map(|topic| (topic.record.id, topic.record.partition_count));
        Arc::make_mut(&mut self.image).apply_record(record.clone());
        if matches!(record, MetadataRecord::Broker(..) | MetadataRecord::DynamicConfig(..)) {
            self.config = self.image.get_replication_config();
            self.affects_all_partitions = true;
        }
        self.records.push(record);
        // A `Topic` record may change the replication settings, so the existing partitions are
        // reconciled.
        if let Some((topic, partition_count)) = previous_id_and_partition_count {
            for index in 0..partition_count {
                self.update_partition(PartitionId { topic, index }, |_| {});
            }
        }
    }

    /// Appends each of `records`, as [`Self::append_record`] does.
    pub fn append_records(&mut self, records: Vec<MetadataRecord>) {
        records.into_iter().for_each(|record| self.append_record(record));
    }

    pub(super) fn affects_all_partitions(&self) -> bool {
        self.affects_all_partitions
    }

    /// Imports a topic that `node` served in standalone mode, where its last leader epoch was `leader_epoch`.
    pub fn import_topic(&mut self, record: TopicRecord, node: NodeId, leader_epoch: LeaderEpoch) {
        let topic = record.id;
        let partition_count = record.partition_count;
        self.append_record(MetadataRecord::Topic(record));
        let partition = PartitionRegistration {
            replicas: vec![node],
            eligible_replicas: vec![node],
            leader_epoch,
            ..PartitionRegistration::default()
        };
        for index in 0..partition_count {
            self.append_record(MetadataRecord::Partition(
                PartitionId { topic, index },
                partition.clone(),
            ));
        }
    }

    /// Runs `modify_partition` on partition `partition_id`, if it exists, and appends the resulting records.
    pub(super) fn update_partition(
        &mut self,
        partition_id: PartitionId,
        modify_partition: impl FnOnce(&mut PartitionChangeBuilder<'_>),
    ) {
        let Some(mut builder) = PartitionChangeBuilder::new(&self.image, self.config, partition_id)
        else {
            return;
        };
        let enables_sync = builder.config.sync_before_ack
            && self.base_image.topics.get(&partition_id.topic).is_some_and(|topic| {
                !self.base_config.with_overrides(&topic.record.settings).sync_before_ack
            });
        if enables_sync {
            // A fenced replica may have lost unsynced records before `sync.before.ack` became true.
            for &node in &builder.original_partition.eligible_replicas {
                if self.base_image.get_broker_state(node) == BrokerState::Fenced {
                    builder.move_to_last_known_eligible(node);
                }
            }
        }
        modify_partition(&mut builder);
        let records = builder.into_records();
        self.append_records(records);
    }
}
