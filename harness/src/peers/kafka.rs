//! Starts Apache Kafka nodes in KRaft mode on the newest installed JDK, with the JVM flags of
//! `kafka-run-class.sh`.

use std::collections::BTreeMap;
use std::fs;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use tempfile::TempDir;
use uringlog_bench::{CellConfig, ClientLibrary, DriverProcess, LoadSpec, LocalBroker, Rate};
use uringlog_client::ClientConfigFile;
use uringlog_config::normalize_value;
use uringlog_wire::Address;

use super::ClusterTopology;
use super::clients::{PeerPackage, run_command};
use crate::BrokerInfo;

const LAUNCHER_SOURCE: &str = include_str!("../../peers/Launcher.java");
const DRIVER_SOURCE: &str = include_str!("../../peers/Driver.java");
/// The JVM flags from `kafka-run-class.sh`.
const JVM_FLAGS: [&str; 7] = [
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
];
const HEAP_FLAGS: [&str; 2] = ["-Xms2g", "-Xmx2g"];
/// The Java client's heap is prefaulted, because the first access to a page can be slow in a virtual
/// machine.
const DRIVER_HEAP_FLAGS: [&str; 2] = ["-Xms1g", "-XX:+AlwaysPreTouch"];
/// Shortens the wait for a new consumer group before each run from 3 s, on both brokers.
pub(super) const INITIAL_REBALANCE_DELAY_SETTING: (&str, &str) =
    ("group.initial.rebalance.delay.ms", "300");
/// Keeps the JIT compiler threads alive, so that their CPU time can be read.
const PERSISTENT_JIT_FLAG: &str = "-XX:-UseDynamicNumberOfCompilerThreads";
const FIXED_SETTINGS: [(&str, &str); 7] = [
    // The kernel sizes the socket buffers, as it does for uringlog.
    ("socket.send.buffer.bytes", "-1"),
    ("socket.receive.buffer.bytes", "-1"),
    ("replica.socket.receive.buffer.bytes", "-1"),
    INITIAL_REBALANCE_DELAY_SETTING,
    // With the default retry backoff, a transaction that immediately follows another waits 20 ms.
    ("add.partitions.to.txn.retry.backoff.ms", "1"),
    // Delays of 200 ms let Kafka delete a run's segments before the next run, and apply retention
    // from the first run.
    ("log.segment.delete.delay.ms", "200"),
    ("log.initial.task.delay.ms", "200"),
];
/// The Kafka timeouts that must not expire while Kafka is suspended for another broker's run.
const LIVENESS_TIMEOUT_KEYS: [&str; 3] =
    ["broker.session.timeout.ms", "controller.quorum.fetch.timeout.ms", "replica.lag.time.max.ms"];
const REPLICATION_FACTOR_KEYS: [&str; 3] = [
    "default.replication.factor",
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
];
const MIN_ISR_KEYS: [&str; 2] = ["min.insync.replicas", "transaction.state.log.min.isr"];

/// Returns the settings that differ from Kafka's defaults. The replication factor and the minimum
/// ISR match uringlog's defaults.
fn build_settings(topology: ClusterTopology) -> BTreeMap<String, String> {
    let numeric_settings = REPLICATION_FACTOR_KEYS
        .map(|setting_name| (setting_name, topology.node_count.min(3)))
        .into_iter()
        .chain(
            MIN_ISR_KEYS
                .map(|setting_name| (setting_name, if topology.node_count < 3 { 1 } else { 2 })),
        );
    // A replica fetcher thread syncs its partitions sequentially, so `num.replica.fetchers` is 2.
    let numeric_settings =
        numeric_settings.chain((topology.node_count > 1).then_some(("num.replica.fetchers", 2)));
    let numeric_settings = numeric_settings.chain(
        LIVENESS_TIMEOUT_KEYS
            .into_iter()
            .filter(|_| !topology.has_failover)
            .map(|setting_name| (setting_name, 864_000_000)),
    );
    numeric_settings
        .map(|(setting_name, value)| (setting_name, value.to_string()))
        .chain(FIXED_SETTINGS.map(|(setting_name, value)| (setting_name, value.into())))
        .map(|(setting_name, value)| (setting_name.into(), value))
        .collect()
}

/// A Kafka installation, and the JDK that runs it.
#[derive(Clone, Debug)]
pub struct KafkaInstallation {
    library_directory: PathBuf,
    version: String,
    jdk_home: PathBuf,
}

/// Finds the newest JDK in `JAVA_HOME`, `PATH` and `/usr/lib/jvm`.
fn find_newest_jdk() -> anyhow::Result<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let path_jdks = std::env::split_paths(&search_path).filter_map(|bin_directory| {
        Some(bin_directory.join("javac").canonicalize().ok()?.parent()?.parent()?.into())
    });
    let installed_jdks =
        fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten().map(|entry| entry.path());
    let read_jdk_version = |jdk_home: PathBuf| {
        let release_text = fs::read_to_string(jdk_home.join("release"))
            .ok()
            .filter(|_| jdk_home.join("bin/javac").exists())?;
        let version = release_text
            .lines()
            .find_map(|line| line.strip_prefix("JAVA_VERSION="))?
            .trim_matches('"');
        Some((
            version.split('.').map_while(|component| component.parse().ok()).collect::<Vec<u32>>(),
            jdk_home,
        ))
    };
    let jdk_homes = std::env::var_os("JAVA_HOME")
        .map(PathBuf::from)
        .into_iter()
        .chain(path_jdks)
        .chain(installed_jdks);
    let newest_jdk =
        jdk_homes.filter_map(read_jdk_version).max().filter(|(version, _)| version[..] >= [25][..]);
    let (_, jdk_home) =
        newest_jdk.context("Kafka requires JDK 25 or later; install one, or set JAVA_HOME")?;
    Ok(jdk_home)
}

impl KafkaInstallation {
    /// Finds the Kafka installation in `kafka_home`, which defaults to the directory that `uringlog
    /// install` uses.
    pub fn find(kafka_home: Option<&Path>) -> anyhow::Result<Self> {
        let kafka_home =
            kafka_home.map_or(PeerPackage::Kafka.get_default_directory(), PathBuf::from);
        let library_directory = std::path::absolute(kafka_home.join("libs"))?;
        let version =
            fs::read_dir(&library_directory).into_iter().flatten().flatten().find_map(|entry| {
                Some(
                    entry
                        .file_name()
                        .to_str()?
                        .strip_prefix("kafka_2.13-")?
                        .strip_suffix(".jar")?
                        .to_string(),
                )
            });
        let version = version.with_context(|| {
            format!(
                "no kafka_2.13 jar found in {}; run `uringlog install kafka`, or specify an \
                 installation with --kafka-home",
                library_directory.display()
            )
        })?;
        Ok(Self { library_directory, version, jdk_home: find_newest_jdk()? })
    }

    fn build_jdk_command(&self, tool_name: &str, extra_class_path: Option<&Path>) -> Command {
        let mut class_path = self.library_directory.join("*").into_os_string();
        let mut command = Command::new(self.jdk_home.join("bin").join(tool_name));
        extra_class_path.into_iter().for_each(|directory| {
            [":".as_ref(), directory.as_os_str()]
                .into_iter()
                .for_each(|class_path_part| class_path.push(class_path_part))
        });
        command.arg("-cp").arg(class_path);
        command
    }

    /// Formats the storage directory of the node configured in `properties_path`.
    fn format_storage(&self, properties_path: &Path) -> anyhow::Result<()> {
        let format_arguments = [
            "-XX:TieredStopAtLevel=1",
            "kafka.tools.StorageTool",
            "format",
            "-t",
            "dXJpbmdsb2ctYmVuY2htYQ",
            "-c",
        ];
        run_command(
            self.build_jdk_command("java", None).args(format_arguments).arg(properties_path),
        )?;
        Ok(())
    }

    fn compile_class(
        &self,
        directory: &Path,
        class_name: &str,
        source: &str,
    ) -> anyhow::Result<()> {
        let source_path = directory.join(format!("{class_name}.java"));
        fs::write(&source_path, source)?;
        let mut command = self.build_jdk_command("javac", None);
        run_command(command.args(["-J-XX:TieredStopAtLevel=1", "-proc:none"]).arg(&source_path))?;
        Ok(())
    }

    /// Compiles the driver of the Java client, and starts it on `cores`.
    pub(crate) fn start_driver(&self, cores: &[usize]) -> anyhow::Result<DriverProcess> {
        let directory = tempfile::tempdir()?;
        self.compile_class(directory.path(), "Driver", DRIVER_SOURCE)?;
        let mut command = self.build_jdk_command("java", Some(directory.path()));
        command.args(JVM_FLAGS).args(DRIVER_HEAP_FLAGS).arg(PERSISTENT_JIT_FLAG).arg("Driver");
        Ok(DriverProcess::start(ClientLibrary::Java, command, directory, cores)?)
    }

    pub(super) fn start_broker(
        &self,
        setting_overrides: &BTreeMap<String, String>,
        directory: TempDir,
        cores: &[usize],
        topology: ClusterTopology,
    ) -> anyhow::Result<(LocalBroker, BrokerInfo)> {
        let port_reservations = topology.reserve_ports()?;
        let root_directory = std::path::absolute(directory.path())?;
        let settings = build_settings(topology);
        let (addresses, voters) = super::resolve_node_addresses(&port_reservations)?;
        let mut commands = Vec::new();
        let (protocol, security_settings) = topology.prepare_security_settings(&root_directory)?;
        self.compile_class(&root_directory, "Launcher", LAUNCHER_SOURCE)?;
        for (node_id, [client_address, controller_address]) in (1..).zip(addresses) {
            let (roles, controller_address) = if node_id <= 3 {
                ("broker,controller", format!(",CONTROLLER://{controller_address}"))
            } else {
                ("broker", String::new())
            };
            let node_settings = [
                ("process.roles", roles.to_string()),
                ("node.id", node_id.to_string()),
                ("controller.listener.names", "CONTROLLER".into()),
                ("controller.quorum.voters", voters.clone()),
                ("listeners", format!("{protocol}://{client_address}{controller_address}")),
                (
                    "listener.security.protocol.map",
                    format!("CONTROLLER:PLAINTEXT,{protocol}:{protocol}"),
                ),
                ("inter.broker.listener.name", protocol.into()),
                (
                    "log.dirs",
                    LocalBroker::get_data_directory(&root_directory, node_id).display().to_string(),
                ),
            ];
            let setting_overrides = setting_overrides
                .iter()
                .map(|(name, value)| (name.clone(), normalize_value(name, value)));
            let properties = settings
                .clone()
                .into_iter()
                .chain(security_settings.clone())
                .chain(setting_overrides)
                .chain(node_settings.map(|(name, value)| (name.into(), value)));
            let properties_path = root_directory.join(format!("server{node_id}.properties"));
            java_properties::write(fs::File::create(&properties_path)?, &properties.collect())?;
            self.format_storage(&properties_path)?;
            let mut command = self.build_jdk_command("java", Some(&root_directory));
            command
                .args(JVM_FLAGS)
                .args(HEAP_FLAGS)
                .arg(PERSISTENT_JIT_FLAG)
                .arg("Launcher")
                .arg(&properties_path)
                .arg(client_address.port().to_string());
            commands.push(command);
        }
        drop(port_reservations);
        let broker = LocalBroker::start(commands, directory, cores)?;
        let runtime =
            format!("{} {} {}", broker.runtime_info(), JVM_FLAGS.join(" "), HEAP_FLAGS.join(" "));
        Ok((
            broker,
            BrokerInfo { version: self.version.clone(), runtime, settings, startups: Vec::new() },
        ))
    }

    /// Builds a ProducerPerformance command with the settings of `cell`. The tool reads record
    /// values from `payload_file`, so that value generation uses no CPU time.
    pub(crate) fn build_producer_performance_command(
        &self,
        cell: &CellConfig,
        load: LoadSpec,
        bootstrap_servers: &[Address],
        client_config: &ClientConfigFile,
        topic: &str,
        payload_file: fs::File,
    ) -> Command {
        let producer = &cell.producer;
        let mut command = self.build_jdk_command("java", None);
        let rate = if let Rate::Fixed(rate) = load.rate { rate } else { -1.0 };
        command.args(JVM_FLAGS).args([
            "-Xmx1g",
            "org.apache.kafka.tools.ProducerPerformance",
            "--topic",
            topic,
        ]);
        command
            .args([
                "--num-records",
                "2000000000",
                "--throughput",
                &rate.to_string(),
                "--payload-file",
                "/dev/stdin",
            ])
            .stdin(payload_file);
        client_config.path.iter().for_each(|path| _ = command.arg("--producer.config").arg(path));
        command.arg("--producer-props").args([
            format!(
                "bootstrap.servers={}",
                bootstrap_servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",")
            ),
            format!("acks={}", producer.acks),
            format!("batch.size={}", producer.batch_size),
            format!("linger.ms={}", producer.linger_ms),
            format!("max.in.flight.requests.per.connection={}", producer.in_flight),
            format!("enable.idempotence={}", producer.idempotence),
            format!("compression.type={}", producer.compression.name()),
            format!("buffer.memory={}", producer.buffer_memory),
            format!("max.request.size={}", producer.max_request_size),
        ]);
        command
    }
}
