//! Read-only views of a classic group: state, subscriptions and DescribeGroups.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use uringlog_wire::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};

use super::{ClassicGroup, ClassicGroupState, MemberMetadata};
use crate::groups::messages::to_str_bytes;

/// Parses the topic list at the start of a consumer protocol subscription of any version.
fn parse_subscription_topics(mut subscription: &[u8]) -> Option<Vec<String>> {
    let _version = subscription.try_get_i16().ok()?;
    let topic_count = subscription.try_get_i32().ok()?;
    let parse_topic = |_| {
        let name_length = subscription.try_get_u16().ok()?;
        String::from_utf8(subscription.split_off(..usize::from(name_length))?.into()).ok()
    };
    (0..topic_count).map(parse_topic).collect()
}

impl<T: Copy> ClassicGroup<T> {
    pub(in crate::groups) fn get_state_name(&self) -> &'static str {
        ["Empty", "PreparingRebalance", "CompletingRebalance", "Stable"][self.state as usize]
    }

    pub(in crate::groups) fn protocol_type(&self) -> &str {
        self.generation.protocol_type.as_deref().unwrap_or_default()
    }

    pub(in crate::groups) fn is_consumer_protocol(&self) -> bool {
        self.protocol_type() == "consumer"
    }

    pub(super) fn get_protocol_metadata(&self, member_metadata: &MemberMetadata) -> Bytes {
        let selected_protocol = member_metadata
            .protocols
            .iter()
            .find(|(name, _)| Some(name) == self.generation.protocol_name.as_ref());
        selected_protocol.map_or(Bytes::new(), |(_, metadata)| metadata.clone())
    }

    pub(in crate::groups) fn get_subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut topic_names = BTreeSet::new();
        for member in self.members.values() {
            let (_, metadata) =
                member.metadata.protocols.first().filter(|_| self.is_consumer_protocol())?;
            topic_names.extend(parse_subscription_topics(metadata)?);
        }
        Some(topic_names)
    }

    pub(in crate::groups) fn describe_group(&self) -> DescribedGroup {
        let is_stable = self.state == ClassicGroupState::Stable;
        let members = self.members.iter().map(|(member_id, member)| {
            let MemberMetadata { instance_id, client, assignment, .. } = &member.metadata;
            let described_member = DescribedGroupMember::default()
                .with_member_id(to_str_bytes(member_id))
                .with_group_instance_id(instance_id.as_deref().map(to_str_bytes))
                .with_client_id(to_str_bytes(&client.id))
                .with_client_host(to_str_bytes(&client.host))
                .with_member_assignment(assignment.clone());
            match is_stable {
                true => described_member
                    .with_member_metadata(self.get_protocol_metadata(&member.metadata)),
                false => described_member,
            }
        });
        DescribedGroup::default()
            .with_group_state(self.get_state_name().into())
            .with_protocol_type(to_str_bytes(self.protocol_type()))
            .with_protocol_data(to_str_bytes(
                self.generation.protocol_name.as_deref().filter(|_| is_stable).unwrap_or_default(),
            ))
            .with_members(members.collect())
    }
}
