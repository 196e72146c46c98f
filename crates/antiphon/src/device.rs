//! Finding devices, and putting a plan on one.

use antiphon_cpu::InstructionSet;
use antiphon_graph::{Backend, Plan};
use strum::{Display, EnumString, VariantNames};

use crate::Error;

/// Where models run. It parses from, and prints as, its name in lower case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    /// A discrete or Apple GPU if there is one, through CUDA if possible, and otherwise the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA GPU, with CUDA's run-time compiler installed.
    Cuda,
    /// A GPU with a Vulkan driver.
    Vulkan,
    /// An Apple GPU.
    Metal,
    /// A GPU on Windows.
    Dx12,
}

/// The number format of the weights. It parses from, and prints as, its name in lower case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// The fastest that is as accurate as f32: int8 on a CPU, bf16 on a GPU.
    #[default]
    Auto,
    /// The exact path, for comparing with other implementations.
    F32,
    /// 16 bits.
    Bf16,
    /// 8 bits, scaled in blocks of 32.
    Int8,
    /// 4 bits, scaled in blocks of 32. It costs accuracy, most of all in small models.
    Int4,
}

/// A device that was found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// How it is reached. Never [`Device::Auto`].
    pub device: Device,
    /// A GPU's name, or the CPU's instruction set.
    pub name: String,
    /// Whether it is a software renderer, which [`Device::Auto`] never picks.
    pub software: bool,
    /// Its own memory, where that is known.
    pub memory_bytes: Option<u64>,
    #[cfg(feature = "gpu")]
    gpu: Option<antiphon_gpu::Gpu>,
}

impl Device {
    /// Every device but [`Auto`](Self::Auto), in the order that it tries them.
    pub const ALL: [Self; 5] = [Self::Cuda, Self::Metal, Self::Vulkan, Self::Dx12, Self::Cpu];

    /// The best device of this kind, or why there is none and how to get one.
    pub fn find(self) -> Result<DeviceInfo, Error> {
        match self {
            Self::Auto => fastest_gpu().map_or_else(|| Self::Cpu.find(), Ok),
            Self::Cpu => Ok(DeviceInfo {
                device: self,
                name: InstructionSet::best().name().into(),
                software: false,
                memory_bytes: None,
                #[cfg(feature = "gpu")]
                gpu: None,
            }),
            _ => self.find_gpu().map_err(|cause| Error::Device(format!("no {self} device: {cause}"))),
        }
    }

    #[cfg(feature = "gpu")]
    fn find_gpu(self) -> Result<DeviceInfo, String> {
        use antiphon_gpu::Api;
        let api = match self {
            Self::Cuda => Api::Cuda,
            Self::Metal => Api::Metal,
            Self::Dx12 => Api::Dx12,
            _ => Api::Vulkan,
        };
        let gpu = antiphon_gpu::find(api)?.into_iter().next().ok_or("none was found")?;
        Ok(DeviceInfo {
            device: self,
            name: gpu.name.clone(),
            software: gpu.software,
            memory_bytes: gpu.memory_bytes,
            gpu: Some(gpu),
        })
    }

    #[cfg(not(feature = "gpu"))]
    fn find_gpu(self) -> Result<DeviceInfo, String> {
        Err("this build lacks the gpu feature".into())
    }
}

#[cfg(feature = "gpu")]
fn fastest_gpu() -> Option<DeviceInfo> {
    // Linux reaches every GPU through one of these. Without them, asking Vulkan would only load a software
    // renderer, at more cost in time and memory than a small model.
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    if cfg!(target_os = "linux") && !nodes.iter().any(|node| std::path::Path::new(node).exists()) {
        return None;
    }
    // Other integrated GPUs share the CPU's memory bandwidth, which is what bounds decoding.
    let is_fast = |found: &DeviceInfo| {
        found.gpu.as_ref().is_some_and(|gpu| {
            !gpu.software && (!gpu.integrated || found.device != Device::Vulkan && found.device != Device::Dx12)
        })
    };
    Device::ALL.into_iter().filter_map(|device| device.find().ok()).find(is_fast)
}

#[cfg(not(feature = "gpu"))]
fn fastest_gpu() -> Option<DeviceInfo> {
    None
}

impl DeviceInfo {
    /// What [`Precision::Auto`] means here.
    pub(crate) fn resolve(&self, precision: Precision) -> Precision {
        match (precision, self.device) {
            (Precision::Auto, Device::Cpu) => Precision::Int8,
            (Precision::Auto, _) => Precision::Bf16,
            _ => precision,
        }
    }

    /// The same, as backends name it.
    pub(crate) fn weight_format(&self, precision: Precision) -> antiphon_graph::Precision {
        match self.resolve(precision) {
            Precision::Auto | Precision::F32 => antiphon_graph::Precision::F32,
            Precision::Bf16 => antiphon_graph::Precision::Bf16,
            Precision::Int8 => antiphon_graph::Precision::Int8,
            Precision::Int4 => antiphon_graph::Precision::Int4,
        }
    }

    /// The most rows of a prompt in one call. More would only take memory, and delay a cancellation.
    pub(crate) fn most_rows(&self) -> usize {
        if self.device == Device::Cpu { 512 } else { 2048 }
    }

    pub(crate) fn load(&self, plan: &Plan, precision: Precision, threads: usize) -> Result<Box<dyn Backend>, Error> {
        let format = self.weight_format(precision);
        #[cfg(feature = "gpu")]
        if let Some(gpu) = &self.gpu {
            return Ok(gpu.load(plan, format)?);
        }
        Ok(InstructionSet::best().load(plan, format, threads)?)
    }
}
