//! The handler for ApiVersions.

use uringlog_wire::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use uringlog_wire::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use uringlog_wire::{ProtocolError, ResponseError};

use super::request_context::{FanOutRequest, RequestContext, build_immediate_response};
use super::supported_apis::{SUPPORTED_APIS, find_api_spec};

/// The feature that enables KIP-890 in clients when it is advertised at
/// `TRANSACTION_FEATURE_LEVEL`. Clients without KIP-890 are also supported.
const TRANSACTION_FEATURE_NAME: &str = "transaction.version";
const TRANSACTION_FEATURE_LEVEL: i16 = 2;

/// Handles ApiVersions. A request with an unsupported version is not decoded, and gets a version 0
/// response with UNSUPPORTED_VERSION.
pub(super) fn handle_api_versions(
    mut context: RequestContext<'_>,
) -> Result<FanOutRequest, ProtocolError> {
    let version = context.header.version;
    if !find_api_spec(ApiKey::ApiVersions)
        .is_some_and(|api_spec| api_spec.versions.contains(&version))
    {
        context.header.version = 0;
        let response =
            build_versions_response().with_error_code(ResponseError::UnsupportedVersion.code());
        return Ok(context.into_fan_out_request(build_immediate_response(response)));
    }
    context.run_handler(|context, request: ApiVersionsRequest| {
        let local_node_id = context.reactor.shared.settings.node_id;
        let local_cluster_id = &*context.reactor.metadata.cluster_id;
        // From version 5, a client may send the cluster id and node id that it expects to reach.
        let error = match (&request.cluster_id, request.node_id) {
            (None, -1) => return build_immediate_response(build_versions_response()),
            (None, _) | (_, -1) => ResponseError::InvalidRequest,
            (Some(cluster_id), node_id)
                if **cluster_id == *local_cluster_id && node_id == local_node_id =>
            {
                return build_immediate_response(build_versions_response());
            }
            _ => ResponseError::RebootstrapRequired,
        };
        build_immediate_response(ApiVersionsResponse::default().with_error_code(error.code()))
    })
}

fn build_versions_response() -> ApiVersionsResponse {
    let api_versions = SUPPORTED_APIS.iter().map(|api_spec| {
        // Some librdkafka versions disable compression unless the `min_version` of Produce is 0.
        // Kafka also advertises version 0, and rejects version 0 requests.
        let min_version =
            if api_spec.key == ApiKey::Produce { 0 } else { *api_spec.versions.start() };
        let api_version = ApiVersion::default().with_api_key(api_spec.key as i16);
        api_version.with_min_version(min_version).with_max_version(*api_spec.versions.end())
    });
    let supported_feature = SupportedFeatureKey::default()
        .with_name(TRANSACTION_FEATURE_NAME.into())
        .with_min_version(TRANSACTION_FEATURE_LEVEL)
        .with_max_version(TRANSACTION_FEATURE_LEVEL);
    let finalized_feature = FinalizedFeatureKey::default()
        .with_name(TRANSACTION_FEATURE_NAME.into())
        .with_min_version_level(TRANSACTION_FEATURE_LEVEL)
        .with_max_version_level(TRANSACTION_FEATURE_LEVEL);
    ApiVersionsResponse::default()
        .with_api_keys(api_versions.collect())
        .with_supported_features(vec![supported_feature])
        .with_finalized_features_epoch(0)
        .with_finalized_features(vec![finalized_feature])
}
