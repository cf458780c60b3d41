//! Administrative operations on groups of either protocol: list, describe, delete, and remove
//! members.

use uringlog_wire::ResponseError;
use uringlog_wire::messages::leave_group_request::MemberIdentity;
use uringlog_wire::messages::leave_group_response::MemberResponse;
use uringlog_wire::messages::list_groups_response::ListedGroup;
use uringlog_wire::messages::{
    LeaveGroupResponse, ListGroupsRequest, consumer_group_describe_response,
    describe_groups_response,
};
use uringlog_wire::protocol::StrBytes;

use super::GroupError;
use super::context::GroupContext;
use super::group::{Group, GroupMembership};
use super::messages::{to_error_code, to_str_bytes};
use super::record::GroupChange;

pub(super) fn build_listed_group<T: Copy>(
    group_id: &str,
    group: &Group<T>,
    request: &ListGroupsRequest,
) -> Option<ListedGroup> {
    let (group_type, protocol_type, state) = match &group.membership {
        GroupMembership::Classic(group) => {
            ("classic", group.protocol_type(), group.get_state_name())
        }
        GroupMembership::Consumer(group) => ("consumer", "consumer", group.get_state_name()),
    };
    let matches_filter = |filter: &[StrBytes], value: &str| {
        filter.is_empty()
            || filter.iter().any(|filter_value| filter_value.trim().eq_ignore_ascii_case(value))
    };
    (matches_filter(&request.states_filter, state)
        && matches_filter(&request.types_filter, group_type))
    .then(|| {
        let listed_group = ListedGroup::default()
            .with_group_id(to_str_bytes(group_id).into())
            .with_protocol_type(to_str_bytes(protocol_type));
        listed_group.with_group_state(state.into()).with_group_type(group_type.into())
    })
}

fn build_not_found_error<T>(group: &Group<T>, group_id: &str, group_type: &str) -> GroupError {
    let reason =
        if group.exists { format!("is not a {group_type} group") } else { "not found".into() };
    GroupError::new(
        ResponseError::GroupIdNotFound,
        format_args!("Group {group_id:.1000} {reason}."),
    )
}

pub(super) fn handle_describe_groups<T: Copy>(
    group: &Group<T>,
    context: &GroupContext<'_, T>,
) -> Result<describe_groups_response::DescribedGroup, GroupError> {
    match &group.membership {
        GroupMembership::Classic(classic_group) if group.exists => {
            Ok(classic_group.describe_group())
        }
        _ => Err(build_not_found_error(group, context.group_id, "classic")),
    }
}

pub(super) fn handle_consumer_group_describe<T>(
    group: &Group<T>,
    context: &GroupContext<'_, T>,
) -> Result<consumer_group_describe_response::DescribedGroup, GroupError> {
    match &group.membership {
        GroupMembership::Consumer(consumer_group) => {
            Ok(consumer_group.describe_group(context.topic_lookup))
        }
        GroupMembership::Classic(_) => {
            Err(build_not_found_error(group, context.group_id, "consumer"))
        }
    }
}

pub(super) fn handle_delete_groups<T: Copy>(
    group: &mut Group<T>,
    context: &mut GroupContext<'_, T>,
) -> Result<(), ResponseError> {
    group.exists.then_some(()).ok_or(ResponseError::GroupIdNotFound)?;
    group.is_empty().then_some(()).ok_or(ResponseError::NonEmptyGroup)?;
    let tombstones = group
        .pending_offsets
        .keys()
        .map(|(topic, index)| GroupChange::Offset(topic.clone(), index, None));
    Vec::from_iter(tombstones).into_iter().for_each(|change| group.write_change(context, change));
    group.delete_offsets_where(context, |_, _| true);
    group.write_change(context, GroupChange::Group(None));
    Ok(())
}

pub(super) fn handle_leave_group<T: Copy>(
    group: &mut Group<T>,
    context: &mut GroupContext<'_, T>,
    members: Vec<MemberIdentity>,
) -> LeaveGroupResponse {
    let member_responses =
        members.into_iter().map(|MemberIdentity { member_id, group_instance_id, .. }| {
            let result = match &mut group.membership {
                GroupMembership::Classic(group) => {
                    group.handle_member_leave(context, &member_id, group_instance_id.as_deref())
                }
                GroupMembership::Consumer(group) => {
                    group.handle_member_leave(context, &member_id, group_instance_id.as_deref())
                }
            };
            let member_response = MemberResponse::default()
                .with_member_id(member_id)
                .with_group_instance_id(group_instance_id);
            member_response.with_error_code(to_error_code(&result))
        });
    let response = LeaveGroupResponse::default().with_members(member_responses.collect());
    if let GroupMembership::Classic(group) = &mut group.membership
        && response.members.iter().any(|member| member.error_code == 0)
    {
        group.prepare_rebalance(context);
    }
    response
}
