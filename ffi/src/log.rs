//! Forwards the library's log to a C callback.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::per_process::PerProcess;
use arc_swap::ArcSwapOption;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use crate::boundary::{Failure, return_status, to_c_string};

/// Something failed. The levels are syslog's.
pub const GPUDEV_LOG_ERROR: c_int = 3;
/// Something deserves attention, such as memory still allocated at close.
pub const GPUDEV_LOG_WARNING: c_int = 4;
/// Decisions that the library made, such as a fallback.
pub const GPUDEV_LOG_INFO: c_int = 6;
/// Debugging details.
pub const GPUDEV_LOG_DEBUG: c_int = 7;

/// Receives one line at a time, on any thread. It must not call this library.
pub type gpudev_log_fn =
    Option<unsafe extern "C" fn(level: c_int, line: *const c_char, user: *mut c_void)>;

/// The most verbose level, the callback, and its `user` pointer.
static SINK: ArcSwapOption<(c_int, gpudev_log_fn, usize)> = ArcSwapOption::const_empty();
/// Held to call the sink or to change it.
static CALLBACK_LOCK: PerProcess<()> = PerProcess::new();

/// Sets the log callback. Once this returns, the previous callback is no longer running.
///
/// @param level The most verbose GPUDEV_LOG_* level to report.
/// @param callback Receives each line. Null, the default, disables logging.
/// @param user Passed to `callback`.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `level` is not between 0 and GPUDEV_LOG_DEBUG.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_set_log(
    level: c_int,
    callback: gpudev_log_fn,
    user: *mut c_void,
) -> c_int {
    static IS_SUBSCRIBED: AtomicBool = AtomicBool::new(false);
    return_status(|| {
        if !(0..=GPUDEV_LOG_DEBUG).contains(&level) {
            return Err(Failure::invalid(format!("invalid log level: {level}")));
        }
        CALLBACK_LOCK.with(|()| {
            if !IS_SUBSCRIBED.swap(true, Ordering::Relaxed) {
                // This copy of `tracing` is the library's own, so nobody else has subscribed.
                drop(tracing::subscriber::set_global_default(CallbackSubscriber));
            }
            SINK.store(Some(Arc::new((level, callback, user.expose_provenance()))));
        });
        Ok(())
    })
}

struct CallbackSubscriber;

impl Subscriber for CallbackSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => GPUDEV_LOG_ERROR,
            Level::WARN => GPUDEV_LOG_WARNING,
            Level::INFO => GPUDEV_LOG_INFO,
            _ => GPUDEV_LOG_DEBUG,
        };
        let sink = || {
            SINK.load()
                .as_deref()
                .copied()
                .filter(|sink| level <= sink.0)
        };
        if sink().is_none() {
            return;
        }
        CALLBACK_LOCK.with(|()| {
            let Some((_, Some(callback), user)) = sink() else {
                return;
            };
            let mut line = String::new();
            event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
                let _ = match field.name() {
                    "message" => write!(line, " {value:?}"),
                    name => write!(line, " {name}={value:?}"),
                };
            });
            let line = to_c_string(line.trim_start());
            // SAFETY: the caller registered `callback` with `user`, and cannot replace them while
            // `CALLBACK_LOCK` is held.
            unsafe {
                callback(
                    level,
                    line.as_ptr(),
                    std::ptr::with_exposed_provenance_mut(user),
                )
            };
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
