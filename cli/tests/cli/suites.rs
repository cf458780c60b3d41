//! Tests of the `suite`, `merge` and `doctor` commands.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::support::*;

pub(crate) fn create_suite_directory(suite_toml: &str) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("s.toml"),
        format!("warmup = '0s'\nacks = 1\n{suite_toml}"),
    )
    .unwrap();
    directory
}

pub(crate) fn read_results(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub(crate) fn has_topic(directory: &Path) -> bool {
    !list_directory(&directory.join("data/topics")).is_empty()
}

/// Returns whether a partition under `data_directory` has any records.
pub(crate) fn has_records(data_directory: &Path) -> bool {
    let segment_paths = list_directory(data_directory)
        .into_iter()
        .map(|partition_directory| partition_directory.join("00000000000000000000.log"));
    segment_paths.filter_map(|path| path.metadata().ok()).any(|metadata| metadata.len() > 0)
}

#[test]
fn suite_interleaves_repeats_records_resource_usage_and_escapes_names() {
    let unescaped_name = "=cmd|<script>alert(1)</script>";
    let directory = create_suite_directory(&format!(
        "name = '{unescaped_name}'\nduration = '250ms'\nrepeats = 2\nlatency-rate = 1000\nlinger-ms = [0, 1]"
    ));
    let (exit_code, output) =
        run_cli(directory.path(), "suite s.toml --out out --data-dir . --max-disk 400MB", "");
    assert_eq!(exit_code, 0, "{output}");
    let output_directory = directory.path().join("out");
    let results_json = read_results(&directory.path().join("out/result.json"));
    assert!(
        results_json["complete"] == true
            && results_json["floors"][0]["sync_us"].as_f64() > Some(0.0)
    );
    let get_runs =
        |cell_index: usize| results_json["cells"][cell_index]["runs"].as_array().unwrap();
    assert!(
        get_runs(0)
            .iter()
            .zip(get_runs(1))
            .flat_map(<[_; 2]>::from)
            .map(|run| run["started_unix_ms"].as_i64())
            .is_sorted()
    );
    assert!(
        get_runs(0).len() == 4
            && results_json["cells"][0]["records_per_s_interval"].is_array()
            && results_json["cells"][0]["ack_latency_us"]["count"] == 500
    );
    for field in [
        "broker_cpu",
        "generator_cpu",
        "broker_peak_bytes",
        "generator_peak_bytes",
        "records_per_batch",
    ] {
        // Under CPU contention, a 250 ms run may use less than one CPU tick, so `field` must be
        // nonzero in only one run.
        assert!(get_runs(0).iter().any(|run| run[field].as_f64() > Some(0.0)), "{field}");
    }
    assert!(
        get_runs(0)[0]["syncs_per_s"].is_number()
            && get_runs(0)[1]["series"]["intervals"][0]["delivered"].as_u64() > Some(0)
    );
    let read_output =
        |file_name: &str| std::fs::read_to_string(output_directory.join(file_name)).unwrap();
    assert!(read_output("hdr/0-1.hlog").contains("Tag=e2e"));
    for report_markup in ["report.html", "charts/floors.svg"].map(read_output) {
        assert!(report_markup.contains("&lt;script&gt;") && !report_markup.contains("<script"));
    }
    assert!(
        read_output("report.md").contains(r"=cmd\|\<script\>")
            && read_output("report.csv").contains(&format!("\n'{unescaped_name},"))
    );
    assert_eq!(list_directory(directory.path()).len(), 2);
}

#[test]
fn killed_broker_fails_one_cell_and_resume_reruns_only_failed_cell() {
    let directory = create_suite_directory(
        "rate = 1000\nrepeats = 1\n[[group]]\nname = 'a'\nduration = '3s'\n[[group]]\nname = 'b'\nduration = '100ms'",
    );
    let root_directory = directory.path();
    let command = "suite s.toml --out out --data-dir scratch --max-disk 400MB";
    let suite = ChildProcess::start(root_directory, command);
    wait_until!({
        list_directory(&root_directory.join("scratch"))
            .iter()
            .any(|scratch_directory| has_records(&scratch_directory.join("data")))
    });
    suite.kill_child_process();
    let output = suite.wait();
    assert!(
        output.status.code() == Some(1)
            && decode_utf8(&output.stdout).contains("a: FAILED: the broker exited"),
        "{}",
        decode_utf8(&output.stdout)
    );
    let failed_results = read_results(&root_directory.join("out/result.json"));
    assert!(failed_results["complete"] == false && failed_results["cells"][1]["received"] == 100);
    assert!(run_cli(root_directory, command, "").1.contains("continue with --resume"));
    assert!(
        run_cli(root_directory, &format!("{command} --resume --repeats 2"), "")
            .1
            .contains("other cells")
    );
    assert_eq!(run_cli(root_directory, &format!("{command} --resume"), "").0, 0);
    let resumed_results = read_results(&root_directory.join("out/result.json"));
    assert!(
        resumed_results["complete"] == true
            && resumed_results["cells"][0]["received"] == 3000
            && resumed_results["cells"][1] == failed_results["cells"][1]
    );
}

#[test]
fn dropped_record_fails_the_run() {
    // With acks=0, the broker drops a batch above `max.message.bytes` without an error response.
    let directory = create_suite_directory(
        "rate = 10\nduration = '100ms'\nrepeats = 1\ntopic-config.max.message.bytes = 9",
    );
    let (_broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let (exit_code, output) = run_cli(
        directory.path(),
        &format!("suite s.toml --with acks=0 --out out --bootstrap-server {address}"),
        "",
    );
    assert!(exit_code == 1 && output.contains("read back 0: 1 lost"), "{output}");
    assert!(!has_topic(directory.path()));
}

#[test]
fn interrupted_suite_keeps_its_finished_cells() {
    let directory = create_suite_directory(
        "rate = 1000\nrepeats = 1\n[[group]]\nduration = '100ms'\n[[group]]\nname = 'long'\nduration = '1h'\npartitions = 2",
    );
    let (_broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let suite = ChildProcess::start(
        directory.path(),
        &format!("suite s.toml --out out --bootstrap-server {address}"),
    );
    wait_until!({
        list_directory(&directory.path().join("data"))
            .iter()
            .any(|path| path.to_string_lossy().ends_with("-t0-1"))
    });
    assert_eq!(suite.signal_and_wait(Signal::SIGINT).status.code(), Some(130));
    assert!(
        read_results(&directory.path().join("out/result.json"))["cells"][0]["received"] == 100
            && !has_topic(directory.path())
    );
}

#[test]
fn results_of_synchronized_generators_are_merged() {
    let directory = create_suite_directory("rate = 1000\nduration = '250ms'\nrepeats = 1");
    let root = directory.path();
    let (_broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let start_time = humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_secs(5));
    let generator_processes = ["a", "b"].map(|output_directory| {
        ChildProcess::start(
            root,
            &format!("suite s.toml --out {output_directory} --bootstrap-server {address} --start-at {start_time}"),
        )
    });
    assert!(
        generator_processes.map(ChildProcess::wait).iter().all(|output| output.status.success())
    );
    assert_eq!(run_cli(root, "merge a b --out both", "").0, 0);
    let cell = &read_results(&root.join("both/result.json"))["cells"][0];
    assert!(
        cell["latency_rate"] == 2000.0
            && cell["received"] == 500
            && cell["e2e_latency_us"]["count"] == 500,
        "{cell}"
    );
    assert_eq!(
        run_cli(root, &format!("suite s.toml --out late --bootstrap-server {address}"), "").0,
        0
    );
    assert!(run_cli(root, "merge both b --out twice", "").1.contains("given twice"));
    let rerun_command = format!("suite s.toml --out late --bootstrap-server {address}");
    assert!(run_cli(root, &rerun_command, "").1.contains("has results already"));
    assert!(run_cli(root, "merge a late --out apart", "").1.contains("ms apart"));
}

#[test]
fn suite_exceeding_host_limits_is_rejected_unless_scaled_down() {
    let directory = create_suite_directory(
        "topics = 500000\nreplication-factor = 3\nrate = '900MB/s'\nduration = '100h'",
    );
    let root = directory.path();
    for (flags, expected_code) in [("--dry-run", 0), ("--out out", 1)] {
        let (exit_code, output) = run_cli(root, &format!("suite s.toml --data-dir . {flags}"), "");
        let expected_reasons =
            ["pass --replication-factor 1", "lower --topics", "lower --duration"];
        assert!(
            exit_code == expected_code
                && expected_reasons.iter().all(|reason| output.contains(reason)),
            "{output}"
        );
    }
    let scaled_command = "suite s.toml --data-dir . --dry-run --topics 2 --replication-factor 1 --rate 1000 --duration 1s";
    assert!(run_cli(root, scaled_command, "").1.ends_with("It fits this host.\n"));
    assert_eq!(list_directory(root).len(), 1);
}

#[test]
fn doctor_warns_about_tmpfs() {
    let (exit_code, output) = run_cli(Path::new("/dev/shm"), "doctor --data-dir . --json", "");
    let doctor_report: Value = serde_json::from_str(&output).unwrap();
    assert!(
        exit_code == 0
            && doctor_report["checks"][1]["advice"].as_str().unwrap().contains("is in memory")
    );
    assert!(
        doctor_report["floors"][0]
            .as_object()
            .unwrap()
            .values()
            .all(|baseline| baseline.as_f64() > Some(0.0))
    );
}
