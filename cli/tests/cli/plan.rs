//! Tests of the `plan` command.

use serde_json::Value;

use crate::support::*;

const PUBLISHED_RESULTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../results");

fn run_plan_json(directory: &tempfile::TempDir, arguments: &str) -> Value {
    let (exit_code, output) = run_cli(directory.path(), &format!("plan --json {arguments}"), "");
    assert_eq!(exit_code, 0, "{arguments}: {output}");
    serde_json::from_str(&output).unwrap()
}

#[test]
fn workload_file_matches_flags_and_flags_take_precedence() {
    let directory = tempfile::tempdir().unwrap();
    let write_workload =
        |text: &str| std::fs::write(directory.path().join("w.toml"), text).unwrap();
    write_workload(
        "\u{feff}Ingress = '200 MB/s'\r\nconsumer_groups = 3\r\nreplication-factor = 2\r\ndisk = '1GB/s'\r\n",
    );
    let flags = "--ingress 200MB/s --consumer-groups 3 --replication 2 --disk 230MB/s";
    assert_eq!(
        run_plan_json(&directory, "w.toml --disk 230MB/s"),
        run_plan_json(&directory, flags)
    );

    for (text, expected_message) in [
        (
            "disk = '1GB/s'\ningress = 200",
            "w.toml line 2: invalid value '200' for ingress: expected a rate",
        ),
        ("ingres = '1MB/s'", "the nearest is 'ingress'"),
        ("nodes = [3, 5]", "nodes takes one value"),
    ] {
        write_workload(text);
        let (exit_code, output) = run_cli(directory.path(), "plan w.toml", "");
        assert!(exit_code == 1 && output.contains(expected_message), "{output}");
    }
}

#[test]
fn reference_model_matches_published_calibration() {
    let directory = tempfile::tempdir().unwrap();
    let fitted_plan = run_plan_json(
        &directory,
        &format!("--nodes 3 --replication 1 --results {PUBLISHED_RESULTS_DIRECTORY}/calibrate"),
    );
    let reference_plan = run_plan_json(&directory, "--nodes 3 --replication 1 --cores 1");
    let get_cpu_limited_rate = |plan: &Value| {
        let mut limits = plan["limits"].as_array().unwrap().iter();
        limits.find(|limit| limit["limit"] == "cpu").unwrap()["max_ingress_mb_per_s"]
            .as_f64()
            .unwrap()
    };
    assert!(
        (get_cpu_limited_rate(&fitted_plan) / get_cpu_limited_rate(&reference_plan) - 1.0).abs()
            < 1e-4
    );
    let get_basis = |plan: &Value| plan["figures"]["cores_per_node"]["basis"].clone();
    assert_eq!(get_basis(&fitted_plan), "measured");
    let replicated_plan = run_plan_json(
        &directory,
        &format!("--nodes 3 --results {PUBLISHED_RESULTS_DIRECTORY}/calibrate"),
    );
    assert_eq!(get_basis(&replicated_plan), "modelled");
}

#[test]
fn plan_writes_html_and_suite_and_checks_suite_results() {
    let directory = tempfile::tempdir().unwrap();
    let plan_command = "plan --ingress 1MB/s --cores 1 --keys 100 --consumer-groups 2 --acks 1";
    let (exit_code, output) = run_cli(
        directory.path(),
        &format!("{plan_command} --html p.html --write-suite s.toml"),
        "",
    );
    assert!(
        exit_code == 0
            && output.starts_with("A peak of 1 MB/s needs 3 nodes. The bottleneck is cpu"),
        "{output}"
    );
    let html = std::fs::read_to_string(directory.path().join("p.html")).unwrap();
    assert!(html.contains("Nodes against load") && html.contains("Utilization at the peak"));

    let suite_command = "suite s.toml --out out --warmup 0s --duration 300ms --with repeats=1";
    assert_eq!(run_cli(directory.path(), suite_command, "").0, 0);
    let (exit_code, output) = run_cli(
        directory.path(),
        &format!("{plan_command} --linger 0ms --latency p99<1us --check out"),
        "",
    );
    assert!(exit_code == 1 && output.contains("missed"), "{output}");
    assert!(output.contains("CPU, cores") && output.contains("Highest records/s"), "{output}");
}
