//! Prevents a voter whose data directory may be a restored backup from electing a leader that lacks committed entries.
//!
//! Raft assumes that a voter never loses an acknowledged entry, and restoring a backup violates that assumption. So
//! until a restarted voter has applied its own registration, it votes for a candidate, itself included, only if no
//! reachable voter has a higher last log id.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use uringlog_cluster::image::NodeId;

use crate::raft_types::LogId;

/// The state of a voter's Raft log, as reported in each heartbeat response.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct LogProgress {
    /// The log id of the voter's last entry, or `None` if the voter cannot be elected.
    pub(crate) last_log_id: Option<LogId>,
    pub(crate) last_applied_log_id: Option<LogId>,
}

pub(crate) struct VoteGuard {
    voter_count: usize,
    /// The maximum wait for unreachable voters, measured from when a majority of the voters becomes reachable.
    unreachable_voter_timeout: Duration,
    state: Mutex<VoteGuardState>,
}

#[derive(Default)]
struct VoteGuardState {
    is_disabled: bool,
    /// The last log id of each voter that responded to the last heartbeat.
    reachable_voters: BTreeMap<NodeId, Option<LogId>>,
    majority_start_time: Option<Instant>,
    /// The highest log id that any voter has reported as applied. Every valid candidate's log contains that entry.
    last_committed_log_id: Option<LogId>,
}

impl VoteGuard {
    pub(crate) fn new(voter_count: usize, unreachable_voter_timeout: Duration) -> Self {
        Self { voter_count, unreachable_voter_timeout, state: Mutex::default() }
    }

    fn lock_state(&self) -> MutexGuard<'_, VoteGuardState> {
        self.state.lock().expect("no code panics while it holds the vote guard")
    }

    /// Makes `allows_candidate` always return true. Call it once this node's Raft log is known not
    /// to have lost acknowledged entries.
    pub(crate) fn disable(&self) {
        self.lock_state().is_disabled = true;
    }

    /// Records `progress` from a heartbeat response of `voter`. `None` records that the heartbeat failed.
    pub(crate) fn record_response(
        &self,
        now: Instant,
        voter: NodeId,
        progress: Option<LogProgress>,
    ) {
        let mut state = self.lock_state();
        if let Some(progress) = progress {
            state.reachable_voters.insert(voter, progress.last_log_id);
            state.last_committed_log_id =
                state.last_committed_log_id.max(progress.last_applied_log_id);
        } else {
            state.reachable_voters.remove(&voter);
        }
        let has_majority = 2 * state.reachable_voters.len() > self.voter_count;
        state.majority_start_time = has_majority.then(|| state.majority_start_time.unwrap_or(now));
    }

    /// Whether this node may vote for, or campaign as, a candidate whose log ends with `last_log_id`.
    pub(crate) fn allows_candidate(&self, now: Instant, last_log_id: Option<LogId>) -> bool {
        let state = self.lock_state();
        let is_wait_complete = state.reachable_voters.len() == self.voter_count
            || state
                .majority_start_time
                .is_some_and(|majority_time| now >= majority_time + self.unreachable_voter_timeout);
        let has_latest_log = state
            .reachable_voters
            .values()
            .chain([&state.last_committed_log_id])
            .all(|voter_log_id| last_log_id >= *voter_log_id);
        state.is_disabled || (is_wait_complete && has_latest_log)
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::log_id;

    use super::*;
    use crate::raft_types::RaftTypes;

    const TIMEOUT: Duration = Duration::from_secs(2);

    fn build_log_id(index: u64) -> Option<LogId> {
        Some(log_id::<RaftTypes>(1, 1, index))
    }

    fn build_progress(last_index: u64, applied_index: u64) -> Option<LogProgress> {
        Some(LogProgress {
            last_log_id: build_log_id(last_index),
            last_applied_log_id: build_log_id(applied_index),
        })
    }

    #[test]
    fn unreachable_voter_timeout_starts_when_majority_is_reachable() {
        let guard = VoteGuard::new(3, TIMEOUT);
        let start_time = Instant::now();
        guard.record_response(start_time, NodeId(1), build_progress(5, 0));
        let majority_time = start_time + 10 * TIMEOUT;
        guard.record_response(majority_time, NodeId(2), build_progress(5, 0));
        assert!(!guard.allows_candidate(majority_time, build_log_id(5)));
        assert!(guard.allows_candidate(majority_time + TIMEOUT, build_log_id(5)));
    }

    #[test]
    fn only_applied_entries_of_unreachable_voter_are_required() {
        let guard = VoteGuard::new(3, TIMEOUT);
        let now = Instant::now();
        guard.record_response(now, NodeId(1), build_progress(5, 0));
        guard.record_response(now, NodeId(2), build_progress(5, 0));
        guard.record_response(now, NodeId(3), build_progress(9, 7));
        assert!(!guard.allows_candidate(now, build_log_id(8)));
        assert!(guard.allows_candidate(now, build_log_id(9)));
        guard.record_response(now, NodeId(3), None);
        assert!(!guard.allows_candidate(now + TIMEOUT, build_log_id(6)));
        assert!(guard.allows_candidate(now + TIMEOUT, build_log_id(7)));
        guard.disable();
        assert!(guard.allows_candidate(now, build_log_id(1)));
    }
}
