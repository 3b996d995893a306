//! The thread that a model computes on, and what a fork means for it.

use std::io;
use std::sync::{Mutex, mpsc};
use std::thread::{self, JoinHandle, Thread};

use rushlight_plan::{Error, Result, lock};

use crate::process::Process;

pub(crate) struct EngineThread {
    handle: Thread,
    joiner: Mutex<Option<JoinHandle<()>>>,
    process: Process,
}

impl EngineThread {
    /// Starts a thread that `bind`s itself to its NUMA node, and if it could, goes on to `serve`.
    pub fn start<T: Send + 'static>(
        state: T,
        bind: impl FnOnce(&T) -> io::Result<()> + Send + 'static,
        serve: impl FnOnce(T) + Send + 'static,
    ) -> Result<Self> {
        let (report, bound) = mpsc::channel();
        let run = move || {
            let result = bind(&state);
            let is_bound = result.is_ok();
            _ = report.send(result);
            if is_bound {
                serve(state);
            }
        };
        let failed = |error| Error::Failed(format!("can't start the engine thread: {error}"));
        let joiner = thread::Builder::new().name("rushlight".into()).spawn(run).map_err(failed)?;
        bound.iter().take(1).try_for_each(|result| result.map_err(failed))?;
        let (handle, process) = (joiner.thread().clone(), Process::current());
        Ok(Self { handle, joiner: Mutex::new(Some(joiner)), process })
    }

    /// Fails in the child of a fork.
    pub fn check(&self) -> Result<()> {
        self.process.check()
    }

    pub fn handle(&self) -> &Thread {
        &self.handle
    }

    /// Waits for the thread to end, unless it stayed in the parent of a fork.
    pub fn join(&self) {
        if self.check().is_ok() {
            // A panic of the thread has been printed, and has failed its requests.
            let _ = lock(&self.joiner).take().map(JoinHandle::join);
        }
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        if self.check().is_err() {
            // The child of a fork has no such thread to detach.
            std::mem::forget(self.joiner.get_mut().map(Option::take));
        }
    }
}
