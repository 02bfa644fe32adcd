//! The timed loop: builds a scenario's packets, and checks each one that completes.

use anyhow::{Result, ensure};
use gpudev::{Consumer, Function, Packet, Pool, Producer, Ring};

use super::burst_table::{BURSTS_PER_PASS, BurstTable};
use super::scenario::Scenario;
use super::{BURST_SIZE, SLOT_COUNT, SLOT_SIZE};
use crate::bench::traffic_source::{BurstCounts, TrafficSource};

/// Drives one ring with a scenario's packets: from `pool` if there is one, and else from the slots
/// in round-robin order.
pub struct FunctionSource<'a> {
    producer: Producer,
    consumer: Consumer,
    table: &'a BurstTable,
    pool: Option<&'a Pool>,
    pool_frame_size: usize,
    /// How often each slot of the pool has completed, since the pool chooses the order.
    pool_pass_counts: Vec<u64>,
    pending_submit: Vec<Packet>,
    pending_collect: Vec<Packet>,
    counts: BurstCounts,
}

impl<'a> FunctionSource<'a> {
    pub fn new(
        function: &Function,
        scenario: &Scenario,
        table: &'a BurstTable,
        pool: &'a Pool,
    ) -> Result<Self> {
        let (producer, consumer) = Ring::builder(function)
            .read_bytes(scenario.read_bytes)
            .build()?;
        Ok(Self {
            producer,
            consumer,
            table,
            pool: scenario.uses_pool.then_some(pool),
            pool_frame_size: scenario.get_frame(0).data.len(),
            pool_pass_counts: vec![0; SLOT_COUNT],
            pending_submit: Vec::new(),
            pending_collect: Vec::new(),
            counts: BurstCounts::default(),
        })
    }

    /// Drains the ring, and checks that every verdict was `Forward`. Returns the number of times
    /// that each slot has been processed.
    pub fn finish_passes(&mut self) -> Result<Vec<u64>> {
        self.drain(|| ())?;
        let (stats, packet_count) = (self.consumer.monitor().stats(), self.completed_packets());
        ensure!(
            stats.forwarded == packet_count,
            "expected {packet_count} forwarded packets, but {stats:?}"
        );
        if self.pool.is_some() {
            return Ok(self.pool_pass_counts.clone());
        }
        let slot_count = SLOT_COUNT as u64;
        Ok((0..slot_count)
            .map(|slot| packet_count.saturating_sub(slot).div_ceil(slot_count))
            .collect())
    }
}

impl TrafficSource for FunctionSource<'_> {
    type Item = Packet;

    #[inline]
    fn send(&mut self, may_start: bool) -> Result<()> {
        if self.pending_submit.is_empty() {
            if !may_start || self.counts.sent - self.counts.received == BURSTS_PER_PASS {
                return Ok(());
            }
            if let Some(pool) = self.pool {
                let taken_count = pool.take_burst(&mut self.pending_submit, BURST_SIZE);
                ensure!(
                    taken_count == BURST_SIZE,
                    "the pool gave {taken_count} of {BURST_SIZE} packets"
                );
                for packet in &mut self.pending_submit {
                    packet.set_len(self.pool_frame_size)?;
                }
            } else {
                self.table
                    .build_burst(self.counts.sent, &mut self.pending_submit);
            }
            self.counts.sent += 1;
        }
        self.producer.submit(&mut self.pending_submit)?;
        Ok(())
    }

    #[inline]
    fn receive(&mut self) -> Result<bool> {
        let remaining = BURST_SIZE - self.pending_collect.len();
        if self
            .consumer
            .collect(&mut self.pending_collect, remaining)?
            < remaining
        {
            return Ok(false);
        }
        if self.pool.is_some() {
            for packet in &self.pending_collect {
                let slot = (packet.address() - self.table.base_address) as usize / SLOT_SIZE;
                self.pool_pass_counts[slot] += 1;
                ensure!(
                    packet.len() == self.pool_frame_size,
                    "slot {slot} completed with the wrong length {}",
                    packet.len()
                );
            }
            Pool::put_burst(&mut self.pending_collect);
        } else {
            self.table
                .check_burst(self.counts.received, &mut self.pending_collect)?;
        }
        self.counts.received += 1;
        Ok(true)
    }

    #[inline]
    fn burst_counts(&self) -> BurstCounts {
        self.counts
    }

    #[inline]
    fn burst_size(&self) -> usize {
        BURST_SIZE
    }

    fn consumer_mut(&mut self) -> &mut Consumer {
        &mut self.consumer
    }
}
