//! The tensors that speech generators ask for, against those that are released.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use antiphon_models::{CodecModel, DepthModel, SpeakerEncoder, VoiceModel};
use antiphon_weights::Checkpoint;

fn released_configs(family: &str) -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/models").join(family);
    folder.exists().then_some(folder).or_else(|| {
        println!("skipped: the released configs are not in ../shared");
        None
    })
}

fn listed(folder: &Path, is_read: impl Fn(&str) -> bool) -> BTreeMap<String, Vec<usize>> {
    listed_in(&folder.join("tensors.tsv"), is_read)
}

fn listed_in(file: &Path, is_read: impl Fn(&str) -> bool) -> BTreeMap<String, Vec<usize>> {
    let listing = fs::read_to_string(file).unwrap();
    let rows = listing.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>()).filter(|row| is_read(row[0]));
    rows.map(|row| (row[0].to_string(), serde_json::from_str(row[1]).unwrap())).collect()
}

#[test]
fn qwen3_tts_asks_for_every_released_tensor() {
    let Some(released) = released_configs("qwen3-tts") else { return };
    // CustomVoice has the tensors of Base, less the speaker encoder.
    for (name, listing, speakers, instructions) in [
        ("0.6B-Base", "0.6B-Base", 0, false),
        ("0.6B-CustomVoice", "0.6B-Base", 9, false),
        ("1.7B-Base", "1.7B-Base", 0, false),
        ("1.7B-CustomVoice", "1.7B-Base", 9, true),
        ("1.7B-VoiceDesign", "1.7B-VoiceDesign", 0, true),
    ] {
        let (folder, checkpoint) = (released.join(name), Checkpoint::random(0));
        let abilities = VoiceModel::describe(&folder, &checkpoint).unwrap().abilities;
        assert_eq!((abilities.speakers.len(), abilities.instructions), (speakers, instructions), "{name}");
        assert_eq!(abilities.clones, name.ends_with("Base"), "{name}");
        if abilities.clones {
            assert_eq!(abilities.speaker_vector, Some(SpeakerEncoder::describe(&folder, &checkpoint).unwrap().width));
        }
        let expected = listed(&released.join(listing), |tensor| abilities.clones || tensor.starts_with("talker."));
        assert_eq!(checkpoint.requested(), expected, "{name}");
    }
}

#[test]
fn csm_asks_for_every_released_tensor_but_the_copy_of_its_table() {
    let Some(folder) = released_configs("csm") else { return };
    let (checkpoint, codec) = (Checkpoint::random(0), CodecModel::read(&folder).unwrap());
    let model = VoiceModel::describe(&folder, &checkpoint).unwrap();
    assert_eq!((model.codebooks, model.context, model.sampling.first.top_k), (32, 2048, 50));
    codec.encoder(&checkpoint, 32).and(codec.decoder(&checkpoint)).unwrap();
    // Each of Mimi's codebooks has a flag from training.
    let is_read = |name: &str| !name.ends_with("embed_audio_tokens.weight") && !name.ends_with(".initialized");
    assert_eq!(checkpoint.requested(), listed(&folder, is_read));
}

#[test]
fn a_depth_decoder_alone_asks_for_nothing_of_the_backbone_but_its_head() {
    let Some(folder) = released_configs("csm") else { return };
    let checkpoint = Checkpoint::random(0);
    DepthModel::describe(&folder, &checkpoint).unwrap();
    let expected = listed(&folder, |name| name.starts_with("depth_decoder.") || name == "lm_head.weight");
    assert_eq!(checkpoint.requested(), expected);
}

/// What both directions of `codec` ask for.
fn requested(codec: &CodecModel) -> BTreeMap<String, Vec<usize>> {
    let checkpoint = Checkpoint::random(0);
    codec.encoder(&checkpoint, codec.codebooks).and(codec.decoder(&checkpoint)).unwrap();
    assert_eq!((codec.entries, codec.frame_samples, codec.rate), (2048, 1920, 24_000));
    checkpoint.requested()
}

#[test]
fn mimi_asks_for_every_tensor_of_both_layouts_but_the_flags_from_training() {
    let Some(folder) = released_configs("mimi") else { return };
    for (codec, file) in
        [(CodecModel::read(&folder).unwrap(), "tensors.tsv"), (CodecModel::moshi(), "tensors-moshi.tsv")]
    {
        assert_eq!(requested(&codec), listed_in(&folder.join(file), |name| !name.ends_with("initialized")), "{file}");
    }
}

#[test]
fn the_codec_of_qwen3_tts_asks_for_each_half_of_a_quantiser_that_it_runs_and_16_codebooks() {
    let Some(folder) = released_configs("qwen3-tts/speech_tokenizer") else { return };
    let is_spare = |name: &str| (15..31).any(|index| name.contains(&format!("_quantizer.layers.{index}.")));
    let is_read = |name: &str| {
        let other_half = if name.starts_with("encoder.") { "output_proj" } else { "input_proj" };
        !(name.ends_with("initialized") || is_spare(name) || name.contains(".quantizer.") && name.contains(other_half))
    };
    assert_eq!(requested(&CodecModel::read(&folder).unwrap()), listed(&folder, is_read));
}
