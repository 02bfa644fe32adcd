//! The identifier of an open device.

/// Identifies an open device or child device. An identifier is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId(pub u64);
