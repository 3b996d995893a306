//! The page allocator, which keeps all cache groups together within one budget of bytes.

use std::sync::{Arc, Mutex};

use rushlight_kernels::Slab;

use crate::page::{FreeList, Memory, Reservation, no_memory};
use crate::{CacheLayout, Frames, Page, PageId, Result, lock};

/// Hands out pages up to a budget.
///
/// On the host, a page is allocated when it is taken and freed when it is dropped, so any group may
/// use any part of the budget. On a device, each group has a fixed number of frames.
pub struct KvPool {
    layout: CacheLayout,
    budget: usize,
    free_lists: Arc<Mutex<Vec<FreeList>>>,
    /// The host's memory for each group.
    slabs: Vec<Slab>,
    /// For each group, if the pages are on a device.
    frames: Option<Vec<Arc<dyn Frames>>>,
}

impl KvPool {
    /// A pool of at most `budget` bytes, in the host's memory.
    pub fn new(layout: CacheLayout, budget: usize) -> Self {
        let free_lists = layout.groups.iter().map(|_| FreeList::default()).collect();
        let slabs = layout.groups.iter().map(|group| Slab::new(group.page_bytes())).collect();
        Self { layout, budget, free_lists: Arc::new(Mutex::new(free_lists)), slabs, frames: None }
    }

    /// The same, with each group's pages in these frames of a device.
    pub fn on(self, frames: Vec<Arc<dyn Frames>>) -> Self {
        Self { frames: Some(frames), ..self }
    }

    /// The cache groups whose pages it hands out.
    pub fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    /// Whether its pages are on a device.
    pub fn is_on_device(&self) -> bool {
        self.frames.is_some()
    }

    /// The pages of each group that are in use.
    pub fn used(&self) -> Vec<usize> {
        lock(&self.free_lists).iter().map(|list| list.fresh - list.returned.len()).collect()
    }

    /// Whether so many pages of each group can be in use together.
    pub fn fits(&self, pages: &[usize]) -> bool {
        (0..pages.len()).all(|group| !self.is_over(pages, group))
    }

    /// Whether those `pages` are over a limit that pages of this `group` count toward.
    pub fn is_over(&self, pages: &[usize], group: usize) -> bool {
        let frames = self.frames.as_ref().map_or(usize::MAX, |frames| frames[group].count());
        pages[group] > frames || self.layout.bytes(pages) > self.budget
    }

    /// Says whether the memory of dropped pages is kept for new ones, or goes back to the system.
    pub fn keep_freed(&self, keep: bool) {
        self.slabs.iter().for_each(|slab| slab.keep_freed(keep));
    }

    /// A zeroed page of a group. It must [fit](Self::fits).
    pub fn allocate(&mut self, group: usize) -> Result<Page> {
        let (reservation, bytes) = (self.reserve(group), self.layout.groups[group].page_bytes());
        let memory = match &self.frames {
            Some(frames) => {
                frames[group].clear(reservation.id.number)?;
                Memory::Device(Arc::clone(&frames[group]), bytes)
            }
            None => Memory::Own(Arc::new(self.slabs[group].take().map_err(no_memory)?)),
        };
        Ok(Page { memory, reservation: Some(reservation) })
    }

    /// Whether the executor can read a page where it lies. A device can't read a snapshot's.
    pub fn is_readable(&self, page: &Page) -> bool {
        self.frames.is_none() || page.frame().is_some()
    }

    /// Copy on write: copies a page if anyone else can see it, or if the executor can't. Unless the
    /// caller is its sole [holder](Page::holders), one more page of its group must fit.
    pub fn make_writable(&mut self, group: usize, page: &mut Page) -> Result<()> {
        let is_sole_holder = page.holders() == 1;
        match &self.frames {
            Some(_) if is_sole_holder => {}
            Some(frames) => {
                let (frames, reservation) = (&frames[group], self.reserve(group));
                match page.frame() {
                    Some(frame) => frames.copy(frame, reservation.id.number)?,
                    None => frames.upload(&page.bytes(), reservation.id.number)?,
                }
                let bytes = self.layout.groups[group].page_bytes();
                let memory = Memory::Device(Arc::clone(frames), bytes);
                *page = Page { memory, reservation: Some(reservation) };
            }
            None => {
                // A snapshot shares a page's memory without sharing its reservation.
                if !matches!(&page.memory, Memory::Own(buffer) if Arc::strong_count(buffer) == 1) {
                    let mut copy = self.slabs[group].take().map_err(no_memory)?;
                    copy.copy_from_slice(&page.bytes());
                    page.memory = Memory::Own(Arc::new(copy));
                }
                if !is_sole_holder {
                    page.reservation = Some(self.reserve(group));
                }
            }
        }
        Ok(())
    }

    fn reserve(&self, group: usize) -> Arc<Reservation> {
        let mut pages = self.used();
        pages[group] += 1;
        assert!(self.fits(&pages), "the KV budget is spent");
        let list = &mut lock(&self.free_lists)[group];
        let number = list.returned.pop_first().unwrap_or(list.fresh);
        list.fresh = list.fresh.max(number + 1);
        let free_lists = Arc::clone(&self.free_lists);
        Arc::new(Reservation { id: PageId { group, number }, free_lists })
    }
}
