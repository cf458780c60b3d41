//! The map from each record key to its last offset, which a compaction pass builds.
//!
//! A key is stored as a 96-bit hash with a secret seed, so no producer can force a collision. The map
//! is split into `TABLE_COUNT` hash tables, so its memory follows the number of keys, and no
//! resize blocks the event loop for more than a millisecond.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use foldhash::fast::FixedState;

use crate::ids::Offset;

/// One byte of a key's hash selects its table.
const TABLE_COUNT: usize = 256;
/// The size of a table's bucket: 11 bytes of the hash, a 4-byte relative offset and a control byte.
const BUCKET_BYTES: usize = 16;
const BUFFER_BYTES_MIN: usize = 16 << 20;

/// Returns the number of keys that a compaction pass can map in `buffer_bytes` of memory. A value
/// below 16 MiB counts as 16 MiB.
pub fn compute_compaction_key_count(buffer_bytes: usize) -> usize {
    // A table has a power of two of buckets, and grows when 7/8 are used. The margin allows for
    // the variance of the table sizes.
    let bucket_count = 1 << (buffer_bytes.max(BUFFER_BYTES_MIN) / BUCKET_BYTES).ilog2();
    bucket_count / 6 * 5
}

pub(super) struct OffsetMap {
    hashers: [RandomState; 2],
    /// The offset that the stored offsets are relative to.
    base_offset: Offset,
    tables: Vec<HashMap<[u8; 11], [u8; 4], FixedState>>,
    key_count: usize,
}

impl OffsetMap {
    pub(super) fn new() -> Self {
        Self {
            hashers: Default::default(),
            base_offset: Offset(0),
            tables: vec![HashMap::default(); TABLE_COUNT],
            key_count: 0,
        }
    }

    /// Returns the index of the table for `key`, and its key in that table.
    fn hash_key(&self, key: &[u8]) -> (usize, [u8; 11]) {
        let [high_bits, low_bits] =
            self.hashers.each_ref().map(|hasher| u128::from(hasher.hash_one(key)));
        let [table_index, table_key @ .., _, _, _, _] = (high_bits << 64 | low_bits).to_le_bytes();
        (table_index.into(), table_key)
    }

    /// Returns whether the map can add `record_count` keys, with offsets below `end_offset`, and have
    /// at most `key_count_max` keys. An empty map accepts any batch.
    pub(super) fn has_capacity(
        &self,
        record_count: usize,
        end_offset: Offset,
        key_count_max: usize,
    ) -> bool {
        self.key_count == 0
            || (self.key_count + record_count <= key_count_max
                && end_offset.0 - self.base_offset.0 <= u32::MAX.into())
    }

    /// Sets the last offset of `key`. Offsets must be inserted in ascending order.
    pub(super) fn insert(&mut self, key: &[u8], offset: Offset) {
        if self.key_count == 0 {
            self.base_offset = offset;
        }
        let (table_index, table_key) = self.hash_key(key);
        let relative_offset = (offset.0 - self.base_offset.0) as u32;
        self.key_count += usize::from(
            self.tables[table_index].insert(table_key, relative_offset.to_le_bytes()).is_none(),
        );
    }

    pub(super) fn get_last_offset(&self, key: &[u8]) -> Option<Offset> {
        let (table_index, table_key) = self.hash_key(key);
        let relative_offset = u32::from_le_bytes(*self.tables[table_index].get(&table_key)?);
        Some(Offset(self.base_offset.0 + i64::from(relative_offset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_map_stays_within_its_buffer_size() {
        let key_count = compute_compaction_key_count(BUFFER_BYTES_MIN);
        let mut offset_map = OffsetMap::new();
        let first_offset = 1_i64 << 40;
        let allocations = allocation_counter::measure(|| {
            for offset in first_offset..first_offset + key_count as i64 {
                assert!(offset_map.has_capacity(1, Offset(offset + 1), key_count));
                offset_map.insert(&offset.to_le_bytes(), Offset(offset));
            }
        });
        assert!(allocations.bytes_max < BUFFER_BYTES_MIN as u64 * 21 / 20, "{allocations:?}");
        assert!(!offset_map.has_capacity(
            1,
            Offset(first_offset + key_count as i64 + 1),
            key_count
        ));
        let offset = first_offset + 12_345;
        assert_eq!(offset_map.get_last_offset(&offset.to_le_bytes()), Some(Offset(offset)));
        assert_eq!(offset_map.get_last_offset(b"absent"), None);
    }

    #[test]
    fn offset_beyond_the_relative_range_is_not_accepted() {
        let mut offset_map = OffsetMap::new();
        offset_map.insert(b"key", Offset(10));
        assert!(offset_map.has_capacity(1, Offset(10 + i64::from(u32::MAX)), 100));
        assert!(!offset_map.has_capacity(1, Offset(11 + i64::from(u32::MAX)), 100));
    }
}
