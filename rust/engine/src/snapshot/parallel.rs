//! Hashes many pieces of memory or of files, on as many threads as they are worth.

use std::sync::Mutex;
use std::thread;

/// Less than this isn't worth starting a thread for.
const BYTES_PER_THREAD: usize = 4 << 20;

/// `work` of each item, in order. `bytes` is the size of them all.
pub(super) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    bytes: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().expect("nothing panics under this lock").next();
    let drain = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    let threads = match bytes / BYTES_PER_THREAD {
        0 | 1 => 1,
        worth => worth.min(thread::available_parallelism().map_or(1, usize::from)),
    };
    thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, drain));
        drain();
    });
    results.into_iter().flatten().collect()
}
