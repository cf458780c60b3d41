//! A seeded property test: a snapshot derived through deltas equals the snapshot built from scratch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::access::{AccessRecord, AccessUpdate, EntityName, QuotaEntity, QuotaType};
use uringlog_cluster::admin::{
    AdminCommand, ConfigEdit, ConfigOperation, ControllerMode, NewTopic, decide,
};
use uringlog_cluster::controller::{Controller, ControllerConfig};
use uringlog_cluster::image::{
    BrokerMetadata, BrokerRegistration, BrokerState, Incarnation, MetadataBatch, MetadataImage,
    MetadataRecord, NodeId, PartitionRegistration,
};
use uringlog_storage::raw::{LeaderEpoch, TopicId};
use uringlog_wire::Address;
use uuid::Uuid;

use super::{Metadata, TopicInfo};
use crate::admin_config::build_admin_config;
use crate::settings::Settings;

const SEED_COUNT: u64 = 40;
const STEP_COUNT: usize = 200;
const CORE_COUNT: usize = 3;
const NODE_IDS: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];

fn generate_broker_record(node: NodeId) -> MetadataRecord {
    let registration = BrokerRegistration {
        incarnation: Incarnation { directory_id: 0, start_number: 0 },
        unclean_start_count: 0,
        addresses: BTreeMap::new(),
        peer_address: Address { host: "localhost".into(), port: 9093 },
        rack: None,
        core_count: CORE_COUNT as u16,
        replication_settings: [("sync.before.ack".into(), fastrand::bool().to_string())].into(),
    };
    let broker_state = if fastrand::bool() { BrokerState::Live } else { BrokerState::Fenced };
    MetadataRecord::Broker(node, BrokerMetadata { registration, state: broker_state })
}

fn generate_leader_change(image: &MetadataImage) -> Option<MetadataRecord> {
    let (id, partition) = fastrand::choice(Vec::from_iter(image.iter_partitions()))?;
    let partition = PartitionRegistration {
        leader: fastrand::choice(&partition.replicas).copied(),
        leader_epoch: LeaderEpoch(partition.leader_epoch.0 + 1),
        ..partition.clone()
    };
    Some(MetadataRecord::Partition(id, partition))
}

fn generate_config_edit(setting_name: &str) -> ConfigEdit {
    let operation = match fastrand::u32(..4) {
        0 => ConfigOperation::Delete,
        value => ConfigOperation::Set(value.to_string()),
    };
    ConfigEdit { operations: [(setting_name.into(), operation)].into(), ..ConfigEdit::default() }
}

/// Generates a random `AdminCommand` for `image`. Topic names come from a set of six, so that
/// deleted topics are recreated.
fn generate_command(image: &MetadataImage) -> AdminCommand {
    let topic_id = fastrand::choice(image.topics.keys()).copied().unwrap_or(TopicId(Uuid::nil()));
    match fastrand::u32(..9) {
        0..3 => AdminCommand::CreateTopic(NewTopic {
            name: format!("topic-{}", fastrand::u32(..6)),
            partition_count: Some(fastrand::u32(1..4)),
            ..NewTopic::default()
        }),
        3 => AdminCommand::DeleteTopic(topic_id),
        4 => AdminCommand::CreatePartitions {
            topic: topic_id,
            partition_count: fastrand::u32(2..8),
            assignments: None,
            validate_only: false,
        },
        5 | 6 => AdminCommand::ConfigureTopic(topic_id, generate_config_edit("retention.ms")),
        7 => {
            let node = fastrand::choice(NODE_IDS).filter(|_| fastrand::bool());
            AdminCommand::ConfigureBroker(node, generate_config_edit("log.retention.ms"))
        }
        _ => {
            let entity = QuotaEntity { user: EntityName::Default, client_id: EntityName::Absent };
            let records =
                vec![AccessRecord::Quota(entity, QuotaType::Produce, Some(fastrand::f64()))];
            AdminCommand::ChangeAccess(AccessUpdate { records, ..AccessUpdate::default() })
        }
    }
}

fn assert_same_contents(actual: &Metadata, expected: &Metadata, failure_context: &str) {
    assert_eq!(actual.topics_by_id, expected.topics_by_id, "{failure_context}");
    assert_eq!(actual.topics_by_name, expected.topics_by_name, "{failure_context}");
    assert_eq!(actual.dynamic_config, expected.dynamic_config, "{failure_context}");
    assert_eq!(actual.static_defaults, expected.static_defaults, "{failure_context}");
    assert_eq!(actual.topic_defaults, expected.topic_defaults, "{failure_context}");
    assert_eq!(
        actual.acl_index.access_metadata, expected.acl_index.access_metadata,
        "{failure_context}"
    );
    assert_eq!(actual.cluster_id, expected.cluster_id, "{failure_context}");
}

/// Asserts that `current.delta` and `current.deletion_count` report every topic change since `last_seen_metadata`, the last
/// snapshot that a reactor processed.
fn assert_delta_is_complete(
    last_seen_metadata: &Metadata,
    current_metadata: &Metadata,
    context: &str,
) {
    let has_deletion = last_seen_metadata
        .topics_by_id
        .keys()
        .any(|id| !current_metadata.topics_by_id.contains_key(id));
    assert!(
        !has_deletion || current_metadata.deletion_count > last_seen_metadata.deletion_count,
        "{context}"
    );
    if !current_metadata.delta.is_applicable_to(&last_seen_metadata.image) {
        return;
    }
    for id in last_seen_metadata.topics_by_id.keys().chain(current_metadata.topics_by_id.keys()) {
        let old_topic = last_seen_metadata.find_topic_by_id(*id);
        let new_topic = current_metadata.find_topic_by_id(*id);
        assert_eq!(
            current_metadata.delta.contains_topic(*id),
            old_topic != new_topic,
            "{context}, topic {id}"
        );
    }
}

fn assert_unchanged_entries_are_shared(
    previous_metadata: &Metadata,
    current_metadata: &Metadata,
    context: &str,
) {
    if previous_metadata.topic_defaults != current_metadata.topic_defaults {
        return;
    }
    let is_rebuilt = |topic: &&Arc<TopicInfo>| {
        let old_entry = previous_metadata.find_topic_by_id(topic.record.id);
        old_entry.is_some_and(|old_entry| old_entry == *topic && !Arc::ptr_eq(old_entry, topic))
    };
    assert_eq!(current_metadata.iter_topics().find(is_rebuilt), None, "{context}");
}

fn run_seed(seed: u64) {
    fastrand::seed(seed);
    let cluster_settings = [("controller.quorum.voters", "1@localhost:9093")];
    let mut settings =
        Settings::new(cluster_settings.into_iter().filter(|_| seed % 2 == 1)).unwrap();
    settings.cores = (0..CORE_COUNT).collect();
    let mut admin_config = build_admin_config(&settings);
    admin_config.generate_topic_id = || Uuid::from_u128(fastrand::u128(..));
    let controller = Controller::new(ControllerConfig::default(), Duration::ZERO);
    let mut image = MetadataImage::default();
    image.apply_batch(&MetadataBatch {
        version: 0,
        records: NODE_IDS.map(generate_broker_record).into(),
    });
    let mut metadata = Metadata::default();
    let mut reactor_metadata = Metadata::default();
    for step in 0..STEP_COUNT {
        let records = match fastrand::u32(..10) {
            0 => vec![generate_broker_record(NODE_IDS[fastrand::usize(..NODE_IDS.len())])],
            1 | 2 => Vec::from_iter(generate_leader_change(&image)),
            _ => {
                decide(
                    &image,
                    generate_command(&image),
                    &admin_config,
                    ControllerMode::Cluster(&controller),
                )
                .0
            }
        };
        assert!(image.apply_batch(&MetadataBatch { version: image.version, records }));
        match fastrand::u32(..10) {
            // Simulates a publisher that skips `image.version`.
            0..3 => continue,
            // Simulates a Raft snapshot install, which reallocates all of `image`.
            3 => image = postcard::from_bytes(&postcard::to_vec(&image).unwrap()).unwrap(),
            _ => {}
        }
        let apply_current_image =
            |base: &Metadata| base.apply_image(image.clone().into(), &settings).unwrap();
        let next_metadata = apply_current_image(&metadata);
        let context = format!("seed {seed}, step {step}");
        assert_same_contents(&next_metadata, &apply_current_image(&Metadata::default()), &context);
        assert_unchanged_entries_are_shared(&metadata, &next_metadata, &context);
        metadata = next_metadata;
        // Simulates a reactor that skips one snapshot in four.
        if fastrand::u32(..4) > 0 {
            assert_delta_is_complete(&reactor_metadata, &metadata, &context);
            reactor_metadata = metadata.clone();
        }
    }
}

#[test]
fn metadata_built_by_deltas_equals_metadata_built_from_scratch() {
    (0..SEED_COUNT).for_each(run_seed);
}
