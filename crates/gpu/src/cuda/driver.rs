//! Owners of the driver's objects. Each keeps its context alive, and makes it current before any call.
#![allow(unsafe_code)]

use std::{ffi::CString, ptr::null_mut, sync::Arc};

use antiphon_graph::Error;
use cudarc::driver::{DriverError, result as cu, sys};

use crate::{kernels::cube::grid, translate::Code};

pub fn describe(error: DriverError) -> String {
    error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into_owned())
}

fn failed(error: DriverError) -> Error {
    Error::Device(match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => crate::device::OUT_OF_MEMORY.into(),
        _ => format!("CUDA failed: {}", describe(error)),
    })
}

/// One of the driver's opaque pointers.
struct Handle<T>(*mut T);

// SAFETY: the driver's objects belong to a context, not to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks its objects itself, except graphs, which are launched only through `&mut`.
unsafe impl<T> Sync for Handle<T> {}

/// A card's primary context, and a stream of our own in it.
pub struct Stream {
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
    stream: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn open(device: sys::CUdevice) -> Result<Arc<Self>, Error> {
        // SAFETY: the driver gave out `device`.
        let context = Handle(unsafe { cu::primary_ctx::retain(device) }.map_err(failed)?);
        let mut opened = Self { device, context, stream: Handle(null_mut()) };
        opened.stream = Handle(opened.enter(|_| cu::stream::create(cu::stream::StreamKind::NonBlocking))?);
        Ok(Arc::new(opened))
    }

    fn enter<T>(&self, calls: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T, Error> {
        // SAFETY: the context is retained until `self` drops.
        unsafe { cu::ctx::set_current(self.context.0) }.and_then(|()| calls(self.stream.0)).map_err(failed)
    }

    pub fn wait(&self) -> Result<(), Error> {
        // SAFETY: the stream is live.
        self.enter(|stream| unsafe { cu::stream::synchronize(stream) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: everything that used the stream and the context held `self`, so it is gone.
        let _ = self.enter(|stream| unsafe {
            let _ = cu::stream::destroy(stream);
            cu::primary_ctx::release(self.device)
        });
    }
}

/// Device memory.
pub struct Buffer {
    stream: Arc<Stream>,
    address: u64,
    words: usize,
}

impl Buffer {
    pub fn new(stream: &Arc<Stream>, words: usize) -> Result<Self, Error> {
        // SAFETY: the host never takes its contents for anything but words.
        let address = stream.enter(|_| unsafe { cu::malloc_sync(4 * words) })?;
        Ok(Self { stream: stream.clone(), address, words })
    }

    /// The address of `words` from `at`, which must be inside.
    pub fn address(&self, at: usize, words: usize) -> u64 {
        assert!(at + words <= self.words);
        self.address + 4 * at as u64
    }

    pub fn write(&self, at: usize, words: &[u32]) -> Result<(), Error> {
        // SAFETY: the range is inside, and the driver has staged pageable memory by the time that it returns.
        self.stream.enter(|stream| unsafe { cu::memcpy_htod_async(self.address(at, words.len()), words, stream) })
    }

    pub fn read(&self, words: &mut [u32]) -> Result<(), Error> {
        // SAFETY: the range is inside, and the copy ends before `words` is released.
        self.stream.enter(|stream| unsafe { cu::memcpy_dtoh_async(words, self.address(0, words.len()), stream) })?;
        self.stream.wait()
    }

    pub fn copy_from(&self, at: usize, other: &Self, other_at: usize, words: usize) -> Result<(), Error> {
        let (to, from) = (self.address(at, words), other.address(other_at, words));
        // SAFETY: both ranges are inside their buffers, which wait for the stream before they are freed.
        self.stream.enter(|stream| unsafe { cu::memcpy_dtod_async(to, from, 4 * words, stream) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.stream.wait();
        // SAFETY: it was allocated in `new`, and no work is left that could use it.
        let _ = self.stream.enter(|_| unsafe { cu::free_sync(self.address) });
    }
}

/// Host memory that kernels read and write directly.
pub struct Mapped {
    stream: Arc<Stream>,
    host: Handle<u32>,
    words: usize,
    pub address: u64,
}

impl Mapped {
    pub fn new(stream: &Arc<Stream>, words: usize) -> Result<Self, Error> {
        // SAFETY: the allocation has `words` words, and is zeroed before anything reads it.
        stream.enter(|_| unsafe {
            let host = cu::malloc_host(4 * words, sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            let mut mapped = Self { stream: stream.clone(), host: Handle(host.cast()), words, address: 0 };
            mapped.host.0.write_bytes(0, words);
            sys::cuMemHostGetDevicePointer_v2(&mut mapped.address, host, 0).result()?;
            Ok(mapped)
        })
    }

    /// # Safety
    /// The device must not be using it.
    pub unsafe fn words(&mut self) -> &mut [u32] {
        // SAFETY: the memory is initialised, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.host.0, self.words) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: it was allocated in `new`, and its owner has waited for the work that used it.
        let _ = self.stream.enter(|_| unsafe { cu::free_host(self.host.0.cast()) });
    }
}

/// Page-locked memory through which large inputs reach the device without waiting for its earlier work.
pub struct Staging {
    memory: Mapped,
    /// Follows the last copy out of `memory`.
    copied: Handle<sys::CUevent_st>,
}

impl Staging {
    pub fn new(stream: &Arc<Stream>, words: usize) -> Result<Self, Error> {
        let memory = Mapped::new(stream, words)?;
        let copied = Handle(stream.enter(|_| cu::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING))?);
        Ok(Self { memory, copied })
    }

    pub fn words(&self) -> usize {
        self.memory.words
    }

    /// Has `fill` write `words`, and sends them to `buffer` from `at`.
    pub fn send(
        &mut self,
        buffer: &Buffer,
        at: usize,
        words: usize,
        fill: impl FnOnce(&mut [u32]),
    ) -> Result<(), Error> {
        // SAFETY: the event is live. Once it has passed nothing reads the memory, until the copy that it follows next.
        buffer.stream.enter(|stream| unsafe {
            cu::event::synchronize(self.copied.0)?;
            let staged = &mut self.memory.words()[..words];
            fill(staged);
            cu::memcpy_htod_async(buffer.address(at, words), staged, stream)?;
            cu::event::record(self.copied.0, stream)
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.memory.stream.wait();
        // SAFETY: it was created in `new`.
        let _ = self.memory.stream.enter(|_| unsafe { cu::event::destroy(self.copied.0) });
    }
}

/// A kernel must ask for more shared memory than this.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// A loaded kernel.
pub struct Function {
    stream: Arc<Stream>,
    module: Handle<sys::CUmod_st>,
    function: Handle<sys::CUfunc_st>,
    units: u32,
    shared_bytes: u32,
    buffers: usize,
}

impl Function {
    pub fn load(stream: &Arc<Stream>, cubin: &Code, name: &str, units: usize) -> Result<Self, Error> {
        // SAFETY: the bytes are a whole cubin, from NVRTC or checked against their sum.
        let module = Handle(stream.enter(|_| unsafe { cu::module::load_data(cubin.bytes.as_ptr().cast()) })?);
        let (units, shared_bytes, buffers) = (units as u32, cubin.shared_bytes, cubin.writes.len());
        let mut loaded =
            Self { stream: stream.clone(), module, function: Handle(null_mut()), units, shared_bytes, buffers };
        let name = CString::new(name).expect("a kernel's name has no NUL");
        // SAFETY: the module is loaded.
        loaded.function = Handle(stream.enter(|_| unsafe { cu::module::get_function(loaded.module.0, name) })?);
        if shared_bytes > DEFAULT_SHARED_BYTES {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            stream.enter(|_| unsafe {
                cu::function::set_function_attribute(loaded.function.0, limit, shared_bytes as i32)
            })?;
        }
        Ok(loaded)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: graphs are dropped before their functions.
        let _ = self.stream.enter(|_| unsafe { cu::module::unload(self.module.0) });
    }
}

/// One node of a graph.
pub struct Node<'a> {
    pub function: &'a Function,
    pub cubes: usize,
    pub addresses: Vec<u64>,
    /// It may start before the previous node ends: programmatic dependent launch.
    pub overlaps: bool,
}

impl Node<'_> {
    /// Adds it to `graph`, after `previous` unless that is null.
    ///
    /// # Safety
    /// `graph` must be live, and `previous` in it.
    unsafe fn add(&self, graph: sys::CUgraph, previous: sys::CUgraphNode) -> Result<sys::CUgraphNode, DriverError> {
        assert_eq!(self.addresses.len(), self.function.buffers);
        // CubeCL adds a last parameter with a length for each buffer, which our kernels never read.
        let lengths = vec![0u64; self.addresses.len()];
        let parameters = self.addresses.iter().map(std::ptr::from_ref).chain([lengths.as_ptr()]);
        let mut parameters: Vec<_> = parameters.map(|parameter| parameter.cast_mut().cast()).collect();
        let [width, height] = grid(self.cubes);
        let launch = sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.function.0,
            gridDimX: width,
            gridDimY: height,
            gridDimZ: 1,
            blockDimX: self.function.units,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        let overlap = sys::CUgraphEdgeData {
            from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            to_port: 0,
            type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
            reserved: [0; 5],
        };
        let (mut node, follows) = (null_mut(), !previous.is_null() && !self.overlaps);
        // SAFETY: there is one parameter for each of the kernel's, and the driver copies them before it returns.
        unsafe {
            let after = if follows { &raw const previous } else { std::ptr::null() };
            sys::cuGraphAddKernelNode_v2(&mut node, graph, after, follows.into(), &launch).result()?;
            if self.overlaps {
                sys::cuGraphAddDependencies_v2(graph, &previous, &node, &overlap, 1).result()?;
            }
        }
        Ok(node)
    }
}

/// A chain of kernels that launches as one.
pub struct Graph {
    stream: Arc<Stream>,
    graph: Handle<sys::CUgraphExec_st>,
}

impl Graph {
    /// Builds it node by node. Capturing a stream would fail whenever another thread waits for the whole context.
    ///
    /// # Safety
    /// Each address must be that of all the memory that its kernel will use. That memory and the functions must
    /// outlive the graph.
    pub unsafe fn new(stream: &Arc<Stream>, nodes: &[Node]) -> Result<Self, Error> {
        // SAFETY: the description is used only between its creation and its destruction.
        let graph = stream.enter(|_| unsafe {
            let (mut description, mut graph) = (null_mut(), null_mut());
            sys::cuGraphCreate(&mut description, 0).result()?;
            let added = nodes.iter().try_fold(null_mut(), |previous, node| node.add(description, previous));
            let built = added.and_then(|_| sys::cuGraphInstantiateWithFlags(&mut graph, description, 0).result());
            let _ = cu::graph::destroy(description);
            built.map(|()| graph)
        })?;
        Ok(Self { stream: stream.clone(), graph: Handle(graph) })
    }

    pub fn launch(&mut self) -> Result<(), Error> {
        // SAFETY: by the contract of `new`, all that it uses outlives it, and it waits before it drops.
        self.stream.enter(|stream| unsafe { cu::graph::launch(self.graph.0, stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.stream.wait();
        // SAFETY: it was instantiated in `new`.
        let _ = self.stream.enter(|_| unsafe { cu::graph::exec_destroy(self.graph.0) });
    }
}
