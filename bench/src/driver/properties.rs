//! Translates a cell's settings into the properties of a client library.

use std::collections::BTreeMap;

use uringlog_wire::Address;
use uringlog_wire::security::JaasConfig;

use crate::CellConfig;

pub(super) type Properties = BTreeMap<String, String>;

/// The longest `max.poll.interval.ms` that librdkafka accepts.
const POLL_INTERVAL_MS_MAX: u64 = 86_400_000;

/// A Kafka client library that a driver runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientLibrary {
    /// Apache Kafka's Java client.
    Java,
    /// The C library librdkafka.
    Librdkafka,
}

impl ClientLibrary {
    /// Returns `bootstrap.servers`, and the TLS and SASL entries of `file_properties`, which are in
    /// the Java client's format.
    pub fn build_connection_properties(
        self,
        bootstrap_servers: &[Address],
        file_properties: impl IntoIterator<Item = (String, String)>,
    ) -> Properties {
        let server_list =
            Vec::from_iter(bootstrap_servers.iter().map(Address::to_string)).join(",");
        let mut properties = Properties::from([("bootstrap.servers".into(), server_list)]);
        for (name, value) in file_properties {
            let value = value.trim().to_string();
            match (self, &*name) {
                (Self::Librdkafka, "sasl.jaas.config") => {
                    let options = JaasConfig::parse(&value).into_iter().flat_map(|config| config.0);
                    properties.extend(options.map(|(name, value)| (format!("sasl.{name}"), value)));
                }
                (Self::Librdkafka, "ssl.truststore.location") => {
                    properties.insert("ssl.ca.location".into(), value);
                }
                (Self::Librdkafka, "ssl.truststore.type") => {}
                _ if ["security.", "ssl.", "sasl."]
                    .iter()
                    .any(|prefix| name.starts_with(prefix)) =>
                {
                    properties.insert(name, value);
                }
                _ => {}
            }
        }
        properties
    }

    pub(super) fn build_producer_properties(
        self,
        cell: &CellConfig,
        transactional_id: String,
    ) -> Properties {
        let producer = &cell.producer;
        let mut entries = vec![
            ("client.id", cell.client_id.clone()),
            ("acks", producer.acks.to_string()),
            ("batch.size", producer.batch_size.to_string()),
            ("linger.ms", producer.linger_ms.to_string()),
            ("max.in.flight.requests.per.connection", producer.in_flight.to_string()),
            ("enable.idempotence", producer.idempotence.to_string()),
            ("compression.type", producer.compression.name().into()),
            ("retries", producer.retries.min(i32::MAX as u32).to_string()),
            ("retry.backoff.ms", producer.retry_backoff.as_millis().to_string()),
            ("request.timeout.ms", producer.request_timeout.as_millis().to_string()),
            // In a transaction, librdkafka derives the delivery timeout from the transaction's.
            match producer.transactions {
                Some(_) => ("transactional.id", transactional_id),
                None => ("delivery.timeout.ms", producer.delivery_timeout.as_millis().to_string()),
            },
        ];
        match self {
            Self::Java => entries.extend([
                ("buffer.memory", producer.buffer_memory.to_string()),
                ("max.request.size", producer.max_request_size.to_string()),
                ("max.block.ms", producer.max_block.as_millis().to_string()),
            ]),
            Self::Librdkafka => entries.extend([
                ("queue.buffering.max.kbytes", producer.buffer_memory.div_ceil(1024).to_string()),
                ("message.max.bytes", producer.max_request_size.to_string()),
            ]),
        }
        collect_properties(entries, &cell.producer_config)
    }

    pub(super) fn build_consumer_properties(self, cell: &CellConfig, group_id: &str) -> Properties {
        let consumer = &cell.consumer;
        let max_wait_name = match self {
            Self::Java => "fetch.max.wait.ms",
            Self::Librdkafka => "fetch.wait.max.ms",
        };
        let mut entries = vec![
            ("client.id", cell.client_id.clone()),
            ("group.id", group_id.into()),
            ("auto.offset.reset", "earliest".into()),
            ("fetch.min.bytes", consumer.fetch_min_bytes.to_string()),
            ("fetch.max.bytes", consumer.fetch_max_bytes.to_string()),
            ("max.partition.fetch.bytes", consumer.partition_fetch_bytes.to_string()),
            (max_wait_name, consumer.fetch_max_wait.as_millis().to_string()),
        ];
        entries.extend(
            consumer
                .commit_interval_ms
                .map(|interval_ms| ("auto.commit.interval.ms", interval_ms.to_string())),
        );
        if cell.producer.transactions.is_some() {
            entries.push(("isolation.level", "read_committed".into()));
        }
        if consumer.backlog_bytes > 0 {
            // A paused consumer does not poll.
            entries.push(("max.poll.interval.ms", POLL_INTERVAL_MS_MAX.to_string()));
        }
        collect_properties(entries, &cell.consumer_config)
    }
}

fn collect_properties(entries: Vec<(&str, String)>, overrides: &Properties) -> Properties {
    entries.into_iter().map(|(name, value)| (name.into(), value)).chain(overrides.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_security_properties_are_translated_for_librdkafka() {
        let file_properties = [
            ("acks", "0"),
            ("security.protocol", "SASL_SSL "),
            ("ssl.truststore.type", "PEM"),
            ("ssl.truststore.location", "ca.pem"),
            (
                "sasl.jaas.config",
                r#"org.apache.kafka.common.security.plain.PlainLoginModule required username="a" password="b c";"#,
            ),
        ];
        let properties = ClientLibrary::Librdkafka.build_connection_properties(
            &["localhost:1".parse().unwrap()],
            file_properties.map(|(name, value)| (name.into(), value.into())),
        );
        let expected = [
            ("bootstrap.servers", "localhost:1"),
            ("sasl.password", "b c"),
            ("sasl.username", "a"),
            ("security.protocol", "SASL_SSL"),
            ("ssl.ca.location", "ca.pem"),
        ];
        assert_eq!(properties, expected.map(|(name, value)| (name.into(), value.into())).into());
    }
}
