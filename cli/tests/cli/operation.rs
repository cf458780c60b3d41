//! Tests of `serve` with Kafka's `server.properties`, with JSON logs, and as an unprivileged user.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use serde_json::Value;

use crate::support::*;

const KAFKA_PROPERTIES: &str = "
process.roles=broker,controller
node.id=7
controller.quorum.bootstrap.servers=localhost:9093
listeners=INNER://127.0.0.1:0,CONTROLLER://:9093,OUTER://127.0.0.1:0
inter.broker.listener.name=INNER
advertised.listeners=OUTER://kafka.example.org:9094,CONTROLLER://localhost:9093
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,INNER:PLAINTEXT,OUTER:SASL_PLAINTEXT,SSL:SSL
listener.name.outer.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\
    user_admin=\"hunter2\";
super.users=User:ANONYMOUS
num.network.threads=3
num.io.threads=8
socket.send.buffer.bytes=102400
queued.max.request.bytes=-1
log.dirs=data
share.coordinator.state.topic.min.isr=1
offsets.topic.replication.factor=1
log.retention.hours=1
";

#[test]
fn kafka_properties_start_broker_and_ignored_settings_are_logged_once() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("server.properties"), KAFKA_PROPERTIES).unwrap();
    let (broker, address) = ChildProcess::start_broker(
        directory.path(),
        "--config server.properties --log-format json",
    );
    let (exit_code, settings) = run_cli(
        directory.path(),
        &format!("configs describe --broker 7 --all --json --bootstrap-server {address}"),
        "",
    );
    assert!(
        exit_code == 0 && settings.contains("3600000") && !settings.contains("hunter2"),
        "{settings}"
    );
    let log_output = broker.signal_and_wait(Signal::SIGTERM).stderr;
    let log_entries = Vec::from_iter(
        decode_utf8(&log_output).lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    let ignored_settings =
        Vec::from_iter(log_entries.iter().filter_map(|line| line["settings"].as_str()));
    assert!(
        matches!(ignored_settings[..], [setting_names] if setting_names.contains("num.io.threads,num.network.threads") && !setting_names.contains("log.retention")),
        "{ignored_settings:?}"
    );
    assert!(
        log_entries.len() < 7 && !decode_utf8(&log_output).contains("hunter2"),
        "{log_entries:?}"
    );

    let (exit_code, message) =
        run_cli(directory.path(), "serve --set ssl.keystore.password=hunter2", "");
    assert!(
        exit_code == 2 && message.contains("--config") && !message.contains("hunter2"),
        "{message}"
    );
}

/// Runs `action` on a thread on which each system call that matches `rules` fails with `errno`.
pub(crate) fn run_with_seccomp_rules<T: Send + 'static>(
    rules: BTreeMap<i64, Vec<SeccompRule>>,
    errno: i32,
    action: impl FnOnce() -> T + Send + 'static,
) -> T {
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let match_action = SeccompAction::Errno(errno as u32);
    let seccomp_filter =
        SeccompFilter::new(rules, SeccompAction::Allow, match_action, architecture).unwrap();
    // A seccomp filter applies to the calling thread and to the threads and processes it spawns.
    let run_filtered_action = move || {
        seccompiler::apply_filter(&BpfProgram::try_from(seccomp_filter).unwrap()).unwrap();
        action()
    };
    std::thread::spawn(run_filtered_action).join().unwrap()
}

/// Starts a broker as a non-root user, with `ulimit -n 1024` and `ulimit -l 64`. Each of
/// `denied_syscalls` fails with `EPERM`.
fn start_unprivileged_broker(directory: &std::path::Path, denied_syscalls: &[i64]) -> ChildProcess {
    fs::set_permissions(directory, PermissionsExt::from_mode(0o777)).unwrap();
    // The non-root user may be unable to read the build directory, so `cp` copies the binary. With
    // an in-process copy, another test's fork could inherit the writable descriptor and cause
    // `ETXTBSY`.
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_uringlog"))
            .arg(directory)
            .status()
            .unwrap()
            .success()
    );
    let mut command = Command::new("sh");
    command
        .args([
            "-c",
            "ulimit -n 1024 && ulimit -l 64 && exec ./uringlog serve --temporary --listen 127.0.0.1:0",
        ])
        .current_dir(directory)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if std::os::unix::fs::MetadataExt::uid(&directory.metadata().unwrap()) == 0 {
        command.uid(65534).gid(65534);
    }
    let rules = denied_syscalls.iter().map(|syscall| (*syscall, Vec::new())).collect();
    run_with_seccomp_rules(rules, libc::EPERM, move || ChildProcess::spawn(&mut command))
}

#[test]
fn broker_runs_unprivileged_with_low_rlimits_and_without_io_uring() {
    let io_uring_syscalls =
        [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    for denied_syscalls in [&[libc::SYS_reboot][..], &io_uring_syscalls] {
        let directory = tempfile::tempdir().unwrap();
        let mut broker = start_unprivileged_broker(directory.path(), denied_syscalls);
        let ready_line = broker.read_first_line();
        let run_client = |command: &str, input: &str| {
            let (exit_code, output) = run_cli(
                directory.path(),
                &format!(
                    "{command} --topic t --bootstrap-server {}",
                    ready_line.split(' ').nth(4).unwrap()
                ),
                input,
            );
            assert_eq!(exit_code, 0, "{output}");
            output
        };
        run_client("topics create --partitions 2000", "");
        run_client(
            "produce --property parse.key=true",
            &String::from_iter((0..3000).map(|key| format!("{key}\tv\n"))),
        );
        assert_eq!(
            run_client("consume --group g --from-beginning --until-end", "").lines().count(),
            3000
        );
        let output = broker.signal_and_wait(Signal::SIGTERM);
        assert!(output.status.success(), "{}", decode_utf8(&output.stderr));
        assert!(
            denied_syscalls != io_uring_syscalls
                || (ready_line.contains("(plain,")
                    && decode_utf8(&output.stderr).matches("seccomp").count() == 1)
        );
    }
}
