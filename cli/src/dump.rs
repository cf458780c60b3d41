//! `uringlog dump`: prints the batches and records of a partition or a segment file.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use uringlog_storage::Offset;
use uringlog_storage::batch::{BatchHeader, HEADER_BYTES, RecordIter, TransactionMarker};
use uringlog_storage::inspect::{DumpError, StoredBatch, dump_batches};

use crate::process;

/// The maximum value of `max.decompressed.batch.bytes`.
const DECOMPRESSED_BYTES_MAX: usize = 1 << 30;

#[derive(clap::Args)]
pub(crate) struct DumpArguments {
    /// A partition directory, or one .log or .cut file. It may belong to a running broker
    path: PathBuf,
    /// Also print each record
    #[arg(long)]
    records: bool,
    /// Start at this offset
    #[arg(long, value_name = "OFFSET", default_value = "0")]
    from: i64,
}

/// Formats `bytes` as a quoted string, with control characters and invalid UTF-8 escaped.
fn quote_bytes(bytes: Option<&[u8]>) -> String {
    bytes.map_or("null".into(), |bytes| format!("{:?}", bstr::BStr::new(bytes)))
}

/// Writes the header of `batch`, and its records if `--records` is set. Returns `false` if `batch`
/// is corrupt.
fn write_batch(
    output: &mut impl Write,
    batch: &StoredBatch<'_>,
    arguments: &DumpArguments,
) -> io::Result<bool> {
    let header = &batch.header;
    write!(
        output,
        "batch offsets={}-{} records={} position={} bytes={} epoch={} codec={} max_timestamp={}",
        header.base_offset,
        header.last_offset(),
        header.record_count,
        batch.position,
        header.size(),
        header.leader_epoch,
        header.codec().map_or("unknown", |codec| codec.name()),
        header.max_timestamp_ms,
    )?;
    if let Some(producer) = header.producer() {
        write!(
            output,
            " producer={}/{} sequence={}",
            producer.id, producer.epoch, producer.base_sequence
        )?;
    }
    let Some(bytes) = batch.bytes else {
        return writeln!(output, " DAMAGED: the batch checksum does not match").map(|()| false);
    };
    match TransactionMarker::from_batch(header, bytes) {
        Some(marker) => {
            return writeln!(
                output,
                " marker={}",
                if marker.is_commit { "commit" } else { "abort" }
            )
            .map(|()| true);
        }
        None if header.is_transactional() => writeln!(output, " transactional")?,
        None => writeln!(output)?,
    }
    if arguments.records { write_records(output, header, bytes, arguments.from) } else { Ok(true) }
}

/// Writes the records at or after `start_offset`. Returns whether all records could be decoded.
fn write_records(
    output: &mut impl Write,
    header: &BatchHeader,
    bytes: &[u8],
    start_offset: i64,
) -> io::Result<bool> {
    let mut decompression_buffer = Vec::new();
    let body = header.codec().and_then(|codec| {
        codec
            .decompress(&bytes[HEADER_BYTES..], DECOMPRESSED_BYTES_MAX, &mut decompression_buffer)
            .ok()
    });
    let mut record_count = 0;
    for record in RecordIter::new(body.unwrap_or_default()).flatten() {
        record_count += 1;
        let offset = header.base_offset.plus(record.offset_delta);
        if offset.0 < start_offset {
            continue;
        }
        let key = quote_bytes(record.key);
        let value = quote_bytes(record.value);
        let timestamp_ms = header.get_record_timestamp_ms(record.timestamp_delta_ms);
        write!(
            output,
            "  record offset={offset} timestamp={timestamp_ms} key={key} value={value}"
        )?;
        for (key, value) in record.headers() {
            write!(output, " header={}:{}", quote_bytes(Some(key)), quote_bytes(value))?;
        }
        writeln!(output)?;
    }
    if record_count != header.record_count {
        writeln!(output, "  DAMAGED: decoded {record_count} of {} records", header.record_count)?;
    }
    Ok(record_count == header.record_count)
}

pub(crate) fn run_dump(arguments: &DumpArguments) -> anyhow::Result<ExitCode> {
    let mut output = BufWriter::new(io::stdout().lock());
    let mut segment_path = PathBuf::new();
    let mut corrupt_batch_count = 0;
    let result = dump_batches(
        &mut process::create_file_io()?,
        &arguments.path,
        Offset(arguments.from),
        |batch| {
            if segment_path != batch.path {
                segment_path = batch.path.into();
                writeln!(output, "segment {}", segment_path.display())?;
            }
            write_batch(&mut output, &batch, arguments)
                .map(|is_valid| corrupt_batch_count += usize::from(!is_valid))
        },
    );
    output.flush()?;
    match result {
        Err(DumpError::Io(error)) => return Err(error.into()),
        result => result?,
    }
    ensure!(corrupt_batch_count == 0, "damaged batches: {corrupt_batch_count}");
    Ok(ExitCode::SUCCESS)
}
