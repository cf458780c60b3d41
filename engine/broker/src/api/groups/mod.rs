//! The consumer group APIs. Each handler forwards its request to the group coordinator, and converts the
//! result to the response format of the request's version.

pub(super) mod admin;
pub(super) mod members;
pub(super) mod offsets;
