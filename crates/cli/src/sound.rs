//! Where audio goes: a file, standard output or the speakers.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use antiphon::{AudioFormat, AudioWriter, Player, check_writable};
use anyhow::{Context, Result, bail};
use clap::Args;

use crate::{Usage, args::named};

const CANNOT_PLAY: &str = "cannot play the audio, so write it to a file with -o FILE";
/// Any rate shows whether there is a device.
const TRIAL_RATE: u32 = 24_000;

#[derive(Args)]
pub struct OutputArgs {
    /// An audio file, or - for standard output [default: the speakers]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// pcm is 16-bit little-endian mono with no header [default: by the extension of --output, or wav]
    #[arg(short, long, requires = "output", value_parser = named::<AudioFormat>())]
    format: Option<AudioFormat>,
}

pub enum Sound {
    /// With the start of its error messages.
    Written(Box<AudioWriter>, String),
    Played(Player),
}

impl OutputArgs {
    /// Finds what it can before a model is loaded.
    pub fn check(&self) -> Result<()> {
        let Some(path) = &self.output else {
            return Player::open(TRIAL_RATE).and_then(Player::finish).context(CANNOT_PLAY);
        };
        self.format(path)?;
        if !is_stdout(path) {
            check_writable(path).with_context(|| cannot_write(path))?;
        } else if io::stdout().is_terminal() {
            bail!(Usage("a terminal cannot show audio; pipe it to a program, or name a file with -o".into()));
        }
        Ok(())
    }

    /// A file appears only when the sound is finished, so an error or Ctrl-C leaves nothing behind.
    pub fn open(&self, rate: u32) -> Result<Sound> {
        let Some(path) = &self.output else { return Player::open(rate).map(Sound::Played).context(CANNOT_PLAY) };
        let format = self.format(path)?;
        let writer = if is_stdout(path) {
            AudioWriter::pipe(io::stdout(), format, rate)
        } else {
            AudioWriter::create(path, format, rate)
        };
        Ok(Sound::Written(writer.with_context(|| cannot_write(path))?.into(), cannot_write(path)))
    }

    fn format(&self, path: &Path) -> Result<AudioFormat> {
        let plain = path.extension().is_none().then_some(AudioFormat::Wav);
        let unknown = || {
            let name = path.display();
            Usage(format!("{name} names no format; end it in .wav, .flac, .mp3, .opus, .ogg or .pcm, or add --format"))
        };
        Ok(self.format.or(AudioFormat::of_path(path)).or(plain).ok_or_else(unknown)?)
    }
}

impl Sound {
    pub fn write(&mut self, samples: &[f32]) -> Result<()> {
        match self {
            Self::Written(writer, failure) => writer.write(samples).with_context(|| failure.clone()),
            Self::Played(player) => player.write(samples).context(CANNOT_PLAY),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Written(writer, failure) => writer.finish().context(failure),
            Self::Played(player) => player.finish().context(CANNOT_PLAY),
        }
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn cannot_write(path: &Path) -> String {
    if is_stdout(path) { "cannot write to standard output".into() } else { format!("cannot write {}", path.display()) }
}
