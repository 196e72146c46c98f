//! Spreads host work over the cores.

use std::{
    num::NonZero,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use antiphon_graph::Error;

const COPYING_THREADS: usize = 4;

/// `work` of every item, in order, or the first error that a thread met.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R, Error> + Sync) -> Result<Vec<R>, Error> {
    if items.is_empty() {
        return Ok(Vec::new());
    }
    let next = AtomicUsize::new(0);
    let drain = || {
        let indices =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&at| at < items.len());
        indices.map(|at| Ok((at, work(&items[at])?))).collect::<Result<Vec<_>, Error>>()
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(items.len());
    let mut results = Vec::new();
    thread::scope(|scope| {
        // Compilers recurse deeply.
        let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, drain);
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.map(|worker| worker.join())).collect();
        outcomes.into_iter().try_for_each(|outcome| {
            let joined = outcome.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
            results.extend(joined.map_err(|_| Error::Device("a thread that prepares the GPU panicked".into()))??);
            Ok::<_, Error>(())
        })
    })?;
    results.sort_by_key(|&(at, _)| at);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Copies megabytes faster than one core's share of the memory bandwidth allows.
pub fn copy(from: &[u32], to: &mut [u32]) {
    let part = from.len().div_ceil(COPYING_THREADS).max(1);
    let parts = Mutex::new(from.chunks(part).zip(to.chunks_mut(part)));
    let next = || parts.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || std::iter::from_fn(next).for_each(|(from, to)| to.copy_from_slice(from));
    thread::scope(|scope| {
        // This thread does the part of any that cannot start.
        (1..COPYING_THREADS).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, drain)));
        drain();
    });
}
