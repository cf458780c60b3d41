//! Handlers for ListGroups, DescribeGroups, ConsumerGroupDescribe and DeleteGroups.

use foldhash::HashSet;
use uringlog_cluster::OFFSETS_TOPIC;
use uringlog_cluster::access::{Authorizer, Operation, ResourceType};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::delete_groups_response::DeletableGroupResult;
use uringlog_wire::messages::*;

use crate::api::authorization::Authorize;
use crate::api::errors::{ErrorStatus, get_error_code};
use crate::api::internal::ResponseHandle;
use crate::api::internal::coordinator::{self, TypedGroupRequest};
use crate::api::request_context::{RequestContext, ResponseBuilder};

fn get_authorized_operations(
    authorizer: &Authorizer,
    group_id: &str,
    includes_operations: bool,
) -> i32 {
    if includes_operations {
        authorizer.get_authorized_operations(ResourceType::Group, group_id)
    } else {
        i32::MIN
    }
}

/// Sends the request from `build_request` to the coordinator of each distinct id in `group_ids`.
fn send_to_each_group<T>(
    context: &mut RequestContext<'_>,
    group_ids: Vec<GroupId>,
    build_request: fn(GroupId) -> TypedGroupRequest<T>,
) -> Vec<(GroupId, ResponseHandle<T>)> {
    let mut seen_group_ids = HashSet::default();
    group_ids
        .into_iter()
        .filter(|group_id| seen_group_ids.insert(group_id.clone()))
        .map(|group_id| (group_id.clone(), context.send_group_request(build_request(group_id))))
        .collect()
}

pub(in crate::api) fn handle_list_groups(
    context: &mut RequestContext<'_>,
    request: ListGroupsRequest,
) -> ResponseBuilder<ListGroupsResponse> {
    let version = context.header.version;
    let response_handles = context.send_to_all_coordinators(OFFSETS_TOPIC, || {
        coordinator::list_groups(request.clone(), version)
    });
    // A client with `Operation::Describe` on the cluster may list every group.
    let authorizer = if context.authorizer.is_authorized_on_cluster(Operation::Describe) {
        Authorizer::default()
    } else {
        context.authorizer.clone()
    };
    Box::new(move |responses, _| {
        let group_lists: Result<Vec<_>, _> = response_handles
            .into_iter()
            .map(|response_handle| responses.take(response_handle))
            .collect();
        match group_lists {
            Ok(group_lists) => ListGroupsResponse::default().with_groups(
                group_lists
                    .into_iter()
                    .flatten()
                    .filter(|group| {
                        authorizer.is_authorized(
                            Operation::Describe,
                            ResourceType::Group,
                            &group.group_id,
                        )
                    })
                    .collect(),
            ),
            Err(_) => ListGroupsResponse::default()
                .with_error_code(ResponseError::CoordinatorNotAvailable.code()),
        }
    })
}

pub(in crate::api) fn handle_describe_groups(
    context: &mut RequestContext<'_>,
    request: DescribeGroupsRequest,
) -> ResponseBuilder<DescribeGroupsResponse> {
    let pending_groups =
        send_to_each_group(context, request.groups, coordinator::describe_classic_group);
    let version = context.header.version;
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, _| {
        let groups = pending_groups.into_iter().map(|(group_id, response_handle)| {
            let authorized_operations = get_authorized_operations(
                &authorizer,
                &group_id,
                request.include_authorized_operations,
            );
            let empty_group = describe_groups_response::DescribedGroup::default();
            let group = match responses.take(response_handle) {
                Ok(group) => group.with_authorized_operations(authorized_operations),
                Err(error) if error.code != ResponseError::GroupIdNotFound => {
                    empty_group.with_error_code(error.code.code())
                }
                // Before version 6, a nonexistent group has the state "Dead" and no error.
                Err(_) if version < 6 => empty_group
                    .with_group_state("Dead".into())
                    .with_authorized_operations(authorized_operations),
                Err(error) => empty_group
                    .with_group_state("Dead".into())
                    .with_error_code(error.code.code())
                    .with_error_message(ErrorStatus::from(error).message),
            };
            group.with_group_id(group_id)
        });
        DescribeGroupsResponse::default().with_groups(groups.collect())
    })
}

pub(in crate::api) fn handle_consumer_group_describe(
    context: &mut RequestContext<'_>,
    request: ConsumerGroupDescribeRequest,
) -> ResponseBuilder<ConsumerGroupDescribeResponse> {
    let pending_groups =
        send_to_each_group(context, request.group_ids, coordinator::describe_consumer_group);
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, _| {
        let groups = pending_groups.into_iter().map(|(group_id, response_handle)| {
            let result = responses.take(response_handle).and_then(|group| {
                let assignments = group
                    .members
                    .iter()
                    .flat_map(|member| [&member.assignment, &member.target_assignment]);
                assignments.flat_map(|assignment| &assignment.topic_partitions).try_for_each(
                    |topic| {
                        authorizer.authorize(
                            Operation::Describe,
                            ResourceType::Topic,
                            &topic.topic_name,
                        )
                    },
                )?;
                Ok(group)
            });
            let group = match result {
                Ok(group) => group.with_authorized_operations(get_authorized_operations(
                    &authorizer,
                    &group_id,
                    request.include_authorized_operations,
                )),
                Err(error) => consumer_group_describe_response::DescribedGroup::default()
                    .with_error_code(error.code.code())
                    .with_error_message(ErrorStatus::from(error).message),
            };
            group.with_group_id(group_id)
        });
        ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
    })
}

pub(in crate::api) fn handle_delete_groups(
    context: &mut RequestContext<'_>,
    request: DeleteGroupsRequest,
) -> ResponseBuilder<DeleteGroupsResponse> {
    let pending_groups =
        send_to_each_group(context, request.groups_names, coordinator::delete_group);
    Box::new(|responses, _| {
        let build_deletion_result = |(group_id, response_handle)| {
            DeletableGroupResult::default()
                .with_group_id(group_id)
                .with_error_code(get_error_code(&responses.take_with_error_code(response_handle)))
        };
        DeleteGroupsResponse::default()
            .with_results(pending_groups.into_iter().map(build_deletion_result).collect())
    })
}
