//! Fuzzes recovery: startup, reads, `verify` and `repair` must not panic or hang on a corrupt data
//! directory.

#![no_main]
#![allow(dead_code, reason = "the simulation's modules are shared with other tests")]

#[path = "../../storage/tests/simulation/fuzzing.rs"]
mod fuzzing;
#[path = "../../storage/tests/simulation/model.rs"]
mod model;
#[path = "../../storage/tests/simulation/node.rs"]
mod node;
#[path = "../../storage/tests/simulation/scenario.rs"]
mod scenario;
#[path = "../../storage/tests/simulation/simulation.rs"]
mod simulation;

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzzing::run_fuzz_input(input));
