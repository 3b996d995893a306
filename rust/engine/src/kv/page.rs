//! The memory of the KV cache: counted pages under one budget.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rushlight_kernels::{Buffer, PageLayout, Shared};

use crate::{Error, Result};

/// Hands out pages up to a budget. Memory is taken as it is used, and returned with the page.
pub struct KvPool {
    layout: PageLayout,
    capacity: usize,
    used: Arc<AtomicUsize>,
}

impl KvPool {
    /// A pool of at most `capacity` pages.
    pub fn new(layout: PageLayout, capacity: usize) -> Self {
        Self { layout, capacity, used: Arc::default() }
    }

    /// Pages in the budget.
    pub fn capacity(&self) -> usize {
        self.capacity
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
        let mut page = Page::outside_budget(page_buffer(self.layout)?);
        self.make_writable(&mut page)?;
        Ok(page)
    }

    /// Copies a page if anyone else can see it. Unless it [is private](Page::is_private), this
    /// takes one of the free pages.
    pub(crate) fn make_writable(&mut self, page: &mut Page) -> Result<()> {
        if !matches!(&page.memory, Memory::Own(buffer) if Arc::strong_count(buffer) == 1) {
            page.memory = page.copied(self.layout)?.memory;
        }
        if !page.is_private() {
            assert!(self.free() > 0, "the KV budget is spent");
            self.used.fetch_add(1, Relaxed);
            page.lease = Some(Arc::new(Lease(Arc::clone(&self.used))));
        }
        Ok(())
    }
}

/// The memory for one page.
pub(crate) fn page_buffer(layout: PageLayout) -> Result<Buffer<u8>> {
    Buffer::huge(layout.bytes()).map_err(|error| {
        Error::Failed(format!("no memory for the KV cache ({error}); lower kv_memory"))
    })
}

/// A counted reference to the keys and values of a run of positions, in every layer.
///
/// A page holds no pointers and has one layout on every machine. Attention only reads it, and
/// only its sole holder may write it.
#[derive(Clone)]
pub struct Page {
    memory: Memory,
    /// Its place in the budget. Snapshots hold none, so that keeping them can't starve requests.
    lease: Option<Arc<Lease>>,
}

#[derive(Clone)]
enum Memory {
    Own(Arc<Buffer<u8>>),
    Borrowed(Shared, Range<usize>),
}

struct Lease(Arc<AtomicUsize>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Page {
    pub(crate) fn outside_budget(buffer: Buffer<u8>) -> Self {
        Self { memory: Memory::Own(Arc::new(buffer)), lease: None }
    }

    pub(crate) fn borrowed(memory: &Shared, range: Range<usize>) -> Self {
        Self { memory: Memory::Borrowed(Arc::clone(memory), range), lease: None }
    }

    /// The same memory, without a place in the budget.
    pub(crate) fn lent(&self) -> Self {
        Self { memory: self.memory.clone(), lease: None }
    }

    /// A copy, without a place in the budget.
    pub(crate) fn copied(&self, layout: PageLayout) -> Result<Self> {
        let mut buffer = page_buffer(layout)?;
        buffer.copy_from_slice(self.bytes());
        Ok(Self::outside_budget(buffer))
    }

    /// Its place in the budget, as a number that only its clones have too.
    pub(crate) fn place(&self) -> Option<usize> {
        self.lease.as_ref().map(|lease| Arc::as_ptr(lease).addr())
    }

    /// Whether it has a place in the budget to itself, which dropping it would free.
    pub(crate) fn is_private(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| Arc::strong_count(lease) == 1)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Own(buffer) => buffer,
            Memory::Borrowed(memory, range) => &(**memory).as_ref()[range.clone()],
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let Memory::Own(buffer) = &mut self.memory else {
            panic!("a borrowed page is never written")
        };
        Arc::get_mut(buffer).expect("a shared page is never written")
    }
}
