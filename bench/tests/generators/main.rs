//! Tests of the load generator's producers and consumers.

mod delivery;
mod support;
mod traffic;
