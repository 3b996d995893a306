//! Lets the tasks of a job write different parts of one slice.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

/// A mutable slice that tasks divide among themselves in a pattern the compiler can't check.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only ever get parts that don't overlap, which is as good as sending them.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other slice that overlaps `range` may be alive at the same time.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
