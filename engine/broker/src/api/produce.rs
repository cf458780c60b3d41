//! The Produce handler. Batches are validated on the connection's reactor, and sent without copying
//! to the shards that own their partitions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use uringlog_cluster::access::{Authorizer, Operation, ResourceType};
use uringlog_cluster::admin::ApiError;
use uringlog_cluster::transactions::{ProducerIdAndEpoch, TxnWriteContext};
use uringlog_cluster::{CoordinatorMessage, TxnWrite, TxnWritePayload};
use uringlog_storage::Ack;
use uringlog_storage::batch::{self, BatchValidation, CheckedBatch, Codec};
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::ShardRequest;
use uringlog_wire::produce::ProduceResponseWriter;
use uringlog_wire::{Header, ProtocolError, ResponseError};

use super::authorization::Authorize;
use super::produce_pipeline::{PendingAppend, ProducePipeline, StartedProduceRequest};
use super::request_context::parse_timeout;
use crate::context::{
    CodecBatch, DECOMPRESSED_BYTES_MAX, ReactorContext, RequestId, RequestValidation, Router,
};
use crate::metadata::{PartitionRoute, TopicInfo};

const ZSTD_VERSION_MIN: i16 = 7;
/// The first Produce version in which a transactional batch adds its partition to the transaction
/// (KIP-890).
const IMPLICIT_ADD_PARTITION_VERSION_MIN: i16 = 12;

/// Decodes `frame` into `context.produce_request`.
#[inline]
pub(crate) fn decode_produce_request(
    context: &mut ReactorContext,
    header: &Header,
    frame: &[u8],
) -> Result<(), ProtocolError> {
    context
        .produce_request
        .read(header, frame)
        .map_err(|error| super::build_malformed_request_error(header, &error))
}

/// Lists the authorized batches of `context.produce_request` that need a codec, and validates them
/// within the reactor's budget. Returns `Err` if a worker thread must complete the validation.
#[inline]
pub(crate) fn validate_compressed_batches(
    context: &mut ReactorContext,
    authorizer: &Authorizer,
    frame: BytesMut,
) -> Result<RequestValidation, Box<RequestValidation>> {
    let request = &context.produce_request;
    let mut remaining_batches = VecDeque::new();
    for topic_entry in &request.topics {
        let topic_ref = topic_entry.get_topic_ref(&frame, 0);
        let Ok(topic) = context.metadata.find_topic(topic_ref) else { continue };
        let mut batches = (topic_entry.partitions.clone())
            .map(|entry_index| (entry_index, request.partitions[entry_index].records.clone()))
            .filter(|(_, frame_range)| {
                BatchValidation::needs_codec(&frame[frame_range.clone()], &topic.config)
            })
            .map(|(entry_index, frame_range)| CodecBatch {
                entry_index,
                frame_range,
                config: topic.config.clone(),
            })
            .peekable();
        if batches.peek().is_some()
            && authorizer.authorize_topic(&context.metadata, Operation::Write, topic_ref).is_ok()
        {
            remaining_batches.extend(batches);
        }
    }
    let mut validation = RequestValidation {
        frame,
        now_ms: context.now.unix_ms,
        remaining_batches,
        ..Default::default()
    };
    match validation
        .validate_batches(&mut context.validation_budget_bytes, &mut context.decompression_buffer)
    {
        true => Ok(validation),
        false => Err(Box::new(validation)),
    }
}

/// Returns `batch_bytes`, the batch at `entry_index`, with its result in `validation` applied. A
/// batch that needs no codec is validated now.
#[inline(always)]
fn check_batch(
    validation: &mut RequestValidation,
    entry_index: usize,
    batch_bytes: BytesMut,
    config: &LogConfig,
) -> Result<CheckedBatch, Box<ApiError>> {
    while let Some((batch, result)) =
        validation.results.pop_front_if(|(batch, _)| batch.entry_index <= entry_index)
    {
        if batch.entry_index == entry_index && *batch.config == *config {
            return Ok(CheckedBatch::from_validation(batch_bytes, result.map_err(box_error)?));
        }
    }
    if !BatchValidation::needs_codec(&batch_bytes, config) {
        CheckedBatch::new(batch_bytes, config, validation.now_ms, &mut Vec::new())
            .map_err(box_error)
    } else if validation.decompressed_bytes >= DECOMPRESSED_BYTES_MAX {
        Err(build_decompression_limit_error(validation.decompressed_bytes))
    } else {
        // No worker thread could be started, or the topic has changed during the validation.
        let message = "the batch could not be validated, and was not appended";
        Err(box_error(ApiError::new(ResponseError::RequestTimedOut, message)))
    }
}

/// Sends the valid batches of `context.produce_request` to their shards, and enqueues the request
/// in `pipeline`. The response reports `throttle_time`.
pub(crate) fn handle_produce(
    context: &mut ReactorContext,
    pipeline: &mut ProducePipeline,
    mut request_id: RequestId,
    header: Header,
    authorizer: &Authorizer,
    throttle_time: Duration,
    mut validation: RequestValidation,
) {
    let request = &context.produce_request;
    let mut frame = std::mem::take(&mut validation.frame);
    request_id.sequence_number = pipeline.next_sequence_number();
    let transactional_id = request
        .transactional_id
        .clone()
        .map(|id_range| String::from_utf8_lossy(&frame[id_range]).into());
    let frame_length = frame.len();
    let mut consumed_bytes = 0;
    let mut append_count = 0;
    let mut error = None;
    let mut writer =
        ProduceResponseWriter::new(&mut pipeline.response_buffer, &header, request.topics.len());
    for topic_entry in &request.topics {
        let topic_ref = topic_entry.get_topic_ref(&frame, consumed_bytes);
        let topic = authorizer.authorize_topic(&context.metadata, Operation::Write, topic_ref);
        writer.begin_topic(topic_ref, topic_entry.partitions.len());
        for entry_index in topic_entry.partitions.clone() {
            let partition = &request.partitions[entry_index];
            frame.advance(partition.records.start - consumed_bytes);
            consumed_bytes = partition.records.end;
            let batch_bytes = frame.split_to(partition.records.len());
            // Routing, validation and the append share one closure, because moving their results
            // out of separate functions costs more than the validation.
            let result = topic.map_err(box_error).and_then(|topic| {
                let route = topic.get_leader_route(partition.index, -1).map_err(box_error)?;
                let ack_mode = resolve_ack_mode(topic, request.acks).map_err(box_error)?;
                check_codec(&batch_bytes, header.version).map_err(box_error)?;
                let batch = check_batch(&mut validation, entry_index, batch_bytes, &topic.config)?;
                if request.acks == -1
                    && (context.admission.is_stalled_budget_exceeded()
                        || !pipeline.rejected_batches.is_empty())
                    && !pipeline.rejected_batches.admit_batch(
                        route.partition,
                        batch.header().producer(),
                        context.admission.should_reject_batch(route.partition),
                    )
                {
                    return Err(build_stalled_partition_error());
                }
                let txn_context =
                    build_txn_context(&batch, &transactional_id, authorizer, header.version)
                        .map_err(box_error)?;
                let slot_position = writer.reserve_partition_slot(partition.index);
                pipeline.appends.push_back(PendingAppend::new(route.partition, slot_position));
                request_id.part_index = append_count as u32;
                let is_acks_all = request.acks == -1;
                send_append(
                    &mut context.router,
                    request_id,
                    route,
                    batch,
                    ack_mode,
                    is_acks_all,
                    txn_context,
                );
                Ok(())
            });
            match result.map_err(|api_error| *api_error) {
                Ok(()) => append_count += 1,
                Err(ApiError { code, message, record_indexes }) => {
                    writer.write_partition_error(
                        partition.index,
                        code,
                        message.as_deref(),
                        &record_indexes,
                    );
                    error = Some(code);
                }
            }
        }
        writer.end_topic();
    }
    let version = header.version;
    let response_length = writer.finish_response(throttle_time.as_millis() as i32);
    let is_acks_zero = request.acks == 0;
    // As in Kafka, `timeout_ms` applies only to requests with acks=all.
    let timeout = if request.acks == -1 { parse_timeout(request.timeout_ms) } else { None };
    pipeline.enqueue_produce_request(
        context,
        StartedProduceRequest {
            version,
            frame_length,
            response_length,
            is_acks_zero,
            error,
            append_count,
            timeout,
        },
    );
}

/// Sends `batch` to the shard at `route`. A transactional batch goes through the partition's
/// verification guard first.
#[inline(always)]
fn send_append(
    router: &mut Router,
    request_id: RequestId,
    route: PartitionRoute,
    batch: CheckedBatch,
    ack: Ack,
    is_acks_all: bool,
    txn_context: Option<TxnWriteContext>,
) {
    if let Some(txn_context) = txn_context {
        let txn_write =
            TxnWrite { request_id, txn_context, payload: TxnWritePayload::Batch(batch) };
        return router.send_coordinator_message(route, CoordinatorMessage::TxnWrite(txn_write));
    }
    let request = if is_acks_all && ack == Ack::Written {
        ShardRequest::AppendReplicated(batch)
    } else {
        ShardRequest::Append { batch, ack }
    };
    router.send_partition_request(request_id, route, request);
}

#[cold]
fn build_stalled_partition_error() -> Box<ApiError> {
    box_error(ApiError::new(
        ResponseError::RequestTimedOut,
        "this attempt was not appended, though an earlier one may be: the partition is stalled, \
         and stalled requests exceed queued.max.request.bytes",
    ))
}

#[cold]
fn build_decompression_limit_error(decompressed_bytes: usize) -> Box<ApiError> {
    box_error(ApiError::new(
        ResponseError::MessageTooLarge,
        format_args!(
            "earlier batches of this request decompressed to {decompressed_bytes} bytes; the limit \
             for one request is {DECOMPRESSED_BYTES_MAX} bytes"
        ),
    ))
}

#[cold]
fn box_error(error: impl Into<ApiError>) -> Box<ApiError> {
    Box::new(error.into())
}

/// Authorizes `transactional_id` and returns the `TxnWriteContext` of `batch`. Returns `None` if
/// `batch` is not transactional.
#[inline]
fn build_txn_context(
    batch: &CheckedBatch,
    transactional_id: &Option<Arc<str>>,
    authorizer: &Authorizer,
    version: i16,
) -> Result<Option<TxnWriteContext>, ResponseError> {
    let header = batch.header();
    let Some(batch::BatchProducer { id: producer_id, epoch, .. }) =
        header.producer().filter(|_| header.is_transactional())
    else {
        return Ok(None);
    };
    let transactional_id =
        transactional_id.clone().ok_or(ResponseError::TransactionalIdAuthorizationFailed)?;
    authorizer.authorize(Operation::Write, ResourceType::TransactionalId, &transactional_id)?;
    Ok(Some(TxnWriteContext {
        transactional_id,
        producer: ProducerIdAndEpoch { id: producer_id, epoch },
        adds_partition: version >= IMPLICIT_ADD_PARTITION_VERSION_MIN,
    }))
}

fn resolve_ack_mode(topic: &TopicInfo, acks: i16) -> Result<Ack, ResponseError> {
    match acks {
        -1..=1 if topic.is_internal() => Err(ResponseError::InvalidTopicException),
        -1 if topic.config.sync_before_ack() => Ok(Ack::Durable),
        -1..=1 => Ok(Ack::Written),
        _ => Err(ResponseError::InvalidRequiredAcks),
    }
}

fn check_codec(batch: &[u8], version: i16) -> Result<(), ResponseError> {
    let is_codec_unsupported = version < ZSTD_VERSION_MIN
        && batch::BatchHeader::parse(batch)
            .is_some_and(|header| header.is_well_formed() && header.codec() == Some(Codec::Zstd));
    if is_codec_unsupported { Err(ResponseError::UnsupportedCompressionType) } else { Ok(()) }
}
