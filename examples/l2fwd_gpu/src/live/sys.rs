//! The socket calls that nix does not wrap.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;

/// A C type of integers alone, for which any bytes are a value.
///
/// # Safety
/// The type holds no pointer, reference or enum.
pub unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: `Plain` requires that every bit pattern, including zero, is a valid value.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($name:ty),+) => {$(
        // SAFETY: each listed type holds only integers, so every bit pattern is valid.
        unsafe impl Plain for $name {}
    )+};
}
plain!(
    c_int,
    u32,
    libc::tpacket_req,
    libc::tpacket_stats,
    libc::packet_mreq,
    libc::sockaddr_ll
);
plain!(
    libc::xdp_umem_reg,
    libc::xdp_mmap_offsets,
    libc::xdp_statistics,
    libc::sockaddr_xdp
);

pub fn raw_socket(family: c_int) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and nothing else owns the descriptor that it returns.
    unsafe {
        let fd = libc::socket(family, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0);
        Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub fn set_option<T: Plain>(socket: impl AsFd, level: c_int, name: c_int, value: T) -> Result<()> {
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of::<T>() as u32);
    // SAFETY: the kernel reads at most `size` bytes of `value`.
    Errno::result(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), size) })
        .map(drop)
}

pub fn option<T: Plain>(socket: impl AsFd, level: c_int, name: c_int) -> Result<T> {
    let (fd, mut size) = (socket.as_fd().as_raw_fd(), size_of::<T>() as u32);
    let mut value = T::zeroed();
    // SAFETY: the kernel writes at most `size` bytes of `value`, and `T: Plain` accepts any.
    Errno::result(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut size) })
        .map(|_| value)
}

pub fn bind<T: Plain>(socket: impl AsFd, address: &T) -> Result<()> {
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of::<T>() as u32);
    // SAFETY: the kernel reads at most `size` bytes of `address`.
    Errno::result(unsafe { libc::bind(fd, std::ptr::from_ref(address).cast(), size) }).map(drop)
}

/// Clears the error that a port leaves on its sockets when it goes down. Until then `poll` would
/// not sleep. [`super::link::Link::check`] tells the user.
pub fn clear_error(socket: impl AsFd) {
    let _ = option::<c_int>(socket, libc::SOL_SOCKET, libc::SO_ERROR);
}
