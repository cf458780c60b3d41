//! ConsumerGroupHeartbeat, with which a member joins, reports its subscription and owned
//! partitions, and leaves.

use std::collections::HashSet;
use std::time::Duration;

use uringlog_wire::ResponseError::{self, InvalidRequest};
use uringlog_wire::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use uringlog_wire::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::describe::group_partitions_by_topic;
use super::{ConsumerGroup, ConsumerMember, LEAVE_GROUP_STATIC_MEMBER_EPOCH};
use crate::access::Authorizer;
use crate::encoding::NAME_BYTES_MAX;
use crate::groups::assignor::{Assignor, TopicIdPartition};
use crate::groups::context::GroupContext;
use crate::groups::group::Group;
use crate::groups::messages::{to_owned_string, to_str_bytes};
use crate::groups::{ClientInfo, GroupError};

const JOIN_GROUP_MEMBER_EPOCH: i32 = 0;
const LEAVE_GROUP_MEMBER_EPOCH: i32 = -1;
/// The heartbeat interval of a member that is waiting for a partition assignment or revoking a
/// partition.
const RECONCILING_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

fn validate_request(
    group_id: &str,
    version: i16,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<(), GroupError> {
    let is_blank = |text: Option<&str>| text.is_some_and(|text| text.trim().is_empty());
    let member_epoch = request.member_epoch;
    let instance_id = request.instance_id.as_deref();
    let has_subscription =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let validation_rules = [
        (
            (version > 0 || member_epoch != JOIN_GROUP_MEMBER_EPOCH)
                && request.member_id.trim().is_empty(),
            "member_id must not be empty",
        ),
        (request.member_id.len() > NAME_BYTES_MAX, "member_id must be at most 32767 bytes"),
        (group_id.trim().is_empty(), "group_id must not be empty"),
        (
            is_blank(instance_id) || is_blank(request.rack_id.as_deref()),
            "instance_id and rack_id must be null or non-empty",
        ),
        (
            member_epoch == JOIN_GROUP_MEMBER_EPOCH && request.rebalance_timeout_ms == -1,
            "rebalance_timeout_ms is required when member_epoch is 0",
        ),
        (
            member_epoch == JOIN_GROUP_MEMBER_EPOCH
                && request
                    .topic_partitions
                    .as_ref()
                    .is_none_or(|owned_partitions| !owned_partitions.is_empty()),
            "topic_partitions must be an empty list when member_epoch is 0",
        ),
        (
            member_epoch == JOIN_GROUP_MEMBER_EPOCH && !has_subscription,
            "subscribed_topic_names or subscribed_topic_regex is required when member_epoch is 0",
        ),
        (
            member_epoch == LEAVE_GROUP_STATIC_MEMBER_EPOCH && instance_id.is_none(),
            "instance_id is required when member_epoch is -2",
        ),
        (member_epoch < LEAVE_GROUP_STATIC_MEMBER_EPOCH, "member_epoch must be at least -2"),
    ];
    if let Some((_, message)) = validation_rules.into_iter().find(|(is_violated, _)| *is_violated) {
        return Err(GroupError::new(InvalidRequest, message));
    } else if let Some(name) = request.server_assignor.as_deref()
        && Assignor::from_name(name).is_none()
    {
        return Err(GroupError::new(
            ResponseError::UnsupportedAssignor,
            format_args!("server_assignor '{name:.100}' is not one of: uniform, range"),
        ));
    }
    let compile_result = request
        .subscribed_topic_regex
        .as_deref()
        .map(crate::pattern::compile_topic_pattern)
        .transpose();
    compile_result.map(drop).map_err(|error| {
        GroupError::new(ResponseError::InvalidRegularExpression, format_args!("{error:.1000}"))
    })
}

pub(in crate::groups) fn handle_consumer_group_heartbeat<T: Copy>(
    group: &mut Group<T>,
    context: &mut GroupContext<'_, T>,
    client: ClientInfo,
    version: i16,
    request: &ConsumerGroupHeartbeatRequest,
    authorizer: Authorizer,
) -> Result<ConsumerGroupHeartbeatResponse, GroupError> {
    validate_request(context.group_id, version, request)?;
    let group_exists = group.exists;
    let group = group
        .get_consumer_group(request.member_epoch == JOIN_GROUP_MEMBER_EPOCH)
        .ok_or_else(|| {
            let reason = if group_exists {
                "is a classic group; stop its members before changing its protocol"
            } else {
                "not found"
            };
            GroupError::new(
                ResponseError::GroupIdNotFound,
                format_args!("Consumer group {:.1000} {reason}.", context.group_id),
            )
        })?;
    let member_id = if request.member_id.is_empty() {
        context.generate_uuid().to_string()
    } else {
        request.member_id.to_string()
    };
    let response =
        ConsumerGroupHeartbeatResponse::default().with_member_id(Some(to_str_bytes(&member_id)));
    if let epoch @ (LEAVE_GROUP_MEMBER_EPOCH | LEAVE_GROUP_STATIC_MEMBER_EPOCH) =
        request.member_epoch
    {
        let member = group.find_member(&member_id, request.instance_id.as_deref())?.clone();
        if epoch == LEAVE_GROUP_STATIC_MEMBER_EPOCH {
            group.write_member_record(
                context,
                &member_id,
                Some(ConsumerMember { epoch, revoking_partitions: Default::default(), ..member }),
            );
            group.renew_session(context, &member_id);
        } else {
            group.remove_member(context, &member_id);
        }
        return Ok(response.with_member_epoch(epoch));
    }
    group.process_member_heartbeat(context, &member_id, client, authorizer, request, response)
}

impl ConsumerGroup {
    /// Returns a copy of the member `member_id`, or a new member if `request` has
    /// `JOIN_GROUP_MEMBER_EPOCH` and matches no existing member.
    fn get_or_create_member<T>(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        request: &ConsumerGroupHeartbeatRequest,
        owned_partitions: Option<&HashSet<TopicIdPartition>>,
    ) -> Result<ConsumerMember, ResponseError> {
        let epoch = request.member_epoch;
        let instance_id = request.instance_id.as_deref();
        if epoch != JOIN_GROUP_MEMBER_EPOCH {
            let member = self.find_member(member_id, instance_id)?;
            // `member.previous_epoch` is accepted if `owned_partitions` is a subset of
            // `assigned_partitions`, since the last heartbeat response may have been lost.
            let is_response_lost = epoch == member.previous_epoch
                && member.epoch != LEAVE_GROUP_STATIC_MEMBER_EPOCH
                && owned_partitions.is_some_and(|owned_partitions| {
                    owned_partitions
                        .iter()
                        .all(|partition| member.assigned_partitions.contains_key(partition))
                });
            return (epoch == member.epoch || is_response_lost)
                .then(|| member.clone())
                .ok_or(ResponseError::FencedMemberEpoch);
        }
        match instance_id
            .and_then(|instance_id| self.static_member_ids.get(instance_id))
            .cloned()
            .filter(|old_member_id| old_member_id != member_id)
        {
            Some(old_member_id)
                if self.members[&old_member_id].epoch != LEAVE_GROUP_STATIC_MEMBER_EPOCH
                    || self.members.contains_key(member_id) =>
            {
                Err(ResponseError::UnreleasedInstanceId)
            }
            Some(old_member_id) => {
                let member = ConsumerMember {
                    epoch: JOIN_GROUP_MEMBER_EPOCH,
                    previous_epoch: JOIN_GROUP_MEMBER_EPOCH,
                    ..self.members[&old_member_id].clone()
                };
                self.write_member_record(context, &old_member_id, None);
                self.write_member_record(context, member_id, Some(member.clone()));
                self.target_assignment.iter_mut().for_each(|target_assignment| {
                    target_assignment.transfer_assignment(&old_member_id, member_id)
                });
                Ok(member)
            }
            None if self.members.contains_key(member_id) => Ok(ConsumerMember {
                epoch: self.members[member_id].epoch.max(JOIN_GROUP_MEMBER_EPOCH),
                ..self.members[member_id].clone()
            }),
            None if self.members.len() >= context.config.consumer_member_count_max => {
                Err(ResponseError::GroupMaxSizeReached)
            }
            None => Ok(ConsumerMember::default()),
        }
    }

    fn process_member_heartbeat<T>(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        client: ClientInfo,
        authorizer: Authorizer,
        request: &ConsumerGroupHeartbeatRequest,
        mut response: ConsumerGroupHeartbeatResponse,
    ) -> Result<ConsumerGroupHeartbeatResponse, GroupError> {
        let owned_partitions: Option<HashSet<_>> =
            request.topic_partitions.as_ref().map(|topics| {
                topics
                    .iter()
                    .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index)))
                    .collect()
            });
        let mut member = ConsumerMember {
            client,
            ..self.get_or_create_member(context, member_id, request, owned_partitions.as_ref())?
        };
        update_member(&mut member, request);
        if self
            .members
            .get(member_id)
            .is_none_or(|previous_member| previous_member.subscription != member.subscription)
        {
            self.bump_epoch(context);
            self.write_member_record(context, member_id, Some(member.clone()));
        }
        self.update_authorizer(context, member_id, authorizer);
        self.update_target_assignment(context);
        let is_reconciled = self.reconcile_assignment(
            member_id,
            &mut member,
            owned_partitions.as_ref(),
            request.member_epoch == JOIN_GROUP_MEMBER_EPOCH,
        );
        // The assignment is resent until `owned_partitions` equals `member.assigned_partitions`.
        let matches_assignment = owned_partitions.is_none_or(|owned_partitions| {
            owned_partitions.len() == member.assigned_partitions.len()
                && owned_partitions
                    .iter()
                    .all(|partition| member.assigned_partitions.contains_key(partition))
        });
        let is_full_request =
            request.rebalance_timeout_ms != -1 && request.topic_partitions.is_some();
        if is_full_request
            || !matches_assignment
            || !member.revoking_partitions.is_empty()
            || !self.members[member_id]
                .assigned_partitions
                .keys()
                .eq(member.assigned_partitions.keys())
        {
            let topics = group_partitions_by_topic(member.assigned_partitions.keys()).map(
                |(topic_id, partitions)| {
                    TopicPartitions::default().with_topic_id(topic_id).with_partitions(partitions)
                },
            );
            response.assignment =
                Some(Assignment::default().with_topic_partitions(topics.collect()));
        }
        let default_interval = context.config.consumer_heartbeat_interval;
        let epoch = member.epoch;
        if member.revoking_partitions != self.members[member_id].revoking_partitions {
            self.member_deadlines.remove(member_id);
        }
        self.write_member_record(context, member_id, Some(member));
        self.renew_session(context, member_id);
        let heartbeat_interval = if is_reconciled {
            default_interval
        } else {
            default_interval.min(RECONCILING_HEARTBEAT_INTERVAL)
        };
        Ok(response
            .with_member_epoch(epoch)
            .with_heartbeat_interval_ms(heartbeat_interval.as_millis() as i32))
    }
}

/// Copies the non-null fields of `request` to `member`. A null field leaves the value in `member`
/// unchanged.
fn update_member(member: &mut ConsumerMember, request: &ConsumerGroupHeartbeatRequest) {
    member.instance_id = to_owned_string(&request.instance_id).or(member.instance_id.take());
    member.rack = to_owned_string(&request.rack_id).or(member.rack.take());
    if request.rebalance_timeout_ms != -1 {
        member.rebalance_timeout_ms = request.rebalance_timeout_ms;
    }
    let subscription = &mut member.subscription;
    if let Some(names) = &request.subscribed_topic_names {
        subscription.topic_names = names.iter().map(|name| name.to_string()).collect();
    }
    if let Some(regex) = to_owned_string(&request.subscribed_topic_regex) {
        subscription.regex = Some(regex).filter(|regex| !regex.is_empty());
    }
    subscription.assignor =
        request.server_assignor.as_deref().and_then(Assignor::from_name).or(subscription.assignor);
}
