//! Turns a kernel into CUDA C or WGSL, with CubeCL's compilers.

use antiphon_graph::Error;
use cubecl::{CompilationError, Compiler, WgpuCompilationOptions};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler},
    target::Cuda,
};
use cubecl_wgpu::WgslCompiler;

use crate::kernels::{Hardware, Kernel};

/// A kernel as text or machine code, with what a launcher must know of it.
pub struct Code {
    pub bytes: Vec<u8>,
    pub shared_bytes: u32,
    /// For each buffer, whether the kernel writes it.
    pub writes: Vec<bool>,
}

fn refused(kernel: Kernel, error: &CompilationError) -> Error {
    Error::Device(format!("cannot translate the kernel {kernel:?}: {error}"))
}

pub fn cuda(kernel: Kernel, hardware: Hardware) -> Result<Code, Error> {
    let mut options = CompilationOptions::default();
    options.supports_features.grid_constants = true;
    let compiled = CppCompiler::<Cuda>::default().compile(kernel.define(hardware), &options);
    let compiled = compiled.map_err(|error| refused(kernel, &error))?;
    // With `__restrict__`, the assembler may move a load across the wait for the previous kernel. And our kernels
    // shuffle with whole warps, which only a full mask makes wait for each other after a branch.
    let source = compiled.source.replace("__restrict__", "").replace("__activemask()", "0xffffffffu");
    Ok(Code {
        bytes: source.into_bytes(),
        shared_bytes: compiled.shared_memory_size as u32,
        writes: compiled.io.iter().map(|io| io.is_writable()).collect(),
    })
}

pub fn wgsl(kernel: Kernel, hardware: Hardware) -> Result<Code, Error> {
    let compiled = WgslCompiler.compile(kernel.define(hardware), &WgpuCompilationOptions::default());
    let compiled = compiled.map_err(|error| refused(kernel, &error))?;
    Ok(Code {
        bytes: compiled.to_string().into_bytes(),
        shared_bytes: compiled.shared_memory_size as u32,
        writes: compiled.io.iter().map(|io| io.is_writable()).collect(),
    })
}
