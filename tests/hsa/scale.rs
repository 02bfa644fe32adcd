//! The kernel `scale` of `images/kernels.cl`, as the mock emulates it.

use gpudev::compute::Argument;
use gpudev::{Buffer, Device, Grid, Kernel, Module, Result, Stream};

pub const V3: &[u8] = include_bytes!("../images/v3.co");
pub const V4: &[u8] = include_bytes!("../images/v4.co");
pub const V5: &[u8] = include_bytes!("../images/v5.co");
pub const V6: &[u8] = include_bytes!("../images/v6.co");
pub const BUNDLE: &[u8] = include_bytes!("../images/zstd.hipfb");

/// What the kernel does with `output` and `operand`.
#[derive(Clone, Copy)]
pub enum Operation {
    /// Copies its dispatch packet, then its arguments, to `output`.
    Report,
    /// Appends `operand` to the list in `output`, whose first word is the entry count.
    Append,
    /// Spins until `output` holds `operand`.
    Wait,
    Trap,
}

pub fn load_module(device: &Device, file: &[u8]) -> Result<Module> {
    // SAFETY: the test images are well-formed compiler output.
    unsafe { Module::load(device, file) }
}

pub struct ScaleKernel(pub Kernel);

impl ScaleKernel {
    pub fn new(device: &Device) -> Self {
        Self(load_module(device, V5).unwrap().kernel("scale").unwrap())
    }

    pub fn launch_on(
        &self,
        stream: &Stream,
        grid: Grid,
        operation: Operation,
        output: &dyn Argument,
        operand: u64,
    ) -> Result<()> {
        // SAFETY: the mock reports a fault for inaccessible memory, and does not access it.
        unsafe {
            stream.launch(
                &self.0,
                grid,
                &[
                    output,
                    &(operation as u8),
                    &[0xab_u8; 16],
                    &-2_i16,
                    &operand,
                ],
            )
        }
    }

    pub fn launch(
        &self,
        stream: &Stream,
        operation: Operation,
        output: &dyn Argument,
        operand: u64,
    ) -> Result<()> {
        self.launch_on(stream, Grid::linear(1, 1), operation, output, operand)
    }
}

/// Allocates an empty list for [`Operation::Append`].
pub fn allocate_list(device: &Device) -> Result<Buffer> {
    let buffer = device.alloc(4096)?;
    device.fill(&buffer, 0, 4096).map(|()| buffer)
}

pub fn read_entries(device: &Device, allocate_list: &Buffer) -> Result<Vec<u32>> {
    let mut bytes = [0; 4096];
    device.read(allocate_list, &mut bytes)?;
    let mut expected = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let count = expected.next().unwrap() as usize;
    Ok(expected.take(count).collect())
}
