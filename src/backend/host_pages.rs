//! Host memory for a device to pin, allocated on its NUMA node and on huge pages if available.

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Error, Result};

pub(crate) const HUGE_PAGE_SIZE: usize = 2 << 20;

/// A zeroed anonymous mapping that is aligned to a huge page.
pub(crate) struct HostPages {
    map: MmapRaw,
    offset: usize,
}

impl HostPages {
    /// `size` is a multiple of [`HUGE_PAGE_SIZE`].
    pub fn new(size: usize, numa_node: Option<u32>) -> Result<Self> {
        // Transparent huge pages, since the reserved ones are sized for DPDK's own use.
        let map = MmapOptions::new()
            .len(size.saturating_add(HUGE_PAGE_SIZE))
            .map_anon();
        let map = MmapRaw::from(map.map_err(|error| Error::OutOfMemory {
            requested: size,
            cause: format!("host memory: {error}"),
        })?);
        // Both calls are performance hints, so their errors are ignored.
        let _ = map.advise(Advice::HugePage);
        if let Some(node) = numa_node {
            set_preferred_node(&map, node as usize);
        }
        Ok(Self {
            offset: map.as_ptr().align_offset(HUGE_PAGE_SIZE),
            map,
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.offset)
    }
}

fn set_preferred_node(map: &MmapRaw, node: usize) {
    let mut nodes = vec![0_u64; node / 64 + 1];
    nodes[node / 64] = 1 << (node % 64);
    // `mbind` reads `maxnode - 1` bits of the mask.
    let bit_count = nodes.len() * 64 + 1;
    // SAFETY: `map` is a mapping that we own, and `nodes` holds `bit_count - 1` bits.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            map.as_ptr(),
            map.len(),
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            bit_count,
            0,
        );
    }
}
