//! TLS, authentication, authorization and quotas. Each test node has a plaintext listener, whose
//! clients are super users, and a secure listener.

mod acls;
mod authentication;
mod authorization;
mod deleted_users;
mod quotas;
mod tls;

use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_wire::ClientError;
use uringlog_wire::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use uringlog_wire::messages::create_acls_request::AclCreation;
use uringlog_wire::messages::delete_acls_request::DeleteAclsFilter;
use uringlog_wire::security::{ClientSecurity, ScramHash};

use crate::support::*;

const PASSWORD: &str = "correct horse";

fn start_secure_node(setting_overrides: &[(&str, &str)]) -> TestNode {
    let default_settings = [
        ("listeners", "127.0.0.1:0,SASL_PLAINTEXT://127.0.0.1:0"),
        ("super.users", "User:ANONYMOUS"),
        ("connection.failed.authentication.delay.ms", "0"),
    ];
    TestNode::start(&[&default_settings[..], setting_overrides].concat())
}

fn build_client_security(properties: &[(&str, &str)]) -> ClientSecurity {
    ClientSecurity::new(&|requested_name| {
        properties.iter().rfind(|(name, _)| *name == requested_name).map(|(_, value)| *value)
    })
    .unwrap()
}

fn build_sasl_properties<'a>(
    mechanism: &'a str,
    user: &'a str,
    password: &'a str,
) -> [(&'a str, &'a str); 4] {
    [
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", mechanism),
        ("sasl.username", user),
        ("sasl.password", password),
    ]
}

fn build_allow_acl(
    user: &str,
    operation: Operation,
    resource_type: ResourceType,
    resource_name: &str,
) -> AclCreation {
    let acl = AclCreation::default()
        .with_principal(build_str_bytes(&format!("User:{user}")))
        .with_host("*".into())
        .with_permission_type(3);
    acl.with_operation(operation as i8)
        .with_resource_type(resource_type as i8)
        .with_resource_name(build_str_bytes(resource_name))
        .with_resource_pattern_type(3)
}

fn build_describe_all_acls_request() -> DescribeAclsRequest {
    let request = DescribeAclsRequest::default()
        .with_resource_name_filter(None)
        .with_principal_filter(None)
        .with_host_filter(None);
    request
        .with_resource_type_filter(1)
        .with_pattern_type_filter(1)
        .with_operation(1)
        .with_permission_type(1)
}

fn build_delete_all_acls_request() -> DeleteAclsRequest {
    let filter = DeleteAclsFilter::default()
        .with_resource_name_filter(None)
        .with_principal_filter(None)
        .with_host_filter(None);
    DeleteAclsRequest::default().with_filters(vec![
        filter
            .with_resource_type_filter(1)
            .with_pattern_type_filter(1)
            .with_operation(1)
            .with_permission_type(1),
    ])
}

fn build_upsert_user_request(user: &str, hash: ScramHash) -> AlterUserScramCredentialsRequest {
    let credential = ScramCredentialUpsertion::default()
        .with_name(build_str_bytes(user))
        .with_mechanism(hash as i8)
        .with_iterations(4096);
    let credential = credential.with_salt("salt".into()).with_salted_password(
        hash.derive_salted_password(PASSWORD.as_bytes(), b"salt", 4096).into(),
    );
    AlterUserScramCredentialsRequest::default().with_upsertions(vec![credential])
}

impl TestNode {
    /// Returns the address of the SASL or TLS listener.
    fn get_secure_address(&self) -> Address {
        std::env::var("URINGLOG_TEST_KAFKA_SASL").map_or_else(
            |_| self.broker().addresses()[1].into(),
            |address| address.parse().unwrap(),
        )
    }

    fn connect_secure_client(&self, properties: &[(&str, &str)]) -> Result<Client, ClientError> {
        Client::connect_with_security(
            &build_client_security(properties),
            &self.get_secure_address(),
            "test",
            TEST_TIMEOUT,
        )
    }

    /// Creates a SCRAM-SHA-256 credential for `user`, and returns a client authenticated with it.
    fn create_user_and_connect(&mut self, user: &str) -> Client {
        assert_eq!(
            decode_error_code(
                self.client
                    .call(&build_upsert_user_request(user, ScramHash::Sha256))
                    .unwrap()
                    .results[0]
                    .error_code
            ),
            None
        );
        let mut client = None;
        wait_until!({
            client = self
                .connect_secure_client(&build_sasl_properties("SCRAM-SHA-256", user, PASSWORD))
                .ok();
            client.is_some()
        });
        client.unwrap()
    }

    /// Replaces all ACLs with `acls`, and waits until DescribeAcls returns `acls.len()` ACLs.
    fn set_acls(&mut self, acls: Vec<AclCreation>) {
        let wait_for_acl_count = |client: &mut Client, expected_count: usize| {
            wait_until!({
                client
                    .call(&build_describe_all_acls_request())
                    .unwrap()
                    .resources
                    .iter()
                    .map(|resource| resource.acls.len())
                    .sum::<usize>()
                    == expected_count
            })
        };
        self.client.call(&build_delete_all_acls_request()).unwrap();
        wait_for_acl_count(&mut self.client, 0);
        let creation_results =
            self.client.call(&CreateAclsRequest::default().with_creations(acls)).unwrap().results;
        assert!(
            creation_results.iter().all(|result| result.error_code == 0),
            "{creation_results:?}"
        );
        wait_for_acl_count(&mut self.client, creation_results.len());
    }
}
