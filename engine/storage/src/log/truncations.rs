//! The file that lists a partition's last `HISTORY_LENGTH_MAX` truncations. A `Follower` in another
//! process cannot be notified of a truncation, so it reads the file.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use uringlog_io::Disk;

use crate::envelope::{self, StoredFile};
use crate::ids::Offset;
use crate::layout;

const HISTORY_LENGTH_MAX: usize = 1000;

/// The new generation and the offset of each truncation.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TruncationHistory(Vec<(u32, Offset)>);

impl StoredFile for TruncationHistory {
    const MAGIC: [u8; 4] = *b"ULCT";
}

impl TruncationHistory {
    /// Reads the truncation history in `directory`. No log data depends on the history, so an
    /// unreadable file is treated as empty.
    pub(crate) async fn read(disk: &Disk, directory: &Path) -> Self {
        envelope::read(disk, &directory.join(layout::TRUNCATION_HISTORY_FILE))
            .await
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    /// Stores a truncation to `offset` before its swap is committed. If the swap is never
    /// committed, no checkpoint has `generation`, so the entry has no effect.
    pub(crate) async fn record_truncation(
        disk: &Disk,
        directory: &Path,
        generation: u32,
        offset: Offset,
    ) -> io::Result<()> {
        let Self(mut truncations) = Self::read(disk, directory).await;
        truncations.retain(|(earlier_generation, _)| *earlier_generation < generation);
        truncations.push((generation, offset));
        truncations.drain(..truncations.len().saturating_sub(HISTORY_LENGTH_MAX));
        envelope::replace_file(
            disk,
            &directory.join(layout::TRUNCATION_HISTORY_FILE),
            envelope::encode(&Self(truncations)),
        )
        .await
    }

    /// Returns the lowest truncation offset after `after_generation`, up to and including
    /// `last_generation`.
    pub(crate) fn find_min_offset(
        &self,
        after_generation: u32,
        last_generation: u32,
    ) -> Option<Offset> {
        self.0
            .iter()
            .filter(|(generation, _)| {
                after_generation < *generation && *generation <= last_generation
            })
            .map(|(_, offset)| *offset)
            .min()
    }
}
