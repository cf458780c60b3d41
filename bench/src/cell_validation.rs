//! Checks that a cell's settings are in range and consistent with each other.

use std::time::Duration;

use crate::cell::IDEMPOTENT_IN_FLIGHT_MAX;
use crate::{
    CellConfig, ConsumerSettings, Error, PayloadFormat, ProducerSettings, Rate, ReadMode, SendMode,
    SizeDistribution, TransactionSettings, VALUE_METADATA_BYTES,
};

/// The maximum producer count, since `ValueMetadata::producer_index` has 16 bits.
const PRODUCERS_MAX: usize = 1 << 16;
const BATCH_BYTES_MAX: usize = 64 << 20;
const SKEWED_KEYS_MAX: u64 = 10_000_000;
const PARTITIONS_MAX: u64 = 1_000_000;
/// The maximum of topics × partitions × producers × fan-out. Bounds the load generator's memory,
/// since each client keeps per-partition state.
const PARTITION_QUEUES_MAX: u64 = 10_000_000;
const RUN_DURATION_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
const IN_FLIGHT_MAX: usize = 1 << 20;
const HEADERS_MAX: usize = 1000;
/// The maximum size of a key or a header value.
const FIELD_BYTES_MAX: usize = 64 << 10;
/// The maximum number of consumer group members, or of producers of a client library. Each has at
/// least one thread.
const CLIENT_THREADS_MAX: usize = 2000;

/// Returns [`Error::InvalidSettings`] with the formatted message unless `$condition` holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(Error::InvalidSettings(format!($($message)+)));
        }
    };
}

impl ProducerSettings {
    fn validate_transactions(&self) -> Result<(), Error> {
        let Some(TransactionSettings { size, abort_share, .. }) = self.transactions else {
            return Ok(());
        };
        require!(
            self.idempotence,
            "transactions require idempotence: acks=all, retries above 0, and in-flight at most \
             {IDEMPOTENT_IN_FLIGHT_MAX}"
        );
        require!(
            self.send_mode != SendMode::FireAndForget,
            "transactions cannot be combined with send=fire-and-forget"
        );
        require!(size > 0, "transaction-size must be above 0");
        require!(
            (0.0..=0.9).contains(&abort_share),
            "abort-share must be 0 to 0.9, not {abort_share}"
        );
        Ok(())
    }

    fn validate(&self) -> Result<(), Error> {
        let Self { keys, key_skew, in_flight, .. } = *self;
        require!((0.0..=10.0).contains(&key_skew), "key-skew must be 0 to 10, not {key_skew}");
        require!(
            key_skew == 0.0 || keys <= SKEWED_KEYS_MAX,
            "keys must be at most {SKEWED_KEYS_MAX} with a key-skew, not {keys}"
        );
        require!(keys > 0, "keys must be above 0");
        require!(
            (1..=IN_FLIGHT_MAX).contains(&in_flight),
            "in-flight must be 1 to {IN_FLIGHT_MAX}, not {in_flight}"
        );
        require!(
            !self.idempotence || self.can_be_idempotent(),
            "idempotence needs acks=all, retries above 0, and in-flight at most \
             {IDEMPOTENT_IN_FLIGHT_MAX}; found acks={}, retries={} and in-flight={in_flight}",
            self.acks,
            self.retries
        );
        self.validate_transactions()
    }
}

impl CellConfig {
    /// Checks the producer, partition and queue counts against `PRODUCERS_MAX`, `PARTITIONS_MAX`
    /// and `PARTITION_QUEUES_MAX`, and that `payload_pool` × `record_size` is at most 1 GiB.
    pub fn validate_scale(&self) -> Result<(), Error> {
        let queue_count = self
            .partition_count()
            .saturating_mul(self.producers as u64)
            .saturating_mul(self.consumer.fan_out.max(1) as u64);
        let producer_count = self.producer_count();
        let partition_count = self.partition_count();
        let pool_bytes = self.payload_pool.unwrap_or(1).saturating_mul(self.record_size);
        require!(
            producer_count <= PRODUCERS_MAX,
            "one generator supports at most {PRODUCERS_MAX} producers, not {producer_count}"
        );
        require!(
            partition_count <= PARTITIONS_MAX,
            "one generator supports at most {PARTITIONS_MAX} partitions, not {partition_count}"
        );
        require!(
            queue_count <= PARTITION_QUEUES_MAX,
            "topics × partitions × producers × fan-out must be at most {PARTITION_QUEUES_MAX}, \
             not {queue_count}"
        );
        let member_count = self.count_group_members();
        require!(
            member_count <= CLIENT_THREADS_MAX,
            "one generator supports at most {CLIENT_THREADS_MAX} consumer group members, not \
             {member_count}"
        );
        require!(
            pool_bytes <= 1 << 30,
            "payload-pool × record-size must be at most 1 GiB, not {pool_bytes} bytes"
        );
        Ok(())
    }

    /// Checks that each setting is in range and consistent with the other settings.
    pub fn validate(&self) -> Result<(), Error> {
        let Self { producer, record_size, partitions, compressibility, .. } = self;
        require!(
            *record_size >= VALUE_METADATA_BYTES,
            "record-size must be at least {VALUE_METADATA_BYTES} bytes to hold the sequence number and \
             timestamp, not {record_size}"
        );
        for (setting_name, bytes) in
            [("record-size", *record_size), ("batch-size", producer.batch_size)]
        {
            require!(
                bytes <= BATCH_BYTES_MAX,
                "{setting_name} must be at most 64 MiB, not {bytes} bytes"
            );
        }
        self.validate_shape()?;
        let min_buffer_bytes = 2 * self.compute_mean_record_bytes().max(64);
        require!(
            producer.buffer_memory >= min_buffer_bytes,
            "buffer-memory must hold two records ({min_buffer_bytes} bytes), not {} bytes",
            producer.buffer_memory
        );
        require!(
            self.producer_count() > 0 && *partitions > 0,
            "topics, partitions and producers must each be above 0"
        );
        if let Some(partition) = producer.partition {
            require!(
                partition < *partitions,
                "partition {partition} does not exist in a topic with {partitions} partitions"
            );
        }
        require!(self.payload_pool != Some(0), "payload-pool must be above 0");
        require!(
            (0.0..=1.0).contains(compressibility),
            "compressibility must be 0 to 1, not {compressibility}"
        );
        require!(
            self.client_id.len() <= 1000,
            "client-id must be at most 1000 bytes, not {}",
            self.client_id.len()
        );
        self.validate_loads()?;
        self.validate_durations()?;
        producer.validate()
    }

    /// Checks that the cell has no settings that only a client library accepts.
    pub fn validate_for_generator(&self) -> Result<(), Error> {
        require!(
            self.producer_config.is_empty() && self.consumer_config.is_empty(),
            "producer-config and consumer-config require the suite key client=java or client=librdkafka"
        );
        Ok(())
    }

    /// Checks that a client library can run the cell.
    pub fn validate_for_driver(&self) -> Result<(), Error> {
        let producer = &self.producer;
        require!(
            producer.send_mode == SendMode::Pipelined,
            "a client library supports only send=pipelined"
        );
        require!(
            producer.transactions.is_none_or(|transactions| transactions.kip_890.is_none()),
            "a client library selects the transaction protocol, so kip-890 cannot be set"
        );
        require!(
            self.consumer.fan_out == 0
                || self.loads.iter().all(|load| load.read_mode == ReadMode::Tail),
            "a client library supports only consume=tail; use backlog for a catch-up read"
        );
        require!(
            self.producer_count() <= CLIENT_THREADS_MAX,
            "one generator supports at most {CLIENT_THREADS_MAX} producers of a client library, not {}",
            self.producer_count()
        );
        Ok(())
    }

    fn validate_shape(&self) -> Result<(), Error> {
        let shape = &self.shape;
        let payload_sources = [
            ("a record-size distribution", shape.record_sizes.is_some()),
            ("payload-lines", shape.payload_lines.is_some()),
            ("payload=json", shape.payload == PayloadFormat::Json),
            ("payload-file", self.payload_file.is_some()),
            // `payload_file` takes precedence over `payload_pool`.
            ("payload-pool", self.payload_pool.is_some() && self.payload_file.is_none()),
        ];
        let source_names = Vec::from_iter(
            payload_sources.iter().filter_map(|(name, is_set)| is_set.then_some(*name)),
        );
        require!(source_names.len() <= 1, "{} cannot be combined", source_names.join(" and "));
        for (setting_name, distribution, bounds) in [
            ("record-size", &shape.record_sizes, VALUE_METADATA_BYTES..=BATCH_BYTES_MAX),
            ("key-size", &shape.key_size, 1..=FIELD_BYTES_MAX),
            ("headers", &shape.headers, 0..=HEADERS_MAX),
            ("header-size", &shape.header_size, 0..=FIELD_BYTES_MAX),
        ] {
            let Some(distribution) = distribution else { continue };
            require!(
                bounds.contains(&distribution.min()) && bounds.contains(&distribution.max()),
                "{setting_name} must be {} to {}, not {distribution}",
                bounds.start(),
                bounds.end()
            );
        }
        if let Some(min_key_bytes) = shape.key_size.as_ref().map(SizeDistribution::min) {
            let key_count = self.producer.keys;
            require!(
                self.producer.partitioning.is_keyed(),
                "key-size requires partitioning=key or key-round-robin"
            );
            require!(
                min_key_bytes >= size_of::<u64>() || key_count <= 1 << (8 * min_key_bytes),
                "a key-size of {min_key_bytes} bytes cannot hold {key_count} distinct keys"
            );
        }
        Ok(())
    }

    fn validate_loads(&self) -> Result<(), Error> {
        let ConsumerSettings { fan_out, consumers, backlog_bytes, .. } = self.consumer;
        require!(fan_out <= 1000, "fan-out must be 0 to 1000, not {fan_out}");
        require!(
            fan_out > 0 || (backlog_bytes == 0 && !self.consumer.cold),
            "backlog and cold require a fan-out above 0"
        );
        require!(
            self.consumer.commit_interval_ms != Some(0),
            "commit-interval must be at least 1ms"
        );
        require!(
            fan_out > 0 || self.producer.transactions.is_none(),
            "transactions require a fan-out above 0, because end offsets include markers and so cannot show loss"
        );
        require!(consumers != Some(0), "consumers must be above 0");
        require!(!self.loads.is_empty(), "a cell must have at least one load");
        for load in &self.loads {
            require!(
                backlog_bytes == 0 || (load.read_mode == ReadMode::Tail && load.rate != Rate::Max),
                "backlog requires a fixed rate and consume=tail"
            );
            if let Rate::Fixed(rate) = load.rate {
                require!(
                    (0.001..=1e10).contains(&rate),
                    "a rate must be 0.001 to 10^10 records per second, not {rate}"
                );
            }
        }
        Ok(())
    }

    fn validate_durations(&self) -> Result<(), Error> {
        let producer = &self.producer;
        require!(!self.duration.is_zero(), "duration must be above 0");
        require!(!producer.request_timeout.is_zero(), "request-timeout must be above 0");
        for (setting_name, duration) in [
            ("warmup", self.warmup),
            ("duration", self.duration),
            ("retry-backoff", producer.retry_backoff),
            ("max-block-ms", producer.max_block),
            ("delivery-timeout", producer.delivery_timeout),
        ] {
            require!(
                duration <= RUN_DURATION_MAX,
                "{setting_name} must be at most 365 days, not {duration:?}"
            );
        }
        for (setting_name, timeout) in [
            ("request-timeout", producer.request_timeout),
            ("fetch-max-wait", self.consumer.fetch_max_wait),
        ] {
            require!(
                timeout.as_millis() <= i32::MAX as u128,
                "{setting_name} must be at most {} ms, not {timeout:?}",
                i32::MAX
            );
        }
        require!(
            Duration::from_millis(producer.linger_ms) < producer.delivery_timeout,
            "linger-ms ({}) must be below delivery-timeout ({} ms)",
            producer.linger_ms,
            producer.delivery_timeout.as_millis()
        );
        Ok(())
    }
}
