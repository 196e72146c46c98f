//! What each kind of name fetches, from the `hub` crate's server on loopback.

#[path = "../../../hub/tests/hub/server.rs"]
#[allow(dead_code, reason = "these tests need none of its faults")]
mod server;

use antiphon_hub::Settings;
use server::Server;

use super::*;

struct Fixture {
    server: Server,
    cache: tempfile::TempDir,
}

impl Fixture {
    fn new(files: &[&str]) -> Self {
        Self::with_config(r#"{"model_type": "llama"}"#, files)
    }

    /// An index lists the one shard `shard`.
    fn with_config(config: &str, files: &[&str]) -> Self {
        let server = Server::start();
        let contents = |file| match file {
            CONFIG_FILE => config.as_bytes(),
            _ if file.ends_with("index.json") => br#"{"weight_map": {"a": "shard"}}"#,
            _ => str::as_bytes(file),
        };
        server.push(&"1".repeat(40), &files.iter().map(|&file| (file, contents(file))).collect::<Vec<_>>());
        Self { server, cache: tempfile::tempdir().unwrap() }
    }

    fn hub(&self, offline: bool) -> Hub {
        Hub::new(Settings { endpoint: self.server.url.clone(), offline, ..Settings::new(self.cache.path()) })
    }

    fn locate(&self, model: &str, offline: bool) -> Result<PathBuf, String> {
        locate(&self.hub(offline), model, Need::Everything, &|_| {}).map_err(|error| error.to_string())
    }

    fn cached(&self) -> Vec<String> {
        self.hub(true).repo("o/m").unwrap().cached_files()
    }
}

const GGUF_REPOSITORY: [&str; 9] = [
    "README.md",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.f16.gguf",
    "mmproj-F32.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
];

#[test]
fn a_quantisation_fetches_only_its_own_files_and_then_works_offline() {
    for (wanted, files) in [("q4_k_m", 3..4), ("UD-Q4_K_M", 4..5), ("F16", 5..6), ("m-BF16.gguf", 1..2), ("Q8_0", 7..9)]
    {
        let (fixture, model) = (Fixture::new(&GGUF_REPOSITORY), format!("o/m:{wanted}"));
        assert!(!is_downloaded(&fixture.hub(true), &model));
        let path = fixture.locate(&model, false).unwrap();
        assert!(path.ends_with(GGUF_REPOSITORY[files.start]), "{wanted} gave {path:?}");
        assert_eq!(fixture.cached(), GGUF_REPOSITORY[files]);
        assert!(is_downloaded(&fixture.hub(true), &model));
        assert_eq!(fixture.locate(&model, true), Ok(path));
    }
}

#[test]
fn a_missing_quantisation_names_those_that_exist() {
    let fixture = Fixture::new(&GGUF_REPOSITORY);
    for model in ["o/m:Q4_K", "o/m:F32", "o/m:", "o/m"] {
        let error = fixture.locate(model, false).unwrap_err();
        assert!(error.ends_with("one of BF16, IQ4_XS, Q4_K_M, Q8_0, f16"), "{model}: {error}");
    }
    assert!(fixture.locate("o/m:Q8_0", true).unwrap_err().contains("offline"));
    assert!(fixture.locate("o/m.gguf", false).unwrap_err().contains("no file o/m.gguf"));
    assert!(Fixture::new(&[CONFIG_FILE]).locate("o/m:Q8_0", false).unwrap_err().contains("no GGUF files"));
}

#[test]
fn a_chat_model_fetches_the_optional_files_that_exist() {
    for files in [
        &["chat_template.jinja", CONFIG_FILE, GENERATION_FILE, SINGLE_FILE, "tokenizer.json"][..],
        &[CONFIG_FILE, MERGES_FILE, SINGLE_FILE, "tokenizer_config.json", "vocab.json"],
    ] {
        let fixture = Fixture::new(&[files, &["pytorch_model.bin"]].concat());
        let folder = fixture.locate("o/m", false).unwrap();
        assert_eq!(fixture.cached(), files);
        assert_eq!(fixture.locate("o/m", true), Ok(folder));
    }
}

#[test]
fn speech_models_and_codecs_fetch_only_the_files_that_they_read() {
    let csm = r#"{"model_type": "csm", "transformers_weights": "own.index.json"}"#;
    let [codec_config, codec_weights] = [CONFIG_FILE, SINGLE_FILE].map(in_codec_folder);
    let qwen = [MERGES_FILE, SINGLE_FILE, &codec_config, &codec_weights, TOKENIZER_CONFIG_FILE, "vocab.json"];
    for (config, needed, others) in [
        (csm, &[GENERATION_FILE, "own.index.json", "shard", "tokenizer.json"][..], &[SINGLE_FILE, "ckpt.pt"][..]),
        (csm, &[SINGLE_FILE, "tokenizer.json"], &[TEMPLATE_FILE]),
        (r#"{"model_type": "qwen3_tts"}"#, &qwen, &["README.md"]),
        (r#"{"model_type": "mimi"}"#, &[SINGLE_FILE], &["preprocessor_config.json"]),
    ] {
        let needed = [&[CONFIG_FILE], needed].concat();
        let fixture = Fixture::with_config(config, &[&needed, others].concat());
        locate(&fixture.hub(false), "o/m", Need::Configs, &|_| {}).unwrap();
        assert!(fixture.cached().iter().all(|file| file.ends_with(CONFIG_FILE)), "{config}");
        assert!(!is_downloaded(&fixture.hub(true), "o/m"));
        let folder = fixture.locate("o/m", false).unwrap();
        assert_eq!(fixture.cached(), needed);
        assert!(is_downloaded(&fixture.hub(true), "o/m"));
        assert_eq!(fixture.locate("o/m", true), Ok(folder));
    }
}

#[test]
fn the_wrong_job_names_the_models_that_can_do_it() {
    let folder = tempfile::tempdir().unwrap();
    for (family, job, expected) in [
        ("whisper", Job::Speak, "transcribes; it cannot speak (use qwen3-tts-0.6b, "),
        ("csm", Job::Chat, "speaks; it cannot chat (use qwen3.5-0.8b, "),
        ("mimi", Job::Transcribe, "it cannot transcribe (use moonshine-tiny, "),
        ("llama", Job::Codec, "chats; it cannot serve as a codec (use mimi)"),
    ] {
        std::fs::write(folder.path().join(CONFIG_FILE), format!(r#"{{"model_type": "{family}"}}"#)).unwrap();
        let error = check_job(folder.path(), job).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_adapter_comes_from_the_hub_or_a_folder() {
    let fixture = Fixture::new(&ADAPTER_FILES);
    let adapter = |name: &str, offline| locate_adapter(&fixture.hub(offline), name, &|_| {});
    let folder = adapter("o/m", false).unwrap();
    assert!(ADAPTER_FILES.iter().all(|file| folder.join(file).is_file()));
    assert_eq!(adapter(folder.to_str().unwrap(), true).unwrap(), folder);
    assert!(adapter("./absent", true).unwrap_err().to_string().contains("neither a folder"));
}
