//! Qwen3-TTS at 12 Hz: a text projection, the talker and the code predictor. Both are Qwen3 stacks. The talker's
//! config describes rotary positions over three axes, but all three hold the same position.

mod prompt;

use antiphon_graph::{Activation, Bias, Matrix, Module};
use antiphon_weights::Tensor;
pub(super) use prompt::Prompter;

use super::{
    Abilities, Draw, MOST_CHANNELS, MOST_CODEBOOKS, MOST_CODES, MOST_POSITIONS, MOST_TOKENS, Parts, VoiceSampling,
};
use crate::{
    Error, Family,
    blocks::{Depth, Entry, Head, Linear, Tables},
    language::plain_decoder,
    settings::Settings,
};

const PREDICTOR: &str = "talker.code_predictor.model";

pub(super) fn read(config: &Settings, generation: &Settings, root: &Module) -> Result<Parts, Error> {
    config.check(|key, value| key != "tokenizer_type" || value == "qwen3_tts_tokenizer_12hz")?;
    let talker = config.need_section("talker_config")?;
    let predictor = talker.need_section("code_predictor_config")?;
    let width = talker.size::<MOST_CHANNELS>("hidden_size", None)?;
    let text_width = talker.size::<MOST_CHANNELS>("text_hidden_size", None)?;
    let text_tokens = talker.size::<MOST_TOKENS>("text_vocab_size", None)?;
    // The talker's codes beyond the codec's entries are marks, languages and speakers.
    let first_codes = talker.size::<MOST_CODES>("vocab_size", None)?;
    let entries = predictor.size::<MOST_CODES>("vocab_size", None)?;

    let kind: String = config.need("tts_model_type")?;
    let (clones, instructions) = match kind.as_str() {
        "base" => (true, false),
        "custom_voice" => (false, config.get::<String>("tts_model_size")?.as_deref() != Some("0b6")),
        "voice_design" => (false, true),
        _ => return Err(config.unsupported("tts_model_type")),
    };
    let prompter = Prompter::read(config, &talker, text_tokens, first_codes)?;
    let suppressed = (entries as u32..first_codes as u32).filter(|&code| code != prompter.end_code).collect();
    let first_head = Matrix::new(root.tensor("talker.codec_head.weight", &[first_codes, width]));
    Ok(Parts {
        path: "talker.model",
        backbone: plain_decoder(&talker, Family::Qwen3)?,
        width,
        context: talker.size::<MOST_POSITIONS>("max_position_embeddings", None)?,
        text_tokens,
        entries: entries.min(first_codes),
        embed_text: Box::new(move |root, tokens| {
            let table = root.tensor("talker.model.text_embedding.weight", &[text_tokens, text_width]);
            let projection = root.at("talker.text_projection");
            let hidden = projection.at("linear_fc1").linear(tokens.embed(table, 0, text_tokens), text_width, Bias::Yes);
            projection.at("linear_fc2").linear(hidden.activate(Activation::Silu), width, Bias::Yes)
        }),
        depth: depth(&talker, &predictor, root, Head { norm: None, matrix: first_head, suppressed }, entries)?,
        sampling: VoiceSampling {
            first: Draw::read(generation, "", "do_sample")?,
            rest: Draw::read(generation, "subtalker_", "dosample")?,
            repetition_penalty: generation.positive("repetition_penalty", Some(1.05))?,
        },
        abilities: Abilities {
            speakers: prompter.speakers(),
            languages: prompter.languages(),
            instructions,
            clones,
            speaker_vector: clones.then_some(width),
        },
        prompter: super::Prompter::Qwen3Tts(Box::new(prompter)),
    })
}

fn depth(talker: &Settings, predictor: &Settings, root: &Module, first: Head, entries: usize) -> Result<Depth, Error> {
    let (talker_width, width) = (first.matrix.depth(), predictor.size::<MOST_CHANNELS>("hidden_size", None)?);
    let later = talker.size::<MOST_CODEBOOKS>("num_code_groups", None)? - 1;
    if later == 0 {
        return Err(talker.unsupported("num_code_groups"));
    }
    let (module, layers) = (root.at("talker.code_predictor"), plain_decoder(predictor, Family::Qwen3)?);
    let projection = (width != talker_width).then(|| Linear {
        matrix: Matrix::new(module.tensor("small_to_mtp_projection.weight", &[width, talker_width])),
        bias: Some(module.tensor("small_to_mtp_projection.bias", &[width])),
    });

    // The predictor's tables have the talker's width. As one table, they are summed in one step.
    let table = |index| root.at(PREDICTOR).at("codec_embedding").at(index).tensor("weight", &[entries, talker_width]);
    let parts: Vec<_> = (0..later).map(table).collect();
    let stacked = Tensor::from_rows("codec_embedding.*", &[later * entries, talker_width], move |row, out| {
        parts[row / entries].read(row % entries * talker_width, out);
    });
    let first_table = root.tensor("talker.model.codec_embedding.weight", &[first.matrix.rows(), talker_width]);
    let tables = Tables(vec![(first_table, 1), (stacked, later)]);

    let norm = layers.norm.affine(&root.at(PREDICTOR).at("norm"), width);
    let later_heads = (0..later).map(|index| Head {
        norm: Some(norm.clone()),
        matrix: Matrix::new(module.at("lm_head").at(index).tensor("weight", &[entries, width])),
        suppressed: Vec::new(),
    });
    Ok(Depth {
        path: PREDICTOR,
        layers,
        own_weights: false,
        entry: Entry::Sequence(projection),
        heads: [first].into_iter().chain(later_heads).collect(),
        feedback: tables.clone(),
        tables,
    })
}
