//! Kernels, their arguments, and launch validation.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use self::sealed::{Sealed, Value};
use super::{Global, Grid, Module, Place, Stream};
use crate::backend::{self, Code};
use crate::error::require;
use crate::{Buffer, Device, Result};

/// The threads per block that [`Kernel::grid_for`] uses, if the kernel allows that many.
const DEFAULT_BLOCK_SIZE: u32 = 256;

/// A launch with up to this many arguments needs no heap allocation.
const MAX_INLINE_ARGUMENTS: usize = 8;

/// A function that a [`Stream`] can launch.
#[derive(Clone)]
pub struct Kernel {
    // Dropped before the module, which must hold the last reference to it.
    kernel: Arc<dyn backend::Kernel>,
    name: Arc<str>,
    argument_sizes: Option<Arc<[usize]>>,
    context: usize,
    module: Module,
}

impl Kernel {
    pub(super) fn new(
        kernel: Arc<dyn backend::Kernel>,
        name: &str,
        argument_sizes: Option<Vec<usize>>,
        module: Module,
    ) -> Result<Self> {
        Ok(Self {
            kernel,
            name: name.into(),
            argument_sizes: argument_sizes.map(Arc::from),
            context: module.device().owner()?.context,
            module,
        })
    }

    /// Creates a kernel for the CPU device. `run` is called once for each block, on any thread, with the
    /// block index and the bytes of each argument. A panic in it faults the device.
    pub fn from_fn(
        device: &Device,
        run: impl Fn(u32, &[Vec<u8>]) + Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the code is a safe Rust closure, so no image reaches a driver.
        unsafe { Module::new(device, vec![Code::Host(Arc::new(run))], Vec::new()) }?.kernel("host")
    }

    /// The maximum number of threads per block.
    pub fn max_threads(&self) -> u32 {
        self.kernel.max_threads()
    }

    /// The size of each argument, from the image's metadata. A host closure has none.
    pub fn argument_sizes(&self) -> Option<&[usize]> {
        self.argument_sizes.as_deref()
    }

    /// Returns the smallest one-dimensional grid that has a thread for each of `items`. A count
    /// that exceeds the largest grid is rejected. Above 2³² items, the kernel needs a 64-bit index.
    pub fn grid_for(&self, items: u64) -> Result<Grid> {
        require!(items > 0, "items=0: a launch needs at least one work item");
        let info = self.module.device().info();
        let max_block_size = self.max_threads().min(info.max_block[0]).max(1);
        let try_grid = |threads: u32| {
            let blocks = u32::try_from(items.div_ceil(threads.into())).ok()?;
            (blocks <= info.max_grid[0]).then_some(Grid::linear(blocks, threads))
        };
        try_grid(max_block_size.min(DEFAULT_BLOCK_SIZE))
            .or_else(|| try_grid(max_block_size))
            .ok_or_else(|| {
                crate::Error::InvalidArgument(format!(
                    "items={items} exceeds the largest grid for kernel {}: {} blocks of {max_block_size} threads",
                    self.name, info.max_grid[0]
                ))
            })
    }

    #[inline]
    fn check_grid(
        &self,
        Grid {
            blocks, threads, ..
        }: Grid,
    ) -> Result<()> {
        let info = self.module.device().info();
        let is_in_range = |sizes: [u32; 3], max_sizes: [u32; 3]| {
            (0..3).all(|axis| (1..=max_sizes[axis]).contains(&sizes[axis]))
        };
        require!(
            is_in_range(blocks, info.max_grid),
            "blocks={blocks:?} has a dimension that is 0 or exceeds max_grid={:?}",
            info.max_grid
        );
        require!(
            is_in_range(threads, info.max_block),
            "threads={threads:?} has a dimension that is 0 or exceeds max_block={:?}",
            info.max_block
        );
        let (thread_count, max_threads) = (
            threads.map(u64::from).iter().product::<u64>(),
            self.max_threads(),
        );
        require!(
            thread_count <= max_threads.into(),
            "kernel {} allows at most {max_threads} threads per block, not {thread_count}",
            self.name
        );
        Ok(())
    }

    #[inline]
    fn check_arguments(&self, arguments: &[&[u8]]) -> Result<()> {
        let Some(sizes) = self.argument_sizes() else {
            return Ok(());
        };
        require!(
            sizes.len() == arguments.len(),
            "{} takes {} arguments, not {}",
            self.name,
            sizes.len(),
            arguments.len()
        );
        for (index, (&size, argument)) in sizes.iter().zip(arguments).enumerate() {
            require!(
                size == argument.len(),
                "argument {index} of {} has {size} bytes, not {}",
                self.name,
                argument.len()
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name).finish()
    }
}

impl Stream {
    /// Queues a kernel. The number and sizes of its arguments are checked, and the buffers among
    /// them are kept alive until it has completed.
    ///
    /// # Safety
    /// With these arguments and this grid, the kernel accesses only memory that is valid while it
    /// runs and that no Rust reference covers.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        require!(
            kernel.context == self.device().owner()?.context,
            "kernel {} is loaded on another device",
            kernel.name
        );
        kernel.check_grid(grid)?;
        let count = arguments.len();
        let (mut inline, mut heap) = ([Value::Bytes(&[]); MAX_INLINE_ARGUMENTS], vec![]);
        let values = get_scratch_slice(&mut inline, &mut heap, count);
        for (value, argument) in values.iter_mut().zip(arguments) {
            *value = match argument.value() {
                Value::Place(place) => {
                    Value::from_number(&place.resolve(self.device(), 0)?.to_ne_bytes())
                }
                value => value,
            };
        }
        let (mut inline, mut heap) = ([&[][..]; MAX_INLINE_ARGUMENTS], vec![]);
        let bytes = get_scratch_slice(&mut inline, &mut heap, count);
        for (bytes, value) in bytes.iter_mut().zip(&*values) {
            *bytes = value.bytes();
        }
        kernel.check_arguments(bytes)?;
        let blocks = arguments
            .iter()
            .filter_map(|argument| match argument.value() {
                Value::Place(place) => place.block(),
                _ => None,
            });
        // SAFETY: the kernel accesses only valid memory, as `# Safety` requires. `enqueue` retains
        // the buffers, and a module is unloaded only after earlier work has completed.
        self.enqueue(blocks, |stream| unsafe {
            stream.launch(&*kernel.kernel, grid, bytes)
        })
    }
}

/// Returns `count` elements: from `inline` if they fit, and otherwise from `heap`.
#[inline]
fn get_scratch_slice<'a, T: Copy>(
    inline: &'a mut [T; MAX_INLINE_ARGUMENTS],
    heap: &'a mut Vec<T>,
    count: usize,
) -> &'a mut [T] {
    if count <= MAX_INLINE_ARGUMENTS {
        return &mut inline[..count];
    }
    heap.resize(count, inline[0]);
    heap
}

/// A kernel argument: a number; the bytes of a struct, as `[u8; N]`, `Vec<u8>` or `&[u8]`; or a
/// [`Buffer`], [`Global`] or [`Place`], which the kernel receives as a pointer.
pub trait Argument: Sealed {}

impl<T: Sealed> Argument for T {}

mod sealed {
    use super::Place;

    pub trait Sealed {
        fn value(&self) -> Value<'_>;
    }

    #[derive(Clone, Copy)]
    pub enum Value<'a> {
        /// The zero-padded bytes, and the size of the number.
        Number([u8; 8], usize),
        Bytes(&'a [u8]),
        Place(Place<'a>),
    }
}

impl Value<'_> {
    #[inline]
    fn from_number(bytes: &[u8]) -> Self {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::Number(padded, bytes.len())
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Number(bytes, size) => &bytes[..*size],
            Self::Bytes(bytes) => bytes,
            Self::Place(_) => &[],
        }
    }
}

macro_rules! impl_argument {
    ($($type:ty),+ => |$this:ident| $value:expr) => {$(
        impl Sealed for $type {
            #[inline]
            fn value(&self) -> Value<'_> {
                let $this = self;
                $value
            }
        }
    )+};
}

impl_argument!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64
    => |number| Value::from_number(&number.to_ne_bytes()));
impl_argument!(Vec<u8>, &[u8] => |bytes| Value::Bytes(bytes));
impl_argument!(Buffer, Global => |memory| Value::Place(memory.into()));
impl_argument!(&Buffer => |buffer| Value::Place((*buffer).into()));
impl_argument!(Place<'_> => |place| Value::Place(*place));

impl<const N: usize> Sealed for [u8; N] {
    fn value(&self) -> Value<'_> {
        Value::Bytes(self)
    }
}
