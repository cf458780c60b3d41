//! The group membership of one of the generator's consumers. A dedicated thread joins the group,
//! sends heartbeats and commits offsets, because these requests block.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use uringlog_client::{ClusterClient, GroupMembership, PartitionOffsets};

use crate::Error;
use crate::subscription::{MemberAssignment, Subscription};
use crate::worker_context::LoadState;

/// The Java client's default `heartbeat.interval.ms`.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct GroupMember<'a> {
    pub(crate) shared_state: &'a LoadState<'a>,
    pub(crate) subscription: &'a Subscription,
    pub(crate) assignment: &'a MemberAssignment,
    pub(crate) cluster: ClusterClient,
}

impl GroupMember<'_> {
    /// Stays in the group until the consumers have finished, then commits their offsets and leaves.
    ///
    /// The consumer keeps the partitions that were assigned at the start of the run. The group's
    /// members do not change, so a later rebalance only follows a coordinator failure.
    pub(crate) fn run_until_finished(mut self) -> Result<(), Error> {
        let mut membership = GroupMembership::new(&self.subscription.group_id);
        let mut is_joined = false;
        while !self.shared_state.timeline.is_stopped() {
            let result = match is_joined {
                true => self.commit_until_finished(&mut membership).map(|()| true),
                false => self.join_group(&mut membership).map(|()| false),
            };
            match result {
                Ok(true) => break,
                Ok(false) => is_joined = true,
                Err(error) if error.requires_rejoin() => is_joined = false,
                Err(error) if error.code().is_some_and(|code| !code.is_retriable()) => {
                    return Err(error.into());
                }
                // The run's outage timeout bounds these retries.
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        }
        membership.leave_group(&mut self.cluster);
        Ok(())
    }

    fn get_topic_name(&self) -> String {
        self.shared_state.topics.topic_names[self.subscription.topic_index].clone()
    }

    fn join_group(
        &mut self,
        membership: &mut GroupMembership,
    ) -> Result<(), uringlog_client::Error> {
        self.assignment.partition_count.store(0, SeqCst);
        let topic_name = self.get_topic_name();
        let assigned_indexes = membership.join_group(&mut self.cluster, &topic_name)?;
        if !self.shared_state.timeline.is_started() {
            let mut partitions = Vec::from_iter(assigned_indexes.iter().map(|index| *index as u32));
            partitions.sort_unstable();
            self.assignment.set_partitions(partitions);
        }
        Ok(())
    }

    fn commit_until_finished(
        &mut self,
        membership: &mut GroupMembership,
    ) -> Result<(), uringlog_client::Error> {
        let shared_state = self.shared_state;
        let commit_interval = Duration::from_millis(
            shared_state.cell.consumer.commit_interval_ms.unwrap_or(u64::MAX),
        );
        let mut last_commit_time = Instant::now();
        let mut last_heartbeat_time = Instant::now();
        while !shared_state.timeline.is_stopped() {
            let is_finished =
                shared_state.end_offsets.get().is_some() && !shared_state.is_consuming();
            if is_finished || last_commit_time.elapsed() >= commit_interval {
                last_commit_time = Instant::now();
                self.commit_offsets(membership)?;
            }
            if is_finished {
                break;
            }
            // Before the run starts, frequent heartbeats shorten the rebalance for a late member.
            if last_heartbeat_time.elapsed() >= HEARTBEAT_INTERVAL
                || !shared_state.timeline.is_started()
            {
                last_heartbeat_time = Instant::now();
                membership.send_heartbeat(&mut self.cluster)?;
            }
            std::thread::sleep(
                commit_interval.saturating_sub(last_commit_time.elapsed()).min(POLL_INTERVAL),
            );
        }
        Ok(())
    }

    fn commit_offsets(
        &mut self,
        membership: &GroupMembership,
    ) -> Result<(), uringlog_client::Error> {
        let offsets: PartitionOffsets =
            Iterator::collect(self.assignment.get_partitions().into_iter().map(|partition| {
                let offset = self.subscription.get_consumed_offset(partition);
                ((self.get_topic_name(), partition as i32), offset)
            }));
        self.cluster.commit_offsets(membership, &offsets)
    }
}
