//! A speech model's depth decoder, one codebook at a time.

use antiphon_graph::{Call, Input, Plan, ProgramId, Segment, Session};
use antiphon_models::DepthModel;

use crate::{Engine, Error, Job};

/// The depth decoder of CSM or Qwen3-TTS with the backbone's head, for use with a backbone or sampler of your own.
/// It loads none of the backbone's layers, and no codec.
///
/// ```no_run
/// # fn backbone(_: &[f32]) -> Vec<f32> { vec![] }
/// # fn sample(_: &[f32], _: &[u32]) -> u32 { 0 }
/// # let mut state = vec![0.0; 2048];
/// let mut depth = antiphon::Engine::default().depth_decoder("csm-1b")?;
/// depth.begin(&state)?;
/// for codebook in 0..depth.codebooks() {
///     depth.push(sample(depth.logits()?, depth.suppressed(codebook)))?;
/// }
/// let codes = depth.finish()?;
/// state = backbone(&depth.compose(&codes)?);
/// # Ok::<(), antiphon::Error>(())
/// ```
pub struct DepthDecoder {
    model: DepthModel,
    session: Session,
    frame: Option<Frame>,
}

struct Frame {
    /// The backbone's state, and then the last code.
    row: Vec<f32>,
    codes: Vec<u32>,
    /// Those of the next code.
    logits: Vec<f32>,
}

impl Engine {
    /// Loads only the depth decoder of a speech model, downloading the model first if need be.
    pub fn depth_decoder(&self, model: &str) -> Result<DepthDecoder, Error> {
        let (device, folder) = self.prepare(model, Job::Speak)?;
        let model = DepthModel::describe(&folder, &self.checkpoint(&folder)?)?;
        let session = Session::new(&model.graph, device.load(&Plan::new(&model.graph), self.precision, self.threads)?);
        Ok(DepthDecoder { model, session, frame: None })
    }
}

fn misuse(cause: impl Into<String>) -> Error {
    Error::Options(cause.into())
}

impl DepthDecoder {
    /// The channels of the backbone's state, and of its input.
    pub fn width(&self) -> usize {
        self.model.width
    }

    /// The codes in a frame.
    pub fn codebooks(&self) -> usize {
        self.model.codebooks.len()
    }

    /// The logits of `codebook` that stand neither for sound nor for its end. A sampler must never choose them.
    pub fn suppressed(&self, codebook: usize) -> &[u32] {
        self.model.codebooks.get(codebook).map_or(&[], |(_, suppressed)| suppressed)
    }

    /// Starts a frame from the backbone's last state, after its final norm. Any unfinished frame is dropped.
    pub fn begin(&mut self, state: &[f32]) -> Result<(), Error> {
        if state.len() != self.width() || !state.iter().all(|value| value.is_finite()) {
            return Err(misuse(format!("the backbone's state must be {} finite values", self.width())));
        }
        self.frame = None;
        let row = [state, &[-1.0]].concat();
        let logits = run(&mut self.session, self.model.programs.steps[0], &row)?;
        self.frame = Some(Frame { row, codes: Vec::new(), logits });
        Ok(())
    }

    /// The logits of the next code, with no ban, penalty or temperature applied.
    pub fn logits(&self) -> Result<&[f32], Error> {
        match &self.frame {
            Some(frame) if frame.codes.len() < self.codebooks() => Ok(&frame.logits),
            Some(_) => Err(misuse("the frame has all its codes; call finish")),
            None => Err(misuse("no frame is under way; call begin")),
        }
    }

    /// Chooses the next code.
    pub fn push(&mut self, code: u32) -> Result<(), Error> {
        let count = self.logits()?.len();
        if code as usize >= count {
            return Err(misuse(format!("the code {code} is not below {count}")));
        }
        // A device that fails loses the frame's cache.
        let mut frame = self.frame.take().expect("there are logits");
        frame.codes.push(code);
        frame.row[self.model.width] = code as f32;
        if let Some(&step) = self.model.programs.steps.get(frame.codes.len()) {
            frame.logits = run(&mut self.session, step, &frame.row)?;
        }
        self.frame = Some(frame);
        Ok(())
    }

    /// Ends a frame that has a code for each codebook, and gives those.
    pub fn finish(&mut self) -> Result<Vec<u32>, Error> {
        let count = self.codebooks();
        let whole = self.frame.take_if(|frame| frame.codes.len() == count);
        whole.map(|frame| frame.codes).ok_or_else(|| misuse(format!("a frame needs begin and {count} codes first")))
    }

    /// The backbone's input for a frame: the sum of its codes' embeddings. Qwen3-TTS adds a text vector to that.
    pub fn compose(&mut self, codes: &[u32]) -> Result<Vec<f32>, Error> {
        let mut pairs = codes.iter().zip(&self.model.codebooks);
        if codes.len() != self.codebooks() || pairs.any(|(&code, (count, _))| code as usize >= *count) {
            return Err(misuse(format!("a frame is {} codes, each within its codebook", self.codebooks())));
        }
        run(&mut self.session, self.model.programs.compose, &Vec::from_iter(codes.iter().map(|&code| code as f32)))
    }
}

fn run(session: &mut Session, program: ProgramId, row: &[f32]) -> Result<Vec<f32>, Error> {
    let segments = [Segment { slot: 0, position: 0, len: 1 }];
    Ok(session.run(&Call::new(program, &segments, Input::Values(row)))?.values[0].clone())
}
