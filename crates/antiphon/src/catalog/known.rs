//! The models that have short names.

/// The model that transcribes files unless another is named: the smallest that does well in many languages.
pub const DEFAULT_TRANSCRIPTION_MODEL: &str = "whisper-base";
/// The model that chats unless another is named.
pub const DEFAULT_CHAT_MODEL: &str = "qwen3.5-0.8b";

/// What a model does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Job {
    /// It turns speech into text.
    Transcribe,
    /// It replies to text.
    Chat,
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
];
