//! I/O errors that name the path of the failed operation and keep its errno.

use std::path::{Path, PathBuf};
use std::{fmt, io};

#[derive(Debug)]
struct PathError {
    path: PathBuf,
    source: io::Error,
}

impl fmt::Display for PathError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.path.display(), self.source)
    }
}

impl std::error::Error for PathError {}

/// Wraps `source` in an error of the same kind whose message starts with `path`.
pub(crate) fn add_path(path: &Path, source: io::Error) -> io::Error {
    io::Error::new(source.kind(), PathError { path: path.into(), source })
}

/// Returns the errno of `error`, or of its source if [`add_path`] created `error`.
pub(crate) fn get_errno(error: &io::Error) -> Option<i32> {
    let path_error =
        error.get_ref().and_then(|inner_error| inner_error.downcast_ref::<PathError>());
    path_error.map_or(error, |path_error| &path_error.source).raw_os_error()
}
