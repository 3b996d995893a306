//! A page of the cache: reference-counted memory that is copied on write.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rushlight_kernels::{Shared, SlabBlock};

use crate::{Error, Result, lock};

/// A device's memory for the pages of one cache group, as numbered frames.
pub trait Frames: Send + Sync {
    /// The number of frames.
    fn count(&self) -> usize;
    /// Zeroes a frame. What an earlier request left may not be finite, which no mask would hide.
    fn clear(&self, frame: usize) -> Result<()>;
    /// Copies one frame to another.
    fn copy(&self, from: usize, to: usize) -> Result<()>;
    /// Fills a frame from a page in the host's layout.
    fn upload(&self, page: &[u8], frame: usize) -> Result<()>;
    /// Writes a frame to a zeroed page in the host's layout.
    fn download(&self, frame: usize, page: &mut [u8]) -> Result<()>;
}

/// One cache group's keys and values for a run of positions, or its recurrent state.
///
/// A page holds no pointers and has one layout on every machine. Clones share its memory, and only
/// a sole holder may write it.
#[derive(Clone)]
pub struct Page {
    pub(crate) memory: Memory,
    /// Its share of `kv_memory`. A snapshot's pages have none, so that a caller who keeps snapshots
    /// can't starve requests.
    pub(crate) reservation: Option<Arc<Reservation>>,
}

/// A sequence's pages of one cache group, by `position / PAGE_TOKENS`. Those behind a sliding
/// window are `None`. A recurrent group has one page, its state.
pub type PageList = Vec<Option<Page>>;

#[derive(Clone)]
pub(crate) enum Memory {
    Own(Arc<SlabBlock>),
    /// Part of a snapshot's file or buffer.
    Borrowed(Shared, Range<usize>),
    /// The same with its layers apart: each lies in one of the ranges, counted from the offset.
    Scattered(Shared, usize, Arc<[Range<usize>]>),
    /// So many bytes, in the frame that the reservation names.
    Device(Arc<dyn Frames>, usize),
}

/// Tells a page and its clones from all other pages that count against the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageId {
    /// Its cache group.
    pub group: usize,
    /// The lowest number that was free in that group. On a device it is the frame.
    pub number: usize,
}

/// The page numbers of one group.
#[derive(Default)]
pub(crate) struct FreeList {
    /// Those from here on have never been taken.
    pub fresh: usize,
    pub returned: BTreeSet<usize>,
}

/// Holds a page's number, and frees it when the last clone of the page is dropped.
pub(crate) struct Reservation {
    pub id: PageId,
    pub free_lists: Arc<Mutex<Vec<FreeList>>>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.free_lists)[self.id.group].returned.insert(self.id.number);
    }
}

/// Zeroed memory for one page.
pub fn page_buffer(bytes: usize) -> Result<SlabBlock> {
    SlabBlock::alone(bytes).map_err(no_memory)
}

pub(crate) fn no_memory(error: std::io::Error) -> Error {
    Error::Failed(format!("no memory for the KV cache ({error}); lower kv_memory"))
}

impl Page {
    /// A page that doesn't count against the budget.
    pub fn outside_budget(buffer: SlabBlock) -> Self {
        Self { memory: Memory::Own(Arc::new(buffer)), reservation: None }
    }

    /// A read-only page in a snapshot's memory.
    pub fn borrowed(memory: &Shared, range: Range<usize>) -> Self {
        Self { memory: Memory::Borrowed(Arc::clone(memory), range), reservation: None }
    }

    /// The same, if its `layers` lie apart in those ranges, counted from `start`.
    pub fn scattered(memory: &Shared, start: usize, layers: &Arc<[Range<usize>]>) -> Self {
        let memory = Memory::Scattered(Arc::clone(memory), start, Arc::clone(layers));
        Self { memory, reservation: None }
    }

    /// The page without its reservation. Host memory is shared, and a device's is downloaded.
    pub fn exported(&self) -> Result<Self> {
        match &self.memory {
            Memory::Device(..) => self.copied(),
            memory => Ok(Self { memory: memory.clone(), reservation: None }),
        }
    }

    /// A copy in the host's memory, without a reservation.
    pub fn copied(&self) -> Result<Self> {
        if let (Memory::Device(frames, bytes), Some(id)) = (&self.memory, self.id()) {
            let mut buffer = page_buffer(*bytes)?;
            frames.download(id.number, &mut buffer)?;
            return Ok(Self::outside_budget(buffer));
        }
        let bytes = self.bytes();
        let mut buffer = page_buffer(bytes.len())?;
        buffer.copy_from_slice(&bytes);
        Ok(Self::outside_budget(buffer))
    }

    /// Its id, if it counts against the budget.
    pub fn id(&self) -> Option<PageId> {
        self.reservation.as_ref().map(|reservation| reservation.id)
    }

    /// Its frame, if it is on a device.
    pub fn frame(&self) -> Option<usize> {
        self.id().filter(|_| matches!(self.memory, Memory::Device(..))).map(|id| id.number)
    }

    /// The clones that share its reservation, itself included. It is 0 without a reservation.
    pub fn holders(&self) -> usize {
        self.reservation.as_ref().map_or(0, Arc::strong_count)
    }

    /// All its bytes. They are copied only if its layers lie apart.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match &self.memory {
            Memory::Own(buffer) => Cow::Borrowed(buffer),
            Memory::Borrowed(memory, range) => Cow::Borrowed(&(**memory).as_ref()[range.clone()]),
            Memory::Scattered(_, _, layers) => {
                let layers = layers.iter().enumerate();
                Vec::from_iter(layers.map(|(at, range)| self.layer(at, range.len())))
                    .concat()
                    .into()
            }
            Memory::Device(..) => panic!("a device's page is read through its frame"),
        }
    }

    /// One of its layers, each of which has `layer_bytes`. The bytes needn't be aligned.
    #[inline]
    pub fn layer(&self, index: usize, layer_bytes: usize) -> &[u8] {
        let (memory, start): (&[u8], _) = match &self.memory {
            Memory::Own(buffer) => (buffer, index * layer_bytes),
            Memory::Borrowed(memory, range) => {
                ((**memory).as_ref(), range.start + index * layer_bytes)
            }
            Memory::Scattered(memory, start, layers) => {
                ((**memory).as_ref(), start + layers[index].start)
            }
            Memory::Device(..) => panic!("a device's page is read through its frame"),
        };
        &memory[start..][..layer_bytes]
    }

    /// All its bytes, for its sole holder to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let Memory::Own(buffer) = &mut self.memory else {
            panic!("only a page in the host's own memory is written")
        };
        Arc::get_mut(buffer).expect("a shared page is never written")
    }
}
