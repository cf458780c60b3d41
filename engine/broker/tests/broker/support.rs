//! The broker under test, and helpers that build and send topic, produce and fetch requests.

use std::io::Read;
use std::net::TcpStream;
use std::panic::Location;
use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use bytes::Bytes;
use tempfile::TempDir;
use uringlog_broker::{Broker, Settings};
use uringlog_io::{Backend, IoCounters};
pub(crate) use uringlog_storage::batch::{BatchBuilder, BatchHeader, BatchProducer, Codec};
use uringlog_storage::batch::{CHECKSUM_COVERAGE_START, HEADER_BYTES, RecordIter};
pub(crate) use uringlog_wire::ResponseError::{self, *};
use uringlog_wire::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic};
use uringlog_wire::messages::fetch_response::PartitionData;
use uringlog_wire::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use uringlog_wire::messages::list_offsets_response::ListOffsetsPartitionResponse;
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::produce_response::PartitionProduceResponse;
pub(crate) use uringlog_wire::messages::*;
pub(crate) use uringlog_wire::protocol::StrBytes;
pub(crate) use uringlog_wire::{Address, Client};
pub(crate) use uuid::Uuid;

pub(crate) use crate::requests::*;

/// The timeout of every socket read and `wait_until!` call. It expires only in a failing test.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct TestNode {
    broker: Option<Broker>,
    settings: Settings,
    pub(crate) address: Address,
    pub(crate) client: Client,
    directory: TempDir,
}

#[derive(Clone)]
pub(crate) struct TestTopic {
    pub(crate) name: TopicName,
    pub(crate) id: Uuid,
}

impl TestNode {
    pub(crate) fn start(setting_overrides: &[(&str, &str)]) -> Self {
        Self::connect_or_start_broker(std::env::var("URINGLOG_TEST_KAFKA").ok(), setting_overrides)
    }

    /// Connects to the broker at `address`, or starts a broker with `setting_overrides` if `address` is
    /// `None`.
    pub(crate) fn connect_or_start_broker(
        address: Option<String>,
        setting_overrides: &[(&str, &str)],
    ) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let default_settings = [
            ("listeners", "127.0.0.1:0"),
            ("group.initial.rebalance.delay.ms", "0"),
            ("reactor.placement", "static"),
        ];
        let mut settings =
            Settings::new(default_settings.into_iter().chain(setting_overrides.iter().copied()))
                .unwrap();
        settings.data_directory = directory.path().into();
        settings.temporary = true;
        // Starts two reactors to test cross-reactor requests. They share a CPU core if the process
        // is restricted to one core.
        settings.cores =
            uringlog_io::cores::get_allowed_cores().unwrap().into_iter().cycle().take(2).collect();
        let (broker, address) = match address {
            Some(address) => (None, address.parse().unwrap()),
            None => {
                let broker = Broker::start(settings.clone()).unwrap();
                let address = broker.address().into();
                (Some(broker), address)
            }
        };
        Self { broker, settings, client: connect_client(&address), address, directory }
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn broker(&self) -> &Broker {
        self.broker.as_ref().unwrap()
    }

    pub(crate) fn backend(&self) -> Backend {
        self.broker.as_ref().unwrap().backend()
    }

    pub(crate) fn stop_broker(&mut self) -> IoCounters {
        self.broker.take().unwrap().stop().unwrap()
    }

    /// Makes the next `restart_broker` use the default settings, except that `name` is set to `value`.
    pub(crate) fn replace_settings(&mut self, name: &str, value: &str) {
        let new_settings = Settings::new([(name, value)]).unwrap();
        let old_settings = std::mem::replace(&mut self.settings, new_settings);
        self.settings.listen = old_settings.listen;
        self.settings.data_directory = old_settings.data_directory;
        self.settings.cores = old_settings.cores;
        self.settings.backend = old_settings.backend;
        self.settings.temporary = old_settings.temporary;
    }

    /// Restarts the stopped broker with `reactor_count` reactors.
    pub(crate) fn restart_broker(&mut self, reactor_count: usize) {
        self.settings.cores =
            self.settings.cores.iter().copied().cycle().take(reactor_count).collect();
        self.address =
            self.broker.insert(Broker::start(self.settings.clone()).unwrap()).address().into();
        self.client = self.create_client();
    }

    pub(crate) fn create_client(&self) -> Client {
        connect_client(&self.address)
    }

    pub(crate) fn open_tcp_stream(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address.to_string()).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream
    }

    pub(crate) fn send_create_topic_request(
        &mut self,
        topic: CreatableTopic,
    ) -> create_topics_response::CreatableTopicResult {
        let request =
            CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
        self.client.call(&request).unwrap().topics.remove(0)
    }

    /// Creates a uniquely named topic with `partition_count` partitions and `settings`, and waits
    /// until ListOffsets succeeds for every partition.
    pub(crate) fn create_topic(
        &mut self,
        partition_count: i32,
        settings: &[(&str, &str)],
    ) -> TestTopic {
        let result = self.send_create_topic_request(build_creatable_topic(
            &generate_topic_name(),
            partition_count,
            settings,
        ));
        assert_eq!(decode_error_code(result.error_code), None, "{:?}", result.error_message);
        let topic = TestTopic { name: result.name, id: result.topic_id };
        for partition in 0..partition_count {
            wait_until!(self.list_offset(&topic, partition, -1).error_code == 0);
        }
        topic
    }

    pub(crate) fn fetch_metadata(
        &mut self,
        name: &TopicName,
        allows_auto_creation: bool,
    ) -> metadata_response::MetadataResponseTopic {
        let topic = MetadataRequestTopic::default().with_name(Some(name.clone()));
        let request = MetadataRequest::default().with_topics(Some(vec![topic]));
        self.client
            .call(&request.with_allow_auto_topic_creation(allows_auto_creation))
            .unwrap()
            .topics
            .remove(0)
    }

    pub(crate) fn send_produce_request(
        &mut self,
        topic: &TestTopic,
        partition: i32,
        batch: &Bytes,
    ) -> PartitionProduceResponse {
        take_first_partition(
            self.client.call(&build_produce_request(topic, -1, &[(partition, batch)])).unwrap(),
        )
    }

    /// Produces `batch` with acks=all and returns its base offset.
    pub(crate) fn produce_batch(
        &mut self,
        topic: &TestTopic,
        partition: i32,
        batch: &Bytes,
    ) -> Result<i64, ResponseError> {
        let response = self.send_produce_request(topic, partition, batch);
        assert!(response.error_code == 0 || response.base_offset == -1);
        decode_error_code(response.error_code).map_or(Ok(response.base_offset), Err)
    }

    pub(crate) fn fetch_partitions(&mut self, request: &FetchRequest) -> Vec<PartitionData> {
        collect_partitions(self.client.call(request).unwrap())
    }

    /// Fetches every record of `partition` below the high watermark.
    pub(crate) fn read_all_records(
        &mut self,
        topic: &TestTopic,
        partition: i32,
    ) -> Vec<FetchedRecord> {
        let mut fetched_records = Vec::new();
        let mut offset = 0;
        loop {
            let partition_data = self
                .fetch_partitions(&build_fetch_request(topic, &[(partition, offset)]))
                .remove(0);
            assert_eq!(decode_error_code(partition_data.error_code), None);
            if offset == partition_data.high_watermark {
                return fetched_records;
            }
            fetched_records.extend(
                decode_records(&partition_data)
                    .into_iter()
                    .filter(|record| record.offset >= offset),
            );
            let mut remaining_bytes = partition_data.records.as_deref().unwrap();
            while let Some(header) = BatchHeader::parse(remaining_bytes)
                .filter(|header| header.size() <= remaining_bytes.len())
            {
                offset = header.end_offset().0;
                remaining_bytes = &remaining_bytes[header.size()..];
            }
        }
    }

    pub(crate) fn list_offset(
        &mut self,
        topic: &TestTopic,
        partition: i32,
        timestamp: i64,
    ) -> ListOffsetsPartitionResponse {
        self.client
            .call(&build_list_offsets_request(topic, partition, timestamp))
            .unwrap()
            .topics
            .remove(0)
            .partitions
            .remove(0)
    }

    /// Deletes the records of partition 0 below `offset` and returns the new log start offset.
    pub(crate) fn delete_records(
        &mut self,
        topic: &TestTopic,
        offset: i64,
        version: i16,
    ) -> Result<i64, ResponseError> {
        let partition =
            delete_records_request::DeleteRecordsPartition::default().with_offset(offset);
        let request_topic = delete_records_request::DeleteRecordsTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(vec![partition]);
        let request = DeleteRecordsRequest::default()
            .with_topics(vec![request_topic])
            .with_timeout_ms(30_000);
        let result = self
            .client
            .call_with_version(&request, version)
            .unwrap()
            .topics
            .remove(0)
            .partitions
            .remove(0);
        decode_error_code(result.error_code).map_or(Ok(result.low_watermark), Err)
    }

    pub(crate) fn init_producer(&mut self) -> BatchProducer {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let mut producer_id = -1;
        wait_until!({
            producer_id = self.client.call(&request).unwrap().producer_id.0;
            producer_id >= 0
        });
        BatchProducer {
            id: uringlog_storage::raw::ProducerId(producer_id),
            epoch: 0,
            base_sequence: 0,
        }
    }
}

fn connect_client(address: &Address) -> Client {
    Client::connect(address, "test", TEST_TIMEOUT).unwrap()
}

/// Implements `wait_until!`, which passes the source text of `condition` as `condition_text`.
#[track_caller]
pub(crate) fn wait_until(condition_text: &str, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(
            start_time.elapsed() < TEST_TIMEOUT,
            "wait_until at {} timed out after {TEST_TIMEOUT:?}; condition: {condition_text}",
            Location::caller()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Reads `stream` until the broker closes it, and returns the received bytes.
pub(crate) fn read_until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

pub(crate) fn decode_error_code(error_code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(error_code)
}

pub(crate) fn build_topic_name(topic_name: &str) -> TopicName {
    StrBytes::from_string(topic_name.into()).into()
}

pub(crate) fn generate_topic_name() -> TopicName {
    build_topic_name(&format!("t{}", Uuid::new_v4().simple()))
}

pub(crate) fn get_unix_time_ms() -> i64 {
    uringlog_storage::raw::Clock::default().now().unix_ms
}

pub(crate) fn build_creatable_topic(
    name: &TopicName,
    partition_count: i32,
    settings: &[(&str, &str)],
) -> CreatableTopic {
    let build_config = |&(name, value): &(&str, &str)| {
        CreatableTopicConfig::default()
            .with_name(name.to_string().into())
            .with_value(Some(value.to_string().into()))
    };
    let topic =
        CreatableTopic::default().with_name(name.clone()).with_num_partitions(partition_count);
    topic.with_replication_factor(1).with_configs(settings.iter().map(build_config).collect())
}

pub(crate) fn build_produce_request(
    topic: &TestTopic,
    acks: i16,
    batches: &[(i32, &Bytes)],
) -> ProduceRequest {
    let build_partition = |&(index, batch): &(i32, &Bytes)| {
        PartitionProduceData::default().with_index(index).with_records(Some(batch.clone()))
    };
    let request_topic =
        TopicProduceData::default().with_name(topic.name.clone()).with_topic_id(topic.id);
    let request_topic =
        request_topic.with_partition_data(batches.iter().map(build_partition).collect());
    ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(30_000)
        .with_topic_data(vec![request_topic])
}

pub(crate) fn take_first_partition(mut response: ProduceResponse) -> PartitionProduceResponse {
    response.responses.remove(0).partition_responses.remove(0)
}

/// Builds a Fetch request with `max_wait_ms` 0. `fetch_positions` holds (partition, offset) pairs.
pub(crate) fn build_fetch_request(
    topic: &TestTopic,
    fetch_positions: &[(i32, i64)],
) -> FetchRequest {
    let build_partition = |&(index, offset): &(i32, i64)| {
        FetchPartition::default()
            .with_partition(index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    };
    let request_topic =
        FetchTopic::default().with_topic(topic.name.clone()).with_topic_id(topic.id);
    FetchRequest::default().with_topics(vec![
        request_topic.with_partitions(fetch_positions.iter().map(build_partition).collect()),
    ])
}

/// Builds a Fetch request with `min_bytes` 1 and a `max_wait_ms` above `TEST_TIMEOUT`.
pub(crate) fn build_long_poll_request(
    topic: &TestTopic,
    fetch_positions: &[(i32, i64)],
) -> FetchRequest {
    build_fetch_request(topic, fetch_positions)
        .with_min_bytes(1)
        .with_max_wait_ms(2 * TEST_TIMEOUT.as_millis() as i32)
}

pub(crate) fn collect_partitions(response: FetchResponse) -> Vec<PartitionData> {
    response.responses.into_iter().flat_map(|topic| topic.partitions).collect()
}

pub(crate) fn build_list_offsets_request(
    topic: &TestTopic,
    partition: i32,
    timestamp: i64,
) -> ListOffsetsRequest {
    let request_partition =
        ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp);
    let request_topic = ListOffsetsTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(vec![request_partition]);
    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![request_topic])
}

/// Builds a batch of keyless records. `records` holds (timestamp, value) pairs.
pub(crate) fn build_timestamped_batch(
    codec: Codec,
    producer: Option<BatchProducer>,
    records: &[(i64, &[u8])],
) -> Bytes {
    let mut builder = BatchBuilder::default();
    records.iter().for_each(|&(timestamp, value)| builder.push(timestamp, None, Some(value), &[]));
    builder.finish(codec, producer).into()
}

pub(crate) fn build_batch(values: &[&[u8]]) -> Bytes {
    build_timestamped_batch(
        Codec::None,
        None,
        &values.iter().map(|value| (get_unix_time_ms(), *value)).collect::<Vec<_>>(),
    )
}

/// Returns a copy of `batch` with `replacement_bytes` written at `position` and the checksum recomputed.
pub(crate) fn patch_batch(batch: &[u8], position: usize, replacement_bytes: &[u8]) -> Bytes {
    let mut batch = batch.to_vec();
    batch[position..position + replacement_bytes.len()].copy_from_slice(replacement_bytes);
    let checksum = crc32c::crc32c(&batch[CHECKSUM_COVERAGE_START..]);
    batch[CHECKSUM_COVERAGE_START - 4..CHECKSUM_COVERAGE_START]
        .copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

/// Returns the header of `batch` followed by `body`, with the length and checksum updated.
pub(crate) fn replace_batch_body(batch: &[u8], body: &[u8]) -> Bytes {
    let new_batch = [&batch[..HEADER_BYTES], body].concat();
    patch_batch(&new_batch, 8, &(new_batch.len() as i32 - 12).to_be_bytes())
}

#[derive(Debug, PartialEq)]
pub(crate) struct FetchedRecord {
    pub(crate) offset: i64,
    pub(crate) timestamp_ms: i64,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub(crate) batch: BatchHeader,
}

/// Decodes the records of the complete batches in `partition_data`.
pub(crate) fn decode_records(partition_data: &PartitionData) -> Vec<FetchedRecord> {
    let mut bytes =
        &partition_data.records.as_ref().expect("the records field must not be null")[..];
    let mut fetched_records = Vec::new();
    while let Some(header) = BatchHeader::parse(bytes)
        && let Some(batch) = bytes.split_off(..header.size())
    {
        assert!(header.has_valid_checksum(batch));
        let mut decompression_buffer = Vec::new();
        let codec = header.codec().unwrap();
        for record in RecordIter::new(
            codec.decompress(&batch[HEADER_BYTES..], 1 << 30, &mut decompression_buffer).unwrap(),
        ) {
            let record = record.unwrap();
            fetched_records.push(FetchedRecord {
                offset: header.base_offset.plus(record.offset_delta).0,
                timestamp_ms: header.get_record_timestamp_ms(record.timestamp_delta_ms),
                key: record.key.map(Vec::from),
                value: record.value.map(Vec::from),
                headers: record
                    .headers()
                    .map(|(key, value)| (key.into(), value.map(Vec::from)))
                    .collect(),
                batch: header,
            });
        }
    }
    fetched_records
}

pub(crate) fn decode_offsets(partition_data: &PartitionData) -> Vec<i64> {
    decode_records(partition_data).iter().map(|record| record.offset).collect()
}
