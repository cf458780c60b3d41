//! Raft's state machine, which is the `MetadataImage`.
//!
//! Only snapshots are stored. After a restart, Raft applies the later entries again.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uringlog_cluster::image::MetadataImage;
use uringlog_io::Disk;
use uringlog_storage::raw::{FileError, StoredFile, read_file, store_file};

use super::log::{RaftLog, build_rollback_error};
use super::writer::RaftWriter;
use crate::raft_types::{LogId, RaftTypes};

const SNAPSHOT_FILE_NAME: &str = "snapshot";
/// The maximum length of `SnapshotData::leader_end_log_ids`.
const LEADER_COUNT_MAX: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SnapshotFile {
    meta: SnapshotMetaOf<RaftTypes>,
    data: SnapshotData,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SnapshotData {
    pub(super) image: Arc<MetadataImage>,
    /// The log id of the last applied entry of each of the last `LEADER_COUNT_MAX` Raft leaders, oldest first.
    pub(super) leader_end_log_ids: Vec<LogId>,
}

impl SnapshotData {
    fn record_applied_entry(&mut self, log_id: LogId) {
        self.leader_end_log_ids.pop_if(|last_log_id| last_log_id.leader_id == log_id.leader_id);
        self.leader_end_log_ids
            .drain(..self.leader_end_log_ids.len().saturating_sub(LEADER_COUNT_MAX - 1));
        self.leader_end_log_ids.push(log_id);
    }

    /// Whether `leader_end_log_ids` proves that the log that produced this snapshot does not contain the entry `log_id`.
    fn excludes_entry(&self, log_id: LogId) -> bool {
        let next_index = self.leader_end_log_ids.partition_point(|end_log_id| *end_log_id < log_id);
        next_index > 0
            && self
                .leader_end_log_ids
                .get(next_index)
                .is_some_and(|next_end_log_id| next_end_log_id.leader_id != log_id.leader_id)
    }
}

impl StoredFile for SnapshotFile {
    const MAGIC: [u8; 4] = *b"ULSN";

    /// Encodes the image's election histories and `leader_end_log_ids`, which format version 3 added.
    fn encode_missing_fields(_version: u16) -> Vec<u8> {
        postcard::to_vec::<[&[()]; 2]>(&[&[], &[]]).expect("serializing empty lists cannot fail")
    }
}

impl From<SnapshotFile> for SnapshotOf<RaftTypes, SnapshotData> {
    fn from(SnapshotFile { meta, data }: SnapshotFile) -> Self {
        Self { meta, snapshot: data }
    }
}

impl From<SnapshotOf<RaftTypes, SnapshotData>> for SnapshotFile {
    fn from(raft_snapshot: SnapshotOf<RaftTypes, SnapshotData>) -> Self {
        Self { meta: raft_snapshot.meta, data: raft_snapshot.snapshot }
    }
}

/// A copy of the state machine, which can be stored as a snapshot.
#[derive(Clone)]
pub(crate) struct ImageSnapshotBuilder {
    applied_state: SnapshotFile,
    stored_snapshot: Arc<Mutex<Option<SnapshotFile>>>,
    writer: RaftWriter,
}

fn lock_snapshot(snapshot: &Mutex<Option<SnapshotFile>>) -> MutexGuard<'_, Option<SnapshotFile>> {
    snapshot.lock().expect("no code panics while it holds the stored snapshot")
}

pub(crate) struct ImageStateMachine {
    snapshot_builder: ImageSnapshotBuilder,
    log: RaftLog,
    image: watch::Sender<Arc<MetadataImage>>,
}

impl ImageStateMachine {
    pub(super) async fn load(
        disk: &Disk,
        directory: &Path,
        writer: &RaftWriter,
        log: RaftLog,
    ) -> Result<Self, FileError> {
        let stored_snapshot: Option<SnapshotFile> =
            read_file(disk, &directory.join(SNAPSHOT_FILE_NAME)).await?;
        let builder = ImageSnapshotBuilder {
            applied_state: stored_snapshot.clone().unwrap_or_default(),
            stored_snapshot: Arc::new(stored_snapshot.into()),
            writer: writer.clone(),
        };
        Ok(Self {
            image: watch::Sender::new(builder.applied_state.data.image.clone()),
            snapshot_builder: builder,
            log,
        })
    }

    /// Returns a receiver of the image as of the last applied entry.
    pub(crate) fn subscribe_to_image(&self) -> watch::Receiver<Arc<MetadataImage>> {
        self.image.subscribe()
    }
}

impl RaftSnapshotBuilder<RaftTypes> for ImageSnapshotBuilder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<RaftTypes, SnapshotData>> {
        let state = self.applied_state.clone();
        let stored_snapshot = self.stored_snapshot.clone();
        let store_snapshot = async move |disk: &Disk, directory: &Path| {
            // A newer snapshot from the leader may have been installed since `state` was copied.
            let is_newer = lock_snapshot(&stored_snapshot)
                .as_ref()
                .is_none_or(|snapshot| snapshot.meta.last_log_id < state.meta.last_log_id);
            if is_newer {
                store_file(disk, &directory.join(SNAPSHOT_FILE_NAME), &state).await?;
                *lock_snapshot(&stored_snapshot) = Some(state.clone());
            }
            Ok(())
        };
        self.writer.submit_job(store_snapshot).await?;
        Ok(self.applied_state.clone().into())
    }
}

impl RaftStateMachine<RaftTypes> for ImageStateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = ImageSnapshotBuilder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, StoredMembershipOf<RaftTypes>)> {
        Ok((
            self.snapshot_builder.applied_state.meta.last_log_id,
            self.snapshot_builder.applied_state.meta.last_membership.clone(),
        ))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<RaftTypes>>> + Unpin + Send,
    {
        let SnapshotFile { meta, data } = &mut self.snapshot_builder.applied_state;
        let mut responses = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            meta.last_log_id = Some(entry.log_id);
            data.record_applied_entry(entry.log_id);
            let is_accepted = match entry.payload {
                EntryPayload::Normal(batch) => Arc::make_mut(&mut data.image).apply_batch(&batch),
                EntryPayload::Membership(membership) => {
                    meta.last_membership = StoredMembership::new(meta.last_log_id, membership);
                    false
                }
                EntryPayload::Blank => false,
            };
            responses.extend(responder.map(|responder| (responder, is_accepted)));
        }
        // Publishes the image before responding, so that the caller of `client_write` reads its own change.
        self.image.send_replace(data.image.clone());
        responses.into_iter().for_each(|(responder, is_accepted)| responder.send(is_accepted));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> ImageSnapshotBuilder {
        self.snapshot_builder.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<RaftTypes>,
        data: SnapshotData,
    ) -> io::Result<()> {
        if let Some(committed_id) = self.log.get_last_committed_log_id()
            && data.excludes_entry(committed_id)
        {
            return Err(build_rollback_error(committed_id));
        }
        let image = data.image.clone();
        self.snapshot_builder.applied_state = SnapshotFile { meta: meta.clone(), data };
        self.snapshot_builder.build_snapshot().await?;
        self.image.send_replace(image);
        Ok(())
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<RaftTypes, SnapshotData>>> {
        Ok(lock_snapshot(&self.snapshot_builder.stored_snapshot).clone().map(Into::into))
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::log_id;

    use super::*;

    #[test]
    fn snapshot_excludes_only_entries_overwritten_by_a_later_leader() {
        let mut data = SnapshotData::default();
        for (term, index) in [(2, 10), (2, 11), (4, 12), (4, 13)] {
            data.record_applied_entry(log_id::<RaftTypes>(term, 1, index));
        }
        let is_excluded = |term, index| data.excludes_entry(log_id::<RaftTypes>(term, 1, index));
        assert!(is_excluded(2, 12) && is_excluded(3, 12));
        for (term, index) in [(1, 5), (2, 10), (2, 11), (4, 12), (4, 20), (5, 20)] {
            assert!(!is_excluded(term, index), "term {term}, index {index}");
        }
    }
}
