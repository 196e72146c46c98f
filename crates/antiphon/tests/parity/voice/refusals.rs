//! Configs, requests and calls that must be refused in words.

use std::{fmt::Display, fs};

use antiphon::{Device, Engine};
use antiphon_models::{CONFIG_FILE, Turn, VoiceModel, VoiceRequest};
use antiphon_weights::Checkpoint;
use serde_json::json;

use super::fixture::Fixture;

fn assert_refused<T>(result: Result<T, impl Display>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("accepted, despite {cause}")).to_string();
    assert!(error.contains(cause) && !error.contains('\n'), "{error}");
}

#[test]
fn configs_that_cannot_work_name_the_setting() {
    for (name, pointer, value, cause) in [
        ("csm", "/num_codebooks", json!(1_000_000), "num_codebooks"),
        ("csm", "/num_codebooks", json!(0), "num_codebooks"),
        ("csm", "/bos_token_id", json!(259), "bos_token_id"),
        ("csm", "/codebook_eos_token_id", json!(64), "codebook_eos_token_id"),
        ("csm", "/depth_decoder_config", json!(null), "depth_decoder_config"),
        ("csm", "/depth_decoder_config/rope_scaling/rope_type", json!("yarn"), "yarn"),
        ("csm", "/model_type", json!("llama"), "cannot speak"),
        ("qwen3-tts-custom", "/tokenizer_type", json!("qwen3_tts_tokenizer_25hz"), "25hz"),
        ("qwen3-tts-custom", "/tts_model_type", json!("singing"), "singing"),
        ("qwen3-tts-custom", "/talker_config/num_code_groups", json!(1), "num_code_groups"),
        ("qwen3-tts-custom", "/talker_config/spk_id/ryan", json!(5000), "spk_id"),
        ("qwen3-tts-custom", "/talker_config/spk_is_dialect/ryan", json!("scots"), "scots"),
        ("qwen3-tts-custom", "/talker_config/num_key_value_heads", json!(3), "do not divide"),
    ] {
        let mut fixture = Fixture::named(name);
        *fixture.files.get_mut(CONFIG_FILE).unwrap().pointer_mut(pointer).unwrap() = value;
        assert_refused(VoiceModel::describe(&fixture.write_configs().path, &Checkpoint::random(0)), cause);
    }
}

#[test]
fn sesames_own_layout_is_told_from_that_of_transformers() {
    let folder = &Fixture::named("csm").released().files;
    let inspect = || Engine::default().inspect(folder.path.to_str().unwrap());
    let unused: Vec<_> =
        inspect().unwrap().tensors.into_iter().filter(|tensor| !tensor.used).map(|tensor| tensor.name).collect();
    assert_eq!(unused, ["depth_decoder.model.embed_tokens.weight"]);
    fs::remove_file(folder.path.join("transformers.safetensors.index.json")).unwrap();
    assert_refused(inspect(), "Sesame's own layout");
}

#[test]
fn requests_beyond_a_model_say_what_it_has() {
    let plain = VoiceRequest { text: "Hello.", ..Default::default() };
    let [torn, beyond] = [&[1, 2][..], &[1, 2, 3, 4, 64]].map(|codes| [Turn { codes, ..Turn::default() }]);
    for (name, request, cause) in [
        ("csm", VoiceRequest { speaker: Some("ryan"), ..plain }, "a sample of a voice"),
        ("csm", VoiceRequest { language: Some("French"), ..plain }, "only English"),
        ("csm", VoiceRequest { instruction: Some("Sing."), ..plain }, "no instruction"),
        ("csm", VoiceRequest { turns: &torn, ..plain }, "whole frames of 5 codes"),
        ("csm", VoiceRequest { turns: &beyond, ..plain }, "below 64"),
        ("qwen3-tts-custom", VoiceRequest { speaker: Some("bob"), ..plain }, "it has eric, ryan"),
        ("qwen3-tts-custom", VoiceRequest { language: Some("elvish"), ..plain }, "it has chinese, english"),
        ("qwen3-tts-base", VoiceRequest { speaker: Some("ryan"), ..plain }, "it has none"),
        ("qwen3-tts-base", VoiceRequest { speaker_vector: Some(&[0.0; 3]), ..plain }, "speaker encoder"),
    ] {
        let model = Fixture::named(name).released();
        assert_refused(model.utterance(&request, model.voice.sampling, 0), cause);
    }
}

#[test]
fn steps_out_of_order_are_refused_and_lose_nothing() {
    let files = Fixture::named("csm").write_configs();
    let engine = Engine::default().device(Device::Cpu).random_weights(true);
    let mut depth = engine.depth_decoder(files.path.to_str().unwrap()).unwrap();
    assert_refused(depth.push(0), "call begin");
    assert_refused(depth.begin(&[0.0; 3]), "64 finite values");
    assert_refused(depth.begin(&[f32::NAN; 64]), "64 finite values");
    depth.begin(&[0.5; 64]).unwrap();
    for code in 0..5 {
        assert_refused(depth.finish(), "5 codes first");
        assert_refused(depth.push(67), "not below 67");
        depth.push(code).unwrap();
    }
    assert_refused(depth.logits(), "call finish");
    assert_eq!(depth.finish().unwrap(), [0, 1, 2, 3, 4]);
    assert_refused(depth.compose(&[0; 4]), "5 codes");
    assert_refused(depth.compose(&[67; 5]), "within its codebook");
}
