//! Reads and writes `sasl.users.file`. Each line consists of a salted credential, a space and a user name.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use uringlog_config::read_text;
use uringlog_wire::security::{Credential, ScramHash};

fn parse_credential_line(line: &str) -> Option<(String, Credential)> {
    let (credential, user) = line.trim().split_once(char::is_whitespace)?;
    Some((user.trim().into(), credential.parse().ok()?))
}

/// Reads `path`, and converts CRLF and CR line endings to LF.
fn read_normalized_text(path: &Path) -> Result<String, String> {
    Ok(read_text(path)
        .map_err(|error| error.to_string())?
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// Reads the credentials in `path`, keyed by user and hash. Skips empty lines and lines that start with `#`.
pub fn read_credentials(path: &Path) -> Result<BTreeMap<(String, ScramHash), Credential>, String> {
    parse_credentials(&read_normalized_text(path)?, path)
}

fn parse_credentials(
    file_text: &str,
    path: &Path,
) -> Result<BTreeMap<(String, ScramHash), Credential>, String> {
    let credential_lines = (1..)
        .zip(file_text.lines())
        .filter(|(_, line)| !line.trim().is_empty() && !line.trim().starts_with('#'));
    Iterator::collect(credential_lines.map(|(line_number, line)| {
        let (user, credential) = parse_credential_line(line).ok_or(format!("{} line {line_number}: expected a salted credential and a user name; write the line with uringlog users add --file", path.display()))?;
        Ok(((user, credential.hash), credential))
    }))
}

/// Replaces the credentials of `user` in `path` with `credentials`, and preserves all other lines. A new file is
/// accessible only to its owner.
pub fn replace_credentials(
    path: &Path,
    user: &str,
    credentials: &[Credential],
) -> Result<(), String> {
    if user.is_empty() || user.trim() != user || user.contains(char::is_control) {
        return Err(format!(
            "invalid user name {user:?}: a name in a users file must not be empty, contain a control character, or start or end with whitespace"
        ));
    }
    let old_text = if path.exists() { read_normalized_text(path)? } else { String::new() };
    // Returns an error without rewriting `path` if `old_text` has an invalid line.
    parse_credentials(&old_text, path)?;
    let retained_lines = old_text
        .lines()
        .filter(|line| parse_credential_line(line).is_none_or(|(name, _)| name != user))
        .map(|line| format!("{line}\n"));
    let new_text = String::from_iter(
        retained_lines.chain(credentials.iter().map(|credential| format!("{credential} {user}\n"))),
    );
    write_file_atomically(path, &new_text)
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}

fn write_file_atomically(path: &Path, file_text: &str) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let parent_directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut temporary_file = tempfile::NamedTempFile::new_in(parent_directory)?;
    if let Ok(old_metadata) = fs::metadata(&path) {
        std::os::unix::fs::fchown(
            &temporary_file,
            Some(old_metadata.uid()),
            Some(old_metadata.gid()),
        )?;
        temporary_file.as_file().set_permissions(old_metadata.permissions())?;
    }
    temporary_file.write_all(file_text.as_bytes())?;
    // Leaves `path` unchanged if `read_text` rejects `temporary_file`, for example because the file
    // exceeds `FILE_BYTES_MAX`.
    read_text(temporary_file.path()).map_err(io::Error::other)?;
    temporary_file.as_file().sync_all()?;
    temporary_file.persist(&path)?;
    fs::File::open(parent_directory)?.sync_all()
}
