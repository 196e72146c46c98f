//! The GPU backend against the interpreter, on every device that is here, and its kernels compiled for those that
//! are not.

mod calls;
mod large;
mod pool;

use std::env;

use antiphon_gpu::{Api, DryRun, Gpu, find};
use antiphon_graph::{
    Precision, Session,
    conformance::{Case, cases},
};

const PRECISIONS: [Precision; 4] = [Precision::F32, Precision::Bf16, Precision::Int8, Precision::Int4];

/// Says why a test does nothing, or fails where everything should be installed.
fn skip(reason: &str) {
    assert!(env::var_os("ANTIPHON_TEST_NO_SKIP").is_none(), "{reason}");
    // Unlike `eprintln!`, this gets past the test harness.
    std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {reason}\n").as_bytes()).unwrap();
}

fn gpus() -> Vec<Gpu> {
    let vulkan = find(Api::Vulkan).inspect_err(|reason| skip(reason));
    [find(Api::Cuda), vulkan, find(Api::Metal), find(Api::Dx12)].into_iter().flatten().flatten().collect()
}

/// Each precision has seeds of its own, since a seed's kernels take longer to compile than to run.
/// ANTIPHON_TEST_SEEDS asks for more of them.
fn suite(precision: Precision) -> Vec<Case> {
    let count = env::var("ANTIPHON_TEST_SEEDS").map_or(1, |count| count.parse().expect("a number of seeds"));
    let first = PRECISIONS.iter().position(|&listed| listed == precision).unwrap() as u64 + 1;
    (first..).step_by(PRECISIONS.len()).take(count).flat_map(cases).collect()
}

fn check(cases: &[Case], precision: Precision) {
    let mut faults = Vec::new();
    for gpu in gpus() {
        let outcomes = cases.iter().map(|case| case.check(precision, |plan| gpu.load(plan, precision)));
        let before = faults.len();
        faults.extend(outcomes.filter_map(Result::err).map(|fault| format!("{:?} on {}: {fault}", gpu.api, gpu.name)));
        println!(
            "{:?} on {}, {precision:?}: {} of {} cases failed",
            gpu.api,
            gpu.name,
            faults.len() - before,
            cases.len()
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn f32_agrees_with_the_interpreter() {
    check(&suite(Precision::F32), Precision::F32);
}

#[test]
fn bf16_agrees_with_the_interpreter() {
    check(&suite(Precision::Bf16), Precision::Bf16);
}

#[test]
fn int8_agrees_with_the_interpreter() {
    check(&suite(Precision::Int8), Precision::Int8);
}

#[test]
fn int4_agrees_with_the_interpreter() {
    check(&suite(Precision::Int4), Precision::Int4);
}

#[test]
fn large_shapes_agree_with_the_interpreter() {
    for precision in [Precision::F32, Precision::Bf16] {
        check(&large::cases(), precision);
    }
}

#[test]
fn large_language_shapes_agree_with_the_interpreter() {
    for precision in [Precision::F32, Precision::Bf16] {
        check(&large::language_cases(), precision);
    }
}

fn compile(device: &DryRun, cases: &[Case], precision: Precision) {
    for case in cases {
        let mut session = Session::new(&case.graph, device.load(&case.plan(), precision).unwrap());
        let adapter = session.attach(&case.adapter).unwrap();
        for turn in &case.turns {
            turn.run(&mut session, adapter, &[])
                .unwrap_or_else(|error| panic!("{} in {precision:?}: {error}", case.name));
        }
    }
}

fn assert_compiled(device: &DryRun, also: &[&str]) {
    let everywhere = "lookup map prepare moments group_norm gemv gemm store weights attend delta_step convolve scan finish \
                      route group_visits mix_experts survey choose embed pick prefix depthwise pool_rows";
    let compiled = device.compiled();
    for name in everywhere.split(' ').chain(also.iter().copied()) {
        assert!(compiled.contains(&name), "no case needs {name}");
    }
    println!("{} kernels compiled", compiled.len());
}

#[test]
fn kernels_compile_for_cuda() {
    let device = match DryRun::cuda(90, 132) {
        Ok(device) => device,
        Err(reason) => return skip(&reason),
    };
    PRECISIONS.into_iter().for_each(|precision| compile(&device, &suite(precision), precision));
    compile(&device, &large::cases(), Precision::Bf16);
    compile(&device, &large::language_cases(), Precision::Bf16);
    assert_compiled(&device, &["strip", "merge", "flash"]);

    let without_tensor_cores = DryRun::cuda(75, 40).unwrap();
    let decoder: Vec<_> = cases(1).into_iter().filter(|case| case.name.starts_with("decoder")).collect();
    compile(&without_tensor_cores, &decoder, Precision::Bf16);
    assert!(!without_tensor_cores.compiled().contains(&"flash"));
}

#[test]
fn kernels_translate_for_metal_and_directx() {
    let device = DryRun::wgpu(32);
    compile(&device, &suite(Precision::Int8), Precision::Int8);
    assert_compiled(&device, &[]);
}

#[test]
fn a_missing_api_is_explained_in_one_line() {
    let absent = if cfg!(target_vendor = "apple") { Api::Dx12 } else { Api::Metal };
    let reason = find(absent).unwrap_err();
    assert!(reason.contains("operating system") && !reason.contains('\n'), "{reason}");
}
