//! Fuzzes the wire protocol parsers: no input frame may cause a panic or an out-of-memory abort.

#![no_main]

use bytes::Bytes;
use uringlog_wire::messages::*;
use uringlog_wire::security::{Credential, ScramChallenge, ScramHash, parse_subject};
use uringlog_wire::{FrameBuffer, Header, decode_request, produce};

macro_rules! decode_by_api {
    ($header:expr, $frame:expr, $($api:ident => $request:ty,)*) => {
        match $header.api {
            $(ApiKey::$api => drop(decode_request::<$request>(&$header, $frame)),)*
            _ => {}
        }
    };
}

fn parse_frame(frame: Bytes) {
    let Ok(header) = Header::parse(&frame) else { return };
    let mut request = produce::ProduceRequestView::default();
    if header.api == ApiKey::Produce
        && (3..=13).contains(&header.version)
        && request.read(&header, &frame).is_ok()
    {
        let mut previous_end = 0;
        for topic in &request.topics {
            topic.get_topic_ref(&frame[previous_end..], previous_end);
            for partition in &request.partitions[topic.partitions.clone()] {
                assert!(
                    previous_end <= partition.records.start && partition.records.end <= frame.len()
                );
                previous_end = partition.records.end;
            }
        }
    }
    drop(produce::read_response(&frame, header.version, &mut Vec::new()));
    decode_by_api!(header, frame,
        ApiVersions => ApiVersionsRequest,
        CreateTopics => CreateTopicsRequest,
        DeleteRecords => DeleteRecordsRequest,
        DeleteTopics => DeleteTopicsRequest,
        Fetch => FetchRequest,
        FindCoordinator => FindCoordinatorRequest,
        InitProducerId => InitProducerIdRequest,
        ListOffsets => ListOffsetsRequest,
        Metadata => MetadataRequest,
        OffsetForLeaderEpoch => OffsetForLeaderEpochRequest,
        SaslAuthenticate => SaslAuthenticateRequest,
        SaslHandshake => SaslHandshakeRequest,
    );
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    parse_frame(Bytes::copy_from_slice(input));
    let (client_first, client_final) = input.split_at(input.len() / 2);
    let challenge = ScramChallenge::new(client_first, |user| {
        Credential::new_dummy(ScramHash::Sha256, b"key", user)
    });
    assert!(challenge.ok().and_then(|challenge| challenge.verify_proof(client_final)).is_none());
    drop(parse_subject(input));
    let mut frames = FrameBuffer::default();
    frames.restore_buffer(input.into());
    while let Some(frame) = frames.take_frame() {
        parse_frame(frame.freeze());
    }
});
