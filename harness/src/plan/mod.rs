//! Capacity planning.
//!
//! A [`CostModel`] is fitted to calibration runs. Applying it to a [`PlanInput`] yields a
//! [`CapacityPlan`]. [`validation`] generates a suite for one node's load in the plan, and
//! compares the measured results with the predictions.

mod calibration;
mod capacity_plan;
mod infeasibility;
mod input;
mod load_profile;
mod metrics;
mod model;
mod page;
mod replication;
mod sizing;
pub mod validation;

pub use capacity_plan::CapacityPlan;
pub use input::PlanInput;
pub use model::CostModel;
