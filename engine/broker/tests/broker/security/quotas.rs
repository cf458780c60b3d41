//! Tests of byte-rate quotas. The quotas are at most 1,000 bytes/s, so each throttle time is about
//! 100 s or more, which exceeds the test duration.

use uringlog_wire::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};

use super::*;

const PRODUCER_BYTE_RATE: &str = "producer_byte_rate";
const QUOTA_WINDOW_SETTING: (&str, &str) = ("quota.window.num", "2");
const QUOTA_SETTINGS: [(&str, &str); 2] =
    [("allow.everyone.if.no.acl.found", "true"), QUOTA_WINDOW_SETTING];

pub(super) fn build_alter_quota_request(
    entity: &[(&str, Option<&str>)],
    quota_key: &str,
    byte_rate: Option<f64>,
) -> AlterClientQuotasRequest {
    let entity_components = entity.iter().map(|(entity_type, name)| {
        EntityData::default()
            .with_entity_type(build_str_bytes(entity_type))
            .with_entity_name(name.map(build_str_bytes))
    });
    let operation = OpData::default()
        .with_key(build_str_bytes(quota_key))
        .with_value(byte_rate.unwrap_or(0.0))
        .with_remove(byte_rate.is_none());
    AlterClientQuotasRequest::default().with_entries(vec![
        EntryData::default().with_entity(entity_components.collect()).with_ops(vec![operation]),
    ])
}

fn alter_quota(node: &mut TestNode, request: &AlterClientQuotasRequest) -> Option<ResponseError> {
    decode_error_code(node.client.call(request).unwrap().entries[0].error_code)
}

/// Produces 100 kB to `topic` and returns `throttle_time_ms`, rounded to units of 100 s.
fn measure_throttle_time(client: &mut Client, topic: &TestTopic) -> i32 {
    (client
        .call(&build_produce_request(topic, 1, &[(0, &build_batch(&[&[0; 100_000]]))]))
        .unwrap()
        .throttle_time_ms
        + 50_000)
        / 100_000
}

#[test]
fn most_specific_quota_sets_the_throttle_time() {
    let mut node = start_secure_node(&QUOTA_SETTINGS);
    let topic = node.create_topic(1, &[]);
    let user_entity = ("user", Some("alice"));
    let default_user_entity = ("user", None);
    let client_entity = ("client-id", Some("test"));
    let default_client_entity = ("client-id", None);
    assert_eq!(measure_throttle_time(&mut node.create_user_and_connect("alice"), &topic), 0);
    let entities_by_precedence = [
        vec![default_client_entity],
        vec![client_entity],
        vec![default_user_entity],
        vec![default_user_entity, default_client_entity],
        vec![default_user_entity, client_entity],
        vec![user_entity],
        vec![user_entity, default_client_entity],
        vec![user_entity, client_entity],
    ];
    for (expected, entity) in (1..).zip(entities_by_precedence) {
        assert_eq!(
            alter_quota(
                &mut node,
                &build_alter_quota_request(
                    &entity,
                    PRODUCER_BYTE_RATE,
                    Some(1000.0 / f64::from(expected))
                )
            ),
            None
        );
        assert_eq!(
            measure_throttle_time(&mut node.create_user_and_connect("alice"), &topic),
            expected
        );
    }
    assert_eq!(
        node.client.call(&DescribeClientQuotasRequest::default()).unwrap().entries.unwrap().len(),
        8
    );
}

#[test]
fn connections_with_one_client_id_share_a_quota_and_are_throttled() {
    let mut node = start_secure_node(&QUOTA_SETTINGS);
    let topic = node.create_topic(1, &[]);
    alter_quota(
        &mut node,
        &build_alter_quota_request(&[("client-id", None)], PRODUCER_BYTE_RATE, Some(1000.0)),
    );
    let mut clients = ["a", "a", "b", "a"]
        .map(|client_id| Client::connect(&node.address, client_id, TEST_TIMEOUT).unwrap());
    assert_eq!(
        clients.each_mut().map(|client| measure_throttle_time(client, &topic)),
        [1, 2, 1, 3]
    );
    clients[0]
        .send_request(&build_produce_request(&topic, 1, &[(0, &build_batch(&[b"throttled"]))]), 9)
        .unwrap();
    let partitions =
        node.fetch_partitions(&build_long_poll_request(&topic, &[(0, 4)]).with_max_wait_ms(300));
    assert_eq!(partitions[0].high_watermark, 4);
}

#[test]
fn throttled_clients_do_not_exhaust_request_memory() {
    let mut node = start_secure_node(&[QUOTA_WINDOW_SETTING, ("queued.max.request.bytes", "2MiB")]);
    let topic = node.create_topic(1, &[]);
    let large_batch = build_batch(&[&[0; 600_000]]);
    alter_quota(
        &mut node,
        &build_alter_quota_request(
            &[("client-id", Some("slow"))],
            PRODUCER_BYTE_RATE,
            Some(1000.0),
        ),
    );
    let _throttled_clients = [(); 8].map(|()| {
        let mut client = Client::connect(&node.address, "slow", TEST_TIMEOUT).unwrap();
        assert!(measure_throttle_time(&mut client, &topic) > 0);
        client.send_request(&build_produce_request(&topic, 1, &[(0, &large_batch)]), 9).unwrap();
        client
    });
    assert_eq!(
        [node.produce_batch(&topic, 0, &large_batch), node.produce_batch(&topic, 0, &large_batch)],
        [Ok(8), Ok(9)]
    );
}

#[test]
fn fetch_quota_limits_response_size_and_sets_throttle_time() {
    let mut node = start_secure_node(&QUOTA_SETTINGS);
    let topic = node.create_topic(1, &[]);
    (0..3).for_each(|_| assert_eq!(measure_throttle_time(&mut node.client, &topic), 0));
    let mut fetch_records_with_quota = |byte_rate| {
        alter_quota(
            &mut node,
            &build_alter_quota_request(
                &[("client-id", Some("reader"))],
                "consumer_byte_rate",
                byte_rate,
            ),
        );
        let response = Client::connect(&node.address, "reader", TEST_TIMEOUT)
            .unwrap()
            .call(&build_fetch_request(&topic, &[(0, 0)]))
            .unwrap();
        (
            (response.throttle_time_ms + 50_000) / 100_000,
            collect_partitions(response).iter().flat_map(decode_offsets).count(),
        )
    };
    assert_eq!(
        [
            fetch_records_with_quota(Some(100.0)),
            fetch_records_with_quota(Some(100.0)),
            fetch_records_with_quota(None)
        ],
        [(10, 1), (10, 0), (0, 3)]
    );
}

#[test]
fn invalid_or_unsupported_quota_is_rejected() {
    let mut node = start_secure_node(&[]);
    let default_user_entity = [("user", None)];
    for request in [
        build_alter_quota_request(&default_user_entity, "request_percentage", Some(5.0)),
        build_alter_quota_request(&default_user_entity, PRODUCER_BYTE_RATE, Some(0.0)),
        build_alter_quota_request(&default_user_entity, PRODUCER_BYTE_RATE, Some(f64::NAN)),
        build_alter_quota_request(&[("ip", None)], PRODUCER_BYTE_RATE, Some(5.0)),
        build_alter_quota_request(&[], PRODUCER_BYTE_RATE, Some(5.0)),
    ] {
        assert_eq!(alter_quota(&mut node, &request), Some(InvalidRequest));
    }
}
