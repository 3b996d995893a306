//! The memory of the KV cache: counted pages under one budget.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rushlight_kernels::{Buffer, f16};

use crate::{Error, Result};

/// Hands out pages up to a budget. Memory is taken as it is used, and returned with the page.
pub struct KvPool {
    page_len: usize,
    capacity: usize,
    used: Arc<AtomicUsize>,
}

impl KvPool {
    /// A pool of at most `capacity` pages of `page_len` values.
    pub fn new(page_len: usize, capacity: usize) -> Self {
        Self { page_len, capacity, used: Arc::default() }
    }

    /// Pages in use.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Pages left in the budget.
    pub fn free(&self) -> usize {
        self.capacity - self.used()
    }

    /// Takes one of the [`free`](Self::free) pages.
    pub fn allocate(&mut self) -> Result<Page> {
        assert!(self.free() > 0, "the KV budget is spent");
        let values = Buffer::huge(self.page_len).map_err(|error| {
            Error::Failed(format!("no memory for the KV cache ({error}); lower kv_memory"))
        })?;
        self.used.fetch_add(1, Relaxed);
        Ok(Page(Arc::new(Memory { values, used: Arc::clone(&self.used) })))
    }
}

/// A counted reference to the keys and values of a run of positions, in every layer.
///
/// A page holds no pointers and has one layout on every machine. Attention only reads it, and
/// only its sole holder may write it.
#[derive(Clone)]
pub struct Page(Arc<Memory>);

struct Memory {
    values: Buffer<f16>,
    used: Arc<AtomicUsize>,
}

impl Page {
    pub(crate) fn values(&self) -> &[f16] {
        &self.0.values
    }

    pub(crate) fn values_mut(&mut self) -> &mut [f16] {
        &mut Arc::get_mut(&mut self.0).expect("a shared page is never written").values
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.used.fetch_sub(1, Relaxed);
    }
}
