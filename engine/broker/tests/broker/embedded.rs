//! An embedded broker, and data directories opened alternately by the library and the broker.

use uringlog_broker::Broker;
use uringlog_storage::{Ack, Engine, Error, Offset, Record, Shard, Start, TopicOptions};

use crate::support::*;

#[test]
fn embedder_and_kafka_clients_share_one_log() {
    let broker = Broker::start_temporary().unwrap();
    let log = broker.log("orders").unwrap();
    let topic = TestTopic { name: build_topic_name("orders"), id: Uuid::nil() };
    let mut client = Client::connect(&broker.address().into(), "test", TEST_TIMEOUT).unwrap();
    let mut reader = log.reader(Start::Latest);
    client
        .call_with_version(
            &build_produce_request(&topic, -1, &[(0, &build_batch(&[b"from a client"]))]),
            9,
        )
        .unwrap();
    assert_eq!(
        reader.next_timeout(TEST_TIMEOUT).unwrap().unwrap().value,
        Some(&b"from a client"[..])
    );
    drop(log.append("from the service", Ack::Durable).unwrap());
    let partitions = collect_partitions(
        client.call_with_version(&build_long_poll_request(&topic, &[(0, 1)]), 12).unwrap(),
    );
    assert_eq!(decode_records(&partitions[0])[0].value.as_deref(), Some(&b"from the service"[..]));

    let small_limit_options = TopicOptions::default().set("max.message.bytes", 50);
    broker.topic("orders", &small_limit_options).unwrap();
    let response = client
        .call_with_version(&build_produce_request(&topic, -1, &[(0, &build_batch(&[b"v"]))]), 9)
        .unwrap();
    assert_eq!(decode_error_code(take_first_partition(response).error_code), Some(MessageTooLarge));
    assert!(matches!(
        broker.topic("orders", &small_limit_options.partitions(2)),
        Err(Error::Invalid(_))
    ));
    broker.stop().unwrap();
    assert_eq!(log.append("late", Ack::Written).unwrap_err(), Error::Closed);
}

#[test]
fn library_and_broker_open_the_same_data_directory() {
    let mut node = TestNode::start(&[]);
    let topic = node.create_topic(2, &[]);
    let values: [(i64, &[u8]); 3] = [(1, b"a"), (2, b"b"), (3, b"c")];
    let producer = node.init_producer();
    node.produce_batch(&topic, 1, &build_timestamped_batch(Codec::Zstd, Some(producer), &values))
        .unwrap();
    node.stop_broker();

    let engine = Engine::open(node.directory()).unwrap();
    let log = engine.topic(&topic.name, &TopicOptions::default()).unwrap().logs()[1].clone();
    assert_eq!(log.reader(Start::Time(2)).try_next().unwrap().unwrap().value, Some(&b"b"[..]));
    log.cut(Offset(2)).unwrap().wait().unwrap();
    drop(log.append("d", Ack::Written).unwrap());
    drop(engine.log("library").unwrap().append(Record::new("e").key("k"), Ack::Written).unwrap());
    engine.close().unwrap();

    node.restart_broker(2);
    let concat_values = |records: Vec<FetchedRecord>| {
        records.into_iter().flat_map(|record| record.value.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(concat_values(node.read_all_records(&topic, 1)), b"abd");
    let library_topic = TestTopic {
        name: build_topic_name("library"),
        id: node.fetch_metadata(&build_topic_name("library"), false).topic_id,
    };
    assert_eq!(concat_values(node.read_all_records(&library_topic, 0)), b"e");
}

fn is_invalid_argument_error<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Invalid(_)))
}

fn assert_topic_is_read_only(
    open_topic: impl Fn(&TopicOptions) -> Result<uringlog_storage::Topic, Error>,
) {
    let topic = open_topic(&TopicOptions::default()).unwrap();
    for log in topic.logs() {
        assert!(is_invalid_argument_error(log.append(Record::new("v").key("k"), Ack::Written)));
        assert!(is_invalid_argument_error(log.trim(Offset(0))));
        assert!(is_invalid_argument_error(log.cut(Offset(0))));
    }
    let has_records =
        |log: &uringlog_storage::Log| log.reader(Start::Earliest).try_next().unwrap().is_some();
    assert!(topic.logs().iter().any(has_records));
    for (name, value) in [("cleanup.policy", "delete"), ("max.message.bytes", "1")] {
        assert!(is_invalid_argument_error(open_topic(&TopicOptions::default().set(name, value))));
    }
}

#[test]
fn internal_topics_are_read_only_through_the_embedding_api() {
    const OFFSETS_TOPIC: &str = "__consumer_offsets";
    let mut node = TestNode::start(&[("offsets.topic.num.partitions", "1")]);
    let topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    assert_eq!(node.commit_offset(&build_commit_request(&group, &topic, 0, 7)), None);
    node.stop_broker();

    let engine = Engine::open(node.directory()).unwrap();
    assert_topic_is_read_only(|options| engine.topic(OFFSETS_TOPIC, options));
    engine.close().unwrap();
    let mut shard = Shard::open(node.directory()).unwrap();
    let log = shard.log(OFFSETS_TOPIC).unwrap();
    assert!(is_invalid_argument_error(shard.append(log, Record::new("v").key("k"))));
    assert!(is_invalid_argument_error(shard.trim(log, Offset(1))));
    assert!(is_invalid_argument_error(shard.cut(log, Offset(0))));
    shard.close().unwrap();

    node.restart_broker(2);
    assert_topic_is_read_only(|options| node.broker().topic(OFFSETS_TOPIC, options));
    assert_eq!(node.fetch_committed_offset(&group, &topic, 0), 7);
}

#[test]
fn library_applies_the_brokers_startup_and_dynamic_topic_defaults() {
    let mut node =
        TestNode::start(&[("log.cleanup.policy", "compact"), ("message.max.bytes", "100")]);
    let topic = node.create_topic(1, &[]);
    assert_eq!(
        node.alter_configs(BROKER_RESOURCE, "", &[("message.max.bytes", CONFIG_SET, "1KiB")]),
        None
    );
    node.stop_broker();

    let mut shard = Shard::open(node.directory()).unwrap();
    for topic_name in [&**topic.name, "created_by_the_library"] {
        let log = shard.log(topic_name).unwrap();
        assert!(is_invalid_argument_error(shard.append(log, "keyless")));
        assert_eq!(shard.append(log, Record::new(&[0; 500]).key("k")), Ok(Offset(0)));
        let oversized_result = shard.append(log, Record::new(&[0; 2000]).key("k"));
        assert!(matches!(oversized_result, Err(Error::TooLarge { limit: 1024, .. })));
        // `trim` is rejected on a compacted topic, as DeleteRecords is with POLICY_VIOLATION.
        assert!(is_invalid_argument_error(shard.trim(log, Offset(1))));
    }
    shard.close().unwrap();

    node.replace_settings("log.cleanup.policy", "delete");
    node.restart_broker(2);
    node.stop_broker();
    let log = Engine::open(node.directory()).unwrap().log(&topic.name).unwrap();
    assert_eq!(log.append("keyless", Ack::Written).unwrap().wait(), Ok(Offset(1)));
}

#[test]
fn library_does_not_apply_the_brokers_retention() {
    let mut node = TestNode::start(&[("log.retention.bytes", "1"), ("log.retention.ms", "1")]);
    node.stop_broker();
    let mut shard = Shard::open(node.directory()).unwrap();
    let options = TopicOptions::default().set("internal.segment.bytes", 200);
    let log = shard.topic("retained", &options).unwrap().logs()[0];
    for _ in 0..5 {
        let offset = shard.append(log, Record::new(&[0; 100])).unwrap();
        shard.wait(log, offset, Ack::Durable).unwrap();
    }
    let mut reader = shard.reader(log, Start::Earliest);
    assert_eq!(shard.try_next(&mut reader).unwrap().map(|entry| entry.offset), Some(Offset(0)));
}
