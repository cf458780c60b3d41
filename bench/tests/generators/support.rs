//! Runs the load generator against an in-process broker, through a fault-injecting proxy.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uringlog_bench::*;
use uringlog_broker::{Broker, Settings};
use uringlog_client::ClientConfig;
use uringlog_io::Backend;
use uringlog_storage::batch::Codec;

/// Maps the index of a Produce request to the `ProxyAction` to apply.
pub(crate) type FaultPolicy = fn(usize) -> ProxyAction;

pub(crate) enum ProxyAction {
    Forward,
    Discard,
    Duplicate,
    /// Forwards the request, but closes the client connection before the response.
    ForwardAndDisconnect,
    Delay(Duration),
    /// Rewrites an aborting EndTxn request to commit. For EndTxn, the policy receives `usize::MAX`.
    RewriteAbortToCommit,
}

fn forward_requests(
    mut client: TcpStream,
    mut broker: TcpStream,
    produce_request_count: &Mutex<usize>,
    fault_policy: FaultPolicy,
) -> std::io::Result<()> {
    loop {
        let mut frame = vec![0; 4];
        client.read_exact(&mut frame)?;
        frame.resize(4 + u32::from_be_bytes(frame[..].try_into().unwrap()) as usize, 0);
        client.read_exact(&mut frame[4..])?;
        let mut action = ProxyAction::Forward;
        if frame[4..6] == [0, 0] {
            let mut produce_request_count = produce_request_count.lock().unwrap();
            action = fault_policy(*produce_request_count);
            *produce_request_count += 1;
        }
        if frame[4..8] == [0, 26, 0, 1]
            && matches!(fault_policy(usize::MAX), ProxyAction::RewriteAbortToCommit)
        {
            *frame.last_mut().unwrap() = 1;
        }
        match action {
            ProxyAction::Forward | ProxyAction::RewriteAbortToCommit => {}
            ProxyAction::Discard => continue,
            ProxyAction::Duplicate => broker.write_all(&frame)?,
            ProxyAction::ForwardAndDisconnect => client.shutdown(Shutdown::Both)?,
            ProxyAction::Delay(delay) => std::thread::sleep(delay),
        }
        broker.write_all(&frame)?;
    }
}

fn run_proxy(listener: TcpListener, broker_address: SocketAddr, fault_policy: FaultPolicy) {
    let produce_request_count = Arc::new(Mutex::new(0));
    for client_stream in listener.incoming().flatten() {
        let Ok(broker) = TcpStream::connect(broker_address) else { return };
        [&client_stream, &broker].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        let mut broker_reader = broker.try_clone().unwrap();
        let mut client_writer = client_stream.try_clone().unwrap();
        std::thread::spawn(move || std::io::copy(&mut broker_reader, &mut client_writer));
        let produce_request_count = produce_request_count.clone();
        std::thread::spawn(move || {
            forward_requests(client_stream, broker, &produce_request_count, fault_policy)
        });
    }
}

pub(crate) struct NoOpListener;

impl ProgressListener for NoOpListener {
    fn should_continue(&mut self, _: f64) -> bool {
        true
    }
}

/// Calls `run_loads` with a runner for a new broker, and checks that only `internal_topic_count`
/// topics remain afterwards.
pub(crate) fn run_on_new_broker<T>(
    backend: Backend,
    fault_policy: FaultPolicy,
    internal_topic_count: usize,
    run_loads: impl FnOnce(&BenchmarkRunner<'_>) -> T,
) -> T {
    let data_directory = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_address = listener.local_addr().unwrap();
    let mut settings = Settings::new([
        ("listeners", "127.0.0.1:0"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("advertised.listeners", &proxy_address.to_string()),
    ])
    .unwrap();
    settings.data_directory = data_directory.path().into();
    settings.cores = uringlog_io::cores::get_allowed_cores().unwrap().into_iter().take(2).collect();
    let cores = settings.cores.repeat(2);
    settings.temporary = true;
    let broker = Broker::start(settings).unwrap();
    let broker_address = broker.address();
    std::thread::spawn(move || run_proxy(listener, broker_address, fault_policy));
    let cluster_admin = ClusterAdmin::new(ClientConfig::new(
        vec![proxy_address.into()],
        "test",
        Duration::from_secs(60),
    ));
    let runner = BenchmarkRunner {
        outage: None,
        cluster_admin,
        broker: None,
        driver: None,
        cores,
        backend,
        log_bytes_max: 20 << 20,
        memory_reserve_bytes: 0,
        memory_reserve_timeout: Duration::ZERO,
        scheduled_start_time: None,
    };
    let results = run_loads(&runner);
    assert_eq!(
        std::fs::read_dir(data_directory.path().join("topics")).unwrap().count(),
        internal_topic_count
    );
    results
}

pub(crate) fn run_all_loads(
    backend: Backend,
    cell: &CellConfig,
    fault_policy: FaultPolicy,
) -> Vec<RunResult> {
    let internal_topic_count = match (cell.producer.transactions, cell.consumer.commit_interval_ms)
    {
        (Some(_), _) => 2,
        (None, commit_interval_ms) => commit_interval_ms.is_some().into(),
    };
    run_on_new_broker(backend, fault_policy, internal_topic_count, |runner| {
        cell.loads
            .iter()
            .map(|load| runner.run_cell(cell, *load, &mut NoOpListener).unwrap())
            .collect()
    })
}

pub(crate) fn run_cell(cell: &CellConfig, fault_policy: FaultPolicy) -> RunResult {
    run_all_loads(Backend::detect().0, cell, fault_policy).remove(0)
}

/// Builds a cell that sends 400 records, one per batch.
pub(crate) fn build_cell(acks: Acks) -> CellConfig {
    let timeout = Duration::from_secs(60);
    CellConfig {
        producer: ProducerSettings {
            acks,
            batch_size: 1,
            linger_ms: 0,
            in_flight: 5,
            idempotence: acks == Acks::All,
            compression: Codec::None,
            partitioning: Partitioning::Sticky,
            keys: 100,
            key_skew: 0.0,
            partition: None,
            send_mode: SendMode::Pipelined,
            retries: 100,
            retry_backoff: Duration::from_millis(1),
            request_timeout: timeout,
            delivery_timeout: timeout,
            max_block: timeout,
            buffer_memory: 1 << 20,
            max_request_size: 1 << 20,
            transactions: None,
        },
        consumer: ConsumerSettings {
            fan_out: 1,
            consumers: None,
            commit_interval_ms: None,
            backlog_bytes: 0,
            cold: false,
            fetch_min_bytes: 1,
            fetch_max_bytes: 1 << 20,
            partition_fetch_bytes: 100_000,
            fetch_max_wait: Duration::from_millis(100),
        },
        shape: TrafficShape::default(),
        record_size: 100,
        compressibility: 0.5,
        payload_pool: None,
        payload_file: None,
        seed: 1,
        topics: 1,
        volume_bytes: None,
        producers: 1,
        partitions: 1,
        replication_factor: None,
        topic_config: Default::default(),
        producer_config: Default::default(),
        consumer_config: Default::default(),
        client_id: "test".into(),
        outage_timeout_ms: None,
        warmup: Duration::ZERO,
        duration: Duration::from_millis(200),
        loads: vec![LoadSpec { rate: Rate::Fixed(2000.0), read_mode: ReadMode::Tail }],
    }
}
