//! Tests of the startup checks of `serve`: file system, sockets, cores, I/O back end, principals.

use std::collections::BTreeMap;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::libc;
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use uringlog_storage::{Ack, Engine};
use uringlog_wire::Client;
use uringlog_wire::messages::MetadataRequest;

use crate::operation::run_with_seccomp_rules;
use crate::support::*;
use crate::test_cluster::TestCluster;

/// Starts `serve` without `--temporary`, after the shell command `shell_prefix`.
fn start_persistent_broker(directory: &Path, shell_prefix: &str, flags: &str) -> ChildProcess {
    let script = format!(r#"{shell_prefix} "$0" serve --listen 127.0.0.1:0 {flags}"#);
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_uringlog")]).current_dir(directory);
    ChildProcess::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
}

fn read_address(broker: &mut ChildProcess) -> String {
    broker.read_first_line().split(' ').nth(4).expect("the broker must start").into()
}

/// Asserts that `broker` exits with status 1 before it listens, and returns its stderr.
fn read_startup_error(mut broker: ChildProcess) -> String {
    assert_eq!(broker.read_first_line(), "", "the broker must not start");
    read_exit_error(broker)
}

fn read_exit_error(broker: ChildProcess) -> String {
    let output = broker.wait();
    assert_eq!(output.status.code(), Some(1));
    decode_utf8(&output.stderr).into()
}

/// Returns seccomp rules that match `syscall_number` if its first argument satisfies `comparison`
/// with `value`.
fn build_seccomp_rules(
    syscall_number: i64,
    comparison: SeccompCmpOp,
    value: u64,
) -> BTreeMap<i64, Vec<SeccompRule>> {
    let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, comparison, value).unwrap();
    [(syscall_number, vec![SeccompRule::new(vec![condition]).unwrap()])].into()
}

fn run_client(address: &str, arguments: &str) -> (i32, String) {
    run_cli(Path::new("/"), &format!("{arguments} --bootstrap-server {address}"), "value\n")
}

#[test]
fn tmpfs_is_rejected_unless_sync_before_ack_is_false() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let error_message =
        read_startup_error(start_persistent_broker(directory.path(), "exec", "--data-dir a/b"));
    assert!(
        error_message.contains("a/b is on tmpfs")
            && error_message.contains("sync.before.ack=false"),
        "{error_message}"
    );
    assert!(list_directory(directory.path()).is_empty());

    let mut broker =
        start_persistent_broker(directory.path(), "exec", "--set sync.before.ack=false");
    assert_eq!(run_client(&read_address(&mut broker), "produce --topic t").0, 0);
}

/// Commands that set `sync.before.ack=true`, each with the config scope that its error message must
/// name. The topic `t` must exist.
const ENABLE_SYNC_COMMANDS: [(&str, &str); 3] = [
    ("topics create --topic new --config sync.before.ack=true", "topic new"),
    ("configs alter --topic t --add-config sync.before.ack=TRUE", "topic t"),
    ("configs alter --broker 1 --add-config sync.before.ack=true", "broker"),
];

#[test]
fn sync_before_ack_cannot_be_enabled_on_tmpfs_at_runtime() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut broker =
        start_persistent_broker(directory.path(), "exec", "--set sync.before.ack=false");
    let address = read_address(&mut broker);
    assert_eq!(run_client(&address, "topics create --topic t").0, 0);
    for (command, scope) in ENABLE_SYNC_COMMANDS {
        let (exit_code, error) = run_client(&address, command);
        assert!(exit_code == 1 && error.contains("tmpfs") && error.contains(scope), "{error}");
    }
}

#[test]
fn stored_sync_before_ack_is_rejected_on_tmpfs() {
    for (command, scope) in ENABLE_SYNC_COMMANDS {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let flags = "--set sync.before.ack=false";
        let (broker, address) = ChildProcess::start_broker(directory.path(), flags);
        assert_eq!(run_client(&address, "topics create --topic t").0, 0);
        assert_eq!(run_client(&address, command).0, 0);
        broker.signal_and_wait(Signal::SIGTERM);
        let error = read_startup_error(start_persistent_broker(directory.path(), "exec", flags));
        assert!(error.contains("tmpfs") && error.contains(scope), "{error}");
    }
}

#[test]
fn node_on_tmpfs_stops_if_its_cluster_has_sync_before_ack() {
    let cluster = TestCluster::start_three_nodes("");
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let command = cluster.build_serve_arguments(4);
    let voters = command.split(' ').skip_while(|argument| *argument != "--voters").nth(1).unwrap();
    let flags = format!("--node-id 4 --voters {voters} --set sync.before.ack=false");
    let error = read_exit_error(start_persistent_broker(directory.path(), "exec", &flags));
    assert!(error.contains("the cluster has sync.before.ack=true"), "{error}");
}

#[test]
fn empty_host_listens_on_ipv4_and_ipv6() {
    let directory = tempfile::tempdir().unwrap();
    let arguments = "serve --listen :0 --allow-anonymous --set allow.everyone.if.no.acl.found=true \
        --set authorizer.class.name=kafka.security.authorizer.AclAuthorizer";
    let mut broker = ChildProcess::start(directory.path(), arguments);
    let port = read_address(&mut broker).rsplit_once(':').unwrap().1.to_string();
    let acl_command = "acls add --topic t --operation All --allow-principal User:* \
        --deny-principal User:* --deny-host 127.0.0.1";
    assert_eq!(run_client(&format!(":{port}"), acl_command).0, 0);
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("[::1]")) {
        let address = format!("{host}:{port}");
        let timeout = std::time::Duration::from_secs(60);
        let mut client = Client::connect(&address.parse().unwrap(), "test", timeout).unwrap();
        let brokers = client.call(&MetadataRequest::default()).unwrap().brokers;
        assert_eq!(brokers[0].host.as_str(), host.trim_matches(['[', ']']));
        let (exit_code, output) = run_client(&address, "produce --topic t");
        assert_eq!(exit_code == 0, host == "[::1]", "{output}");
    }
}

#[test]
fn empty_host_listens_on_ipv4_if_ipv6_is_unsupported() {
    let directory = tempfile::tempdir().unwrap();
    let rules = build_seccomp_rules(libc::SYS_socket, SeccompCmpOp::Eq, libc::AF_INET6 as u64);
    let mut command =
        build_command(directory.path(), "serve --listen :0 --allow-anonymous --metrics :0");
    let mut broker = run_with_seccomp_rules(rules, libc::EAFNOSUPPORT, move || {
        ChildProcess::spawn(&mut command)
    });
    let address = read_address(&mut broker).replace("0.0.0.0", "127.0.0.1");
    TcpStream::connect(address).unwrap();
}

#[test]
fn default_core_count_follows_the_cgroup_cpu_quota() {
    // The quota files of both cgroup versions are simulated in a private mount namespace.
    let prefix = "exec unshare --map-root-user --mount --cgroup sh -c 'mount -t tmpfs none /sys/fs/cgroup && \
        (cd /sys/fs/cgroup && mkdir cpu && touch cgroup.controllers && echo 150000 100000 >cpu.max && \
        echo 150000 >cpu/cpu.cfs_quota_us && echo 100000 >cpu/cpu.cfs_period_us) && exec \"$@\"' sh";
    if !Command::new("sh").args(["-c", &format!("{prefix} true")]).status().unwrap().success() {
        return eprintln!("skipped: this host does not allow mounts in user namespaces");
    }
    let directory = tempfile::tempdir().unwrap();
    let ready_line =
        start_persistent_broker(directory.path(), prefix, "--temporary").read_first_line();
    let core_count_text = ready_line.trim_end().trim_end_matches(')').rsplit(' ').next().unwrap();
    assert!(core_count_text.parse::<usize>().is_ok(), "{ready_line}");
}

#[test]
fn core_falls_back_if_its_ring_fails_after_an_earlier_ring_succeeded() {
    // Each new io_uring instance has a higher file descriptor, so `first_failing_descriptor`
    // selects the first instance for which `io_uring_register` fails.
    for first_failing_descriptor in 3..16 {
        let directory = tempfile::tempdir().unwrap();
        let mut command =
            build_command(directory.path(), "serve --listen 127.0.0.1:0 --set num.partitions=4");
        let rules = build_seccomp_rules(
            libc::SYS_io_uring_register,
            SeccompCmpOp::Ge,
            first_failing_descriptor,
        );
        let mut broker =
            run_with_seccomp_rules(rules, libc::ENOMEM, move || ChildProcess::spawn(&mut command));
        let ready_line = broker.read_first_line();
        let address = ready_line.split(' ').nth(4).expect("the broker must start");
        let produce_command =
            format!("produce --topic t --property parse.key=true --bootstrap-server {address}");
        let records = String::from_iter((0..20).map(|key| format!("{key}\tvalue\n")));
        assert_eq!(run_cli(directory.path(), &produce_command, &records).0, 0);
        let (_, values) = run_client(address, "consume --topic t --from-beginning --until-end");
        assert_eq!(values, "value\n".repeat(20));
        let log_output = broker.signal_and_wait(Signal::SIGTERM).stderr;
        assert_eq!(
            ready_line.contains("(plain,"),
            decode_utf8(&log_output).contains("using the plain back end")
        );
    }
}

#[test]
fn engine_falls_back_if_ring_fails_after_successful_probe() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().to_owned();
    // The io_uring instance of the probe gets `lowest_free_descriptor`. `Engine::open` opens its
    // lock file first, so the engine's instance gets a higher descriptor.
    let lowest_free_descriptor = fs::File::open(&path).unwrap().as_raw_fd() as u64;
    let rules =
        build_seccomp_rules(libc::SYS_io_uring_register, SeccompCmpOp::Gt, lowest_free_descriptor);
    let engine = run_with_seccomp_rules(rules, libc::ENOMEM, || Engine::open(path)).unwrap();
    engine.log("t").unwrap().append("value", Ack::Durable).unwrap().wait().unwrap();
}

#[test]
fn vendor_and_removed_settings_are_listed_and_do_not_change_the_address() {
    let directory = tempfile::tempdir().unwrap();
    let config_lines = [
        "acme.tiering.interval.ms=5",
        "advertised.host.name=kafka.example.org",
        "confluent.balancer.enable=true",
        "confluent.security.event.logger.exporter.kafka.topic.replicas=1",
        "host.name=0.0.0.0",
        "port=9093",
        "broker.id=-1",
    ];
    fs::write(directory.path().join("server.properties"), config_lines.join("\n")).unwrap();
    let (broker, address) =
        ChildProcess::start_broker(directory.path(), "--config server.properties");
    assert!(address.starts_with("127.0.0.1:"));
    assert_eq!(run_client(&address, "produce --topic t").0, 0);
    let log = broker.signal_and_wait(Signal::SIGTERM).stderr;
    let setting_names = config_lines.map(|line| line.split_once('=').unwrap().0);
    assert!(decode_utf8(&log).contains(&setting_names.join(",")), "{}", decode_utf8(&log));
}

#[test]
fn all_invalid_config_lines_are_reported_in_one_error() {
    let directory = tempfile::tempdir().unwrap();
    let lines = "num.partitons=3\nlog.dirs=data\nlog.segment.bytes=big\nssl.provider=Own\n";
    fs::write(directory.path().join("server.properties"), lines).unwrap();
    let error = read_startup_error(ChildProcess::start(
        directory.path(),
        "serve --config server.properties",
    ));
    assert_eq!(
        [1, 2, 3, 4].map(|line| error.contains(&format!("line {line}:"))),
        [true, false, true, true]
    );
}

#[test]
fn startup_fails_if_no_principal_is_authorized() {
    let directory = tempfile::tempdir().unwrap();
    let sasl_settings = "listeners=SASL_PLAINTEXT://127.0.0.1:0\n\
        sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
         user_admin=\"secret\";\n";
    let start_broker = |extra_settings: &str| {
        fs::write(
            directory.path().join("server.properties"),
            [sasl_settings, extra_settings].concat(),
        )
        .unwrap();
        ChildProcess::start(directory.path(), "serve --config server.properties")
    };
    let mentions_both_settings = |error_message: &str| {
        error_message.contains("super.users")
            && error_message.contains("allow.everyone.if.no.acl.found")
    };
    for extra_settings in ["", "super.users=User:admn"] {
        let error = read_startup_error(start_broker(extra_settings));
        assert!(mentions_both_settings(&error), "{error}");
    }
    let error = read_startup_error(start_broker("super.users=User:admin\nsasl.jaas.config="));
    assert!(error.contains("sasl.users.file"), "{error}");
    let cluster = TestCluster::new("");
    let cluster_settings =
        format!("log.dirs=node\ncontroller.quorum.voters=1@{}", cluster.get_address(101));
    let error = read_exit_error(start_broker(&cluster_settings));
    assert!(mentions_both_settings(&error), "{error}");
    for extra_settings in ["super.users=User:admin", "allow.everyone.if.no.acl.found=true"] {
        read_address(&mut start_broker(extra_settings));
    }

    let mut broker = start_broker(
        "listeners=127.0.0.1:0\nauthorizer.class.name=kafka.security.authorizer.AclAuthorizer\nsuper.users=User:ANONYMOUS",
    );
    let acl_command = "acls add --allow-principal User:admin --topic t --operation Read";
    assert_eq!(run_client(&read_address(&mut broker), acl_command).0, 0);
    broker.signal_and_wait(Signal::SIGTERM);
    read_address(&mut start_broker(""));
}
