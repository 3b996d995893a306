//! How the engine thread wakes a waiting caller without ever touching Python.

use std::io::{Read, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{self, Wake};
use std::time::Duration;

use pyo3::prelude::*;

/// The longest that a blocking wait goes without letting Python handle signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// What a request is polled with.
#[pyclass(frozen, module = "rushlight._core")]
pub struct Waker(pub task::Waker);

/// Wakes a blocked thread.
#[pyclass(frozen, module = "rushlight._core")]
pub struct ThreadWakeups(Arc<Flag>);

#[derive(Default)]
struct Flag {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        *self.raised.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_one();
    }
}

#[pymethods]
impl ThreadWakeups {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn waker(&self) -> Waker {
        Waker(Arc::clone(&self.0).into())
    }

    /// Blocks until woken, or for `SIGNAL_INTERVAL` at most.
    fn wait(&self, py: Python<'_>) {
        py.detach(|| {
            let raised = self.0.raised.lock().unwrap_or_else(PoisonError::into_inner);
            let waited =
                self.0.changed.wait_timeout_while(raised, SIGNAL_INTERVAL, |raised| !*raised);
            *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
        });
    }
}

/// Wakes an event loop, through one socket however many of its tasks wait.
#[pyclass(frozen, module = "rushlight._core")]
pub struct LoopWakeups(Arc<Channel>);

/// A socket pair, and the keys of the tasks that have been woken.
///
/// Both ends live as long as any waker, so a write never meets a closed or reused descriptor.
struct Channel {
    reader: socket::Stream,
    writer: socket::Stream,
    woken: Mutex<Vec<u64>>,
}

/// The waker of one task, which the event loop knows by `key`.
struct TaskWaker {
    channel: Arc<Channel>,
    key: u64,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let Self { channel, key } = &*self;
        let mut woken = channel.woken.lock().unwrap_or_else(PoisonError::into_inner);
        woken.push(*key);
        if woken.len() == 1 {
            // The socket holds one byte at most, so this neither blocks nor fails.
            let _ = (&channel.writer).write(&[1]);
        }
    }
}

#[pymethods]
impl LoopWakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = socket::pair()?;
        Ok(Self(Arc::new(Channel { reader, writer, woken: Mutex::default() })))
    }

    fn fileno(&self) -> socket::Number {
        socket::number(&self.0.reader)
    }

    fn waker(&self, key: u64) -> Waker {
        Waker(Arc::new(TaskWaker { channel: Arc::clone(&self.0), key }).into())
    }

    /// The keys of the wakers that have fired since the last call.
    fn take_woken(&self) -> PyResult<Vec<u64>> {
        let mut woken = self.0.woken.lock().unwrap_or_else(PoisonError::into_inner);
        if !woken.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut woken))
    }
}

#[cfg(unix)]
mod socket {
    use std::io;
    use std::os::fd::AsRawFd;
    pub use std::os::fd::RawFd as Number;
    pub use std::os::unix::net::UnixStream as Stream;

    pub fn pair() -> io::Result<(Stream, Stream)> {
        Stream::pair()
    }

    pub fn number(stream: &Stream) -> Number {
        stream.as_raw_fd()
    }
}

/// Windows has no socket pairs and can't select on a pipe, so this is a connection on loopback.
#[cfg(windows)]
mod socket {
    use std::io;
    pub use std::net::TcpStream as Stream;
    use std::net::{Ipv4Addr, TcpListener};
    use std::os::windows::io::AsRawSocket;
    pub use std::os::windows::io::RawSocket as Number;

    pub fn pair() -> io::Result<(Stream, Stream)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let writer = Stream::connect(listener.local_addr()?)?;
        // Without this, a byte would wait until the one before it is acknowledged.
        writer.set_nodelay(true)?;
        loop {
            // Another process may have connected first.
            let (reader, peer) = listener.accept()?;
            if peer == writer.local_addr()? {
                return Ok((reader, writer));
            }
        }
    }

    pub fn number(stream: &Stream) -> Number {
        stream.as_raw_socket()
    }
}
