//! Tests of request timeouts and memory limits on a leader whose followers are suspended.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;

use uringlog_storage::batch::{BatchBuilder, BatchProducer, Codec};
use uringlog_storage::raw::ProducerId;
use uringlog_wire::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use uringlog_wire::messages::create_partitions_request::CreatePartitionsTopic;
use uringlog_wire::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use uringlog_wire::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::*;
use uringlog_wire::protocol::StrBytes;
use uringlog_wire::{Client, ResponseError, encode_request};

use crate::support::*;
use crate::test_cluster::TestCluster;

const LEADER: usize = 1;
const QUEUED_REQUEST_BYTES_MAX: u64 = 4 << 20;
const LARGE_VALUE: &[u8] = &[7; 600_000];

fn build_topic(topic_name: &'static str, replicas: &[i32]) -> CreatableTopic {
    let assignment = CreatableReplicaAssignment::default()
        .with_broker_ids(replicas.iter().copied().map(BrokerId).collect());
    CreatableTopic::default()
        .with_name(TopicName(topic_name.into()))
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_assignments(vec![assignment])
}

/// Starts a cluster in which the topic `stalled` has three replicas and the topic `healthy` has
/// one, and sends SIGSTOP to the followers.
fn start_stalled_cluster() -> TestCluster {
    let core_id = uringlog_io::cores::get_allowed_cores().unwrap()[0];
    let cluster = TestCluster::start_three_nodes(&format!(
        "--cores {core_id} --set queued.max.request.bytes={QUEUED_REQUEST_BYTES_MAX} --set broker.session.timeout.ms=60s"
    ));
    cluster.run_client("topics list", "");
    wait_until!(cluster.fetch_metadata().brokers.len() == 3);
    let topics = vec![build_topic("stalled", &[1, 2, 3]), build_topic("healthy", &[1])];
    let response =
        cluster.connect_client(LEADER).call(&CreateTopicsRequest::default().with_topics(topics));
    assert!(response.unwrap().topics.iter().all(|topic| topic.error_code == 0));
    cluster.wait_for_isr("stalled", 3);
    for topic in ["stalled", "healthy"] {
        wait_until!(cluster.produce(LEADER, topic, -1, "first").is_ok());
    }
    signal_followers(&cluster, Signal::SIGSTOP);
    cluster
}

fn signal_followers(cluster: &TestCluster, signal: Signal) {
    cluster.processes[LEADER + 1..]
        .iter()
        .flatten()
        .for_each(|follower| follower.send_signal(signal));
}

fn build_produce_request(
    topic: &'static str,
    value: &[u8],
    producer: Option<BatchProducer>,
) -> ProduceRequest {
    let mut builder = BatchBuilder::default();
    builder.push(-1, None, Some(value), &[]);
    let partition = PartitionProduceData::default()
        .with_records(Some(builder.finish(Codec::None, producer).into()));
    let topic = TopicProduceData::default()
        .with_name(TopicName(topic.into()))
        .with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

fn send_produce(client: &mut Client, request: &ProduceRequest) -> Result<i64, ResponseError> {
    let response = client.call_with_version(request, 9).unwrap();
    let partition = &response.responses[0].partition_responses[0];
    ResponseError::try_from_code(partition.error_code).map_or(Ok(partition.base_offset), Err)
}

fn get_stalled_log_bytes(cluster: &TestCluster) -> u64 {
    cluster.path().join("1/stalled-0/00000000000000000000.log").metadata().unwrap().len()
}

#[test]
fn timed_out_produce_is_stored_once_when_it_is_retried() {
    let cluster = start_stalled_cluster();
    let producer = BatchProducer { id: ProducerId(7), epoch: 0, base_sequence: 0 };
    let request = build_produce_request("stalled", b"second", Some(producer));
    let mut client = cluster.connect_client(LEADER);
    for _ in 0..2 {
        let result = send_produce(&mut client, &request.clone().with_timeout_ms(100));
        assert_eq!(result, Err(ResponseError::RequestTimedOut));
    }
    // The connection serves other requests while the two timed-out appends are pending.
    client.call(&MetadataRequest::default()).unwrap();
    signal_followers(&cluster, Signal::SIGCONT);
    assert_eq!(send_produce(&mut client, &request), Ok(1));
    assert_eq!(cluster.consume_values("stalled"), ["first", "second"]);
}

#[test]
fn delete_records_times_out_while_followers_are_paused() {
    let cluster = start_stalled_cluster();
    let topic = DeleteRecordsTopic::default()
        .with_name(TopicName("stalled".into()))
        .with_partitions(vec![DeleteRecordsPartition::default().with_offset(1)]);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]);
    let mut client = cluster.connect_client(LEADER);
    let mut delete_records = |timeout_ms| {
        let response = client.call(&request.clone().with_timeout_ms(timeout_ms)).unwrap();
        ResponseError::try_from_code(response.topics[0].partitions[0].error_code)
    };
    assert_eq!(delete_records(50), Some(ResponseError::RequestTimedOut));
    signal_followers(&cluster, Signal::SIGCONT);
    assert_eq!(delete_records(0), None);
}

/// A no-op AlterConfigs produces no metadata record, so no Raft commit detects the loss of quorum.
#[test]
fn no_op_alter_configs_times_out_without_a_quorum() {
    const TOPIC_RESOURCE: i8 = 2;
    let cluster = start_stalled_cluster();
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name("healthy".into());
    let request = AlterConfigsRequest::default().with_resources(vec![resource]);
    let mut client = cluster.connect_client(LEADER);
    let mut alter_configs =
        || ResponseError::try_from_code(client.call(&request).unwrap().responses[0].error_code);
    assert_eq!(alter_configs(), Some(ResponseError::RequestTimedOut));
    signal_followers(&cluster, Signal::SIGCONT);
    wait_until!(alter_configs().is_none());
}

#[test]
fn admin_requests_time_out_without_a_quorum() {
    let cluster = start_stalled_cluster();
    let mut client = cluster.connect_client(LEADER);
    let name = TopicName("stalled".into());
    let assert_timed_out = |error_code: i16, message: &Option<StrBytes>| {
        assert_eq!(error_code, ResponseError::RequestTimedOut.code());
        assert!(message.as_ref().unwrap().contains("timeout_ms=50"), "{message:?}");
    };

    let request = CreateTopicsRequest::default().with_topics(vec![build_topic("new", &[1])]);
    let result = client.call(&request.with_timeout_ms(50)).unwrap().topics.remove(0);
    assert_timed_out(result.error_code, &result.error_message);

    let topic = CreatePartitionsTopic::default().with_name(name.clone()).with_count(2);
    let request =
        CreatePartitionsRequest::default().with_topics(vec![topic.with_assignments(None)]);
    let result = client.call(&request.with_timeout_ms(50)).unwrap().results.remove(0);
    assert_timed_out(result.error_code, &result.error_message);

    let request = ElectLeadersRequest::default().with_topic_partitions(None);
    let response = client.call(&request.with_timeout_ms(50)).unwrap();
    let result = &response.replica_election_results[0].partition_result[0];
    assert_timed_out(result.error_code, &result.error_message);

    let partition = ReassignablePartition::default().with_replicas(Some(vec![BrokerId(1)]));
    let topic =
        ReassignableTopic::default().with_name(name.clone()).with_partitions(vec![partition]);
    let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
    let response = client.call(&request.with_timeout_ms(50)).unwrap();
    let result = &response.responses[0].partitions[0];
    assert_timed_out(result.error_code, &result.error_message);

    let request = DeleteTopicsRequest::default().with_topic_names(vec![name]);
    let result =
        client.call_with_version(&request.with_timeout_ms(50), 5).unwrap().responses.remove(0);
    assert_timed_out(result.error_code, &result.error_message);
}

#[test]
fn stalled_partition_does_not_starve_healthy_partition() {
    let cluster = start_stalled_cluster();
    let frame =
        encode_request(&build_produce_request("stalled", LARGE_VALUE, None), 9, 1, "test").unwrap();
    let streams =
        Vec::from_iter((0..48).map(|_| TcpStream::connect(cluster.get_address(LEADER)).unwrap()));
    for stream in &streams {
        let mut writer = stream.try_clone().unwrap();
        let frames = frame.repeat(4);
        std::thread::spawn(move || writer.write_all(&frames));
    }
    wait_until!(get_stalled_log_bytes(&cluster) >= QUEUED_REQUEST_BYTES_MAX);

    let mut client = cluster.connect_client(LEADER);
    for offset in 1..=3 {
        let request = build_produce_request("healthy", LARGE_VALUE, None);
        assert_eq!(send_produce(&mut client, &request), Ok(offset));
    }
    let is_response_pending = |stream: &TcpStream| {
        stream.set_nonblocking(true).unwrap();
        stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    // A stream with readable data has received an error response to its Produce request.
    assert!(
        streams.iter().any(is_response_pending),
        "expected a pending request on the stalled partition"
    );
    assert!(get_stalled_log_bytes(&cluster) < 4 * QUEUED_REQUEST_BYTES_MAX);
}

#[test]
fn timed_out_appends_of_a_stalled_partition_are_bounded() {
    let cluster = start_stalled_cluster();
    let mut client = cluster.connect_client(LEADER);
    let request = build_produce_request("stalled", LARGE_VALUE, None).with_timeout_ms(20);
    for _ in 0..40 {
        assert_eq!(send_produce(&mut client, &request), Err(ResponseError::RequestTimedOut));
    }
    assert!(get_stalled_log_bytes(&cluster) < 2 * QUEUED_REQUEST_BYTES_MAX);
    assert_eq!(
        send_produce(&mut client, &build_produce_request("healthy", LARGE_VALUE, None)),
        Ok(1)
    );

    signal_followers(&cluster, Signal::SIGCONT);
    let request = request.with_timeout_ms(60_000);
    wait_until!(send_produce(&mut client, &request).is_ok());
}
