//! Coordinator lookup and producer id allocation, each as one request on a given connection.

use uringlog_wire::messages::{FindCoordinatorRequest, InitProducerIdRequest};
use uringlog_wire::protocol::StrBytes;
use uringlog_wire::{Address, Client};

use crate::error::{Error, check_error_code};

/// The last FindCoordinator version whose request has a single `coordinator_key` field.
const FIND_COORDINATOR_VERSION_MAX: i16 = 3;

/// The `key_type` of a FindCoordinator request.
#[derive(Clone, Copy, Debug)]
pub enum CoordinatorType {
    /// The key is a group id.
    Group = 0,
    /// The key is a transactional id.
    Transaction = 1,
}

/// Returns the address of the coordinator for `coordinator_key`. `client` may be connected to any broker.
pub fn find_coordinator(
    client: &mut Client,
    coordinator_type: CoordinatorType,
    coordinator_key: &str,
) -> Result<Address, Error> {
    let request = FindCoordinatorRequest::default()
        .with_key_type(coordinator_type as i8)
        .with_key(coordinator_key.to_owned().into());
    let response = client.call_with_max_version(&request, FIND_COORDINATOR_VERSION_MAX)?;
    let key_name = match coordinator_type {
        CoordinatorType::Group => "group",
        CoordinatorType::Transaction => "transactional id",
    };
    check_error_code(
        format_args!("{key_name} {coordinator_key}"),
        response.error_code,
        response.error_message.as_deref(),
    )?;
    Ok(Address { host: response.host.to_string(), port: response.port as u16 })
}

/// The result of an InitProducerId request.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

/// Allocates a producer id with InitProducerId. If `transactional_id` is `Some`, `client` must be
/// connected to its transaction coordinator.
pub fn init_producer_id(
    client: &mut Client,
    transactional_id: Option<&str>,
    transaction_timeout_ms: i32,
) -> Result<ProducerIdAndEpoch, Error> {
    let request = InitProducerIdRequest::default()
        .with_transactional_id(transactional_id.map(|id| StrBytes::from(id.to_owned()).into()))
        .with_transaction_timeout_ms(transaction_timeout_ms);
    let response = client.call(&request)?;
    check_error_code("InitProducerId", response.error_code, None)?;
    Ok(ProducerIdAndEpoch { id: response.producer_id.0, epoch: response.producer_epoch })
}
