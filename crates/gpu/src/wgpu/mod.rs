//! The wgpu launcher, for Vulkan, Metal and DirectX 12. wgpu cannot submit commands twice, so a recording keeps its
//! bind groups and encodes its next run while the GPU is busy with this one.

mod adapters;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use antiphon_graph::Error;
use futures_lite::future::block_on;
use wgpu::{BindGroup, Buffer, BufferUsages, CommandBuffer, ComputePipeline};

pub use self::adapters::find;
use crate::{
    device::{Binding, Device, Dispatch, OUT_OF_MEMORY},
    disk,
    kernels::{Hardware, Kernel, cube::grid},
    translate,
};

/// Waking from sleep would add a fifth to a decoding step, so a wait polls for about the length of one.
const SPIN: Duration = Duration::from_millis(2);

pub struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    hardware: Hardware,
    /// How long to poll before sleeping.
    spin: Duration,
    /// The first error that wgpu reported and no call has returned yet.
    fault: Arc<Mutex<Option<String>>>,
    /// Stands for the buffers that a kernel does not use.
    unused: Buffer,
    /// What `read` copies through.
    staging: Mutex<Option<Buffer>>,
}

pub struct Compiled {
    pipeline: ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

pub struct Recording {
    dispatches: Vec<(ComputePipeline, BindGroup, [u32; 2])>,
    table: Buffer,
    choices: Buffer,
    /// Where the host reads the choices.
    staging: Buffer,
    next: Option<CommandBuffer>,
}

fn bytes(words: usize) -> u64 {
    4 * words as u64
}

fn create(device: &wgpu::Device, words: usize, usage: BufferUsages) -> Buffer {
    let usage = usage | BufferUsages::COPY_DST;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size: bytes(words), usage, mapped_at_creation: false })
}

fn failed(cause: impl std::fmt::Display) -> String {
    format!("the GPU failed: {}", cause.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
}

impl Wgpu {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self, Error> {
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::SUBGROUP,
            required_limits: adapter.limits(),
            ..Default::default()
        });
        let (device, queue) = block_on(request).map_err(|error| Error::Device(failed(error)))?;
        let fault = Arc::new(Mutex::new(None));
        let reporter = || {
            let fault = fault.clone();
            move |message| _ = fault.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(message)
        };
        let (report_error, report_loss) = (reporter(), reporter());
        device.on_uncaptured_error(Arc::new(move |error| match error {
            wgpu::Error::OutOfMemory { .. } => report_error(OUT_OF_MEMORY.into()),
            _ => report_error(failed(error)),
        }));
        device.set_device_lost_callback(move |_, why| report_loss(failed(format_args!("it was lost: {why}"))));
        let spin = if adapter.get_info().device_type == wgpu::DeviceType::Cpu { Duration::ZERO } else { SPIN };
        let unused = create(&device, 4, BufferUsages::STORAGE);
        Ok(Self {
            device,
            queue,
            hardware: adapters::hardware(adapter),
            spin,
            fault,
            unused,
            staging: Mutex::default(),
        })
    }

    /// `value`, unless wgpu has reported an error.
    fn checked<T>(&self, value: T) -> Result<T, Error> {
        let fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner).take();
        fault.map_or(Ok(value), |message| Err(Error::Device(message)))
    }

    fn commands(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encode(&mut encoder);
        encoder.finish()
    }

    fn encode(&self, recording: &Recording) -> CommandBuffer {
        self.commands(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (pipeline, group, [width, height]) in &recording.dispatches {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[]);
                pass.dispatch_workgroups(*width, *height, 1);
            }
            drop(pass);
            encoder.copy_buffer_to_buffer(&recording.choices, 0, &recording.staging, 0, recording.staging.size());
        })
    }

    /// Waits for all submitted work.
    fn wait(&self) -> Result<(), Error> {
        // wgpu panics when it polls a device that has just been lost.
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let start = Instant::now();
            while start.elapsed() < self.spin && !self.device.poll(wgpu::PollType::Poll)?.is_queue_empty() {}
            self.device.poll(wgpu::PollType::wait_indefinitely())
        }));
        match self.checked(polled)? {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => Err(Error::Device(failed(error))),
            Err(_) => Err(Error::Device(failed("it was lost"))),
        }
    }

    /// Waits for all submitted work, and reads the start of a staging buffer.
    fn fetch(&self, staging: &Buffer, words: &mut [u32]) -> Result<(), Error> {
        staging.map_async(wgpu::MapMode::Read, .., |_| ());
        let read = self.wait().and_then(|()| {
            let view = staging.get_mapped_range(..).map_err(|error| Error::Device(failed(error)))?;
            let out = bytemuck::cast_slice_mut(words);
            out.copy_from_slice(&view[..out.len()]);
            Ok(())
        });
        staging.unmap();
        read.and(self.checked(()))
    }
}

impl Device for Wgpu {
    type Buffer = Buffer;
    type Compiled = Compiled;
    type Recording = Recording;

    /// 256 bytes, the most that a device may ask.
    const TABLE_ALIGNMENT: usize = 64;

    fn hardware(&self) -> Hardware {
        self.hardware
    }

    fn max_words(&self) -> usize {
        let limits = self.device.limits();
        (limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(u32::MAX.into()) / 4) as usize
    }

    fn buffer(&self, words: usize) -> Result<Buffer, Error> {
        self.checked(create(&self.device, words, BufferUsages::STORAGE | BufferUsages::COPY_SRC))
    }

    fn write(&self, buffer: &Buffer, at: usize, words: &[u32]) -> Result<(), Error> {
        if !words.is_empty() {
            self.queue.write_buffer(buffer, bytes(at), bytemuck::cast_slice(words));
            // Until a submission, wgpu keeps a copy of everything written.
            self.queue.submit([]);
        }
        self.checked(())
    }

    fn read(&self, buffer: &Buffer, words: &mut [u32]) -> Result<(), Error> {
        let mut kept = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let staging = match kept.take().filter(|staging| staging.size() >= bytes(words.len())) {
            Some(staging) => staging,
            None => self.checked(create(&self.device, words.len(), BufferUsages::MAP_READ))?,
        };
        let len = bytes(words.len());
        self.queue.submit([self.commands(|encoder| encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, len))]);
        self.fetch(kept.insert(staging), words)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, runs: &[[usize; 2]], words: usize) -> Result<(), Error> {
        self.queue.submit([self.commands(|encoder| {
            for &[from_at, to_at] in runs {
                encoder.copy_buffer_to_buffer(from, bytes(from_at), to, bytes(to_at), bytes(words));
            }
        })]);
        self.checked(())
    }

    #[allow(unsafe_code)]
    fn compile(&self, kernel: Kernel) -> Result<Compiled, Error> {
        let code = disk::cached(("wgsl", kernel, self.hardware), || translate::wgsl(kernel, self.hardware))?;
        let (device, label) = (&self.device, Some(kernel.name()));
        let source = wgpu::ShaderSource::Wgsl(String::from_utf8_lossy(&code.bytes));
        let checks = wgpu::ShaderRuntimeChecks::unchecked();
        // SAFETY: every loop of a kernel ends and no divisor is zero. Lowering sizes every buffer for its kernels, and
        // the session checks each call against the model.
        let module =
            unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
        let entry = |(binding, &writes): (u32, &bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !writes },
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(16),
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(&code.writes).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layouts = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: label,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        self.checked(Compiled { pipeline, layout })
    }

    fn record(&self, dispatches: &[Dispatch<Self>], table: usize, choices: usize) -> Result<Recording, Error> {
        let choice_words = choices.next_multiple_of(4);
        let (table, choices) = (self.buffer(table.max(4))?, self.buffer(choice_words)?);
        let bind = |dispatch: &Dispatch<Self>| {
            let entries = (0..).zip(&dispatch.bindings).map(|(binding, bound)| {
                let (buffer, at) = match *bound {
                    Binding::Buffer(buffer) => (buffer, 0),
                    Binding::Table(at) => (&table, at),
                    Binding::Choices => (&choices, 0),
                    Binding::Unused => (&self.unused, 0),
                };
                let resource =
                    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: bytes(at), size: None });
                wgpu::BindGroupEntry { binding, resource }
            });
            let (entries, layout) = (&entries.collect::<Vec<_>>(), &dispatch.kernel.layout);
            let group = self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries });
            (dispatch.kernel.pipeline.clone(), group, grid(dispatch.cubes))
        };
        let (dispatches, staging) =
            (dispatches.iter().map(bind).collect(), create(&self.device, choice_words, BufferUsages::MAP_READ));
        self.checked(Recording { dispatches, table, choices, staging, next: None })
    }

    fn replay(&self, recording: &mut Recording, table: &[u32], choices: &mut [u32]) -> Result<(), Error> {
        if choices.is_empty() {
            // At most one run is left waiting, with its copy of the input.
            self.wait()?;
        }
        self.queue.write_buffer(&recording.table, 0, bytemuck::cast_slice(table));
        self.queue.submit([recording.next.take().unwrap_or_else(|| self.encode(recording))]);
        recording.next = Some(self.encode(recording));
        if choices.is_empty() { self.checked(()) } else { self.fetch(&recording.staging, choices) }
    }
}

#[cfg(test)]
mod tests {
    use antiphon_graph::{Plan, Precision, Session, conformance::cases};

    use super::*;
    use crate::{Api, Handle, backend};

    #[test]
    fn a_lost_device_is_an_error() {
        let case = cases(1).into_iter().find(|case| case.name.starts_with("unfused")).unwrap();
        for gpu in [Api::Vulkan, Api::Metal, Api::Dx12].into_iter().flat_map(find).flatten() {
            let Handle::Wgpu(adapter) = &gpu.handle else { unreachable!("wgpu found it") };
            let launcher = Wgpu::open(adapter).unwrap();
            let device = launcher.device.clone();
            let backend = backend::load(launcher, &Plan::new(&case.graph), Precision::F32).unwrap();
            let mut session = Session::new(&case.graph, backend);
            session.run(&case.turns[0].call()).unwrap();
            device.destroy();
            // With a recording, then with new kernels and buffers.
            for turn in [0, 0, 2] {
                assert!(matches!(session.run(&case.turns[turn].call()), Err(Error::Device(_))), "{gpu:?}");
            }
        }
    }
}
