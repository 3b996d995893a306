//! Snapshots, and the Python buffers that they borrow and fill.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use rushlight_engine::{self as engine};
use rushlight_plan::Token;

use crate::error::detached;

#[pyclass(frozen, module = "rushlight._core")]
pub struct Snapshot(pub engine::Snapshot);

#[pymethods]
impl Snapshot {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, verify: bool) -> PyResult<Self> {
        detached(py, || engine::Snapshot::load(&path, verify)).map(Self)
    }

    #[staticmethod]
    fn from_buffer(py: Python<'_>, buffer: &Bound<'_, PyAny>, verify: bool) -> PyResult<Self> {
        // Held here too, so that after an error it is released at once, with the GIL.
        let loan = Arc::new(Loan::new(buffer)?);
        detached(py, || engine::Snapshot::from_memory(loan.clone(), verify)).map(Self)
    }

    fn tokens(&self) -> &[Token] {
        self.0.tokens()
    }

    fn generation(&self) -> Option<&str> {
        self.0.generation()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(&path))
    }

    /// `PyBytes::new_with` would touch every page with the GIL held.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let len = self.0.size();
        // SAFETY: given no content, this returns a new `bytes` to be filled, or null with an error.
        let bytes = unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyBytes_FromStringAndSize(ptr::null(), len.try_into()?),
            )
        }?;
        // SAFETY: the object is a `bytes`.
        let address = unsafe { ffi::PyBytes_AsString(bytes.as_ptr()) }.expose_provenance();
        detached(py, || {
            let start = ptr::with_exposed_provenance_mut::<u8>(address);
            // SAFETY: `bytes` owns `len` bytes there, nobody else has seen it, and they are
            // initialized before the slice is made.
            self.0.write_into(unsafe {
                start.write_bytes(0, len);
                slice::from_raw_parts_mut(start, len)
            })
        })?;
        Ok(bytes)
    }
}

/// A Python object's memory. Dropping this on the engine thread doesn't touch Python: PyO3 queues
/// the view, and releases it on the next call from a Python thread.
struct Loan {
    /// Keeps the memory in place. Nobody else has it, so nobody can release it.
    _view: Py<PyMemoryView>,
    address: usize,
    len: usize,
}

impl Loan {
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view = PyMemoryView::from(object)?;
        let buffer = PyUntypedBuffer::get(&view)?;
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err("the buffer must be contiguous"));
        }
        Ok(Self {
            _view: view.unbind(),
            address: buffer.buf_ptr().expose_provenance(),
            len: buffer.len_bytes(),
        })
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: while the view lives, its exporter keeps these bytes in place. Changing them
        // while they are in use is the documented exception to the promise of safety.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}
