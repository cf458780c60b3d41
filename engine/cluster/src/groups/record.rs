//! The records of the offsets topic. A key starts with its type, and a null value is a tombstone.
//!
//! Committed offsets use Kafka's format, so that lag monitors can read them. The other records use
//! key types that Kafka does not use and postcard values, so the order and types of their fields
//! are part of the on-disk format.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{classic, consumer};
use crate::encoding::{
    RecordDecodeError, append_postcard, decode_value, encode_value, put_string, take_string,
};

const OFFSET_KEY_TYPE: i16 = 1;
const GROUP_KEY_TYPE: i16 = 1000;
const MEMBER_KEY_TYPE: i16 = 1001;
const OFFSET_VALUE_VERSION: i16 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CommittedOffset {
    pub(super) offset: i64,
    pub(super) leader_epoch: i32,
    pub(super) metadata: String,
    pub(super) commit_timestamp_ms: i64,
    /// The id of the topic at commit time, so that the offset does not apply to a recreated topic
    /// of the same name.
    pub(super) topic_id: Uuid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum GroupMetadataValue {
    Classic(classic::ClassicGroupRecord),
    Consumer(consumer::ConsumerGroupRecord),
}

#[derive(Clone, Debug)]
pub(super) enum GroupChange {
    Offset(String, i32, Option<CommittedOffset>),
    Group(Option<GroupMetadataValue>),
    /// A member of a KIP-848 group, by member id.
    Member(String, Option<Box<consumer::ConsumerMember>>),
}

/// A record of the offsets topic: one state change of one group.
#[derive(Clone, Debug)]
pub struct GroupRecord {
    pub(super) group_id: String,
    pub(super) change: GroupChange,
}

/// The tagged-fields header: one field, with tag 0 and a length of 16 bytes.
const TOPIC_ID_TAG: [u8; 3] = [1, 0, 16];

impl CommittedOffset {
    fn encode(&self) -> Vec<u8> {
        let mut value = Vec::with_capacity(48 + self.metadata.len());
        value.put_i16(OFFSET_VALUE_VERSION);
        value.put_i64(self.offset);
        value.put_i32(self.leader_epoch);
        value = append_postcard(value, &(self.metadata.len() as u32 + 1));
        value.put_slice(self.metadata.as_bytes());
        value.put_i64(self.commit_timestamp_ms);
        value.put_slice(&TOPIC_ID_TAG);
        value.put_slice(self.topic_id.as_bytes());
        value
    }

    fn decode(value: &[u8]) -> Option<Self> {
        let mut value = value.strip_prefix(&OFFSET_VALUE_VERSION.to_be_bytes())?;
        let offset = value.try_get_i64().ok()?;
        let leader_epoch = value.try_get_i32().ok()?;
        let (length, mut value) = postcard::take_from_bytes::<u32>(value).ok()?;
        let metadata =
            String::from_utf8(value.split_off(..length.checked_sub(1)? as usize)?.into()).ok()?;
        let commit_timestamp_ms = value.try_get_i64().ok()?;
        let topic_id = Uuid::from_slice(value.strip_prefix(&TOPIC_ID_TAG)?).ok()?;
        Some(Self { offset, leader_epoch, metadata, commit_timestamp_ms, topic_id })
    }
}

impl GroupRecord {
    /// Returns the record's key and value.
    pub fn encode(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        let mut key = Vec::with_capacity(64);
        key.put_i16(match self.change {
            GroupChange::Offset(..) => OFFSET_KEY_TYPE,
            GroupChange::Group(_) => GROUP_KEY_TYPE,
            GroupChange::Member(..) => MEMBER_KEY_TYPE,
        });
        put_string(&mut key, &self.group_id);
        let value = match &self.change {
            GroupChange::Offset(topic, partition, committed_offset) => {
                put_string(&mut key, topic);
                key.put_i32(*partition);
                committed_offset.as_ref().map(CommittedOffset::encode)
            }
            GroupChange::Group(group) => group.as_ref().map(encode_value),
            GroupChange::Member(member_id, member) => {
                put_string(&mut key, member_id);
                member.as_ref().map(encode_value)
            }
        };
        (key, value)
    }

    /// Decodes a record from its `key` and `value`.
    pub fn decode(mut key: &[u8], value: Option<&[u8]>) -> Result<Self, RecordDecodeError> {
        let mut parse_record = || {
            let key_type = key.try_get_i16().ok()?;
            let group_id = take_string(&mut key)?;
            let change = match key_type {
                OFFSET_KEY_TYPE => {
                    let committed_offset = value
                        .map_or(Some(None), |value| CommittedOffset::decode(value).map(Some))?;
                    GroupChange::Offset(
                        take_string(&mut key)?,
                        key.try_get_i32().ok()?,
                        committed_offset,
                    )
                }
                GROUP_KEY_TYPE => GroupChange::Group(decode_value(value)?),
                MEMBER_KEY_TYPE => {
                    GroupChange::Member(take_string(&mut key)?, decode_value(value)?)
                }
                _ => return None,
            };
            Some(Self { group_id, change })
        };
        parse_record().ok_or(RecordDecodeError)
    }
}
