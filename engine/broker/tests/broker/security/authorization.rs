//! The ACLs that each API requires. With `URINGLOG_TEST_KAFKA` and `URINGLOG_TEST_KAFKA_SASL` set,
//! the same checks run against Apache Kafka.

use std::collections::BTreeSet;

use uringlog_cluster::access::CLUSTER_NAME;
use uringlog_cluster::access::Operation::*;
use uringlog_cluster::access::ResourceType::{
    Cluster, Group, Topic, TransactionalId as Transaction,
};
use uringlog_storage::raw::ProducerId;
use uringlog_wire::protocol::Request;

use super::*;

/// The APIs that require no ACL, since clients use them for authentication and broker discovery.
const UNRESTRICTED_APIS: [ApiKey; 4] =
    [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate, ApiKey::DescribeCluster];

/// Builds a default message of type `$message_type` with the listed fields set.
macro_rules! build_message {
    ($message_type:path { $($field:ident: $value:expr),* $(,)? }) => {{
        let mut message = <$message_type>::default();
        $(message.$field = $value;)*
        message
    }};
}

/// An existing topic, group and transactional id, and the name of a nonexistent topic.
struct TestResources {
    topic: TestTopic,
    group: GroupId,
    transactional_id: TransactionalId,
    nonexistent_topic: TopicName,
}

/// An ACL that a request requires. The variant states how the response reports its absence.
#[derive(Clone, Copy, Debug, PartialEq)]
enum RequiredAcl {
    /// The response contains the authorization error code of the resource type.
    ErrorCode(Operation, ResourceType),
    /// Like `ErrorCode`, for an operation on `TestResources::nonexistent_topic`.
    NonexistentTopic(Operation),
    /// The response omits the resource from its listing.
    OmittedFromListing(Operation, ResourceType),
}
use RequiredAcl::*;

/// A [`RequiredAcl`] applied to a resource of [`TestResources`].
struct ResolvedAcl<'a> {
    operation: Operation,
    resource_type: ResourceType,
    name: &'a str,
}

struct AuthorizationChecker {
    node: TestNode,
    client: Client,
    checked_api_keys: BTreeSet<i16>,
    failures: Vec<String>,
}

impl TestResources {
    fn new(node: &mut TestNode) -> Self {
        let topic = node.create_topic(1, &[]);
        let group = node.create_group_id();
        let transactional_id = TransactionalId(generate_topic_name().0);
        assert_eq!(node.commit_offset(&build_commit_request(&group, &topic, 0, 0)), None);
        node.client
            .call_with_version(
                &build_message!(FindCoordinatorRequest {
                    key: transactional_id.0.clone(),
                    key_type: 1
                }),
                3,
            )
            .unwrap();
        let init_request = build_message!(InitProducerIdRequest {
            transactional_id: Some(transactional_id.clone()),
            transaction_timeout_ms: 60_000
        });
        wait_until!(node.client.call_with_version(&init_request, 4).unwrap().error_code == 0);
        Self { topic, group, transactional_id, nonexistent_topic: generate_topic_name() }
    }

    fn resolve_acl(&self, required_acl: RequiredAcl) -> ResolvedAcl<'_> {
        match required_acl {
            NonexistentTopic(operation) => {
                ResolvedAcl { operation, resource_type: Topic, name: &self.nonexistent_topic }
            }
            ErrorCode(operation, resource_type) | OmittedFromListing(operation, resource_type) => {
                let name: &str = match resource_type {
                    Topic => &self.topic.name,
                    Group => &self.group,
                    Transaction => &self.transactional_id,
                    _ => CLUSTER_NAME,
                };
                ResolvedAcl { operation, resource_type, name }
            }
        }
    }

    fn build_acl(&self, user: &str, required_acl: RequiredAcl) -> AclCreation {
        let ResolvedAcl { operation, resource_type, name } = self.resolve_acl(required_acl);
        build_allow_acl(user, operation, resource_type, name)
    }

    /// Returns whether `response`, in `Debug` format, reports that `required_acl` is missing.
    fn is_denied(&self, response: &str, required_acl: RequiredAcl) -> bool {
        let ResolvedAcl { resource_type, name, .. } = self.resolve_acl(required_acl);
        let authorization_error = match resource_type {
            _ if matches!(required_acl, OmittedFromListing(..)) => return !response.contains(name),
            Topic => TopicAuthorizationFailed,
            Group => GroupAuthorizationFailed,
            Transaction => TransactionalIdAuthorizationFailed,
            _ => ClusterAuthorizationFailed,
        };
        let filtered_response = response.replace("topic_config_error_code", "");
        filtered_response.split("error_code: ").skip(1).any(|suffix| {
            suffix.split([',', ' ']).next() == Some(&authorization_error.code().to_string())
        })
    }
}

impl AuthorizationChecker {
    /// Checks that each version of request `R` from `min_version` is denied if any one of
    /// `required_acls` is missing, and that the latest version is allowed with exactly
    /// `required_acls`.
    fn check_api<R: Request<Response: std::fmt::Debug>>(
        &mut self,
        min_version: i16,
        required_acls: &[RequiredAcl],
        build_request: impl Fn(&TestResources, i16) -> R,
    ) {
        let resources = TestResources::new(&mut self.node);
        let api_key = ApiKey::try_from(R::KEY).unwrap();
        let supported_apis =
            self.client.call_with_version(&ApiVersionsRequest::default(), 0).unwrap().api_keys;
        let max_version = supported_apis
            .iter()
            .find(|api_version| api_version.api_key == R::KEY)
            .unwrap()
            .max_version
            .min(if api_key == ApiKey::AddPartitionsToTxn { 3 } else { R::VERSIONS.max });
        for missing_acl in required_acls.iter().copied().map(Some).chain([None]) {
            let granted_acls = required_acls
                .iter()
                .filter(|required_acl| Some(**required_acl) != missing_acl)
                .map(|required_acl| resources.build_acl("alice", *required_acl));
            let other_user_acls =
                required_acls.iter().map(|required_acl| resources.build_acl("bob", *required_acl));
            self.node.set_acls(granted_acls.chain(other_user_acls).collect());
            for version in missing_acl.map_or(max_version, |_| min_version)..=max_version {
                let result =
                    self.client.call_with_version(&build_request(&resources, version), version);
                let response = format!(
                    "{:?}",
                    result.unwrap_or_else(|error| panic!("{api_key:?} {version}: {error}"))
                );
                let denied_acls = Vec::from_iter(
                    required_acls
                        .iter()
                        .filter(|required_acl| resources.is_denied(&response, **required_acl)),
                );
                if !missing_acl.map_or(denied_acls.is_empty(), |required_acl| {
                    denied_acls.contains(&&required_acl)
                }) {
                    self.failures
                        .push(format!("{api_key:?} {version} without {missing_acl:?}: {response}"));
                }
            }
            if missing_acl.is_some() {
                assert_eq!(self.node.list_offset(&resources.topic, 0, -1).offset, 0, "{api_key:?}");
                assert_eq!(
                    self.node.fetch_committed_offset(&resources.group, &resources.topic, 0),
                    0,
                    "{api_key:?}"
                );
                assert_eq!(
                    decode_error_code(
                        self.node.fetch_metadata(&resources.nonexistent_topic, false).error_code
                    ),
                    Some(UnknownTopicOrPartition),
                    "{api_key:?}"
                );
            }
        }
        self.checked_api_keys.insert(R::KEY);
    }

    fn check_record_apis(&mut self) {
        self.check_api(3, &[ErrorCode(Write, Topic)], |resources, _| {
            build_produce_request(&resources.topic, -1, &[(0, &build_batch(&[b"v"]))])
        });
        self.check_api(
            3,
            &[ErrorCode(Write, Topic), ErrorCode(Write, Transaction)],
            |resources, _| {
                let mut builder = BatchBuilder::default();
                builder.push(get_unix_time_ms(), None, Some(b"v"), &[]);
                let batch = builder.finish_in_transaction(
                    Codec::None,
                    BatchProducer { id: ProducerId(1), epoch: 0, base_sequence: 0 },
                );
                build_produce_request(&resources.topic, -1, &[(0, &batch.into())])
                    .with_transactional_id(Some(resources.transactional_id.clone()))
            },
        );
        self.check_api(4, &[ErrorCode(Read, Topic)], |resources, _| {
            build_fetch_request(&resources.topic, &[(0, 0)])
        });
        self.check_api(1, &[ErrorCode(Describe, Topic)], |resources, _| {
            build_list_offsets_request(&resources.topic, 0, -1)
        });
        self.check_api(2, &[ErrorCode(Describe, Topic)], |resources, _| {
            use offset_for_leader_epoch_request::OffsetForLeaderTopic;
            build_message!(OffsetForLeaderEpochRequest {
                topics: vec![build_message!(OffsetForLeaderTopic {
                    topic: resources.topic.name.clone(),
                    partitions: vec![Default::default()]
                })]
            })
        });
        self.check_api(0, &[ErrorCode(Delete, Topic)], |resources, _| {
            use delete_records_request::DeleteRecordsTopic;
            build_message!(DeleteRecordsRequest {
                topics: vec![build_message!(DeleteRecordsTopic {
                    name: resources.topic.name.clone(),
                    partitions: vec![Default::default()]
                })]
            })
        });
        self.check_api(0, &[ErrorCode(IdempotentWrite, Cluster)], |_, _| {
            build_message!(InitProducerIdRequest { transactional_id: None })
        });
    }

    fn check_topic_apis(&mut self) {
        let build_metadata_request = |name: &TopicName| {
            build_message!(MetadataRequest {
                topics: Some(vec![build_message!(metadata_request::MetadataRequestTopic {
                    name: Some(name.clone())
                })])
            })
        };
        self.check_api(0, &[ErrorCode(Describe, Topic)], |resources, _| {
            build_metadata_request(&resources.topic.name)
        });
        self.check_api(1, &[OmittedFromListing(Describe, Topic)], |_, _| {
            build_message!(MetadataRequest { topics: None })
        });
        self.check_api(
            0,
            &[NonexistentTopic(Describe), NonexistentTopic(Create)],
            |resources, _| build_metadata_request(&resources.nonexistent_topic),
        );
        self.check_api(2, &[NonexistentTopic(Create)], |resources, _| {
            build_message!(CreateTopicsRequest {
                topics: vec![build_creatable_topic(&resources.nonexistent_topic, 1, &[])]
            })
        });
        self.check_api(0, &[ErrorCode(Alter, Topic)], |resources, _| {
            use create_partitions_request::CreatePartitionsTopic;
            build_message!(CreatePartitionsRequest {
                timeout_ms: 30_000,
                topics: vec![build_message!(CreatePartitionsTopic {
                    name: resources.topic.name.clone(),
                    count: 2,
                    assignments: None
                })]
            })
        });
        self.check_api(1, &[ErrorCode(Delete, Topic)], |resources, version| match version {
            6.. => build_message!(DeleteTopicsRequest {
                timeout_ms: 30_000,
                topics: vec![build_message!(delete_topics_request::DeleteTopicState {
                    topic_id: resources.topic.id
                })]
            }),
            _ => build_message!(DeleteTopicsRequest {
                timeout_ms: 30_000,
                topic_names: vec![resources.topic.name.clone()]
            }),
        });
        for (resource_type, config_resource_type) in
            [(Topic, TOPIC_RESOURCE), (Cluster, BROKER_RESOURCE)]
        {
            let get_resource_name = |resources: &TestResources| {
                if config_resource_type == TOPIC_RESOURCE {
                    resources.topic.name.0.clone()
                } else {
                    StrBytes::default()
                }
            };
            self.check_api(1, &[ErrorCode(DescribeConfigs, resource_type)], |resources, _| {
                build_message!(DescribeConfigsRequest {
                    resources: vec![build_message!(
                        describe_configs_request::DescribeConfigsResource {
                            resource_type: config_resource_type,
                            resource_name: get_resource_name(resources)
                        }
                    )]
                })
            });
            self.check_api(0, &[ErrorCode(AlterConfigs, resource_type)], |resources, _| {
                build_message!(AlterConfigsRequest {
                    resources: vec![build_message!(alter_configs_request::AlterConfigsResource {
                        resource_type: config_resource_type,
                        resource_name: get_resource_name(resources)
                    })]
                })
            });
            self.check_api(0, &[ErrorCode(AlterConfigs, resource_type)], |resources, _| {
                use incremental_alter_configs_request::AlterConfigsResource;
                build_message!(IncrementalAlterConfigsRequest {
                    resources: vec![build_message!(AlterConfigsResource {
                        resource_type: config_resource_type,
                        resource_name: get_resource_name(resources)
                    })]
                })
            });
        }
    }

    fn check_group_apis(&mut self) {
        let build_member_name = || build_str_bytes("member");
        let read_acls = [ErrorCode(Read, Group)];
        for (resource_type, key_type) in [(Group, 0), (Transaction, 1)] {
            self.check_api(
                key_type.into(),
                &[ErrorCode(Describe, resource_type)],
                |resources, version| {
                    let key = build_str_bytes(
                        resources.resolve_acl(ErrorCode(Describe, resource_type)).name,
                    );
                    match version {
                        4.. => build_message!(FindCoordinatorRequest {
                            key_type: key_type,
                            coordinator_keys: vec![key]
                        }),
                        _ => {
                            build_message!(FindCoordinatorRequest { key_type: key_type, key: key })
                        }
                    }
                },
            );
        }
        self.check_api(0, &read_acls, |resources, _| build_join_request(&resources.group));
        self.check_api(0, &read_acls, |resources, _| {
            build_message!(SyncGroupRequest {
                group_id: resources.group.clone(),
                protocol_type: Some(build_member_name()),
                protocol_name: Some(build_member_name())
            })
        });
        self.check_api(0, &read_acls, |resources, _| {
            build_message!(HeartbeatRequest { group_id: resources.group.clone() })
        });
        self.check_api(0, &read_acls, |resources, _| {
            build_message!(LeaveGroupRequest { group_id: resources.group.clone() })
        });
        self.check_api(0, &[ErrorCode(Read, Group), ErrorCode(Describe, Topic)], |resources, _| {
            build_consumer_join_request(&resources.group, "member", &resources.topic.name)
        });
        self.check_api(2, &[ErrorCode(Read, Group), ErrorCode(Read, Topic)], |resources, _| {
            build_commit_request(&resources.group, &resources.topic, 0, 5)
        });
        self.check_api(
            1,
            &[ErrorCode(Describe, Group), ErrorCode(Describe, Topic)],
            |resources, version| {
                use offset_fetch_request::*;
                let TestTopic { name, id } = resources.topic.clone();
                if version < 8 {
                    return build_message!(OffsetFetchRequest {
                        group_id: resources.group.clone(),
                        topics: Some(vec![build_message!(OffsetFetchRequestTopic {
                            name: name,
                            partition_indexes: vec![0]
                        })])
                    });
                }
                let topic = build_message!(OffsetFetchRequestTopics {
                    name: name,
                    topic_id: id,
                    partition_indexes: vec![0]
                });
                build_message!(OffsetFetchRequest {
                    groups: vec![build_message!(OffsetFetchRequestGroup {
                        group_id: resources.group.clone(),
                        topics: Some(vec![topic])
                    })]
                })
            },
        );
        self.check_api(0, &[ErrorCode(Delete, Group), ErrorCode(Read, Topic)], |resources, _| {
            let topic = build_message!(offset_delete_request::OffsetDeleteRequestTopic {
                name: resources.topic.name.clone(),
                partitions: vec![Default::default()]
            });
            build_message!(OffsetDeleteRequest {
                group_id: resources.group.clone(),
                topics: vec![topic]
            })
        });
        self.check_api(0, &[OmittedFromListing(Describe, Group)], |_, _| {
            ListGroupsRequest::default()
        });
        self.check_api(0, &[ErrorCode(Describe, Group)], |resources, _| {
            build_message!(DescribeGroupsRequest { groups: vec![resources.group.clone()] })
        });
        self.check_api(0, &[ErrorCode(Describe, Group)], |resources, _| {
            build_message!(ConsumerGroupDescribeRequest {
                group_ids: vec![resources.group.clone()]
            })
        });
        self.check_api(0, &[ErrorCode(Delete, Group)], |resources, _| {
            build_message!(DeleteGroupsRequest { groups_names: vec![resources.group.clone()] })
        });
    }

    fn check_transaction_apis(&mut self) {
        let write_acl = ErrorCode(Write, Transaction);
        self.check_api(0, &[write_acl], |resources, _| {
            build_message!(InitProducerIdRequest {
                transactional_id: Some(resources.transactional_id.clone()),
                transaction_timeout_ms: 1000
            })
        });
        self.check_api(0, &[write_acl, ErrorCode(Write, Topic)], |resources, _| {
            let topic = build_message!(add_partitions_to_txn_request::AddPartitionsToTxnTopic {
                name: resources.topic.name.clone(),
                partitions: vec![0]
            });
            build_message!(AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: resources.transactional_id.clone(),
                v3_and_below_topics: vec![topic]
            })
        });
        self.check_api(0, &[write_acl, ErrorCode(Read, Group)], |resources, _| {
            build_message!(AddOffsetsToTxnRequest {
                transactional_id: resources.transactional_id.clone(),
                group_id: resources.group.clone()
            })
        });
        self.check_api(
            0,
            &[write_acl, ErrorCode(Read, Group), ErrorCode(Read, Topic)],
            |resources, _| {
                let topic =
                    build_message!(txn_offset_commit_request::TxnOffsetCommitRequestTopic {
                        name: resources.topic.name.clone(),
                        topic_id: resources.topic.id,
                        partitions: vec![Default::default()]
                    });
                build_message!(TxnOffsetCommitRequest {
                    transactional_id: resources.transactional_id.clone(),
                    group_id: resources.group.clone(),
                    topics: vec![topic]
                })
            },
        );
        self.check_api(0, &[write_acl], |resources, _| {
            build_message!(EndTxnRequest { transactional_id: resources.transactional_id.clone() })
        });
        self.check_api(1, &[ErrorCode(Alter, Cluster)], |resources, _| {
            use write_txn_markers_request::*;
            let topic = build_message!(WritableTxnMarkerTopic {
                name: resources.topic.name.clone(),
                partition_indexes: vec![0]
            });
            build_message!(WriteTxnMarkersRequest {
                markers: vec![build_message!(WritableTxnMarker { topics: vec![topic] })]
            })
        });
        self.check_api(0, &[ErrorCode(Read, Topic)], |resources, _| {
            build_message!(DescribeProducersRequest {
                topics: vec![build_message!(describe_producers_request::TopicRequest {
                    name: resources.topic.name.clone(),
                    partition_indexes: vec![0]
                })]
            })
        });
        self.check_api(0, &[ErrorCode(Describe, Transaction)], |resources, _| {
            build_message!(DescribeTransactionsRequest {
                transactional_ids: vec![resources.transactional_id.clone()]
            })
        });
        self.check_api(0, &[OmittedFromListing(Describe, Transaction)], |_, _| {
            ListTransactionsRequest::default()
        });
    }

    fn check_cluster_apis(&mut self) {
        let describe_acls = [ErrorCode(Describe, Cluster)];
        let alter_acls = [ErrorCode(Alter, Cluster)];
        self.check_api(3, &describe_acls, |_, _| {
            build_message!(DescribeLogDirsRequest { topics: None })
        });
        self.check_api(0, &alter_acls, |resources, _| {
            build_message!(ElectLeadersRequest {
                topic_partitions: Some(vec![build_message!(
                    elect_leaders_request::TopicPartitions {
                        topic: resources.topic.name.clone(),
                        partitions: vec![0]
                    }
                )])
            })
        });
        self.check_api(0, &alter_acls, |_, _| AlterPartitionReassignmentsRequest::default());
        self.check_api(0, &describe_acls, |_, _| ListPartitionReassignmentsRequest::default());
        self.check_api(1, &describe_acls, |_, _| build_describe_all_acls_request());
        self.check_api(1, &alter_acls, |_, _| {
            build_message!(CreateAclsRequest {
                creations: vec![build_allow_acl("alice", All, Cluster, CLUSTER_NAME)]
            })
        });
        self.check_api(1, &alter_acls, |_, _| build_delete_all_acls_request());
        self.check_api(0, &describe_acls, |_, _| DescribeUserScramCredentialsRequest::default());
        self.check_api(0, &alter_acls, |_, _| {
            build_upsert_user_request("mallory", ScramHash::Sha256)
        });
        self.check_api(0, &[ErrorCode(DescribeConfigs, Cluster)], |_, _| {
            DescribeClientQuotasRequest::default()
        });
        self.check_api(0, &[ErrorCode(AlterConfigs, Cluster)], |_, _| {
            super::quotas::build_alter_quota_request(
                &[("user", Some("unused"))],
                "producer_byte_rate",
                Some(1e6),
            )
        });
    }
}

#[test]
fn every_api_rejects_a_principal_without_the_required_acl() {
    let mut node = start_secure_node(&[
        ("offsets.topic.num.partitions", "2"),
        ("transaction.state.log.num.partitions", "2"),
    ]);
    let mut checker = AuthorizationChecker {
        client: node.create_user_and_connect("alice"),
        node,
        failures: Vec::new(),
        checked_api_keys: UNRESTRICTED_APIS.map(|api| api as i16).into(),
    };
    for check_apis in [
        AuthorizationChecker::check_record_apis,
        AuthorizationChecker::check_topic_apis,
        AuthorizationChecker::check_group_apis,
        AuthorizationChecker::check_transaction_apis,
        AuthorizationChecker::check_cluster_apis,
    ] {
        check_apis(&mut checker);
    }
    assert!(checker.failures.is_empty(), "{}", checker.failures.join("\n"));
    let supported_apis = TestNode::connect_or_start_broker(None, &[])
        .client
        .call_with_version(&ApiVersionsRequest::default(), 0)
        .unwrap()
        .api_keys;
    assert_eq!(checker.checked_api_keys, supported_apis.iter().map(|api| api.api_key).collect());
}
