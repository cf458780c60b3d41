//! Parses `sasl.jaas.config`: one login module and its options.

use std::collections::BTreeMap;

use regex_lite::Regex;

/// The options of Kafka's PLAIN or SCRAM login module, by name.
pub struct JaasConfig(pub BTreeMap<String, String>);

const LOGIN_MODULES: [&str; 2] = [
    "org.apache.kafka.common.security.plain.PlainLoginModule",
    "org.apache.kafka.common.security.scram.ScramLoginModule",
];
const TOKEN_PATTERN: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s=;"']+"#;

impl JaasConfig {
    /// Parses `MODULE FLAG name="value" ...;`. An error never quotes `config_text`, which is secret.
    pub fn parse(config_text: &str) -> Result<Self, String> {
        let compile_regex =
            |pattern: &str| Regex::new(pattern).expect("the pattern is a valid regex");
        let option_pattern = format!(r"({TOKEN_PATTERN})\s*=\s*({TOKEN_PATTERN})");
        let config_regex = compile_regex(&format!(
            r"^\s*(\S+)\s+(?i:required|requisite|sufficient|optional)((?:\s+{option_pattern})*)\s*;?\s*$"
        ));
        let captures = config_regex.captures(config_text).ok_or(r#"expected MODULE required name="value" ...; on one line, or with \ at the end of each continued line"#)?;
        if !LOGIN_MODULES.contains(&&captures[1]) {
            return Err(format!("the login module must be {}", LOGIN_MODULES.join(" or ")));
        }
        Ok(Self(
            compile_regex(&option_pattern)
                .captures_iter(&captures[2])
                .map(|option_captures| {
                    (unquote_token(&option_captures[1]), unquote_token(&option_captures[2]))
                })
                .collect(),
        ))
    }
}

fn unquote_token(token: &str) -> String {
    if !token.starts_with(['"', '\'']) {
        return token.into();
    }
    let mut characters = token[1..token.len() - 1].chars();
    let read_character = || match characters.next()? {
        '\\' => characters.next().map(|escaped_character| match escaped_character {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            character => character,
        }),
        character => Some(character),
    };
    std::iter::from_fn(read_character).collect()
}

#[test]
fn options_parse_as_in_java_and_errors_omit_values() {
    let options = JaasConfig::parse(&format!(
        r#"{} required username='a b' password = "p\"; x=\\" user_c=d;"#,
        LOGIN_MODULES[0]
    ))
    .unwrap()
    .0;
    assert_eq!(Vec::from_iter(options.values()), [r#"p"; x=\"#, "d", "a b"]);
    for invalid_config in [
        format!(r#"{} required password="hidden"#, LOGIN_MODULES[1]),
        r#"Krb5 required password="hidden";"#.into(),
    ] {
        assert!(JaasConfig::parse(&invalid_config).is_err_and(|error| !error.contains("hidden")));
    }
}
