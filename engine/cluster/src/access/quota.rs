//! Quota entities, and the lookup of the quota that applies to a client.

use serde::{Deserialize, Serialize};

use super::AccessMetadata;

/// The traffic that a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum QuotaType {
    Produce,
    Fetch,
}

impl QuotaType {
    /// All quota types.
    pub const ALL: [Self; 2] = [Self::Produce, Self::Fetch];

    /// Returns Kafka's configuration key for this quota type.
    pub fn config_key(self) -> &'static str {
        ["producer_byte_rate", "consumer_byte_rate"][self as usize]
    }
}

/// The user or client id component of a [`QuotaEntity`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EntityName {
    /// The component is not part of the entity, so all names share one quota.
    #[default]
    Absent,
    /// Each name without an `Exact` quota is limited separately to the default entity's rate.
    Default,
    /// The quota applies only to the contained user name or client id.
    Exact(String),
}

/// The subject of a quota: a user, a client id, or both.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct QuotaEntity {
    pub user: EntityName,
    pub client_id: EntityName,
}

impl QuotaEntity {
    /// Kafka's entity type names for `user` and `client_id`.
    pub const TYPE_NAMES: [&str; 2] = ["user", "client-id"];
}

impl AccessMetadata {
    /// Returns the `quota_type` rate for `user` and `client_id`, if any, and the entity whose
    /// clients share that rate. As in Kafka, the most specific match applies, and `user` takes
    /// precedence over `client_id`.
    pub fn find_quota(
        &self,
        user: &str,
        client_id: &str,
        quota_type: QuotaType,
    ) -> Option<(f64, QuotaEntity)> {
        let [user_names, client_names] = [user, client_id]
            .map(|name| [EntityName::Exact(name.into()), EntityName::Default, EntityName::Absent]);
        let mut candidate_entities = user_names
            .iter()
            .flat_map(|user| client_names.iter().map(move |client_id| (user, client_id)));
        candidate_entities.find_map(|(user, client_id)| {
            let byte_rate = self.quotas.get(&(
                QuotaEntity { user: user.clone(), client_id: client_id.clone() },
                quota_type,
            ))?;
            let resolve_name = |name: &EntityName, exact_name: &EntityName| {
                if *name == EntityName::Absent { EntityName::Absent } else { exact_name.clone() }
            };
            Some((
                *byte_rate,
                QuotaEntity {
                    user: resolve_name(user, &user_names[0]),
                    client_id: resolve_name(client_id, &client_names[0]),
                },
            ))
        })
    }
}
