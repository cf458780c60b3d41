//! Kafka settings that uringlog does not implement.
//!
//! Tuning settings are ignored. A setting that affects security or data retention fails startup,
//! unless its value matches uringlog's fixed behavior.

use std::collections::BTreeMap;

use uringlog_config::split_list;

use super::{SettingError, Settings};

/// The space-separated names of the Kafka settings that are ignored. A name that ends in a dot is a prefix.
const IGNORED_SETTINGS: &str = "\
    add.partitions.to.txn.retry.backoff.max.ms add.partitions.to.txn.retry.backoff.ms \
    alter.log.dirs.replication.quota. auto.include.jmx.reporter background.threads \
    broker.heartbeat.interval.ms broker.id.generation.enable \
    controlled.shutdown. controller.quorum. controller.quota. \
    controller.socket.timeout.ms cordoned.log.dirs delegation.token.expiry.check.interval.ms \
    delegation.token.expiry.time.ms delegation.token.max.lifetime.ms \
    delete.records.purgatory.purge.interval.requests early.start.listeners \
    errors.deadletterqueue. fetch.purgatory.purge.interval.requests \
    follower.fetch.last.tiered.offset.enable group.consumer.assignment.interval.ms \
    group.consumer.assignors group.consumer.max. group.consumer.migration.policy \
    group.consumer.min. group.coordinator. group.share. group.streams. \
    initial.broker.registration.timeout.ms inter.broker.protocol.version jmx.port kafka.metrics. \
    leader.imbalance.per.broker.percentage log.cleaner.backoff.ms \
    log.cleaner.io. log.cleaner.threads log.dir.failure.timeout.ms \
    log.flush.offset.checkpoint.interval.ms log.flush.scheduler.interval.ms \
    log.flush.start.offset.checkpoint.interval.ms log.initial.task.delay.ms \
    log.message.downconversion.enable log.message.format.version log.roll.jitter.hours \
    max.incremental.fetch.session.cache.slots max.request.partition.size.limit metadata. \
    metric.reporters metrics.jmx. metrics.num.samples metrics.recording.level \
    metrics.sample.window.ms num.io.threads num.network.threads num.recovery.threads.per.data.dir \
    num.replica.alter.log.dirs.threads num.replica.fetchers offsets.commit.required.acks \
    offsets.commit.timeout.ms offsets.load.buffer.size offsets.topic.compression.codec \
    offsets.topic.segment.bytes password.encoder. producer.id.expiration.check.interval.ms \
    producer.purgatory.purge.interval.requests queued.max.requests \
    remote.fetch. remote.list. remote.log. replica.fetch. \
    replica.high.watermark.checkpoint.interval.ms replica.selector.class replica.socket. \
    replication.quota. request.timeout.ms reserved.broker.max.id \
    sasl.client.callback.handler.class sasl.kerberos. sasl.login. \
    sasl.mechanism.controller.protocol sasl.mechanism.inter.broker.protocol sasl.oauthbearer. \
    sasl.server.max.receive.size server.max.startup.time.ms share. \
    socket.connection.setup.timeout.max.ms socket.connection.setup.timeout.ms \
    socket.listen.backlog.size socket.receive.buffer.bytes socket.send.buffer.bytes \
    ssl.allow.dn.changes ssl.allow.san.changes \
    ssl.keymanager.algorithm ssl.protocol ssl.secure.random.implementation \
    ssl.trustmanager.algorithm telemetry.max.bytes \
    transaction.abort.timed.out.transaction.cleanup.interval.ms \
    transaction.partition.verification.enable \
    transaction.remove.expired.transaction.cleanup.interval.ms \
    transaction.state.log.load.buffer.size transaction.state.log.segment.bytes unstable. \
    zookeeper.";

/// Settings that Kafka has removed and also ignores. In particular, `host.name`, `port` and their `advertised.` forms
/// do not affect any address.
const REMOVED_SETTINGS: &str = "\
    advertised.host.name advertised.port host.name port control.plane.listener.name \
    controller.message.queue.size log.cleanup.interval.mins log.delete.delay.ms \
    replica.lag.max.messages zk.";

const NO_PLUGINS_REASON: &str = "there is no JVM to load a plug-in";

/// Settings that are accepted only with specific values. Each entry is a name or prefix, its accepted values other than
/// "", and the reason for rejecting any other value.
#[rustfmt::skip]
const RESTRICTED_SETTINGS: &[(&str, &[&str], &str)] = &[
    ("alter.config.policy.class.name", &[], NO_PLUGINS_REASON),
    ("client.quota.callback.class", &[], NO_PLUGINS_REASON),
    ("config.providers", &[], NO_PLUGINS_REASON),
    ("confluent.authorizer.", &[], NO_PLUGINS_REASON),
    ("confluent.key.schema.validation", &["false"], "records are not validated against a schema"),
    ("confluent.security.event.logger.enable", &["false"], "there is no audit log"),
    ("confluent.value.schema.validation", &["false"], "records are not validated against a schema"),
    ("connections.max.reauth.ms", &["0"], "a client authenticates only once per connection"),
    ("create.topic.policy.class.name", &[], NO_PLUGINS_REASON),
    ("delegation.token.master.key", &[], "there are no delegation tokens"),
    ("delegation.token.secret.key", &[], "there are no delegation tokens"),
    ("log.cleaner.enable", &["true"], "a compacted topic is always compacted"),
    ("log.message.timestamp.difference.max.ms", &["9223372036854775807"], "log.message.timestamp.before.max.ms and after.max.ms replace it"),
    ("max.connection.creation.rate", &["2147483647"], "only the number of connections can be limited"),
    ("max.connections.per.ip.overrides", &[], "max.connections.per.ip applies to every address"),
    ("principal.builder.class", &["org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder", "org.apache.kafka.common.security.auth.DefaultPrincipalBuilder"], NO_PLUGINS_REASON),
    ("quota.consumer.default", &["9223372036854775807"], "default quotas are set with the quotas command"),
    ("quota.producer.default", &["9223372036854775807"], "default quotas are set with the quotas command"),
    ("remote.log.storage.system.enable", &["false"], "there is no tiered storage"),
    ("sasl.server.callback.handler.class", &[], NO_PLUGINS_REASON),
    ("security.providers", &[], NO_PLUGINS_REASON),
    ("ssl.engine.factory.class", &[], NO_PLUGINS_REASON),
    ("ssl.principal.mapping.rules", &["DEFAULT"], "a certificate's principal is always its whole subject"),
    ("ssl.provider", &[], NO_PLUGINS_REASON),
    ("transaction.two.phase.commit.enable", &["false"], "there is no two-phase commit"),
];

/// Settings for Kafka's node roles and inter-node connections, which `check_topology` validates.
const TOPOLOGY_SETTINGS: [&str; 4] = [
    "controller.quorum.bootstrap.servers",
    "inter.broker.listener.name",
    "process.roles",
    "security.inter.broker.protocol",
];

/// The settings that select Kafka's controller and inter-broker listeners, in order of precedence.
const PEER_LISTENER_SETTINGS: [&str; 3] =
    ["controller.listener.names", "inter.broker.listener.name", "security.inter.broker.protocol"];

/// Returns `Ok` if the setting `name` can be ignored with `value`, an error if not, or `None` if `name` is not listed
/// in this module.
pub(super) fn check_setting(name: &str, value: &str) -> Option<Result<(), String>> {
    let matches_name =
        |pattern: &str| pattern == name || (pattern.ends_with('.') && name.starts_with(pattern));
    match RESTRICTED_SETTINGS.iter().find(|(pattern, ..)| matches_name(pattern)) {
        Some((_, allowed_values, _))
            if value.is_empty()
                || allowed_values
                    .iter()
                    .any(|allowed_value| allowed_value.eq_ignore_ascii_case(value)) =>
        {
            Some(Ok(()))
        }
        Some((.., reason)) => Some(Err(format!("this value is not supported, since {reason}"))),
        None => list_names().any(matches_name).then_some(Ok(())),
    }
}

/// Returns every setting name and prefix that `check_setting` matches.
pub(super) fn list_names() -> impl Iterator<Item = &'static str> {
    let restricted_names = RESTRICTED_SETTINGS.iter().map(|(name, ..)| *name);
    IGNORED_SETTINGS
        .split(' ')
        .chain(REMOVED_SETTINGS.split(' '))
        .chain(TOPOLOGY_SETTINGS)
        .chain(restricted_names)
}

/// Rejects node roles that are unsupported, and a multi-node topology without voters.
///
/// Returns whether the settings require TLS or SASL between nodes.
pub(super) fn check_topology(
    values_by_name: &BTreeMap<&str, &str>,
    settings: &Settings,
) -> Result<bool, SettingError> {
    let reject_setting_if = |name: &str, is_invalid: &dyn Fn(&str) -> bool, reason: &str| {
        match values_by_name.get(name) {
            Some(value) if is_invalid(value) => {
                Err(SettingError::invalid(name, value, reason.into()))
            }
            _ => Ok(()),
        }
    };
    let has_role = |roles: &str, role| {
        roles.is_empty() || split_list(roles).any(|listed_role| listed_role == role)
    };
    reject_setting_if(
        "process.roles",
        &|roles| !has_role(roles, "broker"),
        "every node is a broker, including the voters",
    )?;
    if !settings.is_clustered() {
        let voters_hint = "list the cluster's voters in controller.quorum.voters";
        reject_setting_if("process.roles", &|roles| !has_role(roles, "controller"), voters_hint)?;
        return reject_setting_if(
            "controller.quorum.bootstrap.servers",
            &|servers| split_list(servers).count() > 1,
            voters_hint,
        )
        .map(|()| false);
    }
    let get_protocols =
        |listener_names: &str| {
            Vec::from_iter(split_list(listener_names).filter_map(|name| {
                settings.listener_settings.get_protocol(&name.to_ascii_uppercase())
            }))
        };
    Ok(PEER_LISTENER_SETTINGS
        .iter()
        .filter_map(|name| values_by_name.get(name))
        .flat_map(|listener_names| get_protocols(listener_names))
        .any(|protocol| protocol.has_tls || protocol.has_sasl))
}

/// Returns the first TLS listener named by `PEER_LISTENER_SETTINGS`, if this node can have peers.
pub(super) fn find_peer_tls_listener(
    values_by_name: &BTreeMap<&str, &str>,
    settings: &Settings,
) -> Option<String> {
    let has_tls = |name: &String| {
        settings.listener_settings.get_protocol(name).is_some_and(|protocol| protocol.has_tls)
    };
    PEER_LISTENER_SETTINGS
        .iter()
        .filter_map(|setting_name| values_by_name.get(setting_name))
        .flat_map(|listener_names| split_list(listener_names).map(str::to_ascii_uppercase))
        .find(has_tls)
        .filter(|_| settings.is_clustered() && settings.may_have_peers())
}
