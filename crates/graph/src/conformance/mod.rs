//! Seeded checks that a backend equals the interpreter, shared by the tests of every backend.
//!
//! Each [`Case`] is a small graph with random, awkward sizes and a script of calls: uneven batches, state carried
//! between calls, rewinds and reused slots. Scratch memory is poisoned before every call.

mod failed_loads;
mod generation;
mod language;
mod script;
mod speech;

use antiphon_weights::Checkpoint;
use fastrand::Rng;

pub use self::failed_loads::check_failed_loads;
use self::script::{Script, VOCABULARY, suppressed};
use crate::{
    Adapter, AdapterId, Adjustment, Backend, Builder, Call, Error, Graph, Input, Interpreter, Outputs, Plan, Precision,
    ProgramId, Sampling, Segment, Session, Snapshot, interpreter::choose,
};

/// ‖found − expected‖ / ‖expected‖, or infinity if that is not a number.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let difference: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let error = (difference / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
    if error.is_nan() || found.len() != expected.len() { f64::INFINITY } else { error }
}

/// The relative error that rounding to `precision` can explain in a case.
pub fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::Bf16 => 0.02,
        Precision::Int8 => 0.05,
        Precision::Int4 => 0.4,
    }
}

/// One call of a case, with its input.
pub struct Turn {
    /// What to run.
    pub program: ProgramId,
    /// The streams.
    pub segments: Vec<Segment>,
    /// Their rows, if the program takes values.
    pub values: Vec<f32>,
    /// Their rows, if it takes tokens.
    pub tokens: Vec<u32>,
    /// Whether it uses the case's adapter.
    pub adapted: bool,
    /// What happens to the slot of its first segment beforehand.
    pub snapshot: Option<Snapshot>,
}

impl Turn {
    /// A plain call that has no input yet.
    pub fn new(program: ProgramId, segments: Vec<Segment>) -> Self {
        Self { program, segments, values: Vec::new(), tokens: Vec::new(), adapted: false, snapshot: None }
    }

    /// Makes the call in `session`, where the case's adapter is `adapter`.
    pub fn run<'s>(
        &self,
        session: &'s mut Session,
        adapter: AdapterId,
        sampling: &[Sampling],
    ) -> Result<&'s Outputs, Error> {
        let Segment { slot, position, .. } = self.segments[0];
        match self.snapshot {
            Some(Snapshot::Save) => session.save(slot)?,
            Some(Snapshot::Restore) => assert_eq!(session.rewind(slot, position + 1)?, position),
            None => {}
        }
        session.run(&Call { sampling, adapter: self.adapted.then_some(adapter), ..self.call() })
    }

    /// The call alone, without an adapter.
    pub fn call(&self) -> Call<'_> {
        let input = if self.values.is_empty() { Input::Tokens(&self.tokens) } else { Input::Values(&self.values) };
        Call::new(self.program, &self.segments, input)
    }
}

/// A graph and the calls to make of it.
pub struct Case {
    /// What it exercises, and its seed.
    pub name: String,
    /// The model.
    pub graph: Graph,
    /// The calls, in order.
    pub turns: Vec<Turn>,
    /// For the calls that use one. It may be empty.
    pub adapter: Adapter,
    /// See [`Plan::expert_slots`].
    pub expert_slots: Option<usize>,
}

/// One case of each kind, with sizes drawn from `seed`.
pub fn cases(seed: u64) -> Vec<Case> {
    type Kind = (&'static str, fn(&Builder, &mut Script));
    let kinds: [Kind; 15] = [
        ("products", speech::products),
        ("convolutions", speech::convolutions),
        ("unfused ops", speech::unfused),
        ("encoder attention", speech::encoder_attention),
        ("decoder", speech::decoder),
        ("coded weights", language::coded_weights),
        ("gated attention", language::gated_attention),
        ("delta net", language::delta_net),
        ("experts", language::experts),
        ("cached experts", language::cached_experts),
        ("sampling", language::sampling),
        ("codec", generation::codec),
        ("quantiser", generation::quantiser),
        ("pooling", generation::pooling),
        ("frames", generation::frames),
    ];
    let build = |(name, describe): Kind| {
        let checkpoint = Checkpoint::random(seed);
        let builder = Builder::new(&checkpoint);
        let mut script =
            Script { rng: Rng::with_seed(seed), turns: Vec::new(), adapter: Adapter::default(), expert_slots: None };
        describe(&builder, &mut script);
        let Script { turns, adapter, expert_slots, .. } = script;
        let graph = builder.finish().expect("a random checkpoint has every tensor");
        Case { name: format!("{name}, seed {seed}"), graph, turns, adapter, expert_slots }
    };
    kinds.into_iter().map(build).collect()
}

impl Case {
    /// What a fast backend loads.
    pub fn plan(&self) -> Plan {
        Plan { expert_slots: self.expert_slots, ..Plan::new(&self.graph) }
    }

    /// Runs the case on the backend that `load` makes, and describes the first departure from the interpreter.
    pub fn check(
        &self,
        precision: Precision,
        load: impl FnOnce(&Plan) -> Result<Box<dyn Backend>, Error>,
    ) -> Result<(), String> {
        let describe = |error: Error| format!("{}: {error}", self.name);
        let mut reference = Session::new(&self.graph, Box::new(Interpreter::new(&self.graph)));
        let mut session = Session::new(&self.graph, load(&self.plan()).map_err(describe)?);
        let [reference_adapter, adapter] = [&mut reference, &mut session].map(|session| {
            // Nothing of a dropped adapter may linger, and numbers need not start at zero.
            let dropped = session.attach(&Adapter::default())?;
            session.detach(dropped);
            session.attach(&self.adapter)
        });
        let (reference_adapter, adapter) = (reference_adapter.map_err(describe)?, adapter.map_err(describe)?);
        for (number, turn) in self.turns.iter().enumerate() {
            let program = &self.graph.programs[turn.program.0];
            let mut expected = turn.run(&mut reference, reference_adapter, &[]).map_err(describe)?;
            let mut rng = Rng::with_seed(number as u64);
            let favourites =
                expected.choices.chunks(program.draws.len().max(1)).flat_map(|choices| &choices[..program.settings]);
            let lists: Vec<_> = favourites.map(|favourite| Lists::new(&mut rng, favourite.token)).collect();
            let mut sampling: Vec<_> = lists.iter().map(|lists| lists.sampling(&mut rng)).collect();
            // Later draws build on earlier ones, so where rounding could change one, each is left one token.
            for (sampling, lists) in
                sampling.iter_mut().zip(&lists).filter(|_| program.draws.len() > 1 && precision != Precision::F32)
            {
                *sampling = Sampling { banned: [None; 2], allowed: Some(&lists.only_favourite), ..*sampling };
            }
            if program.draws.len() > 1 {
                expected = turn.run(&mut reference, reference_adapter, &sampling).map_err(describe)?;
            }
            session.poison().map_err(describe)?;
            let found = turn.run(&mut session, adapter, &sampling).map_err(describe)?;
            compare(found, expected, &turn.segments, &sampling, precision).map_err(|fault| {
                format!("{} in {precision:?}, call {number} {:?}: {fault}", self.name, turn.segments)
            })?;
        }
        match (self.expert_slots, session.expert_counts()) {
            (Some(slots), counts) if !counts.is_some_and(|counts| counts.hits > 0 && counts.misses > slots as u64) => {
                Err(format!("{}: {slots} slots cannot explain {counts:?}", self.name))
            }
            _ => Ok(()),
        }
    }
}

/// What one segment's settings borrow. They touch its favourite token, so that they matter.
struct Lists {
    favourite: u32,
    allowed: Vec<u32>,
    only_favourite: Vec<u32>,
    adjustments: Vec<Adjustment>,
}

impl Lists {
    fn new(rng: &mut Rng, favourite: u32) -> Self {
        let tokens = Vec::from_iter((0..VOCABULARY as u32).filter(|&token| token == favourite || rng.u8(..3) == 0));
        let adjust = |token| Adjustment { token, divisor: 0.5 + rng.f32(), term: rng.f32() * 2.0 - 1.5 };
        let adjustments = tokens.into_iter().map(adjust).collect();
        // Sometimes fewer tokens are allowed than top-k would keep.
        let draws = if rng.bool() { 1 } else { 6 };
        let word = |_| (0..draws).fold(u32::MAX, |word, _| word & rng.u32(..));
        let only_favourite =
            (0..VOCABULARY.div_ceil(32) as u32).map(|at| u32::from(at == favourite / 32) << (favourite % 32)).collect();
        Self { favourite, only_favourite, allowed: (0..VOCABULARY.div_ceil(32)).map(word).collect(), adjustments }
    }

    fn sampling(&self, rng: &mut Rng) -> Sampling<'_> {
        Sampling {
            banned: [None, rng.bool().then_some(self.favourite)],
            allowed: (rng.u8(..4) == 0).then_some(&self.allowed),
            adjustments: if rng.u8(..3) == 0 { &self.adjustments } else { &[] },
            temperature: [0.0, 0.0, 0.3, 1.0, 1.7][rng.usize(..5)],
            top_k: [0, 0, 1, 3, 20, 250, 5000][rng.usize(..7)],
            top_p: [1.0, 1.0, 0.0, 0.2, 0.8][rng.usize(..5)],
            min_p: [0.0, 0.0, 0.05, 0.5][rng.usize(..4)],
            seed: rng.u64(..),
        }
    }
}

fn compare(
    found: &Outputs,
    expected: &Outputs,
    segments: &[Segment],
    sampling: &[Sampling],
    precision: Precision,
) -> Result<(), String> {
    for (at, (found, expected)) in found.values.iter().zip(&expected.values).enumerate() {
        let error = relative_error(found, expected);
        if error > tolerance(precision) {
            return Err(format!("output {at} is off by {error:.1e}"));
        }
    }
    let (draws, settings) = (found.choices.len() / segments.len(), sampling.len() / segments.len());
    for (number, choice) in found.choices.iter().enumerate() {
        // The first draws have settings of their own, and the rest share the last.
        let (at, draw) = (number / draws, number % draws);
        let sampling = &sampling[at * settings + draw.min(settings - 1)];
        // Rounding may pick another token, so the choice is judged on the backend's own logits, its first outputs.
        let position = segments[at].position + segments[at].len - 1;
        let choose = |outputs: &Outputs| {
            choose(&outputs.values[draw][at * VOCABULARY..][..VOCABULARY], &suppressed(), sampling, position, draw)
        };
        let wanted = choose(found);
        let agrees = choice.token == wanted.token && (choice.log_probability - wanted.log_probability).abs() < 1e-3;
        if !agrees || (precision == Precision::F32 && choice.token != choose(expected).token) {
            let settings = Sampling {
                allowed: sampling.allowed.map(|_| &[][..]),
                adjustments: sampling.adjustments.get(..1).unwrap_or_default(),
                ..*sampling
            };
            return Err(format!("segment {at} chose {choice:?}, not {wanted:?}, with {settings:?}"));
        }
    }
    Ok(())
}
