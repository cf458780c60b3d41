//! Measures a new broker's time to its first acknowledgement, and its idle resource usage.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use uringlog_client::{RetryPolicy, check_error_code};
use uringlog_storage::batch::{BatchBuilder, Codec};
use uringlog_storage::raw::Clock;
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::{MetadataRequest, ProduceRequest, TopicName};
use uringlog_wire::{Client, to_str_bytes};

use crate::meter::{self, UsageMeter};
use crate::{Error, LocalBroker};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
/// The backoff between attempts to produce the first record. The backoff adds to
/// `StartupMetrics::first_ack_ms`.
const FIRST_ACK_BACKOFF: Duration = Duration::from_millis(5);
const IDLE_SAMPLE_DURATION: Duration = Duration::from_secs(1);
/// The maximum number of idle samples. Sampling repeats until CPU usage is below
/// `IDLE_CPU_THRESHOLD`, because a JVM keeps JIT-compiling after startup.
const IDLE_SAMPLES_MAX: usize = 6;
const IDLE_CPU_THRESHOLD: f64 = 0.02;

/// The metrics of one broker startup on an empty data directory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartupMetrics {
    /// The time from spawning the process to an acks=all acknowledgement on an auto-created topic.
    pub first_ack_ms: f64,
    /// The peak resident set size during the last idle sample.
    pub idle_bytes: u64,
    /// The lowest CPU usage of any idle sample, in cores.
    pub idle_cpu: f64,
}

/// Auto-creates `topic`, and produces one record to partition 0 with acks=all, retrying under
/// `retry_policy`.
pub(crate) fn produce_first_record(
    client: &mut Client,
    topic: &str,
    retry_policy: RetryPolicy,
) -> Result<(), Error> {
    let topic_name = TopicName(to_str_bytes(topic));
    let mut batch_builder = BatchBuilder::default();
    batch_builder.push(Clock::default().now().unix_ms, None, Some(b"first"), &[]);
    let partition_data = PartitionProduceData::default()
        .with_records(Some(batch_builder.finish(Codec::None, None).into()));
    let topic_data = TopicProduceData::default()
        .with_name(topic_name.clone())
        .with_partition_data(vec![partition_data]);
    let produce_request = ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(10_000)
        .with_topic_data(vec![topic_data]);
    let metadata_request = MetadataRequest::default()
        .with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(topic_name))]));
    retry_policy.run_with_retries(Error::is_rejection, || {
        client.call(&metadata_request)?;
        let responses = client.call_with_version(&produce_request, 9)?.responses;
        let first_partition = responses.iter().flat_map(|topic| &topic.partition_responses).next();
        let error_code = first_partition.map_or(-1, |partition| partition.error_code);
        Ok(check_error_code(format_args!("{topic}-0"), error_code, None)?)
    })
}

impl LocalBroker {
    /// Measures the broker's time to first acknowledgement and its idle resource usage. Must be
    /// called immediately after `LocalBroker::start`.
    pub fn measure_startup(&self) -> Result<StartupMetrics, Error> {
        let mut client = Client::connect(self.address(), "uringlog-bench", STARTUP_TIMEOUT)?;
        let timeout = STARTUP_TIMEOUT.saturating_sub(self.spawn_time.elapsed());
        let retry_policy = RetryPolicy { timeout, backoff: FIRST_ACK_BACKOFF };
        match produce_first_record(&mut client, "first", retry_policy) {
            Err(Error::RequestRejected(reason)) => {
                return Err(Error::BrokerFailed(format!(
                    "the broker acknowledged no record within {STARTUP_TIMEOUT:?} of its start: {reason}"
                )));
            }
            result => result?,
        }
        let first_ack_ms = self.spawn_time.elapsed().as_secs_f64() * 1e3;
        let pid = self.pids().next().expect("a local broker has at least one process");
        let mut metrics = StartupMetrics { first_ack_ms, idle_bytes: 0, idle_cpu: f64::INFINITY };
        for _ in 0..IDLE_SAMPLES_MAX {
            meter::reset_peak_rss(pid);
            let usage_meter = UsageMeter::start(vec![pid], None)?;
            std::thread::sleep(IDLE_SAMPLE_DURATION);
            let usage = usage_meter.stop()?;
            metrics.idle_bytes = usage.generator_peak_rss_bytes;
            metrics.idle_cpu = metrics.idle_cpu.min(usage.generator_cpu_s / usage.elapsed_s);
            if metrics.idle_cpu < IDLE_CPU_THRESHOLD {
                break;
            }
        }
        Ok(metrics)
    }
}
