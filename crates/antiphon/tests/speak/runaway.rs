//! Speech ends, and says when it was cut.

use antiphon::Cut;

use crate::{Habit, SENTENCE, listen, load, seeded};

#[test]
fn text_with_nothing_to_say_never_reaches_the_model() {
    let (mut speaker, _folder) = load("csm", Habit::Babbles);
    for text in ["", " \n", "...", "🙂", "---\n**\n"] {
        let report = speaker.speak(text, &seeded(0)).unwrap().report;
        assert_eq!((report.pieces, report.samples, report.longest_prompt), (0, 0, 0), "{text}");
    }
}

#[test]
fn one_character_ends_at_every_seed_and_only_a_cut_is_reported() {
    let (mut speaker, _folder) = load("qwen3-tts-custom", Habit::Ends);
    let runs = Vec::from_iter((0..24).map(|seed| listen(&mut speaker, ["x"], &seeded(seed))));
    for heard in &runs {
        assert!((2..=66).contains(&heard.report.frames));
        assert_eq!(heard.cuts, if heard.report.frames == 66 { &[Cut::TooLong][..] } else { &[] });
    }
    assert!(runs.iter().any(|heard| heard.cuts.is_empty()) && runs.iter().any(|heard| !heard.cuts.is_empty()));
}

#[test]
fn a_missed_end_is_cut_and_the_next_piece_is_still_said() {
    for (habit, cut, frames) in [(Habit::Babbles, Cut::TooLong, 160), (Habit::Silent, Cut::Silent, 40)] {
        let heard = listen(&mut load("csm", habit).0, [SENTENCE, SENTENCE], &seeded(0));
        assert_eq!((heard.cuts, heard.report.cuts, heard.report.frames), (vec![cut; 2], 2, 2 * frames));
        // Neither became the sample of the voice.
        assert!(heard.report.longest_prompt < 40);
    }
}

#[test]
fn a_piece_that_the_model_skips_is_reported() {
    let mut options = seeded(0);
    options.temperature = Some(0.0);
    let heard = listen(&mut load("csm", Habit::Flat).0, [SENTENCE], &options);
    assert_eq!((heard.cuts, heard.report.pieces, heard.report.frames), (vec![Cut::Empty], 1, 0));
}

#[test]
fn speech_stops_at_the_end_of_the_context() {
    let (mut speaker, _folder) = load("qwen3-tts-design", Habit::Flat);
    let mut options = seeded(0);
    (options.temperature, options.instruction) = (Some(0.0), Some("x".repeat(2000)));
    let heard = listen(&mut speaker, ["Go"], &options);
    assert_eq!((heard.cuts, heard.report.longest_prompt + heard.report.frames), (vec![Cut::Context], 2049));
    options.instruction = Some("x".repeat(2100));
    assert!(matches!(speaker.speak("Go", &options), Err(antiphon::Error::Context(_))));
}
