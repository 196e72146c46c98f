//! Speech that has been through Mimi and back.

use super::*;

const CODEBOOKS: usize = 8;
/// Of Moonshine Tiny, in percent, on the clips after transformers' Mimi in f32 has encoded and decoded them.
const REFERENCE_ERROR_RATE: f64 = 17.12;

#[test]
fn speech_is_as_intelligible_as_after_the_reference() {
    let Ok(name) = env::var("ANTIPHON_TEST_MIMI") else { return println!("skipped: ANTIPHON_TEST_MIMI is not set") };
    let (_turn, Some(mut speech)) = (turn(), Speech::find()) else { return };
    let Some(moonshine) = models().into_iter().find(|model| model.name == "moonshine-tiny") else { return };
    let codec = Engine::default().device(Device::Cpu).codec(&name).unwrap();
    let (mut encoder, mut decoder) = (codec.encoder(CODEBOOKS).unwrap(), codec.decoder().unwrap());
    for clip in &mut speech.clips {
        let (codes, mut samples) = (encoder.encode(Audio::samples(clip.samples.clone(), SPEECH_RATE)), Vec::new());
        decoder.reset();
        decoder.push(codes.unwrap().codes.values(), CODEBOOKS, &mut samples).unwrap();
        clip.samples = Audio::samples(samples, codec.rate()).into_samples().unwrap();
    }
    let rate =
        speech.error_rate(&speech.transcribe(&mut moonshine.load(Precision::Auto), &TranscribeOptions::default()));
    println!("{rate:.2}% on {} clips", speech.clips.len());
    assert!(rate <= REFERENCE_ERROR_RATE + 1.0);
}
