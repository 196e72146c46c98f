//! Runs antiphon programs on GPUs.
//!
//! [`find`] lists the GPUs behind an [`Api`], and [`Gpu::load`] puts a model on one. Kernels are written once, in
//! Rust, and so is everything that decides which to launch. Only a thin launcher differs between CUDA and wgpu.
//!
//! ```no_run
//! use antiphon_gpu::{Api, find};
//! use antiphon_graph::{Graph, Plan, Precision, Session};
//!
//! # let graph = Graph::default();
//! let gpus = find(Api::Cuda).or_else(|_| find(Api::Vulkan))?;
//! let session = Session::new(&graph, gpus[0].load(&Plan::new(&graph), Precision::Bf16)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod caches;
mod constants;
mod cuda;
mod device;
mod disk;
mod dry_run;
mod kernels;
mod lower;
mod memory;
mod pack;
mod parallel;
mod pool;
mod storage;
mod table;
mod translate;
mod wgpu;

use antiphon_graph::{Backend, Error, Plan, Precision};

pub use dry_run::DryRun;

/// A way to reach a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    /// NVIDIA's, and the fastest on its cards. It needs the driver and the NVRTC library.
    Cuda,
    /// On Linux and Windows. It needs only a driver.
    Vulkan,
    /// On macOS.
    Metal,
    /// On Windows.
    Dx12,
}

/// A GPU that can run models.
#[derive(Debug, Clone)]
pub struct Gpu {
    /// How it is reached.
    pub api: Api,
    /// As its driver names it.
    pub name: String,
    /// It is a CPU that imitates a GPU, such as lavapipe or WARP.
    pub software: bool,
    /// It shares the CPU's memory.
    pub integrated: bool,
    /// Its memory, if the API tells.
    pub memory_bytes: Option<u64>,
    handle: Handle,
}

#[derive(Debug, Clone)]
enum Handle {
    Cuda(cuda::Card),
    Wgpu(::wgpu::Adapter),
}

/// The usable GPUs behind `api`, best first. If there is none, the error says in one line why, and what to do.
pub fn find(api: Api) -> Result<Vec<Gpu>, String> {
    match api {
        Api::Cuda => cuda::find(),
        Api::Vulkan | Api::Metal | Api::Dx12 => wgpu::find(api),
    }
}

impl Gpu {
    /// Uploads the weights of `plan`. Kernels are compiled, or read from the disk cache, when a call first needs them.
    pub fn load(&self, plan: &Plan, precision: Precision) -> Result<Box<dyn Backend>, Error> {
        match &self.handle {
            Handle::Cuda(card) => backend::load(cuda::Cuda::open(card)?, plan, precision),
            Handle::Wgpu(adapter) => backend::load(wgpu::Wgpu::open(adapter)?, plan, precision),
        }
    }
}
