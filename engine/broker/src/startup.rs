//! The steps of startup that precede the reactors: binding ports, opening the data directory, and assigning its
//! partitions to cores.

use uringlog_io::{Socket, run_disk_job};
use uringlog_storage::raw::{
    AccessFile, DataDirectory, DirectoryError, DynamicConfig, PartitionSpec,
};
use uringlog_storage::topic_rules::StartupDefaults;
use uringlog_wire::security::SecurityProtocol;

use crate::context::{SharedState, SlotDirectory};
use crate::error::BrokerError;
use crate::listen::bind_address;
use crate::metadata::Metadata;
#[cfg(feature = "cluster")]
use crate::quorum::PreparedQuorumNode;
use crate::security::{BrokerSecurity, Listener, check_lockout};
use crate::settings::{ListenerEndpoint, Settings};
use crate::standalone::build_standalone_image;
use crate::volatile_storage;

pub(crate) struct StartupState {
    pub(crate) directory: DataDirectory,
    pub(crate) metadata: Metadata,
    /// The partitions that each reactor recovers.
    pub(crate) partitions_by_core: Vec<Vec<PartitionSpec>>,
    pub(crate) slot_directory: SlotDirectory,
    /// The quorum node, which is not yet started. `Some` only in cluster mode.
    #[cfg(feature = "cluster")]
    pub(crate) quorum_node: Option<PreparedQuorumNode>,
}

/// Rejects `controller.quorum.voters` without the Cargo feature `cluster`, and `metrics.listener`
/// without the feature `metrics`.
pub(crate) fn check_features(settings: &Settings) -> Result<(), BrokerError> {
    if settings.is_clustered() && !cfg!(feature = "cluster") {
        Err(BrokerError::MissingFeature { setting: "controller.quorum.voters", feature: "cluster" })
    } else if settings.metrics.is_some() && !cfg!(feature = "metrics") {
        Err(BrokerError::MissingFeature { setting: "metrics.listener", feature: "metrics" })
    } else {
        Ok(())
    }
}

impl StartupState {
    #[cfg(feature = "cluster")]
    fn open_in_cluster_mode(
        settings: &Settings,
        security: &BrokerSecurity,
    ) -> Result<Self, BrokerError> {
        let (quorum_node, directory, replicas) = PreparedQuorumNode::open(settings, security)?;
        let core_count = settings.cores.len();
        let mut partitions_by_core = vec![Vec::new(); core_count];
        for spec in replicas {
            let (topic_name, _) = spec
                .path
                .file_name()
                .and_then(|directory_name| directory_name.to_str()?.rsplit_once('-'))
                .expect("a partition directory is named TOPIC-INDEX");
            let core =
                uringlog_cluster::image::get_owner_core(topic_name, spec.id.index, core_count);
            partitions_by_core[core].push(spec);
        }
        Ok(Self {
            directory,
            metadata: Metadata::default(),
            partitions_by_core,
            slot_directory: SlotDirectory::new(settings, []),
            quorum_node: Some(quorum_node),
        })
    }

    fn open_in_standalone_mode(settings: &Settings) -> Result<Self, BrokerError> {
        if let Some(name) = settings.find_replication_setting() {
            return Err(BrokerError::StandaloneReplication(name));
        }
        let data_directory = &settings.data_directory;
        let mut directory =
            run_disk_job(async |disk| DataDirectory::open(disk, data_directory).await)?;
        let dynamic_config =
            run_disk_job(async |disk| DynamicConfig::read(disk, data_directory).await)
                .map_err(DirectoryError::from)?;
        let access_metadata =
            run_disk_job(async |disk| AccessFile::read(disk, data_directory).await)
                .map_err(DirectoryError::from)?;
        let topics = std::mem::take(&mut directory.topics);
        let topic_ids = Vec::from_iter(topics.iter().map(|topic| topic.id));
        let image = build_standalone_image(
            settings,
            &directory.metadata,
            topics,
            dynamic_config,
            &access_metadata,
        );
        let metadata = Metadata::default().apply_image(image.into(), settings)?;
        let routes = metadata.iter_topics().flat_map(|topic| topic.iter_leader_routes());
        let slot_directory = SlotDirectory::new(settings, routes.map(|route| route.slot));
        let mut partitions_by_core = vec![Vec::new(); settings.cores.len()];
        for topic in
            topic_ids.into_iter().filter_map(|topic_id| metadata.find_topic_by_id(topic_id))
        {
            for route in topic.iter_leader_routes() {
                partitions_by_core[route.slot.get_home_core(settings.cores.len())]
                    .push(topic.build_partition_spec(data_directory, route.partition));
            }
        }
        Ok(Self {
            directory,
            metadata,
            partitions_by_core,
            slot_directory,
            #[cfg(feature = "cluster")]
            quorum_node: None,
        })
    }

    /// Opens the data directory, in cluster mode if `controller.quorum.voters` is set.
    pub(crate) fn open(
        settings: &Settings,
        security: &BrokerSecurity,
    ) -> Result<Self, BrokerError> {
        #[cfg(feature = "cluster")]
        if settings.is_clustered() {
            return Self::open_in_cluster_mode(settings, security);
        }
        let startup_state = Self::open_in_standalone_mode(settings)?;
        volatile_storage::check_metadata_durability(settings, &startup_state.metadata)
            .map_err(BrokerError::VolatileDirectory)?;
        check_lockout(settings, security, &startup_state.metadata.acl_index.access_metadata)
            .map_err(BrokerError::Security)?;
        // The embedding API reads `StartupDefaults`. They are stored after validation, so that a
        // rejected startup does not change them.
        let startup_defaults = StartupDefaults(settings.topic_defaults.clone());
        run_disk_job(async |disk| {
            startup_defaults.store(disk, &startup_state.directory.path).await
        })?;
        Ok(startup_state)
    }
}

/// Binds the socket of a client listener, and stores the bound port in `listener`.
pub(crate) fn bind_listener(
    listener: &mut Listener,
    allow_anonymous: bool,
) -> Result<Socket, BrokerError> {
    let ListenerEndpoint { address, advertised_address, .. } = &listener.endpoint;
    if let Some(address) = advertised_address.as_ref().filter(|address| !address.is_connectable()) {
        return Err(BrokerError::Advertise(address.clone()));
    }
    let socket = bind_address(
        address,
        (!allow_anonymous && !listener.requires_authentication())
            .then(|| BrokerError::Anonymous(address.clone())),
    )?;
    listener.endpoint.address.port = socket.local_address()?.port();
    Ok(socket)
}

/// Logs `ignored_settings` and the listeners, and warns if SASL is enabled without any user.
pub(crate) fn log_startup_warnings(SharedState { settings, security, metadata, .. }: &SharedState) {
    if !settings.ignored_settings.is_empty() {
        tracing::info!(
            settings = settings.ignored_settings.join(","),
            "these Kafka settings have no effect"
        );
    }
    for ListenerEndpoint { name, protocol, address, .. } in
        security.listeners.iter().map(|listener| &listener.endpoint)
    {
        if security.listeners.len() > 1 || *protocol != SecurityProtocol::default() {
            tracing::info!(listener = %name, %protocol, %address, "listening");
        }
    }
    // In cluster mode, the stored users are not known until the node has joined.
    if security.is_missing_users()
        && !settings.is_clustered()
        && metadata.load().acl_index.access_metadata.credentials.is_empty()
    {
        tracing::warn!(
            "there is no user to log in as; create one with uringlog users add --file, and set sasl.users.file"
        );
    }
}
