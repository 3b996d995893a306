//! Snapshots: tokens with their KV cache, kept apart from any request.

mod fingerprint;
mod header;
mod parallel;
mod sections;
mod stored;

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rushlight_files::{Bytes, Replacement};
use rushlight_kernels::Shared;
use rushlight_plan::{Checkpoint, Error, Result, Token};

use self::fingerprint::Fingerprint;
use self::header::{Header, Section, VERSION};
use self::stored::Stored;
use crate::cache::{ContextShift, Table};

pub use self::fingerprint::Identity;

/// Tokens with their KV cache. It is immutable, and clones share everything.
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
    earlier_state: Option<Checkpoint>,
}

impl PendingSnapshot {
    pub fn new(tokens: Vec<Token>, generation: Option<String>, model: Arc<Identity>) -> Self {
        Self { tokens, generation, model, earlier_state: None }
    }

    /// Copies a table's recurrent state, if it has one, before the last token overwrites it.
    pub fn keep_state(&mut self, table: &Table) -> Result<()> {
        if let Some(state) = self.model.layout.recurrent_group().and_then(|it| table.page(it, 0)) {
            let (position, state) = (table.computed, state.copied()?);
            self.earlier_state = Some(Checkpoint { position, state });
        }
        Ok(())
    }

    /// Makes the snapshot of a table, with what a sequence needs to go on from `position` or later.
    pub fn finish(
        &mut self,
        table: &Table,
        position: usize,
        shift: Option<ContextShift>,
    ) -> Result<Snapshot> {
        let mut table = table.clone();
        table.release_before(&self.model.layout, position, shift);
        let mut table = table.exported(&self.model.layout)?;
        table.checkpoints.extend(self.earlier_state.take());
        let body = Body::Taken(table, Arc::clone(&self.model));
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
                let fingerprint = model.fingerprint(table.computed - table.dropped())?;
                let header = self.header(table, model, fingerprint);
                Box::new(move |out| sections::write(&header, table, self.tokens(), out))
            }
            // The old checksums go along, so that damage which wasn't looked for stays detectable.
            Body::Stored(stored, _) => Box::new(|out| out.write_all(stored.bytes())),
        })
    }

    fn header(&self, table: &Table, model: &Identity, fingerprint: Fingerprint) -> Header {
        Header {
            version: VERSION,
            fingerprint,
            sections: sections::describe(&model.layout, table),
            made_on: model.made_on.clone(),
            tokens: self.0.tokens.len(),
            computed: table.computed,
            kept: table.shifted.map_or(0, |shifted| shifted.kept),
            dropped: table.dropped(),
            generation: self.0.generation.clone(),
        }
    }

    /// Makes sure that `model` would have computed the same cache, and gets the pages ready.
    pub(crate) fn bind_to(&self, model: &Arc<Identity>) -> Result<()> {
        match &self.0.body {
            Body::Taken(_, maker) if Arc::ptr_eq(maker, model) => Ok(()),
            Body::Taken(table, maker) => {
                let positions = table.computed - table.dropped();
                let shape = sections::shape_of(&maker.layout, VERSION);
                compare(&shape, VERSION, positions, || maker.fingerprint(positions), model)
            }
            Body::Stored(stored, table) => {
                let Stored { header, memory, body } = &**stored;
                let shape = sections::shape_of_sections(&header.sections);
                let positions = header.computed - header.dropped;
                compare(&shape, header.version, positions, || Ok(header.fingerprint), model)?;
                table.get_or_init(|| sections::read(header, memory, body.start, &model.layout));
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
                table.get().expect("a snapshot is bound to a model before it is used")
            }
        }
    }
}

/// Refuses a snapshot of another `shape` or fingerprint than the model's.
fn compare(
    shape: &[Section],
    version: usize,
    positions: usize,
    maker: impl FnOnce() -> Result<Fingerprint>,
    model: &Identity,
) -> Result<()> {
    let refuse = |what: &str| {
        Err(Error::Snapshot(format!("the snapshot was made {what}; make it anew with this model")))
    };
    let own_shape = sections::shape_of(&model.layout, version);
    if shape != own_shape {
        let [theirs, ours] = [shape, &own_shape]
            .map(|shape| Vec::from_iter(shape.iter().map(Section::to_string)).join(", "));
        return refuse(&format!(
            "with another kv_type or by a model of another shape, with {theirs}, where this has {ours}"
        ));
    }
    let (theirs, ours) = (maker()?, model.fingerprint(positions)?);
    if theirs.weights != ours.weights {
        refuse("with other weights, with another quantization of them or with other adapters")
    } else if theirs.settings != ours.settings {
        refuse("with the same weights but other settings, such as RoPE's")
    } else {
        Ok(())
    }
}
