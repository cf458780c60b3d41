//! Handlers for JoinGroup, SyncGroup, Heartbeat, LeaveGroup and ConsumerGroupHeartbeat.

use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::leave_group_request::MemberIdentity;
use uringlog_wire::messages::*;

use crate::api::authorization::Authorize;
use crate::api::errors::{ErrorStatus, get_error_code};
use crate::api::internal::{ResponseHandle, coordinator};
use crate::api::request_context::{RequestContext, ResponseBuilder, to_str_bytes};

pub(in crate::api) fn handle_join_group(
    context: &mut RequestContext<'_>,
    request: JoinGroupRequest,
) -> ResponseBuilder<JoinGroupResponse> {
    let version = context.header.version;
    let member_id = to_str_bytes(&*request.member_id);
    let response_handle = context.send_group_request(coordinator::join_group(request));
    Box::new(move |responses, _| {
        let mut response = responses.take(response_handle).unwrap_or_else(|error| {
            let is_member_removed = matches!(error.code, ResponseError::GroupMaxSizeReached);
            let response = JoinGroupResponse::default().with_error_code(error.code.code());
            if is_member_removed { response } else { response.with_member_id(member_id) }
        });
        // From JoinGroup version 7, an absent `protocol_name` is null instead of empty.
        response.protocol_name.take_if(|protocol_name| protocol_name.is_empty() && version >= 7);
        response
    })
}

pub(in crate::api) fn handle_sync_group(
    context: &mut RequestContext<'_>,
    request: SyncGroupRequest,
) -> ResponseBuilder<SyncGroupResponse> {
    let response_handle = if context.header.version >= 5
        && (request.protocol_type.is_none() || request.protocol_name.is_none())
    {
        ResponseHandle::from_error(ResponseError::InconsistentGroupProtocol)
    } else {
        context.send_group_request(coordinator::sync_group(request))
    };
    Box::new(|responses, _| {
        responses
            .take(response_handle)
            .unwrap_or_else(|error| SyncGroupResponse::default().with_error_code(error.code.code()))
    })
}

pub(in crate::api) fn handle_heartbeat(
    context: &mut RequestContext<'_>,
    request: HeartbeatRequest,
) -> ResponseBuilder<HeartbeatResponse> {
    let response_handle = context.send_group_request(coordinator::send_heartbeat(request));
    Box::new(|responses, _| {
        HeartbeatResponse::default()
            .with_error_code(get_error_code(&responses.take_with_error_code(response_handle)))
    })
}

pub(in crate::api) fn handle_leave_group(
    context: &mut RequestContext<'_>,
    mut request: LeaveGroupRequest,
) -> ResponseBuilder<LeaveGroupResponse> {
    let is_single_member = context.header.version < 3;
    request.members.extend(
        is_single_member
            .then(|| MemberIdentity::default().with_member_id(request.member_id.clone())),
    );
    let response_handle = context.send_group_request(coordinator::leave_group(request));
    Box::new(move |responses, _| match responses.take(response_handle) {
        Ok(response) if is_single_member => {
            LeaveGroupResponse::default().with_error_code(response.members[0].error_code)
        }
        Ok(response) => response,
        Err(error) => LeaveGroupResponse::default().with_error_code(error.code.code()),
    })
}

pub(in crate::api) fn handle_consumer_group_heartbeat(
    context: &mut RequestContext<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> ResponseBuilder<ConsumerGroupHeartbeatResponse> {
    let authorizer = context.authorizer;
    let mut topic_names = request.subscribed_topic_names.iter().flatten();
    let authorization_result = authorizer
        .authorize(Operation::Read, ResourceType::Group, &request.group_id)
        .and_then(|()| {
            topic_names.try_for_each(|name| {
                authorizer.authorize(Operation::Describe, ResourceType::Topic, name)
            })
        });
    let response_handle = match authorization_result {
        Ok(()) => context
            .send_group_request(coordinator::send_consumer_heartbeat(request, authorizer.clone())),
        Err(code) => ResponseHandle::from_error(code),
    };
    Box::new(|responses, _| {
        responses.take(response_handle).unwrap_or_else(|error| {
            ConsumerGroupHeartbeatResponse::default()
                .with_error_code(error.code.code())
                .with_error_message(ErrorStatus::from(error).message)
        })
    })
}
