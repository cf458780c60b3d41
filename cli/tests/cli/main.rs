//! End-to-end tests that run the `uringlog` binary as a child process.

/// Polls the expression `$condition` until it is true. On timeout, panics with the location of the
/// call and the source text of the expression.
macro_rules! wait_until {
    ($condition:expr $(,)?) => {
        crate::support::wait_until(stringify!($condition), || $condition)
    };
}

mod client;
mod cluster;
mod commands;
mod directories;
mod divergence;
mod external_clusters;
mod operation;
mod peer_encryption;
mod plan;
mod reports;
mod request_timeouts;
mod security;
mod startup;
mod suites;
mod support;
mod test_cluster;
