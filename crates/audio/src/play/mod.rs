//! Sound on the speakers.

#[cfg_attr(target_os = "linux", path = "alsa.rs")]
#[cfg_attr(not(target_os = "linux"), path = "cpal.rs")]
mod device;

use std::{
    io,
    panic::resume_unwind,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
};

use device::Device;

use crate::resample::{Resampler, check_rate};

const BLOCKS_PER_SECOND: u32 = 50;
/// How far the writer may be ahead of what is heard. That lead covers the pause before each piece of a long text.
const QUEUED_SECONDS: u32 = 10;

/// Plays mono samples on the default device. After a drop, what was written still plays while the process lives.
pub struct Player {
    queue: SyncSender<Vec<f32>>,
    block: usize,
    /// `None` once its error has been given.
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Player {
    /// Opens the default device for samples of `rate` Hz.
    pub fn open(rate: u32) -> io::Result<Self> {
        check_rate(rate).map_err(io::Error::other)?;
        let (queue, blocks) = mpsc::sync_channel::<Vec<f32>>((QUEUED_SECONDS * BLOCKS_PER_SECOND) as usize);
        let (opened, opening) = mpsc::channel();
        let thread = thread::Builder::new().name("antiphon-player".into()).spawn(move || {
            let (mut device, mut samples) = (Device::open(rate)?, Vec::new());
            let mut resampler = Resampler::new(rate, device.rate()).map_err(io::Error::other)?;
            let _ = opened.send(());
            for block in blocks {
                resampler.push(&block, &mut samples);
                device.play(&std::mem::take(&mut samples))?;
            }
            resampler.finish(&mut samples);
            device.play(&samples)?;
            device.drain()
        })?;
        let mut player = Self { queue, block: (rate / BLOCKS_PER_SECOND) as usize, thread: Some(thread) };
        opening.recv().or_else(|_| join(player.thread.take()))?;
        Ok(player)
    }

    /// Queues samples. It waits only when several seconds are queued already.
    pub fn write(&mut self, samples: &[f32]) -> io::Result<()> {
        let queued = samples.chunks(self.block).try_for_each(|block| self.queue.send(block.into()));
        queued.or_else(|_| join(self.thread.take()))
    }

    /// Waits until everything has been heard.
    pub fn finish(self) -> io::Result<()> {
        drop(self.queue);
        join(self.thread)
    }
}

fn join(thread: Option<JoinHandle<io::Result<()>>>) -> io::Result<()> {
    let thread = thread.ok_or_else(|| io::Error::other("the sound device has failed"))?;
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
