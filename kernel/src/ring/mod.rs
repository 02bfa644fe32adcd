//! The ring's wire format and its serve loop. Private to gpudev, with no stability guarantee.
#![allow(missing_docs)]

mod cursor;
mod group;
mod layout;
mod protocol;
mod serve;
mod staging;

pub use layout::*;
pub use protocol::{Word, complete_group, poll_completion, poll_slot, publish_group};
pub use serve::serve;
pub use staging::{RoomAccess, SCRATCH_BYTES_PER_WARP, STAGING_CAPACITY, StagingConfig};
