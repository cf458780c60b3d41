//! Text files and Java properties files.
//!
//! Text is UTF-8, unless a byte order mark selects UTF-16. No error message includes a file's
//! contents, since they may be secret.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use java_properties::{LineContent, PropertiesIter};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// An error from reading a text or properties file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FileError {
    /// The file cannot be opened or read.
    #[error("cannot read {}: {error}", .path.display())]
    Io { path: PathBuf, error: io::Error },
    /// The file at `path` is larger than `FILE_BYTES_MAX` (1 MiB).
    #[error("{} is larger than 1 MiB, the limit for a configuration file", .path.display())]
    TooLarge { path: PathBuf },
    /// A property contains invalid UTF-8 or a NUL byte.
    #[error("{} line {line_number}: this is not UTF-8 text; save the file as UTF-8", .path.display())]
    Encoding { path: PathBuf, line_number: usize },
    /// The file is not in Java's properties format.
    #[error("{}: {reason}", .path.display())]
    Syntax { path: PathBuf, reason: String },
}

/// One entry of a properties file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Property {
    /// The 1-based number of the entry's first line.
    pub line_number: usize,
    /// The property's key, with escape sequences decoded.
    pub name: String,
    /// The property's value, with escape sequences decoded and trailing whitespace preserved.
    pub value: String,
}

/// The encoding of the non-ASCII bytes in properties text.
#[derive(Clone, Copy, Debug)]
pub enum PropertiesEncoding {
    /// UTF-8, the encoding of `server.properties` and `client.properties`.
    Utf8,
    /// Windows-1252, the encoding of the properties in an OpenMessaging driver file. It is a superset of the printable
    /// characters of Java's default, ISO 8859-1.
    Windows1252,
}

/// Reads the text file at `path`, up to `FILE_BYTES_MAX` (1 MiB). Invalid byte sequences are
/// replaced with U+FFFD.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::Io { path: path.into(), error })?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(FileError::TooLarge { path: path.into() });
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into())
}

/// Wraps `reader` to strip a byte order mark and transcode UTF-16 to UTF-8.
///
/// Unlike [`read_text`], the returned reader passes any other input through unchanged, even invalid UTF-8.
pub fn decode_stream(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(reader)
}

/// Like [`decode_stream`], but replaces invalid UTF-8 with U+FFFD after a UTF-8 byte order mark.
pub fn decode_stream_lossy(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(reader)
}

/// Parses Java properties, and returns the entries in input order, including duplicate names.
pub fn parse_properties(
    bytes: &[u8],
    encoding: PropertiesEncoding,
) -> Result<Vec<Property>, String> {
    let encoding = match encoding {
        PropertiesEncoding::Utf8 => encoding_rs::UTF_8,
        PropertiesEncoding::Windows1252 => encoding_rs::WINDOWS_1252,
    };
    let mut properties = Vec::new();
    for line in PropertiesIter::new_with_encoding(bytes, encoding) {
        let line = line.map_err(|error| error.to_string())?;
        let line_number = line.line_number();
        if let LineContent::KVPair(name, value) = line.consume_content() {
            properties.push(Property { line_number, name, value });
        }
    }
    Ok(properties)
}

/// Reads the properties file at `path`, and returns the entries in file order, including duplicate
/// names.
pub fn read_properties(path: &Path) -> Result<Vec<Property>, FileError> {
    let properties = parse_properties(read_text(path)?.as_bytes(), PropertiesEncoding::Utf8)
        .map_err(|reason| FileError::Syntax { path: path.into(), reason })?;
    // Invalid UTF-8 is accepted in comments, but rejected in a property, where U+FFFD would corrupt
    // a value such as a path.
    let is_invalid = |text: &str| text.contains([char::REPLACEMENT_CHARACTER, '\0']);
    for Property { line_number, name, value } in &properties {
        if is_invalid(name) || is_invalid(value) {
            return Err(FileError::Encoding { path: path.into(), line_number: *line_number });
        }
    }
    Ok(properties)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UTF16_PROPERTY: &[u8] = b"\xff\xfea\0=\0\xe9\0";

    fn read_temporary_file(contents: &[u8]) -> Result<Vec<Property>, FileError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), contents).unwrap();
        read_properties(file.path())
    }

    #[test]
    fn byte_order_mark_selects_the_encoding() {
        let expected = [Property { line_number: 1, name: "a".into(), value: "é".into() }];
        for contents in ["a=é".as_bytes(), "\u{feff}a=é".as_bytes(), UTF16_PROPERTY] {
            assert_eq!(read_temporary_file(contents).unwrap(), expected);
            assert_eq!(io::read_to_string(decode_stream(contents)).unwrap(), "a=é");
        }
    }

    #[test]
    fn invalid_utf8_is_rejected_only_in_a_property() {
        assert!(read_temporary_file(b"# caf\xe9\na=1").is_ok());
        let result = read_temporary_file(b"a=1\nb=caf\xe9");
        assert!(matches!(result, Err(FileError::Encoding { line_number: 2, .. })), "{result:?}");
        let mut bytes = Vec::new();
        decode_stream(&b"caf\xe9"[..]).read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, b"caf\xe9");
    }

    #[test]
    fn only_the_lossy_decoder_replaces_invalid_utf8() {
        let contents = &b"\xef\xbb\xbfcaf\xe9!"[..];
        assert!(io::read_to_string(decode_stream(contents)).is_err());
        assert_eq!(io::read_to_string(decode_stream_lossy(contents)).unwrap(), "caf\u{fffd}!");
    }

    #[test]
    fn windows1252_decodes_each_byte_as_one_character() {
        let properties = parse_properties(b"a=\xe9", PropertiesEncoding::Windows1252).unwrap();
        assert_eq!(properties[0].value, "é");
    }

    #[test]
    fn oversized_file_is_rejected() {
        let result = read_temporary_file(&vec![b'#'; FILE_BYTES_MAX as usize + 1]);
        assert!(matches!(result, Err(FileError::TooLarge { .. })), "{result:?}");
    }
}
