//! The public encoder and decoder.

use antiphon::{Audio, Codec, Codes, Device, Engine, Error, Precision};
use antiphon_graph::conformance::relative_error;
use serde_json::{Value, json};

use super::{CODECS, Fixture, RoundTrip};
use crate::{fixture::Written, values::check};

fn open(files: &Written) -> Result<Codec, Error> {
    Engine::default().device(Device::Cpu).precision(Precision::F32).threads(1).codec(files.path.to_str().unwrap())
}

fn failure<T>(result: Result<T, Error>) -> String {
    result.err().expect("an error").to_string()
}

#[test]
fn samples_may_come_in_pieces_of_any_length() {
    let fixture = Fixture::<RoundTrip>::tiny("mimi");
    let (files, expected) = (fixture.write(), &fixture.expected.codes);
    let codec = open(&files).unwrap();
    let samples = fixture.noise(expected.len() * codec.frame_samples());
    for codebooks in 1..=codec.codebooks() {
        let (mut encoder, mut codes) = (codec.encoder(codebooks).unwrap(), Vec::new());
        samples.chunks(7usize.pow(codebooks as u32 - 1)).for_each(|piece| encoder.push(piece, &mut codes).unwrap());
        assert!(codes.chunks(codebooks).eq(expected.iter().map(|frame| &frame[..codebooks])));
        assert_eq!(encoder.encode(Audio::samples(samples.clone(), codec.rate())).unwrap().codes.values(), codes);
    }

    let mut encoder = codec.encoder(4).unwrap();
    let mut encode = |samples: &[f32]| encoder.encode(Audio::samples(samples.into(), codec.rate())).unwrap().codes;
    assert_eq!(encode(&samples[..50]), encode(&[&samples[..50], &[0.0; 46]].concat()));
    assert_eq!([0, 1, 48, 49].map(|len| encode(&samples[..len]).frames()), [0, 1, 1, 2]);
    assert!(failure(encoder.push(&[f32::NAN], &mut Vec::new())).contains("NaN"));
    assert!([0, 7].into_iter().all(|count| failure(codec.encoder(count)).contains("1 to 6 codebooks")));
}

#[test]
fn streams_decode_apart_and_bad_codes_move_none() {
    for name in CODECS {
        let fixture = Fixture::<RoundTrip>::tiny(name);
        let (files, codes) = (fixture.write(), fixture.expected.codes.concat());
        let codec = open(&files).unwrap();
        let (mut decoder, codebooks, mut whole) = (codec.decoder().unwrap(), codec.codebooks(), Vec::new());
        decoder.push(&codes[..codebooks], codebooks, &mut Vec::new()).unwrap();
        let collect = |samples: &[f32]| {
            whole.extend_from_slice(samples);
            Ok::<_, Error>(())
        };
        decoder.decode(&Codes::new(codes.clone(), codebooks).unwrap(), collect).unwrap();
        check(name, fixture.expected.samples.error(&whole), 1e-4);

        let (mut found, (first, rest)) = ([Vec::new(), Vec::new()], codes.split_at(3 * codebooks));
        let mut push = |streams: &[(usize, &[u32])], codebooks| {
            decoder.push_streams(streams, codebooks, |stream, samples| found[stream].extend_from_slice(samples))
        };
        push(&[(1, first), (0, &[])], codebooks).unwrap();
        assert!(
            failure(push(&[(0, &[0, 0]), (1, &[0, 0, 0, 64])], 2)).contains("frame 1 has the code 64 in codebook 1")
        );
        assert!(failure(push(&[(0, &[0; 3])], 2)).contains("not whole frames"));
        assert!(failure(push(&[(0, &[0; 3])], 0)).contains("not whole frames"));
        assert!(failure(push(&[(0, &[0; 7])], 7)).contains("there are 7 codebooks"));
        assert!(failure(push(&[(0, &[0]), (0, &[0])], 1)).contains("named twice"));
        push(&[(0, &codes), (1, rest)], codebooks).unwrap();
        found.iter().for_each(|found| check(name, relative_error(found, &whole), 1e-4));
    }
}

#[test]
fn the_default_precisions_are_those_that_trained_mimi_is_held_to() {
    let files = Fixture::<RoundTrip>::tiny("mimi").write();
    let codec = Engine::default().device(Device::Cpu).codec(files.path.to_str().unwrap()).unwrap();
    let precisions = [codec.encoder(1).unwrap().precision(), codec.decoder().unwrap().precision()];
    assert_eq!(precisions, [Precision::F32, Precision::Bf16]);
}

#[test]
fn impossible_configs_are_refused() {
    let cases = [
        ("mimi", "/use_causal_conv", json!(false), "causal"),
        ("mimi", "/upsampling_ratios", json!(vec![200; 40]), "a frame may have"),
        ("mimi", "/upsampling_ratios", json!([4, 0]), "nonzero"),
        ("mimi", "/compress", json!(9), "compress"),
        ("mimi", "/num_key_value_heads", json!(3), "heads"),
        ("mimi", "/hidden_act", json!("relu"), "hidden_act"),
        ("mimi", "/rope_parameters/rope_type", json!("yarn"), "unscaled"),
        ("mimi", "/codebook_size", json!(1u64 << 40), "above the limit"),
        ("mimi", "/codebook_size", json!(128), "has shape [64, 24]"),
        ("mimi", "/num_quantizers", json!(7), "has no tensor"),
        ("qwen3-tts", "/decoder_config/upsample_rates", json!([4, 4]), "differ in their frames"),
        ("qwen3-tts", "/decoder_config/num_quantizers", json!(7), "differ in their frames or codebooks"),
        ("qwen3-tts", "/decoder_config/decoder_dim", json!(3), "too small"),
    ];
    for (name, key, value, cause) in cases {
        let fixture = Fixture::<RoundTrip>::tiny(name);
        let mut config: Value = fixture.config.clone();
        *config.pointer_mut(key).unwrap() = value;
        let message = failure(open(&fixture.write_as(&config, "")).and_then(|codec| codec.decoder()));
        assert!(message.contains(cause), "{key}: {message}");
    }
}
