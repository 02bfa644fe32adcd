//! BPF maps and XDP programs, as the kernel holds them.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use nix::Result;
use nix::errno::Errno;

use super::assembler::Code;

// From <linux/bpf.h>.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const F_MMAPABLE: u32 = 1 << 10;
const F_XDP_HAS_FRAGS: u32 = 1 << 5;
const F_XDP_DEV_BOUND_ONLY: u32 = 1 << 6;
const KEY_SIZE: u32 = 4;

#[repr(C)]
struct MapUpdate {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
#[derive(Default)]
struct ProgramLoad {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log: [u64; 2],
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    port: u32,
    attach_type: u32,
}

/// The sockets of one port, by receive queue.
pub struct SocketMap(OwnedFd);

impl SocketMap {
    pub fn new(queues: u32) -> Result<Self> {
        let value_size = size_of::<RawFd>() as u32;
        // SAFETY: the array is a prefix of MAP_CREATE's `bpf_attr`, and holds no pointer.
        unsafe { create(MAP_CREATE, &[MAP_TYPE_XSKMAP, KEY_SIZE, value_size, queues]) }.map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn insert(&self, queue: u32, socket: impl AsFd) -> Result<()> {
        let socket = socket.as_fd().as_raw_fd();
        let update = MapUpdate {
            map: self.fd() as u32,
            padding: 0,
            key: &raw const queue as u64,
            value: &raw const socket as u64,
        };
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe { bpf(MAP_UPDATE_ELEM, &update) }.map(drop)
    }
}

/// A word for each receive queue of a port, which a program sets and we clear.
pub struct Flags {
    fd: OwnedFd,
    words: MmapRaw,
}

impl Flags {
    /// Each has a cache line of its own.
    const SPACING: u32 = 64;

    pub fn new(queues: u32) -> Result<Self> {
        let attributes = [MAP_TYPE_ARRAY, KEY_SIZE, Self::SPACING, queues, F_MMAPABLE];
        // SAFETY: `attributes` is a prefix of MAP_CREATE's `bpf_attr`, and holds no pointer.
        let fd = unsafe { create(MAP_CREATE, &attributes) }?;
        let len = (queues * Self::SPACING) as usize;
        let words = MmapOptions::new().len(len).map_raw(&fd);
        Ok(Self {
            words: words.map_err(|_| Errno::last())?,
            fd,
        })
    }

    pub fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// Clears a flag, and says whether it was set.
    #[inline]
    pub fn take(&self, queue: u32) -> bool {
        let offset = (queue * Self::SPACING) as usize;
        assert!(offset < self.words.len());
        // SAFETY: the word is in the mapping and aligned, and a program stores it whole.
        let flag = unsafe { AtomicU64::from_ptr(self.words.as_mut_ptr().add(offset).cast()) };
        flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
    }
}

pub struct Program(OwnedFd);

impl Program {
    /// `chained` admits frames that span buffers. A program that asks a driver about its frames
    /// is for `only_port`.
    pub fn load(code: &Code, chained: bool, only_port: Option<u32>) -> Result<Self> {
        let instructions = code.instructions();
        let load = ProgramLoad {
            kind: PROG_TYPE_XDP,
            instruction_count: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            // Only a program that may be used under the GPL can ask for a tag.
            license: c"Dual MIT/GPL".as_ptr() as u64,
            flags: if chained { F_XDP_HAS_FRAGS } else { 0 }
                | only_port.map_or(0, |_| F_XDP_DEV_BOUND_ONLY),
            port: only_port.unwrap_or(0),
            name: *b"l2fwd_gpu\0\0\0\0\0\0\0",
            attach_type: ATTACH_XDP,
            ..ProgramLoad::default()
        };
        // SAFETY: the instructions and the licence outlive the call.
        unsafe { create(PROG_LOAD, &load) }.map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// It runs until the result is closed, so that not even SIGKILL leaves it behind.
    pub fn attach(&self, port: u32) -> Result<OwnedFd> {
        // SAFETY: the array is a prefix of LINK_CREATE's `bpf_attr`, and holds no pointer.
        unsafe { create(LINK_CREATE, &[self.fd() as u32, port, ATTACH_XDP]) }
    }

    /// Runs it once, as if `frame` had arrived on queue 0, and gives its answer.
    #[cfg(test)]
    pub fn run(&self, frame: &[u8]) -> Result<u32> {
        const PROG_TEST_RUN: u32 = 10;
        let (fd, len) = (self.0.as_raw_fd() as u64, frame.len() as u64);
        // The kernel writes its results into the attributes.
        let mut attributes = [fd, len, frame.as_ptr() as u64, 0, 0];
        // SAFETY: `frame` outlives the call, and `attributes` is writable up to the `duration` field.
        unsafe { bpf(PROG_TEST_RUN, &raw mut attributes) }?;
        Ok((attributes[0] >> 32) as u32)
    }
}

/// # Safety
/// `attributes` is a prefix of the command's `bpf_attr`, and the addresses in it are valid.
unsafe fn bpf<T>(command: u32, attributes: *const T) -> Result<libc::c_long> {
    // SAFETY: the kernel accesses `size_of::<T>()` bytes of `attributes` and the pointers in them,
    // all of which are valid, as `# Safety` requires.
    Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) })
}

/// # Safety
/// `attributes` is a prefix of the command's `bpf_attr` with valid pointers, and the command
/// returns a new file descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> Result<OwnedFd> {
    // SAFETY: `attributes` is a valid `bpf_attr` prefix, and nothing else owns the new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// Whether a test may load programs. If not, it says that the test is skipped.
#[cfg(test)]
pub fn is_permitted() -> bool {
    let is_refused = matches!(SocketMap::new(1), Err(Errno::EPERM));
    if is_refused {
        crate::tests::skip::report_skip("BPF programs need root");
    }
    !is_refused
}
