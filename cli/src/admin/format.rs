//! Converts between records and lines, using the properties of Kafka's console tools.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, anyhow};
use bstr::ByteSlice;
use serde_json::{Value, json};
use uringlog_config::parse_bool;
use uringlog_storage::batch::{BatchHeader, BatchRecord};
use uringlog_storage::config::SettingError;

use crate::usage_error::UsageError;

/// The `--property` values by name. A boolean is stored as "true" or "false".
pub(super) struct FormatProperties(BTreeMap<&'static str, String>);

pub(super) const PRODUCER_DEFAULTS: &[(&str, &str)] = &[
    ("parse.key", "false"),
    ("key.separator", "\t"),
    ("parse.headers", "false"),
    ("headers.delimiter", "\t"),
    ("headers.separator", ","),
    ("headers.key.separator", ":"),
    ("null.marker", ""),
];

pub(super) const CONSUMER_DEFAULTS: &[(&str, &str)] = &[
    ("print.timestamp", "false"),
    ("print.partition", "false"),
    ("print.offset", "false"),
    ("print.headers", "false"),
    ("print.key", "false"),
    ("print.value", "true"),
    ("key.separator", "\t"),
    ("line.separator", "\n"),
    ("headers.separator", ","),
    ("null.literal", "null"),
];

/// The fields of a record, borrowed from an input line.
#[derive(Default)]
pub(super) struct ParsedRecord<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

impl FormatProperties {
    pub(super) fn new(
        defaults: &[(&'static str, &str)],
        overrides: &[(String, String)],
    ) -> Result<Self, UsageError> {
        let build_usage_error = |error: SettingError| UsageError(error.to_string());
        let mut properties: BTreeMap<_, String> =
            defaults.iter().map(|(name, value)| (*name, (*value).into())).collect();
        for (name, value) in overrides {
            let property_value = properties.get_mut(&**name).ok_or_else(|| {
                build_usage_error(SettingError::unknown(
                    name,
                    defaults.iter().map(|(name, _)| *name),
                ))
            })?;
            let parse_result = match name.starts_with("parse.") || name.starts_with("print.") {
                true => parse_bool(value).map(|is_enabled| is_enabled.to_string()),
                false if value.is_empty() && !name.starts_with("null") => {
                    Err("expected a non-empty separator".into())
                }
                false => Ok(value.replace("\\t", "\t").replace("\\n", "\n")),
            };
            *property_value = parse_result
                .map_err(|reason| build_usage_error(SettingError::invalid(name, value, reason)))?;
        }
        Ok(Self(properties))
    }

    fn is_enabled(&self, property_name: &str) -> bool {
        self.0[property_name] == "true"
    }

    pub(super) fn parse_line<'a>(&self, mut line: &'a [u8]) -> anyhow::Result<ParsedRecord<'a>> {
        let parse_nullable = |field: &'a [u8]| {
            let null_marker = self.0["null.marker"].as_bytes();
            (null_marker.is_empty() || field != null_marker).then_some(field)
        };
        let split_field = |text: &'a [u8], separator_property: &str| {
            text.split_once_str(&self.0[separator_property]).ok_or_else(|| {
                anyhow!("the line has no {separator_property} ({:?})", self.0[separator_property])
            })
        };
        let mut record = ParsedRecord::default();
        if self.is_enabled("parse.headers") {
            let headers;
            (headers, line) = split_field(line, "headers.delimiter")?;
            for header in parse_nullable(headers)
                .filter(|headers| !headers.is_empty())
                .into_iter()
                .flat_map(|headers| headers.split_str(&self.0["headers.separator"]))
            {
                let (key, value) = split_field(header, "headers.key.separator")?;
                record.headers.push((
                    str::from_utf8(key).context("a header's key is not UTF-8")?.as_bytes(),
                    parse_nullable(value),
                ));
            }
        }
        if self.is_enabled("parse.key") {
            let (key, remainder) = split_field(line, "key.separator")?;
            record.key = parse_nullable(key);
            line = remainder;
        }
        Ok(ParsedRecord { value: parse_nullable(line), ..record })
    }

    pub(super) fn write_record(
        &self,
        output: &mut impl Write,
        partition: i32,
        batch_header: &BatchHeader,
        record: &BatchRecord<'_>,
    ) -> io::Result<()> {
        let null_literal = self.0["null.literal"].as_bytes();
        let mut is_first_field = true;
        let mut write_field =
            |name: &str, write_value: &dyn Fn(&mut dyn Write) -> io::Result<()>| match self
                .is_enabled(name)
            {
                true if std::mem::take(&mut is_first_field) => write_value(output),
                true => output
                    .write_all(self.0["key.separator"].as_bytes())
                    .and_then(|()| write_value(output)),
                false => Ok(()),
            };
        let timestamp_type =
            if batch_header.append_time_ms().is_some() { "LogAppendTime" } else { "CreateTime" };
        write_field("print.timestamp", &|output| {
            write!(
                output,
                "{timestamp_type}:{}",
                batch_header.get_record_timestamp_ms(record.timestamp_delta_ms)
            )
        })?;
        write_field("print.partition", &|output| write!(output, "Partition:{partition}"))?;
        write_field("print.offset", &|output| {
            write!(output, "Offset:{}", batch_header.base_offset.plus(record.offset_delta))
        })?;
        write_field("print.headers", &|output| {
            let headers: Vec<_> = record
                .headers()
                .map(|(key, value)| [key, b":", value.unwrap_or(null_literal)].concat())
                .collect();
            output.write_all(&if headers.is_empty() {
                b"NO_HEADERS".into()
            } else {
                headers.join(self.0["headers.separator"].as_bytes())
            })
        })?;
        write_field("print.key", &|output| output.write_all(record.key.unwrap_or(null_literal)))?;
        write_field("print.value", &|output| {
            output.write_all(record.value.unwrap_or(null_literal))
        })?;
        output.write_all(self.0["line.separator"].as_bytes())
    }
}

/// Writes `record` as one line of JSON. Bytes that are not UTF-8 become `{"base64": ...}`.
pub(super) fn write_json(
    output: &mut impl Write,
    topic: &str,
    partition: i32,
    batch_header: &BatchHeader,
    record: &BatchRecord<'_>,
) -> io::Result<()> {
    use base64::Engine;
    let convert_to_json = |bytes: &[u8]| {
        str::from_utf8(bytes).map_or_else(
            |_| json!({ "base64": base64::prelude::BASE64_STANDARD.encode(bytes) }),
            Value::from,
        )
    };
    let headers: Vec<_> = record
        .headers()
        .map(|(key, value)| json!({ "key": convert_to_json(key), "value": value.map(convert_to_json) }))
        .collect();
    let offset = batch_header.base_offset.plus(record.offset_delta).0;
    let timestamp_ms = batch_header.get_record_timestamp_ms(record.timestamp_delta_ms);
    let key = record.key.map(convert_to_json);
    let value = record.value.map(convert_to_json);
    writeln!(
        output,
        "{}",
        json!({ "topic": topic, "partition": partition, "offset": offset, "timestamp": timestamp_ms, "key": key, "value": value, "headers": headers })
    )
}
