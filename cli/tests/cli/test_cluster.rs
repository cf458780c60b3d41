//! A cluster of `uringlog serve` processes on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;
use uringlog_storage::batch::{BatchBuilder, BatchProducer, Codec};
use uringlog_wire::messages::metadata_response::MetadataResponsePartition;
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::{MetadataRequest, MetadataResponse, ProduceRequest, TopicName};
use uringlog_wire::{Client, ResponseError};

use crate::support::*;

pub(crate) struct TestCluster {
    pub(crate) processes: [Option<ChildProcess>; 5],
    pub(crate) directory: TempDir,
    /// A loopback address unique to this cluster, so that no other test binds the port of a stopped
    /// node.
    host: String,
    pub(crate) flags: String,
    _address_reservation: TcpListener,
}

impl TestCluster {
    /// Creates a cluster with no running nodes. `flags` are passed to every node.
    pub(crate) fn new(flags: &str) -> Self {
        let address_reservation = std::iter::repeat_with(|| {
            TcpListener::bind(format!("127.{}.{}.1:19000", fastrand::u8(1..), fastrand::u8(..)))
        })
        .flatten()
        .next()
        .unwrap();
        let host = address_reservation.local_addr().unwrap().ip().to_string();
        Self {
            processes: Default::default(),
            directory: tempfile::tempdir().unwrap(),
            host,
            flags: flags.into(),
            _address_reservation: address_reservation,
        }
    }

    pub(crate) fn start_three_nodes(flags: &str) -> Self {
        let mut cluster = Self::new(flags);
        (1..=3).for_each(|node| cluster.start_node(node));
        cluster
    }

    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn get_address(&self, node: usize) -> String {
        format!("{}:{}", self.host, 19000 + node)
    }

    pub(crate) fn build_serve_arguments(&self, node: usize) -> String {
        let voters = Vec::from_iter(
            (1..=3).map(|voter| format!("{voter}@{}", self.get_address(100 + voter))),
        )
        .join(",");
        let arguments = format!(
            "serve --quiet --node-id {node} --voters {voters} --listen {} --data-dir {node}",
            self.get_address(node)
        );
        format!("{arguments} --set offsets.topic.num.partitions=3 {}", self.flags).trim().into()
    }

    pub(crate) fn start_node(&mut self, node: usize) {
        let mut process = ChildProcess::spawn(
            build_command(self.path(), &self.build_serve_arguments(node))
                .stderr(std::process::Stdio::inherit()),
        );
        assert!(process.read_first_line().contains("listening"), "node {node} did not start");
        self.processes[node] = Some(process);
    }

    pub(crate) fn stop_node(&mut self, node: usize, signal: Signal) {
        let output = self.processes[node].take().unwrap().signal_and_wait(signal);
        assert!(signal == Signal::SIGKILL || output.status.success());
    }

    /// Runs the client command `arguments` against the first running node. Asserts exit code 0, and
    /// returns stdout followed by stderr.
    pub(crate) fn run_client(&self, arguments: &str, input: &str) -> String {
        let node = self.processes.iter().position(Option::is_some).unwrap();
        let (exit_code, output) = run_cli(
            self.path(),
            &format!("{arguments} --bootstrap-server {}", self.get_address(node)),
            input,
        );
        assert_eq!(exit_code, 0, "{arguments}: {output}");
        output
    }

    pub(crate) fn connect_client(&self, node: usize) -> Client {
        Client::connect(&self.get_address(node).parse().unwrap(), "test", Duration::from_secs(60))
            .unwrap()
    }

    pub(crate) fn fetch_metadata(&self) -> MetadataResponse {
        let node = self.processes.iter().position(Option::is_some).unwrap();
        self.connect_client(node).call(&MetadataRequest::default().with_topics(None)).unwrap()
    }

    pub(crate) fn fetch_partitions(&self, topic: &str) -> Vec<MetadataResponsePartition> {
        self.fetch_metadata()
            .topics
            .into_iter()
            .find(|topic_metadata| {
                topic_metadata.name.as_ref().is_some_and(|name| name.as_str() == topic)
            })
            .unwrap()
            .partitions
    }

    pub(crate) fn get_leader(&self, topic: &str) -> usize {
        self.fetch_partitions(topic)[0].leader_id.0 as usize
    }

    /// Waits until every partition of `topic` has a leader and `isr_size` in-sync replicas.
    #[track_caller]
    pub(crate) fn wait_for_isr(&self, topic: &str, isr_size: usize) {
        wait_until!({
            self.fetch_partitions(topic).iter().all(|partition| {
                partition.isr_nodes.len() == isr_size && partition.leader_id.0 >= 0
            })
        });
    }

    /// Produces `value` to partition 0 of `topic` on `node`, in one request without retries.
    pub(crate) fn produce(
        &self,
        node: usize,
        topic: &'static str,
        acks: i16,
        value: &str,
    ) -> Result<i64, ResponseError> {
        self.produce_batch(None, node, topic, acks, value)
    }

    pub(crate) fn produce_batch(
        &self,
        producer: Option<BatchProducer>,
        node: usize,
        topic: &'static str,
        acks: i16,
        value: &str,
    ) -> Result<i64, ResponseError> {
        let mut builder = BatchBuilder::default();
        builder.push(-1, None, Some(value.as_bytes()), &[]);
        let partition_data = PartitionProduceData::default()
            .with_records(Some(builder.finish(Codec::None, producer).into()));
        let topic = TopicProduceData::default()
            .with_name(TopicName(topic.into()))
            .with_partition_data(vec![partition_data]);
        let response = self
            .connect_client(node)
            .call_with_version(
                &ProduceRequest::default().with_acks(acks).with_topic_data(vec![topic]),
                9,
            )
            .unwrap();
        let partition_response = &response.responses[0].partition_responses[0];
        ResponseError::try_from_code(partition_response.error_code)
            .map_or(Ok(partition_response.base_offset), Err)
    }

    /// Consumes `topic` and returns its record values, sorted.
    pub(crate) fn consume_values(&self, topic: &str) -> Vec<String> {
        let mut values = Vec::from_iter(
            self.run_client(&format!("consume --topic {topic} --from-beginning --until-end"), "")
                .lines()
                .map(String::from),
        );
        values.sort();
        values
    }

    /// Returns the record values in the segment files of partition 0 of `topic` on `node`.
    pub(crate) fn dump_values(&self, node: usize, topic: &str) -> Vec<String> {
        let (_, output) = run_cli(self.path(), &format!("dump --records {node}/{topic}-0"), "");
        output
            .lines()
            .filter_map(|line| Some(line.split_once("value=\"")?.1.split_once('"')?.0.into()))
            .collect()
    }
}
