//! Parses a suite's TOML file. Top-level keys apply to every `[[group]]`, and an array is an axis.
//! The `[[load]]` tables of a group run concurrently.

use anyhow::{anyhow, bail, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Suite, SuiteSetting};

/// The keys whose values are tables of settings.
const TABLE_KEYS: [&str; 5] =
    ["topic-config", "producer-config", "consumer-config", "broker", "uringlog"];

const LOADS_MAX: usize = 100;

/// Splits a dotted `key` into a normalized flag name and, for [`TABLE_KEYS`], the table entry's
/// name.
pub(super) fn split_key(key: &str) -> (String, Option<String>) {
    let to_flag_name = |key: &str| key.trim().to_ascii_lowercase().replace(['_', '.', ' '], "-");
    match key.split_once('.') {
        Some((table, entry)) if TABLE_KEYS.contains(&&*to_flag_name(table)) => {
            (to_flag_name(table), Some(entry.trim().into()))
        }
        _ => (to_flag_name(key), None),
    }
}

struct TomlReader<'a> {
    path: &'a str,
    line_start_positions: Vec<usize>,
}

impl TomlReader<'_> {
    fn format_location(&self, position: usize) -> String {
        format!(
            "{} line {}",
            self.path,
            self.line_start_positions.partition_point(|line_start| *line_start <= position)
        )
    }

    fn read_scalar(&self, value: &Spanned<DeValue<'_>>) -> anyhow::Result<String> {
        Ok(match value.get_ref() {
            DeValue::String(text) => text.trim().into(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            unsupported_value => bail!(
                "{}: expected a number or a string, not a {}",
                self.format_location(value.span().start),
                unsupported_value.type_str()
            ),
        })
    }

    fn add_setting(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        settings: &mut Vec<SuiteSetting>,
    ) -> anyhow::Result<()> {
        let values = match value.get_ref() {
            DeValue::Array(tables) if key.eq_ignore_ascii_case("load") => {
                return self.add_loads(tables, settings);
            }
            DeValue::Table(table) => {
                return table.iter().try_for_each(|(name, value)| {
                    self.add_setting(&format!("{key}.{}", name.get_ref()), value, settings)
                });
            }
            DeValue::Array(values) => {
                values.iter().map(|value| self.read_scalar(value)).collect::<Result<_, _>>()?
            }
            _ => vec![self.read_scalar(value)?],
        };
        let (key, entry) = split_key(key);
        let location = self.format_location(value.span().start);
        if let Some(duplicate_setting) = settings.iter().find(|existing_setting| {
            (&existing_setting.key, &existing_setting.table_entry) == (&key, &entry)
                && existing_setting.load_index.is_none()
        }) {
            bail!("{location}: {key} is already set in {}", duplicate_setting.location);
        }
        settings.push(SuiteSetting { key, table_entry: entry, values, location, load_index: None });
        Ok(())
    }

    fn add_loads(
        &self,
        tables: &[Spanned<DeValue<'_>>],
        settings: &mut Vec<SuiteSetting>,
    ) -> anyhow::Result<()> {
        let location = |table: &Spanned<_>| self.format_location(table.span().start);
        for (load_index, table) in tables.iter().enumerate() {
            ensure!(
                load_index < LOADS_MAX,
                "{}: a group has at most {LOADS_MAX} loads",
                location(table)
            );
            let load_settings = self.read_table(table, "load")?;
            ensure!(!load_settings.is_empty(), "{}: the load has no settings", location(table));
            settings.extend(
                load_settings
                    .into_iter()
                    .map(|setting| SuiteSetting { load_index: Some(load_index), ..setting }),
            );
        }
        Ok(())
    }

    fn read_table(
        &self,
        value: &Spanned<DeValue<'_>>,
        table_name: &str,
    ) -> anyhow::Result<Vec<SuiteSetting>> {
        let DeValue::Table(table) = value.get_ref() else {
            bail!(
                "{}: start each {table_name} with [[{table_name}]]",
                self.format_location(value.span().start)
            )
        };
        let mut settings = Vec::new();
        table
            .iter()
            .try_for_each(|(key, value)| self.add_setting(key.get_ref(), value, &mut settings))?;
        Ok(settings)
    }
}

fn parse_document<'a>(
    path: &'a str,
    text: &'a str,
) -> anyhow::Result<(TomlReader<'a>, Spanned<DeTable<'a>>)> {
    let line_starts =
        std::iter::once(0).chain(text.match_indices('\n').map(|(position, _)| position + 1));
    let reader = TomlReader { path, line_start_positions: line_starts.collect() };
    let table = DeTable::parse(text).map_err(|error| {
        anyhow!(
            "{}: {} (a value with a unit needs quotes, as in \"5s\")",
            reader.format_location(error.span().map_or(0, |span| span.start)),
            error.message()
        )
    })?;
    Ok((reader, table))
}

/// Parses a TOML file that has no groups.
pub(super) fn parse_flat_settings(path: &str, text: &str) -> anyhow::Result<Vec<SuiteSetting>> {
    let (reader, table) = parse_document(path, text)?;
    let mut settings = Vec::new();
    table
        .get_ref()
        .iter()
        .try_for_each(|(key, value)| reader.add_setting(key.get_ref(), value, &mut settings))?;
    Ok(settings)
}

pub(super) fn parse_suite(suite_name: &str, path: &str, text: &str) -> anyhow::Result<Suite> {
    let (reader, table) = parse_document(path, text)?;
    let mut suite = Suite {
        name: suite_name.into(),
        description: String::new(),
        notes: Vec::new(),
        groups: Vec::new(),
    };
    let mut common_settings = Vec::new();
    for (key, value) in table.get_ref() {
        match (&*key.get_ref().to_ascii_lowercase(), value.get_ref()) {
            ("description", _) => suite.description = reader.read_scalar(value)?,
            ("name", _) => suite.name = reader.read_scalar(value)?,
            ("group", DeValue::Array(groups)) => suite.groups.extend(
                groups
                    .iter()
                    .map(|group| reader.read_table(group, "group"))
                    .collect::<Result<Vec<_>, _>>()?,
            ),
            ("group", _) => suite.groups.push(reader.read_table(value, "group")?),
            _ => reader.add_setting(key.get_ref(), value, &mut common_settings)?,
        }
    }
    ensure!(!common_settings.is_empty() || !suite.groups.is_empty(), "{path} has no settings");
    common_settings.insert(0, SuiteSetting::new("name", &suite.name, path));
    suite.groups.resize_with(suite.groups.len().max(1), Vec::new);
    for group in &mut suite.groups {
        // A group's own loads replace the top-level loads.
        let has_loads = group.iter().any(|setting| setting.load_index.is_some());
        let inherited_settings =
            common_settings.iter().filter(|setting| !has_loads || setting.load_index.is_none());
        group.splice(..0, inherited_settings.cloned());
    }
    Ok(suite)
}
