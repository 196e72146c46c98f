//! The thread team. The caller works too, and waits only for tasks that another thread has already begun, so a
//! worker that the system has set aside delays nothing else. Workers spin across the short gaps between steps and
//! sleep when none comes.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long an idle worker stays awake: longer than the host's work between two decoding steps.
const SPIN_TIME: Duration = Duration::from_micros(300);
/// Polls between offers of the core to other threads.
const SPINS: usize = 512;

/// A task count, and what to do given a task and a thread's number.
struct Job<'a>(usize, &'a (dyn Fn(usize, usize) + Sync));

/// Keeps a value off the cache lines of its neighbours.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Board {
    /// Valid while `unfinished` is above zero.
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Board {
    /// Runs tasks until none is left to claim, and says whether there were any.
    fn work(&self, thread: usize) -> bool {
        let mut done = 0;
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: the claim belongs to the current job, whose owner waits in `Team::run` until this thread
            // reports it below.
            let Job(count, task) = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| task(count - left, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            done += 1;
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
        done > 0
    }

    fn serve(&self, thread: usize) {
        let mut idle_since = None;
        while !self.closed.load(Acquire) {
            for _ in 0..SPINS {
                if self.work(thread) {
                    idle_since = None;
                }
                std::hint::spin_loop();
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME {
                thread::yield_now();
                continue;
            }
            // Either this thread sees the new job, or `Team::run` sees the sleeper.
            self.sleepers.fetch_add(1, SeqCst);
            if self.unclaimed.load(SeqCst) == 0 {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
            idle_since = None;
        }
    }
}

/// Threads, each with its own scratch of type `L`.
pub struct Team<L> {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    locals: Vec<Padded<Mutex<L>>>,
}

/// How a matrix is cut into tasks.
#[derive(Clone, Copy)]
pub struct Grid {
    /// The matrix's columns.
    pub width: usize,
    /// The most rows in a tile.
    pub rows: usize,
    /// The most columns in a tile.
    pub columns: usize,
    /// Whether tiles are handed out down each column, rather than along each row.
    pub downwards: bool,
}

impl Grid {
    /// Tiles of whole rows.
    pub fn rows(width: usize, rows: usize) -> Self {
        Self { width, rows, columns: width, downwards: false }
    }
}

/// A rectangle of a matrix that one task alone may write.
pub struct Tile<'a, T> {
    matrix: *mut T,
    width: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Tile<'_, T> {
    #[inline]
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    #[inline]
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// This tile's columns of the matrix's row `row`.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: `Team::cut` borrows the matrix exclusively, and makes disjoint tiles inside it, each once.
        unsafe {
            std::slice::from_raw_parts_mut(self.matrix.add(row * self.width + self.columns.start), self.columns.len())
        }
    }
}

impl<L: Default + Send> Team<L> {
    /// A team of `threads`, counting the one that calls it.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let locals = (0..threads.max(1)).map(|_| Padded::default()).collect();
        let mut team = Self { board: Arc::default(), workers: Vec::new(), locals };
        for thread in 1..threads {
            let board = team.board.clone();
            team.workers
                .push(thread::Builder::new().name(format!("antiphon-{thread}")).spawn(move || board.serve(thread))?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.locals.len()
    }

    /// Calls `task` once with each number below `count`, and returns when all have finished.
    pub fn run(&mut self, count: usize, task: impl Fn(usize, &mut L) + Sync) {
        let (board, locals) = (&self.board, &self.locals);
        let task =
            |number, thread: usize| task(number, &mut locals[thread].0.lock().unwrap_or_else(PoisonError::into_inner));
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|number| task(number, 0));
        }
        let job = Job(count, &task);
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.0.store(count, Relaxed);
        board.unclaimed.store(count, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.workers.iter().take(count - 1).for_each(|worker| worker.thread().unpark());
        }
        board.work(0);
        let mut polls = 0;
        while board.unfinished.0.load(Acquire) > 0 {
            polls += 1;
            if polls % SPINS == 0 { thread::yield_now() } else { std::hint::spin_loop() }
        }
        assert!(!board.panicked.swap(false, Relaxed), "a task panicked");
    }

    /// Cuts `matrix` by `grid` and calls `task` with each tile.
    pub fn tiles<T: Send>(&mut self, matrix: &mut [T], grid: Grid, task: impl Fn(Tile<'_, T>, &mut L) + Sync) {
        let height = matrix.len() / grid.width;
        self.cut(matrix, grid, height.div_ceil(grid.rows), |band| height.min(band * grid.rows), task);
    }

    /// Like [`tiles`](Self::tiles), for bands of uneven height: each runs from one of `edges` to the next.
    pub fn bands<T: Send>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        edges: &[usize],
        columns: usize,
        task: impl Fn(Tile<'_, T>, &mut L) + Sync,
    ) {
        assert!(edges.is_sorted() && edges.last() == Some(&(matrix.len() / width)));
        self.cut(matrix, Grid { columns, ..Grid::rows(width, 0) }, edges.len() - 1, |band| edges[band], task);
    }

    /// `edge` gives the first row of each of `down` bands and the end of the last: rising, and inside the matrix.
    fn cut<T: Send>(
        &mut self,
        matrix: &mut [T],
        grid: Grid,
        down: usize,
        edge: impl Fn(usize) -> usize + Sync,
        task: impl Fn(Tile<'_, T>, &mut L) + Sync,
    ) {
        let across = grid.width.div_ceil(grid.columns);
        // An atomic is the safe way to show a pointer to other threads.
        let matrix = AtomicPtr::new(matrix.as_mut_ptr());
        self.run(down * across, |number, local| {
            let (y, x) =
                if grid.downwards { (number % down, number / down) } else { (number / across, number % across) };
            let (rows, columns) = (edge(y)..edge(y + 1), x * grid.columns..grid.width.min((x + 1) * grid.columns));
            task(Tile { matrix: matrix.load(Relaxed), width: grid.width, rows, columns, borrow: PhantomData }, local);
        });
    }
}

impl<L> Drop for Team<L> {
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so it has nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cell_is_visited_once_whether_workers_spin_or_sleep() {
        let (mut team, mut rng) = (Team::<()>::new(5).unwrap(), fastrand::Rng::with_seed(3));
        for round in 0..3000 {
            let grid = Grid {
                width: rng.usize(1..20),
                rows: rng.usize(1..5),
                columns: rng.usize(1..9),
                downwards: rng.bool(),
            };
            let mut matrix = vec![0; grid.width * rng.usize(..12)];
            team.tiles(&mut matrix, grid, |mut tile, ()| {
                for row in tile.rows() {
                    tile.columns().zip(tile.row(row)).for_each(|(column, cell)| *cell += row * grid.width + column + 1);
                }
            });
            assert!(matrix.iter().copied().eq(1..=matrix.len()));
            if round % 100 == 0 {
                thread::sleep(4 * SPIN_TIME);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_team_usable() {
        let mut team = Team::<()>::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| team.run(9, |number, ()| assert_ne!(number, 4)))).is_err());
        let total = AtomicUsize::new(0);
        team.run(9, |number, ()| _ = total.fetch_add(number, Relaxed));
        assert_eq!(total.into_inner(), 36);
    }
}
