//! Splits arrays into packets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use gpudev_kernel::batch::{ScatterParams, Template};

use super::ScatterConfig;
use super::kernels::WarpKernel;
use crate::compute::Place;
use crate::error::require;
use crate::memory::registry::{self, Owner};
use crate::sys::Backoff;
use crate::{Buffer, Device, Error, Event, Packet, Result, Stream, Verdict};

/// How long `drop` waits for the device to finish writing packets before it leaks them.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);

/// Splits arrays on the device into packets, each with a header whose lengths, sequence number and
/// checksums are filled in. It owns the packets from [`send`](Self::send) to [`collect`](Self::collect).
///
/// # Examples
/// Five bytes become two packets. The header is a marker byte and a one-byte sequence number.
///
/// ```
/// use std::time::Duration;
/// use gpudev::{Device, Field, Pool, PoolConfig, Scatter, ScatterConfig};
///
/// let device = Device::open("cpu".parse()?)?;
/// let sequence = Some(Field::big_endian(1, 1));
/// let config = ScatterConfig { header: b"#\0", payload_size: 3, sequence, first: 7 };
/// let mut scatter = Scatter::new(&device, config)?;
///
/// let array = device.alloc(5)?;
/// device.write(&array, b"abcde")?;
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let mut packets = Vec::new();
/// pool.take_burst(&mut packets, scatter.packets_for(5));
/// scatter.send(&device.stream()?, &array, 5, &mut packets)?;
///
/// assert!(scatter.wait(Duration::from_secs(60))?);
/// scatter.collect(&mut packets, 32)?;
/// assert_eq!(packets[0].data(), Some(&b"#\x07abc"[..]));
/// assert_eq!(packets[1].data(), Some(&b"#\x08de"[..]));
/// # Ok::<(), gpudev::Error>(())
/// ```
pub struct Scatter {
    template: Template,
    header: Buffer,
    next_sequence: u64,
    in_flight: VecDeque<PendingSend>,
    kernel: WarpKernel,
    device: Device,
}

/// The completion handle of one [`Scatter::send`]. Waiting on it does not borrow the [`Scatter`], so
/// other threads can use the scatter meanwhile.
#[derive(Clone, Debug)]
pub struct Writing(Arc<Event>);

struct PendingSend {
    writing: Writing,
    packets: std::vec::IntoIter<Packet>,
}

impl Scatter {
    /// Validates `config` and loads the kernel.
    pub fn new(device: &Device, config: ScatterConfig<'_>) -> Result<Self> {
        let (template, bytes) = config.build_template()?;
        let kernel = WarpKernel::for_scatter(device)?;
        let header = device.alloc(bytes.len().max(1))?;
        device.write(&header, &bytes)?;
        Ok(Self {
            template: Template {
                header: header.block().address(),
                ..template
            },
            header,
            next_sequence: config.first,
            in_flight: VecDeque::new(),
            kernel,
            device: device.clone(),
        })
    }

    /// Returns the number of packets that an array of `size` bytes needs.
    pub fn packets_for(&self, size: usize) -> usize {
        size.div_ceil(self.template.payload_size as usize)
    }

    /// Queues a kernel that writes `size` bytes of `array` into packets taken from the front of
    /// `empty`, and returns immediately. If an argument is rejected, no packet is taken.
    pub fn send<'a>(
        &mut self,
        stream: &Stream,
        array: impl Into<Place<'a>>,
        size: usize,
        empty: &mut Vec<Packet>,
    ) -> Result<()> {
        let (array, count) = (array.into(), self.packets_for(size));
        let address = array.resolve(&self.device, size)?;
        require!(
            count <= empty.len(),
            "size={size} bytes need {count} packets, but only {} were given",
            empty.len()
        );
        if count == 0 {
            return Ok(());
        }
        let payload_size = self.template.payload_size as usize;
        let header_size = self.template.header_size as usize;
        let packet_len = |index: usize| header_size + payload_size.min(size - index * payload_size);
        let (owner, mut addresses) = (self.device.owner()?, Vec::with_capacity(8 * count));
        for (index, packet) in empty[..count].iter().enumerate() {
            validate_packet(packet, packet_len(index), owner)?;
            addresses.extend(packet.address().to_ne_bytes());
        }
        let table = self.device.alloc_host(addresses.len())?;
        table.map()?.write(0, &addresses)?;
        let completion = stream.device().event()?;
        let params = ScatterParams {
            template: self.template,
            array: address,
            size: size as u64,
            packets: table.block().address(),
            first_sequence: self.next_sequence,
            warp_count: self.kernel.choose_warp_count(count),
        };
        let blocks = [table.block(), self.header.block()];
        // SAFETY: the array's range and each packet's capacity and reachability were validated above,
        // and `in_flight` owns the packets until the event completes.
        #[allow(unsafe_code)]
        unsafe {
            let blocks = blocks.into_iter().chain(array.block());
            self.kernel
                .launch(stream, params.warp_count, &params, blocks)
        }?;
        self.next_sequence = self.next_sequence.wrapping_add(count as u64);
        let mut packets: Vec<_> = empty.drain(..count).collect();
        for (index, packet) in packets.iter_mut().enumerate() {
            packet.try_set_bounds(0, packet_len(index));
            packet.set_continued(false);
            packet.0.verdict = Verdict::Forward as u8;
        }
        if let Err(error) = stream.record(&completion) {
            // Without the event, the kernel's completion is unknown, so the packets are leaked.
            mem::forget(packets);
            return Err(error);
        }
        let packets = packets.into_iter();
        self.in_flight.push_back(PendingSend {
            writing: Writing(Arc::new(completion)),
            packets,
        });
        Ok(())
    }

    /// Appends up to `max` written packets to `burst`, in order, and returns their count. Does not
    /// block.
    ///
    /// After a fault in device code, the packets are returned with [`Verdict::Failed`].
    pub fn collect(&mut self, burst: &mut Vec<Packet>, max: usize) -> Result<usize> {
        let mut count = 0;
        while let Some(pending) = self.in_flight.front_mut().filter(|_| count < max) {
            let verdict = match pending.writing.0.is_complete() {
                Ok(true) => Verdict::Forward,
                Err(Error::Faulted(_)) => Verdict::Failed,
                Err(error) if count == 0 => return Err(error),
                _ => break,
            };
            for mut packet in pending.packets.by_ref().take(max - count) {
                packet.0.verdict = verdict as u8;
                burst.push(packet);
                count += 1;
            }
            if pending.packets.len() == 0 {
                self.in_flight.pop_front();
            }
        }
        Ok(count)
    }

    /// Waits until [`collect`](Self::collect) has packets to return. Returns false on timeout,
    /// or if no packets are in flight.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.oldest()
            .map_or(Ok(false), |writing| writing.wait(timeout))
    }

    /// Returns the completion handle of the oldest uncollected send, which [`wait`](Self::wait) uses.
    pub fn oldest(&self) -> Option<Writing> {
        self.in_flight
            .front()
            .map(|pending| pending.writing.clone())
    }

    /// The number of packets that have been sent and not yet collected.
    pub fn in_flight(&self) -> usize {
        self.in_flight
            .iter()
            .map(|pending| pending.packets.len())
            .sum()
    }
}

impl Writing {
    /// Waits until the packets can be collected. Returns false on timeout.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.wait_with_backoff(&mut Backoff::new(timeout))
    }

    fn wait_with_backoff(&self, backoff: &mut Backoff) -> Result<bool> {
        loop {
            match self.0.is_complete() {
                Ok(false) if backoff.pause() => {}
                Err(Error::Faulted(_)) => return Ok(true),
                other => return other,
            }
        }
    }
}

/// Checks that the device can write `len` bytes to `packet`. An illegal address would fault the context.
fn validate_packet(packet: &Packet, len: usize, owner: Owner) -> Result<()> {
    let (address, capacity) = (packet.address(), packet.len() + packet.tailroom());
    require!(
        len <= capacity,
        "a packet with capacity={capacity} cannot hold {len} bytes of header and payload"
    );
    registry::with_span(address, |span| {
        (span.is_reachable_by(owner) && len as u64 <= span.end() - address).then_some(())
    })
    .ok_or(Error::Unreachable { address, size: len })
}

impl Drop for Scatter {
    fn drop(&mut self) {
        let mut backoff = Backoff::new(DROP_TIMEOUT);
        for pending in self.in_flight.drain(..) {
            if pending.writing.wait_with_backoff(&mut backoff) != Ok(true) {
                mem::forget(pending.packets);
            }
        }
    }
}

impl fmt::Debug for Scatter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scatter")
            .field("next_sequence", &self.next_sequence)
            .field("in_flight", &self.in_flight())
            .finish()
    }
}
