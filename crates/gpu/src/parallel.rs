//! Spreads load-time work over the cores.

use std::{
    num::NonZero,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use antiphon_graph::Error;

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
