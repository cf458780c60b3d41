//! TLS with server authentication and with mutual authentication.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use uringlog_broker::{Broker, Settings};
use uringlog_cluster::access::Operation::Describe;

use super::*;

struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    fn new() -> Self {
        let mut certificate_params = CertificateParams::default();
        certificate_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(
            CertifiedIssuer::self_signed(certificate_params, KeyPair::generate().unwrap()).unwrap(),
        )
    }

    /// Returns a new private key followed by its certificate for `host`, in PEM format.
    fn issue_certificate(&self, host: &str) -> String {
        let key_pair = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "Smith, Jones");
        params.distinguished_name.push(DnType::CommonName, host);
        key_pair.serialize_pem() + &params.signed_by(&key_pair, &self.0).unwrap().pem()
    }

    fn start_node(&self, host: &str, setting_overrides: &[(&str, &str)]) -> TestNode {
        let server_pem = self.issue_certificate(host);
        let ca_pem = self.0.pem();
        start_secure_node(
            &[
                &[
                    ("listeners", "127.0.0.1:0,SSL://127.0.0.1:0"),
                    ("ssl.keystore.key", &server_pem),
                    ("ssl.truststore.certificates", &ca_pem),
                ][..],
                setting_overrides,
            ]
            .concat(),
        )
    }

    /// Connects to `node` with this certificate authority as the truststore.
    fn connect_client(
        &self,
        node: &TestNode,
        overrides: &[(&str, &str)],
    ) -> Result<Client, ClientError> {
        node.connect_secure_client(
            &[
                &[("security.protocol", "SSL"), ("ssl.truststore.certificates", &self.0.pem())][..],
                overrides,
            ]
            .concat(),
        )
    }
}

#[test]
fn records_round_trip_on_each_tls_version_and_backend() {
    let authority = CertificateAuthority::new();
    for (backend, version) in [("auto", "TLSv1.3"), ("plain", "TLSv1.2")] {
        let mut node = authority.start_node(
            "127.0.0.1",
            &[("io.backend", backend), ("ssl.enabled.protocols", version)],
        );
        let topic = node.create_topic(3, &[]);
        let mut rng = fastrand::Rng::with_seed(1);
        let values = Vec::from_iter((0..90).map(|record_index| {
            Vec::from_iter(
                std::iter::repeat_with(|| rng.u8(..))
                    .take([10, 20_000, 300_000][record_index % 3] + record_index),
            )
        }));
        let mut client = authority.connect_client(&node, &[]).unwrap();
        let correlation_ids = Vec::from_iter((0..).zip(&values).map(|(record_index, value)| {
            client
                .send_request(
                    &build_produce_request(
                        &topic,
                        1,
                        &[(record_index % 3, &build_batch(&[value]))],
                    ),
                    9,
                )
                .unwrap()
        }));
        correlation_ids.into_iter().for_each(|correlation_id| {
            assert_eq!(
                take_first_partition(
                    client.receive_response::<ProduceRequest>(9, correlation_id).unwrap()
                )
                .error_code,
                0
            )
        });
        // The second iteration runs after a restart, when the broker assumes that no record is in
        // the page cache.
        for _ in 0..2 {
            let mut request = build_fetch_request(&topic, &[(0, 0), (1, 0), (2, 0)]);
            request.topics[0].partitions[2].partition_max_bytes = 20 << 20;
            for (index, partition_data) in collect_partitions(
                authority.connect_client(&node, &[]).unwrap().call(&request).unwrap(),
            )
            .iter()
            .enumerate()
            {
                assert!(
                    decode_records(partition_data)
                        .iter()
                        .map(|record| record.value.as_ref().unwrap())
                        .eq(values.iter().skip(index).step_by(3))
                );
            }
            assert_eq!(node.stop_broker().zero_copy_send_bytes, 0);
            node.restart_broker(2);
        }
    }
}

#[test]
fn migrated_connection_preserves_tls_session_and_principal() {
    let authority = CertificateAuthority::new();
    let mut node = authority.start_node("127.0.0.1", &[("ssl.client.auth", "required")]);
    let topic = node.create_topic(2, &[]);
    let client_pem = authority.issue_certificate("client");
    node.set_acls(vec![build_allow_acl(
        r"CN=client,O=Smith\, Jones",
        Describe,
        ResourceType::Topic,
        &topic.name,
    )]);
    let mut client = authority.connect_client(&node, &[("ssl.keystore.key", &client_pem)]).unwrap();
    for partition in [[0; 50], [1; 50]].concat() {
        assert_eq!(
            client.call(&build_list_offsets_request(&topic, partition, -1)).unwrap().topics[0]
                .partitions[0]
                .error_code,
            0
        );
        assert_eq!(
            decode_error_code(
                collect_partitions(
                    client.call(&build_fetch_request(&topic, &[(partition, 0)])).unwrap()
                )[0]
                .error_code
            ),
            Some(TopicAuthorizationFailed)
        );
    }
}

#[test]
fn untrusted_missing_or_hostname_mismatched_certificate_is_rejected() {
    let authority = CertificateAuthority::new();
    let untrusted_authority = CertificateAuthority::new();
    let node = authority.start_node("elsewhere", &[("ssl.client.auth", "required")]);
    let client_pem = authority.issue_certificate("client");
    let untrusted_pem = untrusted_authority.issue_certificate("client");
    let no_hostname_check_setting = ("ssl.endpoint.identification.algorithm", "");
    let client_keystore = ("ssl.keystore.key", &*client_pem);
    authority.connect_client(&node, &[no_hostname_check_setting, client_keystore]).unwrap();
    let connect_results = [
        authority.connect_client(&node, &[client_keystore]),
        untrusted_authority.connect_client(&node, &[no_hostname_check_setting, client_keystore]),
        authority.connect_client(&node, &[no_hostname_check_setting]),
        authority.connect_client(
            &node,
            &[no_hostname_check_setting, ("ssl.keystore.key", &untrusted_pem)],
        ),
    ];
    connect_results.into_iter().for_each(|connect_result| {
        assert!(
            matches!(connect_result, Err(ClientError::Authentication(..))),
            "{connect_result:?}"
        )
    });
    assert!(node.connect_secure_client(&[]).is_err());
}

#[test]
fn self_signed_certificate_is_accepted_only_if_trusted_and_unexpired() {
    let can_connect = |expiry_year, is_trusted: bool, host: &str| {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(expiry_year, 1, 1);
        let self_signed_pem = params.self_signed(&key).unwrap().pem();
        let unrelated_authority = CertificateAuthority::new();
        let node = unrelated_authority.start_node(
            "unused",
            &[("ssl.keystore.key", &(key.serialize_pem() + &self_signed_pem))],
        );
        unrelated_authority
            .connect_client(
                &node,
                &[("ssl.truststore.certificates", &*self_signed_pem)][..usize::from(is_trusted)],
            )
            .is_ok()
    };
    let test_cases = [
        (4000, true, "127.0.0.1"),
        (2000, true, "127.0.0.1"),
        (4000, false, "127.0.0.1"),
        (4000, true, "elsewhere"),
    ];
    assert_eq!(
        test_cases.map(|(year, is_trusted, host)| can_connect(year, is_trusted, host)),
        [true, false, false, false]
    );
}

#[test]
fn startup_fails_with_invalid_tls_settings() {
    let first_pem = CertificateAuthority::new().issue_certificate("a");
    let second_pem = CertificateAuthority::new().issue_certificate("b");
    let mismatched_pem = format!(
        "{}{}",
        &second_pem[..second_pem.find("-----BEGIN CERT").unwrap()],
        &first_pem[first_pem.find("-----BEGIN CERT").unwrap()..]
    );
    for (setting, expected) in [
        (("ssl.keystore.key", ""), "set ssl.keystore.location"),
        (("ssl.keystore.key", &mismatched_pem), "cannot be used"),
        (("ssl.keystore.location", "/nowhere"), "cannot read /nowhere"),
        (("ssl.keystore.location", "Cargo.toml"), "as PKCS #12"),
        (("ssl.client.auth", "required"), "set ssl.truststore.location"),
        (("ssl.enabled.protocols", "TLSv1.1"), "must allow TLSv1.3"),
        (("ssl.cipher.suites", "TLS_RSA_WITH_AES_128_CBC_SHA"), "must allow TLSv1.3"),
        (("listeners", "SSL://:0"), "--allow-anonymous"),
        (("controller.quorum.voters", "1@127.0.0.1:1,2@127.0.0.1:2"), "cluster.secret.file"),
        (("sasl.enabled.mechanisms", ""), "is empty"),
    ] {
        let mut settings = Settings::new([
            ("listeners", "SSL://127.0.0.1:0,SASL_SSL://127.0.0.1:0"),
            ("ssl.keystore.key", &first_pem),
            setting,
        ])
        .unwrap();
        let directory = tempfile::tempdir().unwrap();
        settings.data_directory = directory.path().into();
        assert!(!format!("{settings:?}").contains("PRIVATE"));
        settings.temporary = true;
        let error_message = Broker::start(settings).err().unwrap().to_string();
        assert!(error_message.contains(expected), "{error_message}");
    }
}
