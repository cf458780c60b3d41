//! An LRU cache of the segment files that readers have opened. Its capacity is a fraction of
//! `RLIMIT_NOFILE`, so the number of descriptors does not grow with the log.

use std::collections::BTreeMap;

use uringlog_io::descriptors;

use crate::ids::{Offset, PartitionId};
use crate::log::seek::OpenFiles;

/// The number of descriptors in `RLIMIT_NOFILE` for each segment that one shard may cache.
const DESCRIPTORS_PER_SEGMENT: u64 = 16;
const SEGMENT_COUNT_MIN: u64 = 128;
const SEGMENT_COUNT_MAX: u64 = 16_384;

/// A partition, and the base offset of one of its segments.
type SegmentKey = (PartitionId, Offset);

pub(crate) struct FileCache {
    segment_count_max: usize,
    /// The open files of each segment, and the `access_count` at their last use.
    files_by_segment: BTreeMap<SegmentKey, (OpenFiles, u64)>,
    segments_by_access: BTreeMap<u64, SegmentKey>,
    access_count: u64,
}

impl Default for FileCache {
    fn default() -> Self {
        let segment_count_max = descriptors::get_fd_limit() / DESCRIPTORS_PER_SEGMENT;
        Self::with_capacity(segment_count_max.clamp(SEGMENT_COUNT_MIN, SEGMENT_COUNT_MAX) as usize)
    }
}

impl FileCache {
    fn with_capacity(segment_count_max: usize) -> Self {
        Self {
            segment_count_max,
            files_by_segment: BTreeMap::new(),
            segments_by_access: BTreeMap::new(),
            access_count: 0,
        }
    }

    pub(crate) fn get(&mut self, partition_id: PartitionId, base_offset: Offset) -> OpenFiles {
        let key = (partition_id, base_offset);
        let Some((files, last_access)) = self.files_by_segment.get_mut(&key) else {
            return OpenFiles::default();
        };
        self.access_count += 1;
        self.segments_by_access.remove(&std::mem::replace(last_access, self.access_count));
        self.segments_by_access.insert(self.access_count, key);
        files.clone()
    }

    pub(crate) fn insert(
        &mut self,
        partition_id: PartitionId,
        base_offset: Offset,
        files: OpenFiles,
    ) {
        self.remove(partition_id, base_offset);
        self.access_count += 1;
        self.files_by_segment.insert((partition_id, base_offset), (files, self.access_count));
        self.segments_by_access.insert(self.access_count, (partition_id, base_offset));
        if self.files_by_segment.len() > self.segment_count_max
            && let Some((_, lru_key)) = self.segments_by_access.pop_first()
        {
            self.files_by_segment.remove(&lru_key);
        }
    }

    pub(crate) fn remove(&mut self, partition_id: PartitionId, base_offset: Offset) -> OpenFiles {
        let Some((files, last_access)) = self.files_by_segment.remove(&(partition_id, base_offset))
        else {
            return OpenFiles::default();
        };
        self.segments_by_access.remove(&last_access);
        files
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::with_capacity(self.segment_count_max);
    }

    /// Returns the base offsets of the cached segments of partition `id`.
    pub(crate) fn list_base_offsets(&self, id: PartitionId) -> Vec<Offset> {
        let segments = self.files_by_segment.range((id, Offset(i64::MIN))..=(id, Offset(i64::MAX)));
        segments.map(|((_, base_offset), _)| *base_offset).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use uringlog_io::simulated::SimulatedDisk;
    use uringlog_io::{OpenMode, block_on};

    use super::*;
    use crate::ids::TopicId;

    #[test]
    fn least_recently_used_segment_is_evicted() {
        let mut io = SimulatedDisk::new(0).create_io();
        let open_file =
            async |disk: &uringlog_io::Disk| disk.open(Path::new("/log"), OpenMode::Create).await;
        let file = block_on(&mut io, open_file).unwrap().unwrap();
        let [first_id, second_id] =
            [0, 1].map(|index| PartitionId { topic: TopicId(uuid::Uuid::max()), index });
        let mut cache = FileCache::with_capacity(3);
        for (id, base_offset) in [(first_id, 0), (first_id, 10), (second_id, 0)] {
            cache.insert(id, Offset(base_offset), [Some(file.clone()), None, None]);
        }
        assert!(cache.get(first_id, Offset(0))[0].is_some());
        cache.insert(second_id, Offset(20), [Some(file), None, None]);
        assert_eq!(cache.list_base_offsets(first_id), [Offset(0)]);
        assert_eq!(cache.list_base_offsets(second_id), [Offset(0), Offset(20)]);
    }
}
