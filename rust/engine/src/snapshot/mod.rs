//! Snapshots: tokens with their KV cache, kept apart from any request.

mod fingerprint;
mod format;
mod parallel;

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rushlight_files::{Bytes, Replacement};
use rushlight_kernels::{PageLayout, Shared};
use rushlight_plan::{Error, Result, Token};

use self::fingerprint::Fingerprint;
use self::format::{Header, Stored};
use crate::cache::Table;

pub use self::fingerprint::Identity;

/// Immutable. Clones share everything.
#[derive(Clone)]
pub struct Snapshot(Arc<Inner>);

type Writer<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

struct Inner {
    id: u64,
    tokens: Vec<Token>,
    generation: Option<String>,
    body: Body,
}

enum Body {
    /// Pages that a model in this process shares.
    Taken(Table, Arc<Identity>),
    /// A file's bytes, and its pages once a model has needed them.
    Stored(Box<Stored>, OnceLock<Table>),
}

/// A snapshot that lacks only its cache.
pub(crate) struct PendingSnapshot {
    tokens: Vec<Token>,
    generation: Option<String>,
    model: Arc<Identity>,
}

impl PendingSnapshot {
    pub fn new(tokens: Vec<Token>, generation: Option<String>, model: Arc<Identity>) -> Self {
        Self { tokens, generation, model }
    }

    pub fn finish(&mut self, table: &Table) -> Result<Snapshot> {
        let body = Body::Taken(table.lent(self.model.layout)?, Arc::clone(&self.model));
        Ok(Snapshot::new(std::mem::take(&mut self.tokens), self.generation.take(), body))
    }
}

impl Snapshot {
    fn new(tokens: Vec<Token>, generation: Option<String>, body: Body) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Inner { id: NEXT_ID.fetch_add(1, Relaxed), tokens, generation, body }))
    }

    /// Maps a file. Without `verify`, the pages aren't read, and so aren't checked.
    pub fn load(path: &Path, verify: bool) -> Result<Self> {
        let load = || {
            let map = Bytes::map(path).map_err(|error| Error::Snapshot(error.to_string()))?;
            Self::read(Arc::new(map), true, verify)
        };
        load().map_err(|error| error.in_file(path))
    }

    /// Borrows memory that begins with a snapshot. Shared memory may be longer than was asked for.
    pub fn from_memory(memory: Shared, verify: bool) -> Result<Self> {
        Self::read(memory, false, verify)
    }

    fn read(memory: Shared, exact_length: bool, verify: bool) -> Result<Self> {
        let (mut stored, tokens) = Stored::read(memory, exact_length, verify)?;
        let generation = stored.header.generation.take();
        Ok(Self::new(tokens, generation, Body::Stored(Box::new(stored), OnceLock::new())))
    }

    /// All its tokens. If it was taken from a stream, the last has yet to go through the model.
    pub fn tokens(&self) -> &[Token] {
        &self.0.tokens
    }

    /// What the caller noted about the stream that it was taken from, if it was.
    pub fn generation(&self) -> Option<&str> {
        self.0.generation.as_deref()
    }

    /// Its size as a file.
    pub fn size(&self) -> usize {
        match &self.0.body {
            Body::Taken(table, model) => {
                self.header(table, model, Fingerprint::default()).file_size()
            }
            Body::Stored(stored, _) => stored.bytes().len(),
        }
    }

    /// Writes it to a file, which is at all times either the old one or the new one, whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        let write = self.writer()?;
        let save = || {
            let mut new = Replacement::begin(path, &mut || true)?;
            write(&mut new.file)?;
            new.finish()
        };
        save().map_err(|error| {
            Error::Snapshot(format!("can't write the snapshot: {error}")).in_file(path)
        })
    }

    /// Fills `out`, which has [`Self::size`] bytes, with the file's content.
    pub fn write_into(&self, mut out: &mut [u8]) -> Result<()> {
        self.writer()?(&mut out).map_err(|error| Error::Snapshot(error.to_string()))
    }

    fn writer(&self) -> Result<Writer<'_>> {
        Ok(match &self.0.body {
            Body::Taken(table, model) => {
                let header = self.header(table, model, model.fingerprint()?);
                Box::new(move |out| header.write(&table.pages, self.tokens(), out))
            }
            // The old checksums go along, so that damage which wasn't looked for stays detectable.
            Body::Stored(stored, _) => Box::new(|out| out.write_all(stored.bytes())),
        })
    }

    fn header(&self, table: &Table, model: &Identity, fingerprint: Fingerprint) -> Header {
        Header {
            fingerprint,
            layout: model.layout,
            made_on: model.made_on.clone(),
            tokens: self.0.tokens.len(),
            computed: table.computed,
            kept: table.shifted.map_or(0, |shifted| shifted.kept),
            dropped: table.dropped(),
            generation: self.0.generation.clone(),
        }
    }

    /// Makes sure that `model` would have computed the same cache, and gets the pages ready.
    pub(crate) fn admit(&self, model: &Arc<Identity>) -> Result<()> {
        match &self.0.body {
            Body::Taken(_, maker) if Arc::ptr_eq(maker, model) => Ok(()),
            Body::Taken(_, maker) => compare(maker.layout, || maker.fingerprint(), model),
            Body::Stored(stored, table) => {
                compare(stored.header.layout, || Ok(stored.header.fingerprint), model)?;
                if table.get().is_none() {
                    // Of two threads that get here, either's table will do.
                    _ = table.set(stored.table()?);
                }
                Ok(())
            }
        }
    }

    /// Tells it from every other snapshot in this process.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn table(&self) -> &Table {
        match &self.0.body {
            Body::Taken(table, _) => table,
            Body::Stored(_, table) => {
                table.get().expect("a snapshot is admitted before it is used")
            }
        }
    }
}

fn compare(
    layout: PageLayout,
    maker: impl FnOnce() -> Result<Fingerprint>,
    model: &Identity,
) -> Result<()> {
    let refuse = |what: &str| {
        Err(Error::Snapshot(format!("the snapshot was made {what}; make it anew with this model")))
    };
    if layout != model.layout {
        let [theirs, ours] = [layout, model.layout].map(|layout| {
            format!("{} layers and {} bytes a token", layout.layers, layout.token_bytes())
        });
        return refuse(&format!(
            "with another kv_type or by a model of another shape, with {theirs}, where this has {ours}"
        ));
    }
    let (theirs, ours) = (maker()?, model.fingerprint()?);
    if theirs.weights != ours.weights {
        refuse("with other weights, with another quantization of them or with other adapters")
    } else if theirs.settings != ours.settings {
        refuse("with the same weights but other settings, such as RoPE's")
    } else {
        Ok(())
    }
}
