//! CRC-32C, for record batches, journal commits and metadata files.

use crc_fast::{CrcAlgorithm, Digest};

#[inline]
pub(crate) fn compute_crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Returns the checksum of a prefix followed by `bytes`, where `checksum` is that of the prefix.
pub(crate) fn extend_crc32c(checksum: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!checksum));
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    #[test]
    fn checksum_matches_reference_implementation_for_any_split() {
        let mut rng = fastrand::Rng::with_seed(1);
        for input_length in (0..600).chain([4096, 70_001]) {
            let bytes: Vec<_> = std::iter::repeat_with(|| rng.u8(..)).take(input_length).collect();
            let (prefix, suffix) = bytes.split_at(rng.usize(..=input_length));
            assert_eq!(
                [
                    super::compute_crc32c(&bytes),
                    super::extend_crc32c(super::compute_crc32c(prefix), suffix)
                ],
                [crc32c::crc32c(&bytes); 2]
            );
        }
    }
}
