//! The Kafka wire protocol: framing, message codecs, TLS and SASL.
//!
//! Messages use the `kafka-protocol` crate, except for Produce and Fetch, which carry records. Produce is decoded and
//! encoded without copying, and a Fetch response is encoded as buffers and file slices.

mod address;
mod client;
pub mod fetch;
mod fields;
mod frames;
mod message;
pub mod produce;
pub mod security;
mod stream;

pub use address::Address;
pub use client::{Client, ClientError};
pub use fields::{ARRAY_LENGTH_MAX, LENGTH_BYTES, ProtocolError, TopicRef};
pub use frames::FrameBuffer;
pub use kafka_protocol::error::ResponseError;
pub use kafka_protocol::{messages, protocol};
pub use message::{
    Header, decode_request, decode_response, encode_request, encode_response, format_cluster_id,
    to_str_bytes,
};
pub use stream::Stream;
