//! The names of the files in a data directory.

use std::path::{Path, PathBuf};

use crate::ids::{OFFSET_MAX, Offset, PartitionId};

pub(crate) const LOCK_FILE: &str = ".lock";
pub(crate) const METADATA_FILE: &str = "uringlog.meta";
pub(crate) const ABORTS_PREFIX: &str = "aborted-";
pub(crate) const ACCESS_FILE: &str = "access";
pub(crate) const BALLAST_FILE: &str = "ballast";
pub(crate) const BOOT_PREFIX: &str = "boot-";
pub(crate) const TOPICS_DIRECTORY: &str = "topics";
pub(crate) const JOURNAL_DIRECTORY: &str = "journal";
pub(crate) const CHECKPOINT_FILE: &str = "checkpoint";
pub(crate) const COMPACTION_PROGRESS_FILE: &str = "compacted";
pub(crate) const CONTROLLER_DIRECTORY: &str = "controller";
pub(crate) const CORRUPTION_MARKER: &str = "corrupt";
pub(crate) const TRUNCATION_HISTORY_FILE: &str = "cuts";
pub(crate) const LOG_START_PREFIX: &str = "start-";
pub(crate) const DYNAMIC_CONFIG: &str = "settings";
pub(crate) const REPAIR_MARKER: &str = "repairing";
pub(crate) const REPLICA_METADATA_FILE: &str = "replica";
pub(crate) const STARTUP_DEFAULTS: &str = "defaults";
pub(crate) const SWAP_RECORD_FILE: &str = "swap";

/// The type of a segment file: the log, the offset index or the time index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SegmentFileKind {
    Log,
    OffsetIndex,
    TimeIndex,
}

impl SegmentFileKind {
    pub(crate) const ALL: [Self; 3] = [Self::Log, Self::OffsetIndex, Self::TimeIndex];

    fn extension(self) -> &'static str {
        ["log", "index", "timeindex"][self as usize]
    }

    pub(crate) fn build_path(self, directory: &Path, base_offset: Offset) -> PathBuf {
        directory.join(format!("{:020}.{}", base_offset.0, self.extension()))
    }

    /// Returns the base offset in `file_name`, or `None` if `file_name` is not a segment file name
    /// of this `SegmentFileKind`.
    pub(crate) fn parse_base_offset(self, file_name: &str) -> Option<Offset> {
        let digits = file_name.strip_suffix(self.extension())?.strip_suffix('.')?;
        let is_well_formed = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits
            .parse()
            .ok()
            .filter(|base_offset| is_well_formed && *base_offset <= OFFSET_MAX)
            .map(Offset)
    }
}

/// Returns the directory that contains `path`.
pub(crate) fn get_parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Returns the quarantine path for the corrupt replica of partition `id` at `path`. Its file name
/// is not a valid partition directory name.
pub(crate) fn get_quarantine_path(path: &Path, id: PartitionId) -> PathBuf {
    get_parent(path).join(format!("{}.{}.damaged", id.topic, id.index))
}
