//! Imports an allocation as Vulkan host-visible device memory, and maps that. NVIDIA's driver
//! supports this, but the specification does not guarantee it, so it is verified on first use.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use ash::vk;

use super::{DeviceMemory, Gpu, Mapping, MappingMethod, make_bar_exhausted_error};
use crate::backend::cuda::api::open_library;
use crate::backend::cuda::context::Handle;
use crate::sys::Process;
use crate::{Error, Result};

const LOADER: &str = "libvulkan.so.1";

pub(super) fn is_installed() -> bool {
    open_library(LOADER).is_ok()
}

fn describe_failure(call: &'static str) -> impl Fn(vk::Result) -> String {
    move |result| format!("{call} failed: {result:?}")
}

struct Instance {
    functions: ash::Instance,
    _loader: ash::Entry,
}

impl Instance {
    fn new() -> Result<Self, String> {
        // SAFETY: the Vulkan loader's initializers have no preconditions.
        let loader = unsafe { ash::Entry::load_from(LOADER) }.map_err(|error| error.to_string())?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
        let create_info = vk::InstanceCreateInfo::default().application_info(&application);
        Ok(Self {
            // SAFETY: `create_info` is valid, and `_loader` keeps the library loaded.
            functions: unsafe { loader.create_instance(&create_info, None) }
                .map_err(describe_failure("vkCreateInstance"))?,
            _loader: loader,
        })
    }

    fn find_device(&self, uuid: [u8; 16]) -> Result<vk::PhysicalDevice, String> {
        // SAFETY: the instance is valid for the lifetime of `self`.
        let devices = unsafe { self.functions.enumerate_physical_devices() }
            .map_err(describe_failure("vkEnumeratePhysicalDevices"))?;
        let found = devices.into_iter().find(|&device| {
            let mut id = vk::PhysicalDeviceIDProperties::default();
            let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
            // SAFETY: `device` belongs to this instance, which was created for Vulkan 1.1.
            unsafe {
                self.functions
                    .get_physical_device_properties2(device, &mut properties)
            };
            id.device_uuid == uuid
        });
        found.ok_or_else(|| "no Vulkan driver lists this GPU".into())
    }

    fn find_mappable_type(&self, device: vk::PhysicalDevice) -> Result<u32, String> {
        let required_flags = vk::MemoryPropertyFlags::DEVICE_LOCAL
            | vk::MemoryPropertyFlags::HOST_VISIBLE
            | vk::MemoryPropertyFlags::HOST_COHERENT;
        // SAFETY: `device` belongs to this instance.
        let memory = unsafe { self.functions.get_physical_device_memory_properties(device) };
        let types = memory.memory_types_as_slice();
        let found = types
            .iter()
            .position(|kind| kind.property_flags.contains(required_flags));
        found
            .map(|index| index as u32)
            .ok_or_else(|| "the GPU has no host-visible memory".into())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: `Vulkan` destroys the instance's only device before it drops the instance.
        unsafe { self.functions.destroy_instance(None) };
    }
}

struct Vulkan {
    device: ash::Device,
    memory_type: u32,
    _instance: Instance,
}

pub(super) fn load(gpu: &Gpu) -> Result<Arc<dyn MappingMethod>, String> {
    if !gpu.features.share {
        return Err("the GPU cannot export its memory".into());
    }
    let instance = Instance::new()?;
    let physical = instance.find_device(gpu.info.uuid.0)?;
    let memory_type = instance.find_mappable_type(physical)?;
    // Vulkan requires a device to have a queue. This one is never used.
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[0.0])];
    let extensions = [ash::khr::external_memory_fd::NAME.as_ptr()];
    let create_info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions);
    // SAFETY: `create_info` is valid, and `_instance` outlives the device.
    let device = unsafe {
        instance
            .functions
            .create_device(physical, &create_info, None)
    }
    .map_err(describe_failure("vkCreateDevice"))?;
    // The driver's exit handler unmaps everything, and a later call into it crashes.
    Process::invalidate_at_exit();
    Ok(Arc::new(Vulkan {
        device,
        memory_type,
        _instance: instance,
    }))
}

impl Drop for Vulkan {
    fn drop(&mut self) {
        // SAFETY: each mapping holds an `Arc` to `self`, so no memory of the device is left.
        unsafe { self.device.destroy_device(None) };
    }
}

impl MappingMethod for Vulkan {
    fn map(self: Arc<Self>, memory: &DeviceMemory) -> Result<Box<dyn Mapping>> {
        let to_error = |call| {
            move |result| match result {
                vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
                | vk::Result::ERROR_OUT_OF_HOST_MEMORY
                | vk::Result::ERROR_MEMORY_MAP_FAILED => {
                    make_bar_exhausted_error(memory, describe_failure(call)(result))
                }
                _ => Error::Unsupported(describe_failure(call)(result)),
            }
        };
        let plain_memory_error = || Error::Unsupported("it cannot map plain allocations".into());
        let fd = memory
            .as_virtual_memory()
            .ok_or_else(plain_memory_error)?
            .export()?;
        let mut import = vk::ImportMemoryFdInfoKHR::default()
            .handle_type(vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD)
            .fd(fd.as_raw_fd());
        let allocate_info = vk::MemoryAllocateInfo::default()
            .allocation_size(memory.size as u64)
            .memory_type_index(self.memory_type)
            .push_next(&mut import);
        // SAFETY: `fd` refers to an allocation of `memory.size` bytes on this GPU.
        let handle = unsafe { self.device.allocate_memory(&allocate_info, None) }
            .map_err(to_error("vkAllocateMemory"))?;
        // A successful import takes ownership of the descriptor.
        let _ = fd.into_raw_fd();
        let mut imported = VulkanMapping {
            vulkan: self,
            handle,
            start: Handle(null_mut()),
        };
        let (device, flags) = (&imported.vulkan.device, vk::MemoryMapFlags::empty());
        // SAFETY: the memory is host-visible and not yet mapped.
        imported.start.0 = unsafe { device.map_memory(handle, 0, vk::WHOLE_SIZE, flags) }
            .map_err(to_error("vkMapMemory"))?;
        Ok(Box::new(imported))
    }
}

struct VulkanMapping {
    vulkan: Arc<Vulkan>,
    handle: vk::DeviceMemory,
    start: Handle,
}

impl Mapping for VulkanMapping {
    fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }
}

impl Drop for VulkanMapping {
    fn drop(&mut self) {
        // SAFETY: `handle` is freed only here, which also unmaps it.
        unsafe { self.vulkan.device.free_memory(self.handle, None) };
    }
}
