//! A read position in a partition's segment files, maintained while another process writes them.
//!
//! A segment is append-only, and is complete before the next segment is created. A deletion or a
//! replacement changes a directory entry. After such a change, the cursor checks that no truncation
//! has removed the offsets that it has read, and that its last batch still exists.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use uringlog_io::{Disk, File, OpenMode};

use super::Start;
use super::decoder::BatchDecoder;
use super::reader::READ_BYTES_MAX;
use crate::batch::{BatchHeader, HEADER_BYTES};
use crate::envelope;
use crate::error::Error;
use crate::ids::{Offset, TopicId, Watermarks};
use crate::layout::{self, SegmentFileKind};
use crate::log::seek::SegmentSeeker;
use crate::log::truncations::TruncationHistory;
use crate::log::{LogState, Segment};

#[derive(Clone, Copy)]
struct BatchPosition {
    /// The base offset of the segment that contains the batch.
    segment_base_offset: Offset,
    /// The batch's byte position in the segment at `segment_base_offset`.
    position: u64,
}

pub(super) struct SegmentCursor {
    pub(super) directory: Arc<Path>,
    topic_id: TopicId,
    /// The log's generation (truncation count) when the loaded batches were last validated against
    /// the log.
    generation: u32,
    pub(super) decoder: BatchDecoder,
    /// The position of the next batch to load.
    read_position: BatchPosition,
    file: Option<File>,
    /// The header and position of the last loaded batch.
    last_batch: Option<(BatchHeader, BatchPosition)>,
    /// The base offset of the segment after `read_position.segment_base_offset`, if one exists.
    next_segment_base_offset: Option<Offset>,
    /// Whether directory entries have changed since the last `revalidate_position`.
    pub(super) is_stale: bool,
}

async fn read_checkpoint(disk: &Disk, directory: &Path) -> Result<LogState, Error> {
    if disk.get_file_size(&directory.join(layout::SWAP_RECORD_FILE)).await?.is_some() {
        return Err(Error::Unavailable(
            format!("{} has an unfinished segment replacement", directory.display()).into(),
        ));
    }
    let read_result =
        envelope::read::<LogState>(disk, &directory.join(layout::CHECKPOINT_FILE)).await;
    read_result?.filter(LogState::is_valid).ok_or(Error::UnknownPartition)
}

impl SegmentCursor {
    pub(super) async fn open(
        disk: &Disk,
        directory: Arc<Path>,
        start: Start,
    ) -> Result<Self, Error> {
        let checkpoint = read_checkpoint(disk, &directory).await?;
        let recovery_point = checkpoint.get_end_boundary();
        let mut min_timestamp_ms = None;
        let mut next_offset = match start {
            Start::Earliest => checkpoint.start_offset,
            Start::Offset(offset) if offset >= checkpoint.start_offset => offset,
            Start::Offset(offset) => {
                return Err(Error::Overtaken { offset, log_start: checkpoint.start_offset });
            }
            Start::Latest | Start::Time(_) => recovery_point.offset.max(checkpoint.start_offset),
        };
        if let Start::Time(time_ms) = start {
            min_timestamp_ms = Some(time_ms);
            if let Some(segment) = checkpoint
                .iter_segments_from(checkpoint.start_offset)
                .find(|segment| segment.max_timestamp_ms >= time_ms)
            {
                let lookup_result = create_seeker(&directory, &checkpoint, segment)
                    .find_record_by_timestamp(disk, time_ms, checkpoint.start_offset)
                    .await;
                next_offset = lookup_result
                    .ok()
                    .flatten()
                    .map_or(segment.base_offset.max(checkpoint.start_offset), |record| {
                        record.offset
                    });
            }
        }
        // Start one batch early, so that `last_batch` is available to detect a truncation.
        let previous_offset = next_offset.min(recovery_point.offset).plus(-1);
        let segment = checkpoint
            .iter_segments_from(previous_offset)
            .next()
            .unwrap_or(checkpoint.get_active_segment());
        let seek_result = create_seeker(&directory, &checkpoint, segment)
            .find_batches(disk, previous_offset, None, 0)
            .await;
        let position = seek_result
            .ok()
            .and_then(Result::ok)
            .map_or(0, |batch_range| batch_range.start.position);
        let mut cursor = Self {
            topic_id: checkpoint.id.topic,
            generation: checkpoint.generation,
            decoder: BatchDecoder::new(Offset(i64::MAX), None),
            // The offset index is only a hint, because the writer may be modifying the index file.
            read_position: BatchPosition { segment_base_offset: segment.base_offset, position },
            directory,
            file: None,
            last_batch: None,
            next_segment_base_offset: None,
            is_stale: true,
        };
        cursor.decoder.next_offset = cursor
            .seek_to_offset(disk, (start != Start::Latest).then_some(next_offset), &checkpoint)
            .await?;
        cursor.decoder.min_timestamp_ms = min_timestamp_ms;
        Ok(cursor)
    }

    /// Returns the first offset of the earliest open transaction, or the log end offset if there is
    /// none.
    pub(super) async fn find_last_stable_offset(
        disk: &Disk,
        directory: Arc<Path>,
    ) -> Result<Offset, Error> {
        let log = read_checkpoint(disk, &directory).await?;
        let open_transactions =
            log.transactions.iter_ongoing_producers().filter_map(|producer_id| {
                Some((producer_id, log.transactions.get_start_offset(producer_id)?))
            });
        let mut open_transactions: BTreeMap<_, _> = open_transactions.collect();
        let recovery_point = log.get_end_boundary().offset.max(log.start_offset);
        let mut cursor = Self::open(disk, directory, Start::Offset(recovery_point)).await?;
        loop {
            match cursor.decoder.skip_batch()? {
                Some((header, _))
                    if header.base_offset < recovery_point || !header.is_transactional() => {}
                Some((_, Some(marker))) => drop(open_transactions.remove(&marker.producer_id)),
                Some((header, None)) => header.producer().into_iter().for_each(|producer| {
                    open_transactions.entry(producer.id).or_insert(header.base_offset);
                }),
                None if cursor.load_batches(disk).await? => {}
                None => {
                    return Ok(open_transactions
                        .into_values()
                        .fold(cursor.decoder.next_offset, Offset::min)
                        .max(log.start_offset));
                }
            }
        }
    }

    /// Loads batches up to the one that contains `offset`, or to the end of the log for `None`.
    /// Returns `offset`, or the log end offset for `None`.
    async fn seek_to_offset(
        &mut self,
        disk: &Disk,
        offset: Option<Offset>,
        log: &LogState,
    ) -> Result<Offset, Error> {
        loop {
            let end_offset = self.get_loaded_end_offset();
            if let Some(offset) =
                offset.filter(|offset| *offset < end_offset && self.last_batch.is_some())
            {
                return Ok(offset);
            }
            self.decoder.advance_record()?;
            if !self.load_batches(disk).await? {
                let watermarks = Watermarks {
                    log_start: log.start_offset,
                    high_watermark: end_offset,
                    last_stable: end_offset,
                };
                return Some(offset.unwrap_or(end_offset))
                    .filter(|target_offset| *target_offset <= end_offset)
                    .ok_or(Error::OffsetOutOfRange(watermarks));
            }
        }
    }

    fn get_loaded_end_offset(&self) -> Offset {
        self.last_batch.map_or(self.read_position.segment_base_offset, |(header, _)| {
            header.end_offset().max(self.read_position.segment_base_offset)
        })
    }

    async fn open_segment(&self, disk: &Disk, base_offset: Offset) -> io::Result<Option<File>> {
        match disk
            .open(&SegmentFileKind::Log.build_path(&self.directory, base_offset), OpenMode::Read)
            .await
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }

    /// Validates the cursor's position after directory entries have changed. Returns whether the
    /// cursor was reopened.
    pub(super) async fn revalidate_position(&mut self, disk: &Disk) -> Result<bool, Error> {
        let generation = read_checkpoint(disk, &self.directory).await?.generation;
        let entry_names =
            disk.list_directory(&self.directory).await.map_err(|_| Error::UnknownPartition)?;
        let mut base_offsets = entry_names
            .iter()
            .filter_map(|file_name| SegmentFileKind::Log.parse_base_offset(file_name));
        self.next_segment_base_offset =
            base_offsets.find(|base_offset| *base_offset > self.read_position.segment_base_offset);
        self.file = self.open_segment(disk, self.read_position.segment_base_offset).await?;
        let mut is_position_valid = self.file.is_some();
        if let Some((header, BatchPosition { segment_base_offset, position })) = self.last_batch {
            let file = if segment_base_offset == self.read_position.segment_base_offset {
                self.file.clone()
            } else {
                self.open_segment(disk, segment_base_offset).await?
            };
            is_position_valid &= match file {
                Some(file) => {
                    BatchHeader::parse(&disk.read(&file, position, HEADER_BYTES).await?)
                        == Some(header)
                }
                None => false,
            };
        }
        let log = read_checkpoint(disk, &self.directory).await?;
        let offset = self.decoder.next_offset;
        if log.id.topic != self.topic_id {
            return Err(Error::UnknownPartition);
        }
        if offset < log.start_offset {
            return Err(Error::Overtaken { offset, log_start: log.start_offset });
        }
        if log.generation != self.generation {
            let min_truncation_offset = TruncationHistory::read(disk, &self.directory)
                .await
                .find_min_offset(self.generation, log.generation);
            if let Some(truncation_offset) = min_truncation_offset
                .filter(|truncation_offset| *truncation_offset < self.get_loaded_end_offset())
            {
                return Err(Error::Cut(Some(truncation_offset)));
            }
        }
        if self.file.is_none()
            && log
                .segments
                .iter()
                .any(|segment| segment.base_offset == self.read_position.segment_base_offset)
        {
            let segment_path = SegmentFileKind::Log
                .build_path(&self.directory, self.read_position.segment_base_offset);
            return Err(Error::Corrupt(format!("{} is missing", segment_path.display()).into()));
        } else if is_position_valid {
            self.generation = generation;
            self.is_stale = false;
        } else if log.generation == self.generation
            || log.segments[0].base_offset >= self.get_loaded_end_offset()
        {
            // Compaction has moved the loaded batches, or retention has deleted all of them.
            let min_timestamp_ms = self.decoder.min_timestamp_ms;
            let start = if offset.0 == i64::MAX {
                Start::Offset(self.get_loaded_end_offset().max(log.start_offset))
            } else {
                Start::Offset(offset)
            };
            let new_cursor = Box::pin(Self::open(disk, self.directory.clone(), start)).await?;
            let transaction_filter = std::mem::replace(self, new_cursor).decoder.transaction_filter;
            self.decoder.next_offset = offset;
            self.decoder.min_timestamp_ms = min_timestamp_ms;
            self.decoder.transaction_filter = transaction_filter;
            return Ok(true);
        } else {
            return Err(Error::Cut(None));
        }
        Ok(false)
    }

    /// Loads more batches into the decoder, or advances to the next segment. Returns false at the
    /// end of the log.
    pub(super) async fn load_batches(&mut self, disk: &Disk) -> Result<bool, Error> {
        if self.is_stale && self.revalidate_position(disk).await? {
            return Ok(true);
        }
        let Some(file) = &self.file else { return Ok(false) };
        let BatchPosition { segment_base_offset, position } = self.read_position;
        let mut bytes = disk.read(file, position, READ_BYTES_MAX).await?;
        if let Some(first_header) =
            BatchHeader::parse(&bytes).filter(|first_header| first_header.size() > READ_BYTES_MAX)
        {
            let file_size = disk
                .get_file_size(
                    &SegmentFileKind::Log.build_path(&self.directory, segment_base_offset),
                )
                .await?;
            if file_size >= Some(position + first_header.size() as u64) {
                bytes = disk.read(file, position, first_header.size()).await?;
            }
        }
        let mut valid_length = 0;
        while let Some(header) = BatchHeader::parse(&bytes[valid_length..])
            && header.is_well_formed()
            && bytes[valid_length..]
                .get(..header.size())
                .is_some_and(|batch| header.has_valid_checksum(batch))
        {
            let batch_position =
                BatchPosition { segment_base_offset, position: position + valid_length as u64 };
            self.last_batch = Some((header, batch_position));
            valid_length += header.size();
        }
        if valid_length > 0 {
            self.read_position.position += valid_length as u64;
            self.decoder.push_batches(
                bytes.slice(..valid_length),
                (position == 0).then_some(segment_base_offset),
            );
            return Ok(true);
        }
        if !bytes.is_empty() {
            return self.check_invalid_tail(disk).await.map(|()| false);
        }
        let Some(next_segment_base_offset) = self.next_segment_base_offset else {
            return Ok(false);
        };
        if next_segment_base_offset != self.get_loaded_end_offset() {
            // Only a repair leaves a gap between segments, and the checkpoint then contains the
            // same gap.
            let log = read_checkpoint(disk, &self.directory).await?;
            let next_segment = log
                .iter_segments_from(self.get_loaded_end_offset())
                .next()
                .unwrap_or(log.get_active_segment());
            if self.decoder.next_offset < log.start_offset {
                return Err(Error::Overtaken {
                    offset: self.decoder.next_offset,
                    log_start: log.start_offset,
                });
            } else if next_segment.base_offset != next_segment_base_offset {
                let path = self.directory.display();
                let end_offset = self.get_loaded_end_offset();
                return Err(Error::Corrupt(
                    format!("{path} has no segment for offset {end_offset}").into(),
                ));
            }
        }
        self.read_position =
            BatchPosition { segment_base_offset: next_segment_base_offset, position: 0 };
        self.is_stale = true;
        Ok(true)
    }

    /// Returns `Corrupt` if the invalid bytes at `read_position` are below the recovery point.
    /// Invalid bytes above the recovery point are an in-flight write, or a torn write that recovery
    /// will truncate.
    async fn check_invalid_tail(&mut self, disk: &Disk) -> Result<(), Error> {
        let recovery_point = read_checkpoint(disk, &self.directory).await?.get_end_boundary();
        let BatchPosition { segment_base_offset, position } = self.read_position;
        if let Some(file) = self.file.as_ref().filter(|_| {
            (segment_base_offset, position) < (recovery_point.segment, recovery_point.position)
        }) {
            // The write may have completed and been checkpointed since the previous read.
            let header = BatchHeader::parse(&disk.read(file, position, HEADER_BYTES).await?);
            let size = header.map_or(0, |header| header.size().min(i32::MAX as usize));
            let file_size = disk
                .get_file_size(
                    &SegmentFileKind::Log.build_path(&self.directory, segment_base_offset),
                )
                .await?
                .unwrap_or(0);
            let batch = disk
                .read(file, position, size.min(file_size.saturating_sub(position) as usize))
                .await?;
            if !header.is_some_and(|header| {
                header.is_well_formed() && batch.len() == size && header.has_valid_checksum(&batch)
            }) {
                let path = SegmentFileKind::Log.build_path(&self.directory, segment_base_offset);
                return Err(Error::Corrupt(
                    format!("{} has a corrupt batch at byte {position}", path.display()).into(),
                ));
            }
        }
        Ok(())
    }
}

fn create_seeker(directory: &Arc<Path>, checkpoint: &LogState, segment: &Segment) -> SegmentSeeker {
    let directory = directory.clone();
    let readable_end = segment.get_end_boundary();
    SegmentSeeker {
        directory,
        segment: segment.clone(),
        readable_end,
        open_files: Default::default(),
        has_invalid_index: false,
        epochs: checkpoint.epochs.select_entries(segment.base_offset..segment.end_offset),
        corrupt_ranges: Default::default(),
        // The decoder verifies every batch that a follower reads.
        recent_write_position: Some(0),
    }
}
