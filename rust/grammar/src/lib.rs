//! Grammars as streaming byte automata.

mod ast;
mod error;
mod regex;
mod schema;

pub use error::{Error, Place, Result};
