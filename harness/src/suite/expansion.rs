//! Expands one group of a suite into its cases, and validates them.

use anyhow::{Context, anyhow, bail, ensure};
use clap::FromArgMatches;
use uringlog_bench::{CellConfig, Rate, ReadMode, TrafficShape};

use super::setting::{CASES_MAX, SuiteArgs, SuiteSetting};
use crate::values::parse_enum;
use crate::{BenchmarkCase, ProducerClient, TopicLoad};

/// The default settings of a suite. `acks` and `batch-size` match the Java client's defaults.
const DEFAULT_SETTINGS: [(&str, &str); 6] = [
    ("acks", "all"),
    ("batch-size", "16KiB"),
    ("rate", "max"),
    ("warmup", "1s"),
    ("duration", "3s"),
    ("repeats", "3"),
];
/// The defaults of both client libraries that differ from those of uringlog's generator.
const CLIENT_LIBRARY_DEFAULTS: [(&str, &str); 3] =
    [("linger-ms", "5"), ("commit-interval", "5s"), ("consume", "tail")];
/// The defaults of librdkafka that differ from those of the Java client.
const LIBRDKAFKA_DEFAULTS: [(&str, &str); 4] = [
    ("batch-size", "1MB"),
    ("max-request-size", "1MB"),
    ("buffer-memory", "1GiB"),
    ("delivery-timeout", "300s"),
];
/// The further defaults of librdkafka, unless idempotence or transactions are enabled.
const LIBRDKAFKA_NON_IDEMPOTENT_DEFAULTS: [(&str, &str); 2] =
    [("idempotence", "false"), ("in-flight", "1000000")];

/// A setting, with one of its values.
type SelectedValue<'a> = (&'a SuiteSetting, &'a str);

/// Parses `selected_values`, with the defaults of the selected client for all other keys.
fn parse_values(
    parser: &mut clap::Command,
    selected_values: &[SelectedValue<'_>],
) -> anyhow::Result<SuiteArgs> {
    let find_value = |key: &str| {
        selected_values.iter().find(|(setting, _)| setting.key == key).map(|(_, value)| *value)
    };
    let client: ProducerClient =
        find_value("client").and_then(|value| parse_enum(value).ok()).unwrap_or_default();
    let is_idempotent = find_value("transaction-size").is_some_and(|size| size != "0")
        || find_value("idempotence").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let mut defaults = std::collections::BTreeMap::from(DEFAULT_SETTINGS);
    if client.get_library().is_some() {
        defaults.extend(CLIENT_LIBRARY_DEFAULTS);
    }
    if client == ProducerClient::Librdkafka {
        defaults.extend(LIBRDKAFKA_DEFAULTS);
        defaults.extend(LIBRDKAFKA_NON_IDEMPOTENT_DEFAULTS.into_iter().filter(|_| !is_idempotent));
    }
    defaults.retain(|key, _| {
        find_value(key).is_none() && (*key != "rate" || find_value("latency-rate").is_none())
    });
    let arguments = selected_values
        .iter()
        .map(|(setting, value)| setting.format_argument(value))
        .chain(defaults.iter().map(|(key, value)| format!("--{key}={value}")));
    let matches = parser
        .try_get_matches_from_mut(arguments)
        .map_err(|_| anyhow!("rate and latency-rate are mutually exclusive"))?;
    Ok(SuiteArgs::from_arg_matches(&matches)?)
}

/// Builds each `[[load]]` of a group from `group_values`, overridden by its own `load_settings`.
fn build_topic_loads(
    parser: &mut clap::Command,
    group_values: &[SelectedValue<'_>],
    load_settings: &[&SuiteSetting],
) -> anyhow::Result<Vec<TopicLoad>> {
    let mut topic_loads = Vec::<TopicLoad>::new();
    for settings in load_settings.chunk_by(|a, b| a.load_index == b.load_index) {
        let mut values = group_values.to_vec();
        values.retain(|(group_setting, _)| {
            group_setting.key != "name"
                && !settings.iter().any(|setting| setting.has_same_key(group_setting))
        });
        values.extend(settings.iter().map(|setting| (*setting, &*setting.values[0])));
        let SuiteArgs { workload, conditions } = parse_values(parser, &values)?;
        let Ok([cell]) = <[CellConfig; 1]>::try_from(workload.expand_cells()?) else {
            bail!("a [[load]] has one value for each key");
        };
        ensure!(cell.loads.len() == 1, "a [[load]] has one rate, so latency-rate cannot be set");
        let name = match conditions.name {
            name if name.is_empty() => format!("load {}", topic_loads.len() + 1),
            name => name,
        };
        ensure!(
            topic_loads.iter().all(|load| load.name != name),
            "two loads are named '{}'",
            name.escape_debug()
        );
        topic_loads.push(TopicLoad { name, cell });
    }
    Ok(topic_loads)
}

pub(super) fn expand_group(
    parser: &mut clap::Command,
    group: &[SuiteSetting],
    compares_with_kafka: bool,
) -> anyhow::Result<Vec<BenchmarkCase>> {
    let (load_settings, group_settings): (Vec<_>, Vec<_>) =
        group.iter().partition(|setting| setting.load_index.is_some());
    let mut settings = Vec::<&SuiteSetting>::new();
    for setting in group_settings {
        settings.retain(|existing_setting| !existing_setting.has_same_key(setting));
        settings.push(setting);
    }
    let combination_count = settings
        .iter()
        .try_fold(1_usize, |combination_count, setting| {
            combination_count.checked_mul(setting.values.len())
        })
        .filter(|combination_count| *combination_count <= CASES_MAX)
        .with_context(|| format!("a suite has at most {CASES_MAX} cells"))?;
    let mut cases = Vec::new();
    for mut combination_index in 0..combination_count {
        let selected_values = Vec::from_iter(settings.iter().rev().map(|setting| {
            let value = &*setting.values[combination_index % setting.values.len()];
            combination_index /= setting.values.len();
            (*setting, value)
        }));
        let SuiteArgs { workload, conditions } = parse_values(parser, &selected_values)?;
        let topic_loads = build_topic_loads(parser, &selected_values, &load_settings)?;
        // The load with the highest `acks` determines the durability of all loads.
        let cells = match topic_loads
            .iter()
            .map(|load| &load.cell)
            .max_by_key(|cell| cell.producer.acks as u8)
        {
            Some(cell) => vec![cell.clone()],
            None => workload.expand_cells()?,
        };
        for cell in cells {
            let cell_cases = conditions.expand_cases(&cell, compares_with_kafka);
            ensure!(
                conditions.durability.is_none_or(
                    |requested_durability| cell_cases[0].durability == requested_durability
                ),
                "durability conflicts with acks={} and the other settings, which imply '{}'",
                cell.producer.acks,
                cell_cases[0].durability
            );
            let first_cell = topic_loads.first().map_or(&cell, |load| &load.cell);
            cases.extend(cell_cases.into_iter().map(|case| BenchmarkCase {
                cell: first_cell.clone(),
                topic_loads: if topic_loads.len() > 1 { topic_loads.clone() } else { Vec::new() },
                ..case
            }));
        }
        ensure!(cases.len() <= CASES_MAX, "a suite has at most {CASES_MAX} cells");
    }
    cases.iter().try_for_each(validate_case).map(|()| cases)
}

fn validate_case(case: &BenchmarkCase) -> anyhow::Result<()> {
    let cell = &case.cell;
    if let Some(outage) = case.outage {
        let last_event_time_ms = outage.restart_at_ms.unwrap_or(outage.kill_at_ms);
        ensure!(
            case.nodes >= 3 && case.client != ProducerClient::ProducerPerformance,
            "kill-at requires nodes >= 3 and a client other than producer-performance"
        );
        ensure!(
            outage.restart_at_ms != Some(outage.kill_at_ms)
                && outage.kill_at_ms <= last_event_time_ms
                && u128::from(last_event_time_ms) < cell.duration.as_millis(),
            "kill-at must be before restart-at, and both must be less than duration ({} ms)",
            cell.duration.as_millis()
        );
    }
    ensure!(
        case.search.is_none()
            || (cell.consumer.backlog_bytes == 0
                && cell.loads.iter().all(|load| load.rate == Rate::Max)),
        "search cannot be combined with a fixed rate or a backlog"
    );
    ensure!(
        case.topic_loads.is_empty() || (case.search.is_none() && case.max_rate_repeats == 0),
        "several loads cannot be combined with search or max-rate-repeats"
    );
    ensure!(
        case.max_rate_repeats == 0 || (case.search.is_none() && cell.consumer.backlog_bytes == 0),
        "max-rate-repeats cannot be combined with search or a backlog"
    );
    let reads_from_start = |cell: &CellConfig| {
        cell.consumer.fan_out > 0 && cell.loads[0].read_mode == ReadMode::FromStart
    };
    ensure!(
        !(case.iter_cells().any(reads_from_start)
            && case.iter_cells().any(|cell| cell.consumer.backlog_bytes > 0)),
        "beside a backlog, every load needs consume=tail"
    );
    for cell in case.iter_cells() {
        match case.client.get_library() {
            Some(_) => cell.validate_for_driver()?,
            None => cell.validate_for_generator()?,
        }
    }
    ensure!(
        case.client != ProducerClient::ProducerPerformance
            || (case.topic_loads.is_empty()
                && case.max_rate_repeats == 0
                && cell.shape == TrafficShape::default()
                && cell.producer_count() == 1
                && case.search.is_none()
                && cell.producer.transactions.is_none()
                && cell.producer.compression == uringlog_storage::batch::Codec::None
                && cell.producer.partitioning == uringlog_bench::Partitioning::Sticky),
        "client=producer-performance requires one producer and one topic, and supports no keys, \
         compression, transactions, traffic shape or search"
    );
    Ok(())
}
