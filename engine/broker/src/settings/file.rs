//! Reads and validates a `server.properties` file.
//!
//! No error message includes a secret value, or a line that may be the continuation of a secret value.

use std::path::{Path, PathBuf};

use uringlog_config::{FileError, Property, read_properties};
use uringlog_wire::security::is_secret;

use super::vendor::has_setting_syntax;
use super::{SettingError, Settings};

/// An error from reading a `server.properties` file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum SettingsFileError {
    /// The file is unreadable, or is not a properties file.
    #[error(transparent)]
    File(#[from] FileError),
    /// The line is not a known setting, and may be the continuation of a secret.
    #[error("{} line {line_number}: this line is not a known setting; if it continues the previous line, end that line with a backslash", .path.display())]
    UnescapedContinuation { path: PathBuf, line_number: usize },
    /// The line has an unknown name or an invalid value.
    #[error("{} line {line_number}: {error}", .path.display())]
    Setting { path: PathBuf, line_number: usize, error: SettingError },
    /// More than one line is invalid. Holds one error per invalid line.
    #[error("{} invalid lines:\n{}", .0.len(), Vec::from_iter(.0.iter().map(Self::to_string)).join("\n"))]
    MultipleErrors(Vec<Self>),
}

/// Returns the validated settings in the file at `path`, in file order. An error lists every invalid line.
pub fn read_settings_file(path: &Path) -> Result<Vec<(String, String)>, SettingsFileError> {
    let mut settings = Vec::new();
    let mut line_errors = Vec::new();
    let mut is_after_secret = false;
    let mut is_after_error = false;
    for Property { line_number, name, value } in read_properties(path)? {
        let validation_result = Settings::validate_setting(&name, &value);
        // A line that may continue a secret value must not be printed, even if the name of the
        // secret setting is misspelled.
        if let Err(SettingError::Unknown { nearest, .. }) = validation_result
            && ((is_after_secret
                && nearest.is_none_or(|nearest| name.get(..4) != nearest.get(..4)))
                || (is_after_error && !has_setting_syntax(&name)))
        {
            line_errors
                .push(SettingsFileError::UnescapedContinuation { path: path.into(), line_number });
            continue;
        }
        is_after_secret = is_secret(&name);
        is_after_error = validation_result.is_err();
        match validation_result {
            Ok(()) => settings.push((name, value)),
            Err(error) => line_errors.push(SettingsFileError::Setting {
                path: path.into(),
                line_number,
                error,
            }),
        }
    }
    if line_errors.len() > 1 {
        return Err(SettingsFileError::MultipleErrors(line_errors));
    }
    line_errors.pop().map_or(Ok(settings), Err)
}
