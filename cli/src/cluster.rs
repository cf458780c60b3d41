//! `uringlog cluster`: runs a test cluster on the local host, with one child process per node.

use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use uringlog_bench::READY_LINE_INFIX;
use uringlog_client::{ClientConfig, wait_for_nodes};
use uringlog_config::parse_key_value;
use uringlog_wire::Address;

use crate::process::TerminationSignals;

/// The difference between a node's inter-node port and its client port.
const PEER_PORT_OFFSET: u16 = 100;
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct ClusterArguments {
    /// Number of nodes. The first three are controller quorum voters
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..=9))]
    nodes: u16,
    /// Parent of the nodes' data directories
    #[arg(long, value_name = "DIR", default_value = "uringlog-cluster")]
    data_dir: PathBuf,
    /// Node 1's client port on 127.0.0.1. Later nodes use consecutive ports, and inter-node ports are 100 higher
    #[arg(long, value_name = "PORT", default_value = "9092", value_parser = clap::value_parser!(u16).range(1..=65_400))]
    port: u16,
    /// A broker setting for every node. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    set: Vec<(String, String)>,
}

impl ClusterArguments {
    fn get_node_address(&self, node_id: u16, port_offset: u16) -> Address {
        Address { host: "127.0.0.1".into(), port: self.port + port_offset + node_id - 1 }
    }

    /// Returns the command-line arguments for the process of node `node_id`.
    fn build_node_arguments(&self, node_id: u16) -> Vec<String> {
        let voters = Vec::from_iter((1..=self.nodes.min(3)).map(|voter_id| {
            format!("{voter_id}@{}", self.get_node_address(voter_id, PEER_PORT_OFFSET))
        }))
        .join(",");
        let data_directory = self.data_dir.join(node_id.to_string());
        let base_arguments = [
            "serve".into(),
            format!("--node-id={node_id}"),
            format!("--voters={voters}"),
            format!("--listen={}", self.get_node_address(node_id, 0)),
            format!("--data-dir={}", data_directory.display()),
        ];
        base_arguments
            .into_iter()
            .chain(self.set.iter().map(|(name, value)| format!("--set={name}={value}")))
            .collect()
    }
}

/// Starts node `node_id`, and waits until it prints a line that contains `READY_LINE_INFIX`.
///
/// Returns the child process, and a thread that copies the child's log to stderr with a `[node_id]`
/// prefix.
fn start_node(
    arguments: &ClusterArguments,
    node_id: u16,
) -> anyhow::Result<(Child, thread::JoinHandle<()>)> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(arguments.build_node_arguments(node_id))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = uringlog_io::set_parent_death_signal(&mut command).spawn()?;
    let (child_stdout, child_stderr) =
        child.stdout.take().zip(child.stderr.take()).expect("stdout and stderr are piped");
    let log_forwarder = thread::spawn(move || {
        BufReader::new(child_stderr)
            .lines()
            .map_while(Result::ok)
            .for_each(|line| _ = writeln!(io::stderr(), "[{node_id}] {line}"))
    });
    let mut line = String::new();
    BufReader::new(child_stdout).read_line(&mut line)?;
    if !line.contains(READY_LINE_INFIX) {
        let _ = child.wait();
        let _ = log_forwarder.join();
        anyhow::bail!("node {node_id} did not start; see its log above");
    }
    Ok((child, log_forwarder))
}

pub(crate) fn run_cluster(mut arguments: ClusterArguments) -> anyhow::Result<ExitCode> {
    ensure!(
        arguments.data_dir.to_str().is_some(),
        "--data-dir {:?} is not valid UTF-8",
        arguments.data_dir
    );
    if uringlog_broker::is_in_memory(&arguments.data_dir) {
        let data_directory = arguments.data_dir.display();
        eprintln!(
            "note: {data_directory} is on tmpfs or ramfs, so the default is sync.before.ack=false"
        );
        arguments.set.insert(0, ("sync.before.ack".into(), "false".into()));
    }
    let (sender, signals) = mpsc::channel();
    TerminationSignals::block_signals()?.spawn_handler(move |signal| _ = sender.send(signal));
    let nodes: Vec<_> = (1..=arguments.nodes)
        .map(|node_id| start_node(&arguments, node_id))
        .collect::<Result<_, _>>()?;
    let addresses =
        Vec::from_iter((1..=arguments.nodes).map(|node_id| arguments.get_node_address(node_id, 0)));
    wait_for_nodes(
        &ClientConfig::new(addresses.clone(), "uringlog-cluster", START_TIMEOUT),
        nodes.len(),
    )?;

    let mut output = io::stdout();
    writeln!(
        output,
        "uringlog{READY_LINE_INFIX}{} ({} nodes)",
        Vec::from_iter(addresses.iter().map(Address::to_string)).join(","),
        nodes.len()
    )?;
    for (node_id, (child, _)) in (1..).zip(&nodes) {
        let node_arguments = arguments.build_node_arguments(node_id);
        let _ = writeln!(
            output,
            "Node {node_id} is process {}: uringlog {}",
            child.id(),
            shlex::try_join(node_arguments.iter().map(String::as_str))?
        );
    }

    signals.recv()?;
    for (child, _) in &nodes {
        // The user may have killed the node already. The node's pid cannot be reused before `wait`.
        let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
    }
    for (mut child, log_forwarder) in nodes {
        child.wait()?;
        let _ = log_forwarder.join();
    }
    Ok(ExitCode::SUCCESS)
}
