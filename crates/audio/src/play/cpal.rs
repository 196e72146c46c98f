//! The default device of macOS and Windows.

use std::{
    io,
    sync::mpsc::{self, SyncSender, TrySendError},
    thread,
    time::{Duration, Instant},
};

use cpal::traits::{DeviceTrait, HostTrait, StreamTrait};

/// Samples that wait for the device's callback, as a share of a second.
const QUEUES_PER_SECOND: u32 = 5;
const POLL: Duration = Duration::from_millis(10);
/// A device that takes nothing for this long is gone. Bluetooth ones need seconds to wake.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Device {
    /// Plays until it is dropped.
    _stream: cpal::Stream,
    queue: SyncSender<f32>,
    rate: u32,
}

impl Device {
    /// The device keeps its own rate.
    pub fn open(_rate: u32) -> io::Result<Self> {
        let device = cpal::default_host().default_output_device();
        let device = device.ok_or_else(|| io::Error::other("there is no sound device"))?;
        let config = device.default_output_config().map_err(io::Error::other)?.config();
        let (rate, channels) = (config.sample_rate, usize::from(config.channels));
        let (queue, samples) = mpsc::sync_channel((rate / QUEUES_PER_SECOND) as usize);
        let fill = move |frames: &mut [f32], _: &cpal::OutputCallbackInfo| {
            frames.chunks_mut(channels).for_each(|frame| frame.fill(samples.try_recv().unwrap_or(0.0)));
        };
        // Some errors are only glitches. One that stops the stream shows in `play`.
        let stream = device.build_output_stream(config, fill, |_| {}, None).map_err(io::Error::other)?;
        stream.play().map_err(io::Error::other)?;
        Ok(Self { _stream: stream, queue, rate })
    }

    pub fn rate(&self) -> u32 {
        self.rate
    }

    pub fn play(&mut self, samples: &[f32]) -> io::Result<()> {
        let start = Instant::now();
        for sample in samples {
            while let Err(error) = self.queue.try_send(sample.clamp(-1.0, 1.0)) {
                if matches!(error, TrySendError::Disconnected(_)) || start.elapsed() > PATIENCE {
                    return Err(io::Error::other("the sound device has stopped"));
                }
                thread::sleep(POLL);
            }
        }
        Ok(())
    }

    /// Silence pushes the last samples through the queue, and then through the device's own buffer.
    pub fn drain(mut self) -> io::Result<()> {
        self.play(&vec![0.0; (2 * self.rate / QUEUES_PER_SECOND) as usize])
    }
}
