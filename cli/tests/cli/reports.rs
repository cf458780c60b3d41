//! Tests of the `report` and `compare` commands.
//!
//! `results/first.json` and `second.json` are two recorded runs of `results/suite.toml` on one build.

use std::path::Path;

use serde_json::Value;

use crate::suites::read_results;
use crate::support::*;

const RECORDED_RESULTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/results");

#[test]
fn compare_ignores_noise_and_detects_20_percent_regression() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let baseline_path = format!("{RECORDED_RESULTS_DIRECTORY}/first.json");
    let (exit_code, output) = run_cli(
        root,
        &format!("compare {baseline_path} {RECORDED_RESULTS_DIRECTORY}/second.json"),
        "",
    );
    assert!(exit_code == 0 && output.ends_with("\n4 within noise\n"), "{output}");

    let mut regressed_results =
        read_results(Path::new(&format!("{RECORDED_RESULTS_DIRECTORY}/second.json")));
    let reduce_throughput = |value: &mut Value| {
        value["records_per_s"] = (value["records_per_s"].as_f64().unwrap() * 0.8).into()
    };
    for cell in regressed_results["cells"].as_array_mut().unwrap() {
        reduce_throughput(cell);
        cell["runs"].as_array_mut().unwrap().iter_mut().for_each(reduce_throughput);
    }
    regressed_results["host"]["kernel"] = "0.1".into();
    std::fs::write(root.join("result.json"), regressed_results.to_string()).unwrap();
    let (exit_code, output) = run_cli(root, &format!("compare {baseline_path} ."), "");
    assert!(
        exit_code == 1
            && output.ends_with("\n1 worse, 3 within noise\n")
            && output.contains("the kernel differs"),
        "{output}"
    );
    assert!(run_cli(root, &format!("compare . {baseline_path}"), "").1.contains("1 better"));
    assert_eq!(run_cli(root, &format!("compare {baseline_path} missing"), "").0, 2);

    regressed_results["cells"][0]["runs"] = Value::Array(vec![]);
    regressed_results["cells"][0]["error"] = "x".into();
    std::fs::write(root.join("result.json"), regressed_results.to_string()).unwrap();
    assert_eq!(run_cli(root, "compare . .", "").0, 1);
}

#[test]
fn headline_shows_throughput_when_kafka_is_faster() {
    let render_headline = |kafka_factor: f64, repeat_count: usize| {
        let directory = tempfile::tempdir().unwrap();
        let mut results_json =
            read_results(Path::new(&format!("{RECORDED_RESULTS_DIRECTORY}/first.json")));
        let mut uringlog_cell = results_json["cells"][0].clone();
        let mut kafka_cell = results_json["cells"][0].clone();
        kafka_cell["broker"] = "kafka".into();
        kafka_cell["records_per_s"] =
            (uringlog_cell["records_per_s"].as_f64().unwrap() * kafka_factor).into();
        for (cell, broker_cpu, bottleneck) in
            [(&mut uringlog_cell, 0.2, "generator"), (&mut kafka_cell, 1.0, "broker")]
        {
            cell["runs"].as_array_mut().unwrap().truncate(repeat_count);
            for run in cell["runs"].as_array_mut().unwrap() {
                run["broker_cpu"] = broker_cpu.into();
                run["limited_by"] = bottleneck.into();
            }
        }
        results_json["cells"] = vec![uringlog_cell, kafka_cell].into();
        std::fs::write(directory.path().join("result.json"), results_json.to_string()).unwrap();
        run_cli(directory.path(), "report .", "").1
    };
    let slower_report = render_headline(2.0, 9);
    let faster_report = render_headline(0.5, 9);
    assert!(
        slower_report.contains("records/s") && slower_report.contains("behind"),
        "{slower_report}"
    );
    assert!(
        ["per broker CPU-second", "5.00×", "2.00×", "ahead"]
            .iter()
            .all(|text| faster_report.contains(text)),
        "{faster_report}"
    );
    assert!(render_headline(0.5, 1).contains("one run"));
}

#[test]
fn headline_chart_omits_unbatched_workloads() {
    let directory = tempfile::tempdir().unwrap();
    let mut results_json =
        read_results(Path::new(&format!("{RECORDED_RESULTS_DIRECTORY}/first.json")));
    let mut cells = Vec::new();
    for (name, batch_size) in [("batch of one", 1), ("full batch", 16_384)] {
        for broker_name in ["uringlog", "kafka"] {
            let mut cell = results_json["cells"][0].clone();
            cell["name"] = name.into();
            cell["broker"] = broker_name.into();
            cell["batch_size"] = batch_size.into();
            cells.push(cell);
        }
    }
    results_json["cells"] = cells.into();
    std::fs::write(directory.path().join("result.json"), results_json.to_string()).unwrap();
    let report_table = run_cli(directory.path(), "report .", "").1;
    let chart_svg = std::fs::read_to_string(directory.path().join("charts/headline.svg")).unwrap();
    assert!(report_table.contains("batch of one"), "{report_table}");
    assert!(chart_svg.contains("full batch") && !chart_svg.contains("batch of one"));
}

/// Renders report.md for two workloads whose broker CPU is `uringlog_cpu` with syncs and half of it
/// without, against Kafka's 1.0 without syncs and 4.0 with them. Each further layout halves Kafka's.
fn render_cpu_report(layouts: &[&str]) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut results_json =
        read_results(Path::new(&format!("{RECORDED_RESULTS_DIRECTORY}/first.json")));
    let mut cells = Vec::new();
    for (name, uringlog_cpu) in [("light", 0.125), ("heavy", 2.0)] {
        for (layout, layout_factor) in layouts.iter().zip([1.0, 0.5]) {
            for (broker_name, durability, broker_cpu) in [
                ("uringlog", "page cache", uringlog_cpu / 2.0),
                ("kafka", "page cache", layout_factor),
                ("uringlog", "synced", uringlog_cpu),
                ("kafka", "synced", 4.0 * layout_factor),
            ] {
                let mut cell = results_json["cells"][0].clone();
                for (key, value) in [
                    ("name", name),
                    ("broker", broker_name),
                    ("durability", durability),
                    ("layout", layout),
                    ("acks", "all"),
                    ("measure", "cpu"),
                ] {
                    cell[key] = value.into();
                }
                cell["runs"].as_array_mut().unwrap().iter_mut().for_each(|run| {
                    run["broker_cpu"] = broker_cpu.into();
                    run["target_rate"] = 1000.into();
                    run["limited_by"] = "rate".into();
                });
                cell["loads"][0]["rate"] = 1000.into();
                cells.push(cell);
            }
        }
    }
    results_json["cells"] = cells.into();
    results_json["optimized"] = false.into();
    std::fs::write(directory.path().join("result.json"), results_json.to_string()).unwrap();
    assert_eq!(run_cli(directory.path(), "report .", "").0, 0);
    std::fs::read_to_string(directory.path().join("report.md")).unwrap()
}

#[test]
fn cpu_report_compares_defaults_and_equal_durability_in_order() {
    let report = render_cpu_report(&["shared"]);
    let expected_texts = [
        "on its defaults, Kafka uses 2.00× the CPU of uringlog",
        "from 0.50× to 8.00×, and uringlog uses more CPU in 1 of them",
        "## Workload",
        "| acks | Codec | Linger | Batch size | Partitions | Replicas |",
        "## Results",
        "| Workload | Broker cores | Baseline cores | CPU ratio, defaults | Neither syncs | Both sync |",
        "| Geometric mean | - | - | 2.00× | 4.00× | 8.00× |",
        "## Warnings",
        "- this is a debug build",
    ];
    let positions = expected_texts.map(|text| report.find(text));
    assert!(positions[0].is_some() && positions.is_sorted(), "{positions:?} {report}");
    assert!(!report.contains("core layout"), "{report}");
}

#[test]
fn report_quotes_the_layout_that_favours_kafka() {
    let report = render_cpu_report(&["shared", "separate"]);
    assert!(
        report.contains("Kafka uses 1.00× the CPU") && report.contains("layout that favours Kafka"),
        "{report}"
    );
}

#[test]
fn compact_results_are_smaller_and_rebuild_the_same_report() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let command =
        "bench --acks 1 --batch-size 1KiB --rate 5000 --warmup 0s --data-dir . --out full";
    assert_eq!(run_cli(root, command, "").0, 0);
    assert_eq!(run_cli(root, "report full --compact --out small", "").0, 0);
    assert_eq!(run_cli(root, "report small --out rebuilt", "").0, 0);
    let read_file = |path: &str| std::fs::read_to_string(root.join(path)).unwrap();
    assert_eq!(read_file("small/report.md"), read_file("rebuilt/report.md"));
    assert!(read_file("small/result.json").len() * 2 < read_file("full/result.json").len());
    assert!(
        run_cli(root, "report full --compact --out full", "").1.contains("has results already")
    );
}
