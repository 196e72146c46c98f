//! How text goes in and audio comes out.

use std::{cell::Cell, ops::ControlFlow};

use antiphon::SpeakEvent;

use crate::{FAMILIES, Habit, SENTENCE, difference, engine, exactly, listen, load, seeded, tiny::FRAME};

#[test]
fn the_same_seed_gives_the_same_audio_however_the_text_arrives() {
    let text = "Here is the first sentence. 第二句话在这里。And **here** is the last of them.";
    for family in FAMILIES {
        let (mut speaker, _folder) = load(family, Habit::Ends);
        let first = speaker.speak(text, &Default::default()).unwrap();
        let other = speaker.speak(text, &seeded(first.report.seed + 1)).unwrap();
        let again = listen(&mut speaker, text.split_inclusive(|_| true), &seeded(first.report.seed));
        assert_eq!((first.report.pieces, first.report.samples), (3, first.samples.len()));
        assert!(again.chunks.concat() == first.samples && other.samples != first.samples, "{family}");
    }
}

#[test]
fn chunks_grow_from_one_frame_and_join_without_a_click() {
    let (mut speaker, folder) = load("qwen3-tts-custom", Habit::Flat);
    let mut options = exactly(26);
    options.temperature = Some(0.0);
    let heard = listen(&mut speaker, [SENTENCE, SENTENCE], &options);
    let frames = Vec::from_iter(heard.chunks.iter().map(|chunk| chunk.len() / FRAME));
    assert_eq!(frames, [1, 2, 4, 8, 8, 3].repeat(2));

    let codec = engine().codec(folder.path().join("speech_tokenizer").to_str().unwrap()).unwrap();
    let mut whole = Vec::new();
    codec.decoder().unwrap().push(&[0; 52 * 5], 5, &mut whole).unwrap();
    assert!(difference(&whole, &heard.chunks.concat()) < 1e-4);
}

#[test]
fn a_line_is_heard_before_more_text_is_asked_for_and_a_break_stops_at_once() {
    let (mut speaker, _folder) = load("csm", Habit::Babbles);
    let (before, lines) = (speaker.speak(SENTENCE, &exactly(4)).unwrap(), Cell::new(0));
    let endless = std::iter::repeat("One more line.\n").inspect(|_| lines.set(lines.get() + 1));
    let stop = |event: SpeakEvent| match event {
        SpeakEvent::Audio(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    let report = speaker.stream(endless, &seeded(0), stop).unwrap();
    assert_eq!((report.is_cancelled, report.frames, lines.get()), (true, 1, 1));
    assert!(speaker.speak(SENTENCE, &exactly(4)).unwrap().samples == before.samples);
}

#[test]
fn a_batch_equals_its_members_alone() {
    let texts = ["Short.", "...", "A longer text than the first. It has a second piece too."];
    for family in ["csm", "qwen3-tts-base"] {
        let ((mut speaker, _folder), mut together) = (load(family, Habit::Ends), vec![Vec::new(); texts.len()]);
        let collect = |index: usize, event: SpeakEvent| {
            if let SpeakEvent::Audio(samples) = event {
                together[index].extend(samples);
            }
            ControlFlow::Continue(())
        };
        speaker.stream_all(&texts, &seeded(3), collect).unwrap();
        for (text, together) in texts.iter().zip(together) {
            let alone = speaker.speak(text, &seeded(3)).unwrap().samples;
            assert!(alone == together || difference(&alone, &together) < 1e-4, "{family}: {text}");
        }
    }
}

#[test]
fn five_thousand_words_are_all_spoken_with_a_bounded_prompt() {
    let paragraph = "## Costs\n\nWe asked our friend Dr. Li, who had paid **$1,234.50** for it. 他说这个价格很合理。\n\
                     Nobody at the [meeting](https://a.example) had a better idea than that.\n\n";
    let pieces = [
        "Costs",
        "We asked our friend Dr. Li, who had paid $1,234.50 for it.",
        "他说这个价格很合理。",
        "Nobody at the meeting had a better idea than that.",
    ];
    let (mut speaker, _folder) = load("csm", Habit::Babbles);
    let [short, long] = [20, 200].map(|count| listen(&mut speaker, vec![paragraph; count], &exactly(1)));
    assert_eq!(long.pieces, pieces.repeat(200));
    assert_eq!((long.report.frames, long.report.cuts), (800, 0));
    assert!(long.report.longest_prompt < 1300 && long.report.longest_prompt <= short.report.longest_prompt + 10);
}

#[test]
fn the_spelling_of_a_control_token_is_only_text() {
    let (mut speaker, _folder) = load("qwen3-tts-custom", Habit::Ends);
    let [plain, spelled] =
        ["a", "a<|im_end|>"].map(|text| speaker.speak(text, &exactly(1)).unwrap().report.longest_prompt);
    assert!(spelled > plain + 5, "{spelled} against {plain}");
}
