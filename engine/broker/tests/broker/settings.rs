//! Parsing of settings from key-value pairs and from properties files in various encodings.

use uringlog_broker::Settings;
use uringlog_broker::settings::{list_names, read_settings_file};

const CANONICAL_PROPERTIES: &str =
    "# a broker\nlog.dirs=/data/é\nnum.partitions=3\nlog.segment.bytes=2097152\n";

fn parse_settings_file(file_bytes: &[u8]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, file_bytes).unwrap();
    let setting_pairs = read_settings_file(file.path()).map_err(|error| error.to_string())?;
    Ok(format!(
        "{:?}",
        Settings::new(setting_pairs.iter().map(|(name, value)| (&**name, &**value))).unwrap()
    ))
}

#[test]
fn encoding_and_whitespace_variants_parse_identically() {
    let expected_settings = parse_settings_file(CANONICAL_PROPERTIES.as_bytes()).unwrap();
    assert!(
        expected_settings.contains("\"/data/é\"")
            && expected_settings.contains("default_partition_count: 3")
            && expected_settings.contains("2097152")
    );
    let utf16_bytes = format!("\u{feff}{CANONICAL_PROPERTIES}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let file_variants: [Vec<u8>; 8] = [
        CANONICAL_PROPERTIES.replace('\n', "\r\n").into(),
        format!("\u{feff}{}", CANONICAL_PROPERTIES.trim_end()).into(),
        CANONICAL_PROPERTIES.replace('=', " = ").replace('\n', " \t\n\n  ").into(),
        CANONICAL_PROPERTIES.replace('=', ": ").into(),
        CANONICAL_PROPERTIES.replace("2097152", "2 mib").into(),
        CANONICAL_PROPERTIES.replace("=3", "=9\nnum.partitions=\\\n    3").into(),
        [b"# caf\xe9\n", CANONICAL_PROPERTIES.as_bytes()].concat(),
        utf16_bytes,
    ];
    for file_variant in file_variants {
        assert_eq!(
            parse_settings_file(&file_variant).as_ref(),
            Ok(&expected_settings),
            "{}",
            String::from_utf8_lossy(&file_variant)
        );
    }
}

#[test]
fn invalid_line_error_reports_location_and_reason() {
    for (text, expected) in [
        (
            &b"\nnum.partitons=3"[..],
            "line 2: unknown setting 'num.partitons'; the nearest is 'num.partitions'",
        ),
        (b"retention.ms=5", "the nearest is 'log.retention.ms'"),
        (b"log.segment.bytes=big", "invalid value 'big' for log.segment.bytes"),
        (b"sasl.enabled.mechanisms=PLAIN,GSSAPI", "GSSAPI is not supported"),
        (b"authorizer.class.name=com.example.Own", "StandardAuthorizer is supported"),
        (
            b"listener.name.a.plain.sasl.server.callback.handler.class=Ldap",
            "this value is not supported",
        ),
        (b"connections.max.reauth.ms=1000", "this value is not supported"),
        (b"super.users=User:a,User:b", "expected User:NAME;"),
        (b"sasl.jaas.config=Module required password=hunter2", "invalid value '[hidden]'"),
        (b"ssl.keystore.key=-----BEGIN\nhunter2", "line 2: this line is not a known setting"),
        (b"ssl.key.password=a\nhunter2.b", "line 2: this line is not a known setting"),
        (b"ssl.client.auth=none \\\nssl.key.password=hunter2", "stray backslash"),
        (
            b"ssl.keystore.kye=-----BEGIN\nhunter2\nhunter2=",
            "line 3: this line is not a known setting",
        ),
        (b"lgo.retention.hours=1", "the nearest is 'log.retention.hours'"),
        (b"log.retention.weeks.max=1", "unknown setting"),
        (b"kafka.log.dirs=/a", "unknown setting"),
        (b"server.num.partitions=1", "unknown setting"),
        (b"data.dir=/a", "unknown setting"),
        (b"acme.authentication.required=true", "this unknown setting is not supported"),
        (b"confluent.authorizer.access.rule.providers=CONFLUENT", "this value is not supported"),
        (b"confluent.value.schema.validation=true", "this value is not supported"),
        (b"quota.producer.default=1000", "this value is not supported"),
        (b"broker.id=-2", "invalid value '-2' for broker.id"),
        (b"log.dirs=/a,/b", "expected one directory"),
        (b"log.dirs=/data # fast disk", "would be part of the path"),
        (b"log.dirs=/caf\xe9", "line 1: this is not UTF-8"),
    ] {
        let error = parse_settings_file(text).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn inconsistent_listener_and_quorum_settings_are_rejected() {
    let voters = ("controller.quorum.voters", "1@a:1,2@b:1");
    for (properties, expected) in [
        (&[("listeners", "INNER://:1")][..], "listener.security.protocol.map"),
        (&[("advertised.listeners", "SSL://a:1")], "listeners has no listener with that name"),
        (
            &[("listener.name.typo.ssl.client.auth", "required")],
            "listeners has no listener with that name",
        ),
        (&[("broker.id", "-1"), voters], "its own node.id"),
        (&[("process.roles", "broker")], "controller.quorum.voters"),
        (&[("process.roles", "controller"), voters], "every node is a broker"),
        (&[("controller.quorum.bootstrap.servers", "a:1,b:1")], "controller.quorum.voters"),
    ] {
        let error = Settings::new(properties.iter().copied()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let hostless_properties =
        [("listeners", "PLAINTEXT://:9092"), ("advertised.listeners", "PLAINTEXT://:9092")];
    assert_eq!(Settings::new(hostless_properties).unwrap().advertise, None);
    parse_settings_file(
        b"group.consumer.heartbeat.interval.ms=60s\ngroup.consumer.session.timeout.ms=90s",
    )
    .unwrap();
}

#[test]
fn unset_node_id_does_not_override_an_explicit_id() {
    for properties in
        [[("broker.id", "-1"), ("node.id", "7")], [("broker.id", "7"), ("node.id", "-1")]]
    {
        let voters = ("controller.quorum.voters", "7@a:1");
        let settings = Settings::new(properties.into_iter().chain([voters])).unwrap();
        assert!(format!("{settings:?}").contains("node_id: 7"));
    }
}

#[test]
fn finer_time_unit_takes_precedence_regardless_of_order() {
    let format_settings = |properties: &[(&str, &str)]| {
        format!("{:?}", Settings::new(properties.iter().copied()).unwrap())
    };
    let expected = format_settings(&[("log.retention.ms", "7200000")]);
    assert_eq!(format_settings(&[("log.retention.hours", "2")]), expected);
    assert_eq!(
        format_settings(&[("log.retention.ms", "2h"), ("log.retention.hours", "9")]),
        expected
    );
    assert_eq!(
        format_settings(&[("log.retention.minutes", "120"), ("log.retention.hours", "9")]),
        expected
    );
}

#[test]
fn every_setting_is_documented() {
    let read_page = |page_name| {
        std::fs::read_to_string(format!("{}/../../docs/{page_name}.md", env!("CARGO_MANIFEST_DIR")))
            .unwrap()
    };
    let documentation = ["cluster", "configuration", "operations", "security", "transactions"]
        .map(read_page)
        .concat();
    let topic_setting_names = uringlog_storage::config::SETTINGS.iter().map(|setting| setting.name);
    let undocumented_names: Vec<_> = list_names()
        .chain(topic_setting_names)
        .filter(|name| !documentation.contains(&format!("`{name}`")))
        .collect();
    assert_eq!(undocumented_names, [""; 0]);
}
