//! Bytes to blocks of samples: symphonia finds the packets, a [`Codec`] decodes them, and damage is stepped over.

mod block;
mod codec;
mod mp4;
mod opus;
mod source;
mod timeline;
mod wav;

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use symphonia::core::codecs::CodecParameters;
use symphonia::core::errors::Error as FormatError;
use symphonia::core::formats::well_known::{
    FORMAT_ID_ADTS, FORMAT_ID_ISOMP4, FORMAT_ID_MKV, FORMAT_ID_MP1, FORMAT_ID_MP2, FORMAT_ID_MP3, FORMAT_ID_OGG,
};
use symphonia::core::formats::{FormatReader, TrackFlags, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::TimeBase;

pub(crate) use self::block::Block;
use self::codec::Codec;
pub(crate) use self::source::Source;
use self::timeline::Timeline;
use crate::Error;
use crate::resample::check_rate;
use crate::warnings::{Damage, Warnings};

/// Demuxer errors in a row after which the rest of the file counts as unreadable.
const DEMUX_ATTEMPTS: usize = 64;
/// Seconds by which audio may fall short of its stated length, since headers differ on counting delay and padding.
const LENGTH_SLACK_S: f64 = 0.2;

pub(crate) struct Decoder {
    format: Box<dyn FormatReader>,
    track: Track,
    /// The last decoded block, which waits in `held` while the silence before it is handed out.
    held: Block,
    is_holding: bool,
    /// The length of the last good packet, which stands in for that of a damaged one.
    packet_frames: usize,
    /// Why nothing has been decoded so far, if something went wrong.
    first_failure: Option<Error>,
}

/// The audio track being read. A chained Ogg file has several in turn.
struct Track {
    id: u32,
    codec: Codec,
    /// Seconds in a unit of the packets' timestamps.
    tick: f64,
    timeline: Timeline,
    duration: Option<f64>,
    /// Whether `duration` is this track's stated length, rather than an estimate or that of the longest track.
    duration_is_exact: bool,
}

impl Decoder {
    pub fn new(source: Source) -> Result<Self, Error> {
        contain_panic(|| {
            let stream = MediaSourceStream::new(source.bytes, Default::default());
            let probe = symphonia::default::get_probe();
            let format = match probe.probe(&Default::default(), stream, Default::default(), Default::default()) {
                Err(FormatError::Unsupported(why)) if why.contains("(probe)") => return Err(Error::UnknownFormat),
                result => result.map_err(explain)?,
            };
            let mut track = Track::choose(format.as_ref(), &source.mp4_starts)?;
            if source.wav_duration.is_some() {
                (track.duration, track.duration_is_exact) = (source.wav_duration, true);
            }
            Ok(Self { format, track, held: Block::default(), is_holding: false, packet_frames: 0, first_failure: None })
        })
    }

    pub fn duration_hint(&self) -> Option<f64> {
        self.track.duration
    }

    /// Fills `block` with at least one channel; false at the end.
    pub fn next(&mut self, block: &mut Block, warnings: &mut Warnings) -> Result<bool, Error> {
        while !self.is_holding {
            let Some(packet) = self.next_packet(warnings)? else {
                return self.first_failure.take().filter(|_| self.packet_frames == 0).map_or(Ok(false), Err);
            };
            self.decode(packet, warnings);
        }
        match self.track.timeline.take_silence(self.held.rate) {
            0 => {
                std::mem::swap(block, &mut self.held);
                // The shape is kept for the silence that replaces a damaged packet.
                self.held.rate = block.rate;
                self.held.channels.resize_with(block.channels.len(), Vec::new);
                self.is_holding = false;
            }
            frames => {
                block.rate = self.held.rate;
                block.channels.resize_with(self.held.channels.len(), Vec::new);
                block.silence(frames);
            }
        }
        Ok(true)
    }

    fn decode(&mut self, mut packet: Packet, warnings: &mut Warnings) {
        let rate = self.held.rate;
        let decoded = contain_panic(|| self.track.codec.decode(&mut packet, &mut self.held));
        match decoded.and_then(|()| check_rate(self.held.rate)) {
            Ok(()) if self.held.frames() == 0 => return,
            Ok(()) => self.packet_frames = self.held.frames(),
            Err(error) => {
                self.note_failure(error, warnings);
                self.held.rate = rate;
                self.held.silence(self.packet_frames);
            }
        }
        self.is_holding = self.held.frames() > 0;
        if self.is_holding {
            self.track.timeline.place(packet.pts.get() as f64 * self.track.tick, &mut self.held, warnings);
        }
    }

    fn next_packet(&mut self, warnings: &mut Warnings) -> Result<Option<Packet>, Error> {
        let mut failures = 0;
        let ends_cleanly = loop {
            match contain_panic(|| Ok(self.format.next_packet())) {
                Ok(Ok(Some(packet))) if packet.track_id == self.track.id => return Ok(Some(packet)),
                Ok(Ok(Some(_))) => {}
                Ok(Ok(None)) => break true,
                Ok(Err(FormatError::ResetRequired)) => {
                    self.track = contain_panic(|| Track::choose(self.format.as_ref(), &[]))?;
                }
                Ok(Err(FormatError::IoError(error))) if error.kind() == ErrorKind::UnexpectedEof => break false,
                Ok(Err(error)) if failures < DEMUX_ATTEMPTS => match explain(error) {
                    error @ Error::Io(_) => return Err(error),
                    error => {
                        failures += 1;
                        self.note_failure(error, warnings);
                    }
                },
                Ok(Err(_)) | Err(_) => {
                    self.note_cut_short("the rest cannot be read", warnings);
                    return Ok(None);
                }
            }
        };
        self.check_length(ends_cleanly, warnings);
        Ok(None)
    }

    fn check_length(&mut self, ends_cleanly: bool, warnings: &mut Warnings) {
        let container = self.format.format_info().format;
        if let Some(duration) = self.track.duration
            && (self.track.duration_is_exact || !ends_cleanly && container == FORMAT_ID_MKV)
            && self.track.timeline.elapsed() + LENGTH_SLACK_S < duration
        {
            self.note_cut_short(&format!("its header promises {duration:.1} s"), warnings);
        } else if !ends_cleanly && [FORMAT_ID_ISOMP4, FORMAT_ID_OGG].contains(&container) {
            // The other containers may simply stop when they are written to a pipe.
            self.note_cut_short("the end of the file is missing", warnings);
        }
    }

    fn note_cut_short(&mut self, reason: &str, warnings: &mut Warnings) {
        let at = self.track.timeline.elapsed();
        warnings.note(Damage::CutShort, || format!("the audio is cut short at {at:.1} s: {reason}"));
        self.first_failure.get_or_insert_with(|| Error::Damaged(format!("it holds no audio: {reason}")));
    }

    fn note_failure(&mut self, error: Error, warnings: &mut Warnings) {
        let at = self.track.timeline.elapsed();
        warnings.note(Damage::BadPackets, || format!("damaged packets were skipped, the first at {at:.1} s"));
        self.first_failure.get_or_insert(error);
    }
}

impl Track {
    /// The first audio track that can be decoded, starting with those that the file marks as default.
    fn choose(format: &dyn FormatReader, mp4_starts: &[mp4::TrackStart]) -> Result<Self, Error> {
        let mut tracks: Vec<_> = format.tracks().iter().collect();
        tracks.sort_by_key(|track| !track.flags.contains(TrackFlags::DEFAULT));
        let mut first_error = None;
        for track in tracks.into_iter().filter(|track| track.track_type() == Some(TrackType::Audio)) {
            let Some(CodecParameters::Audio(params)) = &track.codec_params else { continue };
            let codec = match params.sample_rate.map_or(Ok(()), check_rate).and_then(|()| Codec::new(params)) {
                Ok(codec) => codec,
                Err(error) => {
                    first_error.get_or_insert(error);
                    continue;
                }
            };
            let container = format.format_info().format;
            let edit = mp4_starts.iter().find(|start| start.track_id == track.id);
            let start = edit.map_or(-codec.delay(), |edit| edit.seconds);
            // Matroska's tracks share one clock. Other streams may be cut from longer ones and start anywhere.
            let origin = (container == FORMAT_ID_MKV).then_some(start);
            let tick = seconds_per_tick(track.time_base);
            let media = format.media_info();
            let own = track.duration.map(|duration| duration.get() as f64 * tick);
            let whole = media.duration.map(|duration| duration.get() as f64 * seconds_per_tick(media.time_base));
            // Bare MPEG streams state no length, unless an encoder's tag gives it along with the delay.
            let is_bare = [FORMAT_ID_ADTS, FORMAT_ID_MP1, FORMAT_ID_MP2, FORMAT_ID_MP3].contains(&container);
            return Ok(Self {
                id: track.id,
                codec,
                tick,
                timeline: Timeline::new(start, origin),
                duration: own.or(whole).filter(|&seconds| seconds > 0.0),
                duration_is_exact: own.is_some() && (!is_bare || track.delay.is_some()),
            });
        }
        Err(first_error.unwrap_or(Error::NoAudioTrack))
    }
}

fn seconds_per_tick(base: Option<TimeBase>) -> f64 {
    base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()))
}

fn explain(error: FormatError) -> Error {
    match error {
        // Symphonia also reports reading past the end of a packet as an I/O error, of kind `Other`.
        FormatError::IoError(error) if error.kind() == ErrorKind::Other && error.raw_os_error().is_none() => {
            Error::Damaged(error.to_string())
        }
        FormatError::IoError(error) => error.into(),
        FormatError::Unsupported(what) => Error::Unsupported(what.into()),
        FormatError::DecodeError(what) | FormatError::LimitError(what) => Error::Damaged(what.into()),
        other => Error::Damaged(other.to_string()),
    }
}

/// The demuxers and decoders are other people's parsers fed with arbitrary bytes: one bad file must not end the
/// process.
fn contain_panic<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::Damaged("its data broke the decoder".into())))
}
