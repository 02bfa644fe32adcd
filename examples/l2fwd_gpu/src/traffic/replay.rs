//! Traffic that the CPU does not access during the run, as if a NIC had written it. Afterwards, a
//! counter in each frame shows how many times the function processed it.
#![allow(unsafe_code)]

use anyhow::Result;
use gpudev::Location;
use gpudev::ring::Monitor;

use super::slots::{HEADROOM, MAC_ADDRESSES_LEN, Slots};
use crate::engine::{Effect, Engine};
use crate::forward::Port;
use crate::item::{BufferLayout, Item};
use crate::options::Options;
use crate::staging::MirroredBuffer;
use crate::stats::Counts;

pub struct Replay {
    slots: Slots,
    /// A copy of the slots in GPU memory, and how many bytes of each frame stay on the host.
    on_gpu: Option<(MirroredBuffer, usize)>,
    sent_count: u64,
}

impl Replay {
    pub fn new(options: &Options, engine: &Engine, ring: Monitor, packets: u64) -> Result<Self> {
        let mut slots = Slots::new(options, engine, ring, packets)?;
        let mut on_gpu = None;
        if let Some(host_bytes) = options.host_bytes().filter(|&bytes| bytes < options.size) {
            let mut mirror = MirroredBuffer::new(&engine.device, slots.bytes.len())?;
            mirror.host.copy_from_slice(&slots.bytes);
            mirror.upload(0..slots.bytes.len())?;
            if host_bytes == 0 {
                (slots.first_address, slots.layout.location) =
                    (mirror.address_at(HEADROOM), Location::Device);
            }
            on_gpu = Some((mirror, host_bytes));
        }
        Ok(Self {
            slots,
            on_gpu,
            sent_count: 0,
        })
    }

    /// Returns the expected MAC addresses of a frame that was processed `pass_count` times.
    fn compute_expected_addresses(&self, pass_count: u64) -> [u8; MAC_ADDRESSES_LEN] {
        let mut addresses = *self
            .slots
            .frame
            .first_chunk()
            .expect("a frame is at least 42 bytes");
        if self.slots.effect == Effect::CountedSwap {
            // Each pass increments the MAC address that was the destination.
            for (offset, increments) in [(2, pass_count.div_ceil(2)), (8, pass_count / 2)] {
                let count = addresses[offset..]
                    .first_chunk_mut()
                    .expect("the counter lies within the MAC addresses");
                *count = u32::from_le_bytes(*count)
                    .wrapping_add(increments as u32)
                    .to_le_bytes();
            }
        }
        if self.slots.effect != Effect::Nothing && pass_count % 2 == 1 {
            addresses.rotate_left(6);
        }
        addresses
    }
}

impl<T: Item> Port<T> for Replay {
    #[inline]
    fn receive(&mut self, burst: &mut Vec<T>, max_count: usize, _: &mut Counts) -> Result<usize> {
        self.sent_count += max_count as u64;
        let slots = &mut self.slots;
        let Some((mirror, split @ 1..)) = &self.on_gpu else {
            slots.send_unsplit(burst, max_count);
            return Ok(max_count);
        };
        let (len, split) = (slots.frame.len(), *split);
        let payload_offset = mirror
            .address_at(HEADROOM + split)
            .wrapping_sub(slots.first_address);
        let on_host = BufferLayout {
            tailroom: 0,
            ..slots.layout
        };
        let on_gpu = BufferLayout {
            location: Location::Device,
            headroom: 0,
            tailroom: 0,
        };
        // SAFETY: the slot is not in flight, and is not accessed until it is collected.
        slots.send(burst, max_count, |address| unsafe {
            let mut header = T::from_buffer(address, split, on_host);
            header
                .as_packet()
                .expect("--split uses Packet descriptors")
                .set_continued(true);
            [
                header,
                T::from_buffer(address.wrapping_add(payload_offset), len - split, on_gpu),
            ]
        });
        Ok(max_count)
    }

    #[inline]
    fn transmit(&mut self, packets: &mut Vec<T>, counts: &mut Counts) -> Result<()> {
        self.slots.complete_packets(packets, counts);
        Ok(())
    }

    fn verify(&mut self, counts: &mut Counts) -> Result<()> {
        if self.slots.effect == Effect::Unknown {
            return Ok(());
        }
        if let Some((mirror, split)) = &mut self.on_gpu {
            mirror.download(0..self.slots.bytes.len())?;
            for slot in 0..self.slots.count {
                let range = self.slots.frame_range(slot);
                let payload = range.start + *split..range.end;
                self.slots.bytes[payload.clone()].copy_from_slice(&mirror.host[payload]);
            }
        }
        let slots = &self.slots;
        let is_correct = |slot: usize| {
            let pass_count = self
                .sent_count
                .saturating_sub(slot as u64)
                .div_ceil(slots.count as u64);
            slots.bytes[slots.frame_range(slot)]
                .starts_with(&self.compute_expected_addresses(pass_count))
                && slots.is_intact(slot)
        };
        counts.wrong += (0..slots.count).filter(|&slot| !is_correct(slot)).count() as u64;
        Ok(())
    }
}
