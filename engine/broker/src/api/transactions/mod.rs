//! The transaction APIs. Each handler forwards its request to a coordinator or a partition's verification
//! guard, and converts the result to the response format of the request's version.

pub(super) mod admin;
pub(super) mod offsets;
pub(super) mod producers;

use uringlog_cluster::transactions::ProducerIdAndEpoch;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::{ResponseError, messages};

fn build_producer_id_and_epoch(id: messages::ProducerId, epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { id: ProducerId(id.0), epoch }
}

/// Returns the `error_code` field for `result`. PRODUCER_FENCED becomes INVALID_PRODUCER_EPOCH if
/// `supports_producer_fenced` is false.
fn get_txn_error_code<T>(result: &Result<T, ResponseError>, supports_producer_fenced: bool) -> i16 {
    match result {
        Ok(_) => 0,
        Err(ResponseError::ProducerFenced) if !supports_producer_fenced => {
            ResponseError::InvalidProducerEpoch.code()
        }
        Err(error) => error.code(),
    }
}
