//! Tests of benchmarks against clusters that are already running, and that pause or die.

use std::time::Duration;

use crate::suites::{create_suite_directory, has_records, has_topic, read_results};
use crate::support::*;

#[test]
fn one_second_broker_pause_appears_in_p99() {
    let directory = create_suite_directory("rate = 1000\nduration = '4s'\nrepeats = 1");
    let (broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let suite_process = ChildProcess::start(
        directory.path(),
        &format!("suite s.toml --out out --bootstrap-server {address}"),
    );
    wait_until!(has_records(&directory.path().join("data")));
    broker.send_signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(1));
    broker.send_signal(Signal::SIGCONT);
    assert!(suite_process.wait().status.success());
    let cell = &read_results(&directory.path().join("out/result.json"))["cells"][0];
    assert!(
        ["ack_latency_us", "e2e_latency_us"]
            .iter()
            .all(|latency_key| cell[latency_key]["p99"].as_f64() > Some(900_000.0)),
        "{cell}"
    );
    let report_csv = std::fs::read_to_string(directory.path().join("out/report.csv")).unwrap();
    let [titles, values] =
        [0, 1].map(|line_index| report_csv.lines().nth(line_index).unwrap().split(','));
    let (_, adjusted_p99_us) =
        titles.zip(values).find(|(title, _)| *title == "ack_p99_stall_adjusted_us").unwrap();
    assert!(
        adjusted_p99_us.parse::<f64>().unwrap() > 450_000.0 && cell["disturbed_runs"].is_null(),
        "{report_csv}"
    );
}

#[test]
fn paused_generator_host_is_reported_and_the_run_is_repeated() {
    let directory = create_suite_directory("rate = 1000\nduration = '3s'\nrepeats = 1");
    let (_broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let suite_process = ChildProcess::start(
        directory.path(),
        &format!("suite s.toml --out out --bootstrap-server {address}"),
    );
    wait_until!(has_records(&directory.path().join("data")));
    // SIGSTOP pauses the stall detectors too, as a hypervisor would.
    suite_process.send_signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(2));
    suite_process.send_signal(Signal::SIGCONT);
    let output = suite_process.wait();
    assert!(
        output.status.success()
            && decode_utf8(&output.stdout).contains("runs repeated because host stalls")
    );
    let cell = &read_results(&directory.path().join("out/result.json"))["cells"][0];
    let disturbed_run = &cell["disturbed_runs"][0];
    let intervals = disturbed_run["series"]["intervals"].as_array().unwrap();
    assert!(
        disturbed_run["host_stalls"]["max_ms"].as_f64() > Some(1900.0)
            && disturbed_run["ack_latency_us"]["count"] == 3000
            && intervals.iter().any(|interval| interval["stalled_us"] == 250_000)
            && cell["received"] == 3000,
        "{cell}"
    );
}

#[test]
fn dead_broker_is_reported_and_fails_all_cells_after_the_outage_timeout() {
    let directory = create_suite_directory(
        "rate = 1000\nduration = '1h'\ndelivery-timeout = '1h'\nlinger-ms = [0, 1]\noutage-timeout = '1s'",
    );
    let (broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let suite_process = ChildProcess::start(
        directory.path(),
        &format!("suite s.toml --out out --bootstrap-server {address}"),
    );
    wait_until!(has_records(&directory.path().join("data")));
    drop(broker);
    let output = suite_process.wait();
    let stderr = decode_utf8(&output.stderr);
    assert!(
        output.status.code() == Some(1)
            && stderr.starts_with(&format!("warning: the broker at {address} is unreachable"))
            && stderr.contains("2 of 2 cells failed"),
        "{stderr}"
    );
}

#[test]
fn two_labelled_clusters_are_interleaved_and_compared() {
    let directory =
        create_suite_directory("rate = 1000\nduration = '100ms'\nrepeats = 2\nmeasure = 'cpu'");
    let root = directory.path();
    let flags = "--set group.initial.rebalance.delay.ms=0 --data-dir";
    let [(_old_broker, old_address), (_new_broker, new_address)] =
        ["old", "data"].map(|data_directory| {
            ChildProcess::start_broker(root, &format!("{flags} {data_directory}"))
        });
    let cluster_flags = format!("--cluster <new>={new_address} --cluster old={old_address}");
    let (exit_code, output) = run_cli(root, &format!("suite s.toml --out out {cluster_flags}"), "");
    assert!(exit_code == 0 && output.contains("In end-to-end p99, <new> measures"), "{output}");
    let cells = &read_results(&root.join("out/result.json"))["cells"];
    let start_times = [(0, 0), (1, 0), (0, 1), (1, 1)].map(|(cell_index, run_index)| {
        cells[cell_index]["runs"][run_index]["started_unix_ms"].as_i64().unwrap()
    });
    assert!(start_times.is_sorted() && cells[1]["broker"] == "old");
    let report_html = std::fs::read_to_string(root.join("out/report.html")).unwrap();
    assert!(report_html.contains("&lt;new&gt; against old"));
    for unsupported_text in ["<new>", "Kafka", "layout", "page cache", "95%"] {
        assert!(!report_html.contains(unsupported_text), "{unsupported_text}");
    }
    assert!(!has_topic(root));

    let (exit_code, output) = run_cli(
        root,
        &format!("bench-groups --groups 3 --repeats 1 --duration 20ms {cluster_flags}"),
        "",
    );
    assert!(
        exit_code == 0 && output.contains("<new>") && output.contains("Commits/s, all groups"),
        "{output}"
    );
    assert!(!output.contains("CPU-second"), "{output}");
    for command in ["topics list", "groups list"] {
        let (exit_code, output) =
            run_cli(root, &format!("{command} --bootstrap-server {new_address}"), "");
        assert!(exit_code == 0 && !output.contains("uringlog-bench"), "{output}");
    }
}
