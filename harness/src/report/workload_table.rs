//! Builds the table that describes a report's workloads.

use uringlog_bench::{Arrivals, PayloadFormat, Rate};
use uringlog_config::format_exact_size;
use uringlog_storage::batch::Codec;

use super::format::format_number;
use super::summary::{ResultSummary, compute_mean};
use super::table::Table;
use crate::values::get_enum_name;
use crate::{BenchmarkCase, CellResult};

/// The maximum number of distinct values that one table cell lists.
const LISTED_VALUES_MAX: usize = 8;

const COLUMN_TITLES: [&str; 13] = [
    "Workload",
    "Description",
    "Client",
    "Records/s",
    "Value size",
    "Keys and headers",
    "acks",
    "Codec",
    "Linger",
    "Batch size",
    "Partitions",
    "Replicas",
    "Producers and consumers",
];

fn join_parts(parts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn describe_rate(case: &BenchmarkCase) -> String {
    let shape = &case.cell.shape;
    let rates = case.cell.loads.iter().map(|load| match load.rate {
        Rate::Max => case.search.map_or("max".into(), |target| format!("highest with {target}")),
        Rate::Fixed(rate) => format_number(rate),
    });
    let has_fixed_rate =
        case.search.is_some() || case.cell.loads.iter().any(|load| load.rate != Rate::Max);
    join_parts([
        Some(Vec::from_iter(rates).join(" and ")),
        (has_fixed_rate && shape.arrivals == Arrivals::Poisson).then(|| "Poisson".into()),
        shape.rate_shape.filter(|_| has_fixed_rate).map(|rate_shape| rate_shape.to_string()),
    ])
}

fn describe_values(case: &BenchmarkCase) -> String {
    let shape = &case.cell.shape;
    let size_text = format_exact_size(case.cell.record_size as u64);
    match (&shape.record_sizes, &shape.payload_lines) {
        (Some(sizes), _) => format!("{sizes}, mean {size_text}"),
        (_, Some(path)) => format!("lines of {}, mean {size_text}", path.display()),
        _ if shape.payload == PayloadFormat::Json => format!("JSON, mean {size_text}"),
        _ => size_text,
    }
}

fn describe_clients(case: &BenchmarkCase) -> String {
    let cell = &case.cell;
    let consumer_text = match (cell.consumer.fan_out, cell.get_group_size()) {
        (0, _) => "no consumers".into(),
        (group_count, Some(member_count)) => format!(
            "{} of {}",
            format_count(group_count, "group"),
            format_count(member_count, "consumer")
        ),
        (fan_out, None) => format!("fan-out {fan_out}"),
    };
    let backlog_bytes = cell.consumer.backlog_bytes;
    join_parts([
        Some(format_count(cell.producers, "producer")),
        cell.producer
            .transactions
            .map(|transactions| format!("transactions of {}", transactions.size)),
        (case.client != crate::ProducerClient::ProducerPerformance).then_some(consumer_text),
        (backlog_bytes > 0).then(|| format!("backlog of {}", format_exact_size(backlog_bytes))),
    ])
}

/// Describes `cell_result` in the columns of `COLUMN_TITLES`.
fn describe_cell(
    name: String,
    description: &str,
    cell_result: &CellResult,
    compression_ratio: Option<f64>,
) -> [String; 13] {
    let case = &cell_result.case;
    let cell = &case.cell;
    let key_size = cell.shape.key_size.as_ref().map_or("8".into(), ToString::to_string);
    let default_replicas = match cell_result.cores.broker.is_empty() {
        true => "cluster default".into(),
        false => case.nodes.min(3).to_string(),
    };
    [
        name,
        description.into(),
        get_enum_name(&case.client),
        describe_rate(case),
        describe_values(case),
        join_parts([
            cell.producer.partitioning.is_keyed().then(|| format!("keys of {key_size} B")),
            cell.shape.headers.as_ref().map(|header_counts| format!("{header_counts} headers")),
        ]),
        cell.producer.acks.to_string(),
        join_parts([
            Some(cell.producer.compression.name().into()),
            compression_ratio.map(|ratio| format!("achieved {}×", format_number(ratio))),
        ]),
        format!("{} ms", cell.producer.linger_ms),
        format_exact_size(cell.producer.batch_size as u64),
        match cell.topics {
            1 => cell.partitions.to_string(),
            topic_count => format!("{topic_count} × {}", cell.partitions),
        },
        cell.replication_factor.map_or(default_replicas, |replica_count| replica_count.to_string()),
        describe_clients(case),
    ]
}

/// Builds one row from `cells`. A setting that differs among them lists each value.
fn build_row(name: &str, description: &str, cells: &[&CellResult]) -> Vec<String> {
    let mut column_values = COLUMN_TITLES.map(|_| Vec::new());
    let achieved_ratios = Codec::ALL.map(|codec| {
        let codec_cells = cells.iter().filter(|cell| cell.case.cell.producer.compression == codec);
        let runs = Vec::from_iter(codec_cells.flat_map(|cell| cell.select_latency_runs()));
        compute_mean(&runs, |run| run.compression_ratio)
    });
    for cell in cells {
        let texts = describe_cell(
            name.into(),
            description,
            cell,
            achieved_ratios[cell.case.cell.producer.compression as usize],
        );
        for (values, text) in column_values.iter_mut().zip(texts) {
            if values.len() <= LISTED_VALUES_MAX && !values.contains(&text) {
                values.push(text);
            }
        }
    }
    let join_values = |mut values: Vec<String>| {
        values.iter_mut().skip(LISTED_VALUES_MAX).for_each(|value| *value = "…".into());
        values.join("; ")
    };
    column_values.map(join_values).into()
}

fn is_same_group(a: &BenchmarkCase, b: &BenchmarkCase) -> bool {
    let [load_names, other_load_names] =
        [a, b].map(|case| Vec::from_iter(case.topic_loads.iter().map(|load| &load.name)));
    (&a.name, &a.description, load_names) == (&b.name, &b.description, other_load_names)
}

impl ResultSummary<'_> {
    /// Builds the table with one row for each group of the suite, or for each of its concurrent loads.
    pub(super) fn build_workload_table(&self) -> Table {
        let mut table = Table::new(&COLUMN_TITLES);
        for rows in self.rows.chunk_by(|a, b| is_same_group(a.case(), b.case())) {
            let BenchmarkCase { name, description, topic_loads, .. } = rows[0].case();
            let cells = Vec::from_iter(rows.iter().map(|row| row.cells[0]));
            if topic_loads.is_empty() {
                table.rows.push(build_row(name, description, &cells));
            }
            let split_cells = Vec::from_iter(cells.iter().map(|cell| cell.split_loads()));
            for (load_index, topic_load) in topic_loads.iter().enumerate() {
                let load_cells = split_cells
                    .iter()
                    .filter_map(|loads| loads.get(load_index))
                    .map(|(_, cell)| cell);
                let description = if load_index == 0 { description } else { "" };
                table.rows.push(build_row(
                    &format!("{name}: {}", topic_load.name),
                    description,
                    &Vec::from_iter(load_cells),
                ));
            }
        }
        table.without_empty_columns()
    }
}
