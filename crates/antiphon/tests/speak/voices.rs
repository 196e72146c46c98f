//! Presets, samples, conversations, and a voice that stays the same.

use antiphon::{Audio, Error, SPEECH_RATE, SpeakOptions, Speaker, Turn, Voice};

use crate::{FAMILIES, Habit, SENTENCE, difference, engine, exactly, load, tiny::FRAME};

/// The bundled sample, up to the middle of a word.
fn hear(speaker: &mut Speaker) -> Result<Turn, Error> {
    let mut samples = Audio::file(concat!(env!("CARGO_MANIFEST_DIR"), "/../../samples/hello.flac")).into_samples()?;
    samples.truncate(SPEECH_RATE as usize * 3 / 2);
    speaker.hear(Audio::samples(samples, SPEECH_RATE), Some("The quick brown fox ju"))
}

fn longest_prompt(speaker: &mut Speaker, sentences: usize, options: &SpeakOptions) -> usize {
    speaker.speak(&SENTENCE.repeat(sentences), options).unwrap().report.longest_prompt
}

#[test]
fn a_made_up_voice_is_kept_by_its_first_seconds_and_a_preset_needs_none() {
    for family in FAMILIES {
        let (mut speaker, _folder) = load(family, Habit::Ends);
        let [one, two, three, five] = [1, 2, 3, 5].map(|count| longest_prompt(&mut speaker, count, &exactly(30)));
        let grows = family != "qwen3-tts-custom";
        assert_eq!([two >= one + 30, three >= two + 30, five == three], [grows, grows, true], "{family}");
    }
}

#[test]
fn a_sample_is_in_every_prompt_and_none_of_it_comes_out() {
    for family in ["csm", "qwen3-tts-base"] {
        let ((mut speaker, _folder), mut options) = (load(family, Habit::Flat), exactly(6));
        options.temperature = Some(0.0);
        let plain = speaker.speak(SENTENCE, &options).unwrap();
        options.voice = Some(Voice::Sample(hear(&mut speaker).unwrap()));
        let cloned = speaker.speak(SENTENCE, &options).unwrap();
        assert_eq!(cloned.samples.len(), 6 * FRAME);
        assert!(cloned.report.longest_prompt > plain.report.longest_prompt + 20);
        assert_eq!(longest_prompt(&mut speaker, 3, &options), cloned.report.longest_prompt);
        // The codes are the same, so only priming the codec can change the sound.
        assert_eq!(difference(&plain.samples, &cloned.samples) > 0.0, family != "csm");
    }
}

#[test]
fn a_long_conversation_loses_its_oldest_turns() {
    let ((mut speaker, _folder), mut options) = (load("csm", Habit::Babbles), exactly(4));
    let turn = hear(&mut speaker).unwrap();
    let mut speak = |turns: usize| {
        options.context = [vec![(0, turn.clone())], vec![(1, turn.clone()); turns]].concat();
        speaker.speak(SENTENCE, &options).unwrap()
    };
    let [short, long, longer] = [1, 100, 1000].map(&mut speak);
    assert!((1990..=2044).contains(&long.report.longest_prompt));
    assert!(long.samples == longer.samples && long.samples != short.samples);
}

#[test]
fn presets_and_languages_change_the_speech() {
    let (mut speaker, folder) = load("qwen3-tts-custom", Habit::Ends);
    let names = engine().voices(folder.path().to_str().unwrap()).unwrap().names;
    let mut speak = |name: Option<&String>, language: &str| {
        let mut options = exactly(12);
        (options.voice, options.language) = (name.map(|name| Voice::Named(name.to_uppercase())), Some(language.into()));
        options.temperature = Some(0.0);
        speaker.speak("a", &options).unwrap().samples
    };
    let usual = speak(None, "en");
    assert!(
        usual == speak(names.first(), "English") && usual != speak(names.last(), "en") && usual != speak(None, "auto")
    );
}

#[test]
fn what_a_model_cannot_do_is_refused_even_with_nothing_to_say() {
    let (mut csm, _folder) = load("csm", Habit::Babbles);
    let (mut custom, _folder) = load("qwen3-tts-custom", Habit::Ends);
    let turn = hear(&mut csm).unwrap();
    assert!(hear(&mut custom).unwrap_err().to_string().contains("Base models"));
    let mut refuses = |words: &str, change: &dyn Fn(&mut SpeakOptions)| {
        let mut options = SpeakOptions::default();
        change(&mut options);
        let error = custom.speak("", &options).unwrap_err();
        assert!(matches!(&error, Error::Options(cause) if cause.contains(words)), "{error}");
    };
    refuses("no preset voice", &|options| options.voice = Some(Voice::Named("nobody".into())));
    refuses("Base models", &|options| options.voice = Some(Voice::Sample(turn.clone())));
    refuses("only CSM", &|options| options.context = vec![(0, turn.clone())]);
    refuses("no language", &|options| options.language = Some("xx".into()));
    refuses("temperature", &|options| options.temperature = Some(f32::NAN));
}
