//! Sends the same seeded sequence of valid and invalid requests to Apache Kafka and to uringlog, and
//! compares the responses.
//!
//! Each broker has a [`DifferentialClient`] with the same seed. A step generates a request, fills in
//! the ids that its own broker allocated, and returns a summary of the request and the response that
//! omits those ids.

mod groups;
mod records;
mod topics;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

const STEP_COUNT: usize = 2000;

struct DifferentialClient {
    node: TestNode,
    rng: fastrand::Rng,
    /// The prefix of all topic names, group ids and transactional ids.
    name_prefix: String,
    now_ms: i64,
    /// The id and partition count of each existing topic.
    topics: BTreeMap<TopicName, (Uuid, i32)>,
    trimmed_topic_ids: BTreeSet<Uuid>,
    producer: BatchProducer,
    /// The next sequence number of `producer`, by topic id and partition.
    next_sequences: BTreeMap<(Uuid, i32), i32>,
    /// The id and the generation or member epoch of each group's only member.
    members: BTreeMap<GroupId, (StrBytes, i32)>,
    transactions: transactions::TxnTestState,
    /// The distinct error codes of all responses that this client has received.
    error_codes: BTreeSet<i16>,
}

impl DifferentialClient {
    fn new(mut node: TestNode, seed: u64, name_prefix: &str, now_ms: i64) -> Self {
        let producer = node.init_producer();
        let rng = fastrand::Rng::with_seed(seed);
        // ListGroups succeeds only after every group coordinator has loaded.
        node.create_group_id();
        wait_until!(node.client.call(&ListGroupsRequest::default()).unwrap().error_code == 0);
        let transactions = transactions::TxnTestState::new(&mut node, name_prefix);
        Self {
            node,
            rng,
            name_prefix: name_prefix.into(),
            now_ms,
            topics: BTreeMap::new(),
            trimmed_topic_ids: BTreeSet::new(),
            producer,
            next_sequences: BTreeMap::new(),
            members: BTreeMap::new(),
            transactions,
            error_codes: BTreeSet::new(),
        }
    }

    fn choose_random_value<V: Clone>(&mut self, values: &[V]) -> V {
        values[self.rng.usize(..values.len())].clone()
    }

    /// Returns one of `alternatives` with probability 1/8, and otherwise `default_value`.
    fn choose_weighted_value<V: Clone>(&mut self, default_value: V, alternatives: &[V]) -> V {
        if self.rng.u32(..8) == 0 { self.choose_random_value(alternatives) } else { default_value }
    }

    /// Returns the topic `{name_prefix}-N` for a random N in `0..3`. The topic may not exist.
    fn choose_topic(&mut self) -> TestTopic {
        let topic_name = build_topic_name(&format!("{}-{}", self.name_prefix, self.rng.u32(..3)));
        TestTopic {
            id: self.topics.get(&topic_name).map_or(Uuid::from_u128(99), |topic| topic.0),
            name: topic_name,
        }
    }

    fn choose_partition(&mut self) -> i32 {
        self.choose_weighted_value(0, &[-1, 1, 1, 2, 9])
    }

    fn record_error_code(&mut self, error_code: i16) -> String {
        self.error_codes.insert(error_code);
        decode_error_code(error_code).map_or("ok".into(), |error| format!("{error:?}"))
    }

    fn run_step(&mut self) -> String {
        match self.rng.u32(..150) {
            100.. => self.run_transaction_step(),
            0..5 => self.create_topic(),
            5 if self.rng.bool() => self.delete_topic(),
            5..7 => self.create_partitions(),
            7..11 => self.alter_topic(),
            11..13 => self.describe_topic(),
            13..33 => self.produce_batch(),
            33..43 => self.fetch_records(),
            43..48 => self.list_offsets(),
            48..50 => self.delete_records(),
            50..58 => self.commit_offset(),
            58..64 => self.fetch_offsets(),
            64..66 => self.delete_offsets(),
            66..73 => self.join_group(),
            73..79 => self.sync_group(),
            79..83 => self.send_heartbeat(),
            83..86 => self.leave_group(),
            86..94 => self.send_consumer_heartbeat(),
            94..98 => self.describe_group(),
            _ => self.delete_group(),
        }
    }
}

#[test]
#[ignore = "needs Apache Kafka at URINGLOG_TEST_KAFKA; scripts/conformance runs it"]
fn responses_match_apache_kafka() {
    let kafka_address = std::env::var("URINGLOG_TEST_KAFKA").unwrap();
    let mut error_codes = BTreeSet::new();
    let mut differences = Vec::new();
    for seed in uringlog_io::simulated::get_seed_range(0..4) {
        let name_prefix = generate_topic_name()[..9].to_string();
        let now_ms = get_unix_time_ms();
        let [mut kafka_client, mut uringlog_client] =
            [Some(kafka_address.clone()), None].map(|address| {
                DifferentialClient::new(
                    TestNode::connect_or_start_broker(address, &[]),
                    seed,
                    &name_prefix,
                    now_ms,
                )
            });
        for step_index in 0..STEP_COUNT {
            let expected = kafka_client.run_step();
            let actual = uringlog_client.run_step();
            println!("{seed} {step_index}: {expected}");
            if expected != actual {
                differences.push(format!(
                    "seed {seed}, step {step_index}:\n  Kafka:    {expected}\n  uringlog: {actual}"
                ));
                break;
            }
        }
        error_codes.append(&mut uringlog_client.error_codes);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(
        error_codes.len() >= 25,
        "expected at least 25 distinct error codes, got {error_codes:?}"
    );
}
