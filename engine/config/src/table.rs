//! Plain-text tables, for the output of the admin and benchmark commands.
//!
//! Every row must have one cell per column. Cells are sanitized, so they may hold untrusted text.

use std::io::{self, Write};

use tabwriter::TabWriter;

use crate::values::sanitize_text;

/// Returns whether every cell in column `column_index` of `rows` is a number, optionally with a unit and an interval.
pub fn is_numeric_column(rows: &[Vec<String>], column_index: usize) -> bool {
    rows.iter().map(|row| &row[column_index]).all(|cell| {
        let value_text = cell.split_once(" (").map_or(&**cell, |(value_text, _)| value_text);
        cell.starts_with(|character: char| character.is_ascii_digit() || "+-".contains(character))
            && !cell.contains([':', ';'])
            && value_text.split(' ').count() <= 3
    })
}

/// Writes `column_titles` and `rows` in aligned columns. Numeric columns are right-aligned.
pub fn write_table(
    output: impl Write,
    column_titles: &[String],
    rows: &[Vec<String>],
) -> io::Result<()> {
    let iter_lines = || std::iter::once(column_titles).chain(rows.iter().map(Vec::as_slice));
    let compute_padded_width = |column_index: usize| {
        if !is_numeric_column(rows, column_index) {
            return 0;
        }
        iter_lines().map(|line| line[column_index].chars().count()).max().unwrap_or(0)
    };
    let column_widths: Vec<_> = (0..column_titles.len()).map(compute_padded_width).collect();
    let mut writer = TabWriter::new(output).padding(2).minwidth(1);
    for line in iter_lines() {
        let cells = line
            .iter()
            .zip(&column_widths)
            .map(|(cell, width)| format!("{:>width$}", sanitize_text(cell)));
        writeln!(writer, "{}", cells.collect::<Vec<_>>().join("\t"))?;
    }
    writer.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_right_aligned_and_cells_are_sanitized() {
        let rows = [["a\tb", "5"], ["c", "100"]].map(|row| row.map(String::from).to_vec());
        let mut output = Vec::new();
        write_table(&mut output, &["TOPIC".into(), "LAG".into()], &rows).unwrap();
        assert_eq!(str::from_utf8(&output), Ok("TOPIC  LAG\na b      5\nc      100\n"));
    }
}
