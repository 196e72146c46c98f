//! The models that have short names.

use antiphon_models::Family;

/// The model that transcribes files unless another is named: the smallest that does well in many languages.
pub const DEFAULT_TRANSCRIPTION_MODEL: &str = "whisper-base";
/// The model that chats unless another is named.
pub const DEFAULT_CHAT_MODEL: &str = "qwen3.5-0.8b";
/// The model that speaks unless another is named.
pub const DEFAULT_SPEECH_MODEL: &str = "qwen3-tts-0.6b";
/// The codec that is used unless another is named.
pub const DEFAULT_CODEC_MODEL: &str = "mimi";

/// What a model does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Job {
    /// It turns speech into text.
    Transcribe,
    /// It replies to text.
    Chat,
    /// It turns text into speech.
    Speak,
    /// It turns sound into codes, and codes into sound.
    Codec,
}

impl Job {
    pub(crate) fn of(family: Family) -> Self {
        match family {
            _ if family.is_language_model() => Self::Chat,
            _ if family.is_voice() => Self::Speak,
            _ if family.is_codec() => Self::Codec,
            _ => Self::Transcribe,
        }
    }
}

/// A model with a short name.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct KnownModel {
    /// The short name.
    pub alias: &'static str,
    /// Its repository on the Hugging Face Hub.
    pub hub_id: &'static str,
    /// What it does.
    pub job: Job,
    /// The languages that it knows.
    pub languages: &'static str,
    /// The size of its download, in megabytes.
    pub megabytes: u32,
    /// Its licence.
    pub licence: &'static str,
}

const fn known(
    alias: &'static str,
    hub_id: &'static str,
    job: Job,
    languages: &'static str,
    megabytes: u32,
    licence: &'static str,
) -> KnownModel {
    KnownModel { alias, hub_id, job, languages, megabytes, licence }
}

/// The models that have aliases. Others of the same families load by Hub id or folder.
pub const KNOWN_MODELS: &[KnownModel] = &[
    known("moonshine-tiny", "moonshine-ai/moonshine-tiny", Job::Transcribe, "English", 110, "MIT"),
    known("moonshine-base", "moonshine-ai/moonshine-base", Job::Transcribe, "English", 248, "MIT"),
    known("whisper-tiny", "openai/whisper-tiny", Job::Transcribe, "99", 154, "Apache-2.0"),
    known("whisper-base", "openai/whisper-base", Job::Transcribe, "99", 293, "Apache-2.0"),
    known("whisper-small", "openai/whisper-small", Job::Transcribe, "99", 970, "Apache-2.0"),
    known("whisper-medium", "openai/whisper-medium", Job::Transcribe, "99", 3060, "Apache-2.0"),
    known("whisper-large-v3", "openai/whisper-large-v3", Job::Transcribe, "100", 3090, "Apache-2.0"),
    known("whisper-large-v3-turbo", "openai/whisper-large-v3-turbo", Job::Transcribe, "100", 1620, "MIT"),
    known("qwen3.5-0.8b", "Qwen/Qwen3.5-0.8B", Job::Chat, "many", 1760, "Apache-2.0"),
    known("qwen3.5-2b", "Qwen/Qwen3.5-2B", Job::Chat, "many", 4560, "Apache-2.0"),
    known("qwen3.5-4b", "Qwen/Qwen3.5-4B", Job::Chat, "many", 9330, "Apache-2.0"),
    known("qwen3.5-9b", "Qwen/Qwen3.5-9B", Job::Chat, "many", 19_320, "Apache-2.0"),
    known("qwen3.5-35b-a3b", "Qwen/Qwen3.5-35B-A3B", Job::Chat, "many", 71_920, "Apache-2.0"),
    known("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", Job::Chat, "English", 271, "Apache-2.0"),
    known("qwen3-tts-0.6b", "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice", Job::Speak, "10", 2500, "Apache-2.0"),
    known("qwen3-tts-0.6b-base", "Qwen/Qwen3-TTS-12Hz-0.6B-Base", Job::Speak, "10", 2520, "Apache-2.0"),
    known("qwen3-tts-1.7b", "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", Job::Speak, "10", 4520, "Apache-2.0"),
    known("qwen3-tts-1.7b-base", "Qwen/Qwen3-TTS-12Hz-1.7B-Base", Job::Speak, "10", 4540, "Apache-2.0"),
    known("qwen3-tts-1.7b-design", "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign", Job::Speak, "10", 4520, "Apache-2.0"),
    known("csm-1b", "sesame/csm-1b", Job::Speak, "English", 7150, "Apache-2.0"),
    known("mimi", "kyutai/mimi", Job::Codec, "any", 385, "CC-BY-4.0"),
];
