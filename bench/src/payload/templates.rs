//! The finite sets of value bodies that a cell can cycle through: a payload file, the lines of a
//! text file, generated JSON documents, or a pool of random values.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use crate::{CellConfig, Error, PayloadFormat, VALUE_METADATA_BYTES};

const LINES_FILE_BYTES_MAX: u64 = 256 << 20;
const JSON_BYTES: usize = 2 << 20;

/// A non-empty list of value bodies. A body is the part of a value after its `ValueMetadata`.
#[derive(Debug, Default)]
pub(super) struct ValueTemplates {
    pub(super) bytes: Vec<u8>,
    /// The end position in `bytes` of each body.
    end_positions: Vec<u32>,
}

impl ValueTemplates {
    /// Loads or generates the bodies of `cell`. Returns `None` if its bodies are slices of a random
    /// byte stream.
    pub(super) fn from_cell(cell: &CellConfig) -> Result<Option<Self>, Error> {
        let build_file_error = |setting_name: &str, path: &Path, reason: String| {
            Error::InvalidSettings(format!("{setting_name} {}: {reason}", path.display()))
        };
        Ok(if let Some(path) = &cell.shape.payload_lines {
            let result = Self::read_lines(path);
            Some(result.map_err(|reason| build_file_error("payload-lines", path, reason))?)
        } else if let Some(path) = &cell.payload_file {
            let result = Self::read_value(path, cell.record_size);
            Some(result.map_err(|reason| build_file_error("payload-file", path, reason))?)
        } else if cell.shape.payload == PayloadFormat::Json {
            Some(Self::generate_json(cell.seed))
        } else {
            cell.payload_pool.map(|value_count| Self::generate_pool(cell, value_count))
        })
    }

    fn finish_body(&mut self) {
        self.end_positions.push(self.bytes.len() as u32);
    }

    fn read_value(path: &Path, record_size: usize) -> Result<Self, String> {
        let file_size = std::fs::metadata(path).map_err(|error| error.to_string())?.len();
        if file_size != record_size as u64 {
            return Err(format!(
                "file size {file_size} does not equal record-size {record_size}; for one record \
                 per line, use payload-lines"
            ));
        }
        let value = std::fs::read(path).map_err(|error| error.to_string())?;
        let mut templates = Self::default();
        templates.bytes.extend(value.iter().skip(VALUE_METADATA_BYTES));
        templates.finish_body();
        Ok(templates)
    }

    /// Reads one body from each line of the file at `path` that is not blank.
    fn read_lines(path: &Path) -> Result<Self, String> {
        let mut text = Vec::new();
        File::open(path)
            .and_then(|file| {
                let mut reader =
                    uringlog_config::decode_stream(file).take(LINES_FILE_BYTES_MAX + 1);
                reader.read_to_end(&mut text)
            })
            .map_err(|error| error.to_string())?;
        if text.len() as u64 > LINES_FILE_BYTES_MAX {
            return Err("the file is larger than the limit of 256 MiB".into());
        }
        if let Some(position) = text.iter().position(|byte| *byte == 0) {
            return Err(format!(
                "byte {position} is NUL, so the file is compressed, binary, or UTF-16 without a \
                 byte order mark; save it as UTF-8 text"
            ));
        }
        let mut templates = Self::default();
        for line in text.split(|byte| b"\r\n".contains(byte)) {
            if !line.trim_ascii().is_empty() {
                templates.bytes.extend_from_slice(line);
                templates.finish_body();
            }
        }
        if templates.end_positions.is_empty() {
            return Err("the file has no line that is not blank".into());
        }
        Ok(templates)
    }

    fn generate_pool(cell: &CellConfig, value_count: usize) -> Self {
        let random_bytes = ((cell.record_size as f64 * (1.0 - cell.compressibility)) as usize)
            .saturating_sub(VALUE_METADATA_BYTES);
        let mut rng = fastrand::Rng::with_seed(cell.seed);
        let mut templates = Self::default();
        for _ in 0..value_count {
            let start_position = templates.bytes.len();
            templates.bytes.resize(start_position + cell.record_size - VALUE_METADATA_BYTES, 0);
            rng.fill(&mut templates.bytes[start_position..][..random_bytes]);
            templates.finish_body();
        }
        templates
    }

    fn generate_json(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut templates = Self::default();
        let mut timestamp_ms = 1_800_000_000_000;
        while templates.bytes.len() < JSON_BYTES {
            timestamp_ms += rng.u64(..20);
            write_order_event(&mut templates.bytes, &mut rng, timestamp_ms)
                .expect("a write to a Vec succeeds");
            templates.finish_body();
        }
        templates
    }

    pub(super) fn len(&self) -> usize {
        self.end_positions.len()
    }

    #[inline]
    pub(super) fn get_body(&self, index: usize) -> &[u8] {
        let start_position = index.checked_sub(1).map_or(0, |index| self.end_positions[index]);
        &self.bytes[start_position as usize..self.end_positions[index] as usize]
    }
}

/// Writes a JSON document with the mix of fixed field names, enumerations, numbers and random
/// identifiers that a business event has.
fn write_order_event(
    output: &mut Vec<u8>,
    rng: &mut fastrand::Rng,
    timestamp_ms: u64,
) -> std::io::Result<()> {
    let mut select_word = |words: &[&'static str]| words[rng.usize(..words.len())];
    let event_type =
        select_word(&["created", "paid", "packed", "shipped", "delivered", "refunded"]);
    let country = select_word(&["US", "DE", "GB", "FR", "BR", "IN", "JP", "CA", "AU", "MX"]);
    let channel = select_word(&["web", "ios", "android", "marketplace"]);
    let payment_method = select_word(&["card", "wallet", "transfer", "invoice"]);
    write!(
        output,
        r#"{{"event_id":"{:032x}","event_type":"order.{event_type}","timestamp_ms":{timestamp_ms},"#,
        rng.u128(..)
    )?;
    write!(
        output,
        r#""trace_id":"{:016x}","order_id":{},"customer":{{"id":{},"country":"{country}","#,
        rng.u64(..),
        rng.u64(100_000_000..1_000_000_000),
        rng.u32(..10_000_000)
    )?;
    write!(
        output,
        r#""postal_code":"{:05}","is_returning":{}}},"channel":"{channel}","items":["#,
        rng.u32(..100_000),
        rng.bool()
    )?;
    for item_index in 0..rng.usize(1..=5) {
        write!(
            output,
            r#"{}{{"sku":"SKU-{:06}","quantity":{},"unit_price":{}.{:02}}}"#,
            if item_index > 0 { "," } else { "" },
            rng.u32(..200_000),
            rng.u8(1..5),
            rng.u16(1..500),
            rng.u8(..100)
        )?;
    }
    write!(
        output,
        r#"],"payment":{{"method":"{payment_method}","reference":"{:012x}"}},"schema_version":3}}"#,
        rng.u64(..1 << 48)
    )
}
