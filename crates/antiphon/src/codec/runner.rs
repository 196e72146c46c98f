//! One model of audio on a device, and how far each of its streams has come.

use std::time::Duration;

use antiphon_graph::{Call, Graph, Input, MAX_SLOTS, Outputs, Plan, ProgramId, Segment, Session};

use crate::{Device, DeviceInfo, Engine, Error, Precision};

/// The most frames of a stream in one call. On a CPU, more would push the rows near the sample rate out of the cache.
const CPU_FRAMES: usize = 16;
const GPU_FRAMES: usize = 64;

pub(super) struct Runner {
    session: Session,
    program: ProgramId,
    /// By slot, in rows of input.
    positions: Vec<usize>,
    pub precision: Precision,
    pub most_frames: usize,
}

/// A small error in what an encoder finds changes a code, and with it all the later codes of its frame.
pub(super) fn exact_by_default(precision: Precision) -> Precision {
    if precision == Precision::Auto { Precision::F32 } else { precision }
}

impl Runner {
    pub fn load(
        engine: &Engine,
        device: &DeviceInfo,
        (graph, program): (&Graph, ProgramId),
        precision: Precision,
    ) -> Result<Self, Error> {
        Ok(Self {
            session: Session::new(graph, device.load(&Plan::new(graph), precision, engine.threads)?),
            program,
            positions: vec![0; MAX_SLOTS],
            precision: device.resolve(precision),
            most_frames: if device.device == Device::Cpu { CPU_FRAMES } else { GPU_FRAMES },
        })
    }

    /// Takes each `(slot, rows)` on from where it ended, or after a failure from the start.
    pub fn run(&mut self, streams: impl IntoIterator<Item = (usize, usize)>, input: &[f32]) -> Result<&Outputs, Error> {
        let segment = |(slot, len)| Segment { slot, position: std::mem::take(&mut self.positions[slot]), len };
        let segments: Vec<_> = streams.into_iter().map(segment).collect();
        let outputs = self.session.run(&Call::new(self.program, &segments, Input::Values(input)))?;
        segments.iter().for_each(|segment| self.positions[segment.slot] = segment.position + segment.len);
        Ok(outputs)
    }

    pub fn reset(&mut self, slot: usize) {
        self.positions.get_mut(slot).into_iter().for_each(|position| *position = 0);
    }

    pub fn elapsed(&self) -> Duration {
        self.session.timings().map(|(_, time)| time).sum()
    }
}
