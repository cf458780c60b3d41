//! A table that renders as plain text, Markdown, HTML or CSV. Every format escapes cell contents.

use std::io::{self, Write};

use maud::{Html, html};
use uringlog_config::sanitize_text;
use uringlog_config::table::{is_numeric_column, write_table};

/// A table of text cells. Every row has one cell per column.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// The column titles.
    pub columns: Vec<String>,
    /// The cells, in row-major order.
    pub rows: Vec<Vec<String>>,
}

/// Escapes Markdown metacharacters in `text`.
pub(super) fn escape_markdown(text: &str) -> String {
    let escape_character = |character| {
        "\\`*_[]<>|&~#!$".contains(character).then_some('\\').into_iter().chain([character])
    };
    sanitize_text(text).chars().flat_map(escape_character).collect()
}

impl Table {
    /// Creates an empty table with the titles in `columns`.
    pub fn new(columns: &[&str]) -> Self {
        Self { columns: columns.iter().map(ToString::to_string).collect(), rows: Vec::new() }
    }

    /// Removes the columns in which every cell is empty or `-`.
    pub fn without_empty_columns(self) -> Self {
        let retained_column_indexes: Vec<_> = (0..self.columns.len())
            .filter(|index| self.rows.iter().any(|row| !matches!(&*row[*index], "" | "-")))
            .collect();
        let select_columns = |row: &Vec<String>| {
            retained_column_indexes.iter().map(|index| row[*index].clone()).collect()
        };
        Self {
            columns: select_columns(&self.columns),
            rows: self.rows.iter().map(select_columns).collect(),
        }
    }

    /// Writes the table as plain text, in aligned columns.
    pub fn write_text(&self, output: impl Write) -> io::Result<()> {
        write_table(output, &self.columns, &self.rows)
    }

    /// Renders the table as Markdown.
    pub fn to_markdown(&self) -> String {
        let format_row = |row: &Vec<String>| {
            format!(
                "| {} |\n",
                row.iter().map(|cell| escape_markdown(cell)).collect::<Vec<_>>().join(" | ")
            )
        };
        let separator_row: String = (0..self.columns.len())
            .map(
                |column_index| {
                    if is_numeric_column(&self.rows, column_index) { "--:|" } else { "---|" }
                },
            )
            .collect();
        format!(
            "{}|{separator_row}\n{}",
            format_row(&self.columns),
            self.rows.iter().map(format_row).collect::<String>()
        )
    }

    pub(crate) fn to_html(&self) -> Html {
        let numeric_columns: Vec<_> =
            (0..self.columns.len()).map(|column| is_numeric_column(&self.rows, column)).collect();
        html! {
            div.scroll { table {
                thead { tr { @for (title, is_numeric) in self.columns.iter().zip(&numeric_columns) { th.number[*is_numeric] { (title) } } } }
                tbody { @for row in &self.rows {
                    tr { @for (cell, is_numeric) in row.iter().zip(&numeric_columns) { td.number[*is_numeric] { (cell) } } }
                } }
            } }
        }
    }

    pub(super) fn write_csv(&self, output: impl Write) -> csv::Result<()> {
        let mut writer = csv::Writer::from_writer(output);
        for row in [&self.columns].into_iter().chain(&self.rows) {
            // A spreadsheet evaluates a cell that starts with `=`, `+`, `-` or `@` as a formula.
            let is_formula = |cell: &str| {
                cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err()
            };
            writer.write_record(row.iter().map(|cell| {
                format!("{}{}", if is_formula(cell) { "'" } else { "" }, sanitize_text(cell))
            }))?;
        }
        Ok(writer.flush()?)
    }
}
