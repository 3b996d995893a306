//! Grammars as streaming byte automata.

mod ast;
mod error;

pub use error::{Error, Place, Result};
