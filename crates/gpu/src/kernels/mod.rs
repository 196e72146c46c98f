//! The kernels. Each is a `#[cube]` function and a plain-data specification that fixes its shapes and formats at
//! compile time. What changes from call to call comes from the call's [`table`].
//!
//! In CubeCL's words, a *unit* is a thread, a *plane* a warp or subgroup, and a *cube* a block or workgroup. Here a
//! *quad* is four neighbouring channels, an *octet* eight, and a *team* some neighbouring units of one plane.
//!
//! No kernel checks an index against its buffer. Each reads only what its specification and the table describe.
#![allow(
    clippy::collapsible_if,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of,
    clippy::needless_range_loop,
    clippy::too_many_arguments,
    clippy::unnecessary_unwrap,
    reason = "`#[cube]` code is a subset of Rust, with one argument per buffer"
)]

pub mod attend;
pub mod choose;
pub mod cube;
pub mod delta;
pub mod delta_prompt;
pub mod delta_step;
pub mod entries;
pub mod experts;
pub mod flash;
pub mod gemm;
pub mod gemv;
pub mod group_norm;
pub mod heads;
pub mod math;
pub mod packed;
pub mod product;
mod ptx;
pub mod rows;
pub mod source;
pub mod stream;
pub mod strip;
pub mod table;
mod tensor;

use cubecl::prelude::*;

define_size!(pub InputWidth);
define_size!(pub OutputWidth);

type Quad = Vector<f32, Const<4>>;
type Words = Vector<u32, Const<4>>;
type Pair = Vector<u32, Const<2>>;
/// As many activations as the alignment of a kernel's input lets it load at once.
type Inputs = Vector<f32, InputWidth>;
/// As many as it can store at once.
type Outputs = Vector<f32, OutputWidth>;

/// What kernels and their launch sizes may assume of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hardware {
    /// A power of two up to 32: this many neighbouring units always share a plane. One means no plane operations.
    pub plane: usize,
    /// The most units in a cube: a power of two, at least 256.
    pub units: usize,
    /// Shared memory in a cube: at least 16 KB.
    pub shared_bytes: usize,
    /// How many cubes it takes to occupy the device.
    pub cores: usize,
    /// It takes NVIDIA's assembly language.
    pub ptx: bool,
    /// It has NVIDIA's bf16 matrix instructions.
    pub tensor_cores: bool,
    /// A kernel can start before the previous one ends. See [`cube::await_inputs`].
    pub overlap: bool,
}

/// An `f32` that a specification can hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

/// Row r of a value starts at `r * stride + offset` in its buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Strided {
    pub stride: usize,
    pub offset: usize,
}

/// One specialised kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kernel {
    Copy,
    Lookup(entries::Lookup),
    Embed(entries::Embed),
    Pick(entries::Pick),
    Prefix(stream::Prefix),
    Depthwise(stream::Depthwise),
    Pool(stream::Pool),
    Map(rows::Map),
    Prepare(rows::Prepare),
    Moments(group_norm::GroupNorm),
    GroupNorm(group_norm::GroupNorm),
    Gemv(gemv::Gemv),
    Strip(strip::Strip),
    Gemm(gemm::Gemm),
    Store(heads::Store),
    Weights(heads::Weights),
    Attend(attend::Attend),
    Merge(heads::Results),
    Flash(heads::Attention),
    DeltaStep(delta_step::Step),
    Convolve(delta::Layer),
    Scan(delta_prompt::Scan),
    Finish(delta::Layer),
    Route(experts::Route),
    Group(experts::Routes),
    Mix(experts::Mix),
    Survey(choose::Choose),
    Choose(choose::Choose),
}

impl Kernel {
    /// The name of its entry point.
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Lookup(_) => "lookup",
            Self::Embed(_) => "embed",
            Self::Pick(_) => "pick",
            Self::Prefix(_) => "prefix",
            Self::Depthwise(_) => "depthwise",
            Self::Pool(_) => "pool_rows",
            Self::Map(_) => "map",
            Self::Prepare(_) => "prepare",
            Self::Moments(_) => "moments",
            Self::GroupNorm(_) => "group_norm",
            Self::Gemv(_) => "gemv",
            Self::Strip(_) => "strip",
            Self::Gemm(_) => "gemm",
            Self::Store(_) => "store",
            Self::Weights(_) => "weights",
            Self::Attend(_) => "attend",
            Self::Merge(_) => "merge",
            Self::Flash(_) => "flash",
            Self::DeltaStep(_) => "delta_step",
            Self::Convolve(_) => "convolve",
            Self::Scan(_) => "scan",
            Self::Finish(_) => "finish",
            Self::Route(_) => "route",
            Self::Group(_) => "group_visits",
            Self::Mix(_) => "mix_experts",
            Self::Survey(_) => "survey",
            Self::Choose(_) => "choose",
        }
    }

    /// Units in each cube.
    pub fn units(self) -> usize {
        match self {
            Self::Strip(spec) => 32 * spec.planes,
            Self::Gemm(spec) => spec.tile.units,
            Self::Attend(spec) => spec.units(),
            Self::DeltaStep(delta_step::Step { teams, .. }) | Self::Scan(delta_prompt::Scan { teams, .. }) => {
                teams.units
            }
            Self::Route(_) => experts::ROUTE_UNITS,
            Self::Choose(_) => choose::CHOOSE_UNITS,
            _ => cube::UNITS,
        }
    }

    /// It is part of a decoding step, and ends sooner than the next kernel can get ready.
    fn is_brief(self) -> bool {
        use Kernel::*;
        matches!(self, Lookup(_) | Embed(_) | Gemv(_) | Strip(_) | Attend(_) | Merge(_) | DeltaStep(_))
            || matches!(self, Route(_) | Mix(_) | Survey(_) | Depthwise(_))
    }

    /// The kernel in CubeCL's intermediate form.
    pub fn define(self, hardware: Hardware) -> KernelDefinition {
        let cube = CubeDim::new_1d(self.units() as u32);
        let settings = KernelSettings::new(cube.into(), ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name(self.name()));
        let (input, output) = match self {
            Self::Prepare(spec) => (spec.source.vector(), spec.vector()),
            Self::Moments(spec) | Self::GroupNorm(spec) => (spec.vector(), spec.vector()),
            Self::Gemv(gemv::Gemv { product, .. }) | Self::Strip(strip::Strip { product, .. }) => {
                (product.source.vector(), 1)
            }
            Self::Gemm(spec) => (spec.stored().vector(), spec.product.vector()),
            _ => (1, 1),
        };
        builder.scope.register_size::<InputWidth>(input);
        builder.scope.register_size::<OutputWidth>(output);

        macro_rules! expand {
            ($kernel:path; $($buffer:ident),*; $($constant:expr),*) => {{
                $(let mut $buffer = buffer(&mut builder);)*
                if self.is_brief() {
                    cube::admit_next::expand(&builder.scope, hardware);
                }
                $kernel(&builder.scope, $(&mut $buffer,)* $($constant),*)
            }};
        }
        match self {
            Self::Copy => expand!(rows::copy::expand; from, to;),
            Self::Lookup(spec) => expand!(entries::lookup::expand; spans, tokens, entries, sides, out; spec, hardware),
            Self::Embed(spec) => {
                expand!(entries::embed::expand; spans, first, indices, entries, sides, residual, out; spec, hardware);
            }
            Self::Pick(spec) => expand!(entries::pick::expand; spans, x, out; spec, hardware),
            Self::Prefix(spec) => {
                expand!(stream::prefix::expand; spans, parent, slots, x, frequency, gain, history, out; spec, hardware);
            }
            Self::Depthwise(spec) => {
                expand!(stream::depthwise::expand; spans, parent, x, weights, bias, out; spec, hardware);
            }
            Self::Pool(spec) => expand!(stream::pool::expand; spans, x, scores, out; spec, hardware),
            Self::Map(spec) => expand!(rows::map::expand; spans, first, frequency, gain, second, out; spec, hardware),
            Self::Prepare(spec) => expand!(rows::prepare::expand; spans, parent, x, gain, shift, out; spec, hardware),
            Self::Moments(spec) => expand!(group_norm::moments::expand; spans, x, out; spec, hardware),
            Self::GroupNorm(spec) => {
                expand!(group_norm::normalise::expand; spans, x, moments, gain, shift, out; spec, hardware);
            }
            Self::Gemv(spec) => expand!(
                gemv::gemv::expand;
                spans, parent, x, gain, shift, routes, homes, weights, sides, bias, addend, residual, out;
                spec, hardware
            ),
            Self::Strip(spec) => expand!(
                strip::strip::expand;
                spans, parent, x, gain, shift, weights, sides, bias, addend, residual, out;
                spec, hardware
            ),
            Self::Gemm(spec) => expand!(
                gemm::gemm::expand;
                spans, parent, x, groups, order, homes, weights, sides, bias, addend, residual, out;
                spec, hardware
            ),
            Self::Store(spec) => expand!(heads::store::expand; spans, places, turns, gain, k, v, cache; spec, hardware),
            Self::Weights(spec) => expand!(heads::weights::expand; spans, places, head, q, cache, out; spec, hardware),
            Self::Attend(spec) => expand!(
                attend::attend::expand; spans, places, turns, q_gain, q, gates, k_gain, k, v, cache, out; spec, hardware
            ),
            Self::Merge(spec) => expand!(attend::merge::expand; spans, parts, gates, out; spec, hardware),
            Self::Flash(spec) => {
                expand!(flash::flash::expand; spans, places, turns, gain, q, gates, cache, out; spec, hardware);
            }
            Self::DeltaStep(spec) => expand!(
                delta_step::step::expand;
                spans, places, mixed, decays, strengths, taps, rates, biases, history, gates, gain, matrices, out;
                spec, hardware
            ),
            Self::Convolve(spec) => expand!(
                delta_prompt::convolve::expand;
                spans, places, mixed, decays, strengths, taps, rates, biases, history, records;
                spec, hardware
            ),
            Self::Scan(spec) => {
                expand!(delta_prompt::scan::expand; spans, places, records, matrices, out; spec, hardware)
            }
            Self::Finish(spec) => {
                expand!(delta_prompt::finish::expand; spans, places, mixed, history, gates, gain, out; spec, hardware);
            }
            Self::Route(spec) => expand!(experts::route::expand; spans, logits, out; spec, hardware),
            Self::Group(spec) => expand!(experts::group::expand; visits, routes, groups, order; spec, hardware),
            Self::Mix(spec) => {
                expand!(experts::mix::expand; spans, routed, routes, shared, gate, residual, out; spec, hardware);
            }
            Self::Survey(spec) => expand!(
                choose::survey::expand;
                settings, turn, changes, masks, allowed, logits, adjusted, summaries;
                spec, hardware
            ),
            Self::Choose(spec) => expand!(
                choose::choose::expand; settings, turn, adjusted, summaries, candidates, choices, out; spec, hardware
            ),
        }
        builder.build()
    }
}

/// Declares a kernel's next buffer.
fn buffer<T: CubePrimitive>(builder: &mut KernelBuilder) -> NativeExpand<[T]> {
    <[T] as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder)
}
