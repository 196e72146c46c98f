//! Finds the GPUs that wgpu reaches, and what kernels may assume of each.

use std::sync::OnceLock;

use futures_lite::future::block_on;
use wgpu::{Adapter, Backends, DeviceType, Features, Instance, InstanceDescriptor, InstanceFlags};

use crate::{Api, Gpu, Handle, kernels::Hardware};

/// The most buffers that a kernel has.
const BUFFERS: u32 = 13;

pub fn find(api: Api) -> Result<Vec<Gpu>, String> {
    let (backends, name, advice) = match api {
        Api::Metal => (Backends::METAL, "Metal", "it needs a Mac with a supported GPU"),
        Api::Dx12 => (Backends::DX12, "DirectX 12", "update the graphics driver"),
        _ => (Backends::VULKAN, "Vulkan", "install the GPU's Vulkan driver and the Vulkan loader (libvulkan1)"),
    };
    if !Instance::enabled_backend_features().contains(backends) {
        return Err(format!("{name} does not exist on this operating system"));
    }
    // Dropping the last instance unloads the drivers, which crashes NVIDIA's if another thread is loading or has used it.
    static INSTANCES: [OnceLock<Instance>; 4] = [const { OnceLock::new() }; 4];
    let instance = INSTANCES[api as usize].get_or_init(|| {
        let flags = InstanceFlags::empty();
        Instance::new(InstanceDescriptor { backends, flags, ..InstanceDescriptor::new_without_display_handle() })
    });
    let (mut adapters, weak): (Vec<_>, _) =
        block_on(instance.enumerate_adapters(backends)).into_iter().partition(suffices);
    if adapters.is_empty() {
        return Err(match weak.first() {
            Some(adapter) => {
                format!("{} is below the limits that the kernels need: use the CPU", adapter.get_info().name)
            }
            None => format!("no {name} device was found: {advice}"),
        });
    }
    adapters.sort_by_key(|adapter| std::cmp::Reverse(hardware(adapter).cores));
    let describe = |adapter: Adapter| {
        let info = adapter.get_info();
        let (software, integrated) =
            (info.device_type == DeviceType::Cpu, info.device_type == DeviceType::IntegratedGpu);
        Gpu { api, name: info.name, software, integrated, memory_bytes: None, handle: Handle::Wgpu(adapter) }
    };
    Ok(adapters.into_iter().map(describe).collect())
}

fn max_units(adapter: &Adapter) -> u32 {
    let limits = adapter.limits();
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
}

fn suffices(adapter: &Adapter) -> bool {
    let limits = adapter.limits();
    max_units(adapter) >= 256
        && limits.max_storage_buffers_per_shader_stage >= BUFFERS
        && limits.max_compute_workgroup_storage_size >= 16 << 10
}

pub fn hardware(adapter: &Adapter) -> Hardware {
    let info = adapter.get_info();
    let is_metal = info.backend == wgpu::Backend::Metal;
    let plane = if !adapter.features().contains(Features::SUBGROUP) {
        1
    } else if is_metal && info.name.starts_with("Apple M") {
        // wgpu reports 4 to 64 for any Metal device, but Apple's own always have 32.
        32
    } else {
        info.subgroup_min_size.clamp(1, 32) as usize
    };
    // Metal lowers its limit for a kernel that uses many registers, and a narrow plane gains nothing from more.
    let units = if is_metal || plane < 32 { 256 } else { 1 << max_units(adapter).min(1024).ilog2() };
    // No API tells, so these are typical. They also rank the devices.
    let cores = match info.device_type {
        DeviceType::DiscreteGpu => 96,
        DeviceType::Cpu => 12,
        _ => 16,
    };
    let shared_bytes = adapter.limits().max_compute_workgroup_storage_size as usize;
    Hardware { plane, units, shared_bytes, cores, ptx: false, tensor_cores: false, overlap: false }
}
