//! A launch on an independent HSA runtime. `.ci/checks/hsa.sh` builds the runtime and the kernel.

use gpudev::Grid;

use crate::mock::open_gpu;
use crate::scale::load_module;

#[test]
#[ignore = "needs SoftGPU as the HSA runtime, and GPUDEV_TEST_CODE_OBJECT"]
fn a_kernel_runs_on_softgpu() {
    const COUNT: u32 = 100;
    const LAUNCHES: u32 = 201;
    let device = open_gpu(0);
    let file = std::fs::read(std::env::var_os("GPUDEV_TEST_CODE_OBJECT").unwrap()).unwrap();
    let add = load_module(&device, &file).unwrap().kernel("add").unwrap();
    let make_words = |addend: u32| -> Vec<u8> {
        (0..COUNT)
            .flat_map(|n| (3 * n + addend).to_le_bytes())
            .collect()
    };
    let mut bytes = make_words(0);
    let [mut source, mut destination] = [(); 2].map(|()| device.alloc(bytes.len()).unwrap());

    let stream = device.stream().unwrap();
    stream.write(&source, &bytes).unwrap();
    for addend in 0..LAUNCHES {
        // SAFETY: both buffers have a word for each thread.
        unsafe {
            stream.launch(
                &add,
                Grid::linear(1, COUNT),
                &[&destination, &source, &addend],
            )
        }
        .unwrap();
        (source, destination) = (destination, source);
    }
    stream.read(&source, &mut bytes).unwrap();
    assert_eq!(bytes, make_words((0..LAUNCHES).sum()));
}
