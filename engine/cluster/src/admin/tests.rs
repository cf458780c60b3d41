//! Tests of [`decide`]. Unless its name specifies a mode, each test runs in both standalone and
//! cluster mode, so that the two modes cannot diverge.

use std::collections::BTreeMap;
use std::time::Duration;

use uringlog_storage::raw::{LeaderEpoch, PartitionId, ProducerId, TopicId, TopicRecord};
use uringlog_wire::Address;
use uringlog_wire::ResponseError::{self, *};
use uuid::Uuid;

use super::access::ENTRY_COUNT_MAX;
use super::*;
use crate::access::{
    AccessRecord, AccessUpdate, Acl, AclFilter, FILTER_ANY, Operation, PatternType, Permission,
    ResourceType,
};
use crate::controller::{Controller, ControllerConfig, MetadataDelta};
use crate::image::{
    BrokerMetadata, BrokerRegistration, BrokerState, Incarnation, MetadataBatch, MetadataImage,
    MetadataRecord, NodeId, PartitionRegistration,
};
use crate::topics::OFFSETS_TOPIC;

const LOCAL_NODE: NodeId = NodeId(1);
const UNCLEAN_START_COUNT: i32 = 4;

struct AdminFixture {
    image: MetadataImage,
    config: AdminConfig,
    reservations: TopicReservations,
    /// The cluster controller, or `None` in standalone mode.
    controller: Option<Controller>,
}

impl AdminFixture {
    fn new_standalone() -> Self {
        let config = AdminConfig {
            default_partition_count: 2,
            partitions_max: 10,
            offsets_replication_factor: None,
            transactions_replication_factor: None,
            topic_defaults: BTreeMap::new(),
            volatile_directory: None,
            broker_setting_names: vec!["num.partitions"],
            validate_broker_settings: |_| Ok(()),
            generate_topic_id: Uuid::new_v4,
        };
        let mut fixture = Self {
            image: MetadataImage::default(),
            config,
            reservations: TopicReservations::default(),
            controller: None,
        };
        fixture.register_broker(LOCAL_NODE);
        fixture
    }

    fn new_cluster(node_count: i32) -> Self {
        let controller = Controller::new(ControllerConfig::default(), Duration::ZERO);
        let mut fixture = Self { controller: Some(controller), ..Self::new_standalone() };
        (2..=node_count).for_each(|node_id| fixture.register_broker(NodeId(node_id)));
        fixture
    }

    fn new_both_modes() -> [Self; 2] {
        [Self::new_standalone(), Self::new_cluster(3)]
    }

    fn register_broker(&mut self, node: NodeId) {
        let registration = BrokerRegistration {
            incarnation: Incarnation { directory_id: 0, start_number: 0 },
            unclean_start_count: 0,
            addresses: BTreeMap::new(),
            peer_address: Address { host: "localhost".into(), port: 9093 },
            rack: None,
            core_count: 1,
            replication_settings: BTreeMap::new(),
        };
        self.apply_records(vec![MetadataRecord::Broker(
            node,
            BrokerMetadata { registration, state: BrokerState::Live },
        )]);
    }

    fn apply_records(&mut self, records: Vec<MetadataRecord>) {
        assert!(self.image.apply_batch(&MetadataBatch { version: self.image.version, records }));
    }

    fn plan_admin_command(&self, command: AdminCommand) -> (Vec<MetadataRecord>, CommandResult) {
        let mode = match &self.controller {
            Some(controller) => ControllerMode::Cluster(controller),
            None => ControllerMode::Standalone {
                node: LOCAL_NODE,
                unclean_start_count: UNCLEAN_START_COUNT,
                reservations: &self.reservations,
            },
        };
        decide(&self.image, command, &self.config, mode)
    }

    /// Validates `command` and applies its records. Returns the number of records, or the error
    /// code.
    fn execute_command(&mut self, command: AdminCommand) -> Result<usize, ResponseError> {
        let (records, result) = self.plan_admin_command(command);
        let record_count = records.len();
        assert!(result.is_ok() || record_count == 0, "{result:?} came with {record_count} records");
        self.apply_records(records);
        result.map(|_| record_count).map_err(|error| error.code)
    }

    /// Creates a topic, and makes each partition's preferred replica its leader.
    fn create_topic(&mut self, new_topic: NewTopic) -> TopicId {
        let topic_name = new_topic.name.clone();
        self.execute_command(AdminCommand::CreateTopic(new_topic)).unwrap();
        let topic = self.image.find_topic_by_name(&topic_name).unwrap().clone();
        for (index, partition) in (0..).zip(&topic.partitions) {
            let partition = PartitionRegistration {
                leader: Some(partition.replicas[0]),
                leader_epoch: LeaderEpoch(0),
                isr: partition.replicas.clone(),
                ..partition.clone()
            };
            self.apply_records(vec![MetadataRecord::Partition(
                PartitionId { topic: topic.record.id, index },
                partition,
            )]);
        }
        topic.record.id
    }

    fn get_topic_record(&self, topic_id: TopicId) -> &TopicRecord {
        &self.image.topics[&topic_id].record
    }
}

fn build_new_topic(topic_name: &str, settings: &[(&str, &str)]) -> NewTopic {
    let settings =
        settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    NewTopic { name: topic_name.into(), settings, ..NewTopic::default() }
}

fn build_offsets_topic() -> NewTopic {
    NewTopic {
        is_internal: true,
        ..build_new_topic(OFFSETS_TOPIC, &[("cleanup.policy", "compact")])
    }
}

fn build_edit(setting_name: &str, operation: ConfigOperation) -> ConfigEdit {
    ConfigEdit { operations: [(setting_name.into(), operation)].into(), ..ConfigEdit::default() }
}

fn build_set_edit(setting_name: &str, value: &str) -> ConfigEdit {
    build_edit(setting_name, ConfigOperation::Set(value.into()))
}

fn build_create_partitions(
    topic: TopicId,
    partition_count: u32,
    assignments: Option<Vec<Vec<NodeId>>>,
) -> AdminCommand {
    AdminCommand::CreatePartitions { topic, partition_count, assignments, validate_only: false }
}

fn build_acl(resource_name: String) -> Acl {
    Acl {
        resource_type: ResourceType::Topic,
        name: resource_name,
        pattern_type: PatternType::Literal,
        principal: "User:alice".into(),
        host: "*".into(),
        operation: Operation::Read,
        permission: Permission::Allow,
    }
}

#[test]
fn new_topic_gets_default_partition_count_and_up_to_three_replicas() {
    for (mut fixture, expected_factor, expected_start_count) in [
        (AdminFixture::new_standalone(), 1, UNCLEAN_START_COUNT),
        (AdminFixture::new_cluster(2), 2, 0),
        (AdminFixture::new_cluster(5), 3, 0),
    ] {
        let (records, result) =
            fixture.plan_admin_command(AdminCommand::CreateTopic(build_new_topic("orders", &[])));
        let Ok(CommandOutput::Topic(record, replication_factor)) = result else {
            panic!("{result:?}")
        };
        assert_eq!(replication_factor, expected_factor);
        assert_eq!(record.initial_unclean_start_count, expected_start_count);
        fixture.apply_records(records);
        let partitions = &fixture.image.topics[&record.id].partitions;
        assert_eq!(partitions.len(), 2);
        assert!(
            partitions
                .iter()
                .all(|partition| partition.is_new() && partition.replicas.len() == expected_factor)
        );
    }
}

#[test]
fn invalid_new_topic_is_rejected_with_kafkas_error_code() {
    let assignment_error = Some(ApiError::from(InvalidReplicaAssignment));
    for mut fixture in AdminFixture::new_both_modes() {
        fixture.create_topic(build_new_topic("a.b", &[]));
        for (new_topic, expected_code) in [
            (build_new_topic("a.b", &[]), TopicAlreadyExists),
            (build_new_topic("a_b", &[]), InvalidTopicException),
            (build_new_topic("a b", &[]), InvalidTopicException),
            (build_new_topic(OFFSETS_TOPIC, &[]), InvalidRequest),
            (build_new_topic("c", &[("segment.bytes", "5")]), InvalidConfig),
            (NewTopic { partition_count: Some(0), ..build_new_topic("c", &[]) }, InvalidPartitions),
            (NewTopic { partition_count: Some(9), ..build_new_topic("c", &[]) }, PolicyViolation),
            (
                NewTopic { replication_factor: Some(4), ..build_new_topic("c", &[]) },
                InvalidReplicationFactor,
            ),
            (
                NewTopic {
                    assignment_error: assignment_error.clone(),
                    ..build_new_topic("c", &[])
                },
                InvalidReplicaAssignment,
            ),
            (
                NewTopic {
                    assignment_error: assignment_error.clone(),
                    ..build_new_topic("c", &[("unknown", "1")])
                },
                InvalidConfig,
            ),
        ] {
            let command = AdminCommand::CreateTopic(new_topic);
            assert_eq!(fixture.execute_command(command.clone()), Err(expected_code), "{command:?}");
        }
    }
}

#[test]
fn validate_only_command_produces_no_records() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(build_new_topic("orders", &[]));
        let build_validate_only_edit =
            |name| ConfigEdit { validate_only: true, ..build_set_edit(name, "5") };
        for command in [
            AdminCommand::CreateTopic(NewTopic {
                validate_only: true,
                ..build_new_topic("payments", &[])
            }),
            AdminCommand::CreatePartitions {
                topic,
                partition_count: 3,
                assignments: None,
                validate_only: true,
            },
            AdminCommand::ConfigureTopic(topic, build_validate_only_edit("retention.ms")),
            AdminCommand::ConfigureBroker(None, build_validate_only_edit("log.retention.ms")),
        ] {
            assert_eq!(fixture.execute_command(command.clone()), Ok(0), "{command:?}");
        }
    }
}

#[test]
fn standalone_reservation_holds_its_name_and_partitions_until_released() {
    let mut fixture = AdminFixture::new_standalone();
    let build_command = |topic_name| AdminCommand::CreateTopic(build_new_topic(topic_name, &[]));
    fixture.reservations.reserve_partitions(Some("a.b"), 9);
    assert_eq!(fixture.execute_command(build_command("a.b")), Err(TopicAlreadyExists));
    assert_eq!(fixture.execute_command(build_command("a_b")), Err(InvalidTopicException));
    assert_eq!(fixture.execute_command(build_command("c")), Err(PolicyViolation));
    fixture.reservations.release_partitions(Some("a.b"), 9);
    assert_eq!(fixture.execute_command(build_command("a.b")), Ok(3));
}

#[test]
fn partition_count_can_only_increase_within_the_limit() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(build_new_topic("orders", &[]));
        for (partition_count, expected_result) in [
            (1, Err(InvalidPartitions)),
            (2, Err(InvalidPartitions)),
            (11, Err(PolicyViolation)),
            (5, Ok(4)),
        ] {
            assert_eq!(
                fixture.execute_command(build_create_partitions(topic, partition_count, None)),
                expected_result
            );
        }
        assert_eq!(fixture.image.partition_count, 5);
    }
}

#[test]
fn stale_assignment_is_rejected_after_concurrent_create_partitions() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(NewTopic {
            replication_factor: Some(1),
            ..build_new_topic("orders", &[])
        });
        let stale_command = build_create_partitions(topic, 4, Some(vec![vec![LOCAL_NODE]; 2]));
        fixture.execute_command(build_create_partitions(topic, 3, None)).unwrap();
        assert_eq!(fixture.execute_command(stale_command), Err(InvalidReplicaAssignment));
    }
}

#[test]
fn command_on_deleted_topic_is_rejected_as_unknown() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(build_new_topic("orders", &[]));
        let partition = PartitionId { topic, index: 0 };
        assert_eq!(fixture.execute_command(AdminCommand::DeleteTopic(topic)), Ok(1));
        for command in [
            AdminCommand::DeleteTopic(topic),
            build_create_partitions(topic, 3, None),
            AdminCommand::ConfigureTopic(topic, ConfigEdit::default()),
            AdminCommand::ElectLeader { partition, is_unclean: false },
            AdminCommand::ElectLeader { partition, is_unclean: true },
            AdminCommand::ReassignPartition(partition, Some(vec![LOCAL_NODE])),
            AdminCommand::ReassignPartition(partition, None),
        ] {
            assert_eq!(
                fixture.execute_command(command.clone()),
                Err(UnknownTopicOrPartition),
                "{command:?}"
            );
        }
    }
}

#[test]
fn internal_topic_is_exempt_from_the_partition_limit_and_protected_from_clients() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic =
            fixture.create_topic(NewTopic { partition_count: Some(11), ..build_offsets_topic() });
        assert_eq!(fixture.execute_command(AdminCommand::DeleteTopic(topic)), Err(InvalidRequest));
        assert_eq!(
            fixture.execute_command(build_create_partitions(topic, 12, None)),
            Err(InvalidRequest)
        );
        let command =
            AdminCommand::ConfigureTopic(topic, build_set_edit("cleanup.policy", "delete"));
        assert_eq!(fixture.execute_command(command), Err(InvalidConfig));
    }
}

#[test]
fn unchanged_value_produces_a_record_for_a_broker_but_not_for_a_topic() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(build_new_topic("orders", &[]));
        for expected_topic_record_count in [1, 0] {
            let topic_command =
                AdminCommand::ConfigureTopic(topic, build_set_edit("retention.ms", "5"));
            assert_eq!(fixture.execute_command(topic_command), Ok(expected_topic_record_count));
            let broker_command =
                AdminCommand::ConfigureBroker(None, build_set_edit("log.retention.ms", "5"));
            assert_eq!(fixture.execute_command(broker_command), Ok(1));
        }
    }
}

#[test]
fn list_operations_start_from_the_broker_default() {
    for mut fixture in AdminFixture::new_both_modes() {
        let topic = fixture.create_topic(build_new_topic("orders", &[]));
        fixture
            .execute_command(AdminCommand::ConfigureBroker(
                None,
                build_set_edit("log.cleanup.policy", "compact"),
            ))
            .unwrap();
        for (operation, expected_value) in [
            (ConfigOperation::Append("delete, compact".into()), "compact,delete"),
            (ConfigOperation::Subtract("compact".into()), "delete"),
        ] {
            fixture
                .execute_command(AdminCommand::ConfigureTopic(
                    topic,
                    build_edit("cleanup.policy", operation),
                ))
                .unwrap();
            assert_eq!(fixture.get_topic_record(topic).settings["cleanup.policy"], expected_value);
        }
        let scalar_edit = build_edit("retention.ms", ConfigOperation::Append("5".into()));
        assert_eq!(
            fixture.execute_command(AdminCommand::ConfigureTopic(topic, scalar_edit)),
            Err(InvalidConfig)
        );
    }
}

#[test]
fn broker_edit_must_be_dynamic_and_valid_for_every_topic() {
    for mut fixture in AdminFixture::new_both_modes() {
        fixture.create_topic(build_new_topic("orders", &[("max.compaction.lag.ms", "10")]));
        for (edit, expected_result) in [
            (build_set_edit("num.partitions", "2"), Err(InvalidRequest)),
            (build_set_edit("unknown", "2"), Err(InvalidConfig)),
            (build_set_edit("log.segment.bytes", "5"), Err(InvalidConfig)),
            (build_set_edit("log.cleaner.min.compaction.lag.ms", "11"), Err(InvalidConfig)),
            (build_set_edit("leader.replication.throttled.rate", "1"), Err(InvalidConfig)),
            (build_edit("leader.replication.throttled.rate", ConfigOperation::Delete), Ok(1)),
        ] {
            assert_eq!(
                fixture.execute_command(AdminCommand::ConfigureBroker(None, edit.clone())),
                expected_result,
                "{edit:?}"
            );
        }
    }
}

#[test]
fn min_isr_cannot_be_set_for_one_node() {
    for mut fixture in AdminFixture::new_both_modes() {
        let mut configure_broker =
            |node, edit| fixture.execute_command(AdminCommand::ConfigureBroker(node, edit));
        assert_eq!(
            configure_broker(Some(LOCAL_NODE), build_set_edit("min.insync.replicas", "1")),
            Err(InvalidConfig)
        );
        assert_eq!(
            configure_broker(
                Some(LOCAL_NODE),
                build_edit("min.insync.replicas", ConfigOperation::Delete)
            ),
            Ok(1)
        );
        assert_eq!(configure_broker(None, build_set_edit("min.insync.replicas", "1")), Ok(1));
    }
}

#[test]
fn sync_setting_can_be_set_for_one_node_only_in_standalone_mode() {
    let command =
        AdminCommand::ConfigureBroker(Some(LOCAL_NODE), build_set_edit("sync.before.ack", "false"));
    assert_eq!(AdminFixture::new_standalone().execute_command(command.clone()), Ok(1));
    assert_eq!(AdminFixture::new_cluster(3).execute_command(command), Err(InvalidConfig));
}

#[test]
fn per_node_settings_constrain_a_topic_only_in_standalone_mode() {
    for (mut fixture, expected_result) in [
        (AdminFixture::new_standalone(), Err(InvalidConfig)),
        (AdminFixture::new_cluster(3), Ok(3)),
    ] {
        let edit = build_set_edit("log.cleaner.min.compaction.lag.ms", "11");
        fixture.execute_command(AdminCommand::ConfigureBroker(Some(LOCAL_NODE), edit)).unwrap();
        let new_topic = build_new_topic("orders", &[("max.compaction.lag.ms", "10")]);
        assert_eq!(fixture.execute_command(AdminCommand::CreateTopic(new_topic)), expected_result);
    }
}

#[test]
fn volatile_directory_rejects_sync_before_ack() {
    for mut fixture in AdminFixture::new_both_modes() {
        fixture.config.volatile_directory = Some("/dev/shm/data".into());
        let create_command = AdminCommand::CreateTopic(build_new_topic("orders", &[]));
        let build_broker_command =
            |value| AdminCommand::ConfigureBroker(None, build_set_edit("sync.before.ack", value));
        assert_eq!(fixture.execute_command(create_command.clone()), Err(InvalidConfig));
        assert_eq!(fixture.execute_command(build_broker_command("false")), Ok(1));
        assert_eq!(fixture.execute_command(create_command), Ok(3));
        assert_eq!(fixture.execute_command(build_broker_command("true")), Err(InvalidConfig));
    }
}

#[test]
fn partition_at_its_preferred_assignment_needs_no_election_or_reassignment() {
    for mut fixture in AdminFixture::new_both_modes() {
        let partition =
            PartitionId { topic: fixture.create_topic(build_new_topic("orders", &[])), index: 0 };
        let replicas = fixture.image.get_partition(partition).unwrap().replicas.clone();
        for is_unclean in [false, true] {
            assert_eq!(
                fixture.execute_command(AdminCommand::ElectLeader { partition, is_unclean }),
                Err(ElectionNotNeeded)
            );
        }
        assert_eq!(
            fixture.execute_command(AdminCommand::ReassignPartition(partition, Some(replicas))),
            Ok(0)
        );
        assert_eq!(
            fixture.execute_command(AdminCommand::ReassignPartition(partition, None)),
            Err(NoReassignmentInProgress)
        );
    }
}

#[test]
fn internal_topic_is_reassigned_to_nodes_that_join_later() {
    let mut fixture = AdminFixture::new_cluster(1);
    let topic = fixture.create_topic(build_offsets_topic());
    (2..=4).for_each(|id| fixture.register_broker(NodeId(id)));
    let mut delta = MetadataDelta::new(fixture.image.into());
    expand_internal_topic_replicas(&fixture.config, &mut delta);
    for partition in &delta.image().topics[&topic].partitions {
        assert_eq!(partition.replicas[0], LOCAL_NODE);
        assert_eq!(partition.adding_replicas.len(), 2);
    }
}

#[test]
fn producer_id_blocks_do_not_overlap() {
    for mut fixture in AdminFixture::new_both_modes() {
        for expected_producer_id in [0, PRODUCER_ID_BLOCK_SIZE] {
            let (records, result) = fixture.plan_admin_command(AdminCommand::AllocateProducerId);
            assert!(
                matches!(result, Ok(CommandOutput::ProducerId(ProducerId(id))) if id == expected_producer_id),
                "{result:?}"
            );
            fixture.apply_records(records);
        }
    }
}

#[test]
fn acl_matched_by_two_filters_is_removed_once() {
    let acl = build_acl("orders".into());
    let filter = AclFilter {
        resource_type: FILTER_ANY,
        name: None,
        pattern_type: FILTER_ANY,
        principal: None,
        host: None,
        operation: FILTER_ANY,
        permission: FILTER_ANY,
    };
    let remove_command = AdminCommand::ChangeAccess(AccessUpdate {
        records: Vec::new(),
        removal_filters: vec![filter; 2],
    });
    for mut fixture in AdminFixture::new_both_modes() {
        assert_eq!(fixture.execute_command(remove_command.clone()), Ok(0));
        let add_update = AccessUpdate {
            records: vec![AccessRecord::AddAcl(acl.clone())],
            ..AccessUpdate::default()
        };
        assert_eq!(fixture.execute_command(AdminCommand::ChangeAccess(add_update)), Ok(1));
        let (records, result) = fixture.plan_admin_command(remove_command.clone());
        let Ok(CommandOutput::RemovedAcls(removed_acls_by_filter)) = result else {
            panic!("{result:?}")
        };
        assert_eq!(removed_acls_by_filter, [vec![acl.clone()], Vec::new()]);
        fixture.apply_records(records);
        assert!(fixture.image.access.acls.is_empty());
    }
}

#[test]
fn acl_count_over_the_limit_is_rejected() {
    for mut fixture in AdminFixture::new_both_modes() {
        let records = (0..=ENTRY_COUNT_MAX)
            .map(|index| AccessRecord::AddAcl(build_acl(index.to_string())))
            .collect();
        let access_update = AccessUpdate { records, ..AccessUpdate::default() };
        assert_eq!(
            fixture.execute_command(AdminCommand::ChangeAccess(access_update)),
            Err(PolicyViolation)
        );
    }
}
