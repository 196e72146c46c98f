//! NVIDIA's run-time compiler, which comes with the CUDA toolkit and not with the driver.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    ptr::{null, null_mut},
};

use antiphon_graph::Error;
use libloading::Library;

use crate::{
    disk,
    kernels::{Hardware, Kernel},
    translate::{self, Code},
};

/// Names the folder that holds the library.
const FOLDER_VARIABLE: &str = "ANTIPHON_NVRTC";

/// The major versions that can compile our kernels, newest first.
const MAJOR_VERSIONS: [i32; 2] = [13, 12];

type Program = *mut c_void;
type Status = c_int;
type Size = unsafe extern "C" fn(Program, *mut usize) -> Status;
type Contents = unsafe extern "C" fn(Program, *mut u8) -> Status;
type Strings = *const *const c_char;

#[derive(Debug)]
pub struct Nvrtc {
    version: [c_int; 2],
    /// The compute capabilities that it compiles for, times ten.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    log: (Size, Contents),
    cubin: (Size, Contents),
}

fn file_name(major: i32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// Opens a library for the rest of the process.
fn open(path: &Path) -> Option<&'static Library> {
    // SAFETY: the path names one of NVRTC's libraries, whose initialisers ask nothing of the caller.
    unsafe { Library::new(path) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

impl Nvrtc {
    /// The newest version up to `newest_major`, since a driver cannot load code from a later one.
    pub fn load(newest_major: i32) -> Result<Self, String> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let chosen = variable(FOLDER_VARIABLE);
        let toolkits = [variable("CUDA_PATH"), variable("CUDA_HOME"), Some("/usr/local/cuda".into())];
        let toolkits =
            toolkits.into_iter().flatten().flat_map(|root| ["lib64", "bin", "bin/x64"].map(|at| root.join(at)));
        // The empty folder stands for the system's search path.
        let folders: Vec<_> =
            chosen.clone().map_or([PathBuf::new()].into_iter().chain(toolkits).collect(), |at| vec![at]);
        let majors = MAJOR_VERSIONS.into_iter().filter(|&major| major <= newest_major);
        let mut candidates = majors.flat_map(|major| folders.iter().map(move |folder| (folder, major)));
        candidates.find_map(|(folder, major)| Self::load_from(folder, major)).ok_or_else(|| {
            let name = file_name(newest_major.min(MAJOR_VERSIONS[0]));
            match chosen {
                Some(folder) => format!("{FOLDER_VARIABLE} is {}, which has no usable {name}", folder.display()),
                None => format!(
                    "CUDA's run-time compiler ({name}) was not found: install the CUDA toolkit, or PyPI's \
                     nvidia-cuda-nvrtc and set {FOLDER_VARIABLE} to the folder of that file, or use Vulkan"
                ),
            }
        })
    }

    fn load_from(folder: &Path, major: i32) -> Option<Self> {
        let library = open(&folder.join(file_name(major)))?;
        // It opens its built-ins by name alone, which finds them outside the search path only if they are open.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().contains("nvrtc-builtins") {
                open(&entry.path());
            }
        }
        type Query = unsafe extern "C" fn(*mut c_int) -> Status;
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        // SAFETY: each type is that of the function in nvrtc.h, and each pointer has room for what is written to it.
        unsafe {
            let (mut major, mut minor, mut count) = (0, 0, 0);
            library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor);
            library.get::<Query>("nvrtcGetNumSupportedArchs").ok()?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.get::<Query>("nvrtcGetSupportedArchs").ok()?(architectures.as_mut_ptr());
            Some(Self {
                version: [major, minor],
                architectures,
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                log: (*library.get("nvrtcGetProgramLogSize").ok()?, *library.get("nvrtcGetProgramLog").ok()?),
                cubin: (*library.get("nvrtcGetCUBINSize").ok()?, *library.get("nvrtcGetCUBIN").ok()?),
            })
        }
    }

    /// The best architecture whose code runs on a card of compute capability `capability` / 10.
    pub fn architecture_for(&self, capability: i32) -> Result<i32, String> {
        let runs = |&architecture: &i32| architecture / 10 == capability / 10 && architecture <= capability;
        self.architectures.iter().copied().filter(runs).max().ok_or_else(|| {
            let [major, minor] = self.version;
            let capability = f64::from(capability) / 10.0;
            format!("NVRTC {major}.{minor} cannot compile for compute capability {capability:.1}: install a version that can, or use Vulkan")
        })
    }

    /// A kernel as machine code.
    pub fn cubin(&self, kernel: Kernel, hardware: Hardware, architecture: i32) -> Result<Code, Error> {
        disk::cached((kernel, hardware, architecture, self.version), || {
            let source = translate::cuda(kernel, hardware)?;
            let refused = |log| Error::Device(format!("NVRTC cannot compile the kernel {kernel:?}: {log}"));
            Ok(Code { bytes: self.run(&source.bytes, architecture).map_err(refused)?, ..source })
        })
    }

    fn run(&self, source: &[u8], architecture: i32) -> Result<Vec<u8>, String> {
        let text = |bytes: &[u8]| CString::new(bytes).expect("generated text has no NUL");
        let (source, target) = (text(source), text(format!("--gpu-architecture=sm_{architecture}").as_bytes()));
        // The kernels expect fast math: they use only functions that stay accurate to about 1e-6 under it.
        let options = [target.as_ptr(), c"--use_fast_math".as_ptr()];
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is
        // used only between its creation and its destruction.
        unsafe {
            let status = (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null());
            if status != 0 {
                return Err(format!("status {status}"));
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let ((size, contents), mut len) = (if status == 0 { self.cubin } else { self.log }, 0);
            size(program, &mut len);
            let mut bytes = vec![0; len];
            contents(program, bytes.as_mut_ptr());
            (self.destroy)(&mut program);
            let log = || String::from_utf8_lossy(&bytes).split(['\n', '\0']).take(3).collect::<Vec<_>>().join(" ");
            if status == 0 { Ok(bytes) } else { Err(format!("status {status}, {}", log())) }
        }
    }
}
