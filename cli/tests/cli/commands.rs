//! Tests of the `serve` and `bench` commands.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::*;

#[test]
fn bench_sweeps_axes_writes_results_and_removes_scratch_directory() {
    let directory = tempfile::tempdir().unwrap();
    let arguments = "bench --data-dir scratch --out out --batch-size 4KiB,64kib --warmup 0s --duration 100ms --latency-rate 1000";
    let output = build_command(directory.path(), arguments).output().unwrap();
    assert!(output.status.success(), "{}", decode_utf8(&output.stderr));
    assert!(decode_utf8(&output.stdout).contains("0 lost, 0 duplicated"));
    assert_eq!(list_directory(&directory.path().join("scratch")).len(), 0);
    let results_json: Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("out/result.json")).unwrap())
            .unwrap();
    assert!(
        results_json["complete"] == true
            && results_json["brokers"]["uringlog"]["runtime"].is_string()
            && results_json["host"]["kernel"].is_string()
    );
    let cells = results_json["cells"].as_array().unwrap();
    let axis_values: Vec<_> = cells
        .iter()
        .map(|cell| format!("{} {} {}", cell["acks"], cell["batch_size"], cell["durability"]))
        .collect();
    assert_eq!(axis_values.len(), 6);
    assert_eq!(
        [&axis_values[0], &axis_values[3], &axis_values[4]],
        [r#""0" 4096 "none""#, r#""1" 65536 "page cache""#, r#""all" 4096 "synced""#]
    );
    for cell in cells {
        assert!(
            cell["records_per_s"].is_number()
                && cell["sent"] == cell["received"]
                && cell["lost"] == 0
        );
        assert_eq!(cell["ack_latency_us"].is_null(), cell["acks"] == "0");
        let percentiles = ["p50", "p99", "p999", "max"]
            .map(|percentile_key| cell["e2e_latency_us"][percentile_key].as_f64().unwrap());
        assert!(
            percentiles[0] > 0.0
                && percentiles.is_sorted()
                && cell["e2e_latency_us"]["count"] == 100
        );
    }
}

#[test]
fn interrupted_bench_removes_scratch_directory() {
    let directory = tempfile::tempdir().unwrap();
    let bench_process =
        ChildProcess::start(directory.path(), "bench --data-dir . --rate 100 --duration 1h");
    wait_until!({
        list_directory(directory.path()).iter().any(|scratch_directory| {
            !list_directory(&scratch_directory.join("data/topics")).is_empty()
        })
    });
    // The broker inherits the output pipe, so `signal_and_wait` also waits for the broker to exit.
    assert_eq!(bench_process.signal_and_wait(Signal::SIGINT).status.code(), Some(130));
    assert_eq!(list_directory(directory.path()).len(), 0);
}

#[test]
fn bench_with_rejected_records_exits_with_failure() {
    let directory = tempfile::tempdir().unwrap();
    let output = build_command(
        directory.path(),
        "bench --data-dir . --acks 1 --batch-size 1KiB --rate 100 --set message.max.bytes=10",
    )
    .output()
    .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        decode_utf8(&output.stdout)
            .contains("FAILED: the broker rejected a batch: MessageTooLarge")
    );
}

#[test]
fn serve_merges_config_serves_remote_bench_and_stops_on_sigterm() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("server.properties"),
        "log.dirs=a/b\nlisteners=PLAINTEXT://:1\nio.backend=auto\n",
    )
    .unwrap();
    let mut broker = ChildProcess::start(
        directory.path(),
        "serve --config server.properties --listen 127.0.0.1:0 --set io.backend=plain",
    );
    let ready_line = broker.read_first_line();
    assert!(ready_line.contains("(plain, core"), "{ready_line}");
    let address = ready_line.split(' ').nth(4).unwrap();
    let bench_command = format!(
        "bench --bootstrap-server {address} --acks all --batch-size 1KiB --partitions 3 --rate 1MB/s --duration 100ms"
    );
    assert!(build_command(directory.path(), &bench_command).output().unwrap().status.success());
    let output = broker.signal_and_wait(Signal::SIGTERM);
    assert!(output.status.success() && decode_utf8(&output.stderr).contains("stopped cleanly"));
    assert!(directory.path().join("a/b/uringlog.meta").exists());
}

#[test]
fn invalid_flags_are_rejected_with_reason_and_create_no_files() {
    let directory = tempfile::tempdir().unwrap();
    let closed_address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (arguments, expected_message) in [
        ("serve --set log.segmnet.bytes=1GiB", "the nearest is 'log.segment.bytes'"),
        ("serve --set burst=1", "unknown setting 'burst'\n"),
        ("serve --listen 0.0.0.0:0", "--allow-anonymous"),
        ("serve --listen 127.0.0.1:0 --cores 1023", "core 1023 is not available"),
        ("serve --cores 1-0", "expected core numbers"),
        ("serve --config missing", "cannot read missing"),
        ("bench --acks 2", "expected 0, 1, all"),
        ("bench --duration 5", "with its unit"),
        ("bench --record-size 8", "16 bytes"),
        ("bench --rate 0", "a rate must be"),
        ("bench --rate 10k", "expected records per second"),
        ("bench --rate 100Mb/s", "Mb/s is ambiguous"),
        ("quotas set --client-defaults --producer-byte-rate 100Mb/s", "Mb/s is ambiguous"),
        ("plan --ingress 100Mb/s", "Mb/s is ambiguous"),
        ("bench --partitions 1,200", "a comma between digits is ambiguous"),
        ("suite quick --partitions 1,200", "a comma between digits is ambiguous"),
        (
            "bench --cluster a=127.0.0.1:1 --cluster a=127.0.0.1:1",
            "both clusters have the label 'a'",
        ),
        ("bench --acks 1 --idempotence true", "idempotence needs acks=all"),
        ("bench --set num.partition=2", "the nearest is 'num.partitions'"),
        (&format!("bench --bootstrap-server {closed_address}"), "Connection refused"),
    ] {
        let output = build_command(directory.path(), arguments).output().unwrap();
        assert!(
            !output.status.success() && decode_utf8(&output.stderr).contains(expected_message),
            "{arguments}: {}",
            decode_utf8(&output.stderr)
        );
    }
    assert_eq!(list_directory(directory.path()).len(), 0);
}

#[test]
fn blocked_bench_ignores_nohup_sighup_and_exits_on_second_signal() {
    let directory = tempfile::tempdir().unwrap();
    let (broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let mut nohup_command = Command::new("nohup");
    nohup_command.args([
        env!("CARGO_BIN_EXE_uringlog"),
        "bench",
        "--rate=100",
        "--duration=1h",
        "--bootstrap-server",
        &address,
    ]);
    let bench = ChildProcess::spawn(nohup_command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    wait_until!(!list_directory(&directory.path().join("data/topics")).is_empty());
    broker.send_signal(Signal::SIGSTOP);
    bench.send_signal(Signal::SIGHUP);
    bench.send_signal(Signal::SIGINT);
    let output = bench.signal_and_wait(Signal::SIGTERM);
    assert_eq!(output.status.code(), Some(128 + Signal::SIGTERM as i32));
    assert!(decode_utf8(&output.stderr).contains("topic uringlog-bench-"));
}
