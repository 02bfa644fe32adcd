//! Shared test helpers. GPUDEV_TEST_DEVICE selects the device, which is the CPU device by default.
#![allow(dead_code, unsafe_code)]

pub mod scripted;

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use gpudev::probe::Capabilities;
use gpudev::{Buffer, Consumer, Device, Function, Mode, Packet, Pool, PoolConfig, Producer, Ring};

/// Long enough for a heavily loaded machine, so that it expires only on a hang.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns a handle that is kept for the whole process, so that the driver initializes once.
pub fn get_root_device() -> Device {
    static DEVICE: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
    DEVICE
        .get_or_init(|| Device::open(get_test_selector()).unwrap())
        .clone()
}

pub fn get_test_selector() -> gpudev::Selector {
    std::env::var("GPUDEV_TEST_DEVICE")
        .as_deref()
        .unwrap_or("cpu")
        .parse()
        .unwrap()
}

/// Opens a child device, so that its statistics cover only the calling test.
pub fn open_test_device() -> Device {
    get_root_device().child().unwrap()
}

pub fn is_cpu() -> bool {
    get_test_selector() == gpudev::Selector::Cpu
}

/// Writes to the real stderr, bypassing the test harness's output capture.
fn write_to_stderr(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn skip_test(reason: &str) {
    let test = std::thread::current().name().unwrap_or("test").to_owned();
    write_to_stderr(&format!("skipped {test}: {reason}"));
}

/// Returns true, and reports the test as skipped, if `device` lacks `capability`.
pub fn skip_if_missing(device: &Device, capability: Capabilities) -> bool {
    let is_missing = !device.info().capabilities.contains(capability);
    if is_missing {
        skip_test(&format!("the device lacks {capability:?}"));
    }
    is_missing
}

/// Reruns the current test in a subprocess. Returns true in the subprocess, and false in the parent
/// once the subprocess has passed.
pub fn enter_subprocess() -> bool {
    const SUBPROCESS_VARIABLE: &str = "GPUDEV_TEST_ISOLATED";
    if std::env::var_os(SUBPROCESS_VARIABLE).is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .env(SUBPROCESS_VARIABLE, "1")
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "{}\n{stdout}\n{stderr}",
        output.status
    );
    for line in stderr.lines().filter(|line| line.starts_with("skipped")) {
        write_to_stderr(line);
    }
    false
}

/// For a test that blocks a kernel. On a GPU, another test's module load would wait for that kernel
/// and block this test's driver calls. Returns true in the process that should run the test.
pub fn enter_exclusive_context() -> bool {
    is_cpu() || enter_subprocess()
}

pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < TIMEOUT,
            "timed out waiting until {description}"
        );
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn load_scripted_function(device: &Device) -> Function {
    // SAFETY: the function accesses only its packet and its state.
    unsafe { Function::new(device, scripted::scripted, include_str!("scripted.ptx")) }.unwrap()
}

pub fn create_pool(device: &Device, slots: usize) -> Pool {
    Pool::new(
        device,
        PoolConfig {
            slots,
            ..PoolConfig::default()
        },
    )
    .unwrap()
}

pub fn make_packet(pool: &Pool, bytes: &[u8], word: u32) -> Packet {
    let mut packet = pool.take().unwrap();
    packet.set_len(bytes.len()).unwrap();
    packet.write(0, bytes).unwrap();
    packet.set_word(word);
    packet
}

/// Wraps part of a host buffer as a packet with no headroom or tailroom. Its cookie is `offset`.
pub fn wrap_buffer(buffer: &Buffer, offset: usize, len: usize) -> Packet {
    // SAFETY: each test keeps `buffer` alive, or checks that the library defers its release.
    unsafe {
        Packet::from_raw(
            (buffer.address() as usize + offset) as *mut u8,
            len,
            0,
            0,
            offset as u64,
        )
    }
}

/// Submits all `packets`, and collects them.
pub fn round_trip<T: gpudev::ring::Item>(
    (producer, consumer): &mut (Producer<T>, Consumer<T>),
    mut packets: Vec<T>,
) -> Vec<T> {
    let (count, mut collected) = (packets.len(), Vec::new());
    while collected.len() < count {
        producer.submit(&mut packets).unwrap();
        assert!(
            consumer.wait(TIMEOUT).unwrap(),
            "timed out waiting for a completion"
        );
        consumer.collect(&mut collected, count).unwrap();
    }
    collected
}

/// A kernel with no lease, like another library's. It exits after a fixed time.
pub struct ForeignKernel {
    ring: (Producer, Consumer),
    _memory: Buffer,
}

impl ForeignKernel {
    /// Returns once the kernel is running.
    pub fn start(milliseconds: u32) -> Self {
        let memory = get_root_device().alloc_host(4).unwrap();
        let ring = Self::start_writing(&memory, milliseconds);
        Self {
            ring,
            _memory: memory,
        }
    }

    /// Starts a kernel that fills `target` with 0xee just before it exits.
    pub fn start_writing(target: &Buffer, milliseconds: u32) -> (Producer, Consumer) {
        let mut ring = Ring::builder(&load_scripted_function(&get_root_device()))
            .mode(Mode::Launch)
            // The host watches the packet while the function runs.
            .staging(false)
            .build()
            .unwrap();
        let map = target.map().unwrap();
        map.write_u32(0, 0).unwrap();
        let mut packet = wrap_buffer(target, 0, target.size());
        packet.set_word(scripted::BUSY_WAIT | milliseconds);
        ring.0.submit(&mut vec![packet]).unwrap();
        wait_until("the kernel runs", || map.read_u32(0).unwrap() != 0);
        ring
    }

    pub fn is_running(&mut self) -> bool {
        !self.ring.1.wait(Duration::ZERO).unwrap()
    }

    pub fn join(mut self) {
        assert!(self.ring.1.wait(TIMEOUT).unwrap());
    }
}
