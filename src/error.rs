//! The crate's error type.

use std::io;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message is one line that names the cause, except that
/// [`Error::Link`] appends the compiler's log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is invalid. The message names the parameter and its value.
    #[error("{0}")]
    InvalidArgument(String),
    /// The device does not exist, or its driver is unusable.
    #[error("{0}")]
    NoDevice(String),
    /// The kernel, global variable or memory region does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The device or its driver lacks a capability. The message says how to enable it.
    #[error("{0}")]
    Unsupported(String),
    /// Memory, or the address space to map it, is exhausted.
    #[error("out of memory for {requested} bytes: {cause}")]
    OutOfMemory {
        /// The requested size in bytes.
        requested: usize,
        /// The resource that is exhausted.
        cause: String,
    },
    /// A range overlaps memory that is already allocated or registered.
    #[error("{size} bytes at {address:#x} overlap an existing allocation or registration")]
    Overlap {
        /// The start address of the rejected range.
        address: u64,
        /// The size of the range in bytes.
        size: usize,
    },
    /// A packet lies outside the memory that is accessible to the device.
    #[error(
        "the device cannot reach {size} bytes at {address:#x}: allocate or register them first"
    )]
    Unreachable {
        /// The start address of the packet's buffer, including headroom.
        address: u64,
        /// The size of the buffer in bytes, including tailroom.
        size: usize,
    },
    /// A ring rejected the first packet of a burst. The ring remains usable.
    #[error("{0}")]
    InvalidPacket(PacketError),
    /// The ring was stopped, or its consumer was dropped.
    #[error("the ring has been stopped")]
    RingStopped,
    /// The resource that the call would release is still in use.
    #[error("{0}")]
    InUse(String),
    /// A resource limit of the device has been reached.
    #[error("{0}")]
    Exhausted(String),
    /// A timeout expired.
    #[error("timed out waiting for {0}")]
    TimedOut(String),
    /// Device code crashed. Drivers do not recover from this.
    #[error("device code crashed ({0}): restart the process to use the device again")]
    Faulted(String),
    /// The handle was created before a `fork`, and is used in the child process.
    #[error("the device was opened before fork, and belongs to the parent process")]
    Forked,
    /// A code image is corrupt, has an unknown format, or is incompatible with the device.
    #[error("{0}")]
    Image(String),
    /// The driver could not compile or link device code.
    #[error("device code did not compile or link:\n{log}")]
    Link {
        /// The compiler's log.
        log: String,
    },
    /// A driver call failed in a way that no other variant describes.
    #[error("{call} failed: {name} ({code})")]
    Driver {
        /// The name of the driver function.
        call: &'static str,
        /// The status code that it returned.
        code: i32,
        /// The driver's description of the status code.
        name: String,
    },
    /// A system call failed.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*errno))]
    System {
        /// The name of the system call or operation.
        call: &'static str,
        /// The positive `errno`.
        errno: i32,
    },
}

/// Why a ring rejected a packet. See [`Error::InvalidPacket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PacketError {
    /// The packet, or one of its segments, is longer than a ring accepts.
    #[error("a packet of {len} bytes is over the limit of {max_len}")]
    TooLong {
        /// The length in bytes.
        len: usize,
        /// The limit, [`Packet::MAX_LEN`](crate::Packet::MAX_LEN).
        max_len: usize,
    },
    /// The packet extends past the end of its buffer.
    #[error("a packet of {len} bytes is longer than its capacity of {capacity}")]
    ExceedsCapacity {
        /// The length in bytes.
        len: usize,
        /// The number of bytes from the packet's address to the end of its buffer.
        capacity: usize,
    },
    /// The chain has more segments than a ring accepts.
    #[error("a chain of {segment_count} segments is over the limit of {max_count}")]
    TooManySegments {
        /// The number of the chain's segments in the burst.
        segment_count: usize,
        /// The limit, [`Packet::MAX_SEGMENTS`](crate::Packet::MAX_SEGMENTS).
        max_count: usize,
    },
    /// The last packet of the burst is marked as continued.
    #[error("the burst ends in the middle of a chain")]
    UnterminatedChain,
}

impl Error {
    /// Whether a submit failed because of its first packet alone, so that the caller can discard
    /// that packet and continue. True for [`InvalidPacket`](Self::InvalidPacket) and
    /// [`Unreachable`](Self::Unreachable).
    pub fn is_packet_rejection(&self) -> bool {
        matches!(self, Self::InvalidPacket(_) | Self::Unreachable { .. })
    }

    /// Returns a `map_err` closure that converts the error of the system call `call`.
    pub(crate) fn system<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System {
            call,
            errno: error.into().raw_os_error().unwrap_or(libc::EIO),
        }
    }
}

/// Returns [`Error::InvalidArgument`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::InvalidArgument(format!($($message)+)));
        }
    };
}
pub(crate) use require;
