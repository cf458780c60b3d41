//! [`ReplicaManager`]: replicates one core's partitions. It has no socket or clock, and accesses
//! the disk only through the shard passed to each call.

mod context;
mod follower;
mod image_update;
mod leader;
mod messages;
mod replica;
mod session;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::fast::FixedState;
use uringlog_storage::Error;
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{PartitionId, PartitionSpec, RequestId, ShardResponse, ShardState};

use self::context::{ReplicaContext, SharedReplicaState, StorageOperation};
use self::messages::SessionKey;
pub use self::messages::{
    FollowerProgress, FrameBody, OpenSessionRequest, PeerConnectionId, ReplicationFrame,
    ReplicationOutput,
};
use self::replica::{LogFileState, Replica};
use crate::image::{Incarnation, NodeId, PartitionRegistration};

/// The node id, core index, data directory and `replica_lag_max` of a [`ReplicaManager`].
#[derive(Clone, Debug)]
pub struct ReplicaManagerConfig {
    /// The local node id.
    pub node: NodeId,
    /// The local node's current incarnation.
    pub incarnation: Incarnation,
    /// The index of this core, less than `core_count`.
    pub core_index: usize,
    /// The number of cores on the local node.
    pub core_count: usize,
    /// The data directory.
    pub data_directory: Arc<Path>,
    /// Maximum time that a follower may lag and remain in the ISR.
    pub replica_lag_max: Duration,
}

/// The desired state of a replica, according to the metadata image.
struct ReplicaSpec {
    partition: PartitionRegistration,
    min_isr: usize,
    log_config: Arc<LogConfig>,
}

impl ReplicaSpec {
    /// Whether a replica other than the one on `node` has every committed record.
    fn is_redundant(&self, node: NodeId) -> bool {
        self.partition
            .isr
            .iter()
            .chain(&self.partition.eligible_replicas)
            .any(|replica| *replica != node)
    }
}

/// The replicas of one core. `T` is the caller's request id type. In every method, `now` is the
/// monotonic time and `shard` is this core's shard.
///
/// In each event loop iteration, the caller passes in any new [image](Self::set_image),
/// [frames](Self::handle_frame) and [storage responses](Self::handle_storage_response), calls
/// [`poll`](Self::poll) after the shard's iteration, and executes the
/// [outputs](Self::drain_outputs).
pub struct ReplicaManager<T> {
    /// The replicas by partition. The fixed hasher makes the iteration order deterministic, so that
    /// a simulation can be replayed.
    replicas: HashMap<PartitionId, Replica, FixedState>,
    /// The partition that owns each log directory.
    path_owners: HashMap<Arc<Path>, PartitionId, FixedState>,
    timers: BTreeSet<(Duration, PartitionId)>,
    shared_state: SharedReplicaState<T>,
    /// Whether the metadata image contains the node's current incarnation, and therefore does not
    /// predate the node's start.
    is_registered: bool,
}

impl<T: RequestId> ReplicaManager<T> {
    /// Creates a manager for a shard that has recovered `recovered_partitions`. `create_request_id`
    /// converts a tag into the id of a storage request, whose response must be passed with that tag
    /// to [`handle_storage_response`](Self::handle_storage_response).
    pub fn new(
        config: ReplicaManagerConfig,
        recovered_partitions: &[PartitionSpec],
        create_request_id: impl Fn(u32) -> T + 'static,
    ) -> Self {
        Self {
            replicas: recovered_partitions
                .iter()
                .map(|spec| (spec.id, Replica::new(spec.path.clone(), LogFileState::Online)))
                .collect(),
            path_owners: recovered_partitions
                .iter()
                .map(|spec| (spec.path.clone(), spec.id))
                .collect(),
            timers: BTreeSet::new(),
            shared_state: SharedReplicaState {
                config,
                image: Default::default(),
                create_request_id: Box::new(create_request_id),
                pending_operations: Default::default(),
                outputs: Default::default(),
                send_windows: Default::default(),
                ready_queue: Default::default(),
                last_session_id: 0,
            },
            is_registered: false,
        }
    }

    /// Calls `action` on the replica of `partition_id`, and queues the replica for polling. Returns
    /// false if the replica does not exist.
    fn with_replica(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        partition_id: PartitionId,
        action: impl FnOnce(&mut Replica, &mut ReplicaContext<'_, T>),
    ) -> bool {
        let Some(replica) = self.replicas.get_mut(&partition_id) else { return false };
        action(
            replica,
            &mut ReplicaContext {
                partition_id,
                now,
                shard,
                shared_state: &mut self.shared_state,
                next_deadline: None,
            },
        );
        if !std::mem::replace(&mut replica.is_queued, true) {
            self.shared_state.ready_queue.push_back(partition_id);
        }
        true
    }

    /// Handles a frame from `connection`. `batches` holds the bytes that followed the frame, if
    /// any.
    pub fn handle_frame(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        connection: PeerConnectionId,
        ReplicationFrame { partition, session_id, body }: ReplicationFrame,
        batches: Bytes,
    ) {
        let is_open_request = matches!(body, FrameBody::OpenSession(_));
        let session_key = SessionKey { connection, session_id };
        let has_replica = self.with_replica(now, shard, partition, |replica, context| {
            replica.handle_frame(context, session_key, body, batches)
        });
        if !has_replica && is_open_request {
            self.shared_state.outputs.push(ReplicationOutput::SendFrame(
                connection,
                ReplicationFrame { partition, session_id, body: FrameBody::CloseSession },
                None,
            ));
        }
    }

    /// Closes the sessions on a `connection` that was disconnected or failed to connect, and drops
    /// its unsent frames.
    pub fn handle_disconnect(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        connection: PeerConnectionId,
    ) {
        for partition_id in Vec::from_iter(self.replicas.keys().copied()) {
            self.with_replica(now, shard, partition_id, |replica, context| {
                replica.handle_disconnect(context, connection)
            });
        }
        self.shared_state.outputs.retain(|output| !matches!(output, ReplicationOutput::SendFrame(destination, ..) if *destination == connection));
    }

    /// Handles the response to the storage request with `operation_tag`.
    pub fn handle_storage_response(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        operation_tag: u32,
        response: Result<ShardResponse, Error>,
    ) {
        let (partition_id, operation) =
            self.shared_state.pending_operations.remove(operation_tag as usize);
        if let StorageOperation::CreateLog = operation
            && let Some(spec) =
                self.replicas.get(&partition_id).and_then(|replica| replica.spec.as_ref())
        {
            shard.set_redundant(partition_id, spec.is_redundant(self.shared_state.config.node));
        }
        self.with_replica(now, shard, partition_id, |replica, context| {
            replica.handle_storage_response(context, operation, response)
        });
    }

    /// Polls the replicas that changed or whose timers expired. Returns true if any replica was
    /// polled, in which case `shard` needs another event loop iteration.
    pub fn poll(&mut self, now: Duration, shard: &mut ShardState<T>) -> bool {
        while let Some(partition_id) = shard.poll_changed_replica() {
            self.with_replica(now, shard, partition_id, |_, _| {});
        }
        while self.timers.first().is_some_and(|(deadline, _)| *deadline <= now)
            && let Some((_, partition_id)) = self.timers.pop_first()
        {
            self.with_replica(now, shard, partition_id, |replica, _| replica.next_deadline = None);
        }
        let mut made_progress = false;
        while self.is_registered
            && let Some(partition_id) = self.shared_state.ready_queue.pop_front()
        {
            self.poll_replica(now, shard, partition_id);
            made_progress = true;
        }
        made_progress
    }

    fn poll_replica(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        partition_id: PartitionId,
    ) {
        let Some(replica) = self.replicas.get_mut(&partition_id) else { return };
        let mut context = ReplicaContext {
            partition_id,
            now,
            shard,
            shared_state: &mut self.shared_state,
            next_deadline: None,
        };
        replica.is_queued = false;
        replica.reconcile_log(&mut context, |path| {
            *self.path_owners.entry(path.clone()).or_insert(partition_id) == partition_id
        });
        // A replica's timer is only rescheduled to an earlier deadline. If the timer fires early,
        // the next poll schedules the actual deadline.
        if let Some(deadline) = context.next_deadline.filter(|deadline| {
            replica.next_deadline.is_none_or(|scheduled_deadline| *deadline < scheduled_deadline)
        }) {
            replica.next_deadline.replace(deadline).into_iter().for_each(|scheduled_deadline| {
                _ = self.timers.remove(&(scheduled_deadline, partition_id))
            });
            self.timers.insert((deadline, partition_id));
        }
        if replica.spec.is_none() && matches!(replica.file_state, LogFileState::Missing(_)) {
            if self.path_owners.get(&replica.path) == Some(&partition_id) {
                self.path_owners.remove(&replica.path);
            }
            self.replicas.remove(&partition_id);
        }
    }

    /// Resigns the leader or follower role of every replica, which fails the requests that wait for
    /// replication. `set_image` must not be called afterwards.
    pub fn stop_replicas(&mut self, now: Duration, shard: &mut ShardState<T>) {
        self.is_registered = Default::default();
        self.timers = Default::default();
        for partition_id in Vec::from_iter(self.replicas.keys().copied()) {
            self.with_replica(now, shard, partition_id, |replica, context| {
                replica.resign_role(context, None)
            });
        }
    }

    /// Returns whether this core leads partition `partition_id` and its log is online.
    pub fn is_leader(&self, partition_id: PartitionId) -> bool {
        self.replicas.get(&partition_id).is_some_and(Replica::is_leader)
    }

    /// Returns the monotonic time at which [`poll`](Self::poll) must next be called.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    /// Removes and returns the pending outputs, in order.
    pub fn drain_outputs(&mut self) -> impl Iterator<Item = ReplicationOutput> {
        self.shared_state.outputs.drain(..)
    }
}
