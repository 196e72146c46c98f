//! From a recording to what a model needs to go on in its voice.

use super::{Speaker, Turn, codec_folder, sample};
use crate::{Audio, DEFAULT_TRANSCRIPTION_MODEL, Error, Timestamps, TranscribeOptions, codec};

/// Far more than can be said in a sample.
const LONGEST_TRANSCRIPT: usize = 4096;

pub(super) struct Encoders {
    codes: codec::Encoder,
    speaker: Option<codec::Speaker>,
}

impl Speaker {
    /// Encodes a recording, to be a [`Voice`](super::Voice) or a turn of [context](super::SpeakOptions::context).
    ///
    /// Silence around the speech is left out. Without a `transcript`, up to 15 s are kept, ending in a pause, and
    /// [`DEFAULT_TRANSCRIPTION_MODEL`] is loaded to write one. With one, the speech may last 30 s.
    pub fn hear(&mut self, recording: Audio, transcript: Option<&str>) -> Result<Turn, Error> {
        let (model, rate) = (&self.models.voice, self.rate());
        if !model.abilities.clones {
            return Err(cannot_clone());
        }
        if transcript.is_some_and(|text| text.len() > LONGEST_TRANSCRIPT || !text.contains(char::is_alphanumeric)) {
            return Err(Error::Options(format!("a transcript must have words, in up to {LONGEST_TRANSCRIPT} bytes")));
        }
        let (mut reader, mut samples) = (recording.open_at(rate)?, Vec::new());
        while samples.len() < sample::MOST_SECONDS * rate as usize
            && let Some(block) = reader.read()?
        {
            samples.extend(block);
        }
        let samples = sample::trim(&samples, rate, transcript.is_some())?;
        let text = transcript.map_or_else(|| self.transcribe(&samples), |text| Ok(text.into()))?;

        // After a failure they are dropped, with whatever they held.
        let mut encoders = self.encoders.take().map_or_else(|| self.load_encoders(), Ok)?;
        let mut codes = Vec::new();
        encoders.codes.push(&samples, &mut codes)?;
        encoders.codes.finish(&mut codes)?;
        let speaker_vector = encoders.speaker.as_mut().map(|speaker| speaker.embed(&samples)).transpose()?;
        self.encoders = Some(encoders);
        Ok(Turn {
            text,
            codes: codes.into(),
            codebooks: model.codebooks,
            speaker_vector: speaker_vector.map(Into::into),
        })
    }

    fn transcribe(&self, samples: &[f32]) -> Result<String, Error> {
        let options = TranscribeOptions { timestamps: Timestamps::Pieces, ..TranscribeOptions::default() };
        let mut transcriber = self.engine.transcriber(DEFAULT_TRANSCRIPTION_MODEL)?;
        let text = transcriber.transcribe(Audio::samples(samples.into(), self.rate()), &options)?.text;
        if text.is_empty() {
            return Err(Error::Audio("no words were heard in it; use clear speech, or give its transcript".into()));
        }
        Ok(text)
    }

    fn load_encoders(&self) -> Result<Encoders, Error> {
        let Self { models, folder, engine, device, .. } = self;
        let checkpoint = engine.checkpoint(&codec_folder(&models.voice, folder))?;
        let load_speaker = |_| codec::Speaker::load(engine, device, folder, &engine.checkpoint(folder)?);
        Ok(Encoders {
            codes: codec::Encoder::load(engine, device, &models.codec, &checkpoint, models.voice.codebooks)?,
            speaker: models.voice.abilities.speaker_vector.map(load_speaker).transpose()?,
        })
    }
}

pub(super) fn cannot_clone() -> Error {
    Error::Options("this model cannot take a voice from a sample; CSM and the Base models of Qwen3-TTS can".into())
}
