//! Sets of code points, and the named character classes of RE2/J.

use std::ops::RangeInclusive;

const FIRST_NON_ASCII_CODE_POINT: u32 = 0x80;
const UPPERCASE_MASK: u128 = ((1 << 26) - 1) << b'A';
const ASCII_CASE_OFFSET: u8 = b'a' - b'A';
const CODE_POINT_MAX: u32 = char::MAX as u32;
const LAST_CHAR_BEFORE_SURROGATES: char = '\u{d7ff}';
const FIRST_CHAR_AFTER_SURROGATES: char = '\u{e000}';
/// The only non-ASCII code points that case-fold to ASCII letters: U+212A (Kelvin sign) and U+017F
/// (long s).
const NON_ASCII_FOLDS: [(u8, u32); 2] = [(b'K', 0x212a), (b'S', 0x17f)];

/// The Unicode categories and scripts of RE2/J 1.8 that have no ASCII member.
const NON_ASCII_CLASS_NAMES: &str = "\
    Cf Co Cs Lm Lo Lt M Mc Me Mn Nl No Pf Pi So Zl Zp Arabic Armenian Avestan Balinese Bamum \
    Batak Bengali Bopomofo Brahmi Braille Buginese Buhid Canadian_Aboriginal Carian Cham Cherokee \
    Coptic Cuneiform Cypriot Cyrillic Deseret Devanagari Egyptian_Hieroglyphs Ethiopic Georgian \
    Glagolitic Gothic Greek Gujarati Gurmukhi Han Hangul Hanunoo Hebrew Hiragana Imperial_Aramaic \
    Inherited Inscriptional_Pahlavi Inscriptional_Parthian Javanese Kaithi Kannada Katakana \
    Kayah_Li Kharoshthi Khmer Lao Lepcha Limbu Linear_B Lisu Lycian Lydian Malayalam Mandaic \
    Meetei_Mayek Mongolian Myanmar New_Tai_Lue Nko Ogham Ol_Chiki Old_Italic Old_Persian \
    Old_South_Arabian Old_Turkic Oriya Osmanya Phags_Pa Phoenician Rejang Runic Samaritan \
    Saurashtra Shavian Sinhala Sundanese Syloti_Nagri Syriac Tagalog Tagbanwa Tai_Le Tai_Tham \
    Tai_Viet Tamil Telugu Thaana Thai Tibetan Tifinagh Ugaritic Unknown Vai Yi";

/// A set of code points.
#[derive(Default)]
pub(super) struct CharClass {
    /// Bit `n` is set if code point `n` is a member.
    ascii_mask: u128,
    /// The non-ASCII members, as unsorted ranges that may overlap.
    ranges: Vec<RangeInclusive<u32>>,
}

impl CharClass {
    pub(super) fn from_range(range: RangeInclusive<u32>) -> Self {
        let ascii_range = *range.start()..FIRST_NON_ASCII_CODE_POINT.min(range.end() + 1);
        let non_ascii_range = FIRST_NON_ASCII_CODE_POINT.max(*range.start())..=*range.end();
        Self {
            ascii_mask: ascii_range.map(|code_point| 1 << code_point).sum(),
            ranges: Vec::from_iter((!non_ascii_range.is_empty()).then_some(non_ascii_range)),
        }
    }

    fn from_ascii(is_member: impl Fn(char) -> bool) -> Self {
        Self::from_ascii_bytes((0..128).filter(|byte| is_member(char::from(*byte))))
    }

    fn from_ascii_bytes(member_bytes: impl Iterator<Item = u8>) -> Self {
        Self { ascii_mask: member_bytes.map(|byte| 1 << byte).sum(), ranges: Vec::new() }
    }

    /// Returns the class `\d`, `\s` or `\w` for its lowercase `letter`.
    pub(super) fn from_perl_name(letter: char) -> Option<Self> {
        match letter {
            'd' => Self::from_posix_name("digit"),
            's' => Some(Self::from_ascii(|c| c.is_ascii_whitespace())),
            'w' => Self::from_posix_name("word"),
            _ => None,
        }
    }

    /// Returns the POSIX class `[:name:]`, or `None` if `name` is unknown.
    pub(super) fn from_posix_name(name: &str) -> Option<Self> {
        let is_member: fn(char) -> bool = match name {
            "alnum" => |c| c.is_ascii_alphanumeric(),
            "alpha" => |c| c.is_ascii_alphabetic(),
            "ascii" => |_| true,
            "blank" => |c| c == ' ' || c == '\t',
            "cntrl" => |c| c.is_ascii_control(),
            "digit" => |c| c.is_ascii_digit(),
            "graph" => |c| c.is_ascii_graphic(),
            "lower" => |c| c.is_ascii_lowercase(),
            "print" => |c| !c.is_ascii_control(),
            "punct" => |c| c.is_ascii_punctuation(),
            "space" => char::is_whitespace,
            "upper" => |c| c.is_ascii_uppercase(),
            "word" => |c| c.is_ascii_alphanumeric() || c == '_',
            "xdigit" => |c| c.is_ascii_hexdigit(),
            _ => return None,
        };
        Some(Self::from_ascii(is_member))
    }

    /// Returns the ASCII members of the Unicode class `\p{name}`, or `None` if `name` is unknown.
    pub(super) fn from_unicode_name(name: &str) -> Option<Self> {
        let members = match name {
            "Any" => return Self::from_posix_name("ascii"),
            "C" | "Cc" => return Self::from_posix_name("cntrl"),
            "Common" => return Some(Self::from_ascii(|c| !c.is_ascii_alphabetic())),
            "L" | "Latin" => return Self::from_posix_name("alpha"),
            "Ll" => return Self::from_posix_name("lower"),
            "Lu" => return Self::from_posix_name("upper"),
            "N" | "Nd" => return Self::from_posix_name("digit"),
            "P" => r##"!"#%&'()*,-./:;?@[\]_{}"##,
            "Pc" => "_",
            "Pd" => "-",
            "Pe" => ")]}",
            "Po" => r##"!"#%&'*,./:;?@\"##,
            "Ps" => "([{",
            "S" => "$+<=>^`|~",
            "Sc" => "$",
            "Sk" => "^`",
            "Sm" => "+<=>|~",
            "Z" | "Zs" => " ",
            _ if NON_ASCII_CLASS_NAMES.split(' ').any(|class_name| class_name == name) => "",
            _ => return None,
        };
        Some(Self::from_ascii_bytes(members.bytes()))
    }

    pub(super) fn add_class(&mut self, other: Self) {
        self.ascii_mask |= other.ascii_mask;
        self.ranges.extend(other.ranges);
    }

    /// Adds the case variants of each member that is an ASCII letter or folds to an ASCII letter.
    pub(super) fn fold_case(&mut self) {
        let mut letter_mask =
            (self.ascii_mask | self.ascii_mask >> ASCII_CASE_OFFSET) & UPPERCASE_MASK;
        for (letter, folded_code_point) in NON_ASCII_FOLDS {
            if letter_mask & 1 << letter != 0
                || self.ranges.iter().any(|range| range.contains(&folded_code_point))
            {
                letter_mask |= 1 << letter;
                self.ranges.push(folded_code_point..=folded_code_point);
            }
        }
        self.ascii_mask |= letter_mask | letter_mask << ASCII_CASE_OFFSET;
    }

    /// Returns the code points that are not members, as sorted and disjoint ranges.
    pub(super) fn to_complement(&self) -> Self {
        let mut sorted_ranges = self.ranges.clone();
        sorted_ranges.sort_unstable_by_key(|range| *range.start());
        let mut complement_ranges = Vec::new();
        let mut gap_start = FIRST_NON_ASCII_CODE_POINT;
        for range in sorted_ranges {
            if gap_start < *range.start() {
                complement_ranges.push(gap_start..=range.start() - 1);
            }
            gap_start = gap_start.max(range.end() + 1);
        }
        if gap_start <= CODE_POINT_MAX {
            complement_ranges.push(gap_start..=CODE_POINT_MAX);
        }
        Self { ascii_mask: !self.ascii_mask, ranges: complement_ranges }
    }

    /// Appends the class to `output` in regex-lite's syntax, which supports neither surrogate code
    /// points nor empty brackets.
    pub(super) fn write_to(&self, output: &mut String) {
        let mut ranges = Vec::new();
        let mut remaining_mask = self.ascii_mask;
        while remaining_mask != 0 {
            let range_start = remaining_mask.trailing_zeros();
            let range_end = range_start + (remaining_mask >> range_start).trailing_ones();
            ranges.push(range_start..=range_end - 1);
            remaining_mask &= u128::MAX.unbounded_shl(range_end);
        }
        ranges.extend(self.to_complement().to_complement().ranges);
        let mut class_items = String::new();
        for range in ranges {
            let start = char::from_u32(*range.start()).unwrap_or(FIRST_CHAR_AFTER_SURROGATES);
            let end = char::from_u32(*range.end()).unwrap_or(LAST_CHAR_BEFORE_SURROGATES);
            if start <= end {
                write_escaped_char(start, &mut class_items);
            }
            if start < end {
                class_items.push('-');
                write_escaped_char(end, &mut class_items);
            }
        }
        output.extend(["[", if class_items.is_empty() { r"^\s\S" } else { &class_items }, "]"]);
    }
}

/// Appends `literal` to `output`, escaped so that regex-lite parses it as a literal inside or
/// outside brackets.
pub(super) fn write_escaped_char(literal: char, output: &mut String) {
    // `<` and `>` are not escaped, because regex-lite parses `\<` and `\>` as word boundaries.
    if literal.is_ascii_punctuation() && !matches!(literal, '<' | '>') {
        output.push('\\');
    }
    output.push(literal);
}
