//! The commit, fetch, deletion and expiration of a group's offsets.

use uringlog_storage::raw::ProducerId;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use uringlog_wire::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use uringlog_wire::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use uringlog_wire::messages::offset_fetch_response::{
    OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use uringlog_wire::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
};
use uuid::Uuid;

use super::context::GroupContext;
use super::group::{Group, GroupMembership};
use super::messages::{to_error_code, to_str_bytes};
use super::record::{CommittedOffset, GroupChange};
use crate::TopicLookup;

/// The first version of OffsetCommit and OffsetFetch that identifies topics by id.
const TOPIC_ID_MIN_VERSION: i16 = 10;
const MEMBER_EPOCH_MIN_VERSION: i16 = 9;

/// Returns the name, id and partition count of a topic, looked up by `topic_id` if `version` is at least
/// `TOPIC_ID_MIN_VERSION`, and otherwise by `topic_name`.
fn resolve_topic<'a>(
    topic_lookup: &'a dyn TopicLookup,
    version: i16,
    topic_name: &'a str,
    topic_id: Uuid,
) -> Result<(&'a str, Uuid, u32), ResponseError> {
    let name = if version >= TOPIC_ID_MIN_VERSION {
        topic_lookup.find_name_by_id(topic_id).ok_or(ResponseError::UnknownTopicId)?
    } else {
        topic_name
    };
    topic_lookup
        .find_id_and_partition_count(name)
        .map(|(id, partition_count)| (name, id, partition_count))
        .ok_or(ResponseError::UnknownTopicOrPartition)
}

impl<T: Copy> Group<T> {
    /// Validates the member id and `generation_id_or_member_epoch` of `request`. `partitions`
    /// excludes unknown partitions.
    fn validate_offset_commit(
        &mut self,
        context: &mut GroupContext<'_, T>,
        version: i16,
        is_transactional: bool,
        request: &OffsetCommitRequest,
        partitions: impl Iterator<Item = (Uuid, i32)>,
    ) -> Result<(), ResponseError> {
        let epoch = request.generation_id_or_member_epoch;
        // A transactional commit may omit `member_id` and `group_instance_id`.
        let is_anonymous = request.member_id.is_empty() && request.group_instance_id.is_none();
        if epoch < 0 && (self.is_empty() || (is_transactional && is_anonymous)) {
            return Ok(());
        }
        match &mut self.membership {
            _ if !self.exists && version >= MEMBER_EPOCH_MIN_VERSION => {
                Err(ResponseError::GroupIdNotFound)
            }
            _ if !self.exists => Err(ResponseError::IllegalGeneration),
            GroupMembership::Classic(group) => {
                group.validate_offset_commit(context, request, is_transactional)
            }
            GroupMembership::Consumer(group) => {
                let member =
                    group.members.get(&*request.member_id).ok_or(ResponseError::UnknownMemberId)?;
                match (version >= MEMBER_EPOCH_MIN_VERSION, is_transactional) {
                    (true, _) => member.validate_offset_commit(epoch, partitions),
                    (false, true) => member
                        .validate_offset_commit(epoch, partitions)
                        .or(Err(ResponseError::IllegalGeneration)),
                    (false, false) => Err(ResponseError::UnsupportedVersion),
                }
            }
        }
    }

    pub(super) fn handle_offset_commit(
        &mut self,
        context: &mut GroupContext<'_, T>,
        version: i16,
        request: OffsetCommitRequest,
        producer_id: Option<ProducerId>,
    ) -> OffsetCommitResponse {
        let topics = context.topic_lookup;
        let resolved_topics: Vec<_> = request
            .topics
            .iter()
            .map(|topic| resolve_topic(topics, version, &topic.name, topic.topic_id))
            .collect();
        let existing_partitions =
            request.topics.iter().zip(&resolved_topics).flat_map(|(topic, resolved_topic)| {
                let partition_indexes =
                    topic.partitions.iter().map(|partition| partition.partition_index);
                partition_indexes.filter_map(|index| {
                    resolved_topic
                        .ok()
                        .filter(|(.., partition_count)| (index as u32) < *partition_count)
                        .map(|(_, id, _)| (id, index))
                })
            });
        let validation_result = self.validate_offset_commit(
            context,
            version,
            producer_id.is_some(),
            &request,
            existing_partitions,
        );
        let topic_responses =
            request.topics.iter().zip(&resolved_topics).map(|(topic, resolved_topic)| {
                let partitions = topic.partitions.iter().map(|partition| {
                    let index = partition.partition_index;
                    let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
                    let result = resolved_topic.and_then(|(name, topic_id, partition_count)| {
                        ((index as u32) < partition_count)
                            .then_some(())
                            .ok_or(ResponseError::UnknownTopicOrPartition)
                            .and(validation_result)?;
                        self.exists = true;
                        self.last_commit_at_ms = context.now.unix_ms;
                        if metadata.len() > context.config.offset_metadata_bytes_max {
                            return Err(ResponseError::OffsetMetadataTooLarge);
                        }
                        let offset = partition.committed_offset;
                        let leader_epoch = partition.committed_leader_epoch.max(-1);
                        let committed_offset = CommittedOffset {
                            offset,
                            leader_epoch,
                            metadata: metadata.into(),
                            commit_timestamp_ms: context.now.unix_ms,
                            topic_id,
                        };
                        let change =
                            GroupChange::Offset(name.into(), index, Some(committed_offset));
                        match producer_id {
                            None => self.write_change(context, change),
                            Some(producer_id) => {
                                context.append_record(change.clone());
                                self.apply_transactional_change(producer_id, change);
                            }
                        }
                        Ok(())
                    });
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(index)
                        .with_error_code(to_error_code(&result))
                });
                let topic_response =
                    OffsetCommitResponseTopic::default().with_partitions(partitions.collect());
                topic_response.with_name(topic.name.clone()).with_topic_id(topic.topic_id)
            });
        OffsetCommitResponse::default().with_topics(topic_responses.collect())
    }

    pub(super) fn handle_offset_fetch(
        &self,
        context: &GroupContext<'_, T>,
        version: i16,
        request: OffsetFetchRequestGroup,
        requires_stable_offsets: bool,
    ) -> Result<Vec<OffsetFetchResponseTopics>, ResponseError> {
        if let GroupMembership::Consumer(group) = &self.membership
            && (request.member_id.is_some() || request.member_epoch >= 0)
        {
            let member = request
                .member_id
                .and_then(|id| group.members.get(&*id))
                .ok_or(ResponseError::UnknownMemberId)?;
            (member.epoch == request.member_epoch)
                .then_some(())
                .ok_or(ResponseError::StaleMemberEpoch)?;
        }
        let list_all_topics = || {
            let existing_topics = self.committed_offsets.iter().filter_map(|(name, offsets)| {
                let (id, _) = context.topic_lookup.find_id_and_partition_count(name)?;
                let indexes = offsets
                    .iter()
                    .filter(|(_, committed_offset)| committed_offset.topic_id == id)
                    .map(|(index, _)| *index);
                let topic = OffsetFetchRequestTopics::default()
                    .with_name(to_str_bytes(name).into())
                    .with_topic_id(id);
                Some(topic.with_partition_indexes(indexes.collect()))
                    .filter(|topic| !topic.partition_indexes.is_empty())
            });
            existing_topics.collect()
        };
        let build_topic_response = |topic: OffsetFetchRequestTopics| {
            let resolved_topic =
                resolve_topic(context.topic_lookup, version, &topic.name, topic.topic_id);
            let partitions = topic.partition_indexes.iter().map(|index| {
                let empty_response = OffsetFetchResponsePartitions::default()
                    .with_partition_index(*index)
                    .with_committed_offset(-1);
                let lookup_result = resolved_topic.map(|(name, id, _)| {
                    self.committed_offsets
                        .get(name)?
                        .get(index)
                        .filter(|committed_offset| committed_offset.topic_id == id)
                });
                match lookup_result {
                    _ if requires_stable_offsets
                        && resolved_topic.is_ok_and(|(name, ..)| {
                            self.pending_offsets.contains(name, *index)
                        }) =>
                    {
                        empty_response.with_error_code(ResponseError::UnstableOffsetCommit.code())
                    }
                    Ok(Some(committed_offset)) => empty_response
                        .with_committed_offset(committed_offset.offset)
                        .with_committed_leader_epoch(committed_offset.leader_epoch)
                        .with_metadata(Some(to_str_bytes(&committed_offset.metadata))),
                    Err(error @ ResponseError::UnknownTopicId) => {
                        empty_response.with_error_code(error.code())
                    }
                    _ => empty_response,
                }
            });
            let topic_response =
                OffsetFetchResponseTopics::default().with_partitions(partitions.collect());
            topic_response.with_name(topic.name).with_topic_id(topic.topic_id)
        };
        Ok(request
            .topics
            .unwrap_or_else(list_all_topics)
            .into_iter()
            .map(build_topic_response)
            .collect())
    }

    pub(super) fn handle_offset_delete(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request: OffsetDeleteRequest,
    ) -> Result<OffsetDeleteResponse, ResponseError> {
        self.exists.then_some(()).ok_or(ResponseError::GroupIdNotFound)?;
        if let GroupMembership::Classic(group) = &self.membership
            && !group.is_empty()
            && !group.is_consumer_protocol()
        {
            return Err(ResponseError::NonEmptyGroup);
        }
        let subscribed_topics = self.get_subscribed_topics();
        let topic_responses = request.topics.into_iter().map(|topic| {
            let name = topic.name.as_str();
            let partition_count = context
                .topic_lookup
                .find_id_and_partition_count(&topic.name)
                .map_or(0, |(_, partition_count)| partition_count);
            let partitions = topic.partitions.iter().map(|partition| {
                let index = partition.partition_index;
                let result = match &subscribed_topics {
                    _ if index as u32 >= partition_count => {
                        Err(ResponseError::UnknownTopicOrPartition)
                    }
                    Some(subscribed_topics) if !subscribed_topics.contains(name) => Ok(()),
                    _ => Err(ResponseError::GroupSubscribedToTopic),
                };
                let has_offset = self
                    .committed_offsets
                    .get(name)
                    .is_some_and(|offsets| offsets.contains_key(&index));
                if result.is_ok() && (has_offset || self.pending_offsets.contains(name, index)) {
                    self.write_change(context, GroupChange::Offset(name.into(), index, None));
                }
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(to_error_code(&result))
            });
            OffsetDeleteResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
        Ok(OffsetDeleteResponse::default().with_topics(topic_responses.collect()))
    }

    /// Deletes the offsets that match `should_delete(topic, offset)`, except those with a pending
    /// transactional commit.
    pub(super) fn delete_offsets_where(
        &mut self,
        context: &mut GroupContext<'_, T>,
        should_delete: impl Fn(&str, &CommittedOffset) -> bool,
    ) {
        let all_offsets = self
            .committed_offsets
            .iter()
            .flat_map(|(topic, offsets)| offsets.iter().map(move |offset| (topic, offset)));
        let deleted_offsets = all_offsets.filter(|(topic, (index, committed_offset))| {
            should_delete(topic, committed_offset) && !self.pending_offsets.contains(topic, **index)
        });
        let changes: Vec<_> = deleted_offsets
            .map(|(topic, (index, _))| GroupChange::Offset(topic.clone(), *index, None))
            .collect();
        changes.into_iter().for_each(|change| self.write_change(context, change));
    }

    /// Deletes the offsets of deleted topics, and the offsets of unsubscribed topics that are older
    /// than `offsets_retention`. Then deletes the group if it has no members and no offsets.
    pub(super) fn expire_offsets(&mut self, context: &mut GroupContext<'_, T>) {
        let get_cutoff_ms =
            |age: std::time::Duration| context.now.unix_ms.saturating_sub(age.as_millis() as i64);
        let retention_cutoff_ms = get_cutoff_ms(context.config.offsets_retention);
        let idle_cutoff_ms = get_cutoff_ms(context.config.retention_check_interval);
        let topics = context.topic_lookup;
        let subscribed_topics = self.get_subscribed_topics();
        let empty_since_ms = self.get_empty_since_ms();
        self.delete_offsets_where(context, |topic, committed_offset| {
            let is_topic_unsubscribed = subscribed_topics
                .as_ref()
                .is_some_and(|subscribed_topics| !subscribed_topics.contains(topic));
            topics
                .find_id_and_partition_count(topic)
                .is_none_or(|(id, _)| id != committed_offset.topic_id)
                || (is_topic_unsubscribed
                    && committed_offset.commit_timestamp_ms.max(empty_since_ms.unwrap_or(0))
                        <= retention_cutoff_ms)
        });
        let has_pending_members = match &self.membership {
            GroupMembership::Classic(group) => group.has_pending_members(),
            GroupMembership::Consumer(_) => false,
        };
        if self.exists
            && self.committed_offsets.is_empty()
            && self.pending_offsets.is_empty()
            && empty_since_ms.is_some_and(|empty_at_ms| {
                empty_at_ms.max(self.last_commit_at_ms) <= idle_cutoff_ms
            })
            && !has_pending_members
        {
            self.write_change(context, GroupChange::Group(None));
        }
    }
}
