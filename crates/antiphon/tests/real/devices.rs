//! Every device of this machine, against the interpreter and the CPU.

use antiphon_graph::{Backend, Call, Input, Interpreter, Plan, Segment, Session, conformance::relative_error};
use antiphon_models::Family;
use antiphon_weights::Checkpoint;

use super::*;

/// The exact path of each instruction set and GPU.
fn backends(plan: &Plan) -> impl Iterator<Item = (String, Box<dyn Backend>)> {
    let exact = antiphon_graph::Precision::F32;
    let sets = antiphon_cpu::InstructionSet::available().into_iter();
    let backends = sets.map(move |set| (set.name().to_string(), set.load(plan, exact, 2).unwrap()));
    #[cfg(feature = "gpu")]
    let backends = {
        use antiphon_gpu::Api;
        let gpus = [Api::Cuda, Api::Vulkan, Api::Metal, Api::Dx12].into_iter().flat_map(antiphon_gpu::find).flatten();
        backends
            .chain(gpus.map(move |gpu| (format!("{} through {:?}", gpu.name, gpu.api), gpu.load(plan, exact).unwrap())))
    };
    backends
}

#[test]
fn encoder_agrees_with_the_interpreter() {
    let _turn = turn();
    for model in models() {
        let folder = Engine::default().inspect(&model.location).unwrap().path;
        let recognizer = Family::of(&folder).unwrap().recognizer(&folder, &Checkpoint::open(&folder).unwrap()).unwrap();
        let (graph, width) = (&recognizer.graph, recognizer.front_end.width());
        // Whisper's encoder takes any number of frames up to its 30 s, and the interpreter is slow.
        let mut features = recognizer.front_end.extractor().rows(&sample()).into_owned();
        features.truncate(if width == 1 { usize::MAX } else { 600 * width });
        let rows = features.len() / width;
        let segments =
            [Segment { slot: 0, position: 0, len: rows / 3 }, Segment { slot: 1, position: 0, len: rows - rows / 3 }];
        let call = Call::new(recognizer.programs.hidden, &segments, Input::Values(&features));
        let expected = Session::new(graph, Box::new(Interpreter::new(graph))).run(&call).unwrap().values[0].clone();
        for (name, backend) in backends(&Plan::new(graph)) {
            let mut session = Session::new(graph, backend);
            session.run(&call).unwrap();
            session.poison().unwrap();
            let error = relative_error(&session.run(&call).unwrap().values[0], &expected);
            println!("{} on {name}: off by {error:.1e}", model.name);
            assert!(error < 1e-3);
        }
    }
}

#[test]
fn every_device_gives_the_transcript_of_the_cpu() {
    let _turn = turn();
    // Whisper's 30 s window takes a software renderer minutes.
    for model in models() {
        let found = Device::ALL
            .into_iter()
            .rev()
            .flat_map(Device::find)
            .filter(|found| !found.software || model.name == "moonshine-tiny");
        let transcripts: Vec<_> = found
            .map(|found| {
                let mut transcriber = Engine::default()
                    .device(found.device)
                    .precision(Precision::F32)
                    .transcriber(&model.location)
                    .unwrap();
                let transcript = transcribe_all(&mut transcriber, [sample()], &TranscribeOptions::default()).remove(0);
                println!("{} on {}: {}", model.name, found.name, transcript.text);
                transcript
            })
            .collect();
        assert!(word_edits(&transcripts[0].text, SAMPLE_TEXT) <= 1);
        assert!(transcripts.iter().all(|transcript| transcript.text == transcripts[0].text));
    }
}
