//! A simulated file: its cached bytes, its durable bytes and its dirty sectors.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;

use super::CrashKind;

/// The simulated sector size. The value is below a real sector's 512 bytes, so that a write shorter
/// than 512 bytes can also be torn at a sector boundary.
const SECTOR_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct SimulatedFile {
    cached_bytes: Vec<u8>,
    durable_bytes: Vec<u8>,
    /// The index of each dirty sector, mapped to the `change_count` of its last change.
    dirty_sectors: BTreeMap<usize, u64>,
    change_count: u64,
    /// The highest `change_count` that a sync has covered.
    synced_change_count: u64,
}

/// A file's length and dirty sectors when a sync was submitted, which the sync makes durable.
pub(super) struct FlushSnapshot {
    change_count: u64,
    length: usize,
    sectors: Vec<(usize, Vec<u8>)>,
}

fn get_sector_range(sector_index: usize, length: usize) -> Range<usize> {
    (sector_index * SECTOR_BYTES).min(length)..((sector_index + 1) * SECTOR_BYTES).min(length)
}

impl SimulatedFile {
    pub(super) fn from_durable_bytes(bytes: Vec<u8>) -> Self {
        Self { cached_bytes: bytes.clone(), durable_bytes: bytes, ..Self::default() }
    }

    pub(super) fn len(&self) -> u64 {
        self.cached_bytes.len() as u64
    }

    pub(super) fn read(&self, position: u64, length: usize) -> &[u8] {
        let remaining_bytes = self.cached_bytes.get(position as usize..).unwrap_or_default();
        &remaining_bytes[..length.min(remaining_bytes.len())]
    }

    /// Reads like `O_DIRECT`: clean sectors come from `durable_bytes`, regardless of the cache.
    pub(super) fn read_direct(&self, position: u64, length: usize) -> Vec<u8> {
        let cached_bytes = self.read(position, length).iter().zip(position as usize..);
        let read_byte = |(&byte, index): (&u8, usize)| match self.durable_bytes.get(index) {
            Some(&durable_byte) if !self.dirty_sectors.contains_key(&(index / SECTOR_BYTES)) => {
                durable_byte
            }
            _ => byte,
        };
        cached_bytes.map(read_byte).collect()
    }

    pub(super) fn corrupt_durable_byte(&mut self, position: usize) {
        self.durable_bytes[position] ^= 1;
    }

    pub(super) fn write(&mut self, position: u64, bytes: &[u8]) {
        let range = position as usize..position as usize + bytes.len();
        if !bytes.is_empty() {
            self.set_length(self.len().max(range.end as u64));
            self.cached_bytes[range.clone()].copy_from_slice(bytes);
            self.mark_dirty(range);
        }
    }

    pub(super) fn set_length(&mut self, length: u64) {
        let old_length = self.cached_bytes.len();
        let new_length = length as usize;
        self.cached_bytes.resize(new_length, 0);
        self.mark_dirty(old_length.min(new_length)..old_length.max(new_length));
    }

    fn mark_dirty(&mut self, range: Range<usize>) {
        self.change_count += 1;
        if !range.is_empty() {
            let sectors = range.start / SECTOR_BYTES..range.end.div_ceil(SECTOR_BYTES);
            self.dirty_sectors
                .extend(sectors.map(|sector_index| (sector_index, self.change_count)));
        }
    }

    pub(super) fn snapshot_dirty_sectors(&self) -> FlushSnapshot {
        let copy_sector = |&sector_index| {
            (
                sector_index,
                self.cached_bytes[get_sector_range(sector_index, self.cached_bytes.len())].to_vec(),
            )
        };
        FlushSnapshot {
            change_count: self.change_count,
            length: self.cached_bytes.len(),
            sectors: self.dirty_sectors.keys().map(copy_sector).collect(),
        }
    }

    /// Writes `snapshot` to `durable_bytes`. If `failure_rng` is `Some`, simulates a failed sync:
    /// each sector is skipped with probability 0.5, but is still marked clean.
    pub(super) fn sync(&mut self, snapshot: FlushSnapshot, mut failure_rng: Option<&mut Rng>) {
        if snapshot.change_count <= self.synced_change_count {
            return;
        }
        self.synced_change_count = snapshot.change_count;
        self.durable_bytes.resize(snapshot.length, 0);
        for (sector_index, bytes) in snapshot.sectors {
            if failure_rng.as_mut().is_none_or(|rng| rng.bool()) {
                self.durable_bytes[get_sector_range(sector_index, snapshot.length)]
                    .copy_from_slice(&bytes);
            }
        }
        self.dirty_sectors.retain(|_, change_number| *change_number > snapshot.change_count);
    }

    pub(super) fn simulate_crash(&mut self, crash_kind: CrashKind, rng: &mut Rng) {
        match crash_kind {
            CrashKind::Process if rng.u8(..4) == 0 => self.evict_clean_sectors(),
            CrashKind::Process => {}
            CrashKind::PowerLoss => *self = Self::from_durable_bytes(self.simulate_power_loss(rng)),
        }
    }

    fn evict_clean_sectors(&mut self) {
        let length = self.cached_bytes.len().min(self.durable_bytes.len());
        for sector_index in (0..length.div_ceil(SECTOR_BYTES))
            .filter(|sector_index| !self.dirty_sectors.contains_key(sector_index))
        {
            self.cached_bytes[get_sector_range(sector_index, length)]
                .copy_from_slice(&self.durable_bytes[get_sector_range(sector_index, length)]);
        }
    }

    /// Returns the file's contents after a power loss. A torn sector retains its synced, unmodified
    /// bytes, and may contain random bytes beyond `durable_bytes.len()`.
    fn simulate_power_loss(&self, rng: &mut Rng) -> Vec<u8> {
        let old_length = self.durable_bytes.len();
        let new_length = self.cached_bytes.len();
        let length = [
            old_length,
            new_length,
            new_length,
            rng.usize(old_length.min(new_length)..=old_length.max(new_length)),
        ][rng.usize(..4)];
        let mut bytes = self.durable_bytes.clone();
        bytes.resize(length, 0);
        let survival_probability = [0.0, 0.5, 0.9, 1.0][rng.usize(..4)];
        for &sector_index in self.dirty_sectors.keys() {
            let range = get_sector_range(sector_index, length.min(new_length));
            if rng.f64() < survival_probability {
                bytes[range.clone()].copy_from_slice(&self.cached_bytes[range]);
            } else if rng.bool() {
                let persisted_range = range.start..rng.usize(range.start..=range.end);
                rng.fill(&mut bytes[old_length.clamp(range.start, range.end)..range.end]);
                bytes[persisted_range.clone()].copy_from_slice(&self.cached_bytes[persisted_range]);
            }
        }
        bytes
    }
}
