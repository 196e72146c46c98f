//! Compiles kernels for GPUs that are not here.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
};

use antiphon_graph::{Backend, Error, Plan, Precision};
use naga::{
    back::{hlsl, msl},
    valid::{Capabilities, ValidationFlags, Validator},
};

use crate::{
    backend,
    cuda::{self, Nvrtc},
    device::{Device, Dispatch},
    disk,
    kernels::{Hardware, Kernel},
    translate,
};

/// An imaginary GPU. Its backends compile every kernel that a call needs, fail if one does not compile, and run
/// nothing: their outputs mean nothing.
#[derive(Clone)]
pub struct DryRun {
    hardware: Hardware,
    /// The compiler and architecture, if it is a CUDA card.
    cuda: Option<(Arc<Nvrtc>, i32)>,
    compiled: Arc<Mutex<HashSet<Kernel>>>,
}

impl DryRun {
    /// An NVIDIA card of compute capability `capability` / 10. It needs NVRTC, but no driver.
    pub fn cuda(capability: i32, multiprocessors: usize) -> Result<Self, String> {
        let nvrtc = Nvrtc::load(i32::MAX)?;
        let architecture = nvrtc.architecture_for(capability)?;
        let hardware = cuda::hardware(architecture, multiprocessors);
        Ok(Self { hardware, cuda: Some((Arc::new(nvrtc), architecture)), compiled: Arc::default() })
    }

    /// A wgpu device with the least that kernels need, and planes of `plane` units: a power of two up to 32. Its
    /// kernels are validated and translated to the shading languages of Metal and DirectX.
    pub fn wgpu(plane: usize) -> Self {
        let hardware = Hardware {
            plane,
            units: 256,
            shared_bytes: 16 << 10,
            cores: 2,
            ptx: false,
            tensor_cores: false,
            overlap: false,
        };
        Self { hardware, cuda: None, compiled: Arc::default() }
    }

    /// Like [`crate::Gpu::load`].
    pub fn load(&self, plan: &Plan, precision: Precision) -> Result<Box<dyn Backend>, Error> {
        backend::load(self.clone(), plan, precision)
    }

    /// The name of each kernel compiled so far, once for each of its variants.
    pub fn compiled(&self) -> Vec<&'static str> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner).iter().map(|kernel| kernel.name()).collect()
    }
}

fn translate_further(wgsl: &str) -> Result<(), Box<dyn std::error::Error>> {
    let module = naga::front::wgsl::parse_str(wgsl)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::SUBGROUP).validate(&module)?;
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())?;
    metal.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let direct = hlsl::Writer::new(&mut String::new(), &options, &Default::default()).write(&module, &info, None)?;
    Ok(direct.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

impl Device for DryRun {
    type Buffer = ();
    type Compiled = ();
    type Recording = ();

    const TABLE_ALIGNMENT: usize = 4;

    fn hardware(&self) -> Hardware {
        self.hardware
    }

    fn max_words(&self) -> usize {
        usize::MAX
    }

    fn buffer(&self, _: usize) -> Result<(), Error> {
        Ok(())
    }

    fn write(&self, (): &(), _: usize, _: &[u32]) -> Result<(), Error> {
        Ok(())
    }

    fn read(&self, (): &(), _: &mut [u32]) -> Result<(), Error> {
        Ok(())
    }

    fn copy(&self, (): &(), (): &(), _: &[[usize; 2]], _: usize) -> Result<(), Error> {
        Ok(())
    }

    fn compile(&self, kernel: Kernel) -> Result<(), Error> {
        if !self.compiled.lock().unwrap_or_else(PoisonError::into_inner).insert(kernel) {
            return Ok(());
        }
        let refused = |why: String| Error::Device(format!("the kernel {kernel:?} {why}"));
        let code = if let Some((nvrtc, architecture)) = &self.cuda {
            nvrtc.cubin(kernel, self.hardware, *architecture)?
        } else {
            let code = disk::cached(("wgsl", kernel, self.hardware), || translate::wgsl(kernel, self.hardware))?;
            let translated = translate_further(&String::from_utf8_lossy(&code.bytes));
            translated.map(|()| code).map_err(|error| refused(format!("does not translate: {error:?}")))?
        };
        match code.shared_bytes as usize {
            bytes if bytes > self.hardware.shared_bytes => {
                Err(refused(format!("needs {bytes} bytes of shared memory")))
            }
            _ => Ok(()),
        }
    }

    fn record(&self, _: &[Dispatch<Self>], _: usize, _: usize) -> Result<(), Error> {
        Ok(())
    }

    fn replay(&self, (): &mut (), _: &[u32], _: &mut [u32]) -> Result<(), Error> {
        Ok(())
    }
}
