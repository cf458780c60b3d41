//! `uringlog serve`: runs a broker until it receives SIGINT or SIGTERM.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use nix::sys::signal::Signal;
use uringlog_bench::READY_LINE_INFIX;
use uringlog_broker::{Broker, Settings, settings};
use uringlog_config::{CoreList, parse_key_value};
use uringlog_harness::values::reject_secret;
use uringlog_wire::Address;

use crate::process::{self, LogFormat, TerminationSignals};
use crate::usage_error::UsageError;

#[derive(clap::Args)]
pub(crate) struct ServeArguments {
    /// Data directory [default: uringlog-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Address of the client listener [default: 127.0.0.1:9092]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<Address>,
    /// Address advertised to clients [default: the address that each client connected to]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<Address>,
    /// CPU cores to run on, such as 0,2,4-7 [default: all allowed cores, up to the CPU quota]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreList>,
    /// A server.properties file. Flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A broker setting, with Kafka's name. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    set: Vec<(String, String)>,
    /// This node's id in its cluster [default: 1]
    #[arg(long, value_name = "N")]
    node_id: Option<u32>,
    /// Controller quorum voters, which enable cluster mode. The ports are inter-node ports
    #[arg(long, value_name = "ID@HOST:PORT,...")]
    voters: Option<String>,
    /// Allow a listener without authentication to bind a non-loopback address
    #[arg(long)]
    allow_anonymous: bool,
    /// Serve /metrics, /healthz and /readyz on this address, over HTTP without authentication
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<Address>,
    /// Log line format
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Log only warnings and errors
    #[arg(long)]
    quiet: bool,
    /// Treat the data as disposable, which allows tmpfs even with sync.before.ack=true
    #[arg(long, hide = true)]
    temporary: bool,
    /// Print the sync count for each line of standard input, and stop at its end
    #[arg(long, hide = true)]
    supervised: bool,
}

impl ServeArguments {
    fn into_settings(self) -> anyhow::Result<Settings> {
        let mut properties = self
            .config
            .as_deref()
            .map(settings::read_settings_file)
            .transpose()?
            .unwrap_or_default();
        self.set.iter().try_for_each(|(name, _)| reject_secret(name)).map_err(UsageError)?;
        properties.extend(self.set);
        properties.extend(self.node_id.map(|node_id| ("node.id".into(), node_id.to_string())));
        properties.extend(self.voters.map(|voters| ("controller.quorum.voters".into(), voters)));
        let mut settings =
            Settings::new(properties.iter().map(|(name, value)| (&**name, &**value)))?;
        settings.data_directory = self.data_dir.unwrap_or(settings.data_directory);
        settings.temporary = self.temporary || self.supervised;
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.advertise = self.advertise.or(settings.advertise);
        settings.cores = self.cores.map_or(Vec::new(), |cores| cores.0);
        settings.allow_anonymous = self.allow_anonymous;
        settings.metrics = self.metrics.or(settings.metrics);
        Ok(settings)
    }
}

pub(crate) fn run_serve(arguments: ServeArguments) -> anyhow::Result<ExitCode> {
    process::init_stderr_logging(arguments.quiet, arguments.log_format);
    process::raise_open_file_limit()?;
    let is_supervised = arguments.supervised;
    let settings = arguments.into_settings()?;
    let signals = TerminationSignals::block_signals()?;
    let broker = Broker::start(settings)?;
    let broker_handle = broker.handle();
    signals.spawn_handler(move |signal| {
        // SIGHUP is ignored, so that the broker keeps running when its terminal closes.
        if signal != Signal::SIGHUP {
            tracing::info!("stopping on {signal}");
            broker_handle.stop();
        }
    });
    let address = broker.address();
    let backend = broker.backend();
    let cores = CoreList(broker.cores().into());
    // A closed stdout must not stop the broker.
    let _ = writeln!(std::io::stdout(), "uringlog{READY_LINE_INFIX}{address} ({backend}, {cores})");
    if is_supervised {
        let broker_handle = broker.handle();
        std::thread::spawn(move || {
            let _ = std::io::stdin().lines().try_for_each(|line| {
                line.and_then(|_| writeln!(std::io::stdout(), "{}", broker_handle.syncs()))
            });
            broker_handle.stop();
        });
    }
    let counters = broker.wait()?;
    tracing::info!(
        ring_write_bytes = counters.ring_write_bytes,
        plain_write_bytes = counters.plain_write_bytes,
        zero_copy_send_bytes = counters.zero_copy_send_bytes,
        memory_send_bytes = counters.memory_send_bytes,
        syncs = counters.sync_count,
        "stopped cleanly"
    );
    Ok(ExitCode::SUCCESS)
}
