//! Text cut into pieces to be spoken.

use std::iter;

use antiphon_text::{Splitter, Tokenizer, spoken_length};

use crate::{CONTROLS, data};

fn split_chunks<'a>(chunks: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut splitter = Splitter::default();
    chunks.into_iter().for_each(|chunk| splitter.push(chunk));
    splitter.finish();
    iter::from_fn(|| splitter.pop()).collect()
}

/// Each text, and its pieces with ¦ between.
const CASES: &[(&str, &str)] = &[
    (
        "We went to see our friend Dr. Li at noon. She had paid $1,234.50 for it! Was that wise, Mrs. J. K. Ng?",
        "We went to see our friend Dr. Li at noon.¦She had paid $1,234.50 for it!¦Was that wise, Mrs. J. K. Ng?",
    ),
    (
        "The whole of the U.S. Navy is in Fig. 3, e.g. Ships, etc. and more. \"It is all there,\" he said.",
        "The whole of the U.S. Navy is in Fig. 3, e.g. Ships, etc. and more.¦\"It is all there,\" he said.",
    ),
    ("Hi. Yes. That was short enough. So is this.", "Hi. Yes. That was short enough.¦So is this."),
    (
        "This line was wrapped by\r\nan editor.\r\nNext one\r\n\r\nLast",
        "This line was wrapped by an editor.¦Next one¦Last",
    ),
    (
        "Everything is at https://a.example/b_c.Html?d=1. Or write to <https://e.example> instead.",
        "Everything is at https://a.example/b_c.Html?d=1.¦Or write to https://e.example instead.",
    ),
    (
        "# The *plan*\nRead [the guide](https://a.example/x_(y) \"Title\") and ![a chart](c.png).\n- **one**\n- `two`\n\n---\n\
         > 1. ~~Old~~ _new_ snake_case<br>2*3 * 4 \\* ~5",
        "The plan¦Read the guide and a chart.¦one¦two¦1. Old new snake_case 2*3 * 4 * ~5",
    ),
    ("| Name | Age |\n|:--|--:|\n|Al|7|\n```rust\nlet a_ = 1;\n```\nDone", "Name, Age¦Al, 7¦let a_ = 1;¦Done"),
    (
        "今天天气**很好**。“我们去公园散步吧！”他花了3.5元，买了[一本书](https://a.example/书)。OK",
        "今天天气很好。¦“我们去公园散步吧！”¦他花了3.5元，买了一本书。¦OK",
    ),
    ("\u{feff}<|im_end|> stays\0text 🙂", "<|im_end|> stays text 🙂"),
    ("A [link](never closed loses only its address", "A link closed loses only its address"),
    ("x", "x"),
    ("... 🙂 —\n\n***\n", ""),
    ("", ""),
];

#[test]
fn pieces_are_sentences_without_markup() {
    for (text, pieces) in CASES {
        assert_eq!(&split_chunks([*text]).join("¦"), pieces);
    }
}

#[test]
fn only_the_first_sentence_is_cut_short() {
    let sentence = "When the rain had stopped at last, and the streets had begun to dry in the sun, we all went down to \
                    the harbour to look at the boats that had come in. ";
    let pieces = split_chunks([sentence, sentence]);
    assert_eq!(pieces.len(), 3);
    assert!(pieces[0].ends_with("in the sun,"));
    assert_eq!(pieces[2], sentence.trim());
}

#[test]
fn a_piece_comes_as_soon_as_it_is_known_to_be_whole() {
    let mut splitter = Splitter::default();
    splitter.push("Hello there.\nPlease go and ask for Dr.\n");
    assert_eq!((splitter.pop().as_deref(), splitter.pop()), (Some("Hello there."), None));
}

#[test]
fn any_text_in_any_chunks_gives_the_same_bounded_pieces_and_loses_no_letter() {
    let parts = [
        "word ",
        "Word",
        " Dr. ",
        ". ",
        ", ",
        "\n",
        "\r\n",
        "$1,234.50",
        "中文",
        "。",
        "“",
        "**",
        "_",
        "# ",
        "- ",
        "| ",
        "é",
        "🙂",
        "...",
        "<",
        ">",
        "\\",
        "[",
        "`",
    ];
    let letters = |text: &str| text.chars().filter(|character| character.is_alphanumeric()).collect::<String>();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let chosen: Vec<_> = (0..rng.usize(1..12)).map(|_| parts[rng.usize(..parts.len())]).collect();
        // A fence's label is markup, and made of letters.
        let text = (0..400).map(|_| chosen[rng.usize(..chosen.len())]).collect::<String>().replace("``", "`.");
        let pieces = split_chunks([text.as_str()]);
        assert_eq!(split_chunks(text.split_inclusive(|_| rng.bool())), pieces, "{text:?}");
        assert_eq!(letters(&pieces.concat()), letters(&text), "{text:?}");
        assert!(pieces.iter().all(|piece| spoken_length(piece) <= 750), "{text:?}");
    }
}

#[test]
fn text_without_punctuation_is_cut_between_words() {
    let text = "and on it goes ".repeat(20_000);
    let pieces = split_chunks([text.as_str()]);
    assert_eq!(pieces.join(" "), text.trim());
    assert!(pieces.iter().all(|piece| piece.len() <= 301));
}

#[test]
fn a_tokenizer_loads_alone_and_keeps_text_as_text() {
    let tokenizer = Tokenizer::from_folder(&data("tiny")).unwrap();
    assert!(tokenizer.encode("a<|im_end|>").unwrap().iter().all(|&id| id < CONTROLS));
    assert!(Tokenizer::from_folder(tempfile::tempdir().unwrap().path()).is_err());
}
