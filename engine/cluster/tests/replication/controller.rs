//! Scenario tests of the controller's broker registration, leader election and replica placement.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uringlog_cluster::admin::ApiError;
use uringlog_cluster::controller::{
    BrokerHeartbeat, Controller, ControllerConfig, LogReport, MetadataDelta, PartitionReport,
    ReplicaPlacer, build_topic_records, plan_unclean_election,
};
use uringlog_cluster::image::{
    Incarnation, MetadataImage, MetadataRecord, NodeId, PartitionRegistration,
};
use uringlog_storage::Offset;
use uringlog_storage::raw::{LeaderEpoch, PartitionId, TopicId, TopicRecord};
use uringlog_wire::ResponseError;

use crate::node::build_registration;

const PARTITION_ID: PartitionId = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };

struct TestCluster {
    controller: Controller,
    image: MetadataImage,
    now: Duration,
    heartbeats: Vec<BrokerHeartbeat>,
}

impl TestCluster {
    fn new(racks: &[Option<&str>]) -> Self {
        let build_heartbeat = |(id, rack): (i32, &Option<&str>)| BrokerHeartbeat {
            node: NodeId(id),
            registration: build_registration(
                Incarnation { directory_id: 0, start_number: 0 },
                *rack,
            ),
            intact_replicas: Some(BTreeSet::from([PARTITION_ID]).into()),
            previous_incarnation: None,
            image_version: 0,
            is_shutting_down: false,
            reports: Vec::new(),
        };
        let mut cluster = Self {
            controller: Controller::new(ControllerConfig::default(), Duration::ZERO),
            image: MetadataImage::default(),
            now: Duration::ZERO,
            heartbeats: (0..).zip(racks).map(build_heartbeat).collect(),
        };
        cluster.run_heartbeats(&Vec::from_iter(0..racks.len()));
        cluster
    }

    /// Creates three nodes and one partition that is replicated on all three and led by node 0.
    fn with_topic(has_synced_acks: bool) -> Self {
        let mut cluster = Self::new(&[None; 3]);
        let settings = [("sync.before.ack".into(), has_synced_acks.to_string())].into();
        let record = TopicRecord {
            id: PARTITION_ID.topic,
            name: "t".into(),
            partition_count: 1,
            initial_unclean_start_count: 0,
            settings,
        };
        cluster.apply_change(|_, delta| {
            delta.append_records(build_topic_records(
                record,
                vec![vec![NodeId(0), NodeId(1), NodeId(2)]],
            ))
        });
        (0..3).for_each(|node| cluster.report_log_end(node, 0));
        cluster.run_heartbeats(&[0, 1, 2]);
        cluster
    }

    fn apply_change<R>(
        &mut self,
        modify_delta: impl FnOnce(&Controller, &mut MetadataDelta) -> R,
    ) -> R {
        let mut delta = MetadataDelta::new(self.image.clone().into());
        let result = modify_delta(&self.controller, &mut delta);
        self.controller.generate_records(self.now, &mut delta);
        delta.into_batch().iter().for_each(|batch| assert!(self.image.apply_batch(batch)));
        result
    }

    /// Advances the clock by 4 s, during which only `live_node_indexes` send heartbeats.
    fn run_heartbeats(&mut self, live_node_indexes: &[usize]) {
        for _ in 0..20 {
            self.now += Duration::from_millis(200);
            self.controller.handle_tick(self.now, true);
            live_node_indexes.iter().for_each(|node| {
                self.controller.handle_heartbeat(self.now, self.heartbeats[*node].clone())
            });
            self.apply_change(|_, _| {});
        }
    }

    fn get_partition_state(&self) -> &PartitionRegistration {
        self.image.get_partition(PARTITION_ID).unwrap()
    }

    fn get_leader(&self) -> Option<i32> {
        self.get_partition_state().leader.map(|node| node.0)
    }

    /// Makes `node_index` report a log that ends at `end_offset`, with leader epoch 0 and committed
    /// offset 0.
    fn report_log_end(&mut self, node_index: usize, end_offset: i64) {
        let epoch_starts: &[_] = if end_offset > 0 { &[(0, 0)] } else { &[] };
        self.report_log(node_index, epoch_starts, 0, end_offset);
    }

    fn report_log(
        &mut self,
        node_index: usize,
        epoch_starts: &[(i32, i64)],
        committed_offset: i64,
        end_offset: i64,
    ) {
        let log_report = LogReport {
            start_offset: Offset(0),
            end_offset: Offset(end_offset),
            committed_offset: Offset(committed_offset),
            epoch_starts: epoch_starts
                .iter()
                .map(|(epoch, start_offset)| (LeaderEpoch(*epoch), Offset(*start_offset)))
                .collect(),
        };
        self.heartbeats[node_index].reports = vec![(
            PARTITION_ID,
            PartitionReport::LogState(self.get_partition_state().leader_epoch, Some(log_report)),
        )];
    }

    fn restart_node(&mut self, node_index: usize) {
        let heartbeat = &mut self.heartbeats[node_index];
        heartbeat.previous_incarnation = Some(heartbeat.registration.incarnation);
        heartbeat.registration.incarnation.start_number += 1;
    }

    fn crash_node(&mut self, node_index: usize) {
        self.restart_node(node_index);
        self.heartbeats[node_index].registration.unclean_start_count += 1;
    }

    /// Expires the broker sessions of node 2, node 1 and node 0 (the leader), in that order.
    fn fence_all_nodes(&mut self) {
        [&[0, 1][..], &[0], &[]]
            .into_iter()
            .for_each(|live_node_indexes| self.run_heartbeats(live_node_indexes));
        assert_eq!(
            (self.get_leader(), &self.get_partition_state().eligible_replicas[..]),
            (None, &[NodeId(1), NodeId(0)][..])
        );
    }
}

#[test]
fn ineligible_replica_leads_only_after_unclean_election() {
    let mut cluster = TestCluster::with_topic(true);
    cluster.fence_all_nodes();
    cluster.report_log_end(2, 5);
    cluster.run_heartbeats(&[2]);
    assert_eq!(cluster.get_leader(), None);
    assert_eq!(
        cluster.apply_change(|controller, delta| {
            plan_unclean_election(delta.image(), PARTITION_ID, Some(controller))
                .map(|records| delta.append_records(records))
        }),
        Ok(())
    );
    assert_eq!(
        (cluster.get_leader(), cluster.get_partition_state().eligible_replicas.len()),
        (Some(2), 0)
    );
    assert_eq!(
        cluster.image.get_election_history(PARTITION_ID).unclean_epoch,
        Some(cluster.get_partition_state().leader_epoch)
    );
}

#[test]
fn restarted_replica_stays_eligible_only_with_clean_intact_log() {
    for (has_crashed, is_intact, expected_leader) in
        [(false, true, Some(1)), (true, true, None), (false, false, None)]
    {
        let mut cluster = TestCluster::with_topic(true);
        cluster.fence_all_nodes();
        if has_crashed {
            cluster.crash_node(1)
        } else {
            cluster.restart_node(1)
        }
        cluster.heartbeats[1].intact_replicas =
            Some(BTreeSet::from_iter(is_intact.then_some(PARTITION_ID)).into());
        cluster.run_heartbeats(&[1]);
        cluster.report_log_end(1, 5);
        cluster.run_heartbeats(&[1]);
        assert_eq!(cluster.get_leader(), expected_leader);
    }
}

#[test]
fn backup_older_than_registered_incarnation_is_not_eligible() {
    let mut cluster = TestCluster::with_topic(true);
    cluster.fence_all_nodes();
    cluster.restart_node(1);
    cluster.heartbeats[1].previous_incarnation = None;
    cluster.run_heartbeats(&[1]);
    assert_eq!(
        (cluster.get_leader(), &cluster.get_partition_state().last_known_elr[..]),
        (None, &[NodeId(1)][..])
    );
}

#[test]
fn crashed_majority_elects_longest_log_only_with_synced_acks() {
    for (has_synced_acks, expected_leader) in [(true, Some(1)), (false, None)] {
        let mut cluster = TestCluster::with_topic(has_synced_acks);
        (0..3).for_each(|node| cluster.crash_node(node));
        cluster.run_heartbeats(&[0, 1]);
        cluster.report_log_end(0, 7);
        cluster.report_log_end(1, 9);
        cluster.run_heartbeats(&[0, 1]);
        assert_eq!(cluster.get_leader(), expected_leader);
    }
}

#[test]
fn replica_that_restarts_before_its_peers_are_fenced_remains_a_candidate() {
    let mut cluster = TestCluster::with_topic(true);
    (0..3).for_each(|node| cluster.crash_node(node));
    cluster.controller = Controller::new(ControllerConfig::default(), cluster.now);
    cluster.run_heartbeats(&[0]);
    cluster.run_heartbeats(&[0, 1]);
    cluster.report_log_end(0, 9);
    cluster.report_log_end(1, 7);
    cluster.run_heartbeats(&[0, 1]);
    assert_eq!(cluster.get_leader(), Some(0));
}

#[test]
fn fully_trimmed_log_with_higher_end_offset_is_elected() {
    let mut cluster = TestCluster::with_topic(true);
    cluster.fence_all_nodes();
    (0..2).for_each(|node| cluster.crash_node(node));
    cluster.run_heartbeats(&[0, 1]);
    cluster.report_log_end(0, 50);
    cluster.report_log(1, &[], 100, 100);
    cluster.run_heartbeats(&[0, 1]);
    assert_eq!(cluster.get_leader(), Some(1));
}

#[test]
fn election_prefers_committed_records_to_later_epoch() {
    // `diverged_node` is either node 2, which is not an election candidate, or node 0, a candidate
    // whose data directory was restored from a backup.
    for (diverged_node, committed_offset) in [(2, 0), (0, 9)] {
        let mut cluster = TestCluster::with_topic(true);
        cluster.fence_all_nodes();
        (0..3).for_each(|node| cluster.crash_node(node));
        cluster.run_heartbeats(&[0, 1, 2]);
        cluster.report_log_end(0, 5);
        cluster.report_log(1, &[(0, 0)], committed_offset, 9);
        cluster.report_log_end(2, 5);
        cluster.report_log(diverged_node, &[(0, 0), (1, 5)], 0, 20);
        cluster.run_heartbeats(&[0, 1, 2]);
        assert_eq!(cluster.get_leader(), Some(1));
    }
}

#[test]
fn incomplete_leader_is_replaced_only_on_candidate_report() {
    for (is_in_sync, expected_leader) in [(true, Some(1)), (false, Some(0))] {
        let mut cluster = TestCluster::with_topic(true);
        cluster.run_heartbeats(if is_in_sync { &[0, 1, 2] } else { &[0, 1] });
        cluster.heartbeats[2].reports = vec![(
            PARTITION_ID,
            PartitionReport::LeaderIncomplete(cluster.get_partition_state().leader_epoch),
        )];
        cluster.run_heartbeats(&[0, 1, 2]);
        assert_eq!(cluster.get_leader(), expected_leader);
    }
}

#[test]
fn without_synced_acks_the_longest_of_the_last_known_logs_is_elected() {
    let mut cluster = TestCluster::with_topic(false);
    cluster.fence_all_nodes();
    (0..2).for_each(|node| cluster.crash_node(node));
    cluster.run_heartbeats(&[0, 1]);
    cluster.report_log_end(0, 7);
    cluster.run_heartbeats(&[0, 1]);
    assert_eq!(cluster.get_leader(), None);
    cluster.report_log_end(1, 9);
    cluster.run_heartbeats(&[0, 1]);
    assert_eq!(cluster.get_leader(), Some(1));
}

#[test]
fn second_process_with_a_live_id_is_not_registered() {
    let mut cluster = TestCluster::with_topic(true);
    cluster.heartbeats.push(BrokerHeartbeat {
        registration: build_registration(Incarnation { directory_id: 7, start_number: 9 }, None),
        ..cluster.heartbeats[0].clone()
    });
    cluster.run_heartbeats(&[0, 1, 2, 3]);
    assert_eq!(cluster.get_leader(), Some(0));
    assert!(
        cluster.image.is_registered(NodeId(0), Incarnation { directory_id: 0, start_number: 0 })
    );
}

#[test]
fn leaders_are_balanced_and_replicas_span_racks() {
    let cluster = TestCluster::new(&["a", "a", "b", "b", "c", "c"].map(Some));
    let assignments = ReplicaPlacer::new(&cluster.image, 3).unwrap().assign_replicas(60);
    assert!(
        assignments.iter().all(|replicas| BTreeSet::from_iter(
            replicas.iter().map(|node| node.0 / 2)
        )
        .len()
            == 3)
    );
    for node in (0..6).map(NodeId) {
        assert_eq!(assignments.iter().filter(|replicas| replicas[0] == node).count(), 10);
        assert!(
            (25..=35)
                .contains(&assignments.iter().filter(|replicas| replicas.contains(&node)).count())
        );
    }
    let error = ReplicaPlacer::new(&cluster.image, 7).err().unwrap();
    assert_eq!(ApiError::from(error).code, ResponseError::InvalidReplicationFactor);
}

#[test]
fn replica_with_changed_disk_id_loses_election_to_eligible_replica() {
    let mut cluster = TestCluster::with_topic(true);
    cluster.fence_all_nodes();
    cluster.heartbeats[0].registration.incarnation.directory_id = 7;
    cluster.run_heartbeats(&[0]);
    assert_eq!(cluster.get_leader(), None);
    cluster.run_heartbeats(&[0, 1]);
    assert_eq!(cluster.get_leader(), Some(1));
}

#[test]
fn election_uses_sync_setting_in_effect_before_crash() {
    let build_sync_settings = |is_enabled: bool| {
        BTreeMap::from([("sync.before.ack".to_string(), is_enabled.to_string())])
    };
    type SyncSetter<'a> = &'a dyn Fn(&mut TestCluster, bool);
    let sync_setters: [SyncSetter<'_>; 3] = [
        &|cluster, is_enabled| {
            cluster.apply_change(|_, delta| {
                delta.append_record(MetadataRecord::DynamicConfig(
                    None,
                    build_sync_settings(is_enabled),
                ))
            })
        },
        &|cluster, is_enabled| {
            let record = TopicRecord {
                settings: build_sync_settings(is_enabled),
                ..cluster.image.topics[&PARTITION_ID.topic].record.clone()
            };
            cluster.apply_change(|_, delta| {
                delta.append_records(build_topic_records(record, Vec::new()))
            });
        },
        &|cluster, is_enabled| {
            for node in 0..3 {
                cluster.heartbeats[node].registration.replication_settings =
                    build_sync_settings(is_enabled);
                cluster.restart_node(node);
            }
        },
    ];
    for (setter_index, set_sync_before_ack) in sync_setters.into_iter().enumerate() {
        let mut cluster = TestCluster::with_topic(true);
        let record = TopicRecord {
            settings: BTreeMap::new(),
            ..cluster.image.topics[&PARTITION_ID.topic].record.clone()
        };
        cluster
            .apply_change(|_, delta| delta.append_records(build_topic_records(record, Vec::new())));
        set_sync_before_ack(&mut cluster, false);
        cluster.run_heartbeats(&[0, 1, 2]);
        // If `setter_index` is 0 or 1, `sync.before.ack` is enabled after the nodes are fenced. If
        // it is 2, the nodes are still live.
        if setter_index < 2 {
            cluster.run_heartbeats(&[]);
        }
        set_sync_before_ack(&mut cluster, true);
        (0..3).for_each(|node| cluster.crash_node(node));
        cluster.run_heartbeats(&[0, 1, 2]);
        // Two of three log reports would elect a leader if `sync.before.ack` had been true before
        // the crash.
        (0..2).for_each(|node| cluster.report_log_end(node, 5));
        cluster.run_heartbeats(&[0, 1, 2]);
        assert_eq!(cluster.get_leader(), None, "setter {setter_index}");
    }
}
