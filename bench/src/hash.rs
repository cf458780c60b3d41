//! The hash from which a record's random properties are derived, so that a consumer can derive them
//! again.

pub(crate) const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Returns a uniformly distributed hash of `seed` and `index`.
#[inline]
pub(crate) fn compute_hash(seed: u64, index: u64) -> u64 {
    fastrand::Rng::with_seed(seed ^ index.wrapping_mul(HASH_MULTIPLIER)).u64(..)
}
