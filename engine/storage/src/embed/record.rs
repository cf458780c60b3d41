//! The record types of the embedding API: [`Record`] for appends and [`Entry`] for reads.

use crate::batch::{self, BatchSummary, HEADER_BYTES, KEYLESS_RECORD_MESSAGE, NO_TIMESTAMP};
use crate::config::LogConfig;
use crate::error::Error;
use crate::ids::Offset;
use crate::topic_rules;

/// The maximum encoded size of a record, excluding its key, value and headers.
const RECORD_OVERHEAD_BYTES_MAX: usize = 36;
/// The maximum encoded size of a record header, excluding its key and value.
const HEADER_OVERHEAD_BYTES_MAX: usize = 10;

/// A record to append. A reference to any `AsRef<[u8]>` type converts into a record with only a
/// value.
///
/// ```
/// use uringlog_storage::Record;
///
/// let headers = [("trace", Some(&b"4bf92f"[..]))];
/// let record = Record::new("paid").key("order-17").headers(&headers);
/// let tombstone = Record::default().key("order-17");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// The record's key. `None` (null) is distinct from an empty key.
    pub key: Option<&'a [u8]>,
    /// The record's value. On a compacted topic, `None` makes the record a tombstone.
    pub value: Option<&'a [u8]>,
    /// The headers, as key-value pairs. Keys may repeat.
    pub headers: &'a [(&'a str, Option<&'a [u8]>)],
    /// The record's timestamp, in milliseconds since the Unix epoch. `None` selects the time of the
    /// append.
    pub timestamp_ms: Option<i64>,
}

impl<'a> Record<'a> {
    /// Creates a record with only a value.
    pub fn new(value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { value: Some(value.as_ref()), ..Self::default() }
    }

    /// Returns the record with its key set to `key`.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Returns the record with its headers set to `headers`.
    pub fn headers(self, headers: &'a [(&'a str, Option<&'a [u8]>)]) -> Self {
        Self { headers, ..self }
    }

    /// Returns the record with its timestamp set to `timestamp_ms`.
    pub fn timestamp_ms(self, timestamp_ms: i64) -> Self {
        Self { timestamp_ms: Some(timestamp_ms), ..self }
    }
}

impl<'a, V: AsRef<[u8]> + ?Sized> From<&'a V> for Record<'a> {
    fn from(value: &'a V) -> Self {
        Self::new(value)
    }
}

/// Records that have been validated as one batch against a topic's settings.
pub(super) struct ValidatedRecords<'a> {
    records: &'a [Record<'a>],
    /// If set, the length of the value that the `fill_value` callback writes, replacing `Record::value`.
    in_place_length: Option<usize>,
    now_ms: i64,
    /// An upper bound on the encoded size of the records, excluding the batch header.
    pub(super) encoded_size_max: usize,
}

impl<'a> ValidatedRecords<'a> {
    #[inline(always)]
    pub(super) fn new(
        records: &'a [Record<'a>],
        in_place_length: Option<usize>,
        config: &LogConfig,
        now_ms: i64,
    ) -> Result<Self, Error> {
        topic_rules::check_topic_writable(config)?;
        if records.is_empty() {
            return Err(Error::invalid("a batch must contain at least one record"));
        }
        let mut size_max = 0_usize;
        let get_field_length = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        for Record { key, value, headers, timestamp_ms } in records {
            if config.compaction_enabled && key.is_none() {
                return Err(Error::invalid(KEYLESS_RECORD_MESSAGE));
            }
            if let Some(time_ms) = *timestamp_ms
                && time_ms != NO_TIMESTAMP
                && !config.get_allowed_timestamps_ms(now_ms).contains(&time_ms)
            {
                return Err(Error::invalid(batch::BatchError::Timestamp(time_ms)));
            }
            let header_sizes = headers.iter().map(|(key, value)| {
                HEADER_OVERHEAD_BYTES_MAX + key.len() + get_field_length(*value)
            });
            let overhead_bytes =
                RECORD_OVERHEAD_BYTES_MAX + get_field_length(*key) + header_sizes.sum::<usize>();
            size_max = size_max
                .saturating_add(overhead_bytes)
                .saturating_add(in_place_length.unwrap_or(get_field_length(*value)));
        }
        let batch_size_max = size_max.saturating_add(HEADER_BYTES);
        let batch_size_limit = config.get_batch_size_limit();
        if batch_size_max > batch_size_limit {
            return Err(Error::TooLarge { size: batch_size_max, limit: batch_size_limit });
        }
        Ok(Self { records, in_place_length, now_ms, encoded_size_max: size_max })
    }

    pub(super) fn has_keyless_record(&self) -> bool {
        self.records.iter().any(|record| record.key.is_none())
    }

    /// Encodes the records into `output`. For an in-place value, `fill_value` receives a zeroed slice to
    /// write.
    #[inline(always)]
    pub(super) fn encode(
        &self,
        summary: &mut BatchSummary,
        output: &mut Vec<u8>,
        mut fill_value: impl FnMut(&mut [u8]),
    ) {
        for record in self.records {
            let value_length = self.in_place_length.or(record.value.map(<[u8]>::len));
            let write_value = |output: &mut Vec<u8>| match self.in_place_length {
                None => output.extend_from_slice(record.value.unwrap_or_default()),
                Some(length) => {
                    let value_start = output.len();
                    output.resize(value_start + length, 0);
                    fill_value(&mut output[value_start..]);
                }
            };
            let headers = record.headers.iter().map(|(key, value)| (key.as_bytes(), *value));
            let timestamp_ms = record.timestamp_ms.unwrap_or(self.now_ms);
            summary.encode_record(
                output,
                timestamp_ms,
                record.key,
                value_length,
                write_value,
                headers,
            );
        }
    }
}

/// Adapts the `FnOnce` callback of a single record to the `FnMut` that [`ValidatedRecords::encode`]
/// takes.
pub(super) fn adapt_fill_once(fill_value: impl FnOnce(&mut [u8])) -> impl FnMut(&mut [u8]) {
    let mut fill_value = Some(fill_value);
    move |buffer| fill_value.take().map_or((), |fill_value| fill_value(buffer))
}

/// A record read from a batch with a valid checksum. It borrows from its reader.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The record's offset in the log.
    pub offset: Offset,
    /// The record's timestamp, in milliseconds since the Unix epoch.
    pub timestamp_ms: i64,
    /// The key, or `None` if it is null.
    pub key: Option<&'a [u8]>,
    /// The value, or `None` if it is null.
    pub value: Option<&'a [u8]>,
    pub(super) batch_record: batch::BatchRecord<'a>,
}

impl<'a> Entry<'a> {
    /// Iterates over the headers, as key-value pairs.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        self.batch_record.headers()
    }
}
