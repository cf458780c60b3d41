//! Formats a certificate's subject in Java's RFC 2253 form, which Kafka uses as the principal name.

use x509_parser::asn1_rs::ToDer;
use x509_parser::x509::AttributeTypeAndValue;

const ATTRIBUTE_KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

/// Returns the subject of the DER `certificate`, such as `CN=orders,O=Example`, or `None` if it is empty or malformed.
pub fn parse_subject(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let relative_names = certificate.subject().iter().map(|relative_name| {
        Some(relative_name.iter().map(format_attribute).collect::<Option<Vec<_>>>()?.join("+"))
    });
    let mut relative_names: Vec<_> = relative_names.collect::<Option<_>>()?;
    relative_names.reverse();
    (!relative_names.is_empty()).then(|| relative_names.join(","))
}

fn format_attribute(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let oid = attribute.attr_type().to_id_string();
    let keyword = ATTRIBUTE_KEYWORDS
        .iter()
        .find(|(keyword_oid, _)| *keyword_oid == oid)
        .map(|(_, keyword)| *keyword);
    let (Some(keyword), Ok(attribute_text)) = (keyword, attribute.as_str()) else {
        let hex_value = String::from_iter(
            attribute.attr_value().to_der_vec().ok()?.iter().map(|byte| format!("{byte:02x}")),
        );
        return Some(format!("{}=#{hex_value}", keyword.unwrap_or(&oid)));
    };
    let trimmed_range = attribute_text.len() - attribute_text.trim_start_matches(' ').len()
        ..attribute_text.trim_end_matches(' ').len();
    let escaped_characters = attribute_text.char_indices().flat_map(|(index, character)| {
        (r#",=+<>#;"\"#.contains(character) || !trimmed_range.contains(&index))
            .then_some('\\')
            .into_iter()
            .chain([character])
    });
    Some(format!("{keyword}={}", String::from_iter(escaped_characters)))
}
