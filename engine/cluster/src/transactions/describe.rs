//! Builds the responses to DescribeTransactions and ListTransactions.

use std::collections::BTreeSet;

use regex_lite::Regex;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::{
    ListTransactionsRequest, describe_transactions_response, list_transactions_response,
};
use uringlog_wire::protocol::StrBytes;

use super::TxnResponse;
use super::record::{TxnMetadata, TxnState};
use crate::TopicLookup;

/// Kafka's transaction state names. `Dead` and `PrepareEpochFence` are valid in a filter, but no
/// transactional id ever has either state.
const STATE_NAMES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareAbort",
    "PrepareCommit",
    "CompleteAbort",
    "CompleteCommit",
    "Dead",
    "PrepareEpochFence",
];

fn get_state_name(state: TxnState) -> &'static str {
    STATE_NAMES[match state {
        TxnState::Empty => 0,
        TxnState::Ongoing => 1,
        TxnState::Prepare(is_commit) => 2 + usize::from(is_commit),
        TxnState::Complete(is_commit) => 4 + usize::from(is_commit),
    }]
}

pub(super) fn describe_transaction(
    metadata: &TxnMetadata,
    topic_lookup: &dyn TopicLookup,
) -> TxnResponse {
    let topics = metadata.partitions.iter().filter_map(|(topic, indexes)| {
        let topic_name = StrBytes::from_string(topic_lookup.find_name_by_id(topic.0)?.into());
        let topic =
            describe_transactions_response::TopicData::default().with_topic(topic_name.into());
        Some(topic.with_partitions(indexes.iter().map(|index| *index as i32).collect()))
    });
    let description = describe_transactions_response::TransactionState::default()
        .with_transaction_state(get_state_name(metadata.state).into())
        .with_transaction_timeout_ms(metadata.timeout_ms)
        .with_transaction_start_time_ms(metadata.started_at_ms.unwrap_or(-1))
        .with_producer_id(metadata.producer.id.0.into())
        .with_producer_epoch(metadata.producer.epoch);
    TxnResponse::Description(Box::new(description.with_topics(topics.collect())))
}

/// The filter of a ListTransactions request.
#[derive(Debug)]
pub struct TxnFilter {
    state_names: Option<Vec<&'static str>>,
    /// Requested state names that Kafka does not define.
    pub unknown_states: Vec<StrBytes>,
    producer_ids: BTreeSet<i64>,
    duration_filter_ms: i64,
    id_pattern: Option<Regex>,
}

impl TxnFilter {
    /// Builds the filter of `request`. Fails if `transactional_id_pattern` is not a valid regex.
    pub fn new(request: ListTransactionsRequest) -> Result<Self, ResponseError> {
        let pattern = request
            .transactional_id_pattern
            .filter(|pattern| !pattern.is_empty())
            .map(|pattern| crate::pattern::compile_transactional_id_pattern(&pattern));
        let requested_states: BTreeSet<_> = request.state_filters.into_iter().collect();
        let states = STATE_NAMES
            .into_iter()
            .filter(|state| requested_states.contains(&StrBytes::from(*state)));
        Ok(Self {
            state_names: (!requested_states.is_empty()).then(|| states.collect()),
            unknown_states: requested_states
                .into_iter()
                .filter(|state| !STATE_NAMES.contains(&state.as_str()))
                .collect(),
            producer_ids: request
                .producer_id_filters
                .iter()
                .map(|producer_id| producer_id.0)
                .collect(),
            duration_filter_ms: request.duration_filter,
            id_pattern: pattern.transpose().or(Err(ResponseError::InvalidRegularExpression))?,
        })
    }

    pub(super) fn list_transactions<'a>(
        &self,
        transactions: impl Iterator<Item = (&'a str, &'a TxnMetadata)>,
        now_ms: i64,
    ) -> Vec<list_transactions_response::TransactionState> {
        let matching_transactions = transactions.filter(|(id, metadata)| {
            metadata.is_initialized()
                && self
                    .state_names
                    .as_ref()
                    .is_none_or(|states| states.contains(&get_state_name(metadata.state)))
                && (self.producer_ids.is_empty()
                    || self.producer_ids.contains(&metadata.producer.id.0))
                && (self.duration_filter_ms < 0
                    || now_ms - metadata.started_at_ms.unwrap_or(-1) > self.duration_filter_ms)
                && self.id_pattern.as_ref().is_none_or(|pattern| pattern.is_match(id))
        });
        let listings = matching_transactions.map(|(id, metadata)| {
            list_transactions_response::TransactionState::default()
                .with_transactional_id(StrBytes::from_string(id.into()).into())
                .with_producer_id(metadata.producer.id.0.into())
                .with_transaction_state(get_state_name(metadata.state).into())
        });
        listings.collect()
    }
}
