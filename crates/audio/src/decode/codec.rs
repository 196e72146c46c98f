//! Chooses a decoder for a track and turns its packets into samples.

use rusty_aac::{AacDecoder, AudioSpecificConfig};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::opus::Opus;
use super::{Block, explain};
use crate::Error;

/// The MPEG-4 object type of plain AAC.
const AAC_LC: u8 = 2;

pub(super) enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(Box<Opus>),
    /// The kinds of AAC that symphonia refuses: surround sound and the high-efficiency and low-delay profiles.
    ExtendedAac(Box<AacDecoder>),
}

impl Codec {
    pub fn new(params: &AudioCodecParameters) -> Result<Self, Error> {
        if params.codec == CODEC_ID_OPUS {
            return Ok(Self::Opus(Box::new(Opus::new(params.extra_data.as_deref().unwrap_or_default())?)));
        }
        let codecs = symphonia::default::get_codecs();
        if codecs.get_audio_decoder(params.codec).is_none() {
            return Err(Error::Unsupported("there is no decoder for its codec".into()));
        }
        match codecs.make_audio_decoder(params, &Default::default()) {
            Ok(decoder) => Ok(Self::Symphonia(decoder)),
            Err(_) if params.codec == CODEC_ID_AAC => Ok(Self::ExtendedAac(Box::new(extended_aac(params)?))),
            Err(error) => Err(explain(error)),
        }
    }

    /// Seconds at the start of the output that the caller must drop. Symphonia's decoders drop their own.
    pub fn delay(&self) -> f64 {
        match self {
            Self::Opus(opus) => opus.delay(),
            _ => 0.0,
        }
    }

    pub fn decode(&mut self, packet: &mut Packet, block: &mut Block) -> Result<(), Error> {
        match self {
            Self::Symphonia(decoder) => {
                if decoder.codec_params().codec == CODEC_ID_MP3 {
                    return decode_mp3(decoder, packet, block);
                }
                decode_with(decoder.as_mut(), packet, block)
            }
            Self::Opus(opus) => {
                opus.decode(&packet.data, block)?;
                let frames = block.frames().saturating_sub(packet.trim_end.get() as usize);
                block.channels.iter_mut().for_each(|channel| channel.truncate(frames));
                Ok(())
            }
            Self::ExtendedAac(decoder) => {
                let audio = decoder.decode(&packet.data, None).map_err(|error| Error::Damaged(error.to_string()))?;
                block.deinterleave(&audio.samples, audio.channels.into(), audio.sample_rate, |sample| sample);
                Ok(())
            }
        }
    }
}

fn decode_with(decoder: &mut dyn AudioDecoder, packet: &Packet, block: &mut Block) -> Result<(), Error> {
    let audio = decoder.decode(packet).map_err(explain)?;
    block.rate = audio.spec().rate();
    audio.copy_to_vecs_planar(&mut block.channels);
    Ok(())
}

/// MP3 files are often joined end to end, and the header then describes only the first.
fn decode_mp3(decoder: &mut Box<dyn AudioDecoder>, packet: &mut Packet, block: &mut Block) -> Result<(), Error> {
    // Symphonia would trim away everything past the stated length.
    packet.trim_end = Duration::ZERO;
    decode_with(decoder.as_mut(), packet, block).or_else(|_| {
        // A decoder refuses any rate or channel count but that of its first packet.
        let codecs = symphonia::default::get_codecs();
        *decoder = codecs.make_audio_decoder(decoder.codec_params(), &Default::default()).map_err(explain)?;
        decode_with(decoder.as_mut(), packet, block)
    })
}

fn extended_aac(params: &AudioCodecParameters) -> Result<AacDecoder, Error> {
    match (&params.extra_data, params.sample_rate, &params.channels) {
        (Some(config), ..) => AacDecoder::with_config_bytes(config).map_err(|e| Error::Unsupported(e.to_string())),
        (None, Some(sample_rate), Some(channels)) => {
            // The field is the channel configuration: the count itself, except that 7 means eight channels.
            let channels = channels.count().min(7) as u16;
            Ok(AacDecoder::with_config(AudioSpecificConfig { object_type: AAC_LC, sample_rate, channels }))
        }
        _ => Err(Error::Unsupported("AAC without a standard channel layout".into())),
    }
}
