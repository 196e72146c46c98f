//! Decodes recordings and cuts them into pieces on background threads, a bounded distance ahead of the model.

use std::{
    borrow::Cow,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel},
    },
    time::Duration,
};

use antiphon_audio::{Piece, SPEECH_RATE, Segmenter, SegmenterSettings};
use antiphon_models::{Extractor, FrontEnd, Recognizer};

use crate::{Audio, Error};

/// Pieces of one recording that may wait for the model.
const PIECES_AHEAD: usize = 2;

/// A piece with its input for the encoder.
pub struct Work {
    pub piece: Piece,
    /// `None` where the samples themselves are the input.
    features: Option<Vec<f32>>,
}

impl Work {
    pub fn new(piece: Piece, extractor: &mut Extractor) -> Self {
        let features = match extractor.rows(piece.samples()) {
            Cow::Owned(features) => Some(features),
            Cow::Borrowed(_) => None,
        };
        Self { piece, features }
    }

    pub fn features(&self) -> &[f32] {
        self.features.as_deref().unwrap_or(self.piece.samples())
    }
}

/// What is known of a recording once it has all been read.
pub struct Ending {
    pub seconds: f64,
    pub warnings: Vec<String>,
}

pub enum Message {
    /// A piece, and the recording's length in seconds if that is known.
    Piece(Work, Option<f64>),
    End(Result<Ending, Error>),
}

/// How recordings are cut.
#[derive(Clone)]
struct Cutter {
    front_end: FrontEnd,
    max_samples: usize,
    /// `None` leaves them whole.
    settings: Option<SegmenterSettings>,
}

impl Cutter {
    /// Returns `None` if nobody listens any more.
    fn cut(&self, audio: Audio, extractor: &mut Extractor, out: &SyncSender<Message>) -> Result<Option<Ending>, Error> {
        let mut reader = audio.open()?;
        let (total, mut samples, mut whole) = (reader.duration_hint(), 0, Vec::new());
        let mut send = |piece: Piece| out.send(Message::Piece(Work::new(piece, extractor), total)).is_ok();
        let mut segmenter = self.settings.map(Segmenter::new);
        loop {
            let block = reader.read()?;
            samples += block.map_or(0, <[f32]>::len) as u64;
            if let Some(segmenter) = &mut segmenter {
                match block {
                    Some(block) => segmenter.push(block),
                    None => segmenter.finish(),
                }
                if !std::iter::from_fn(|| segmenter.pop()).all(&mut send) {
                    return Ok(None);
                }
            } else if samples > self.max_samples as u64 {
                let seconds = self.max_samples / SPEECH_RATE as usize;
                return Err(Error::Audio(format!("it is longer than the {seconds} s that the model can take whole")));
            } else {
                whole.extend_from_slice(block.unwrap_or_default());
            }
            if block.is_none() {
                break;
            }
        }
        let heard = whole.is_empty() || send(Piece::whole(whole));
        Ok(heard
            .then(|| Ending { seconds: samples as f64 / f64::from(SPEECH_RATE), warnings: reader.warnings().into() }))
    }
}

fn segmenter_settings(model: &Recognizer) -> SegmenterSettings {
    let window = model.max_samples as f64 / f64::from(SPEECH_RATE);
    match model.front_end {
        // Every piece costs the whole window, so fill it.
        FrontEnd::LogMel { .. } => {
            SegmenterSettings { max_piece_s: window, target_piece_s: window, join_across_silence: true }
        }
        // Attention costs the square of a piece's length.
        FrontEnd::Waveform { .. } => {
            SegmenterSettings { max_piece_s: window.min(20.0), target_piece_s: 10.0, join_across_silence: false }
        }
    }
}

/// The messages of all recordings, in order. Dropping it stops the readers at their next piece.
pub struct Feed {
    /// A channel for each recording that a reader has begun.
    recordings: Receiver<Receiver<Message>>,
    current: Option<Receiver<Message>>,
}

impl Feed {
    pub fn start(inputs: Vec<Audio>, model: &Recognizer, whole: bool, readers: usize) -> Result<Self, Error> {
        let cutter = Cutter {
            front_end: model.front_end,
            max_samples: model.max_samples,
            settings: (!whole).then(|| segmenter_settings(model)),
        };
        let readers = readers.min(inputs.len());
        let (announce, recordings) = sync_channel(2 * readers);
        let queue = Arc::new(Mutex::new((inputs.into_iter(), announce)));
        for _ in 0..readers {
            let (queue, cutter) = (queue.clone(), cutter.clone());
            // Announcing under the lock keeps the recordings in order.
            let next = move || {
                let (inputs, announce) = &mut *queue.lock().unwrap_or_else(PoisonError::into_inner);
                let (audio, (out, messages)) = (inputs.next()?, sync_channel(PIECES_AHEAD));
                announce.send(messages).ok().map(|()| (audio, out))
            };
            // Never joined, since a reader may be blocked on a pipe that stays open.
            let spawned = std::thread::Builder::new().name("antiphon-audio".into()).spawn(move || {
                let mut extractor = cutter.front_end.extractor();
                while let Some((audio, out)) = next()
                    && let Some(ending) = cutter.cut(audio, &mut extractor, &out).transpose()
                    && out.send(Message::End(ending)).is_ok()
                {}
            });
            spawned.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        }
        Ok(Self { recordings, current: None })
    }

    /// The next message, unless it takes longer than `patience`. There must be a recording that has not ended.
    pub fn next(&mut self, patience: Duration) -> Option<Message> {
        let mut receive = || {
            let current = match &mut self.current {
                Some(current) => current,
                none => none.insert(self.recordings.recv_timeout(patience)?),
            };
            current.recv_timeout(patience)
        };
        let message = match receive() {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => {
                Message::End(Err(Error::Audio("its reader stopped unexpectedly".into())))
            }
        };
        if let Message::End(_) = message {
            self.current = None;
        }
        Some(message)
    }
}
