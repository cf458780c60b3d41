//! The codec for Produce versions 3 to 13, which neither copies record batches nor allocates per request.

mod client;
mod request;
mod response;

pub use client::{CLIENT_VERSIONS, ProduceRequestWriter, read_response};
pub use request::{PartitionEntry, ProduceRequestView, TopicEntry};
pub use response::{AppendInfo, ProduceResponseWriter, fill_slot};

const FLEXIBLE_MIN_VERSION: i16 = 9;
const TOPIC_IDS_MIN_VERSION: i16 = 13;
const LOG_START_MIN_VERSION: i16 = 5;
const ERROR_MESSAGES_MIN_VERSION: i16 = 8;
