//! Tests of KIP-227 fetch sessions, and of successive full fetches on one connection.

use uringlog_wire::messages::fetch_request::ForgottenTopic;

use crate::support::*;

on_both_backends! {
    incremental_response_lists_only_changed_partitions,
    append_to_unlisted_partition_completes_an_incremental_fetch,
    records_are_returned_again_until_the_fetch_offset_advances,
    tailing_client_can_rewind_and_send_other_requests,
    forgotten_partition_is_not_returned,
    wrong_epoch_is_rejected_and_closed_session_is_not_found,
    session_serves_every_partition_under_a_byte_limit,
    new_log_start_offset_is_reported_for_an_idle_partition,
    deleted_topic_is_reported_in_a_session,
    random_fetches_return_every_record_once,
}

/// The client's side of a fetch session.
struct SessionClient {
    client: Client,
    topic: TestTopic,
    id: i32,
    epoch: i32,
}

/// The index and the record offsets of each partition in a response, sorted by index.
type FetchedOffsets = Vec<(i32, Vec<i64>)>;

fn list_offsets(response: FetchResponse) -> FetchedOffsets {
    let partitions = collect_partitions(response);
    let mut offsets = Vec::from_iter(
        partitions.iter().map(|partition| (partition.partition_index, decode_offsets(partition))),
    );
    offsets.sort();
    offsets
}

impl SessionClient {
    /// Creates a topic with `partition_count` empty partitions, and a session that fetches them all.
    fn open(node: &mut TestNode, partition_count: i32) -> Self {
        let topic = node.create_topic(partition_count, &[]);
        let mut session = Self { client: node.create_client(), topic, id: 0, epoch: 0 };
        let request =
            session.build_request(&Vec::from_iter((0..partition_count).map(|index| (index, 0))));
        let response = session.client.call(&request).unwrap();
        session.id = response.session_id;
        assert_ne!(session.id, 0);
        assert_eq!(list_offsets(response).len(), partition_count as usize);
        session
    }

    /// Builds the session's next request, which waits for 20 ms and updates `positions`.
    fn build_request(&mut self, positions: &[(i32, i64)]) -> FetchRequest {
        let mut request = build_long_poll_request(&self.topic, positions).with_max_wait_ms(20);
        request.topics.retain(|topic| !topic.partitions.is_empty());
        self.epoch += 1;
        request.with_session_id(self.id).with_session_epoch(self.epoch - 1)
    }

    fn send_request(&mut self, request: &FetchRequest) -> FetchResponse {
        let response = self.client.call(request).unwrap();
        assert_eq!((response.error_code, response.session_id), (0, self.id));
        response
    }

    fn fetch_offsets(&mut self, positions: &[(i32, i64)]) -> FetchedOffsets {
        let request = self.build_request(positions);
        list_offsets(self.send_request(&request))
    }

    /// Like `fetch_offsets`, but waits until a partition has records.
    fn wait_for_offsets(&mut self, positions: &[(i32, i64)]) -> FetchedOffsets {
        let request = self.build_request(positions).with_max_wait_ms(30_000);
        list_offsets(self.send_request(&request))
    }

    fn produce_record(&self, node: &mut TestNode, partition: i32) {
        node.produce_batch(&self.topic, partition, &build_batch(&[b"v"])).unwrap();
    }
}

fn incremental_response_lists_only_changed_partitions(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 20);
    assert_eq!(session.fetch_offsets(&[]), []);
    session.produce_record(node, 7);
    assert_eq!(session.wait_for_offsets(&[]), [(7, vec![0])]);
    assert_eq!(session.fetch_offsets(&[(7, 1)]), []);
    assert_eq!(session.wait_for_offsets(&[(7, 0)]), [(7, vec![0])]);
}

fn append_to_unlisted_partition_completes_an_incremental_fetch(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 4);
    let mut positions = Vec::new();
    for partition in 0..4 {
        let request = session.build_request(&positions).with_max_wait_ms(30_000);
        let correlation_id = session.client.send_request(&request, 16).unwrap();
        session.produce_record(node, partition);
        let response = session.client.receive_response::<FetchRequest>(16, correlation_id).unwrap();
        assert_eq!(list_offsets(response), [(partition, vec![0])]);
        positions = vec![(partition, 1)];
    }
}

fn records_are_returned_again_until_the_fetch_offset_advances(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 2);
    session.produce_record(node, 1);
    for _ in 0..3 {
        assert_eq!(session.wait_for_offsets(&[]), [(1, vec![0])]);
    }
    session.produce_record(node, 1);
    assert_eq!(session.wait_for_offsets(&[(1, 1)]), [(1, vec![1])]);
}

/// No append follows the last tail fetch, so only a timer can end the broker's receive deferral.
fn tailing_client_can_rewind_and_send_other_requests(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 1);
    let mut end_offset = 0;
    for round in 0..6 {
        for _ in 0..20 {
            session.produce_record(node, 0);
            assert_eq!(session.wait_for_offsets(&[(0, end_offset)]), [(0, vec![end_offset])]);
            end_offset += 1;
        }
        if round % 2 == 0 {
            assert_eq!(session.wait_for_offsets(&[(0, 0)]), [(0, Vec::from_iter(0..end_offset))]);
        } else {
            let response = session.client.call(&build_list_offsets_request(&session.topic, 0, -1));
            assert_eq!(response.unwrap().topics[0].partitions[0].offset, end_offset);
        }
    }
}

fn forgotten_partition_is_not_returned(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 2);
    let forgotten_topic = ForgottenTopic::default()
        .with_topic(session.topic.name.clone())
        .with_topic_id(session.topic.id)
        .with_partitions(vec![0, 9]);
    let request = session.build_request(&[]).with_forgotten_topics_data(vec![forgotten_topic]);
    session.send_request(&request);
    session.produce_record(node, 0);
    assert_eq!(session.fetch_offsets(&[]), []);
    assert_eq!(session.wait_for_offsets(&[(0, 0)]), [(0, vec![0])]);
}

fn wrong_epoch_is_rejected_and_closed_session_is_not_found(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 1);
    let request = session.build_request(&[]);
    let mut get_error = |epoch| {
        let response = session.client.call(&request.clone().with_session_epoch(epoch)).unwrap();
        (decode_error_code(response.error_code), response.session_id != 0)
    };
    assert_eq!(get_error(2), (Some(InvalidFetchSessionEpoch), false));
    assert_eq!(get_error(1), (None, true));
    assert_eq!(get_error(-1), (None, false));
    assert_eq!(get_error(2), (Some(FetchSessionIdNotFound), false));
}

fn session_serves_every_partition_under_a_byte_limit(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 3);
    (0..9).for_each(|index| session.produce_record(node, index % 3));
    let mut positions = Vec::new();
    let mut served_partitions = Vec::new();
    for _ in 0..3 {
        let request = session.build_request(&positions).with_max_bytes(1);
        let mut offsets = list_offsets(session.send_request(&request));
        offsets.retain(|(_, offsets)| !offsets.is_empty());
        let [(partition, _)] = offsets[..] else { panic!("{offsets:?} is not one batch") };
        positions = vec![(partition, 1)];
        served_partitions.push(partition);
    }
    served_partitions.sort();
    assert_eq!(served_partitions, [0, 1, 2]);
}

fn new_log_start_offset_is_reported_for_an_idle_partition(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 2);
    session.produce_record(node, 0);
    session.wait_for_offsets(&[]);
    assert_eq!(session.fetch_offsets(&[(0, 1)]), []);
    node.delete_records(&session.topic, 1, 1).unwrap();
    let request = session.build_request(&[]);
    let partitions = collect_partitions(session.send_request(&request));
    assert_eq!(
        Vec::from_iter(
            partitions
                .iter()
                .map(|partition| (partition.partition_index, partition.log_start_offset))
        ),
        [(0, 1)]
    );
}

fn deleted_topic_is_reported_in_a_session(node: &mut TestNode) {
    let mut session = SessionClient::open(node, 2);
    assert_eq!(node.delete_topic(&session.topic.name), None);
    wait_until!({
        let request = session.build_request(&[]);
        let partitions = collect_partitions(session.send_request(&request));
        partitions.len() == 2 && partitions.iter().all(|partition| partition.error_code != 0)
    });
}

/// Mixes incremental fetches with full fetches of random subsets of the partitions.
fn random_fetches_return_every_record_once(node: &mut TestNode) {
    const PARTITION_COUNT: usize = 6;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut session = SessionClient::open(node, PARTITION_COUNT as i32);
    let mut full_fetch_client = node.create_client();
    let mut end_offsets = [0; PARTITION_COUNT];
    let mut session_offsets = end_offsets;
    let mut full_fetch_offsets = end_offsets;
    let mut changed_positions = Vec::new();
    let advance_offsets = |next_offsets: &mut [i64], fetched_offsets: FetchedOffsets| {
        let nonempty_partitions =
            fetched_offsets.into_iter().filter(|(_, offsets)| !offsets.is_empty());
        Vec::from_iter(nonempty_partitions.map(|(partition, offsets)| {
            let next_offset = &mut next_offsets[partition as usize];
            assert!(offsets.iter().copied().eq(*next_offset..*next_offset + offsets.len() as i64));
            *next_offset += offsets.len() as i64;
            (partition, *next_offset)
        }))
    };
    for _ in 0..100 {
        for _ in 0..rng.usize(1..4) {
            let partition = rng.usize(..PARTITION_COUNT);
            session.produce_record(node, partition as i32);
            end_offsets[partition] += 1;
        }
        while session_offsets != end_offsets {
            changed_positions =
                advance_offsets(&mut session_offsets, session.wait_for_offsets(&changed_positions));
            assert!(!changed_positions.is_empty(), "{session_offsets:?} of {end_offsets:?}");
        }
        let mut partitions = rng.choose_multiple(0..PARTITION_COUNT, 4);
        rng.shuffle(&mut partitions);
        while partitions
            .iter()
            .any(|partition| full_fetch_offsets[*partition] < end_offsets[*partition])
        {
            let positions = Vec::from_iter(
                partitions
                    .iter()
                    .map(|partition| (*partition as i32, full_fetch_offsets[*partition])),
            );
            let response = full_fetch_client
                .call(&build_long_poll_request(&session.topic, &positions))
                .unwrap();
            let fetched_offsets = list_offsets(response);
            assert_eq!(fetched_offsets.len(), partitions.len());
            assert!(!advance_offsets(&mut full_fetch_offsets, fetched_offsets).is_empty());
        }
    }
}
