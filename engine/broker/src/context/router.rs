//! Routes a request to the reactor that owns its target, and the response back to the requester.
//!
//! A `core` is an index into `settings.cores`, not a CPU number. Sending never blocks.

use std::collections::VecDeque;

use uringlog_cluster::CoordinatorMessage;
use uringlog_cluster::admin::AdminCommand;
use uringlog_io::Mailbox;
use uringlog_storage::raw::{PartitionId, ShardRequest, ShardState};

use super::{InternalResponse, QuorumEvent, QuorumHandle, ReactorMessage, RequestId, SharedState};
use crate::metadata::{HashSlot, PartitionRoute, SlotMapping};

/// The reactor that accepts client connections and, in standalone mode, runs the controller.
pub(crate) const CONTROLLER_CORE: usize = 0;

/// The estimated CPU time of a client request, a batch or a coordinator message, as a number of
/// record bytes with the same cost.
pub(crate) const REQUEST_COST_BYTES: usize = 16 << 10;
/// The estimated cost of a shard request without a batch, in the same unit.
const READ_COST_BYTES: usize = 2 << 10;

#[derive(Clone, Copy)]
struct SlotRoute {
    /// The core to which this reactor sends the slot's messages.
    owner: usize,
    /// Whether this reactor is the owner, but has not yet received the slot's state.
    is_incoming: bool,
    /// The estimated cost of this reactor's work for the slot since the last `take_slot_cost`.
    cost_bytes: usize,
}

/// One reactor's endpoint for messages, with the shard that stores the partitions that it owns.
pub(crate) struct Router {
    pub(crate) core: usize,
    pub(crate) shard: ShardState<RequestId>,
    pub(crate) mailbox: Mailbox<ReactorMessage>,
    /// Messages from this reactor to itself, which bypass `mailbox`.
    pub(crate) local_messages: VecDeque<ReactorMessage>,
    /// The reactors to which the current client request has sent messages. `ConnectionPlacement` uses
    /// them to select a migration target.
    pub(crate) target_cores: TargetCores,
    /// The channel to the quorum thread. `None` in standalone mode.
    pub(crate) quorum: Option<QuorumHandle>,
    pub(crate) slot_mapping: SlotMapping,
    slot_routes: Vec<SlotRoute>,
    incoming_slot_count: usize,
    /// The messages for incoming slots, in arrival order.
    held_messages: Vec<ReactorMessage>,
}

impl Router {
    pub(crate) fn new(
        core: usize,
        shared: &SharedState,
        shard: ShardState<RequestId>,
        mailbox: Mailbox<ReactorMessage>,
    ) -> Self {
        let owners = shared.slot_directory.initial_owners.iter();
        Self {
            core,
            shard,
            mailbox,
            local_messages: VecDeque::new(),
            target_cores: TargetCores::None,
            quorum: shared.quorum.clone(),
            slot_mapping: SlotMapping::new(&shared.settings),
            slot_routes: owners
                .map(|&owner| SlotRoute { owner, is_incoming: false, cost_bytes: 0 })
                .collect(),
            incoming_slot_count: 0,
            held_messages: Vec::new(),
        }
    }

    /// Returns the core to which the messages and connections of `slot` are sent.
    #[inline]
    pub(crate) fn get_slot_owner(&self, slot: HashSlot) -> usize {
        self.slot_routes[slot.to_index()].owner
    }

    /// Returns whether this reactor owns `slot` and has its state.
    pub(crate) fn serves_slot(&self, slot: HashSlot) -> bool {
        self.get_slot_owner(slot) == self.core && !self.slot_routes[slot.to_index()].is_incoming
    }

    pub(crate) fn set_slot_owner(&mut self, slots: &[HashSlot], owner: usize) {
        slots.iter().for_each(|slot| self.slot_routes[slot.to_index()].owner = owner);
    }

    pub(crate) fn has_incoming_slots(&self) -> bool {
        self.incoming_slot_count > 0
    }

    /// Starts to hold the messages for `slots`, until `release_held_messages`.
    pub(crate) fn hold_slot_messages(&mut self, slots: &[HashSlot]) {
        slots.iter().for_each(|slot| self.slot_routes[slot.to_index()].is_incoming = true);
        self.incoming_slot_count += slots.len();
    }

    /// Stops holding the messages for `slots`, and returns all held messages. The caller must
    /// dispatch them before any other message.
    pub(crate) fn release_held_messages(&mut self, slots: &[HashSlot]) -> Vec<ReactorMessage> {
        slots.iter().for_each(|slot| self.slot_routes[slot.to_index()].is_incoming = false);
        self.incoming_slot_count -= slots.len();
        std::mem::take(&mut self.held_messages)
    }

    #[inline]
    fn is_incoming_partition(&self, partition: PartitionId) -> bool {
        self.has_incoming_slots()
            && self.slot_routes[self.slot_mapping.get_standalone_slot(partition).to_index()]
                .is_incoming
    }

    /// Holds `message` if it is for an incoming slot, and otherwise returns it.
    #[inline]
    pub(crate) fn hold_if_incoming(&mut self, message: ReactorMessage) -> Option<ReactorMessage> {
        if !message
            .get_target_partition()
            .is_some_and(|partition| self.is_incoming_partition(partition))
        {
            return Some(message);
        }
        self.held_messages.push(message);
        None
    }

    #[inline]
    pub(crate) fn add_slot_cost(&mut self, slot: HashSlot, cost_bytes: usize) {
        let total_cost_bytes = &mut self.slot_routes[slot.to_index()].cost_bytes;
        *total_cost_bytes = total_cost_bytes.saturating_add(cost_bytes);
    }

    /// Adds `cost_bytes` to the slot that `partition` has on a standalone node. A cluster node does
    /// not use the costs.
    #[inline]
    pub(crate) fn add_partition_cost(&mut self, partition: PartitionId, cost_bytes: usize) {
        self.add_slot_cost(self.slot_mapping.get_standalone_slot(partition), cost_bytes);
    }

    pub(crate) fn take_slot_cost(&mut self, slot: HashSlot) -> usize {
        std::mem::take(&mut self.slot_routes[slot.to_index()].cost_bytes)
    }

    /// Passes `request` to this reactor's shard, and adds its cost to the partition's slot.
    #[inline]
    pub(crate) fn handle_partition_request(
        &mut self,
        request_id: RequestId,
        partition: PartitionId,
        request: ShardRequest,
    ) {
        let cost_bytes = match &request {
            ShardRequest::Append { batch, .. }
            | ShardRequest::AppendReplicated(batch)
            | ShardRequest::AppendFromZero(batch) => REQUEST_COST_BYTES + batch.bytes().len(),
            _ => READ_COST_BYTES,
        };
        self.add_partition_cost(partition, cost_bytes);
        self.shard.handle_request(request_id, partition, request);
    }

    /// Sends `request` to the shard that owns `route.partition`. The local shard is called directly.
    pub(crate) fn send_partition_request(
        &mut self,
        request_id: RequestId,
        route: PartitionRoute,
        request: ShardRequest,
    ) {
        let core = self.get_slot_owner(route.slot);
        self.target_cores.add_target(core, route.slot);
        if core != self.core {
            self.mailbox
                .send(core, ReactorMessage::PartitionRequest(request_id, route.partition, request));
        } else if self.is_incoming_partition(route.partition) {
            self.held_messages.push(ReactorMessage::PartitionRequest(
                request_id,
                route.partition,
                request,
            ));
        } else {
            self.handle_partition_request(request_id, route.partition, request);
        }
    }

    pub(crate) fn send_coordinator_message(
        &mut self,
        route: PartitionRoute,
        message: CoordinatorMessage<RequestId>,
    ) {
        let core = self.get_slot_owner(route.slot);
        self.target_cores.add_target(core, route.slot);
        self.send_message_to_core(
            core,
            ReactorMessage::CoordinatorRequest(route.partition, Box::new(message)),
        );
    }

    /// Sends `command` to the quorum thread in a cluster, or to the standalone controller.
    pub(crate) fn send_controller_command(&mut self, request_id: RequestId, command: AdminCommand) {
        match &self.quorum {
            Some(quorum) => quorum.send(QuorumEvent::Command(request_id, command)),
            None => self.send_message_to_core(
                CONTROLLER_CORE,
                ReactorMessage::ControllerCommand(request_id, Box::new(command)),
            ),
        }
    }

    pub(crate) fn send_response(&mut self, request_id: RequestId, response: InternalResponse) {
        self.send_message_to_core(
            request_id.core.into(),
            ReactorMessage::Response(request_id, response),
        );
    }

    pub(crate) fn send_message_to_core(&mut self, core: usize, message: ReactorMessage) {
        if core == self.core {
            self.local_messages.push_back(message)
        } else {
            self.mailbox.send(core, message)
        }
    }
}

/// The cores to which one client request has sent internal requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TargetCores {
    #[default]
    None,
    /// One core, and the slot of the last internal request.
    Single(usize, HashSlot),
    Multiple,
}

impl TargetCores {
    #[inline]
    pub(crate) fn add_target(&mut self, core: usize, slot: HashSlot) {
        *self = match *self {
            Self::None => Self::Single(core, slot),
            Self::Single(previous_core, _) if previous_core == core => Self::Single(core, slot),
            _ => Self::Multiple,
        };
    }
}
