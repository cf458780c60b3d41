//! The interface between the broker and every handler except Produce and Fetch.
//!
//! A handler sends internal requests through its [`RequestContext`], and gets a [`ResponseHandle`] for
//! each. It returns a [`ResponseBuilder`] that captures the handles. The builder runs once, after all
//! internal requests have completed or timed out.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use uringlog_cluster::access::{Authorizer, Operation, ResourceType};
use uringlog_cluster::admin::{AdminCommand, ApiError};
use uringlog_cluster::groups::{ClientInfo, GroupRequest};
use uringlog_cluster::image::{BrokerMetadata, BrokerState, NodeId};
use uringlog_cluster::transactions::TxnRequest;
use uringlog_cluster::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use uringlog_io::{SendQueue, Socket};
use uringlog_wire::messages::BrokerId;
use uringlog_wire::protocol::{Encodable, HeaderVersion, Request, StrBytes};
use uringlog_wire::{
    Address, Header, ProtocolError, ResponseError, decode_request, encode_response,
};

use super::authorization::Authorize;
use super::internal::commands::TypedCommand;
use super::internal::coordinator::{TypedCoordinatorRequest, TypedGroupRequest, TypedTxnRequest};
use super::internal::shard::TypedShardRequest;
use super::internal::{InternalResponses, RegisteredRequest, ResponseHandle};
use crate::context::{ClientSession, InternalResponse, ReactorContext, RequestId};
use crate::metadata::PartitionRoute;
use crate::settings::ListenerEndpoint;

/// The number of characters to which a client id is truncated before a group coordinator stores it.
const CLIENT_ID_CHARS_MAX: usize = 1000;

/// Builds a handler's response of type `R` from the results of its internal requests.
pub(super) type ResponseBuilder<R> = Box<dyn FnOnce(&mut InternalResponses, &ReactorContext) -> R>;

/// Returns a builder for a `response` that needs no internal requests.
pub(super) fn build_immediate_response<R: 'static>(response: R) -> ResponseBuilder<R> {
    Box::new(|_, _| response)
}

pub(super) fn to_str_bytes(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// Converts a request's `timeout_ms` to a `Duration`. Returns `None` for a value of 0 or less,
/// which some clients send by default.
#[inline]
pub(super) fn parse_timeout(timeout_ms: i32) -> Option<Duration> {
    (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms as u64))
}

/// A broker as it is advertised on one listener.
pub(super) struct AdvertisedBroker {
    pub(super) id: BrokerId,
    pub(super) address: Address,
    pub(super) rack: Option<StrBytes>,
}

/// The state of one client request while its handler runs.
pub(super) struct RequestContext<'a> {
    pub(super) reactor: &'a mut ReactorContext,
    socket: &'a Socket,
    session: &'a ClientSession,
    pub(super) authorizer: &'a Authorizer,
    pub(super) header: Header,
    frame: Bytes,
    request_id: RequestId,
    responses: InternalResponses,
    timeout: Option<Duration>,
}

impl<'a> RequestContext<'a> {
    pub(super) fn new(
        reactor: &'a mut ReactorContext,
        socket: &'a Socket,
        session: &'a ClientSession,
        request_id: RequestId,
        header: Header,
        frame: Bytes,
    ) -> Self {
        Self {
            reactor,
            socket,
            session,
            authorizer: &session.authorizer,
            header,
            frame,
            request_id,
            responses: InternalResponses::default(),
            timeout: None,
        }
    }

    /// Sets `timeout` from `timeout_ms`. After `timeout`, each pending internal request yields
    /// REQUEST_TIMED_OUT, but its operation is not cancelled.
    pub(super) fn set_timeout(&mut self, timeout_ms: i32) {
        self.timeout = parse_timeout(timeout_ms);
    }

    /// Returns the client id and host that a group stores for a member.
    fn get_client_info(&self) -> ClientInfo {
        let client_id = String::from_utf8_lossy(Header::parse_client_id(&self.frame));
        ClientInfo {
            id: client_id.chars().take(CLIENT_ID_CHARS_MAX).collect(),
            host: format!("/{}", self.session.client_ip),
        }
    }

    /// Returns the address of this node to advertise on the client's listener.
    fn get_advertised_address(&self) -> Address {
        let listener_config = self.get_listener_config();
        let get_local_address = || self.socket.local_address().map(Address::from).ok();
        listener_config
            .advertised_address
            .clone()
            .or_else(get_local_address)
            .unwrap_or_else(|| listener_config.address.clone())
    }

    fn get_listener_config(&self) -> &ListenerEndpoint {
        &self.reactor.shared.security.listeners[self.session.listener_index].endpoint
    }

    /// Returns the brokers that have a listener with the same name as the client's listener. Fenced
    /// brokers other than the local node are omitted.
    pub(super) fn get_live_brokers(&self) -> Vec<AdvertisedBroker> {
        let settings = &self.reactor.shared.settings;
        // A standalone node's advertised address can depend on the connection, so the metadata
        // image stores no address for the node.
        if !settings.is_clustered() {
            return vec![AdvertisedBroker {
                id: settings.node_id.into(),
                address: self.get_advertised_address(),
                rack: settings.rack.clone().map(to_str_bytes),
            }];
        }
        let live_brokers = self.reactor.metadata.image.brokers.iter().filter(|(node, broker)| {
            broker.state != BrokerState::Fenced || node.0 == settings.node_id
        });
        Iterator::collect(live_brokers.filter_map(|(node, BrokerMetadata { registration, .. })| {
            Some(AdvertisedBroker {
                id: node.0.into(),
                address: registration.addresses.get(&self.get_listener_config().name)?.clone(),
                rack: registration.rack.clone().map(to_str_bytes),
            })
        }))
    }

    /// Checks that one partition's `broker_ids` are non-empty, distinct and registered.
    pub(super) fn validate_replicas(
        &self,
        broker_ids: &[BrokerId],
    ) -> Result<Vec<NodeId>, ApiError> {
        let node_ids = Vec::from_iter(broker_ids.iter().map(|id| NodeId(id.0)));
        let is_registered = |node: &&NodeId| self.reactor.metadata.image.brokers.contains_key(node);
        let message = match node_ids.iter().find(|node| !is_registered(node)) {
            Some(node) => {
                format!("the replica assignment contains node {node}, which is not registered")
            }
            None if node_ids.is_empty() => {
                "the replica assignment is empty; a partition needs at least one replica".into()
            }
            None if BTreeSet::from_iter(&node_ids).len() < node_ids.len() => {
                "the replica assignment of a partition contains a duplicate node id".into()
            }
            None => return Ok(node_ids),
        };
        Err(ApiError::new(ResponseError::InvalidReplicaAssignment, message))
    }

    /// Decodes `frame` as a request of type `R`, and passes the request to `handler`.
    pub(super) fn run_handler<R: Request<Response: 'static>>(
        mut self,
        handler: impl FnOnce(&mut Self, R) -> ResponseBuilder<R::Response>,
    ) -> Result<FanOutRequest, ProtocolError> {
        let request = decode_request(&self.header, self.frame.clone())?;
        let build_response = handler(&mut self, request);
        Ok(self.into_fan_out_request(build_response))
    }

    pub(super) fn into_fan_out_request<R: Encodable + HeaderVersion + 'static>(
        self,
        build_response: ResponseBuilder<R>,
    ) -> FanOutRequest {
        let header = self.header;
        FanOutRequest {
            responses: self.responses,
            start_time: self.reactor.now.monotonic,
            timeout: self.timeout,
            build_response: Box::new(move |responses, reactor| {
                encode_response(&header, &build_response(responses, reactor))
            }),
        }
    }

    /// Sends `request` to the partition at `route`. If `route` is an error, the returned handle
    /// yields the error.
    pub(super) fn send_partition_request<T>(
        &mut self,
        route: Result<PartitionRoute, ResponseError>,
        request: TypedShardRequest<T>,
    ) -> ResponseHandle<T> {
        route.map_or_else(ResponseHandle::from_error, |route| {
            let RegisteredRequest { part_index, message, handle } =
                self.responses.register_request(request);
            let request_id = RequestId { part_index, ..self.request_id };
            self.reactor.router.send_partition_request(request_id, route, message);
            handle
        })
    }

    /// Sends `command` to the controller. If `command` is an error, the returned handle yields the
    /// error.
    pub(super) fn submit_command<T>(
        &mut self,
        command: Result<TypedCommand<T>, ApiError>,
    ) -> ResponseHandle<T> {
        command.map_or_else(ResponseHandle::from_error, |command| {
            let RegisteredRequest { part_index, mut message, handle } =
                self.responses.register_request(command);
            // The default partition count and replication factor come from the settings of the node
            // that received the request, not from the controller.
            if let AdminCommand::CreateTopic(new_topic) = &mut message
                && !new_topic.is_internal
            {
                let settings = &self.reactor.shared.settings;
                new_topic.partition_count =
                    new_topic.partition_count.or(Some(settings.default_partition_count));
                new_topic.replication_factor =
                    new_topic.replication_factor.or(settings.default_replication_factor);
            }
            let request_id = RequestId { part_index, ..self.request_id };
            self.reactor.router.send_controller_command(request_id, message);
            handle
        })
    }

    /// Authorizes `request` on its group, and sends it to the group's coordinator. The handle yields
    /// NOT_COORDINATOR unless this node leads the group's partition of the offsets topic, which the
    /// first FindCoordinator request creates.
    pub(super) fn send_group_request<T>(
        &mut self,
        request: TypedGroupRequest<T>,
    ) -> ResponseHandle<T> {
        let Some(group_id) = request.message().group_id() else {
            return ResponseHandle::from_error(ResponseError::InvalidGroupId);
        };
        let operation = match request.message() {
            GroupRequest::FetchOffsets(..)
            | GroupRequest::Describe(_)
            | GroupRequest::DescribeConsumer(_) => Operation::Describe,
            GroupRequest::DeleteOffsets(_) | GroupRequest::Delete(_) => Operation::Delete,
            _ => Operation::Read,
        };
        let route = self.find_coordinator_route(OFFSETS_TOPIC, group_id);
        let route = self.authorizer.authorize(operation, ResourceType::Group, group_id).and(route);
        let client_info = match request.message() {
            GroupRequest::Join(_) | GroupRequest::ConsumerHeartbeat(..) => self.get_client_info(),
            _ => ClientInfo::default(),
        };
        self.send_coordinator_request(route, request.with_client(client_info, self.header.version))
    }

    /// Authorizes `request` on `transactional_id`, and sends `request` to the coordinator of
    /// `transactional_id`.
    pub(super) fn send_txn_request<T>(
        &mut self,
        transactional_id: &str,
        request: TypedTxnRequest<T>,
    ) -> ResponseHandle<T> {
        let operation = match request.message() {
            TxnRequest::Describe => Operation::Describe,
            _ => Operation::Write,
        };
        let route = self.find_coordinator_route(TRANSACTIONS_TOPIC, transactional_id);
        let route = self
            .authorizer
            .authorize(operation, ResourceType::TransactionalId, transactional_id)
            .and(route);
        self.send_coordinator_request(route, request.with_transactional_id(transactional_id))
    }

    /// Sends the result of `build_request` to the coordinator of each partition of `internal_topic`
    /// that this node leads.
    pub(super) fn send_to_all_coordinators<T>(
        &mut self,
        internal_topic: &str,
        build_request: impl Fn() -> TypedCoordinatorRequest<T>,
    ) -> Vec<ResponseHandle<T>> {
        let topic = self.reactor.metadata.find_topic_by_name(internal_topic).cloned();
        topic
            .iter()
            .flat_map(|topic| topic.iter_leader_routes())
            .map(|route| self.send_coordinator_request(Ok(route), build_request()))
            .collect()
    }

    /// Sends `request` to the coordinator or verification guard of the partition at `route`,
    /// without authorization. If `route` is an error, the returned handle yields the error.
    pub(super) fn send_coordinator_request<T>(
        &mut self,
        route: Result<PartitionRoute, ResponseError>,
        request: TypedCoordinatorRequest<T>,
    ) -> ResponseHandle<T> {
        route.map_or_else(ResponseHandle::from_error, |route| {
            let RegisteredRequest { part_index, message, handle } =
                self.responses.register_request(request);
            let request_id = RequestId { part_index, ..self.request_id };
            self.reactor.router.send_coordinator_message(route, message.into_message(request_id));
            handle
        })
    }

    fn find_coordinator_route(
        &self,
        internal_topic: &str,
        coordinator_key: &str,
    ) -> Result<PartitionRoute, ResponseError> {
        self.reactor
            .metadata
            .find_coordinator_route(internal_topic, coordinator_key)
            .ok_or(ResponseError::NotCoordinator)
    }
}

/// A client request that is waiting for the responses to its internal requests.
pub(crate) struct FanOutRequest {
    responses: InternalResponses,
    start_time: Duration,
    timeout: Option<Duration>,
    build_response: ResponseBuilder<Result<Bytes, ProtocolError>>,
}

impl FanOutRequest {
    pub(super) fn record_part_response(&mut self, part_index: usize, response: InternalResponse) {
        self.responses.record_response(part_index, response);
    }

    pub(super) fn get_deadline(&self) -> Option<Duration> {
        self.timeout.map(|timeout| self.start_time + timeout)
    }

    /// Fails the pending internal requests if `timeout` has expired at `now`, and returns their
    /// count.
    pub(super) fn apply_timeout(&mut self, now: Duration) -> usize {
        match self.timeout {
            Some(timeout) if now >= self.start_time + timeout => {
                self.responses.expire_pending_requests(timeout)
            }
            _ => 0,
        }
    }

    /// Writes the response to `send_queue` and returns `None` if no internal request is pending.
    pub(super) fn poll_fan_out_request(
        mut self,
        reactor: &ReactorContext,
        send_queue: &mut SendQueue,
    ) -> Result<Option<Self>, ProtocolError> {
        if !self.responses.is_complete() {
            return Ok(Some(self));
        }
        send_queue.push((self.build_response)(&mut self.responses, reactor)?);
        Ok(None)
    }
}
