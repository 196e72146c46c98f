//! Every way to run a model here.

use std::sync::{Mutex, MutexGuard, PoisonError};

use antiphon_cpu::InstructionSet;
use antiphon_graph::{
    AdapterId, Call, Graph, Input, Interpreter, Outputs, Plan, Precision, ProgramId, Segment, Session,
};
use antiphon_models::LanguageModel;

pub enum Backend {
    Interpreter,
    Cpu(InstructionSet),
    #[cfg(feature = "gpu")]
    Gpu(antiphon_gpu::Gpu),
}

impl Backend {
    /// The backends, and a turn at them: tests that shared the cores or a device would only slow each other.
    pub fn all() -> (Vec<Self>, MutexGuard<'static, ()>) {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = vec![Self::Interpreter];
        all.extend(InstructionSet::available().into_iter().map(Self::Cpu));
        #[cfg(feature = "gpu")]
        {
            use antiphon_gpu::{Api, find};
            let found = [Api::Cuda, Api::Metal, Api::Vulkan, Api::Dx12].map(|api| find(api).unwrap_or_default());
            all.extend(found.into_iter().flatten().map(Self::Gpu));
        }
        let wanted = std::env::var("ANTIPHON_PARITY_BACKEND").unwrap_or_default().to_lowercase();
        all.retain(|backend| backend.name().to_lowercase().contains(&wanted));
        assert!(!all.is_empty(), "no backend is called {wanted}");
        (all, turn)
    }

    pub fn name(&self) -> String {
        match self {
            Self::Interpreter => "interpreter".into(),
            Self::Cpu(set) => format!("CPU {}", set.name()),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => format!("{:?} {}", gpu.api, gpu.name),
        }
    }

    /// Whether it is fast enough for a model of real size.
    pub fn is_fast(&self) -> bool {
        match self {
            Self::Interpreter => false,
            Self::Cpu(set) => set.name() == InstructionSet::best().name(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => !gpu.software,
        }
    }

    pub fn load(&self, model: &LanguageModel, precision: Precision) -> Session {
        self.load_graph(&model.graph, precision)
    }

    pub fn load_graph(&self, graph: &Graph, precision: Precision) -> Session {
        let plan = || Plan::new(graph);
        let backend = match self {
            Self::Interpreter => Box::new(Interpreter::new(graph)),
            Self::Cpu(set) => set.load(&plan(), precision, 2).unwrap(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.load(&plan(), precision).unwrap(),
        };
        Session::new(graph, backend)
    }
}

/// Runs `program` on `(slot, position, tokens)` triples, with scratch memory poisoned.
pub fn run(
    session: &mut Session,
    program: ProgramId,
    adapter: Option<AdapterId>,
    texts: &[(usize, usize, &[u32])],
) -> Outputs {
    let segments: Vec<_> =
        texts.iter().map(|&(slot, position, tokens)| Segment { slot, position, len: tokens.len() }).collect();
    let tokens: Vec<u32> = texts.iter().flat_map(|(_, _, tokens)| *tokens).copied().collect();
    session.poison().unwrap();
    session.run(&Call { adapter, ..Call::new(program, &segments, Input::Tokens(&tokens)) }).unwrap().clone()
}

/// The logits after each of `tokens`.
pub fn all_logits(
    session: &mut Session,
    model: &LanguageModel,
    adapter: Option<AdapterId>,
    tokens: &[u32],
) -> Vec<f32> {
    run(session, model.programs.all_logits, adapter, &[(0, 0, tokens)]).values.remove(0)
}
