//! Reads the workload and driver files of the OpenMessaging Benchmark.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use uringlog_config::{PropertiesEncoding, parse_properties, read_text, sanitize_text};

use super::{Suite, SuiteSetting};

/// The lowest `producerRate` that is interpreted as maximum rate.
const MAX_RATE_SENTINEL: f64 = 10_000_000.0;
/// The search target for `producerRate: 0`, which requests the highest rate that consumers sustain.
const DEFAULT_SEARCH_TARGET: &str = "e2e p99 < 1s";

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum KeyDistributor {
    NoKey,
    KeyRoundRobin,
    RandomNano,
}

/// An OpenMessaging workload file. Numbers are deserialized as strings, because YAML may quote
/// them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OmbWorkload {
    name: Option<String>,
    topics: String,
    partitions_per_topic: String,
    key_distributor: Option<KeyDistributor>,
    message_size: Option<String>,
    /// Maps ranges of bytes, such as `64-256`, to their weights.
    message_size_distribution: Option<BTreeMap<String, String>>,
    payload_file: Option<PathBuf>,
    #[serde(default)]
    use_randomized_payloads: bool,
    random_bytes_ratio: Option<String>,
    randomized_payload_pool_size: Option<String>,
    subscriptions_per_topic: String,
    consumer_per_subscription: String,
    producers_per_topic: String,
    producer_rate: Option<String>,
    #[serde(rename = "consumerBacklogSizeGB")]
    consumer_backlog_size_gb: Option<String>,
    test_duration_minutes: String,
    warmup_duration_minutes: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OmbDriver {
    #[serde(rename = "name")]
    _name: Option<String>,
    driver_class: Option<String>,
    replication_factor: Option<String>,
    #[serde(rename = "reset")]
    _reset: Option<bool>,
    topic_config: Option<String>,
    common_config: Option<String>,
    producer_config: Option<String>,
    consumer_config: Option<String>,
}

/// Formats `note` for the end of an error about a missing key, since an ignored key may be a
/// misspelling of it.
fn format_note_suffix(note: Option<&String>) -> String {
    note.map_or(String::new(), |note| format!("; {note}"))
}

/// Parses the YAML file at `path`, and adds a note to `notes` that names any unknown keys, which
/// OpenMessaging also ignores. Also returns a function that formats the location of a key.
fn read_yaml<T: DeserializeOwned>(
    path: &Path,
    notes: &mut Vec<String>,
) -> anyhow::Result<(T, impl Fn(&str) -> String + use<T>)> {
    let text = read_text(path)?;
    let path_text = path.display().to_string();
    let mut ignored_keys = Vec::new();
    let result = serde_ignored::deserialize(serde_yaml_ng::Deserializer::from_str(&text), |key| {
        ignored_keys.push(key.to_string())
    });
    let note = (!ignored_keys.is_empty()).then(|| {
        sanitize_text(&format!(
            "these keys of {path_text} are ignored: {:.1000}",
            ignored_keys.join(", ")
        ))
    });
    let value = result
        .map_err(|error| anyhow!("{path_text}: {error}{}", format_note_suffix(note.as_ref())))?;
    notes.extend(note);
    let locate_key =
        move |key: &str| match text.lines().position(|line| line.trim_start().starts_with(key)) {
            Some(index) => format!("{path_text} line {}", index + 1),
            None => path_text.clone(),
        };
    Ok((value, locate_key))
}

/// Resolves `payload_path` against the current directory, or against OpenMessaging's working
/// directory, which is the parent of the directory that contains `workload_path`.
fn resolve_payload_path(workload_path: &Path, payload_path: PathBuf) -> String {
    let sibling_path = workload_path.with_file_name("..").join(&payload_path);
    let path =
        if !payload_path.exists() && sibling_path.exists() { sibling_path } else { payload_path };
    path.display().to_string()
}

pub(super) fn read_workload(path: &Path) -> anyhow::Result<Suite> {
    let mut notes = Vec::new();
    let (workload, locate_key): (OmbWorkload, _) = read_yaml(path, &mut notes)?;
    let has_size_distribution = workload.message_size_distribution.is_some();
    let record_size_entry = match (workload.message_size_distribution, workload.message_size) {
        (Some(weights), _) => {
            let ranges =
                Vec::from_iter(weights.iter().map(|(range, weight)| format!("{range}:{weight}")));
            ("record-size", ranges.join("+"), "messageSizeDistribution")
        }
        (None, Some(size)) => ("record-size", size, "messageSize"),
        (None, None) => {
            bail!("{}: messageSize is missing{}", path.display(), format_note_suffix(notes.first()))
        }
    };
    let file_stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let parse_number = |text: Option<String>, field_name: &str, default_value: f64| {
        let parse_text = |text: String| uringlog_config::parse_number(&text, 0.0..=1e15);
        text.map_or(Ok(default_value), parse_text)
            .map_err(|error| anyhow!("{}: {field_name}: {error}", locate_key(field_name)))
    };
    let random_fraction = parse_number(workload.random_bytes_ratio, "randomBytesRatio", 0.0)?;
    let producer_rate = parse_number(workload.producer_rate, "producerRate", 0.0)?;
    let backlog_gib =
        parse_number(workload.consumer_backlog_size_gb, "consumerBacklogSizeGB", 0.0)?;
    let duration_minutes =
        parse_number(Some(workload.test_duration_minutes), "testDurationMinutes", 0.0)?;
    let warmup_minutes =
        parse_number(workload.warmup_duration_minutes, "warmupDurationMinutes", 1.0)?;
    let format_minutes = |minutes: f64| format!("{:.0}ms", minutes * 60_000.0);
    let partitioning = ["sticky", "key-round-robin", "key"]
        [workload.key_distributor.map_or(0, |distributor| distributor as usize)];
    let mut setting_entries = vec![
        ("name", workload.name.unwrap_or(file_stem.clone()), "name"),
        ("repeats", "1".into(), "name"),
        ("linger-ms", "5".into(), "name"),
        ("consume", "tail".into(), "name"),
        ("topics", workload.topics, "topics"),
        ("partitions", workload.partitions_per_topic, "partitionsPerTopic"),
        ("partitioning", partitioning.into(), "keyDistributor"),
        record_size_entry,
        ("fan-out", workload.subscriptions_per_topic, "subscriptionsPerTopic"),
        ("consumers", workload.consumer_per_subscription, "consumerPerSubscription"),
        ("producers", workload.producers_per_topic, "producersPerTopic"),
        ("duration", format_minutes(duration_minutes), "testDurationMinutes"),
        ("warmup", format_minutes(warmup_minutes), "warmupDurationMinutes"),
        match producer_rate {
            0.0 => ("search", DEFAULT_SEARCH_TARGET.into(), "producerRate"),
            MAX_RATE_SENTINEL.. if backlog_gib == 0.0 => ("rate", "max".into(), "producerRate"),
            rate => ("rate", rate.to_string(), "producerRate"),
        },
        ("backlog", format!("{}GiB", backlog_gib), "consumerBacklogSizeGB"),
    ];
    if workload.use_randomized_payloads {
        setting_entries.push((
            "compressibility",
            (1.0 - random_fraction).to_string(),
            "randomBytesRatio",
        ));
    }
    if has_size_distribution {
        if workload.payload_file.is_some() || workload.randomized_payload_pool_size.is_some() {
            notes.push("payloadFile and randomizedPayloadPoolSize are ignored with messageSizeDistribution".into());
        }
    } else if workload.use_randomized_payloads {
        let pool_size = workload.randomized_payload_pool_size.unwrap_or("1".into());
        setting_entries.push(("payload-pool", pool_size, "randomizedPayloadPoolSize"));
    } else if let Some(payload) = workload.payload_file {
        setting_entries.push(("payload-file", resolve_payload_path(path, payload), "payloadFile"));
    }
    let settings = setting_entries
        .into_iter()
        .map(|(key, value, field_name)| SuiteSetting::new(key, value, &locate_key(field_name)))
        .collect();
    Ok(Suite {
        name: file_stem,
        description: "An OpenMessaging workload".into(),
        notes,
        groups: vec![settings],
    })
}

/// Each supported Java client setting, its suite key, and the unit suffix for its value.
const CLIENT_SETTINGS: [(&str, &str, &str); 18] = [
    ("acks", "acks", ""),
    ("batch.size", "batch-size", ""),
    ("buffer.memory", "buffer-memory", ""),
    ("client.id", "client-id", ""),
    ("compression.type", "compression", ""),
    ("delivery.timeout.ms", "delivery-timeout", "ms"),
    ("enable.idempotence", "idempotence", ""),
    ("fetch.max.bytes", "fetch-max-bytes", ""),
    ("fetch.max.wait.ms", "fetch-max-wait", "ms"),
    ("fetch.min.bytes", "fetch-min-bytes", ""),
    ("linger.ms", "linger-ms", ""),
    ("max.block.ms", "max-block-ms", ""),
    ("max.in.flight.requests.per.connection", "in-flight", ""),
    ("max.partition.fetch.bytes", "partition-fetch-bytes", ""),
    ("max.request.size", "max-request-size", ""),
    ("request.timeout.ms", "request-timeout", "ms"),
    ("retries", "retries", ""),
    ("retry.backoff.ms", "retry-backoff", "ms"),
];

pub(super) fn read_driver(
    path: &Path,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<SuiteSetting>> {
    let (driver, locate_key): (OmbDriver, _) = read_yaml(path, notes)?;
    // A vendor's driver that wraps Kafka's Java client has its own class name, but the same keys.
    let has_kafka_properties = driver.common_config.is_some() || driver.producer_config.is_some();
    if let Some(driver_class) = driver
        .driver_class
        .filter(|driver_class| !has_kafka_properties && !driver_class.contains("Kafka"))
    {
        bail!(
            "{}: driverClass must be a driver for Kafka clients, with commonConfig or producerConfig, not {}",
            locate_key("driverClass"),
            driver_class.escape_debug()
        );
    }
    let parse_field = |text: Option<String>, field_name: &str| {
        let parsed_properties =
            parse_properties(text.unwrap_or_default().as_bytes(), PropertiesEncoding::Windows1252)
                .map_err(|error| anyhow!("{}: {error}", locate_key(field_name)))?;
        anyhow::Ok(
            parsed_properties
                .into_iter()
                .map(|property| (property.name, property.value.trim().to_string()))
                .collect::<BTreeMap<_, _>>(),
        )
    };
    let replication_factor = driver.replication_factor.map(|replication_factor| {
        SuiteSetting::new(
            "replication-factor",
            replication_factor,
            &locate_key("replicationFactor"),
        )
    });
    let mut settings = Vec::from_iter(replication_factor);
    let mut unused_keys = Vec::new();
    for (name, value) in parse_field(driver.topic_config, "topicConfig")? {
        settings.push(SuiteSetting {
            table_entry: Some(name.clone()),
            ..SuiteSetting::new("topic-config", value, &locate_key(&name))
        });
    }
    for (text, field_name) in [
        (driver.common_config, "commonConfig"),
        (driver.producer_config, "producerConfig"),
        (driver.consumer_config, "consumerConfig"),
    ] {
        for (name, value) in parse_field(text, field_name)? {
            match CLIENT_SETTINGS.iter().find(|(client_key, ..)| *client_key == name) {
                None if name == "security.protocol" && !value.eq_ignore_ascii_case("PLAINTEXT") => {
                    notes.push(
                        "the driver's TLS and SASL settings are ignored; specify them with \
                         --command-config"
                            .into(),
                    )
                }
                None if name == "security.protocol" => {}
                Some((_, key, unit)) => settings.push(SuiteSetting::new(
                    key,
                    format!("{value}{unit}"),
                    &locate_key(&name),
                )),
                None => unused_keys.push(name),
            }
        }
    }
    ensure!(!settings.is_empty() || !unused_keys.is_empty(), "{} has no settings", path.display());
    if !unused_keys.is_empty() {
        notes.push(sanitize_text(&format!(
            "these driver settings are ignored: {}",
            unused_keys.join(", ")
        )));
    }
    Ok(settings)
}
