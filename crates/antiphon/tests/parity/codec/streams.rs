//! However streams are cut up and put together, each gives what it would whole and alone.

use antiphon_graph::{
    Precision, Session,
    conformance::{relative_error, tolerance},
};
use antiphon_models::Coder;

use super::{CODECS, Fixture, RoundTrip, coders, interleaved, rows, run};
use crate::backends::Backend;

/// One direction, with an input of whole frames.
struct Direction<'a> {
    coder: &'a Coder,
    input: Vec<f32>,
    width: usize,
    /// Values for each frame, in the input and in the result.
    frame: [usize; 2],
}

impl Direction<'_> {
    /// Streams that each have a slot, start at some frame of the input and take so many frames at a time.
    fn together(&self, session: &mut Session, streams: &[(usize, usize, usize)]) -> Vec<Vec<f32>> {
        let ([frame_in, frame_out], mut results) = (self.frame, vec![Vec::new(); streams.len()]);
        for step in 0.. {
            let chunk = |(index, &(slot, first, frames)): (usize, &(usize, usize, usize))| {
                let rows = self.input[first * frame_in..].chunks(frames * frame_in).nth(step)?;
                Some((index, (slot, step * frames * frame_in / self.width, rows)))
            };
            let (indices, chunks): (Vec<_>, Vec<_>) = streams.iter().enumerate().filter_map(chunk).unzip();
            if chunks.is_empty() {
                break;
            }
            let mut values = interleaved(&run(session, self.coder.program, self.width, &chunks)).into_iter();
            for (index, (_, _, rows)) in indices.into_iter().zip(chunks) {
                results[index].extend(values.by_ref().take(rows.len() / frame_in * frame_out));
            }
        }
        results
    }
}

#[test]
fn chunks_batches_and_reused_slots_equal_the_whole_alone() {
    let (backends, _turn) = Backend::all();
    for name in CODECS {
        let fixture = Fixture::<RoundTrip>::tiny(name);
        let (files, codes) = (fixture.write(), &fixture.expected.codes);
        let ([encoder, decoder], all) = (coders(&files.path), codes.len());
        let Coder { codebooks, frame_samples, .. } = decoder;
        let (audio, frame) = (fixture.noise(all * frame_samples), [frame_samples, codebooks]);
        let directions = [
            Direction { coder: &encoder, input: audio, width: 1, frame },
            Direction { coder: &decoder, input: rows(codes, codebooks), width: codebooks, frame: [frame[1], frame[0]] },
        ];
        for (backend, direction) in backends.iter().flat_map(|backend| directions.iter().map(move |one| (backend, one)))
        {
            let session = &mut backend.load_graph(&direction.coder.graph, Precision::F32);
            // The first two have fresh slots.
            let [whole, late] =
                [(0, 0), (1, 7)].map(|(slot, first)| direction.together(session, &[(slot, first, all)]));
            let cases: [&[_]; 3] = [&[(1, 0, 1)], &[(0, 7, 3)], &[(2, 7, 1), (0, 0, 3), (1, 7, all), (5, 0, 17)]];
            for streams in cases {
                for (stream, found) in streams.iter().zip(direction.together(session, streams)) {
                    let error = relative_error(&found, if stream.1 == 0 { &whole[0] } else { &late[0] });
                    assert!(error < tolerance(Precision::F32), "{name} {stream:?} on {}: {error}", backend.name());
                }
            }
        }
    }
}
