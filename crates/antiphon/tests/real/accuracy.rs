//! Transcripts against those of transformers, and against what was said.

use antiphon::Timestamps;

use super::*;

#[test]
fn whole_clips_in_f32_give_the_reference_transcripts() {
    let (_turn, Some(speech)) = (turn(), Speech::find()) else { return };
    for model in models() {
        let mut options = TranscribeOptions::default();
        (options.whole, options.language, options.timestamps) = (true, Some("en".into()), Timestamps::Pieces);
        let reference = table(&speech.folder.join(format!("reference/{}.tsv", model.name)));
        let transcripts = speech.transcribe(&mut model.load(Precision::F32), &options);
        let equal =
            speech.clips.iter().zip(&transcripts).filter(|(clip, found)| found.text == reference[&clip.id]).count();
        println!("{}: {equal} of {} equal", model.name, speech.clips.len());
        assert!(equal + 2 >= speech.clips.len());
    }
}

#[test]
fn defaults_are_as_accurate_as_the_reference_on_clips_and_on_long_recordings() {
    let (_turn, Some(speech)) = (turn(), Speech::find()) else { return };
    for model in models() {
        let (mut transcriber, options) = (model.load(Precision::Auto), TranscribeOptions::default());
        let alone = speech.error_rate(&speech.transcribe(&mut transcriber, &options));
        println!("{}: {alone:.2}% on the clips", model.name);
        assert!(alone <= model.reference_error_rate + 0.4);

        let said = speech.clips.iter().map(|clip| clip.text.as_str()).collect::<Vec<_>>().join(" ");
        let joined = [0, SECOND].map(|pause| {
            speech.clips.iter().flat_map(|clip| [clip.samples.clone(), vec![0.0; pause]].concat()).collect()
        });
        for transcript in transcribe_all(&mut transcriber, joined, &options) {
            let rate = 100.0 * word_edits(&transcript.text, &said) as f64 / words(&said).len() as f64;
            println!("{}: {rate:.2}% on {} s", model.name, transcript.duration);
            assert!(rate <= alone + 1.0);
            assert!(transcript.segments.is_sorted_by(|a, b| a.start <= a.end && a.end <= b.start));
        }
    }
}

#[test]
fn the_text_depends_on_neither_batch_nor_timestamps() {
    let (_turn, Some(speech)) = (turn(), Speech::find()) else { return };
    for model in models() {
        let mut transcriber = model.load(Precision::Auto);
        let long: Vec<f32> = speech.clips.iter().step_by(9).flat_map(|clip| clip.samples.clone()).collect();
        let texts = [(1, Timestamps::Pieces), (5, Timestamps::Words)].map(|(batch, timestamps)| {
            let mut options = TranscribeOptions::default();
            (options.batch, options.timestamps) = (Some(batch), timestamps);
            let transcripts =
                transcribe_all(&mut transcriber, [sample(), long.clone(), Vec::new(), sample()], &options);
            transcripts.into_iter().map(|transcript| transcript.text).collect::<Vec<_>>()
        });
        assert_eq!(texts[0], texts[1]);
    }
}

#[test]
fn every_stored_tensor_is_used() {
    for model in models() {
        assert!(Engine::default().inspect(&model.location).unwrap().tensors.iter().all(|tensor| tensor.used));
    }
}
