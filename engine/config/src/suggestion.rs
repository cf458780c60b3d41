//! Suggests a valid name for a misspelled setting, key or flag name.

/// The maximum number of leading characters of a name that are compared, which bounds the cost of untrusted input.
const COMPARED_CHARS_MAX: usize = 100;
/// The number of name characters per allowed edit in a suggestion. At least one edit is always allowed.
const CHARS_PER_EDIT: usize = 4;

/// Returns the number of insertions, deletions, substitutions and transpositions between `name` and
/// `other_name`.
pub fn compute_edit_distance(name: &str, other_name: &str) -> usize {
    strsim::osa_distance(name, other_name)
}

/// Returns the entry of `known_names` with the lowest edit distance from the lowercased `name`, if that distance is at
/// most 1, or at most a quarter of the length of `name`.
pub fn find_nearest_name<'a>(
    name: &str,
    known_names: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name: String = name.chars().take(COMPARED_CHARS_MAX).flat_map(char::to_lowercase).collect();
    let distance_max = (name.chars().count() / CHARS_PER_EDIT).max(1);
    known_names
        .into_iter()
        .map(|known_name| (known_name, compute_edit_distance(&name, known_name)))
        .filter(|(_, distance)| *distance <= distance_max)
        .min_by_key(|(_, distance)| *distance)
        .map(|(known_name, _)| known_name)
}

/// Returns the suffix for an "unknown name" error, which is empty if `nearest_name` is `None`.
pub fn format_suggestion(nearest_name: Option<&str>) -> String {
    nearest_name.map_or(String::new(), |name| format!("; the nearest is '{name}'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN_NAMES: [&str; 4] = ["acks", "batch-size", "log.segment.bytes", "num.partitions"];

    #[test]
    fn typo_gets_a_suggestion() {
        for (name, expected) in [
            ("ack", "acks"),
            ("bach-size", "batch-size"),
            ("log.segmnet.bytes", "log.segment.bytes"),
            ("log.segment.size", "log.segment.bytes"),
            ("NUM_PARTITIONS", "num.partitions"),
        ] {
            assert_eq!(find_nearest_name(name, KNOWN_NAMES), Some(expected), "{name}");
        }
        assert_eq!(format_suggestion(Some("acks")), "; the nearest is 'acks'");
    }

    #[test]
    fn unrelated_name_gets_no_suggestion() {
        for name in ["", "burst", "arms", "queue-size", "data.dir", &"x".repeat(1 << 20)] {
            assert_eq!(find_nearest_name(name, KNOWN_NAMES), None, "{name:.20}");
        }
        assert_eq!(format_suggestion(None), "");
    }
}
