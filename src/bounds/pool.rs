//! A bounded queue of jobs, and a fixed set of threads to run them.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded};

/// A refusal, with the job that was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the pool is full")]
pub struct Full<T>(pub T);

/// What to do with one job during [`Queue::turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Take,
    /// Take this one, and look at no more.
    TakeLast,
    Leave,
}

/// Jobs that are accepted and not yet started, oldest first. No list waits behind it: what does not
/// fit is refused.
#[derive(Debug)]
pub struct Queue<T> {
    sender: Sender<T>,
    receiver: Receiver<T>,
    size: usize,
}

impl<T> Queue<T> {
    /// An empty queue with room for `size` jobs.
    pub fn new(size: usize) -> Self {
        Self::holding(size, Vec::new())
    }

    /// A queue that keeps all of `jobs`, even more than `size`, and then stays full until it has
    /// shrunk below `size`.
    pub(crate) fn holding(size: usize, jobs: Vec<T>) -> Self {
        let (sender, receiver) = bounded(size.max(jobs.len()));
        for job in jobs {
            assert!(sender.try_send(job).is_ok(), "the channel was made to fit");
        }
        Self { sender, receiver, size }
    }

    /// The admission decision. It never blocks.
    pub fn offer(&mut self, job: T) -> Result<(), Full<T>> {
        // A channel that was made too large, to keep its jobs, must not take more.
        if self.sender.capacity() > Some(self.size.max(self.len())) {
            self.resize(self.size);
        }
        let answer = self.sender.try_send(job);
        #[cfg(test)]
        REFUSALS.set(REFUSALS.get() + usize::from(answer.is_err()));
        answer.map_err(|refusal| Full(refusal.into_inner()))
    }

    /// The oldest job. Take it only when it can start, so that a full queue means a full pool.
    pub fn take(&mut self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    /// Shows `choose` each job in order, and returns those that it takes. The others are sent back
    /// into the channel and keep their order. `TakeLast` ends the pass early only if no job has
    /// been sent back, as the order would otherwise change.
    pub(crate) fn turn(&mut self, mut choose: impl FnMut(&T) -> Choice) -> Vec<T> {
        let mut taken = Vec::new();
        let mut is_done = false;
        for (received, job) in self.receiver.try_iter().take(self.receiver.len()).enumerate() {
            let choice = if is_done { Choice::Leave } else { choose(&job) };
            if choice == Choice::Leave {
                assert!(self.sender.try_send(job).is_ok(), "its own place is free");
                continue;
            }
            taken.push(job);
            is_done = choice == Choice::TakeLast;
            if is_done && taken.len() == received + 1 {
                break;
            }
        }
        taken
    }

    /// Removes and returns the jobs for which `is_wanted` is true.
    pub(crate) fn pick(&mut self, mut is_wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        self.turn(|job| if is_wanted(job) { Choice::Take } else { Choice::Leave })
    }

    /// Drops the jobs that fail `keep`, which frees their room at once.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.pick(|job| !keep(job));
    }

    /// Changes the size, and loses no job.
    pub(crate) fn resize(&mut self, size: usize) {
        *self = Self::holding(size, self.receiver.try_iter().collect());
    }

    /// Jobs waiting.
    pub fn len(&self) -> usize {
        self.receiver.len()
    }

    /// Whether no job is waiting.
    pub fn is_empty(&self) -> bool {
        self.receiver.is_empty()
    }

    /// Jobs that could still be accepted.
    pub fn room(&self) -> usize {
        self.size.saturating_sub(self.len())
    }
}

#[cfg(test)]
thread_local!(static REFUSALS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// How often `try_send` has refused on this thread since the last call.
#[cfg(test)]
pub(crate) fn take_refusals() -> usize {
    REFUSALS.take()
}

/// A fixed set of threads that takes work only while one of them is idle.
#[derive(Debug)]
pub struct Pool {
    threads: rayon::ThreadPool,
    started: Vec<JoinHandle<()>>,
    idle: Arc<AtomicUsize>,
}

fn join_all(threads: Vec<JoinHandle<()>>) {
    for thread in threads {
        let _ = thread.join();
    }
}

impl Pool {
    /// Starts `size` threads, at least one, named after `name`.
    pub fn new(name: &'static str, size: usize) -> io::Result<Self> {
        let mut started = Vec::new();
        let built = rayon::ThreadPoolBuilder::new()
            .num_threads(size.max(1))
            .spawn_handler(|worker| {
                let thread = thread::Builder::new().name(format!("{name}-{}", worker.index()));
                started.push(thread.spawn(|| worker.run())?);
                Ok(())
            })
            // Without a handler, a panic in `done` would abort the process.
            .panic_handler(drop)
            .build();
        match built {
            Ok(threads) => {
                Ok(Self { idle: Arc::new(threads.current_num_threads().into()), threads, started })
            }
            Err(error) => {
                // The threads that did start are given back to the system, for a smaller pool to use.
                join_all(started);
                Err(io::Error::other(error))
            }
        }
    }

    /// Waits until the work under way has ended, and the threads with it.
    pub(crate) fn join(self) {
        drop(self.threads);
        join_all(self.started);
    }

    /// Threads that could take a job now.
    pub fn idle(&self) -> usize {
        self.idle.load(Ordering::Acquire)
    }

    /// Runs `work(job)` on an idle thread, counts that thread as idle again, and then calls `done`
    /// with the result, or with `None` if `work` panicked.
    pub fn try_run<J: Send + 'static, R>(
        &self,
        job: J,
        work: impl FnOnce(J) -> R + Send + 'static,
        done: impl FnOnce(Option<R>) + Send + 'static,
    ) -> Result<(), Full<J>> {
        // rayon's own queue has no bound, so it is never handed more than it can start.
        let taken =
            self.idle.fetch_update(Ordering::AcqRel, Ordering::Acquire, |n| n.checked_sub(1));
        if taken.is_err() {
            return Err(Full(job));
        }
        let idle = Arc::clone(&self.idle);
        self.threads.spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(job))).ok();
            idle.fetch_add(1, Ordering::AcqRel);
            done(result);
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_means_unchanged_a_full_queue_hands_the_job_back() {
        let mut queue = Queue::new(2);
        assert_eq!([1, 2, 3].map(|job| queue.offer(job)), [Ok(()), Ok(()), Err(Full(3))]);
        queue.retain(|job| *job != 1);
        assert_eq!(queue.offer(3), Ok(()));
        assert_eq!([queue.take(), queue.take(), queue.take()], [Some(2), Some(3), None]);
    }

    #[test]
    fn accepted_means_finished_a_smaller_queue_keeps_its_jobs_and_stays_full() {
        let mut queue = Queue::holding(3, vec![1, 2, 3]);
        queue.resize(1);
        for job in 1..=3 {
            assert_eq!((queue.room(), queue.offer(9)), (0, Err(Full(9))));
            assert_eq!(queue.take(), Some(job));
        }
        assert_eq!([queue.offer(4), queue.offer(5)], [Ok(()), Err(Full(5))]);
    }

    #[test]
    fn a_turn_keeps_the_order_of_the_jobs_that_stay_even_in_an_over_full_queue() {
        let mut queue = Queue::holding(2, vec![1, 2, 3, 4, 5, 6]);
        let mut looked_at = Vec::new();
        let mut take_until = |skipped, last| {
            queue.turn(|job| {
                looked_at.push(*job);
                match *job {
                    job if job == skipped => Choice::Leave,
                    job if job == last => Choice::TakeLast,
                    _ => Choice::Take,
                }
            })
        };
        assert_eq!([take_until(0, 1), take_until(2, 4)], [vec![1], vec![3, 4]]);
        assert_eq!(looked_at, [1, 2, 3, 4]);
        assert_eq!(queue.offer(7), Err(Full(7)));
        assert_eq!(queue.pick(|_| true), [2, 5, 6]);
    }

    #[test]
    fn a_busy_pool_refuses_and_a_panic_costs_no_thread() {
        let pool = Pool::new("test", 1).unwrap();
        let (release, held) = bounded::<()>(0);
        let (report, reports) = bounded(2);
        let done = move |result: Option<u8>| report.send(result).unwrap();
        pool.try_run(held, |held| panic!("{:?}", held.recv()), done.clone()).unwrap();
        assert_eq!(pool.try_run(7, |n| n, done.clone()), Err(Full(7)));
        drop(release);
        assert_eq!((reports.recv(), pool.idle()), (Ok(None), 1));
        pool.try_run(7, |n| n, done).unwrap();
        assert_eq!(reports.recv(), Ok(Some(7)));
    }
}
