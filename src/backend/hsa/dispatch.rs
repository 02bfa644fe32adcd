//! Converts a launch to an AQL dispatch packet and a kernarg segment.

use std::ops::Range;
use std::sync::Arc;

use super::module::Executable;
use super::runtime::Gpu;
use super::sys::*;
use crate::backend::{Grid, Kernel};
use crate::error::require;
use crate::image::{self, AmdKernel};
use crate::{Error, Result};

/// The maximum size of a kernarg segment, including hidden arguments. HIP allows 4 KiB of explicit
/// arguments.
pub(super) const MAX_KERNARG_SIZE: usize = 8192;

/// The barrier bit orders each kernel after the previous one. The system-scope fences make earlier
/// writes visible to it, and its writes visible to the host.
const HEADER: u32 = HSA_PACKET_TYPE_KERNEL_DISPATCH
    | 1 << HSA_PACKET_HEADER_BARRIER
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;

/// The hidden arguments that are nonzero. The others are global offsets and remainders, which our
/// grids never have, and the buffers of unsupported services such as `printf`.
#[derive(Clone, Copy)]
enum HiddenArgument {
    BlockCount(usize),
    GroupSize(usize),
    GridDimensions,
    DynamicSharedSize,
    Queue,
}

impl HiddenArgument {
    fn parse(kind: &str) -> Result<Option<Self>> {
        Ok(Some(match kind {
            "hidden_block_count_x" => Self::BlockCount(0),
            "hidden_block_count_y" => Self::BlockCount(1),
            "hidden_block_count_z" => Self::BlockCount(2),
            "hidden_group_size_x" => Self::GroupSize(0),
            "hidden_group_size_y" => Self::GroupSize(1),
            "hidden_group_size_z" => Self::GroupSize(2),
            "hidden_grid_dims" => Self::GridDimensions,
            "hidden_dynamic_lds_size" => Self::DynamicSharedSize,
            "hidden_queue_ptr" => Self::Queue,
            "hidden_private_base" | "hidden_shared_base" => {
                return Err(Error::Unsupported(
                    "on chips before gfx9, build with -mcode-object-version=4".into(),
                ));
            }
            _ => return Ok(None),
        }))
    }
}

pub(super) struct HsaKernel {
    executable: Arc<Executable>,
    descriptor: u64,
    metadata: AmdKernel,
    /// Covers the declared kernarg segment and every argument.
    kernarg_size: usize,
    has_dynamic_stack: bool,
    explicit_arguments: Vec<Range<usize>>,
    hidden_arguments: Vec<(Range<usize>, HiddenArgument)>,
}

/// A prepared launch that has not been written to a queue yet.
pub(super) struct Dispatch {
    pub packet: hsa_kernel_dispatch_packet_t,
    pub kernargs: Vec<u8>,
    pub executable: Arc<Executable>,
}

impl HsaKernel {
    pub fn new(
        executable: Arc<Executable>,
        descriptor: u64,
        kernel: &image::Kernel,
        metadata: &AmdKernel,
    ) -> Result<Self> {
        let get_range = |argument: &image::Argument| {
            let offset = argument.offset.unwrap_or(0) as usize;
            offset..offset + argument.size as usize
        };
        // Hand-written code objects list padding arguments beyond the size that they declare.
        let size = (kernel.arguments.iter())
            .map(|argument| get_range(argument).end)
            .fold(metadata.kernarg_size as usize, usize::max);
        let align = metadata.kernarg_align as usize;
        let max_align = executable.gpu.pools.kernarg.alignment;
        if size > MAX_KERNARG_SIZE || align > max_align {
            return Err(Error::Unsupported(format!(
                "kernel {:?} has kernarg_size={size} and kernarg_align={align}, \
                 but the limits are {MAX_KERNARG_SIZE} and {max_align}",
                kernel.name
            )));
        }
        let (mut explicit_arguments, mut hidden_arguments) = (Vec::new(), Vec::new());
        for argument in &kernel.arguments {
            let range = get_range(argument);
            if !argument.hidden {
                explicit_arguments.push(range);
            } else if let Some(kind) = argument.attributes.get("value_kind") {
                hidden_arguments.extend(HiddenArgument::parse(kind)?.map(|value| (range, value)));
            }
        }
        Ok(Self {
            executable,
            descriptor,
            metadata: metadata.clone(),
            kernarg_size: size,
            has_dynamic_stack: metadata
                .attributes
                .get("uses_dynamic_stack")
                .is_some_and(|uses| uses == "true"),
            explicit_arguments,
            hidden_arguments,
        })
    }

    /// `queue` is the address of the queue that will run the kernel. `stack_size` applies to
    /// kernels with a dynamic stack.
    pub fn prepare_dispatch(
        &self,
        gpu: &Gpu,
        queue: u64,
        stack_size: u32,
        grid: Grid,
        arguments: &[&[u8]],
    ) -> Result<Dispatch> {
        let (threads, work_items) = self.get_dimensions(grid)?;
        let shared = u64::from(self.metadata.group_segment_size) + u64::from(grid.shared_bytes);
        let max_shared = gpu.pools.group_size.unwrap_or(u32::MAX as usize);
        require!(
            shared <= max_shared as u64,
            "a block needs {shared} bytes of shared memory, but the GPU's limit is {max_shared}"
        );
        let dimensions = 1 + work_items.iter().rposition(|&count| count > 1).unwrap_or(0);

        let mut kernargs = vec![0; self.kernarg_size];
        for (range, argument) in self.explicit_arguments.iter().zip(arguments) {
            kernargs[range.clone()].copy_from_slice(argument);
        }
        for (range, hidden) in &self.hidden_arguments {
            let value = match *hidden {
                HiddenArgument::BlockCount(axis) => grid.blocks[axis].into(),
                HiddenArgument::GroupSize(axis) => grid.threads[axis].into(),
                HiddenArgument::GridDimensions => dimensions as u64,
                HiddenArgument::DynamicSharedSize => grid.shared_bytes.into(),
                HiddenArgument::Queue => queue,
            };
            let bytes = kernargs[range.clone()].iter_mut().zip(value.to_le_bytes());
            bytes.for_each(|(destination, byte)| *destination = byte);
        }

        let min_stack_size = if self.has_dynamic_stack {
            stack_size
        } else {
            0
        };
        let packet = hsa_kernel_dispatch_packet_t {
            header: HEADER as u16,
            setup: dimensions as u16,
            workgroup_size_x: threads[0],
            workgroup_size_y: threads[1],
            workgroup_size_z: threads[2],
            grid_size_x: work_items[0],
            grid_size_y: work_items[1],
            grid_size_z: work_items[2],
            private_segment_size: self.metadata.private_segment_size.max(min_stack_size),
            group_segment_size: shared as u32,
            kernel_object: self.descriptor,
            ..Default::default()
        };
        Ok(Dispatch {
            packet,
            kernargs,
            executable: self.executable.clone(),
        })
    }

    /// Returns the workgroup size and the grid size, which a packet gives in work items, not
    /// blocks.
    fn get_dimensions(&self, grid: Grid) -> Result<([u16; 3], [u32; 3])> {
        let Grid {
            blocks, threads, ..
        } = grid;
        let required = self.metadata.required_workgroup_size.unwrap_or(threads);
        require!(
            threads == required,
            "threads={threads:?} differs from the kernel's required workgroup size {required:?}"
        );
        let work_items = [0, 1, 2].map(|axis| blocks[axis].checked_mul(threads[axis]).unwrap_or(0));
        require!(
            !work_items.contains(&0),
            "blocks={blocks:?} and threads={threads:?} must give 1 to {} work items in each dimension",
            u32::MAX
        );
        Ok((threads.map(|count| count as u16), work_items))
    }
}

impl Kernel for HsaKernel {
    fn max_threads(&self) -> u32 {
        self.metadata.max_workgroup_size
    }
}
