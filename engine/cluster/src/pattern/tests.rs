//! Tests of pattern compilation. The expected results are those of RE2/J 1.8, which Kafka 4.4 uses.

use super::{compile_topic_pattern, compile_transactional_id_pattern};

#[test]
fn re2j_syntax_is_accepted_with_the_same_meaning() {
    // Each row has a pattern, a name that matches it, and a name that does not.
    let test_cases = [
        (r"\Qa.b\E", "a.b", "axb"),
        (r"x\Qa.b", "xa.b", "xaxb"),
        (r"\Qab\E+", "abb", "abab"),
        (r"a+\Q\E?", "", "b"),
        (r"[\w-.]+", "a-b.c", "a,b"),
        (r"[a-c-e]", "-", "d"),
        (r"[--/]", ".", "a"),
        (r"[]a]+", "a", "b"),
        (r"[^]a]", "b", "a"),
        (r"[a[b]", "b", "c"),
        (r"[a&&b~~c]", "b", "d"),
        (r"[[:^alpha:]x]+", "x1", "y"),
        (r"[^\W\d]", "_", "1"),
        (r"\pL+\p{Nd}\p{Pd}\p{Pc}\p{Po}", "aZ1-_.", "aZ1_-."),
        (r"\P{Lu}\p{^Ll}\P{^Latin}", "aAb", "AAb"),
        (r"[\p{Greek}\pN]", "1", "a"),
        (r"a|\p{Han}", "a", "b"),
        (r"(?i)\p{Lu}\p{Any}", "a.", "1."),
        (r"(?i)[^k]", "a", "K"),
        (r"(?i)\x{212a}\x{17f}", "kS", "kk"),
        (r"(a(?i)b|c)d", "Cd", "CD"),
        (r"(?i:a(?-i)b)(?U)c*?(?)", "Abc", "ABc"),
        (r"\141\x62\x{63}\0?", "abc", "ab"),
        (r"a\_\-\.\<?\>?\é?\x{d800}?", "a_-.", "a_-x"),
        (r"a|{|b{,2}|c{01}|d{1", "a", "b"),
        (r"a{2}b{1,}c{0,1}?", "aabb", "abb"),
        (r"(?P<1st>a)(?<second>b)", "ab", "a"),
        (r"(?ms)^\Aa\B.\b\z$", "ab", "a."),
    ];
    for (pattern, matching_name, non_matching_name) in test_cases {
        let regex =
            compile_topic_pattern(pattern).unwrap_or_else(|error| panic!("{pattern}: {error}"));
        assert!(regex.is_match(matching_name), "{pattern} must match {matching_name}");
        assert!(!regex.is_match(non_matching_name), "{pattern} must not match {non_matching_name}");
    }
}

#[test]
fn patterns_that_re2j_rejects_are_rejected() {
    let invalid_patterns = r"a)(b (a [a [b-a] [a-\d] [[:word2:]] a** a*+ * (|+) a{1001} a{2,1} \ \1 \8 \C \E \Z
        \xg1 \x{110000} \x{} \u0041 \p \p{L \p{Letter} (?x)a (?=a) (?<!a) (?i-) (?P<a>x)(?P<a>y) (?P<>x)";
    for pattern in invalid_patterns.split_whitespace() {
        assert!(compile_topic_pattern(pattern).is_err(), "{pattern}");
    }
}

#[test]
fn transactional_id_pattern_matches_non_ascii_ids_and_rejects_unicode_classes() {
    let regex = compile_transactional_id_pattern(r"\Qé.\E[^a][à-ü].").unwrap();
    assert!(regex.is_match("é.ñö€") && !regex.is_match("é.aö€"));
    assert!(compile_transactional_id_pattern(r"\pL+").is_err());
}

#[test]
fn patterns_over_size_or_depth_limits_are_rejected() {
    let nested_groups = "(".repeat(16_000) + &")".repeat(16_000);
    let nested_repetitions = "a".to_string() + &r"*\Q\E".repeat(6_000);
    let oversized_pattern = "((a{1000}){1000}){1000}".to_string();
    for pattern in [r"\w".repeat(20_000), oversized_pattern, nested_groups, nested_repetitions] {
        assert!(compile_topic_pattern(&pattern).is_err(), "{pattern:.20}");
    }
}
