//! Filters the batches of aborted transactions out of a Fetch response, as a client does.

use std::collections::BTreeSet;

use kafka_protocol::messages::fetch_response::AbortedTransaction;

/// Identifies the aborted batches of one partition in a Fetch response, for a `read_committed` client.
pub struct AbortFilter {
    /// The aborted transactions that start after the last checked batch, in descending order of first offset.
    pending_transactions: Vec<AbortedTransaction>,
    aborted_producer_ids: BTreeSet<i64>,
}

impl AbortFilter {
    /// Creates a filter from the partition's `aborted_transactions` field.
    pub fn new(mut aborted_transactions: Vec<AbortedTransaction>) -> Self {
        aborted_transactions
            .sort_unstable_by_key(|transaction| std::cmp::Reverse(transaction.first_offset));
        Self { pending_transactions: aborted_transactions, aborted_producer_ids: BTreeSet::new() }
    }

    /// Returns whether the transactional batch of `producer_id` that ends at `last_offset` is aborted. The caller must
    /// pass every transactional batch, in offset order.
    ///
    /// As in Kafka's clients, an aborted transaction extends to its producer's next abort marker.
    pub fn is_aborted(
        &mut self,
        producer_id: i64,
        last_offset: i64,
        is_abort_marker: bool,
    ) -> bool {
        while let Some(started_transaction) =
            self.pending_transactions.pop_if(|transaction| transaction.first_offset <= last_offset)
        {
            self.aborted_producer_ids.insert(started_transaction.producer_id.0);
        }
        if is_abort_marker {
            self.aborted_producer_ids.remove(&producer_id)
        } else {
            self.aborted_producer_ids.contains(&producer_id)
        }
    }
}
