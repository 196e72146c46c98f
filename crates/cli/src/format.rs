//! Transcripts as text, JSON and subtitles.

use std::path::Path;

use antiphon::Transcript;
use clap::ValueEnum;
use serde::Serialize;

/// The longest subtitle line that is not broken, in characters.
const LINE_CHARACTERS: usize = 42;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// The transcript alone, a line for each recording
    #[value(alias = "txt")]
    Text,
    /// An object with times, or an array of them for several recordings or a folder
    Json,
    /// One such object per line
    Jsonl,
    /// SubRip subtitles
    Srt,
    /// WebVTT subtitles
    Vtt,
}

#[derive(Serialize)]
struct Record<'a> {
    file: &'a str,
    #[serde(flatten)]
    transcript: &'a Transcript,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Text => "txt",
            Self::Json => "json",
            Self::Jsonl => "jsonl",
            Self::Srt => "srt",
            Self::Vtt => "vtt",
        }
    }

    pub fn of_path(path: &Path) -> Option<Self> {
        Self::from_str(path.extension()?.to_str()?, true).ok()
    }

    /// One recording's result, ending in a line break unless it is empty.
    pub fn render(self, file: &Path, transcript: &Transcript) -> serde_json::Result<String> {
        let record = Record { file: &file.to_string_lossy(), transcript };
        let cues = transcript.segments.iter().zip(1..).map(|(segment, number)| {
            // Players drop a cue of no length.
            let [start, end] = [segment.start, segment.end.max(segment.start + 0.001)].map(|time| self.clock(time));
            let heading = if self == Self::Srt { format!("{number}\n") } else { String::new() };
            format!("{heading}{start} --> {end}\n{}\n\n", self.escape(&break_line(&segment.text)))
        });
        Ok(match self {
            Self::Text => format!("{}\n", transcript.text),
            Self::Json => serde_json::to_string_pretty(&record)? + "\n",
            Self::Jsonl => serde_json::to_string(&record)? + "\n",
            Self::Srt => cues.collect(),
            Self::Vtt => std::iter::once("WEBVTT\n\n".into()).chain(cues).collect(),
        })
    }

    fn clock(self, seconds: f64) -> String {
        let (ms, mark) = ((seconds * 1000.0).round() as u64, if self == Self::Srt { ',' } else { '.' });
        format!("{:02}:{:02}:{:02}{mark}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
    }

    /// Keeps spoken text from being read as markup or as a time line.
    fn escape(self, text: &str) -> String {
        match self {
            Self::Vtt => text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            // SubRip has no escapes, but an invisible word joiner keeps a player from seeing a tag or an arrow.
            _ => text
                .replace('<', "<\u{2060}")
                .replace('{', "{\u{2060}")
                .replace('\\', "\\\u{2060}")
                .replace("-->", "--\u{2060}>"),
        }
    }
}

/// Breaks a long line at the space nearest its middle.
fn break_line(text: &str) -> String {
    let middle = text.match_indices(' ').map(|(at, _)| at).min_by_key(|at| at.abs_diff(text.len() / 2));
    match middle.filter(|_| text.chars().count() > LINE_CHARACTERS) {
        Some(at) => format!("{}\n{}", &text[..at], &text[at + 1..]),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_carry_into_hours() {
        assert_eq!(Format::Srt.clock(3599.9996), "01:00:00,000");
        assert_eq!(Format::Vtt.clock(360_061.25), "100:01:01.250");
    }

    #[test]
    fn spoken_markup_stays_text() {
        assert_eq!(Format::Vtt.escape("<b>R&D --> x"), "&lt;b&gt;R&amp;D --&gt; x");
        let spoken = "<i>{\\an8} a --> b";
        let escaped = Format::Srt.escape(spoken);
        assert!(["<i>", "{\\", "-->"].iter().all(|markup| !escaped.contains(markup)));
        assert_eq!(escaped.replace('\u{2060}', ""), spoken);
    }

    #[test]
    fn only_long_lines_break() {
        assert_eq!(break_line("a short line"), "a short line");
        assert_eq!(
            break_line("the quick brown fox jumps over the lazy sleeping dog"),
            "the quick brown fox jumps\nover the lazy sleeping dog"
        );
    }
}
