//! The prompts of Qwen3-TTS. Every row has a text token, and after the opening ones also a code or a frame.

use std::collections::{BTreeMap, VecDeque};

use serde_json::Value;

use crate::{
    Error,
    settings::Settings,
    voice::{
        TextLayout, Tokenize, VoiceModel, VoiceRequest, id_below,
        utterance::{End, Rows, Sequel},
    },
};

/// Of the released voices, one whose own language is English.
const DEFAULT_SPEAKER: &str = "ryan";
const FEWEST_FRAMES: usize = 2;

/// The marks of one lane: text or codes.
struct Marks {
    padding: u32,
    begin: u32,
}

pub struct Prompter {
    pub end_code: u32,
    end_token: u32,
    text: Marks,
    codes: Marks,
    /// The tokens that start and end a chat message.
    message: [u32; 2],
    assistant: u32,
    /// The first code when a language is named, and when none is.
    think: [u32; 2],
    /// The codes around the language.
    thought: [u32; 2],
    languages: BTreeMap<String, u32>,
    speakers: BTreeMap<String, u32>,
    /// The dialects of those speakers who have one.
    dialects: BTreeMap<String, u32>,
}

/// The code of `name`, in any case.
fn find(kind: &str, name: &str, codes: &BTreeMap<String, u32>) -> Result<u32, String> {
    codes.get(&name.to_lowercase()).copied().ok_or_else(|| {
        let known = if codes.is_empty() { "none".into() } else { Vec::from_iter(codes.keys().cloned()).join(", ") };
        format!("this model has no {kind} called {name:?}; it has {known}")
    })
}

impl Prompter {
    pub fn read(config: &Settings, talker: &Settings, tokens: usize, codes: usize) -> Result<Self, Error> {
        let (token, code) = (|key| id_below(config, key, tokens), |key| id_below(talker, key, codes));
        let named = |key| -> Result<BTreeMap<String, u32>, Error> {
            let names: BTreeMap<String, u32> = talker.get(key)?.unwrap_or_default();
            if names.values().any(|&code| code as usize >= codes) {
                return Err(talker.error(format!("{key} has a code that is not below {codes}")));
            }
            Ok(names.into_iter().map(|(name, code)| (name.to_lowercase(), code)).collect())
        };
        let languages = named("codec_language_id")?;
        let mut dialects = BTreeMap::new();
        for (speaker, dialect) in talker.get::<BTreeMap<String, Value>>("spk_is_dialect")?.unwrap_or_default() {
            if let Some(dialect) = dialect.as_str() {
                let code = find("dialect", dialect, &languages).map_err(|cause| talker.error(cause))?;
                dialects.insert(speaker.to_lowercase(), code);
            }
        }
        Ok(Self {
            end_code: code("codec_eos_token_id")?,
            end_token: token("tts_eos_token_id")?,
            text: Marks { padding: token("tts_pad_token_id")?, begin: token("tts_bos_token_id")? },
            codes: Marks { padding: code("codec_pad_id")?, begin: code("codec_bos_id")? },
            message: [token("im_start_token_id")?, token("im_end_token_id")?],
            assistant: token("assistant_token_id")?,
            think: [code("codec_think_id")?, code("codec_nothink_id")?],
            thought: [code("codec_think_bos_id")?, code("codec_think_eos_id")?],
            speakers: named("spk_id")?,
            languages,
            dialects,
        })
    }

    pub fn speakers(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.speakers.keys().cloned());
        names.sort_by_key(|name| name != DEFAULT_SPEAKER);
        names
    }

    pub fn languages(&self) -> Vec<String> {
        self.languages.keys().cloned().collect()
    }

    pub(in crate::voice) fn write(
        &self,
        model: &VoiceModel,
        request: &VoiceRequest,
        tokenize: Tokenize,
        rows: &mut Rows,
    ) -> Result<Sequel, String> {
        let ([start, end], newline) = (self.message, tokenize("\n")?);
        let mut opening = Vec::new();
        if let Some(instruction) = request.instruction.map(str::trim).filter(|text| !text.is_empty()) {
            opening = [&[start], &tokenize(&format!("user\n{instruction}"))?[..], &[end], &newline].concat();
        }
        opening.extend([start, self.assistant].into_iter().chain(newline));
        opening.into_iter().for_each(|token| rows.push(Some(token), &[]));
        self.write_voice(model, request, rows)?;
        rows.push(Some(self.text.begin), &[self.codes.padding]);

        // Without a sample to clone, the lane of codes is only its first mark.
        let sample = Vec::from_iter(request.turns.iter().map(|turn| turn.text.trim())).join(" ");
        let mut text = VecDeque::from(tokenize(&sample)?);
        text.extend(tokenize(request.text.trim())?.into_iter().chain([self.end_token]));
        let usual = if model.abilities.clones { TextLayout::Streamed } else { TextLayout::Whole };
        if request.layout.unwrap_or(usual) == TextLayout::Whole {
            text.drain(..).for_each(|token| rows.push(Some(token), &[self.codes.padding]));
        }
        let frames = request.turns.iter().flat_map(|turn| turn.codes.chunks(model.codebooks));
        for codes in [&[self.codes.begin][..]].into_iter().chain(frames) {
            rows.push(text.pop_front().or(Some(self.text.padding)), codes);
        }
        let end = End::First { code: self.end_code, fewest_frames: FEWEST_FRAMES };
        Ok(Sequel { queue: text, padding: Some(self.text.padding), end })
    }

    /// The rows that give the language and the speaker.
    fn write_voice(&self, model: &VoiceModel, request: &VoiceRequest, rows: &mut Rows) -> Result<(), String> {
        let speaker = request.speaker.or(model.abilities.speakers.first().map(String::as_str));
        let preset = speaker.map(|name| find("preset voice", name, &self.speakers)).transpose()?;
        let language = request.language.filter(|name| !name.eq_ignore_ascii_case("auto"));
        let dialect = speaker
            .and_then(|name| self.dialects.get(&name.to_lowercase()).copied())
            .filter(|_| language.is_none_or(|name| name.eq_ignore_ascii_case("chinese")));
        let language = dialect.or(language.map(|name| find("language", name, &self.languages)).transpose()?);

        let think = self.think[usize::from(language.is_none())];
        let codes = [think, self.thought[0]].into_iter().chain(language).chain([self.thought[1]]);
        codes.for_each(|code| rows.push(Some(self.text.padding), &[code]));
        match (request.speaker_vector, preset) {
            (Some(vector), _) => rows.push_speaker(self.text.padding, vector),
            (None, Some(code)) => rows.push(Some(self.text.padding), &[code]),
            (None, None) => {}
        }
        Ok(())
    }
}
