//! Consumer group workloads: offset commits at the maximum rate, and the time from a new group's
//! first connection to its first record. Each group has one member and uses the classic protocol.

use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::unistd::Pid;
use serde::Serialize;
use uringlog_client::{
    ClientConfig, ClusterClient, CoordinatorType, EARLIEST_TIMESTAMP, RetryPolicy,
    check_error_code, find_coordinator, list_leader_offsets,
};
use uringlog_wire::messages::*;
use uringlog_wire::protocol::StrBytes;
use uringlog_wire::{Address, Client, to_str_bytes};

use crate::cluster::RETRY_BACKOFF;
use crate::meter::UsageMeter;
use crate::startup::produce_first_record;
use crate::{ClusterAdmin, Error, LatencyHistogram, LocalBroker};

/// The retry policy for the first Produce and the group joins, which a new broker rejects until it
/// has created and loaded the topic and `__consumer_offsets`.
const RETRY_POLICY: RetryPolicy =
    RetryPolicy { timeout: Duration::from_secs(60), backoff: RETRY_BACKOFF };
const SESSION_TIMEOUT_MS: i32 = 1_800_000;
const OFFSET_COMMIT_VERSION: i16 = 8;

/// The cluster under test, and the one-partition topic that all groups subscribe to.
struct GroupTarget {
    config: ClientConfig,
    topic_name: String,
}

impl GroupTarget {
    fn build_topic_name(&self) -> TopicName {
        to_str_bytes(&self.topic_name).into()
    }

    /// Returns `client` if it is connected to `address`, and otherwise a new connection.
    fn reuse_or_connect(&self, client: Client, address: &Address) -> Result<Client, Error> {
        Ok(if client.address() == address { client } else { self.config.connect(address)? })
    }

    fn find_leader(&self) -> Result<Address, Error> {
        let mut cluster = ClusterClient::new(self.config.clone());
        let leader_id =
            cluster.fetch_leaders(&self.topic_name, false)?.first().copied().unwrap_or(-1);
        Ok(cluster.get_node_client(leader_id)?.address().clone())
    }
}

struct GroupMember {
    client: Client,
    /// The last OffsetCommit request sent. `send_commit` increments its offset and resends the
    /// request.
    commit_request: OffsetCommitRequest,
    /// The correlation id of the commit in flight.
    correlation_id: i32,
}

impl GroupMember {
    /// Connects to `address`, and joins `group_id` with FindCoordinator, JoinGroup and SyncGroup
    /// requests.
    fn join_group(
        target: &GroupTarget,
        address: &Address,
        group_id: String,
    ) -> Result<Self, Error> {
        let mut client = target.config.connect(address)?;
        let coordinator_address = find_coordinator(&mut client, CoordinatorType::Group, &group_id)?;
        let mut client = target.reuse_or_connect(client, &coordinator_address)?;
        let group_id = StrBytes::from_string(group_id);
        let topic_name = target.topic_name.as_bytes();
        let subscription =
            [&[0, 0, 0, 0, 0, 1, 0, topic_name.len() as u8], topic_name, &[0xff; 4]].concat();
        let protocol = join_group_request::JoinGroupRequestProtocol::default()
            .with_name("range".into())
            .with_metadata(subscription.into());
        let mut join_request = JoinGroupRequest::default()
            .with_group_id(group_id.into())
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        join_request.session_timeout_ms = SESSION_TIMEOUT_MS;
        join_request.rebalance_timeout_ms = SESSION_TIMEOUT_MS;
        join_request.member_id = client.call_with_version(&join_request, 5)?.member_id;
        let join_response = client.call_with_version(&join_request, 5)?;
        check_error_code("JoinGroup", join_response.error_code, None)?;
        let sync_request = SyncGroupRequest::default()
            .with_group_id(join_request.group_id)
            .with_member_id(join_response.member_id)
            .with_generation_id(join_response.generation_id);
        check_error_code(
            "SyncGroup",
            client.call_with_version(&sync_request, 3)?.error_code,
            None,
        )?;
        let partitions = vec![offset_commit_request::OffsetCommitRequestPartition::default()];
        let topics = vec![
            offset_commit_request::OffsetCommitRequestTopic::default()
                .with_name(target.build_topic_name())
                .with_partitions(partitions),
        ];
        let commit_request = OffsetCommitRequest::default()
            .with_group_id(sync_request.group_id)
            .with_member_id(sync_request.member_id)
            .with_topics(topics);
        Ok(Self {
            client,
            commit_request: commit_request
                .with_generation_id_or_member_epoch(sync_request.generation_id),
            correlation_id: 0,
        })
    }

    fn fetch_committed_offset(&mut self) -> Result<i64, Error> {
        let request_topic = offset_fetch_request::OffsetFetchRequestTopic::default()
            .with_name(self.commit_request.topics[0].name.clone())
            .with_partition_indexes(vec![0]);
        let response = self.client.call_with_version(
            &OffsetFetchRequest::default()
                .with_group_id(self.commit_request.group_id.clone())
                .with_topics(Some(vec![request_topic])),
            7,
        )?;
        check_error_code("OffsetFetch", response.error_code, None)?;
        Ok(response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .next()
            .map_or(-1, |partition| partition.committed_offset))
    }

    fn commit_offset_mut(&mut self) -> &mut i64 {
        &mut self.commit_request.topics[0].partitions[0].committed_offset
    }

    fn send_commit(&mut self) -> Result<(), Error> {
        *self.commit_offset_mut() += 1;
        self.correlation_id =
            self.client.send_request(&self.commit_request, OFFSET_COMMIT_VERSION)?;
        Ok(())
    }

    fn receive_commit_response(&mut self) -> Result<(), Error> {
        let topics = self
            .client
            .receive_response::<OffsetCommitRequest>(OFFSET_COMMIT_VERSION, self.correlation_id)?
            .topics;
        let first_partition = topics.iter().flat_map(|topic| &topic.partitions).next();
        let error_code = first_partition.map_or(-1, |partition| partition.error_code);
        Ok(check_error_code("OffsetCommit", error_code, None)?)
    }

    fn leave_group(&mut self) -> Result<(), Error> {
        let OffsetCommitRequest { group_id, member_id, .. } = self.commit_request.clone();
        let request =
            LeaveGroupRequest::default().with_group_id(group_id).with_member_id(member_id);
        let response = self.client.call_with_version(&request, 2)?;
        Ok(check_error_code("LeaveGroup", response.error_code, None)?)
    }

    fn read_first_record(
        &mut self,
        target: &GroupTarget,
        leader_address: &Address,
    ) -> Result<(), Error> {
        self.fetch_committed_offset()?;
        let mut leader_client = (self.client.address() != leader_address)
            .then(|| target.config.connect(leader_address))
            .transpose()?;
        let client = leader_client.as_mut().unwrap_or(&mut self.client);
        let topic_name = &*target.topic_name;
        list_leader_offsets(client, &[(topic_name, 0)], EARLIEST_TIMESTAMP, 0)?;
        let partitions =
            vec![fetch_request::FetchPartition::default().with_partition_max_bytes(1 << 20)];
        let topics = vec![
            fetch_request::FetchTopic::default()
                .with_topic(target.build_topic_name())
                .with_partitions(partitions),
        ];
        let topic_responses =
            client.call_with_version(&FetchRequest::default().with_topics(topics), 12)?.responses;
        let has_record =
            topic_responses.iter().flat_map(|topic| &topic.partitions).any(|partition| {
                partition.records.as_ref().is_some_and(|record_bytes| !record_bytes.is_empty())
            });
        has_record.then_some(()).ok_or_else(|| {
            Error::RequestRejected(format!("a fetch from {topic_name} returned no record"))
        })
    }
}

/// The offset commit throughput in one measurement window.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CommitThroughput {
    /// Acknowledged commits per second, over all groups.
    pub per_s: f64,
    /// The broker's CPU usage in cores, including the kernel's writeback. `None` for an external
    /// cluster.
    pub broker_cpu: Option<f64>,
    /// The generator's CPU usage in cores.
    pub generator_cpu: f64,
}

/// Long-lived consumer groups on one cluster, and their topic.
pub struct ConsumerGroups<'a> {
    target: GroupTarget,
    /// The broker processes, or `None` for an external cluster.
    broker: Option<&'a LocalBroker>,
    leader_address: Address,
    members: Vec<GroupMember>,
    /// The number of groups created, which is the unique suffix of the next group id.
    created_group_count: usize,
}

impl<'a> ConsumerGroups<'a> {
    /// Selects a new topic name on the cluster of `config`, without connecting.
    pub fn new(config: ClientConfig, broker: Option<&'a LocalBroker>) -> Self {
        let topic_name = format!("uringlog-bench-{:016x}", fastrand::u64(..));
        Self {
            leader_address: config.bootstrap_servers[0].clone(),
            target: GroupTarget { config, topic_name },
            broker,
            members: Vec::new(),
            created_group_count: 0,
        }
    }

    /// Returns the name of the topic, which is also the prefix of each group id.
    pub fn topic_name(&self) -> &str {
        &self.target.topic_name
    }

    fn build_group_id(&self, group_index: usize) -> String {
        format!("{}-g{group_index}", self.target.topic_name)
    }

    fn join_new_group(&mut self) -> Result<GroupMember, Error> {
        let group_id = self.build_group_id(self.created_group_count);
        self.created_group_count += 1;
        RETRY_POLICY.run_with_retries(Error::is_rejection, || {
            GroupMember::join_group(&self.target, &self.leader_address, group_id.clone())
        })
    }

    /// Creates the topic with one record.
    pub fn create_topic(&mut self) -> Result<(), Error> {
        let target = &self.target;
        let template = create_topics_request::CreatableTopic::default()
            .with_num_partitions(1)
            .with_replication_factor(-1);
        ClusterAdmin::new(target.config.clone())
            .create_from_template(std::slice::from_ref(&target.topic_name), &template)?;
        self.leader_address =
            RETRY_POLICY.run_with_retries(Error::is_rejection, || target.find_leader())?;
        produce_first_record(
            &mut target.config.connect(&self.leader_address)?,
            &target.topic_name,
            RETRY_POLICY,
        )
    }

    /// Joins `group_count` more long-lived groups. The joins are concurrent, because a cluster's
    /// `group.initial.rebalance.delay.ms` blocks each of them.
    pub fn join_groups(&mut self, group_count: usize) -> Result<(), Error> {
        let first_group_index = self.created_group_count;
        self.created_group_count += group_count;
        let group_ids = Vec::from_iter(
            (first_group_index..self.created_group_count).map(|index| self.build_group_id(index)),
        );
        let Self { target, leader_address, members, .. } = self;
        let join_group = |group_id: &String| {
            RETRY_POLICY.run_with_retries(Error::is_rejection, || {
                GroupMember::join_group(target, leader_address, group_id.clone())
            })
        };
        let results = std::thread::scope(|scope| {
            let handles = Vec::from_iter(
                group_ids.iter().map(|group_id| scope.spawn(|| join_group(group_id))),
            );
            Vec::from_iter(
                handles.into_iter().map(|handle| handle.join().expect("a join does not panic")),
            )
        });
        let mut outcome = Ok(());
        for result in results {
            outcome = outcome.and(result.map(|member| members.push(member)));
        }
        outcome
    }

    /// Leaves and deletes all groups, and deletes the topic.
    pub fn delete_groups_and_topic(mut self) -> Result<(), Error> {
        let leave_result = self.members.iter_mut().try_for_each(GroupMember::leave_group);
        let cluster_admin = ClusterAdmin::new(self.target.config.clone());
        let group_ids =
            Vec::from_iter((0..self.created_group_count).map(|index| self.build_group_id(index)));
        cluster_admin.delete_groups(group_ids.iter().map(String::as_str));
        cluster_admin.delete_topics(&[self.target.topic_name]).and(leave_result)
    }

    /// Commits offsets from `group_count` groups for `window_duration`, with one request in flight per
    /// group.
    ///
    /// Fails if a group's final committed offset differs from its last acknowledged commit.
    pub fn measure_commit_throughput(
        &mut self,
        group_count: usize,
        window_duration: Duration,
    ) -> Result<CommitThroughput, Error> {
        let members = &mut self.members[..group_count];
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(std::io::Error::from)?;
        let usage_meter = UsageMeter::start(vec![Pid::this()], self.broker)?;
        let start_time = Instant::now();
        for (group_index, member) in (0..).zip(members.iter_mut()) {
            epoll
                .add(&member.client, EpollEvent::new(EpollFlags::EPOLLIN, group_index))
                .map_err(std::io::Error::from)?;
            member.send_commit()?;
        }
        let mut events = [EpollEvent::empty(); 256];
        let mut ack_count = 0_u32;
        while start_time.elapsed() < window_duration {
            let ready_event_count = epoll.wait(&mut events, 100_u8).or_else(|errno| {
                if errno == nix::errno::Errno::EINTR { Ok(0) } else { Err(errno) }
            });
            for event in &events[..ready_event_count.map_err(std::io::Error::from)?] {
                let member = &mut members[event.data() as usize];
                member.receive_commit_response().and_then(|()| member.send_commit())?;
                ack_count += 1;
            }
        }
        let usage = usage_meter.stop()?;
        members.iter_mut().try_for_each(GroupMember::receive_commit_response)?;
        for member in members {
            if member.fetch_committed_offset()? != *member.commit_offset_mut() {
                return Err(Error::BrokerFailed(format!(
                    "group {} lost its last acknowledged commit",
                    *member.commit_request.group_id
                )));
            }
        }
        Ok(CommitThroughput {
            per_s: f64::from(ack_count) / usage.elapsed_s,
            broker_cpu: usage.compute_broker_cpu_usage(),
            generator_cpu: usage.generator_cpu_s / usage.elapsed_s,
        })
    }

    /// Measures the time from connecting to the first record, for `group_count` new groups in sequence.
    /// Starts no further group after `max_duration`, since a cluster may delay each join by seconds.
    pub fn measure_time_to_first_record(
        &mut self,
        group_count: usize,
        max_duration: Duration,
    ) -> Result<LatencyHistogram, Error> {
        let mut histogram = LatencyHistogram::default();
        let first_start_time = Instant::now();
        for _ in 0..group_count {
            let start_time = Instant::now();
            let mut member = self.join_new_group()?;
            member.read_first_record(&self.target, &self.leader_address)?;
            histogram.record(start_time.elapsed().as_nanos() as u64);
            member.leave_group()?;
            if first_start_time.elapsed() >= max_duration {
                break;
            }
        }
        Ok(histogram)
    }
}
