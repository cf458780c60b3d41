//! Transactions, under Kafka's original protocol and under KIP-890.
//!
//! A *coordinator* owns the transactional ids of one partition of the transactions topic. On every
//! other partition, a *verification guard* admits a producer's writes only while the coordinator
//! has that partition in the producer's transaction. A commit runs these steps, and each waits
//! until the previous one is durable:
//!
//! | Step | Guarantee |
//! |---|---|
//! | The coordinator stores the added partitions | Every record gets a marker |
//! | The producer writes; the coordinator requests that each partition sync the writes and invalidate its guard | No committed record can be lost |
//! | The coordinator stores its decision and responds | All partitions get the same marker |
//! | Each partition stores a marker | No marker needs to be resent after a restart |
//! | The coordinator stores the completion | |

mod coordinator;
mod describe;
mod messages;
mod record;
mod transaction;
mod verification;

pub use self::coordinator::TxnConfig;
pub(crate) use self::coordinator::{TxnCoordinator, TxnShardContext};
pub use self::describe::TxnFilter;
pub use self::messages::{
    MarkerAction, MarkerRequest, ProducerIdAndEpoch, TxnEnvelope, TxnMessage, TxnRequest,
    TxnResponse, TxnWrite, TxnWriteContext, TxnWritePayload,
};
pub(crate) use self::messages::{TxnOutput, TxnRequester};
pub(crate) use self::verification::{GuardContext, GuardExport, GuardKey, VerificationGuards};
