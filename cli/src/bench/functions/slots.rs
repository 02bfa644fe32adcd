//! Writes a scenario's frames into packet memory, and verifies that memory afterwards.

use anyhow::{Result, ensure};
use gpudev::{Buffer, Device, Location};

use super::scenario::{Effect, Scenario, TestFrame};
use super::{SLOT_COUNT, SLOT_SIZE};

/// Fills the headroom and `GUARD_SIZE` bytes after each frame, to detect stray writes.
const GUARD_BYTE: u8 = 0xa5;
const GUARD_SIZE: usize = 64;

/// Sets `bytes` to the initial contents of the slot that holds `frame`, up to the guard's end.
fn build_slot(frame: &TestFrame, bytes: &mut Vec<u8>) {
    bytes.clear();
    bytes.resize(frame.headroom, GUARD_BYTE);
    bytes.extend_from_slice(&frame.data);
    bytes.resize((bytes.len() + GUARD_SIZE).min(SLOT_SIZE), GUARD_BYTE);
}

/// The packet memory of one scenario.
pub struct Slots<'a> {
    device: &'a Device,
    scenario: &'a Scenario,
    host_buffer: &'a Buffer,
    /// For packets in GPU memory. `host_buffer` is then a copy, which needs no CPU mapping.
    device_buffer: Option<Buffer>,
}

impl<'a> Slots<'a> {
    /// `host_buffer` has `SLOT_COUNT` slots, none of which is in flight.
    pub fn new(
        device: &'a Device,
        scenario: &'a Scenario,
        host_buffer: &'a Buffer,
    ) -> Result<Self> {
        let (map, mut bytes) = (host_buffer.map()?, Vec::new());
        for slot in 0..SLOT_COUNT {
            build_slot(scenario.get_frame(slot), &mut bytes);
            map.write(slot * SLOT_SIZE, &bytes)?;
        }
        let mut device_buffer = None;
        if scenario.location == Location::Device {
            let buffer = device.allocate(Location::Device.kind(), SLOT_COUNT * SLOT_SIZE, 4096)?;
            device.copy(&buffer, host_buffer, SLOT_COUNT * SLOT_SIZE)?;
            device_buffer = Some(buffer);
        }
        Ok(Self {
            device,
            scenario,
            host_buffer,
            device_buffer,
        })
    }

    pub fn base_address(&self) -> u64 {
        self.device_buffer
            .as_ref()
            .unwrap_or(self.host_buffer)
            .address()
    }

    /// Verifies every slot that was submitted, and the function's `state`. `pass_counts[i]` is the
    /// number of times that slot `i` was processed.
    pub fn verify(&self, pass_counts: &[u64], state: Option<&Buffer>) -> Result<()> {
        if let Some(buffer) = &self.device_buffer {
            self.device
                .copy(self.host_buffer, buffer, SLOT_COUNT * SLOT_SIZE)?;
        }
        let (map, mut expected, mut actual) = (self.host_buffer.map()?, Vec::new(), Vec::new());
        for (slot, &pass_count) in pass_counts
            .iter()
            .enumerate()
            .filter(|(_, count)| **count > 0)
        {
            let frame = self.scenario.get_frame(slot);
            build_slot(frame, &mut expected);
            self.scenario
                .effect
                .apply(&mut expected, frame.headroom, pass_count)?;
            actual.resize(expected.len(), 0);
            map.read(slot * SLOT_SIZE, &mut actual)?;
            check_equal(
                &actual,
                &expected,
                format_args!("slot {slot} after {pass_count} passes"),
            )?;
        }
        match (&self.scenario.effect, state) {
            (Effect::CountFlow, Some(counters)) => self.verify_flow_counters(pass_counts, counters),
            _ => Ok(()),
        }
    }

    fn verify_flow_counters(&self, pass_counts: &[u64], counters: &Buffer) -> Result<()> {
        let mut expected = vec![0_u64; counters.size() / size_of::<u64>()];
        for (slot, pass_count) in pass_counts.iter().enumerate() {
            expected[self.scenario.get_frame(slot).get_flow_bucket()] += pass_count;
        }
        let mut bytes = vec![0; counters.size()];
        self.device.read(counters, &mut bytes)?;
        let actual: Vec<_> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_ne_bytes(word))
            .collect();
        check_equal(&actual, &expected, format_args!("the flow table"))
    }
}

fn check_equal<T: PartialEq + std::fmt::LowerHex>(
    actual: &[T],
    expected: &[T],
    description: std::fmt::Arguments,
) -> Result<()> {
    let index = || {
        actual
            .iter()
            .zip(expected)
            .take_while(|(a, b)| a == b)
            .count()
    };
    ensure!(
        actual == expected,
        "{description} has {:#x} at index {}, expected {:#x}",
        actual[index()],
        index(),
        expected[index()]
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verification_detects_a_slot_that_was_not_processed() -> Result<()> {
        let device = Device::open("cpu".parse()?)?;
        let buffer = device.alloc_host(SLOT_COUNT * SLOT_SIZE)?;
        for scenario in [
            Scenario::encrypt_chacha20(64)?,
            Scenario::rewrite_headers()?,
            Scenario::push_vlan()?,
            Scenario::count_flow(64, None)?,
        ] {
            let slots = Slots::new(&device, &scenario, &buffer)?;
            let state = super::super::upload_state(&device, &scenario)?;
            slots.verify(&[0, 0], state.as_deref())?;
            let message = slots
                .verify(&[0, 1], state.as_deref())
                .unwrap_err()
                .to_string();
            assert!(
                message.starts_with("slot 1") || message.starts_with("the flow table"),
                "{message}"
            );
        }
        Ok(())
    }
}
