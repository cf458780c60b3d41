//! Performs a session's individual runs, and owns the broker and driver processes that they reuse.

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use uringlog_bench::{
    BenchmarkRunner, CellConfig, ClientDriver, ClientLibrary, ClusterAdmin, DriverProcess, Error,
    LoadSpec, LocalBroker, Rate, RunResult,
};
use uringlog_client::{ClientConfig, ClientConfigFile, wait_for_nodes};
use uringlog_config::read_properties;
use uringlog_io::Backend;
use uringlog_wire::Address;

use crate::doctor::measure_sustained_write;
use crate::peers::ClusterTopology;
use crate::run_estimate::{estimate_retained_bytes, estimate_written_bytes};
use crate::schedule::ScheduledRun;
use crate::values::get_enum_name;
use crate::warmup::WarmJvms;
use crate::{
    BenchmarkCase, BenchmarkSession, BrokerUnderTest, CellResult, Durability, ProducerClient,
    SessionObserver,
};

const MEMORY_RESERVE_BYTES_MAX: u64 = 6 << 30;
const CLUSTER_JOIN_TIMEOUT: Duration = Duration::from_secs(120);
const EXIT_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// A locally started broker that can be reused across runs.
struct BrokerInstance {
    broker_name: String,
    case: BenchmarkCase,
    broker: LocalBroker,
    /// The keys of the warm-ups that have completed on this broker.
    warmed_load_keys: HashSet<String>,
    is_flush_enabled: bool,
}

/// A driver process that can be reused across runs.
struct DriverInstance {
    process: DriverProcess,
    /// The keys of the warm-ups that have completed in this driver.
    warmed_load_keys: HashSet<String>,
}

/// The idle processes of a session. The brokers are suspended.
#[derive(Default)]
pub(crate) struct ProcessPool {
    brokers: Vec<BrokerInstance>,
    drivers: Vec<DriverInstance>,
}

impl ProcessPool {
    pub(crate) fn stop_brokers(&mut self) {
        self.brokers.clear();
    }
}

/// One run of a cell, or only its JVM warm-up.
struct RunRequest<'a> {
    cell_result: &'a CellResult,
    /// The settings and rate of each concurrent load.
    loads: Vec<(CellConfig, LoadSpec)>,
    scheduled_start_time: Option<SystemTime>,
    is_warmup_only: bool,
}

impl BenchmarkSession {
    /// Starts the broker for the cell at `cell_index`. Returns `None` for an external cluster.
    fn start_broker(&mut self, cell_index: usize) -> anyhow::Result<Option<BrokerInstance>> {
        let cell_result = &self.results.cells[cell_index];
        let case = &cell_result.case;
        let topology = ClusterTopology {
            node_count: case.nodes.into(),
            has_failover: case.outage.is_some(),
            has_tls: case.tls,
        };
        let Some((broker, broker_info)) = self.find_broker(&cell_result.broker).start_broker(
            &case.broker_settings,
            &case.uringlog_settings,
            self.data_directory.as_deref(),
            &cell_result.cores.broker,
            topology,
        )?
        else {
            return Ok(None);
        };
        if case.nodes > 1 {
            let config = ClientConfig::new(
                broker.addresses().into(),
                &case.cell.client_id,
                CLUSTER_JOIN_TIMEOUT,
            );
            wait_for_nodes(&config, case.nodes.into())
                .map_err(|error| attribute_error_to_broker_exit(Some(&broker), error.into()))?;
        }
        let startups = &mut self
            .results
            .brokers
            .entry(cell_result.broker.clone())
            .or_insert(broker_info)
            .startups;
        if self.measures_baselines
            && case.nodes == 1
            && !case.tls
            && case.broker_settings.is_empty()
            && case.uringlog_settings.is_empty()
        {
            startups.push(
                broker
                    .measure_startup()
                    .map_err(|error| attribute_error_to_broker_exit(Some(&broker), error.into()))?,
            );
        }
        Ok(Some(BrokerInstance {
            broker_name: cell_result.broker.clone(),
            case: case.clone(),
            broker,
            warmed_load_keys: HashSet::new(),
            is_flush_enabled: false,
        }))
    }

    /// Removes the broker for the cell at `cell_index` from `pool`, or starts it.
    fn take_broker(
        &mut self,
        cell_index: usize,
        pool: &mut ProcessPool,
    ) -> anyhow::Result<Option<BrokerInstance>> {
        let CellResult { broker, case, cores, .. } = &self.results.cells[cell_index];
        // One JVM serves both layouts, so that it needs only one warm-up.
        let is_movable = matches!(self.find_broker(broker), BrokerUnderTest::Kafka(_));
        let is_reusable = |instance: &BrokerInstance| {
            instance.broker_name == *broker
                && instance.case.can_share_process(case)
                && instance.case.uringlog_settings == case.uringlog_settings
                && (is_movable || instance.case.layout == case.layout)
        };
        let Some(position) = pool.brokers.iter().position(is_reusable) else {
            return self.start_broker(cell_index);
        };
        let mut instance = pool.brokers.swap_remove(position);
        if is_movable {
            instance.broker.move_to_cores(&cores.broker)?;
        }
        Ok(Some(instance))
    }

    /// Removes the driver for the cell at `cell_index` from `pool`, or starts it. Returns `None` if
    /// the cell uses no client library.
    fn take_driver(
        &mut self,
        cell_index: usize,
        pool: &mut ProcessPool,
    ) -> anyhow::Result<Option<DriverInstance>> {
        let CellResult { case, cores, .. } = &self.results.cells[cell_index];
        let Some(library) = case.client.get_library() else { return Ok(None) };
        let cores = &cores.generator;
        let is_reusable = |instance: &DriverInstance| instance.process.library() == library;
        if let Some(position) = pool.drivers.iter().position(is_reusable) {
            let instance = pool.drivers.swap_remove(position);
            instance.process.move_to_cores(cores)?;
            return Ok(Some(instance));
        }
        let process = match library {
            ClientLibrary::Java => {
                self.kafka_installation.as_ref().map(|kafka| kafka.start_driver(cores))
            }
            ClientLibrary::Librdkafka => self
                .librdkafka_installation
                .as_ref()
                .map(|librdkafka| librdkafka.start_driver(cores)),
        };
        let process =
            process.context("the client library is not installed; run `uringlog install`")??;
        self.results.clients.insert(get_enum_name(&case.client), process.version().into());
        Ok(Some(DriverInstance { process, warmed_load_keys: HashSet::new() }))
    }

    fn build_loads(
        &self,
        cell_result: &CellResult,
        scheduled_run: ScheduledRun,
    ) -> Vec<(CellConfig, LoadSpec)> {
        let mut loads = scheduled_run.build_loads(&cell_result.case);
        for (cell, _) in &mut loads {
            self.find_broker(&cell_result.broker).apply_durability(cell, &cell_result.case);
        }
        loads
    }

    /// Performs `scheduled_run` of the cell at `cell_index`, after any JVM warm-up that it needs. If
    /// `is_warmup_only`, performs only that warm-up, and returns `None`.
    pub(crate) fn execute_run(
        &mut self,
        cell_index: usize,
        scheduled_run: ScheduledRun,
        is_warmup_only: bool,
        pool: &mut ProcessPool,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<Option<RunResult>> {
        let mut driver = self.take_driver(cell_index, pool)?;
        let mut instance = self.take_broker(cell_index, pool)?;
        observer.set_scratch_directories(
            pool.brokers
                .iter()
                .chain(&instance)
                .map(|instance| instance.broker.directory().into())
                .collect(),
        );
        let cell_result = &self.results.cells[cell_index];
        let loads = self.build_loads(cell_result, scheduled_run);
        let (first_cell, _) = &loads[0];
        let has_retention = estimate_retained_bytes(first_cell).is_some();
        let scheduled_start_time =
            self.shared_schedule.as_mut().filter(|_| !is_warmup_only).map(|schedule| {
                let run_interval =
                    first_cell.warmup + first_cell.duration + schedule.inter_run_delay;
                let next_start_time = schedule.next_start_time + run_interval;
                std::mem::replace(&mut schedule.next_start_time, next_start_time)
            });
        let request = RunRequest { cell_result, loads, scheduled_start_time, is_warmup_only };
        let run = self
            .run_on_processes(&request, instance.as_mut(), driver.as_mut(), observer)
            .map_err(|error| {
                attribute_error_to_broker_exit(
                    instance.as_ref().map(|instance| &instance.broker),
                    error,
                )
            })?;
        // After a failed run, `instance` and `driver` are dropped and the next cell starts new ones. A
        // cluster with an `outage` is also dropped, because it would treat suspension as node
        // failure.
        if let Some(instance) = instance.filter(|instance| instance.case.outage.is_none()) {
            instance.broker.set_suspended(true)?;
            pool.brokers.push(instance);
        }
        pool.drivers.extend(driver);
        if let Some(RunResult { log_bytes, .. }) = run
            && self.measures_baselines
            && !has_retention
            && log_bytes > self.results.host.memory_bytes
        {
            let check_interrupted =
                || observer.should_continue(1.0).then_some(()).ok_or(Error::Interrupted);
            self.results.sustained_write_mb_per_s.push(measure_sustained_write(
                self.data_directory.as_deref(),
                log_bytes,
                MEMORY_RESERVE_BYTES_MAX,
                check_interrupted,
            )?);
        }
        Ok(run)
    }

    fn build_runner<'a>(
        &self,
        request: &RunRequest<'_>,
        broker: Option<&'a LocalBroker>,
        driver: Option<&'a DriverProcess>,
        addresses: &[Address],
        client_config: &ClientConfigFile,
    ) -> anyhow::Result<BenchmarkRunner<'a>> {
        let (cell, _) = &request.loads[0];
        let build_driver = |process: &'a DriverProcess| {
            let file_properties = client_config.path.as_deref().map(read_properties).transpose()?;
            let file_properties = file_properties
                .into_iter()
                .flatten()
                .map(|property| (property.name, property.value));
            let connection_properties =
                process.library().build_connection_properties(addresses, file_properties);
            anyhow::Ok(ClientDriver { process, connection_properties })
        };
        let config =
            ClientConfig::new(addresses.into(), &cell.client_id, cell.producer.request_timeout);
        Ok(BenchmarkRunner {
            cluster_admin: ClusterAdmin::new(config.with_security(client_config.security.clone())),
            broker,
            driver: driver.map(build_driver).transpose()?,
            cores: request.cell_result.cores.generator.clone(),
            backend: Backend::detect().0,
            log_bytes_max: self.disk_bytes_max,
            memory_reserve_bytes: 0,
            memory_reserve_timeout: if self.is_prefault_time_limited {
                cell.duration / 2
            } else {
                Duration::MAX
            },
            scheduled_start_time: None,
            outage: None,
        })
    }

    fn run_on_processes(
        &self,
        request: &RunRequest<'_>,
        instance: Option<&mut BrokerInstance>,
        driver: Option<&mut DriverInstance>,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<Option<RunResult>> {
        let case = &request.cell_result.case;
        let broker_under_test = self.find_broker(&request.cell_result.broker);
        let (broker, kafka_state) = instance
            .map(|BrokerInstance { broker, warmed_load_keys, is_flush_enabled, .. }| {
                (&*broker, (warmed_load_keys, is_flush_enabled))
            })
            .unzip();
        let (kafka_keys, is_flush_enabled) =
            kafka_state.filter(|_| matches!(broker_under_test, BrokerUnderTest::Kafka(_))).unzip();
        let (driver, driver_keys) = driver
            .map(|DriverInstance { process, warmed_load_keys, .. }| (&*process, warmed_load_keys))
            .unzip();
        let java_client_keys = driver_keys.filter(|_| case.client == ProducerClient::Java);
        broker.map(|broker| broker.set_suspended(false)).transpose()?;
        let (addresses, client_config) =
            broker_under_test.resolve_bootstrap_config(case, broker)?;
        let mut runner = self.build_runner(request, broker, driver, &addresses, &client_config)?;
        let is_synced = case.durability == Durability::Synced;
        if is_flush_enabled
            .is_some_and(|is_enabled| std::mem::replace(is_enabled, is_synced) != is_synced)
        {
            runner
                .cluster_admin
                .set_cluster_default("log.flush.interval.messages", is_synced.then_some("1"))?;
        }
        // A run of `max_rate_repeats` uses the warm-up of the case's other runs.
        let warmup_loads = match request.cell_result.runs.len() < case.count_regular_runs() {
            true => &request.loads,
            false => &self.build_loads(
                request.cell_result,
                ScheduledRun { load: case.cell.loads[0], is_probe: false },
            ),
        };
        let mut jvms = WarmJvms { kafka_keys, java_client_keys };
        jvms.warm_up(&runner, request.cell_result, warmup_loads, observer)?;
        if request.is_warmup_only {
            return Ok(None);
        }
        runner.scheduled_start_time = request.scheduled_start_time;
        if broker.is_some() {
            runner.memory_reserve_bytes = estimate_reserve_bytes(request, &runner);
            runner.outage = case.outage;
        }
        let Some(kafka) = self
            .kafka_installation
            .as_ref()
            .filter(|_| case.client == ProducerClient::ProducerPerformance)
        else {
            let loads = Vec::from_iter(request.loads.iter().map(|(cell, load)| (cell, *load)));
            return Ok(Some(runner.run_concurrent_loads(&loads, observer)?));
        };
        let (cell, load) = &request.loads[0];
        let payload_file = create_payload_file(cell.record_size)?;
        let build_command = |topic: &str| {
            kafka.build_producer_performance_command(
                cell,
                *load,
                &addresses,
                &client_config,
                topic,
                payload_file,
            )
        };
        Ok(Some(runner.run_external_producer(cell, *load, build_command, observer)?))
    }
}

/// Estimates the page cache that `request` fills, from the cell's earlier runs if it has any.
fn estimate_reserve_bytes(request: &RunRequest<'_>, runner: &BenchmarkRunner<'_>) -> u64 {
    let is_max_rate = request.loads.iter().any(|(_, load)| load.rate == Rate::Max);
    let similar_runs =
        request.cell_result.runs.iter().filter(|run| run.target_rate.is_none() == is_max_rate);
    let previous_log_bytes = similar_runs.map(|run| run.log_bytes / 4 * 5 + (128 << 20)).max();
    let client = request.cell_result.case.client;
    let estimated_bytes =
        request.loads.iter().map(|(cell, load)| estimate_written_bytes(cell, load.rate, client));
    let (first_cell, _) = &request.loads[0];
    previous_log_bytes
        .unwrap_or(estimated_bytes.fold(0, u64::saturating_add).saturating_mul(2))
        .saturating_mul(runner.get_replica_count(first_cell))
        .min(MEMORY_RESERVE_BYTES_MAX)
}

/// Creates an unlinked file with one random alphanumeric line of `record_size` bytes.
fn create_payload_file(record_size: usize) -> std::io::Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    let payload_text: String =
        std::iter::repeat_with(fastrand::alphanumeric).take(record_size).collect();
    writeln!(file, "{payload_text}")?;
    Ok(file)
}

/// Replaces `error` with the exit status of `broker` if it has exited. An exiting process closes
/// its sockets before it can be reaped, so the check is repeated after [`EXIT_GRACE_PERIOD`].
fn attribute_error_to_broker_exit(
    broker: Option<&LocalBroker>,
    error: anyhow::Error,
) -> anyhow::Error {
    let detect_exit = |broker: &LocalBroker| {
        broker.check_nodes_running().err().or_else(|| {
            std::thread::sleep(EXIT_GRACE_PERIOD);
            broker.check_nodes_running().err()
        })
    };
    broker.filter(|_| !is_interruption(&error)).and_then(detect_exit).map_or(error, Into::into)
}

pub(crate) fn is_interruption(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Interrupted))
}
