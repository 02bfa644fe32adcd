//! The FFI boundary: return codes, the thread-local error message, panic handling, and every
//! dereference of a caller's pointer.
//!
//! `In` and `Out` are created only as arguments from C. Their methods are safe because of the
//! header's pointer contract: a pointer is null, or valid for the stated number of elements until
//! the call returns.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{ptr, slice};

use gpudev::Error;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// An errno and its message, boxed to keep results on the fast path small.
#[derive(Debug)]
pub(crate) struct Failure(Box<(c_int, String)>);

impl Failure {
    #[cold]
    pub fn new(errno: c_int, message: impl Into<String>) -> Self {
        Self(Box::new((errno, message.into())))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(libc::EINVAL, message)
    }

    fn null<T>() -> Self {
        let name = std::any::type_name::<T>();
        let name = name.rsplit("::").next().unwrap_or(name);
        match name.starts_with("gpudev_") {
            true => Self::invalid(format!("a pointer to {name} is null")),
            false => Self::invalid("a pointer argument is null"),
        }
    }

    #[cold]
    fn report(self) -> c_int {
        let (errno, message) = *self.0;
        // In an `atexit` handler the thread-local is already destroyed, so only the errno is
        // returned.
        let _ = LAST_ERROR.try_with(|last| last.replace(to_c_string(&message)));
        -errno
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let errno = match error {
            Error::InvalidArgument(_) | Error::RingStopped => libc::EINVAL,
            Error::InvalidPacket(_) => libc::EMSGSIZE,
            Error::NoDevice(_) => libc::ENODEV,
            Error::NotFound(_) => libc::ENOENT,
            Error::Unsupported(_) => libc::ENOTSUP,
            Error::OutOfMemory { .. } => libc::ENOMEM,
            Error::Overlap { .. } => libc::EEXIST,
            Error::Unreachable { .. } => libc::EFAULT,
            Error::InUse(_) => libc::EBUSY,
            Error::Exhausted(_) => libc::ENOSPC,
            Error::TimedOut(_) => libc::ETIMEDOUT,
            Error::Faulted(_) => libc::ENOTRECOVERABLE,
            Error::Forked => libc::ECHILD,
            Error::Image(_) | Error::Link { .. } => libc::ENOEXEC,
            Error::System { errno, .. } => errno,
            _ => libc::EIO,
        };
        Self::new(errno, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the error message of this thread's most recent failed call.
///
/// @return A string that is never null, and is valid until this thread's next failed call.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"the error message is unavailable: the thread is exiting".as_ptr())
}

/// Sets this thread's error message. It is for layers above this library, such as gpudev_mbuf.h.
///
/// @param errnum A positive errno.
/// @param message The message, which is copied.
/// @return `-errnum`, or a negative errno:
/// - -EINVAL if `message` is null or is not UTF-8.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_fail(errnum: c_int, message: In<c_char>) -> c_int {
    return_status(|| Err(Failure::new(errnum.max(1), message.as_str()?)))
}

/// Runs the body of a function that returns 0 on success.
#[inline]
pub(crate) fn return_status(body: impl FnOnce() -> Result<()>) -> c_int {
    return_count(|| body().map(|()| 0))
}

/// Runs the body of a function that returns a count on success.
#[inline]
pub(crate) fn return_count(body: impl FnOnce() -> Result<usize>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(count)) => count.try_into().unwrap_or(c_int::MAX),
        Ok(Err(failure)) => failure.report(),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str);
            let cause = cause.or(panic.downcast_ref().copied()).unwrap_or("a panic");
            Failure::new(libc::EIO, format!("internal error in gpudev: {cause}")).report()
        }
    }
}

/// An output pointer from C.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn set(&self, value: T) -> Result<()> {
        if self.0.is_null() {
            return Err(Failure::null::<T>());
        }
        // SAFETY: the pointer is not null, so by the pointer contract it is writable and aligned.
        unsafe { self.0.write(value) };
        Ok(())
    }

    #[inline]
    pub(crate) fn as_slice(&mut self, count: usize) -> Result<&mut [MaybeUninit<T>]> {
        check_array(self.0, count)?;
        Ok(match count {
            0 => &mut [],
            // SAFETY: the pointer is not null, so by the pointer contract `count` elements are
            // writable.
            _ => unsafe { slice::from_raw_parts_mut(self.0.cast(), count) },
        })
    }
}

/// Stores the result of `create` in `out`, which is validated and zeroed first.
pub(crate) fn return_output<T: Default>(out: Out<T>, create: impl FnOnce() -> Result<T>) -> c_int {
    return_status(|| {
        out.set(T::default())?;
        out.set(create()?)
    })
}

/// Stores up to `max_count` of `items`, and returns their total number.
pub(crate) fn write_list<T>(
    mut out: Out<T>,
    max_count: usize,
    items: impl ExactSizeIterator<Item = T>,
) -> Result<usize> {
    let total = items.len();
    out.as_slice(max_count)?
        .iter_mut()
        .zip(items)
        .for_each(|(slot, item)| _ = slot.write(item));
    Ok(total)
}

/// Maps the C constant in the parameter `name` to its Rust value.
pub(crate) fn decode_constant<T: Copy>(name: &str, constant: u32, items: &[(u32, T)]) -> Result<T> {
    let item = items
        .iter()
        .find(|item| item.0 == constant)
        .map(|item| item.1);
    item.ok_or_else(|| Failure::invalid(format!("invalid {name}: {constant}")))
}

/// Returns `default` if `setting` is 0.
pub(crate) fn or_default<T: Default + PartialEq>(setting: T, default: T) -> T {
    if setting == T::default() {
        default
    } else {
        setting
    }
}

/// An input pointer from C.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    /// # Safety
    /// `start` is null, or readable for every length passed to the methods while the result lives.
    pub(crate) unsafe fn new(start: *const T) -> Self {
        Self(start)
    }

    #[inline]
    pub(crate) fn as_slice(&self, count: usize) -> Result<&[T]> {
        check_array(self.0, count)?;
        Ok(match count {
            0 => &[],
            // SAFETY: the pointer is not null, so by the pointer contract `count` elements are
            // readable.
            _ => unsafe { slice::from_raw_parts(self.0, count) },
        })
    }
}

impl In<c_void> {
    pub(crate) fn as_bytes(&self, size: usize) -> Result<&[u8]> {
        check_array(self.0.cast::<u8>(), size)?;
        Ok(match size {
            0 => &[],
            // SAFETY: the pointer is not null, so by the pointer contract `size` bytes are
            // readable.
            _ => unsafe { slice::from_raw_parts(self.0.cast(), size) },
        })
    }
}

impl Out<c_void> {
    pub(crate) fn as_bytes(&mut self, size: usize) -> Result<&mut [u8]> {
        check_array(self.0.cast::<u8>(), size)?;
        Ok(match size {
            0 => &mut [],
            // SAFETY: the pointer is not null, so by the pointer contract `size` bytes are
            // writable. They are never read.
            _ => unsafe { slice::from_raw_parts_mut(self.0.cast(), size) },
        })
    }
}

impl In<c_char> {
    pub(crate) fn as_str(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(Failure::invalid("a string is null"));
        }
        // SAFETY: the pointer is not null, so by the pointer contract it is a NUL-terminated
        // string.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str()
            .map_err(|_| Failure::invalid(format!("{text:?} is not UTF-8")))
    }
}

#[inline]
fn check_array<T>(start: *const T, count: usize) -> Result<()> {
    if count > isize::MAX as usize / size_of::<T>() {
        Err(Failure::invalid(format!(
            "array length {count} overflows the address space"
        )))
    } else if start.is_null() && count > 0 {
        Err(Failure::null::<T>())
    } else {
        Ok(())
    }
}

/// A struct that later versions may extend at its end.
///
/// # Safety
/// The type is `repr(C)`, begins with `struct_size: usize`, and is valid for any bit pattern.
pub unsafe trait VersionedStruct: Sized {}

/// Reads and validates the caller's `struct_size`.
fn read_struct_size<T: VersionedStruct>(start: *const T) -> Result<usize> {
    if start.is_null() {
        return Err(Failure::null::<T>());
    }
    // SAFETY: `start` is not null, and a `VersionedStruct` begins with a `usize`.
    match unsafe { start.cast::<usize>().read() } {
        size @ 8..=4096 if size % align_of::<T>() == 0 => Ok(size),
        size => Err(Failure::invalid(format!(
            "struct_size is {size}: set it to the struct's sizeof"
        ))),
    }
}

impl<T: VersionedStruct> In<T> {
    /// Copies the caller's struct. Fields past its `struct_size` are 0, and all are if it is null.
    pub(crate) fn read_config(&self) -> Result<T> {
        let mut settings = MaybeUninit::<T>::zeroed();
        if !self.0.is_null() {
            // SAFETY: by the pointer contract, `struct_size` bytes are readable.
            let bytes =
                unsafe { slice::from_raw_parts(self.0.cast::<u8>(), read_struct_size(self.0)?) };
            let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
            if newer.iter().any(|&byte| byte != 0) {
                let message = "a setting is newer than this version of the library";
                return Err(Failure::new(libc::E2BIG, message));
            }
            // SAFETY: `known` is no longer than `T`.
            unsafe { ptr::copy(known.as_ptr(), settings.as_mut_ptr().cast(), known.len()) };
        }
        // SAFETY: every byte is initialized, and any bit pattern is a valid `VersionedStruct`.
        Ok(unsafe { settings.assume_init() })
    }
}

impl<T: VersionedStruct> Out<T> {
    /// Writes `value` up to the caller's `struct_size`, and zeroes any fields that are newer than
    /// it.
    pub(crate) fn fill(&self, value: T) -> Result<()> {
        let size = read_struct_size(self.0)?;
        // SAFETY: by the pointer contract, `struct_size` bytes are writable, and `known` is no more
        // than that or the size of `value`.
        unsafe {
            self.0.cast::<u8>().write_bytes(0, size);
            let known = size.min(size_of::<T>());
            ptr::copy((&raw const value).cast::<u8>(), self.0.cast(), known);
            self.0.cast::<usize>().write(size);
        }
        Ok(())
    }
}

pub(crate) fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Truncates `text` to a NUL-terminated array.
pub(crate) fn to_c_array<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// Converts a C timeout. A negative one becomes a century, which `Instant` can still add.
pub(crate) fn decode_timeout(microseconds: i64) -> Duration {
    let century = Duration::from_secs(100 * 365 * 24 * 3600);
    u64::try_from(microseconds).map_or(century, |time| Duration::from_micros(time).min(century))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_is_converted_to_errno_and_message() {
        assert_eq!(return_status(|| panic!("expected panic")), -libc::EIO);
        let message = LAST_ERROR.with_borrow(CString::clone);
        assert_eq!(
            message.as_c_str(),
            c"internal error in gpudev: expected panic"
        );
    }
}
