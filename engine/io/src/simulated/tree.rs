//! The simulated directory tree. Until a directory is synced, a power loss may drop each of its
//! entry changes independently. A rename is one atomic change.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use fastrand::Rng;

use super::file::{FlushSnapshot, SimulatedFile};
use super::{CrashKind, build_os_error};
use crate::OpenMode;

type DirectoryEntries = BTreeMap<String, usize>;
/// One atomic change: entry names, each with its new inode or `None` for a removal.
type EntryChange = Vec<(String, Option<usize>)>;

#[derive(Default)]
struct Directory {
    cached_entries: DirectoryEntries,
    durable_entries: DirectoryEntries,
    /// The changes not yet applied to `durable_entries`, oldest first.
    unsynced_changes: Vec<EntryChange>,
    synced_change_count: usize,
}

fn apply_change(entries: &mut DirectoryEntries, change: &EntryChange) {
    for (name, inode) in change {
        match inode {
            Some(inode) => entries.insert(name.clone(), *inode),
            None => entries.remove(name),
        };
    }
}

enum Inode {
    File(SimulatedFile),
    Directory(Directory),
}

/// The state that a sync makes durable.
pub(super) enum SyncSnapshot {
    File(FlushSnapshot),
    /// The number of changes to the directory since its creation.
    Directory(usize),
}

struct InodeEntry {
    inode: Inode,
    /// The path under which the inode was created.
    original_path: PathBuf,
}

pub(super) struct FileTree {
    /// Indexed by inode number. Inode 0 is the root directory.
    inodes: Vec<InodeEntry>,
}

impl Default for FileTree {
    fn default() -> Self {
        let inode = Inode::Directory(Directory::default());
        Self { inodes: vec![InodeEntry { inode, original_path: "/".into() }] }
    }
}

impl FileTree {
    pub(super) fn get_file_mut(&mut self, inode: usize) -> io::Result<&mut SimulatedFile> {
        match &mut self.inodes[inode].inode {
            Inode::File(file) => Ok(file),
            Inode::Directory(_) => Err(build_os_error(libc::EISDIR)),
        }
    }

    fn get_entries(&self, inode: usize) -> io::Result<&DirectoryEntries> {
        match &self.inodes[inode].inode {
            Inode::Directory(directory) => Ok(&directory.cached_entries),
            Inode::File(_) => Err(build_os_error(libc::ENOTDIR)),
        }
    }

    pub(super) fn get_path(&self, inode: usize) -> &Path {
        &self.inodes[inode].original_path
    }

    fn resolve_path(&self, path: &Path) -> io::Result<usize> {
        path.components().try_fold(0, |inode, component| match component {
            Component::Normal(name) => self
                .get_entries(inode)?
                .get(&*name.to_string_lossy())
                .copied()
                .ok_or(build_os_error(libc::ENOENT)),
            _ => Ok(inode),
        })
    }

    /// Applies `entries`, which must have the same parent directory, as one atomic change.
    fn change_entries(&mut self, entries: &[(&Path, Option<usize>)]) -> io::Result<()> {
        let (first_path, _) = entries[0];
        assert!(
            entries.iter().all(|(path, _)| path.parent() == first_path.parent()),
            "renames across directories are not simulated: {entries:?}"
        );
        let parent_inode = self.resolve_path(first_path.parent().unwrap_or(Path::new("/")))?;
        let Inode::Directory(directory) = &mut self.inodes[parent_inode].inode else {
            return Err(build_os_error(libc::ENOTDIR));
        };
        let get_file_name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into();
        let change = entries.iter().map(|(path, inode)| (get_file_name(path), *inode)).collect();
        apply_change(&mut directory.cached_entries, &change);
        directory.unsynced_changes.push(change);
        Ok(())
    }

    fn create_inode(&mut self, path: &Path, inode: Inode) -> io::Result<usize> {
        self.change_entries(&[(path, Some(self.inodes.len()))])?;
        self.inodes.push(InodeEntry { inode, original_path: path.into() });
        Ok(self.inodes.len() - 1)
    }

    pub(super) fn open(&mut self, path: &Path, mode: OpenMode) -> io::Result<usize> {
        match (self.resolve_path(path), mode) {
            (Ok(inode), OpenMode::Overwrite | OpenMode::OverwritePrivate) => {
                self.get_file_mut(inode).map(|file| file.set_length(0)).map(|()| inode)
            }
            (Err(_), _) if mode.to_flags() & libc::O_CREAT != 0 => {
                self.create_inode(path, Inode::File(SimulatedFile::default()))
            }
            (lookup_result, _) => lookup_result,
        }
    }

    pub(super) fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        match self.resolve_path(path) {
            Ok(_) => Err(build_os_error(libc::EEXIST)),
            Err(_) => self.create_inode(path, Inode::Directory(Directory::default())).map(drop),
        }
    }

    pub(super) fn rename(&mut self, source_path: &Path, destination_path: &Path) -> io::Result<()> {
        self.change_entries(&[
            (source_path, None),
            (destination_path, Some(self.resolve_path(source_path)?)),
        ])
    }

    pub(super) fn remove(&mut self, path: &Path, is_directory: bool) -> io::Result<()> {
        match (self.get_entries(self.resolve_path(path)?), is_directory) {
            (Ok(_), false) => Err(build_os_error(libc::EISDIR)),
            (Ok(entries), true) if !entries.is_empty() => Err(build_os_error(libc::ENOTEMPTY)),
            (Err(error), true) => Err(error),
            _ => self.change_entries(&[(path, None)]),
        }
    }

    pub(super) fn list_directory(&self, path: &Path) -> io::Result<Vec<String>> {
        Ok(self.get_entries(self.resolve_path(path)?)?.keys().cloned().collect())
    }

    pub(super) fn get_file_size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.get_inode_size(self.resolve_path(path)?))
    }

    fn get_inode_size(&self, inode: usize) -> u64 {
        if let Inode::File(file) = &self.inodes[inode].inode { file.len() } else { 0 }
    }

    pub(super) fn get_used_bytes(&self) -> u64 {
        self.get_subtree_bytes(0)
    }

    fn get_subtree_bytes(&self, inode: usize) -> u64 {
        match &self.inodes[inode].inode {
            Inode::File(file) => file.len(),
            Inode::Directory(directory) => directory
                .cached_entries
                .values()
                .map(|child_inode| self.get_subtree_bytes(*child_inode))
                .sum(),
        }
    }

    pub(super) fn list_files(&self) -> Vec<PathBuf> {
        let mut file_paths = Vec::new();
        let mut directory_stack = vec![(PathBuf::from("/"), 0)];
        while let Some((path, inode)) = directory_stack.pop() {
            match self.get_entries(inode) {
                Ok(entries) => directory_stack.extend(
                    entries.iter().rev().map(|(name, child_inode)| (path.join(name), *child_inode)),
                ),
                Err(_) => file_paths.push(path),
            }
        }
        file_paths
    }

    pub(super) fn read_contents(&mut self, path: &Path) -> Option<Vec<u8>> {
        Some(self.get_file_mut(self.resolve_path(path).ok()?).ok()?.read(0, usize::MAX).into())
    }

    pub(super) fn corrupt_durable_byte(&mut self, path: &Path, position: usize) {
        let inode = self.resolve_path(path).expect("the path exists");
        self.get_file_mut(inode).expect("the path is a file").corrupt_durable_byte(position);
    }

    pub(super) fn replace_file(&mut self, path: &Path, contents: Option<Vec<u8>>) {
        let change_result =
            match (self.resolve_path(path), contents.map(SimulatedFile::from_durable_bytes)) {
                (Ok(inode), Some(new_file)) => {
                    return *self.get_file_mut(inode).expect("the path is a file") = new_file;
                }
                (Err(_), Some(new_file)) => {
                    self.create_inode(path, Inode::File(new_file)).map(drop)
                }
                (_, None) => self.change_entries(&[(path, None)]),
            };
        let parent_inode = change_result
            .and_then(|()| self.resolve_path(path.parent().unwrap_or(path)))
            .expect("the parent directory exists");
        self.sync(parent_inode, self.snapshot_for_sync(parent_inode), None);
    }

    pub(super) fn snapshot_for_sync(&self, inode: usize) -> SyncSnapshot {
        match &self.inodes[inode].inode {
            Inode::File(file) => SyncSnapshot::File(file.snapshot_dirty_sectors()),
            Inode::Directory(directory) => SyncSnapshot::Directory(
                directory.synced_change_count + directory.unsynced_changes.len(),
            ),
        }
    }

    pub(super) fn sync(
        &mut self,
        inode: usize,
        snapshot: SyncSnapshot,
        failure_rng: Option<&mut Rng>,
    ) {
        match (&mut self.inodes[inode].inode, snapshot) {
            (Inode::File(file), SyncSnapshot::File(flush_snapshot)) => {
                file.sync(flush_snapshot, failure_rng)
            }
            (Inode::Directory(directory), SyncSnapshot::Directory(change_count))
                if failure_rng.is_none() && change_count > directory.synced_change_count =>
            {
                for change in
                    directory.unsynced_changes.drain(..change_count - directory.synced_change_count)
                {
                    apply_change(&mut directory.durable_entries, &change);
                }
                directory.synced_change_count = change_count;
            }
            _ => {}
        }
    }

    pub(super) fn simulate_crash(&mut self, crash_kind: CrashKind, rng: &mut Rng) {
        for InodeEntry { inode, .. } in &mut self.inodes {
            match inode {
                Inode::File(file) => file.simulate_crash(crash_kind, rng),
                Inode::Directory(directory) if crash_kind == CrashKind::PowerLoss => {
                    let survival_probability = [0.0, 0.5, 0.5, 1.0][rng.usize(..4)];
                    for change in directory
                        .unsynced_changes
                        .drain(..)
                        .filter(|_| rng.f64() < survival_probability)
                    {
                        apply_change(&mut directory.durable_entries, &change);
                    }
                    directory.cached_entries = directory.durable_entries.clone();
                }
                Inode::Directory(_) => {}
            }
        }
    }
}
