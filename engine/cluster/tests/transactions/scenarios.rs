//! Scripted transaction tests, such as epoch exhaustion and transactional id expiry, that need more
//! requests or virtual time than a random simulation run has.

use std::time::Duration;

use uringlog_cluster::transactions::ProducerIdAndEpoch;
use uringlog_wire::ResponseError::*;

use crate::node::get_partition_id;
use crate::producer::{ProducerRequest, ProducerResult, ProducerStep, TRANSACTION_TIMEOUT_MS};
use crate::simulation::Simulation;

fn run_producer_step(
    simulation: &mut Simulation,
    transactional_id: &'static str,
    producer: Option<ProducerIdAndEpoch>,
    step: ProducerStep,
) -> ProducerResult {
    simulation.call_coordinator(ProducerRequest {
        request_id: 0,
        transactional_id,
        uses_kip_890: true,
        producer,
        step,
        transaction_index: 0,
        sequence: 0,
    })
}

fn start_simulation_with_producer() -> (Simulation, Option<ProducerIdAndEpoch>) {
    let mut simulation = Simulation::new(0, None);
    simulation.coordinator_config.transactions.id_count_max = 1;
    simulation.restart_node();
    let producer =
        run_producer_step(&mut simulation, "a", None, ProducerStep::InitProducerId).unwrap();
    (simulation, producer)
}

#[test]
fn epoch_exhaustion_assigns_new_producer_id() {
    let write_step = ProducerStep::Write(get_partition_id("plain", 0));
    for last_step in [ProducerStep::EndTxn(true), ProducerStep::InitProducerId] {
        let (mut simulation, mut producer) = start_simulation_with_producer();
        while producer.unwrap().epoch < i16::MAX - 1 {
            producer =
                run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(false))
                    .unwrap();
        }
        run_producer_step(&mut simulation, "a", producer, write_step).unwrap();
        let next_producer = run_producer_step(&mut simulation, "a", producer, last_step).unwrap();
        assert!(
            next_producer.unwrap().id != producer.unwrap().id && next_producer.unwrap().epoch == 0
        );
        simulation.restart_node();
        assert_eq!(run_producer_step(&mut simulation, "a", producer, last_step), Ok(next_producer));
        assert_eq!(
            run_producer_step(&mut simulation, "a", producer, write_step),
            Err(InvalidProducerIdMapping)
        );
        run_producer_step(&mut simulation, "a", next_producer, write_step).unwrap();
    }
}

#[test]
fn transaction_timeout_starts_at_first_write_across_restarts() {
    let (mut simulation, producer) = start_simulation_with_producer();
    let partial_timeout = Duration::from_millis(TRANSACTION_TIMEOUT_MS as u64 * 2 / 3);
    for index in 0..2 {
        run_producer_step(
            &mut simulation,
            "a",
            producer,
            ProducerStep::Write(get_partition_id("plain", index)),
        )
        .unwrap();
        simulation.run_for_duration(partial_timeout);
        simulation.restart_node();
    }
    assert_eq!(
        run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(true)),
        Err(InvalidTxnState)
    );
    let next_producer = producer.map(|producer| ProducerIdAndEpoch { epoch: 1, ..producer });
    assert_eq!(
        run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(false)),
        Ok(next_producer)
    );
}

#[test]
fn zombie_end_txn_is_not_a_retry_of_a_transaction_that_ended_without_an_epoch_bump() {
    for is_commit in [false, true] {
        let (mut simulation, zombie_producer) = start_simulation_with_producer();
        let producer =
            run_producer_step(&mut simulation, "a", None, ProducerStep::InitProducerId).unwrap();
        let end_step = ProducerStep::EndTxn(is_commit);
        for step in [ProducerStep::AddPartition(get_partition_id("plain", 0)), end_step] {
            let request = ProducerRequest {
                request_id: 0,
                transactional_id: "a",
                uses_kip_890: false,
                producer,
                step,
                transaction_index: 0,
                sequence: 0,
            };
            simulation.call_coordinator(request).unwrap();
        }
        simulation.run_for_duration(Duration::from_secs(1));
        assert_eq!(
            run_producer_step(&mut simulation, "a", zombie_producer, end_step),
            Err(ProducerFenced)
        );
    }
}

#[test]
fn zombie_epoch_bump_request_does_not_abort_transaction() {
    let (mut simulation, zombie_producer) = start_simulation_with_producer();
    let producer =
        run_producer_step(&mut simulation, "a", None, ProducerStep::InitProducerId).unwrap();
    run_producer_step(
        &mut simulation,
        "a",
        producer,
        ProducerStep::Write(get_partition_id("plain", 0)),
    )
    .unwrap();
    assert_eq!(
        run_producer_step(&mut simulation, "a", zombie_producer, ProducerStep::InitProducerId),
        Err(ProducerFenced)
    );
    run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(true)).unwrap();
}

#[test]
fn unused_transactional_id_expires() {
    let (mut simulation, producer) = start_simulation_with_producer();
    simulation.run_for_duration(Duration::from_secs(6 * 24 * 3600));
    assert_eq!(
        run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(true)),
        Err(InvalidTxnState)
    );
    simulation.run_for_duration(Duration::from_secs(2 * 24 * 3600));
    simulation.restart_node();
    assert_eq!(
        run_producer_step(&mut simulation, "a", producer, ProducerStep::EndTxn(false)),
        Err(InvalidProducerIdMapping)
    );
}

#[test]
fn new_id_at_limit_evicts_lru_id_without_open_transaction() {
    // The transactional ids "a", "c", "e" and "g" map to the same coordinator.
    let write_step = ProducerStep::Write(get_partition_id("plain", 0));
    let mut simulation = Simulation::new(0, None);
    simulation.coordinator_config.transactions.id_count_max = 3;
    simulation.restart_node();
    let active_producer =
        run_producer_step(&mut simulation, "a", None, ProducerStep::InitProducerId).unwrap();
    run_producer_step(&mut simulation, "a", active_producer, write_step).unwrap();
    let [oldest_producer, newest_producer] = ["e", "c"].map(|transactional_id| {
        simulation.run_for_duration(Duration::from_millis(10));
        let producer = run_producer_step(
            &mut simulation,
            transactional_id,
            None,
            ProducerStep::InitProducerId,
        )
        .unwrap();
        run_producer_step(&mut simulation, transactional_id, producer, write_step).unwrap();
        run_producer_step(&mut simulation, transactional_id, producer, ProducerStep::EndTxn(true))
            .unwrap()
    });
    simulation.run_for_duration(Duration::from_millis(10));
    simulation.restart_node();
    run_producer_step(&mut simulation, "g", None, ProducerStep::InitProducerId).unwrap();
    simulation.restart_node();
    for step in [write_step, ProducerStep::EndTxn(true), ProducerStep::EndTxn(false)] {
        assert_eq!(
            run_producer_step(&mut simulation, "e", oldest_producer, step),
            Err(InvalidProducerIdMapping)
        );
    }
    run_producer_step(&mut simulation, "c", newest_producer, write_step).unwrap();
    run_producer_step(&mut simulation, "a", active_producer, ProducerStep::EndTxn(true)).unwrap();

    let successor_producer =
        run_producer_step(&mut simulation, "e", None, ProducerStep::InitProducerId).unwrap();
    assert_ne!(successor_producer.unwrap().id, oldest_producer.unwrap().id);
    run_producer_step(&mut simulation, "e", successor_producer, write_step).unwrap();
    for step in [write_step, ProducerStep::EndTxn(true), ProducerStep::EndTxn(false)] {
        assert_eq!(
            run_producer_step(&mut simulation, "e", oldest_producer, step),
            Err(InvalidProducerIdMapping)
        );
    }
    assert_eq!(
        run_producer_step(&mut simulation, "e", oldest_producer, ProducerStep::InitProducerId),
        Err(ProducerFenced)
    );
    run_producer_step(&mut simulation, "e", successor_producer, ProducerStep::EndTxn(true))
        .unwrap();
}
