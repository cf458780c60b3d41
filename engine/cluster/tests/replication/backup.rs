//! A point-in-time copy of a node's data directory, like a file system snapshot.

use std::path::{Path, PathBuf};

use uringlog_cluster::image::Incarnation;
use uringlog_io::block_on;
use uringlog_io::simulated::SimulatedDisk;

use crate::simulation::SimulatedNode;

pub(crate) struct DirectoryBackup {
    files: Vec<(PathBuf, Vec<u8>)>,
    stored_incarnation: Option<Incarnation>,
    directory_id: u32,
}

impl DirectoryBackup {
    pub(crate) fn from_node(simulated_node: &SimulatedNode) -> Self {
        let read_file = |path: PathBuf| {
            let contents = simulated_node.disk.read_contents(&path).unwrap();
            (path, contents)
        };
        Self {
            files: simulated_node.disk.list_files().into_iter().map(read_file).collect(),
            stored_incarnation: simulated_node.stored_incarnation,
            directory_id: simulated_node.incarnation.directory_id,
        }
    }

    /// Replaces the disk of `simulated_node` with this backup. The node process must not be running.
    pub(crate) fn restore_files(self, simulated_node: &mut SimulatedNode, seed: u64) {
        let restored_disk = SimulatedDisk::new(seed);
        for (path, contents) in self.files {
            block_on(&mut restored_disk.create_io(), async |disk| {
                let ancestor_directories = Vec::from_iter(path.ancestors().skip(1));
                for directory in ancestor_directories.into_iter().rev() {
                    if disk.get_file_size(directory).await.unwrap().is_none() {
                        disk.create_directory(directory).await.unwrap();
                        disk.sync_directory(directory.parent().unwrap_or(Path::new("/")))
                            .await
                            .unwrap();
                    }
                }
            })
            .unwrap();
            restored_disk.replace_file(&path, Some(contents));
        }
        simulated_node.disk = restored_disk;
        simulated_node.stored_incarnation = self.stored_incarnation;
        simulated_node.incarnation.directory_id = self.directory_id;
    }
}
