//! Detects a data directory on tmpfs or ramfs. These file systems are not durable, so the broker
//! rejects `sync.before.ack=true` on them, as a default or as a topic setting.

use std::collections::BTreeMap;
use std::path::Path;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use uringlog_config::parse_bool;
use uringlog_storage::topic_rules::check_durability;

use crate::metadata::Metadata;
use crate::settings::Settings;

const SYNC_SETTING_NAME: &str = "sync.before.ack";
/// The `statfs` type of ramfs, from linux/magic.h. Neither libc nor nix defines the constant.
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// Returns whether `path`, or its nearest existing ancestor, is on tmpfs or ramfs.
pub fn is_in_memory(path: &Path) -> bool {
    let filesystem_stats =
        Path::new(".").join(path).ancestors().find_map(|ancestor| statfs(ancestor).ok());
    let filesystem_type =
        filesystem_stats.map(|filesystem_stats| filesystem_stats.filesystem_type());
    filesystem_type.is_some_and(|filesystem_type| {
        filesystem_type == TMPFS_MAGIC || filesystem_type.0 as u32 == RAMFS_MAGIC
    })
}

/// Returns `settings.data_directory` if it is on tmpfs or ramfs and `settings.temporary` is false.
fn get_volatile_directory(settings: &Settings) -> Option<&Path> {
    settings.is_volatile.then_some(&settings.data_directory)
}

/// Returns an error that names `scope` if the data directory is volatile and `sync.before.ack` is
/// true or absent in `topic_defaults`.
pub(crate) fn check_default_durability(
    settings: &Settings,
    topic_defaults: &BTreeMap<String, String>,
    scope: &str,
) -> Result<(), String> {
    let is_sync_enabled =
        topic_defaults.get(SYNC_SETTING_NAME).is_none_or(|value| parse_bool(value) != Ok(false));
    check_durability(get_volatile_directory(settings), is_sync_enabled, scope)
        .map_err(|error| error.to_string())
}

/// Returns an error if the data directory is volatile and `sync.before.ack` is true in the topic
/// defaults or any topic of `metadata`.
pub(crate) fn check_metadata_durability(
    settings: &Settings,
    metadata: &Metadata,
) -> Result<(), String> {
    let Some(directory) = get_volatile_directory(settings) else { return Ok(()) };
    let scope =
        if settings.is_clustered() { "the cluster" } else { "the stored broker configuration" };
    check_default_durability(settings, &metadata.topic_defaults, scope)?;
    for topic in metadata.iter_topics() {
        check_durability(
            Some(directory),
            topic.config.sync_before_ack(),
            format_args!("topic {}", topic.record.name),
        )
        .map_err(|error| error.to_string())?;
    }
    Ok(())
}
