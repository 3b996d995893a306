//! Progress reports of long work.

use crate::Result;

/// Called with `(stage, bytes done, bytes in all)` during a load or a conversion. If it returns an
/// error, the work ends with that error.
pub type Progress<'a> = dyn FnMut(&str, usize, usize) -> Result<()> + 'a;
