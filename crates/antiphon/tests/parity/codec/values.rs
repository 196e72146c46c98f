//! Random models against the upstream classes.

use antiphon_graph::{Precision, conformance::tolerance};
use antiphon_models::SpeakerEncoder;
use antiphon_weights::Checkpoint;
use serde::Deserialize;
use serde_json::json;

use super::{CODECS, Fixture, RoundTrip, coders, decode, encode, run};
use crate::{
    backends::Backend,
    fixture::{Thinned, Written},
    values::check,
};

fn check_codec(name: &str, fixture: &Fixture<RoundTrip>, files: &Written) {
    let ((backends, _turn), [encoder, decoder]) = (Backend::all(), coders(&files.path));
    let RoundTrip { codes, samples, from_few, .. } = &fixture.expected;
    for backend in backends.iter().filter(|backend| fixture.is_tiny || backend.is_fast()) {
        let (case, audio) =
            (format!("{name} on {}", backend.name()), fixture.noise(codes.len() * encoder.frame_samples));
        assert_eq!(&encode(&mut backend.load_graph(&encoder.graph, Precision::F32), &encoder, &audio), codes, "{case}");
        for precision in [Precision::F32, Precision::Bf16, Precision::Int8] {
            let session = &mut backend.load_graph(&decoder.graph, precision);
            for (expected, codebooks) in [(samples, decoder.codebooks)].into_iter().chain(from_few.iter().zip([3])) {
                let error = expected.error(&decode(session, &decoder, codes, codebooks));
                check(&format!("{case} in {precision:?} from {codebooks} codebooks"), error, tolerance(precision));
            }
        }
    }
}

#[test]
fn codes_and_samples_are_those_of_upstream() {
    for name in CODECS {
        let fixture = Fixture::chosen(name);
        check_codec(name, &fixture, &fixture.write());
    }
}

#[test]
fn mimi_is_the_same_inside_csm() {
    let fixture = Fixture::tiny("mimi");
    let files = fixture.write_as(&json!({"model_type": "csm", "codec_config": fixture.config}), "codec_model.");
    check_codec("csm", &fixture, &files);
}

#[test]
fn outlier_channels_survive_rounding() {
    let ((backends, _turn), fixture) = (Backend::all(), Fixture::<RoundTrip>::tiny("outliers"));
    let (files, RoundTrip { codes, samples, rounding_errors, .. }) = (fixture.write(), &fixture.expected);
    let ([_, decoder], most) = (coders(&files.path), 1.5 * rounding_errors["int8"]);
    assert!(most < rounding_errors["int8 by row"] / 2.0, "the fixture cannot tell rows from blocks");
    for backend in &backends {
        let found =
            decode(&mut backend.load_graph(&decoder.graph, Precision::Int8), &decoder, codes, decoder.codebooks);
        check(&format!("outliers on {}", backend.name()), samples.error(&found), most);
    }
}

#[derive(Deserialize)]
struct Voice {
    features: Thinned,
    vector: Thinned,
}

#[test]
fn the_speaker_vector_is_that_of_upstream_alone_and_in_a_batch() {
    let ((backends, _turn), fixture) = (Backend::all(), Fixture::<Voice>::chosen("speaker"));
    let files = fixture.write();
    let model = SpeakerEncoder::describe(&files.path, &Checkpoint::open(&files.path).unwrap()).unwrap();
    let features = model.features(&[fixture.noise(9000), vec![0.0; 2000], fixture.noise(9000)].concat());
    let (shortest, most) = (model.features(&fixture.noise(model.least_samples)), tolerance(Precision::F32));
    check("features", fixture.expected.features.error(&features), most);
    for backend in backends.iter().filter(|backend| fixture.is_tiny || backend.is_fast()) {
        let session = &mut backend.load_graph(&model.graph, Precision::F32);
        let alone = run(session, model.program, model.bins, &[(0, 0, &features)]).remove(0);
        let second = run(session, model.program, model.bins, &[(0, 0, &shortest), (1, 0, &features)]).remove(0);
        for vector in [&alone, &second[model.width..]] {
            check(&format!("speaker on {}", backend.name()), fixture.expected.vector.error(vector), most);
        }
    }
}
