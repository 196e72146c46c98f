//! The names that the moshi package gives to Mimi's weights. The model itself is written under those of transformers.

use antiphon_weights::Checkpoint;

use super::quantiser::{ACOUSTIC, SEMANTIC};

/// How Mimi's weights are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Transformers,
    /// Beyond the names, its queries, keys and values are one matrix, and it rotates adjacent channels.
    Moshi,
}

/// Each replacement applies to the result of those before it.
const QUANTISER: [(&str, &str); 5] = [
    ("_quantizer.layers.", "_quantizer.vq.layers."),
    (SEMANTIC, "rvq_first"),
    (ACOUSTIC, "rvq_rest"),
    (".codebook.", "._codebook."),
    ("embed_sum", "embedding_sum"),
];
const REST: [(&str, &str); 16] = [
    (".conv.", ".conv.conv."),
    ("coder.layers.", "coder.model."),
    ("decoder.model.2.conv.conv", "decoder.model.2.convtr.convtr"),
    ("decoder.model.5.conv.conv", "decoder.model.5.convtr.convtr"),
    ("decoder.model.8.conv.conv", "decoder.model.8.convtr.convtr"),
    ("decoder.model.11.conv.conv", "decoder.model.11.convtr.convtr"),
    ("downsample.conv", "downsample.conv.conv"),
    ("upsample.conv.conv", "upsample.convtr.convtr.convtr"),
    ("_transformer.", "_transformer.transformer."),
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    ("mlp.fc1", "linear1"),
    ("mlp.fc2", "linear2"),
    ("self_attn_layer_scale", "layer_scale_1"),
    ("mlp_layer_scale", "layer_scale_2"),
    ("o_proj", "out_proj"),
];

fn replace_all(name: &str, replacements: &[(&str, &str)]) -> String {
    replacements.iter().fold(name.into(), |name, (from, to)| name.replace(from, to))
}

/// Renames only the quantiser's tensors. Qwen3-TTS's decoder has those under moshi's names.
pub fn quantiser_name(name: &str) -> String {
    replace_all(name, &QUANTISER)
}

impl Layout {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        if checkpoint.stores("upsample.conv.weight") { Self::Transformers } else { Self::Moshi }
    }

    /// `checkpoint` under the names of transformers.
    pub fn view(self, checkpoint: &Checkpoint) -> Checkpoint {
        checkpoint.renamed(move |name| match self {
            Self::Transformers => name.into(),
            Self::Moshi => replace_all(&quantiser_name(name), &REST),
        })
    }
}
