//! Prints the results of admin commands as an aligned table or as JSON.

use std::io::{self, Write};

use serde_json::Value;
use uringlog_config::sanitize_text;
use uringlog_config::table::write_table;

#[derive(clap::Args, Clone, Copy)]
pub(super) struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

/// Builds a table row from values of any serializable type.
macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$(serde_json::json!($value)),*] };
}
pub(super) use row;

fn format_cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if text.is_empty() => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(format_cell).collect::<Vec<_>>().join(","),
        Value::Object(fields) => format_cell(
            &fields.iter().map(|(name, value)| format!("{name}={}", format_cell(value))).collect(),
        ),
        scalar => scalar.to_string(),
    }
}

impl OutputFormat {
    /// Prints `rows`. `column_names` holds the JSON keys, from which the table's titles are derived.
    pub(super) fn print_table(
        self,
        column_names: &[&str],
        rows: Vec<Vec<Value>>,
    ) -> io::Result<()> {
        if self.json {
            let json_objects =
                rows.into_iter().map(|row| Value::from_iter(column_names.iter().copied().zip(row)));
            return writeln!(io::stdout(), "{:#}", Value::from_iter(json_objects));
        }
        let column_titles = Vec::from_iter(
            column_names.iter().map(|column_name| column_name.to_uppercase().replace('_', "-")),
        );
        let rows = Vec::from_iter(rows.iter().map(|row| row.iter().map(format_cell).collect()));
        write_table(io::stdout(), &column_titles, &rows)
    }

    /// Prints `resource_names` one per line without a header, or as a JSON array with `--json`.
    pub(super) fn print_names(self, resource_names: Vec<String>) -> io::Result<()> {
        match self.json {
            true => writeln!(io::stdout(), "{:#}", Value::from(resource_names)),
            false => resource_names
                .iter()
                .try_for_each(|name| writeln!(io::stdout(), "{}", sanitize_text(name))),
        }
    }

    /// Prints `action`, `resource_type` and `name` as a confirmation, such as "Created topic
    /// orders".
    pub(super) fn print_confirmation(
        self,
        action: &str,
        resource_type: &str,
        name: &str,
    ) -> io::Result<()> {
        match self.json {
            true => writeln!(
                io::stdout(),
                "{}",
                serde_json::json!({ resource_type: name, "action": action.to_lowercase() })
            ),
            false => writeln!(io::stdout(), "{action} {resource_type} {}", sanitize_text(name)),
        }
    }
}
