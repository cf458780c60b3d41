//! Differential test steps that create, alter, describe and delete topics. Kafka responds before
//! its broker has applied a metadata change, so each step waits until the change is visible.

use super::DifferentialClient;
use crate::support::*;

/// Valid and invalid topic configs, as (name, value). No entry enables background record deletion.
const TOPIC_CONFIGS: [(&str, &str); 14] = [
    ("max.message.bytes", "300"),
    ("max.message.bytes", "5000"),
    ("max.message.bytes", "-1"),
    ("cleanup.policy", "compact"),
    ("cleanup.policy", "delete"),
    ("cleanup.policy", "never"),
    ("compression.type", "lz4"),
    ("compression.type", "uncompressed"),
    ("compression.type", "zip"),
    ("message.timestamp.before.max.ms", "3600000"),
    ("retention.ms", "soon"),
    ("segment.bytes", "10"),
    ("min.cleanable.dirty.ratio", "2"),
    ("no.such.setting", "1"),
];

impl DifferentialClient {
    fn wait_for_partitions(&mut self, topic: TestTopic, partition_count: i32) {
        (0..partition_count).for_each(|index| {
            wait_until!(self.node.list_offset(&topic, index, -1).error_code == 0)
        });
        self.topics.insert(topic.name, (topic.id, partition_count));
    }

    pub(super) fn create_topic(&mut self) -> String {
        let valid_name = self.choose_topic().name;
        let oversized_name = build_topic_name(&"x".repeat(250));
        let topic_name = self.choose_weighted_value(
            valid_name,
            &[
                build_topic_name(""),
                build_topic_name(".."),
                build_topic_name("a b"),
                oversized_name,
            ],
        );
        let partition_count = self.choose_weighted_value(2, &[-2, 0, 1, 3]);
        let replication_factor = self.choose_weighted_value(1, &[-2, -1, 0, 2]);
        let settings =
            Vec::from_iter(self.rng.bool().then(|| self.choose_random_value(&TOPIC_CONFIGS)));
        let result = self.node.send_create_topic_request(
            build_creatable_topic(&topic_name, partition_count, &settings)
                .with_replication_factor(replication_factor),
        );
        if result.error_code == 0 {
            self.wait_for_partitions(
                TestTopic { name: topic_name.clone(), id: result.topic_id },
                partition_count,
            );
        }
        format!(
            "create {:.20} {partition_count} {replication_factor} {settings:?}: {}",
            &**topic_name,
            self.record_error_code(result.error_code)
        )
    }

    pub(super) fn delete_topic(&mut self) -> String {
        let topic = self.choose_topic();
        let response_error = self.node.delete_topic(&topic.name);
        wait_until!(self.node.fetch_metadata(&topic.name, false).error_code != 0);
        wait_until!({
            decode_error_code(self.node.list_offset(&topic, 0, -1).error_code)
                == Some(UnknownTopicOrPartition)
        });
        self.topics.remove(&topic.name);
        // Kafka deletes the topic's committed offsets asynchronously.
        for group in self.build_group_ids() {
            (0..10).for_each(|index| {
                wait_until!(self.node.fetch_committed_offset(&group, &topic, index) == -1)
            });
        }
        format!("delete {}: {response_error:?}", *topic.name)
    }

    pub(super) fn create_partitions(&mut self) -> String {
        let topic = self.choose_topic();
        let partition_count = self.rng.i32(-1..5);
        let response_error = self.node.create_partitions(&topic.name, partition_count);
        if response_error.is_none() {
            self.wait_for_partitions(topic.clone(), partition_count);
        }
        format!("create partitions of {} up to {partition_count}: {response_error:?}", *topic.name)
    }

    pub(super) fn alter_topic(&mut self) -> String {
        let topic = self.choose_topic();
        let (setting, value) = self.choose_random_value(&TOPIC_CONFIGS);
        let operation = self.choose_weighted_value(CONFIG_SET, &[CONFIG_DELETE, CONFIG_DELETE, 2]);
        let response_error =
            self.node.alter_configs(TOPIC_RESOURCE, &topic.name, &[(setting, operation, value)]);
        // Kafka applies config changes in order, so the change to `setting` is fully applied once
        // two later changes to `file.delete.delay.ms` are visible.
        for _ in 0..2 * usize::from(response_error.is_none()) {
            let sentinel_value = self.rng.u32(..).to_string();
            self.node.alter_configs(
                TOPIC_RESOURCE,
                &topic.name,
                &[("file.delete.delay.ms", CONFIG_SET, &sentinel_value)],
            );
            wait_until!({
                self.node
                    .describe_config(TOPIC_RESOURCE, &topic.name, "file.delete.delay.ms")
                    .unwrap()
                    .0
                    == sentinel_value
            });
        }
        format!("alter {} {setting} {operation} {value}: {response_error:?}", *topic.name)
    }

    pub(super) fn describe_topic(&mut self) -> String {
        let topic = self.choose_topic();
        let (setting, _) = self.choose_random_value(&TOPIC_CONFIGS[..13]);
        let metadata = self.node.fetch_metadata(&topic.name, false);
        let config_value = self.node.describe_config(TOPIC_RESOURCE, &topic.name, setting);
        format!(
            "describe {}: {} {} {setting} {config_value:?}",
            *topic.name,
            self.record_error_code(metadata.error_code),
            metadata.partitions.len()
        )
    }
}
