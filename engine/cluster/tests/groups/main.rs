//! Simulates a group coordinator in virtual time, with members that join, stall and crash, and with
//! lost responses.
//!
//! `URINGLOG_SEEDS=0..1000` overrides the default seed range.

mod classic;
mod consumer;
mod offsets;
mod simulation;
