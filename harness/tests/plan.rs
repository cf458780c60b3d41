//! Tests of capacity planning with the reference host's cost model.

use clap::Parser;
use serde_json::{Value, json};
use uringlog_harness::plan::{CapacityPlan, PlanInput};

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct PlanArgs {
    #[command(flatten)]
    input: PlanInput,
}

fn try_compute_plan(flags: &str) -> anyhow::Result<Value> {
    let input = PlanArgs::try_parse_from(flags.split_whitespace())?.input;
    Ok(CapacityPlan::new(&input, &input.load_model()?)?.to_json())
}

fn compute_plan(flags: &str) -> Value {
    try_compute_plan(flags).unwrap_or_else(|error| panic!("{flags}: {error}"))
}

#[test]
fn published_examples_are_reproduced() {
    let compute_plan_without_margins =
        |flags: &str| compute_plan(&format!("--headroom 0 --nodes-down 0 --replication 3 {flags}"));
    let aws_plan = compute_plan_without_margins(
        "--nodes 9 --consumer-groups 4 --disk 230MB/s --network 512MB/s",
    );
    assert_eq!(
        [&aws_plan["max_ingress_mb_per_s"], &aws_plan["limit"]],
        [&json!(690.0), &json!("disk")]
    );
    assert_eq!(aws_plan["limits"][1]["max_ingress_mb_per_s"], 768.0);
    assert_eq!(aws_plan["next_limit"], "network");

    let redpanda_plan = compute_plan_without_margins("--nodes 3 --ingress 75MB/s --retention 72h");
    assert_eq!(redpanda_plan["write_mb_per_s_per_node"], 75.0);
    assert_eq!(redpanda_plan["disk_tb_per_node"], 19.44);
}

#[test]
fn plan_includes_headroom_and_catch_up_time() {
    let flags = "--ingress 200MB/s --disk 230MB/s --consumer-groups 3 --retention 72h";
    // 600 MB/s of writes at 161 MB/s per node require four nodes, plus one for `--nodes-down`.
    let plan = compute_plan(flags);
    assert_eq!([&plan["nodes"], &plan["write_mb_per_s_per_node"]], [&json!(5), &json!(150.0)]);
    // After a one-hour outage at 120 MB/s, a node replicates its backlog at a net 110 MB/s.
    assert_eq!(plan["catch_up_s"], 3927.273);
    assert_eq!(compute_plan(&format!("{flags} --growth 100%"))["nodes"], 9);
    assert_eq!(compute_plan(&format!("{flags} --compression-ratio 2"))["nodes"], 3);
    let peak_plan = compute_plan(&format!("{flags} --peak-ingress 400MB/s --nodes 5"));
    assert_eq!(
        [&peak_plan["fits"], &peak_plan["disk_tb_per_node"]],
        [&json!(false), &plan["disk_tb_per_node"]]
    );
}

#[test]
fn infeasible_target_reports_reason() {
    let get_reasons =
        |flags: &str| compute_plan(&format!("--cores 4 {flags}"))["unmet"].to_string();
    assert!(
        get_reasons("--ingress 1MB/s --linger 0ms --latency p99<20us").contains("one sync takes")
    );
    assert!(get_reasons("--ingress 20GB/s --keys 100 --key-skew 2").contains("The hottest key"));
    assert!(get_reasons("--ingress 20GB/s --partitions 2").contains("Raise --partitions"));
    assert!(get_reasons("--ingress 1MB/s --nodes-down 3").contains("Raise --replication"));
    assert!(
        get_reasons("--ingress 20GB/s --keys 100 --key-skew 2 --nodes 6")
            .contains("The hottest key")
    );
    assert!(
        get_reasons("--ingress 200MB/s --keys 1000 --key-skew 1 --disk-size 1TB")
            .contains("its disk-size limit")
    );
    // One core can sustain `max_ingress`, but not with a p99 latency below 15 ms.
    let max_ingress = compute_plan("--cores 4 --nodes 3 --partitions 1")["max_ingress_mb_per_s"]
        .as_f64()
        .unwrap();
    let flags = format!("--ingress {}MB/s --partitions 1 --latency p99<15ms", max_ingress.floor());
    assert!(get_reasons(&flags).contains("its latency limit"));
    assert_eq!(get_reasons("--ingress 1MB/s --latency p99<1s"), "[]");
}

#[test]
fn incomplete_or_invalid_input_is_rejected() {
    for (flags, expected_error) in [
        ("--disk 1GB/s", "specify --ingress"),
        ("--ingress 1MB/s", "specify the node hardware"),
        ("--ingress 200 --cores 1", "200MB/s"),
        ("--ingress 200Mb/s --cores 1", "10Gbit/s"),
        ("--ingress 1MB/s --cores 1 --retention 72", "72h"),
        ("--ingress 1MB/s --cores 1 --batch-size 16", "16KiB"),
        ("--ingress 1MB/s --cores 1 --latency p99<10m", "10min"),
        ("--nodes 2 --replication 3 --cores 1", "3 replicas need 3 nodes"),
    ] {
        let error = try_compute_plan(flags).unwrap_err().to_string();
        assert!(error.contains(expected_error), "{flags}: {error}");
    }
}

#[test]
fn partition_is_never_split() {
    // The topic has twelve replicas of 50 MB/s each, and a node's disk can sustain only one
    // replica.
    let plan = compute_plan("--ingress 200MB/s --partitions 4 --disk 100MB/s");
    assert_eq!([&plan["nodes"], &plan["write_mb_per_s_per_node"]], [&json!(13), &json!(50.0)]);
}

#[test]
fn computed_node_count_is_feasible_as_input() {
    for seed in 0..100 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let flags = format!("{} --ingress {}MB/s", generate_workload(rng), rng.u32(1..2000));
        let plan = compute_plan(&flags);
        if plan["fits"] == true {
            assert!(
                plan["latency_ms"].as_f64().is_none_or(|latency_ms| latency_ms <= 150.0),
                "{flags}"
            );
            let fixed_size_plan = compute_plan(&format!("{flags} --nodes {}", plan["nodes"]));
            assert_eq!(
                [&fixed_size_plan["fits"], &fixed_size_plan["partitions"]],
                [&json!(true), &plan["partitions"]],
                "{flags}"
            );
        }
    }
}

fn generate_workload(rng: &mut fastrand::Rng) -> String {
    let flag_choices: [&[&str]; 14] = [
        &["--cores 1", "--cores 8", "--disk 100MB/s", "--disk 2GB/s --cores 4"],
        &["", "--network 1Gbit/s", "--network 25Gbit/s"],
        &["", "--disk-size 2TB"],
        &["", "--memory 16GiB"],
        &["", "--record-size 100B", "--record-size 50KiB"],
        &["", "--keys 1000000", "--keys 50000 --key-skew 0.7"],
        &["", "--producers 1", "--producers 2000"],
        &["", "--linger 0ms", "--linger 100ms --batch-size 1MiB"],
        &["", "--acks 1"],
        &["", "--compression-ratio 4"],
        &["", "--consumer-groups 0", "--consumer-groups 12"],
        &["", "--partitions 240"],
        &["", "", "--latency p99<150ms"],
        &["--nodes-down 0", "--nodes-down 1"],
    ];
    flag_choices.map(|flags| flags[rng.usize(..flags.len())]).join(" ")
}

#[test]
fn requirements_are_monotonic_in_ingress_replication_and_retention() {
    const PER_NODE_METRICS: [&str; 5] = [
        "cores_per_node",
        "memory_gib_per_node",
        "disk_tb_per_node",
        "disk_mb_per_s_per_node",
        "network_mb_per_s_per_node",
    ];
    let mut increase_count = 0;
    for seed in 0..150 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let ingress_mb_per_s = 10_f64.powf(rng.f64() * 3.5);
        let replica_count = rng.u32(2..5);
        let retention_hours = rng.u32(1..200);
        let base_flags = format!(
            "{} --ingress {ingress_mb_per_s}MB/s --replication {replica_count} --retention {retention_hours}h",
            generate_workload(rng)
        );
        let increase_factor = 1.0 + rng.f64().powi(3) * 2.0;
        let [sized_plan, fixed_size_plan] = ["", "--nodes 12"]
            .map(|nodes_flag| compute_plan(&format!("{base_flags} {nodes_flag}")));
        for increase_flag in [
            format!("--ingress {}MB/s", ingress_mb_per_s * increase_factor),
            format!("--peak {}MB/s", ingress_mb_per_s * increase_factor),
            format!("--replication {}", replica_count + 1),
            format!("--retention {}h", retention_hours * 2),
        ] {
            // An infeasible plan has no node count, and compares above every feasible plan.
            let get_node_count = |plan: &Value| plan["nodes"].as_u64().unwrap_or(u64::MAX);
            let increased_node_count =
                get_node_count(&compute_plan(&format!("{base_flags} {increase_flag}")));
            assert!(
                increased_node_count >= get_node_count(&sized_plan),
                "{base_flags}, then {increase_flag}"
            );
            increase_count += usize::from(increased_node_count > get_node_count(&sized_plan));
            let increased_plan = compute_plan(&format!("{base_flags} --nodes 12 {increase_flag}"));
            for metric_key in PER_NODE_METRICS {
                assert!(
                    increased_plan[metric_key].as_f64().unwrap()
                        >= fixed_size_plan[metric_key].as_f64().unwrap(),
                    "{metric_key}: {base_flags}, then {increase_flag}"
                );
            }
        }
    }
    assert!(increase_count > 100, "only {increase_count} changes needed more nodes");
}

#[test]
fn follower_cost_matches_measured_results() {
    let results_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../results/replication-cost");
    let reference_costs =
        compute_plan("--cores 1 --nodes 1 --replication 1")["model"]["replication"].clone();
    assert_eq!(
        compute_plan(&format!("--results {results_directory} --nodes 1"))["model"]["replication"],
        reference_costs
    );

    let get_max_ingress = |replica_count: u32| {
        let flags = "--cores 1 --nodes 3 --nodes-down 0 --consumer-groups 0";
        compute_plan(&format!("{flags} --replication {replica_count}"))["max_ingress_mb_per_s"]
            .as_f64()
            .unwrap()
    };
    let expected_ratio = 1.0 + 2.0 * reference_costs["follower_work"][1].as_f64().unwrap();
    assert!(
        (get_max_ingress(1) / get_max_ingress(3) / expected_ratio - 1.0).abs() < 0.05,
        "{} and {}",
        get_max_ingress(1),
        get_max_ingress(3)
    );
}
