//! `uringlog produce`: produces one record per line of standard input.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use bytes::Bytes;
use uringlog_client::{ClusterClient, check_error_code, init_producer_id};
use uringlog_config::{decode_stream, parse_choice, parse_key_value_untrimmed};
use uringlog_storage::batch::{BatchBuilder, BatchProducer, Codec};
use uringlog_storage::partition_for_key;
use uringlog_storage::raw::{Clock, ProducerId};
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::{ApiKey, ProduceRequest};
use uringlog_wire::protocol::VersionRange;
use uringlog_wire::to_str_bytes;

use super::configs::{self, ConfigEntity};
use super::connection::ConnectionArguments;
use super::format::{FormatProperties, PRODUCER_DEFAULTS};

/// The total batch size that triggers a flush. Batches are also flushed before a read of standard
/// input that could block.
const FLUSH_THRESHOLD_BYTES: usize = 256 << 10;
const LINE_BYTES_MAX: u64 = 64 << 20;
const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;

/// Parses `--request-required-acks` into the value of a Produce request's `acks` field.
fn parse_acks(acks_text: &str) -> Result<i16, String> {
    parse_choice(acks_text, &["0", "1", "all", "-1"])
        .map(|index| [ACKS_NONE, 1, ACKS_ALL, ACKS_ALL][index])
}

#[derive(clap::Args)]
#[command(
    after_help = "The properties are parse.key, key.separator, parse.headers, headers.delimiter, headers.separator, \
    headers.key.separator and null.marker. With parse.headers and parse.key, a line is H1:V1,H2:V2<tab>KEY<tab>VALUE."
)]
pub(crate) struct ProduceArguments {
    /// Topic name. The broker may create the topic automatically
    #[arg(long, value_name = "NAME")]
    topic: String,
    /// Target partition [default: by key hash, as in the Java client, or round-robin without a key]
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// An input format property, such as parse.key=true. Repeatable
    #[arg(long, alias = "reader-property", value_name = "NAME=VALUE", value_parser = parse_key_value_untrimmed)]
    property: Vec<(String, String)>,
    /// A header to add to every record. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value_untrimmed)]
    header: Vec<(String, String)>,
    /// Compression codec: none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none", num_args = 0..=1, default_missing_value = "gzip")]
    compression_codec: Codec,
    /// Required acknowledgements: 0, 1 or all
    #[arg(long, alias = "acks", value_name = "ACKS", value_parser = parse_acks, default_value = "all", allow_negative_numbers = true)]
    request_required_acks: i16,
    #[command(flatten)]
    connection: ConnectionArguments,
}

struct RecordSender<'a> {
    arguments: &'a ProduceArguments,
    cluster: ClusterClient,
    leader_ids: Vec<i32>,
    /// The idempotent producer state for each partition, or `None` unless acks=all.
    producers: Option<Vec<BatchProducer>>,
    batch_builders: BTreeMap<u32, BatchBuilder>,
    batched_bytes: usize,
    batched_bytes_max: usize,
    /// The partition for records with no key.
    sticky_partition: u32,
}

impl<'a> RecordSender<'a> {
    fn new(arguments: &'a ProduceArguments) -> anyhow::Result<Self> {
        let mut cluster = arguments.connection.connect()?;
        let topic = &arguments.topic;
        let leader_ids =
            cluster.retry_until_topic_exists(|cluster| cluster.fetch_leaders(topic, true))?;
        let partition_count = leader_ids.len() as u32;
        ensure!(
            arguments.partition.unwrap_or(0) < partition_count,
            "topic {topic} has {partition_count} partitions, numbered from 0"
        );
        let mut producers = None;
        if arguments.request_required_acks == ACKS_ALL {
            let response = cluster.retry_request(|cluster| {
                init_producer_id(cluster.get_bootstrap_client()?, None, 0)
            })?;
            let producer = BatchProducer {
                id: ProducerId(response.id),
                epoch: response.epoch,
                base_sequence: 0,
            };
            producers = Some(vec![producer; partition_count as usize]);
        }
        // Ignore DescribeConfigs errors, since a producer may lack the DescribeConfigs permission.
        let topic_configs =
            configs::describe_configs(&mut cluster, &[ConfigEntity::from_topic(topic)])
                .unwrap_or_default()
                .concat();
        let max_message_bytes_config =
            topic_configs.iter().find(|setting| &*setting.name == "max.message.bytes");
        let max_message_bytes = max_message_bytes_config
            .and_then(|setting| setting.value.as_ref()?.parse::<usize>().ok());
        let header_bytes: usize =
            arguments.header.iter().map(|(key, value)| key.len() + value.len()).sum();
        Ok(Self {
            // Reserve half of `max.message.bytes` for the batch and record overhead.
            batched_bytes_max: max_message_bytes.map_or(
                FLUSH_THRESHOLD_BYTES,
                |max_message_bytes| {
                    FLUSH_THRESHOLD_BYTES.min(max_message_bytes.saturating_sub(header_bytes) / 2)
                },
            ),
            arguments,
            cluster,
            leader_ids,
            producers,
            batch_builders: BTreeMap::new(),
            batched_bytes: 0,
            sticky_partition: fastrand::u32(..partition_count),
        })
    }

    /// Sends all of `batches`, and waits for the acknowledgements unless acks=0.
    fn flush(&mut self) -> Result<(), uringlog_client::Error> {
        let ProduceArguments { topic, compression_codec, request_required_acks: acks, .. } =
            self.arguments;
        let mut pending_batches = BTreeMap::new();
        for (partition_index, builder) in std::mem::take(&mut self.batch_builders) {
            let producer = self.producers.as_mut().map(|producers| {
                let producer = producers[partition_index as usize];
                producers[partition_index as usize].base_sequence =
                    producer.compute_next_sequence(builder.record_count());
                producer
            });
            pending_batches.insert(
                partition_index as i32,
                Bytes::from(builder.finish(*compression_codec, producer)),
            );
        }
        self.batched_bytes = 0;
        self.sticky_partition = (self.sticky_partition + 1) % self.leader_ids.len() as u32;
        let mut is_retry = false;
        self.cluster.retry_until_topic_exists(|cluster| {
            if std::mem::replace(&mut is_retry, true) {
                self.leader_ids
                    .iter_mut()
                    .zip(cluster.fetch_leaders(topic, false)?)
                    .for_each(|(leader, current_leader)| *leader = current_leader);
            }
            while let Some(leader) = pending_batches
                .keys()
                .next()
                .map(|partition_index| self.leader_ids[*partition_index as usize])
            {
                let leader_batches: Vec<_> = pending_batches
                    .iter()
                    .filter(|(partition_index, _)| {
                        self.leader_ids[**partition_index as usize] == leader
                    })
                    .map(|(partition_index, batch)| (*partition_index, batch.clone()))
                    .collect();
                send_batches(cluster, topic, *acks, leader, &leader_batches)?;
                leader_batches
                    .iter()
                    .for_each(|(partition_index, _)| drop(pending_batches.remove(partition_index)));
            }
            Ok(())
        })
    }
}

fn send_batches(
    cluster: &mut ClusterClient,
    topic: &str,
    acks: i16,
    leader_id: i32,
    batches: &[(i32, Bytes)],
) -> Result<(), uringlog_client::Error> {
    let partitions = batches.iter().map(|(partition_index, batch)| {
        PartitionProduceData::default()
            .with_index(*partition_index)
            .with_records(Some(batch.clone()))
    });
    let topic_data = TopicProduceData::default()
        .with_name(to_str_bytes(topic).into())
        .with_partition_data(partitions.collect());
    let request = ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(cluster.config().timeout_ms())
        .with_topic_data(vec![topic_data]);
    let client = cluster.get_node_client(leader_id)?;
    let version = client.negotiate_version(ApiKey::Produce, VersionRange { min: 3, max: 12 })?;
    if acks == ACKS_NONE {
        return Ok(client.send_request(&request, version).map(drop)?);
    }
    let topic_responses = client.call_with_version(&request, version)?.responses;
    topic_responses.iter().flat_map(|topic| &topic.partition_responses).try_for_each(|result| {
        check_error_code(
            format_args!("{topic}-{}", result.index),
            result.error_code,
            result.error_message.as_deref(),
        )
    })
}

pub(crate) fn run_produce(arguments: &ProduceArguments) -> anyhow::Result<ExitCode> {
    let properties = FormatProperties::new(PRODUCER_DEFAULTS, &arguments.property)?;
    let clock = Clock::default();
    let mut sender = RecordSender::new(arguments)?;
    let mut line = Vec::new();
    let mut input =
        BufReader::with_capacity(FLUSH_THRESHOLD_BYTES, decode_stream(io::stdin().lock()));
    let mut acknowledged_line_count = 0;
    for line_number in 1.. {
        let mut flush_batches =
            |sender: &mut RecordSender<'_>| match sender.batch_builders.is_empty() {
                true => Ok(()),
                false => sender
                    .flush()
                    .with_context(|| {
                        format!(
                            "line {} and later lines may not be stored",
                            acknowledged_line_count + 1
                        )
                    })
                    .map(|()| acknowledged_line_count = line_number - 1),
            };
        if !input.buffer().contains(&b'\n') {
            flush_batches(&mut sender)?;
        }
        line.clear();
        if input
            .by_ref()
            .take(LINE_BYTES_MAX)
            .read_until(b'\n', &mut line)
            .context("cannot read standard input")?
            == 0
        {
            break;
        }
        let text = line
            .strip_suffix(b"\n")
            .map_or(&line[..], |text| text.strip_suffix(b"\r").unwrap_or(text));
        let parse_result = if (line.len() as u64) < LINE_BYTES_MAX {
            properties.parse_line(text)
        } else {
            Err(anyhow::anyhow!("the line is longer than 64 MiB"))
        };
        if parse_result.is_err() || sender.batched_bytes + line.len() > sender.batched_bytes_max {
            flush_batches(&mut sender)?;
        }
        let mut record = parse_result
            .with_context(|| format!("line {line_number} was not sent, nor any later line"))?;
        record.headers.extend(
            arguments.header.iter().map(|(key, value)| (key.as_bytes(), Some(value.as_bytes()))),
        );
        let key_partition =
            record.key.map(|key| partition_for_key(key, sender.leader_ids.len() as u32));
        let batch_builder = sender
            .batch_builders
            .entry(arguments.partition.or(key_partition).unwrap_or(sender.sticky_partition))
            .or_default();
        let previous_batch_size = batch_builder.size();
        batch_builder.push(clock.now().unix_ms, record.key, record.value, &record.headers);
        sender.batched_bytes += batch_builder.size() - previous_batch_size;
    }
    Ok(ExitCode::SUCCESS)
}
