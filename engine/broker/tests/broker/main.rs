//! End-to-end tests of the broker, through the Kafka protocol over loopback.
//!
//! The tests under `kafka::` check behaviour that is shared with Apache Kafka. With
//! `URINGLOG_TEST_KAFKA=HOST:PORT` they run against that broker instead: see `scripts/conformance`.

/// Polls the expression `$condition` until it is true. On timeout, panics with the location of the
/// call and the source text of the expression.
macro_rules! wait_until {
    ($condition:expr $(,)?) => {
        crate::support::wait_until(stringify!($condition), || $condition)
    };
}

/// Defines two tests for each listed function: `auto` with `io.backend=auto` and partitions that
/// migrate continually, and `plain` with `io.backend=plain` and static placement. Broker settings may follow the function's name. A test function that is not
/// listed triggers the `dead_code` lint, which fails CI.
macro_rules! on_both_backends {
    ($($name:ident $(: [$($setting:expr),*])?,)*) => {$(
        mod $name {
            fn run_test(backend: &str, placement: &str) {
                let settings = [("io.backend", backend), ("reactor.placement", placement), $($($setting),*)?];
                super::$name(&mut crate::support::TestNode::start(&settings));
            }

            #[test]
            fn auto() {
                run_test("auto", "random");
            }

            #[test]
            fn plain() {
                run_test("plain", "static");
            }
        }
    )*};
}

mod administration;
mod connections;
mod corruption;
mod differential;
mod embedded;
mod engine;
mod groups;
mod kafka {
    mod fetch;
    mod fetch_sessions;
    mod groups;
    mod offsets;
    mod produce;
    mod records;
    mod topics;
    mod transactions;
}
mod limits;
mod metrics;
mod placement;
mod requests;
mod retention;
mod security;
mod settings;
mod support;
mod transactions;
mod txn_producer;
