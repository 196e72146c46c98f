//! Every instruction set that this processor has, against the interpreter.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use antiphon_cpu::InstructionSet;
use antiphon_graph::{
    Bias, Builder, Call, Input, Interpreter, NormKind, Plan, Precision, Sampling, Segment, Session,
    conformance::{cases, check_failed_loads},
};
use antiphon_weights::{Checkpoint, Tensor};

#[test]
fn every_instruction_set_and_precision_equals_the_interpreter() {
    let check = |set: InstructionSet, seed: u64| {
        for precision in [Precision::F32, Precision::Bf16, Precision::Int8, Precision::Int4] {
            for case in cases(seed) {
                let checked = case.check(precision, |plan| set.load(plan, precision, 1 + seed as usize % 4));
                checked.unwrap_or_else(|fault| panic!("{}: {fault}", set.name()));
            }
        }
    };
    for set in InstructionSet::available() {
        println!("checking {}", set.name());
        std::thread::scope(|scope| (0..6).for_each(|seed| _ = scope.spawn(move || check(set, seed))));
    }
}

#[test]
fn an_eight_bit_head_decides_close_calls_exactly() {
    let (checkpoint, segments) =
        (Checkpoint::random(2), Vec::from_iter((0..600).map(|slot| Segment { slot, position: 0, len: 1 })));
    let builder = Builder::new(&checkpoint);
    let hidden = builder.root().at("norm").norm(builder.input(64).last(), NormKind::Layer, Bias::Yes, 1e-5);
    let program = builder.program("choose", &[builder.root().at("head").linear(hidden, 12, Bias::Yes).choose(&[3])]);
    let (graph, input) = (builder.finish().unwrap(), Tensor::seeded(2, "input", &[600, 64]).to_vec());
    let tokens = |backend| {
        let mut session = Session::new(&graph, backend);
        let outputs = session.run(&Call::new(program, &segments, Input::Values(&input))).unwrap();
        outputs.choices.iter().map(|choice| choice.token).collect::<Vec<_>>()
    };
    let expected = tokens(Box::new(Interpreter::new(&graph)));
    for set in InstructionSet::available() {
        assert_eq!(tokens(set.load(&Plan::new(&graph), Precision::Int8, 2).unwrap()), expected, "{}", set.name());
    }
}

#[test]
#[cfg_attr(windows, ignore = "a mapped file cannot be cut short")]
fn cached_experts_equal_resident_ones_even_after_a_failed_load() {
    let folder = tempfile::tempdir().unwrap();
    check_failed_loads(folder.path(), |plan| InstructionSet::best().load(plan, Precision::Int8, 2).unwrap());
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises carry over.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn warm_calls_do_not_allocate() {
    for case in cases(1) {
        let backend = InstructionSet::best().load(&Plan::new(&case.graph), Precision::Int8, 1).unwrap();
        let mut session = Session::new(&case.graph, backend);
        let (adapter, sampling) =
            (session.attach(&case.adapter).unwrap(), [Sampling { temperature: 1.0, ..Sampling::default() }]);
        let mut allocations_of_a_pass = || {
            let before = ALLOCATIONS.get();
            case.turns.iter().for_each(|turn| _ = turn.run(&mut session, adapter, &sampling).unwrap());
            ALLOCATIONS.get() - before
        };
        assert!(allocations_of_a_pass() > 0);
        assert_eq!(allocations_of_a_pass(), 0, "{}", case.name);
    }
}
