//! The messages between the generator and a driver, on one Unix socket connection per client.
//!
//! Integers are big-endian. `bytes` is an `i32` length, or -1 for null, followed by the data.
//! `pairs` is an `i32` count followed by that many names and values, each as `bytes`. Times are
//! `i64` nanoseconds of `CLOCK_MONOTONIC`. The driver reads the clock, so the socket's delay is not
//! part of any latency.
//!
//! | Direction | Type | Fields | Meaning |
//! |---|---|---|---|
//! | To the driver | `P` or `C` | topic, property pairs | First message: create a producer or a consumer |
//! | | `R` | intended send time, `i32` partition or -1, key, value, header pairs | Send a record at that time |
//! | | `B`, `C` or `A` | | Begin, commit or abort a transaction |
//! | | End of input | | Close the client, and then the connection |
//! | From the driver | `Y` | `i32` assigned partition count | A producer is ready, or a consumer's assignment changed |
//! | | `K` | intended send time, send time, ack time | A record was acknowledged |
//! | | `C` or `A` | time | The transaction committed or aborted |
//! | | `R` | time, `i64` offset, `i32` partition, key, value, header pairs | A record was consumed |
//! | | `E` | message | The client failed |

use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

pub(super) const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum ClientRole {
    Producer = b'P',
    Consumer = b'C',
}

/// Writes the commands to a driver.
pub(super) struct CommandWriter<W>(pub(super) W);

impl<W: Write> CommandWriter<W> {
    fn write_bytes<const N: usize>(&mut self, parts: Option<[&[u8]; N]>) -> io::Result<()> {
        let length = parts.map_or(-1, |parts| parts.iter().map(|part| part.len() as i32).sum());
        self.0.write_all(&length.to_be_bytes())?;
        parts.into_iter().flatten().try_for_each(|part| self.0.write_all(part))
    }

    fn write_pairs<'a>(
        &mut self,
        mut pairs: impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> io::Result<()> {
        self.0.write_all(&(pairs.len() as i32).to_be_bytes())?;
        pairs.try_for_each(|(name, value)| {
            self.write_bytes(Some([name]))?;
            self.write_bytes(value.map(|value| [value]))
        })
    }

    pub(super) fn write_setup<'a>(
        &mut self,
        role: ClientRole,
        topic_name: &str,
        properties: impl ExactSizeIterator<Item = (&'a String, &'a String)>,
    ) -> io::Result<()> {
        self.0.write_all(&[role as u8])?;
        self.write_bytes(Some([topic_name.as_bytes()]))?;
        self.write_pairs(
            properties.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))),
        )?;
        self.0.flush()
    }

    pub(super) fn write_record<'a>(
        &mut self,
        intended_send_time_ns: u64,
        partition: Option<u32>,
        key: Option<&[u8]>,
        value_parts: [&[u8]; 2],
        headers: impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> io::Result<()> {
        self.0.write_all(b"R")?;
        self.0.write_all(&intended_send_time_ns.to_be_bytes())?;
        self.0.write_all(&partition.map_or(-1, |partition| partition as i32).to_be_bytes())?;
        self.write_bytes(key.map(|key| [key]))?;
        self.write_bytes(Some(value_parts))?;
        self.write_pairs(headers)
    }

    pub(super) fn write_transaction_begin(&mut self) -> io::Result<()> {
        self.0.write_all(b"B")
    }

    pub(super) fn write_transaction_end(&mut self, is_commit: bool) -> io::Result<()> {
        self.0.write_all(if is_commit { b"C" } else { b"A" })
    }
}

/// The times of an acknowledged record.
#[derive(Clone, Copy)]
pub(super) struct AckTimes {
    pub(super) intended_send_time_ns: u64,
    pub(super) send_time_ns: u64,
    pub(super) ack_time_ns: u64,
}

/// An event from a driver. The fields of a `Record` are in `EventReader::get_field`.
pub(super) enum DriverEvent {
    Ready { partition_count: usize },
    Ack(AckTimes),
    TransactionEnd { is_commit: bool, time_ns: u64 },
    Record { time_ns: u64, offset: i64, partition: u32 },
    Error(String),
}

/// Reads the events of one client.
pub(super) struct EventReader<'a> {
    input: BufReader<&'a UnixStream>,
    /// The number of unread bytes in `input` at the last `check_read_boundary` call.
    buffered_bytes: usize,
    field_bytes: Vec<u8>,
    /// The position in `field_bytes` of each `bytes` field of the last event, or `None` for null.
    field_ranges: Vec<Option<Range<usize>>>,
}

impl<'a> EventReader<'a> {
    pub(super) fn new(stream: &'a UnixStream) -> Self {
        let input = BufReader::with_capacity(BUFFER_BYTES, stream);
        Self { input, buffered_bytes: 0, field_bytes: Vec::new(), field_ranges: Vec::new() }
    }

    /// Returns whether the next event needs a read from the socket, or the socket was read since the
    /// previous call. This lets the caller publish its counters once per read.
    pub(super) fn check_read_boundary(&mut self) -> bool {
        let buffered_bytes = self.input.buffer().len();
        let previous_buffered_bytes = std::mem::replace(&mut self.buffered_bytes, buffered_bytes);
        buffered_bytes == 0 || buffered_bytes >= previous_buffered_bytes
    }

    fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }

    fn read_i32(&mut self) -> io::Result<i32> {
        self.read_array().map(i32::from_be_bytes)
    }

    fn read_time_ns(&mut self) -> io::Result<u64> {
        self.read_array().map(u64::from_be_bytes)
    }

    fn read_fields(&mut self, field_count: i32) -> io::Result<()> {
        for _ in 0..field_count {
            let start_position = self.field_bytes.len();
            let length = usize::try_from(self.read_i32()?).ok();
            self.field_bytes.resize(start_position + length.unwrap_or(0), 0);
            self.input.read_exact(&mut self.field_bytes[start_position..])?;
            self.field_ranges.push(length.map(|length| start_position..start_position + length));
        }
        Ok(())
    }

    /// Returns the last event's `bytes` field at `index`: 0 is a record's key, and 1 its value.
    pub(super) fn get_field(&self, index: usize) -> Option<&[u8]> {
        Some(&self.field_bytes[self.field_ranges[index].clone()?])
    }

    pub(super) fn iter_headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        (2..self.field_ranges.len())
            .step_by(2)
            .map(|index| (self.get_field(index).unwrap_or_default(), self.get_field(index + 1)))
    }

    /// Returns the next event, or `None` once the driver has closed the connection.
    pub(super) fn read_event(&mut self) -> io::Result<Option<DriverEvent>> {
        if self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        self.field_bytes.clear();
        self.field_ranges.clear();
        let [event_type] = self.read_array()?;
        Ok(Some(match event_type {
            b'Y' => DriverEvent::Ready { partition_count: self.read_i32()? as usize },
            b'K' => DriverEvent::Ack(AckTimes {
                intended_send_time_ns: self.read_time_ns()?,
                send_time_ns: self.read_time_ns()?,
                ack_time_ns: self.read_time_ns()?,
            }),
            b'C' | b'A' => DriverEvent::TransactionEnd {
                is_commit: event_type == b'C',
                time_ns: self.read_time_ns()?,
            },
            b'R' => {
                let time_ns = self.read_time_ns()?;
                let offset = i64::from_be_bytes(self.read_array()?);
                let partition = self.read_i32()? as u32;
                self.read_fields(2)?;
                let header_count = self.read_i32()?;
                self.read_fields(2 * header_count)?;
                DriverEvent::Record { time_ns, offset, partition }
            }
            b'E' => {
                self.read_fields(1)?;
                DriverEvent::Error(String::from_utf8_lossy(&self.field_bytes).into())
            }
            _ => return Err(io::Error::other(format!("unknown driver event type {event_type}"))),
        }))
    }
}
