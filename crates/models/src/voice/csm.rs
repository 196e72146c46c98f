//! Sesame's CSM as transformers stores it: two Llama stacks over Mimi's codes.

use std::collections::VecDeque;

use antiphon_graph::{Matrix, Module};
use antiphon_weights::Checkpoint;

use super::{
    Abilities, Draw, MOST_CHANNELS, MOST_CODEBOOKS, MOST_CODES, MOST_POSITIONS, MOST_TOKENS, Parts, Tokenize,
    VoiceModel, VoiceRequest, VoiceSampling, id_below,
    utterance::{End, Rows, Sequel},
};
use crate::{
    Error, Family,
    blocks::{Depth, Entry, Head, Linear, Tables},
    language::plain_decoder,
    settings::Settings,
};

const DEPTH: &str = "depth_decoder.model";
const BACKBONE_TABLE: &str = "backbone_model.embed_tokens.embed_audio_tokens.weight";
const DEPTH_TABLE: &str = "depth_decoder.model.embed_tokens.weight";

pub(super) struct Prompter {
    /// The token that begins a text. As in Llama 3, the next id ends one; no config names that.
    begin: u32,
    /// Fills the frame that ends a turn.
    end_code: u32,
}

pub(super) fn read(
    config: &Settings,
    generation: &Settings,
    checkpoint: &Checkpoint,
    root: &Module,
) -> Result<Parts, Error> {
    if checkpoint.stores("audio_head") {
        return Err(config.error("its weights are in Sesame's own layout; use the files for transformers"));
    }
    let (inner, codec) = (config.need_section("depth_decoder_config")?, config.need_section("codec_config")?);
    let (width, depth_width) =
        (config.size::<MOST_CHANNELS>("hidden_size", None)?, inner.size::<MOST_CHANNELS>("hidden_size", None)?);
    let codebooks = config.size::<MOST_CODEBOOKS>("num_codebooks", None)?;
    let codes = config.size::<MOST_CODES>("vocab_size", None)?;
    let entries = codec.size::<MOST_CODES>("codebook_size", Some(2048))?.min(codes);
    let text_tokens = config.size::<MOST_TOKENS>("text_vocab_size", None)?;
    let layers = plain_decoder(&inner, Family::Llama)?;

    // The release stores the tied table twice, and later versions of transformers under one name.
    let table = |name| Tables(vec![(root.tensor(name, &[codebooks * codes, width]), codebooks)]);
    let (tables, feedback) = match config.get("tie_codebooks_embeddings")? {
        Some(false) => (table(DEPTH_TABLE), table(BACKBONE_TABLE)),
        _ if checkpoint.stores(BACKBONE_TABLE) => (table(BACKBONE_TABLE), table(BACKBONE_TABLE)),
        _ => (table(DEPTH_TABLE), table(DEPTH_TABLE)),
    };
    // The heads have a few more logits than Mimi has entries.
    let head =
        |norm, weight| Head { norm, matrix: Matrix::new(weight), suppressed: (entries as u32..codes as u32).collect() };
    let norm = layers.norm.affine(&root.at(DEPTH).at("norm"), depth_width);
    let stacked = root.tensor("depth_decoder.codebooks_head.weight", &[codebooks - 1, depth_width, codes]);
    let later_heads = (0..codebooks - 1).map(|index| head(Some(norm.clone()), stacked.transposed(index)));
    let projector = Matrix::new(root.at(DEPTH).tensor("inputs_embeds_projector.weight", &[depth_width, width]));

    Ok(Parts {
        path: "backbone_model",
        backbone: plain_decoder(config, Family::Llama)?,
        width,
        context: config.size::<MOST_POSITIONS>("max_position_embeddings", None)?,
        text_tokens,
        entries,
        embed_text: Box::new(move |root, tokens| {
            tokens.embed(root.tensor("embed_text_tokens.weight", &[text_tokens, width]), 0, text_tokens)
        }),
        depth: Depth {
            path: DEPTH,
            layers,
            own_weights: false,
            entry: Entry::Sequence(Some(Linear { matrix: projector, bias: None })),
            heads: [head(None, root.tensor("lm_head.weight", &[codes, width]))]
                .into_iter()
                .chain(later_heads)
                .collect(),
            tables,
            feedback,
        },
        sampling: VoiceSampling {
            first: Draw::read(generation, "", "do_sample")?,
            rest: Draw::read(generation, "depth_decoder_", "do_sample")?,
            repetition_penalty: 1.0,
        },
        abilities: Abilities { clones: true, ..Abilities::default() },
        prompter: super::Prompter::Csm(Prompter {
            begin: id_below(config, "bos_token_id", text_tokens - 1)?,
            end_code: id_below(config, "codebook_eos_token_id", entries)?,
        }),
    })
}

impl Prompter {
    pub fn write(
        &self,
        model: &VoiceModel,
        request: &VoiceRequest,
        tokenize: Tokenize,
        rows: &mut Rows,
    ) -> Result<Sequel, String> {
        if request.language.is_some_and(|name| !["auto", "english"].contains(&name.to_lowercase().as_str())) {
            return Err("CSM speaks only English".into());
        }
        let speaker = request.speaker.unwrap_or("0");
        let speaker = speaker.parse().map_err(|_| {
            format!("CSM has no voice called {speaker:?}; give it a sample of a voice, or a speaker's number")
        })?;
        let write_text = |rows: &mut Rows, speaker: u32, text: &str| {
            let tokens = [vec![self.begin], tokenize(&format!("[{speaker}]{}", text.trim()))?, vec![self.begin + 1]];
            tokens.iter().flatten().for_each(|&token| rows.push(Some(token), &[]));
            Ok::<_, String>(())
        };
        for turn in request.turns {
            write_text(rows, turn.speaker, turn.text)?;
            turn.codes.chunks(model.codebooks).for_each(|frame| rows.push(None, frame));
            rows.push(None, &vec![self.end_code; model.codebooks]);
        }
        write_text(rows, speaker, request.text)?;
        Ok(Sequel { queue: VecDeque::new(), padding: None, end: End::All(self.end_code) })
    }
}
