//! CPU lists in the syntax of `taskset -c`.

use std::fmt;
use std::str::FromStr;

/// Linux's `CPU_SETSIZE`: the exclusive upper bound of a core number.
const CORE_COUNT_MAX: usize = 1024;

/// Distinct core numbers in input order, parsed from text such as `0,2,4-7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreList(pub Vec<usize>);

impl FromStr for CoreList {
    type Err = String;

    fn from_str(list_text: &str) -> Result<Self, String> {
        let build_error = || "expected core numbers, such as 0 or 0,2,4-7".to_string();
        let parse_core = |core_text: &str| {
            core_text
                .trim()
                .parse()
                .ok()
                .filter(|core| *core < CORE_COUNT_MAX)
                .ok_or_else(build_error)
        };
        let mut cores = Vec::new();
        for range_text in list_text.split(',') {
            let (first_core, last_core) =
                range_text.split_once('-').unwrap_or((range_text, range_text));
            let range = parse_core(first_core)?..=parse_core(last_core)?;
            if range.is_empty() {
                return Err(build_error());
            }
            for core in range {
                if cores.contains(&core) {
                    return Err(format!("core {core} is listed twice"));
                }
                cores.push(core);
            }
        }
        Ok(Self(cores))
    }
}

impl fmt::Display for CoreList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.0.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
            [first_core, .., last_core] => format!("{first_core}-{last_core}"),
            _ => range[0].to_string(),
        });
        let unit_label = if self.0.len() == 1 { "core" } else { "cores" };
        write!(formatter, "{unit_label} {}", ranges.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_list_expands_ranges_and_rejects_duplicates() {
        let cores: CoreList = "0, 2,4-6".parse().unwrap();
        assert_eq!(cores.0, [0, 2, 4, 5, 6]);
        assert_eq!(cores.to_string(), "cores 0,2,4-6");
        for input in ["", "1-0", "0-2,1", "1024", "-1"] {
            assert!(input.parse::<CoreList>().is_err(), "{input}");
        }
    }
}
