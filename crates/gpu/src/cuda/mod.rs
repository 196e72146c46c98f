//! The CUDA launcher. A recording is one graph, and it takes its table from host memory and leaves its choices
//! there, so a decoding step is one launch and one wait.
#![allow(unsafe_code)]

mod driver;
mod nvrtc;

use std::{
    cmp::Reverse,
    ops::RangeInclusive,
    sync::{Arc, Mutex, PoisonError},
};

use antiphon_graph::Error;
use cudarc::driver::{
    DriverError, result as cu,
    sys::{self, CUdevice_attribute::*},
};

use self::driver::{Buffer, Function, Graph, Mapped, Node, Staging, Stream, describe};
pub use self::nvrtc::Nvrtc;
use crate::{
    Api, Gpu, Handle,
    device::{Binding, Device, Dispatch},
    kernels::{Hardware, Kernel, cube::grid, rows::COPY_WORDS},
    parallel,
};

/// Driver versions count 1000 for each major and 10 for each minor version.
const OLDEST_DRIVER: i32 = 12_000;
/// Graphs have programmatic dependent launch from this version on.
const OVERLAP_DRIVER: i32 = 12_030;

/// The sizes of write that go through our own staging memory: 4 to 32 MiB.
const STAGED_WORDS: RangeInclusive<usize> = 1 << 20..=1 << 23;

#[derive(Debug, Clone)]
pub struct Card {
    device: sys::CUdevice,
    architecture: i32,
    hardware: Hardware,
    nvrtc: Arc<Nvrtc>,
}

/// What kernels may assume of a card of compute capability `architecture` / 10.
pub fn hardware(architecture: i32, multiprocessors: usize) -> Hardware {
    let (tensor_cores, overlap) = (architecture >= 80, architecture >= 90);
    let shared_bytes = if tensor_cores { 96 << 10 } else { 48 << 10 };
    Hardware { plane: 32, units: 1024, shared_bytes, cores: multiprocessors, ptx: true, tensor_cores, overlap }
}

pub fn find() -> Result<Vec<Gpu>, String> {
    // SAFETY: it only opens the driver's library. Every other call would panic without that library.
    if !unsafe { sys::is_culib_present() } {
        return Err("no NVIDIA driver is installed".into());
    }
    let unusable = |error| format!("the NVIDIA driver cannot be used: {}", describe(error));
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(unusable)?;
    if version < OLDEST_DRIVER {
        return Err("the NVIDIA driver is older than CUDA 12: update it, or use Vulkan".into());
    }
    let count = cu::init().and_then(|()| cu::device::get_count()).map_err(unusable)?;
    let nvrtc = Arc::new(Nvrtc::load(version / 1000)?);

    let examine = |ordinal| -> Result<Result<_, String>, DriverError> {
        let device = cu::device::get(ordinal)?;
        // SAFETY: the driver just gave out `device`.
        let (attribute, memory) =
            unsafe { (|name| cu::device::get_attribute(device, name), cu::device::total_mem(device)?) };
        let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let cores = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let (name, integrated) = (cu::device::get_name(device)?, attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0);
        Ok(nvrtc.architecture_for(capability).map(|architecture| {
            let mut hardware = hardware(architecture, cores);
            hardware.overlap &= version >= OVERLAP_DRIVER;
            let handle = Handle::Cuda(Card { device, architecture, hardware, nvrtc: nvrtc.clone() });
            (
                cores,
                Gpu { api: Api::Cuda, name, software: false, integrated, memory_bytes: Some(memory as u64), handle },
            )
        }))
    };
    let (mut gpus, mut reason) = (Vec::new(), "the NVIDIA driver sees no GPU".into());
    for ordinal in 0..count {
        match examine(ordinal).unwrap_or_else(|error| Err(unusable(error))) {
            Ok(gpu) => gpus.push(gpu),
            Err(why) => reason = why,
        }
    }
    gpus.sort_by_key(|&(cores, _)| Reverse(cores));
    if gpus.is_empty() { Err(reason) } else { Ok(gpus.into_iter().map(|(_, gpu)| gpu).collect()) }
}

pub struct Cuda {
    card: Card,
    stream: Arc<Stream>,
    /// Brings the table to device memory, sooner than a copy engine would.
    copy: Function,
    staging: Mutex<Option<Staging>>,
}

pub struct Recording {
    graph: Graph,
    /// The table, then the choices.
    host: Mapped,
    choices_at: usize,
    /// Its last launch may not have ended.
    running: bool,
    _table: Buffer,
}

impl Card {
    fn compile(&self, stream: &Arc<Stream>, kernel: Kernel) -> Result<Function, Error> {
        let cubin = self.nvrtc.cubin(kernel, self.hardware, self.architecture)?;
        Function::load(stream, &cubin, kernel.name(), kernel.units())
    }
}

impl Cuda {
    pub fn open(card: &Card) -> Result<Self, Error> {
        let stream = Stream::open(card.device)?;
        Ok(Self { card: card.clone(), copy: card.compile(&stream, Kernel::Copy)?, staging: Mutex::default(), stream })
    }

    /// The driver would stage it too, but on one thread and only after all earlier work.
    fn write_staged(&self, buffer: &Buffer, at: usize, words: &[u32]) -> Result<(), Error> {
        let mut kept = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let staging = match kept.take().filter(|staging| staging.words() >= words.len()) {
            Some(staging) => staging,
            None => Staging::new(&self.stream, words.len().next_power_of_two())?,
        };
        kept.insert(staging).send(buffer, at, words.len(), |staged| parallel::copy(words, staged))
    }

    /// A recording's host memory, once the device is done with it.
    fn settle<'a>(&self, recording: &'a mut Recording) -> Result<&'a mut [u32], Error> {
        if recording.running {
            self.stream.wait()?;
            recording.running = false;
        }
        // SAFETY: only the recording's own graph uses it, and that has ended.
        Ok(unsafe { recording.host.words() })
    }
}

impl Device for Cuda {
    type Buffer = Buffer;
    type Compiled = Function;
    type Recording = Recording;

    const TABLE_ALIGNMENT: usize = 4;

    fn hardware(&self) -> Hardware {
        self.card.hardware
    }

    fn max_words(&self) -> usize {
        usize::MAX
    }

    fn buffer(&self, words: usize) -> Result<Buffer, Error> {
        Buffer::new(&self.stream, words)
    }

    fn write(&self, buffer: &Buffer, at: usize, words: &[u32]) -> Result<(), Error> {
        (at..).step_by(*STAGED_WORDS.end()).zip(words.chunks(*STAGED_WORDS.end())).try_for_each(|(at, words)| {
            if STAGED_WORDS.contains(&words.len()) {
                self.write_staged(buffer, at, words)
            } else {
                buffer.write(at, words)
            }
        })
    }

    fn read(&self, buffer: &Buffer, words: &mut [u32]) -> Result<(), Error> {
        buffer.read(words)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, runs: &[[usize; 2]], words: usize) -> Result<(), Error> {
        runs.iter().try_for_each(|&[from_at, to_at]| to.copy_from(to_at, from, from_at, words))
    }

    fn compile(&self, kernel: Kernel) -> Result<Function, Error> {
        self.card.compile(&self.stream, kernel)
    }

    fn record(&self, dispatches: &[Dispatch<Self>], table: usize, choices: usize) -> Result<Recording, Error> {
        // The copy fills its whole grid.
        let [width, height] = grid(table.max(1).div_ceil(COPY_WORDS));
        let choices_at = (width * height) as usize * COPY_WORDS;
        let (host, table) = (Mapped::new(&self.stream, choices_at + choices)?, self.buffer(choices_at)?);
        let address = |binding: &Binding<&Buffer>| match *binding {
            Binding::Buffer(buffer) => buffer.address(0, 0),
            Binding::Table(at) => table.address(at, 0),
            Binding::Choices => host.address + 4 * choices_at as u64,
            Binding::Unused => 0,
        };
        let addresses = vec![host.address, table.address(0, 0)];
        let mut nodes = vec![Node { function: &self.copy, cubes: choices_at / COPY_WORDS, addresses, overlaps: false }];
        nodes.extend(dispatches.iter().enumerate().map(|(at, dispatch)| Node {
            function: dispatch.kernel,
            cubes: dispatch.cubes,
            addresses: dispatch.bindings.iter().map(address).collect(),
            // Kernels read the table before they wait, so the first one must start after the copy.
            overlaps: self.card.hardware.overlap && dispatch.early && at > 0,
        }));
        // SAFETY: lowering sizes every buffer for its kernels, and the session checks each call against the model.
        // The recording owns the table and the host memory, and is dropped before the other buffers and functions.
        let graph = unsafe { Graph::new(&self.stream, &nodes) }?;
        Ok(Recording { graph, host, choices_at, running: false, _table: table })
    }

    fn replay(&self, recording: &mut Recording, table: &[u32], choices: &mut [u32]) -> Result<(), Error> {
        self.settle(recording)?[..table.len()].copy_from_slice(table);
        recording.running = true;
        recording.graph.launch()?;
        if !choices.is_empty() {
            let at = recording.choices_at;
            choices.copy_from_slice(&self.settle(recording)?[at..at + choices.len()]);
        }
        Ok(())
    }
}
