//! One self-test per capability. Each verifies the data that it transfers.

use std::fs::File;
use std::io::{Seek, SeekFrom, stdin};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpudev::probe::Capabilities;
use gpudev::ring::{Builtin, Function, Ring};
use gpudev::{Buffer, Device, Kind, Location, Pool, PoolConfig, Selector, Verdict};

use crate::timeout::wait_in_steps;

/// The hidden subcommand that runs [`run_importer`].
pub const IMPORTER: &str = "check-importer";

/// Deliberately not a multiple of the page size or the word size.
const BUFFER_SIZE: usize = 100_003;

pub struct TestContext {
    pub device: Device,
    pub selector: Selector,
}

pub struct SelfTest {
    pub name: &'static str,
    pub required_capabilities: Capabilities,
    pub description: &'static str,
    pub run: fn(&TestContext) -> Result<()>,
}

const NO_CAPABILITIES: Capabilities = Capabilities::empty();

pub static SELF_TESTS: [SelfTest; 11] = [
    SelfTest {
        name: "host memory",
        required_capabilities: NO_CAPABILITIES,
        description: "the device reads and writes pinned memory",
        run: |context| {
            check_cpu_and_device_access(&context.device, &context.device.alloc_host(BUFFER_SIZE)?)
        },
    },
    SelfTest {
        name: "device memory",
        required_capabilities: NO_CAPABILITIES,
        description: "pooled and plain allocations keep what is copied to them",
        run: check_device_memory,
    },
    SelfTest {
        name: "register",
        required_capabilities: Capabilities::REGISTER,
        description: "the device reads and writes the caller's memory",
        run: |context| {
            let registration = context
                .device
                .register(vec![0; BUFFER_SIZE])
                .map_err(gpudev::Error::from)?;
            check_cpu_and_device_access(&context.device, &registration)
        },
    },
    SelfTest {
        name: "CPU map",
        required_capabilities: Capabilities::CPU_MAP,
        description: "the CPU reads and writes device memory",
        run: |context| {
            check_cpu_and_device_access(&context.device, &context.device.alloc(BUFFER_SIZE)?)
        },
    },
    SelfTest {
        name: "dma-buf",
        required_capabilities: Capabilities::DMA_BUF,
        description: "an unaligned slice exports; not tested with a NIC",
        run: check_dma_buf,
    },
    SelfTest {
        name: "peer memory",
        required_capabilities: Capabilities::PEER_MEMORY,
        description: "the module is loaded, and plain memory is page-aligned; not tested with a NIC",
        run: |TestContext { device, .. }| {
            let address = device.allocate(Kind::Plain, BUFFER_SIZE, 1)?.address();
            ensure!(
                address % device.info().page_size as u64 == 0,
                "address {address:#x} is not page-aligned"
            );
            Ok(())
        },
    },
    SelfTest {
        name: "share",
        required_capabilities: Capabilities::SHARE,
        description: "a second process reads and writes a dedicated buffer",
        run: check_sharing,
    },
    SelfTest {
        name: "write barrier",
        required_capabilities: NO_CAPABILITIES,
        description: "the device orders or flushes a NIC's writes, if a NIC can reach it",
        run: |context| Ok(context.device.wmb()?),
    },
    SelfTest {
        name: "ring, host",
        required_capabilities: Capabilities::RINGS,
        description: "packets in host memory are returned in order with MAC addresses swapped",
        run: |context| check_ring(&context.device, Location::Host),
    },
    SelfTest {
        name: "ring, device",
        required_capabilities: Capabilities::RINGS.union(Capabilities::CPU_MAP),
        description: "packets in device memory are returned in order with MAC addresses swapped",
        run: |context| check_ring(&context.device, Location::Device),
    },
    SelfTest {
        name: "release",
        required_capabilities: NO_CAPABILITIES,
        description: "freed memory is released to the driver",
        run: check_release,
    },
];

fn generate_pattern(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; BUFFER_SIZE];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Writes through the copy engine, because `Device::write` may use the CPU mapping under test.
fn upload(device: &Device, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
    let (host, staging) = (device.alloc_host(BUFFER_SIZE)?, device.alloc(BUFFER_SIZE)?);
    host.map()?.write(0, bytes)?;
    device.copy(&staging, &host, BUFFER_SIZE)?;
    Ok(device.copy(buffer, &staging, BUFFER_SIZE)?)
}

fn download(device: &Device, buffer: &Buffer) -> Result<Vec<u8>> {
    let (host, staging) = (device.alloc_host(BUFFER_SIZE)?, device.alloc(BUFFER_SIZE)?);
    device.copy(&staging, buffer, BUFFER_SIZE)?;
    device.copy(&host, &staging, BUFFER_SIZE)?;
    let mut bytes = vec![0; BUFFER_SIZE];
    host.map()?.read(0, &mut bytes)?;
    Ok(bytes)
}

/// Checks that the device reads what the CPU wrote, and the reverse.
fn check_cpu_and_device_access(device: &Device, buffer: &Buffer) -> Result<()> {
    let (map, written) = (buffer.map()?, generate_pattern(fastrand::u64(..)));
    map.write(0, &written)?;
    // A PCIe read cannot pass posted writes, so this flushes them.
    map.read(BUFFER_SIZE - 1, &mut [0])?;
    ensure!(
        download(device, buffer)? == written,
        "the device did not see what the CPU wrote"
    );
    let (written, mut actual) = (generate_pattern(fastrand::u64(..)), vec![0; BUFFER_SIZE]);
    upload(device, buffer, &written)?;
    map.read(0, &mut actual)?;
    ensure!(
        actual == written,
        "the CPU did not see what the device wrote"
    );
    Ok(())
}

fn check_device_memory(TestContext { device, .. }: &TestContext) -> Result<()> {
    for kind in [Kind::Pooled, Kind::Plain] {
        let (buffer, written) = (
            device.allocate(kind, BUFFER_SIZE, 1)?,
            generate_pattern(fastrand::u64(..)),
        );
        upload(device, &buffer, &written)?;
        ensure!(
            download(device, &buffer)? == written,
            "{kind:?} memory does not contain the written data"
        );
    }
    Ok(())
}

fn check_dma_buf(TestContext { device, .. }: &TestContext) -> Result<()> {
    let buffer = device.alloc(BUFFER_SIZE)?;
    let export = buffer.dma_buf(1, BUFFER_SIZE - 1)?;
    let (end, length) = (
        export.offset + export.size as u64,
        File::from(export.fd).seek(SeekFrom::End(0))?,
    );
    ensure!(
        end <= length,
        "the slice ends at {end}, in a dma-buf of {length} bytes"
    );
    Ok(())
}

const EXPORTER_SEED: u64 = 1;
const IMPORTER_SEED: u64 = 2;

fn check_sharing(TestContext { device, selector }: &TestContext) -> Result<()> {
    let buffer = device.allocate(Kind::Dedicated, BUFFER_SIZE, 1)?;
    upload(device, &buffer, &generate_pattern(EXPORTER_SEED))?;
    let importer = Command::new(std::env::current_exe()?)
        .args([IMPORTER, &selector.to_string()])
        .stdin(buffer.share()?)
        .output()
        .context("starting the second process")?;
    let child_stderr = String::from_utf8_lossy(&importer.stderr);
    ensure!(
        importer.status.success(),
        "the second process failed ({}): {child_stderr}",
        importer.status
    );
    ensure!(
        download(device, &buffer)? == generate_pattern(IMPORTER_SEED),
        "the second process's writes are lost"
    );
    Ok(())
}

/// The child process of [`check_sharing`]: verifies the imported buffer, then overwrites it.
pub fn run_importer(selector: Selector) -> Result<()> {
    let device = Device::open(selector)?;
    let buffer = device.import(stdin().as_fd(), BUFFER_SIZE)?;
    ensure!(
        download(&device, &buffer)? == generate_pattern(EXPORTER_SEED),
        "the shared bytes are wrong"
    );
    upload(&device, &buffer, &generate_pattern(IMPORTER_SEED))
}

/// Reuses a few slots many times, which exposes stale cached data.
fn check_ring(device: &Device, location: Location) -> Result<()> {
    const BURST_SIZE: usize = 45;
    const FRAME_SIZE: usize = 64;
    let pool = Pool::new(
        device,
        PoolConfig {
            location,
            slots: 2 * BURST_SIZE,
            ..PoolConfig::default()
        },
    )?;
    let function = Function::builtin(device, Builtin::Swap)?;
    let (mut producer, mut consumer) = Ring::builder(&function).build()?;
    let (mut burst, mut frames) = (Vec::new(), [[0; FRAME_SIZE]; BURST_SIZE]);
    ensure!(
        pool.take_burst(&mut burst, BURST_SIZE) == BURST_SIZE,
        "a new pool has fewer than {BURST_SIZE} free packets"
    );
    for _ in 0..100 {
        for (packet, frame) in burst.iter_mut().zip(&mut frames) {
            fastrand::fill(frame);
            packet.set_len(FRAME_SIZE)?;
            packet.write(0, frame)?;
            frame[..12].rotate_left(6);
        }
        ensure!(
            producer.submit(&mut burst)? == BURST_SIZE,
            "an empty ring accepted fewer than {BURST_SIZE} packets"
        );
        while burst.len() < BURST_SIZE {
            ensure!(
                wait_in_steps(Duration::from_secs(20), |step| consumer.wait(step))?,
                "no packet completed within 20 s"
            );
            consumer.collect(&mut burst, BURST_SIZE)?;
        }
        for (packet, frame) in burst.iter().zip(&frames) {
            let mut actual = [0; FRAME_SIZE];
            packet.read(0, &mut actual)?;
            ensure!(
                packet.verdict() == Verdict::Forward && actual == *frame,
                "a completed packet has the wrong verdict or data"
            );
        }
    }
    Ok(())
}

fn check_release(TestContext { device, .. }: &TestContext) -> Result<()> {
    let reserved = || {
        device
            .trim()
            .and_then(|()| device.memory_stats())
            .map(|stats| stats.device_reserved)
    };
    let before = reserved()?;
    // Taking the address causes the block to be quarantined when it is freed.
    device.alloc(64 << 20)?.address();
    let after = reserved()?;
    ensure!(
        after <= before,
        "{} bytes are still reserved after trim",
        after - before
    );
    Ok(())
}
