//! The memory of the KV cache: counted pages under one budget.
#![allow(missing_docs)]

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rushlight_kernels::{Buffer, PageLayout, Shared};

use crate::{Error, Result, lock};

/// A device's memory for pages: a numbered frame for each place in the budget.
pub trait Frames: Send + Sync {
    /// What an earlier request left may not be finite, which no mask would hide.
    fn clear(&self, frame: usize) -> Result<()>;
    fn copy(&self, from: usize, to: usize) -> Result<()>;
    /// From the layout that a page has in a snapshot.
    fn upload(&self, page: &[u8], frame: usize) -> Result<()>;
    /// Into that layout. `page` starts out zeroed.
    fn download(&self, frame: usize, page: &mut [u8]) -> Result<()>;
}

/// Hands out pages up to a budget. In the host's memory, a page is allocated when it is taken and
/// freed when it is returned.
pub struct KvPool {
    layout: PageLayout,
    capacity: usize,
    places: Arc<Mutex<Places>>,
    frames: Option<Arc<dyn Frames>>,
}

#[derive(Default)]
struct Places {
    /// Those from here on have never been taken.
    fresh: usize,
    returned: BTreeSet<usize>,
}

impl KvPool {
    /// A pool of at most `capacity` pages.
    pub fn new(layout: PageLayout, capacity: usize) -> Self {
        Self { layout, capacity, places: Arc::default(), frames: None }
    }

    /// The same, with its pages on a device.
    pub fn on(self, frames: Arc<dyn Frames>) -> Self {
        Self { frames: Some(frames), ..self }
    }

    /// Pages in the budget.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Pages in use.
    pub fn used(&self) -> usize {
        let places = lock(&self.places);
        places.fresh - places.returned.len()
    }

    /// Pages left in the budget.
    pub fn free(&self) -> usize {
        self.capacity - self.used()
    }

    /// Takes one of the free pages.
    pub fn allocate(&mut self) -> Result<Page> {
        let lease = self.lease();
        let memory = match &self.frames {
            Some(frames) => {
                frames.clear(lease.place).map(|()| Memory::Device(Arc::clone(frames)))?
            }
            None => Memory::Own(Arc::new(page_buffer(self.layout)?)),
        };
        Ok(Page { memory, lease: Some(lease) })
    }

    /// Whether the executor can read a page where it lies. A device can't read a snapshot's.
    pub fn reaches(&self, page: &Page) -> bool {
        self.frames.is_none() || page.frame().is_some()
    }

    /// Copies a page if anyone else can see it, or if the executor can't. Unless it
    /// [is private](Page::is_private), this takes one of the free pages.
    pub fn make_writable(&mut self, page: &mut Page) -> Result<()> {
        match &self.frames {
            Some(_) if page.is_private() => {}
            Some(frames) => {
                let lease = self.lease();
                match page.frame() {
                    Some(frame) => frames.copy(frame, lease.place)?,
                    None => frames.upload(page.bytes(), lease.place)?,
                }
                *page = Page { memory: Memory::Device(Arc::clone(frames)), lease: Some(lease) };
            }
            None => {
                if !matches!(&page.memory, Memory::Own(buffer) if Arc::strong_count(buffer) == 1) {
                    page.memory = page.copied(self.layout)?.memory;
                }
                if !page.is_private() {
                    page.lease = Some(self.lease());
                }
            }
        }
        Ok(())
    }

    fn lease(&self) -> Arc<Lease> {
        assert!(self.free() > 0, "the KV budget is spent");
        let mut places = lock(&self.places);
        let place = places.returned.pop_first().unwrap_or(places.fresh);
        places.fresh = places.fresh.max(place + 1);
        Arc::new(Lease { place, places: Arc::clone(&self.places) })
    }

    /// The shape of its pages.
    pub fn layout(&self) -> PageLayout {
        self.layout
    }
}

/// The memory for one page.
pub fn page_buffer(layout: PageLayout) -> Result<Buffer<u8>> {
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
    /// In the frame that its lease names.
    Device(Arc<dyn Frames>),
}

struct Lease {
    place: usize,
    places: Arc<Mutex<Places>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.places).returned.insert(self.place);
    }
}

impl Page {
    pub fn outside_budget(buffer: Buffer<u8>) -> Self {
        Self { memory: Memory::Own(Arc::new(buffer)), lease: None }
    }

    pub fn borrowed(memory: &Shared, range: Range<usize>) -> Self {
        Self { memory: Memory::Borrowed(Arc::clone(memory), range), lease: None }
    }

    /// The same without a place in the budget: its own memory, unless that is a device's.
    pub fn lent(&self, layout: PageLayout) -> Result<Self> {
        match &self.memory {
            Memory::Device(_) => self.copied(layout),
            memory => Ok(Self { memory: memory.clone(), lease: None }),
        }
    }

    /// A copy in the host's memory, without a place in the budget.
    pub fn copied(&self, layout: PageLayout) -> Result<Self> {
        let mut buffer = page_buffer(layout)?;
        match (&self.memory, self.place()) {
            (Memory::Device(frames), Some(frame)) => frames.download(frame, &mut buffer)?,
            _ => buffer.copy_from_slice(self.bytes()),
        }
        Ok(Self::outside_budget(buffer))
    }

    /// Its place in the budget, as a number that only its clones have too.
    pub fn place(&self) -> Option<usize> {
        self.lease.as_ref().map(|lease| lease.place)
    }

    /// Its frame, if it is on a device.
    pub fn frame(&self) -> Option<usize> {
        self.place().filter(|_| matches!(self.memory, Memory::Device(_)))
    }

    /// Whether it has a place in the budget to itself, which dropping it would free.
    pub fn is_private(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| Arc::strong_count(lease) == 1)
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Own(buffer) => buffer,
            Memory::Borrowed(memory, range) => &(**memory).as_ref()[range.clone()],
            Memory::Device(_) => panic!("a device's page is read through its frame"),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let Memory::Own(buffer) = &mut self.memory else {
            panic!("a borrowed page is never written")
        };
        Arc::get_mut(buffer).expect("a shared page is never written")
    }
}
