//! Tests of loading TOML suites and OpenMessaging workload files.

use std::path::Path;
use std::time::Duration;

use uringlog_bench::{Acks, Partitioning, Rate, ReadMode};
use uringlog_harness::{
    BUILT_IN_SUITES, BenchmarkCase, CoreLayout, Durability, Suite, build_labels,
};

fn load_cases(
    files: &[(&str, &[u8])],
    compares_with_kafka: bool,
) -> Result<Vec<BenchmarkCase>, String> {
    let directory = tempfile::tempdir().unwrap();
    let paths: Vec<_> = files.iter().map(|(name, _)| directory.path().join(name)).collect();
    paths.iter().zip(files).for_each(|(path, (_, bytes))| std::fs::write(path, bytes).unwrap());
    let cases = Suite::load(&paths[0], paths.get(1).map(|path| &**path))
        .and_then(|suite| suite.expand_cases(compares_with_kafka));
    cases
        .map_err(|error| error.to_string().replace(&format!("{}/", directory.path().display()), ""))
}

fn load_toml_cases(text: &str) -> Result<Vec<BenchmarkCase>, String> {
    load_cases(&[("s.toml", text.as_bytes())], false)
}

#[test]
fn built_in_suites_expand_to_uniquely_labelled_cases() {
    for (name, _) in BUILT_IN_SUITES {
        let cases = Suite::load(Path::new(name), None).unwrap().expand_cases(true).unwrap();
        let labels: std::collections::HashSet<_> =
            build_labels(&cases.iter().collect::<Vec<_>>(), &[]).into_iter().collect();
        assert!(!cases.is_empty() && labels.len() == cases.len(), "{name}");
    }
}

#[test]
fn arrays_are_axes_and_groups_override_top_level_settings() {
    let cases = load_toml_cases("acks = [0, 1]\nrepeats = 2\n[[group]]\nname = 'a'\nlinger-ms = [1, 5]\n[[group]]\nname = 'b'\nacks = 'all'\nuringlog.io.backend = ['plain', 'auto']").unwrap();
    assert_eq!(
        build_labels(&cases.iter().collect::<Vec<_>>(), &["durability"]),
        [
            "a: acks 0, linger-ms 1",
            "a: acks 0, linger-ms 5",
            "a: acks 1, linger-ms 1",
            "a: acks 1, linger-ms 5",
            "b: io.backend plain",
            "b: io.backend auto"
        ]
    );
    assert!(cases.iter().all(|case| case.repeats == 2));
}

#[test]
fn kafka_comparison_expands_acks_all_to_both_durabilities_and_layouts() {
    let list_variants = |text: &str| {
        load_cases(&[("s.toml", text.as_bytes())], true)
            .unwrap()
            .iter()
            .map(|case| (case.durability, case.layout))
            .collect::<Vec<_>>()
    };
    use {CoreLayout::*, Durability::*};
    assert_eq!(
        list_variants("acks = 'all'"),
        [(PageCache, Separate), (PageCache, Shared), (Synced, Separate), (Synced, Shared)]
    );
    assert_eq!(
        list_variants("layout = 'shared'\nacks = [1, 'all']\ntopic-config.flush.messages = 1"),
        [(Synced, Shared); 2]
    );
}

#[test]
fn suite_parsing_ignores_encoding_case_and_whitespace() {
    let canonical_text =
        "batch-size = \"16KiB\"\nrate = \"75MB/s\"\nduration = \"500ms\"\ncold = true\n";
    let variant_text = "\u{feff}# é\r\nBatch_Size=' 16 kib '\r\n\r\n  rate = '75 mB/S'\r\nDURATION = '500 MS' # short\r\ncold = 'TRUE'";
    let utf16_bytes: Vec<_> = variant_text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load_toml_cases(canonical_text).is_ok());
    assert_eq!(
        (load_toml_cases(variant_text), load_cases(&[("s.toml", &utf16_bytes)], false)),
        (load_toml_cases(canonical_text), load_toml_cases(canonical_text))
    );
}

#[test]
fn unknown_key_or_invalid_value_reports_line_number() {
    for (text, expected_error) in [
        (
            "acks = 1\n\nbach-size = 5",
            "s.toml line 3: unknown key 'bach-size'; the nearest is 'batch-size'",
        ),
        (
            "acks = 1\r\nduration = 5",
            "s.toml line 2: invalid value '5' for duration: expected a duration with its unit",
        ),
        ("[[group]]\n[[group]]\nacks = [1, 2]", "s.toml line 3: invalid value '2' for acks"),
        (
            "acks = 1\nrecord-size = 8\nrepeats = 2",
            "s.toml line 2: record-size must be at least 16 bytes",
        ),
        ("acks = 1\nduration = 5s", "s.toml line 2: "),
        ("acks = 1\nACKS = 0", "s.toml line 2: acks is already set in s.toml line 1"),
        ("acks = []", "s.toml line 1: acks has no values"),
        (
            "\nbroker.log.segmnet.bytes = 1",
            "s.toml line 2: invalid value '1' for broker: unknown setting",
        ),
        (
            "rate = 5\nsearch = 'p99 < 1ms'",
            "s.toml line 2: search cannot be combined with a fixed rate",
        ),
        (
            "\npartitions = '1,200'",
            "s.toml line 2: invalid value '1,200' for partitions: a comma between digits is ambiguous",
        ),
        ("rate = '100Mb/s'", "s.toml line 1: invalid value '100Mb/s' for rate: expected a rate"),
        (
            "key-size = 1\npartitioning = 'key'",
            "s.toml line 2: a key-size of 1 bytes cannot hold 10000",
        ),
        ("[[load]]\nacks = 1\nnodes = 3", "s.toml line 3: nodes applies to all loads"),
        ("[[load]]\nacks = [0, 1]", "s.toml line 2: acks takes one value in a [[load]]"),
        ("producer-config.a = 1", "s.toml line 1: producer-config and consumer-config require"),
        ("# nothing", "s.toml has no settings"),
    ] {
        let error = load_toml_cases(text).unwrap_err();
        assert!(error.starts_with(expected_error), "{error}");
    }
    let format_axis = |key| format!("{key} = {:?}\n", (100..200).collect::<Vec<_>>());
    assert!(
        load_toml_cases(&["partitions", "producers", "record-size"].map(format_axis).concat())
            .unwrap_err()
            .contains("at most 10000 cells")
    );
}

const WORKLOAD_YAML: &str = "name: w\ntopics: 3\npartitionsPerTopic: 4\nkeyDistributor: KEY_ROUND_ROBIN\nmessageSize: 200\nuseRandomizedPayloads: true
randomBytesRatio: 0.25\nrandomizedPayloadPoolSize: 9\nsubscriptionsPerTopic: 2\nconsumerPerSubscription: 5\nproducersPerTopic: 6
producerRate: 7000\nconsumerBacklogSizeGB: 2\ntestDurationMinutes: 5\n";
const DRIVER_YAML: &str = "replicationFactor: 3\ntopicConfig: |\n  flush.messages=1\ncommonConfig: |\n  request.timeout.ms=1200
producerConfig: |\n  acks=1\n  linger.ms=7\n  batch.size=4096\nconsumerConfig: |\n  max.partition.fetch.bytes=999\n";

#[test]
fn openmessaging_workload_and_driver_map_to_equivalent_settings() {
    let load_workload = |workload: &str| {
        load_cases(&[("w.yaml", workload.as_bytes()), ("d.yaml", DRIVER_YAML.as_bytes())], false)
            .map(|mut cases| cases.remove(0))
    };
    let case = load_workload(WORKLOAD_YAML).unwrap();
    let cell = &case.cell;
    let producer = &case.cell.producer;
    let consumer = &case.cell.consumer;
    assert_eq!(
        (cell.topics, cell.partitions, cell.producers, cell.record_size, cell.replication_factor),
        (3, 4, 6, 200, Some(3))
    );
    assert_eq!(
        (cell.payload_pool, cell.compressibility, producer.partitioning),
        (Some(9), 0.75, Partitioning::KeyRoundRobin)
    );
    assert_eq!(
        (
            consumer.fan_out,
            consumer.consumers,
            consumer.backlog_bytes,
            consumer.partition_fetch_bytes
        ),
        (2, Some(5), 2 << 30, 999)
    );
    assert_eq!(
        [cell.warmup, cell.duration, producer.request_timeout],
        [60_000, 300_000, 1200].map(Duration::from_millis)
    );
    assert_eq!(
        (producer.acks, producer.linger_ms, producer.batch_size, case.durability),
        (Acks::Leader, 7, 4096, Durability::Synced)
    );
    assert_eq!(
        (cell.loads[0].rate, cell.loads[0].read_mode),
        (Rate::Fixed(7000.0), ReadMode::Tail)
    );

    let load_case_with_rate = |rate| {
        load_workload(&WORKLOAD_YAML.replace("7000", rate).replace("GB: 2", "GB: 0")).unwrap()
    };
    assert!(
        load_case_with_rate("0").search.is_some()
            && load_case_with_rate("10000000").cell.loads[0].rate == Rate::Max
    );
    assert_eq!(
        load_workload(&WORKLOAD_YAML.replace("7000", "'7000'").replace("200", "\"200\"")),
        Ok(case)
    );
    let invalid_value_error =
        load_workload(&WORKLOAD_YAML.replace("Minutes: 5", "Minutes: x")).unwrap_err();
    assert!(
        invalid_value_error.starts_with("w.yaml line 14: testDurationMinutes: "),
        "{invalid_value_error}"
    );
    let empty_driver_result =
        load_cases(&[("w.yaml", WORKLOAD_YAML.as_bytes()), ("d.yaml", b"")], false);
    assert_eq!(empty_driver_result, Err("d.yaml has no settings".into()));
    let unknown_field_error =
        load_workload(&WORKLOAD_YAML.replace("messageSize", "mesageSize")).unwrap_err();
    assert!(
        unknown_field_error
            == "w.yaml: messageSize is missing; these keys of w.yaml are ignored: mesageSize",
        "{unknown_field_error}"
    );
    assert!(
        load_workload(&WORKLOAD_YAML.replace("Size: 200", "Size: 2"))
            .unwrap_err()
            .starts_with("w.yaml line 5: ")
    );
}

#[test]
fn unsupported_setting_combinations_are_rejected() {
    let expected_error = "s.toml line 2: durability conflicts with acks=1 and the other settings, which imply 'page cache'";
    assert_eq!(load_toml_cases("acks = 1\ndurability = 'synced'"), Err(expected_error.into()));
    let compression_result =
        load_toml_cases("client = 'producer-performance'\ncompression = 'zstd'");
    assert!(compression_result.unwrap_err().contains("no keys, compression"));
}

#[test]
fn openmessaging_variants_are_accepted_and_ignored_keys_are_named() {
    let directory = tempfile::tempdir().unwrap();
    let [workload_path, driver_path] = ["w.yaml", "d.yaml"].map(|name| directory.path().join(name));
    let workload = WORKLOAD_YAML
        .replace("messageSize: 200", "messageSizeDistribution: {\"64-256\": 3, \"256-1024\": 1}")
        .replace("subscriptionsPerTopic: 2", "subscriptionsPerTopic: 0\nsampleRateMillis: 100")
        .replace("GB: 2", "GB: 0");
    std::fs::write(&workload_path, workload).unwrap();
    let load_with_driver = |driver: &str| {
        std::fs::write(&driver_path, driver).unwrap();
        Suite::load(&workload_path, Some(&driver_path))
    };
    let suite = load_with_driver(&format!(
        "driverClass: a.RedpandaBenchmarkDriver\nvendor: {{a: 1}}\n{DRIVER_YAML}"
    ))
    .unwrap();
    let cell = suite.expand_cases(false).unwrap().remove(0).cell;
    assert_eq!((cell.record_size, cell.consumer.fan_out), (280, 0));
    assert_eq!(cell.shape.record_sizes, "256-1024:1+64-256:3".parse().ok());
    for expected_note in ["w.yaml are ignored: sampleRateMillis", "d.yaml are ignored: vendor"] {
        assert!(suite.notes.iter().any(|note| note.ends_with(expected_note)), "{:?}", suite.notes);
    }
    let error = load_with_driver("driverClass: a.PulsarBenchmarkDriver\nclient: {}").unwrap_err();
    assert!(error.to_string().contains("must be a driver for Kafka clients"), "{error}");
}

#[test]
fn each_client_has_its_own_defaults() {
    let cases = load_toml_cases("client = ['uringlog', 'java', 'librdkafka']").unwrap();
    let settings = Vec::from_iter(cases.iter().map(|case| {
        let producer = &case.cell.producer;
        (
            producer.linger_ms,
            producer.batch_size,
            producer.idempotence,
            case.cell.consumer.commit_interval_ms,
        )
    }));
    assert_eq!(
        settings,
        [(0, 16_384, true, None), (5, 16_384, true, Some(5000)), (5, 1_000_000, false, Some(5000))]
    );
    assert_eq!(
        build_labels(&Vec::from_iter(&cases), &[]),
        ["s: client uringlog", "s: client java", "s: client librdkafka"]
    );
    assert!(
        load_toml_cases("client = 'librdkafka'\ntransaction-size = 5").unwrap()[0]
            .cell
            .producer
            .idempotence
    );
}

#[test]
fn loads_inherit_the_settings_and_axes_of_their_group() {
    let suite_text = "acks = 1\nrate = 10\npartitions = [2, 3]\n[[load]]\nname = 'a'\nrate = 20\n[[load]]\nacks = 'all'\npartitions = 9";
    let cases = load_toml_cases(suite_text).unwrap();
    let summarize_loads = |case: &BenchmarkCase| {
        let loads = case.topic_loads.iter();
        Vec::from_iter(
            loads.map(|load| (load.name.clone(), load.cell.partitions, load.cell.loads[0].rate)),
        )
    };
    for (case, partition_count) in cases.iter().zip([2, 3]) {
        let expected = [
            ("a".into(), partition_count, Rate::Fixed(20.0)),
            ("load 2".into(), 9, Rate::Fixed(10.0)),
        ];
        assert_eq!((summarize_loads(case), case.durability), (expected.into(), Durability::Synced));
    }
    assert_eq!(build_labels(&Vec::from_iter(&cases), &[]), ["s: partitions 2", "s: partitions 3"]);
}
