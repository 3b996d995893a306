//! Tells one model's KV cache from another's: hashes of the weights and of the settings.
//!
//! Stored snapshots depend on exactly what is hashed, which docs/snapshots.md specifies.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use rushlight_files::{Extent, Replacement};
use rushlight_kernels::{KvType, Pairing};
use rushlight_plan::{CacheLayout, Error, Plan, Result, Source, Weight, lock};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::parallel::in_parallel;

/// Smaller weights are hashed as fast as a result could be looked up.
const WORTH_CACHING: usize = 32 << 20;
/// Fits in the L2 cache.
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fingerprint {
    pub weights: u128,
    pub settings: u128,
}

/// What a snapshot records of the model that made it.
pub struct Identity {
    pub(crate) layout: CacheLayout,
    /// The release, the device and the kernels.
    pub(super) made_on: String,
    settings: u128,
    /// The `settings` for a cache of more than so many positions, which a query scale has shaped too.
    long_settings: Option<(usize, u128)>,
    /// Reading every weight again would slow the load, so it waits until a snapshot needs it.
    weights: OnceLock<u128>,
    unread: Mutex<Option<Unread>>,
}

/// Each tensor has a label: its name, format and shape.
struct Unread {
    vectors: Vec<(String, u128)>,
    matrices: Vec<(String, Extent)>,
    cache: PathBuf,
}

impl Identity {
    /// `made_on` names the device and the kernels. `cache` is a folder for results that are worth keeping.
    pub fn new(architecture: &str, plan: &Plan, made_on: &str, cache: &Path) -> Self {
        let hash = |values: &[f32]| xxh3_128(bytemuck::cast_slice(values));
        let heads = plan.sizes.heads;
        let outline = format!("{architecture} {} {} {}", heads.queries, heads.kv, heads.dim);
        let recorded =
            plan.settings.iter().map(|(name, values)| ((*name).to_owned(), hash(values)));
        let mut settings: Vec<_> = recorded.chain([(outline, 0)]).collect();
        for (index, rope) in plan.ropes.iter().filter(|it| it.query_scale.is_none()).enumerate() {
            let name =
                if rope.pairing == Pairing::Adjacent { "rope adjacent" } else { "rope halves" };
            let name = if index == 0 { name.to_owned() } else { format!("{name} {index}") };
            if rope.magnitude != 1.0 {
                settings.push((format!("{name} magnitude"), hash(&[rope.magnitude])));
            }
            settings.push((name, hash(&rope.frequencies)));
        }
        settings.extend((heads.storage == KvType::Q8_0).then(|| ("cache Q8_0".to_owned(), 0)));
        let long_settings = plan.ropes.iter().find_map(|rope| rope.query_scale).map(|scale| {
            let own =
                ("query scale".to_owned(), hash(&[scale.beta, scale.original_context as f32]));
            (scale.original_context, combine([&settings[..], &[own]].concat()))
        });
        let vectors = plan
            .vectors
            .iter()
            .map(|(name, values)| (format!("{name} F32 {}", values.len()), hash(values)));
        let label = |Weight { name, shape, .. }: &Weight| {
            format!("{name} {} {} {}", shape.format, shape.rows, shape.columns)
        };
        // No file has an adapter's matrices as they are run, so they can't wait.
        let adapters = plan.weights.iter().filter_map(|weight| match &weight.source {
            Source::Memory(bytes) => Some((label(weight), xxh3_128(bytes))),
            _ => None,
        });
        let matrices = plan.weights.iter().flat_map(|weight| {
            weight.inputs().iter().map(move |extent| (label(weight), extent.clone()))
        });
        let cache = cache.join("fingerprints");
        Self {
            layout: plan.cache.clone(),
            made_on: format!("rushlight {} {made_on}", env!("CARGO_PKG_VERSION")),
            settings: combine(settings),
            long_settings,
            weights: OnceLock::new(),
            unread: Mutex::new(Some(Unread {
                vectors: vectors.chain(adapters).collect(),
                matrices: matrices.collect(),
                cache,
            })),
        }
    }

    /// Removes the stored fingerprint of these weights if it can't be trusted, and returns a line
    /// for the log. A load asks, because the fingerprint itself is taken where nothing can log.
    pub fn discard_damaged_fingerprint(&self) -> Option<String> {
        let unread = lock(&self.unread);
        let files =
            unread.as_ref().filter(|it| it.bytes() >= WORTH_CACHING && it.cache.exists())?;
        let note = Note::new(&files.cache, files.identity().ok()?);
        let fault = note.read().err()?;
        // One that stays is ignored in the same way when it is next read.
        _ = fs::remove_file(&note.path);
        let path = note.path.display();
        Some(format!("the fingerprint in {path} {fault}, so it is made again when it is needed"))
    }

    /// The fingerprint for a cache that holds so many `positions`.
    pub(super) fn fingerprint(&self, positions: usize) -> Result<Fingerprint> {
        if self.weights.get().is_none() {
            let mut unread = lock(&self.unread);
            if let Some(files) = &*unread {
                let weights = files.hash().map_err(|error| {
                    Error::Snapshot(format!(
                        "can't take the fingerprint of the model's weights: {error}"
                    ))
                })?;
                self.weights.get_or_init(|| weights);
                *unread = None;
            }
        }
        let weights = *self.weights.get().expect("the files are let go only once they are hashed");
        let long = self.long_settings.filter(|&(original, _)| positions > original);
        Ok(Fingerprint { weights, settings: long.map_or(self.settings, |(_, settings)| settings) })
    }
}

impl Unread {
    fn bytes(&self) -> usize {
        self.matrices.iter().map(|(_, extent)| extent.len()).sum()
    }

    fn hash(&self) -> io::Result<u128> {
        let (bytes, note) = (self.bytes(), Note::new(&self.cache, self.identity()?));
        if bytes >= WORTH_CACHING
            && let Ok(Some(known)) = note.read()
        {
            return Ok(known);
        }

        let hashed = in_parallel(&self.matrices, bytes, |(label, extent)| {
            let mut hash = Xxh3::new();
            extent.read(&mut vec![0; READ_BYTES], |piece| hash.update(piece))?;
            Ok((label.clone(), hash.digest128()))
        });
        self.identity()?;
        let vectors = self.vectors.iter().cloned().map(Ok);
        let hash = combine(hashed.into_iter().chain(vectors).collect::<io::Result<_>>()?);
        if bytes >= WORTH_CACHING {
            // A note that is missing only costs the next process the same work.
            _ = fs::create_dir_all(&self.cache).and_then(|()| note.write(hash));
        }
        Ok(hash)
    }

    /// A hash of where the weights lie. Fails if they may no longer be what was loaded.
    fn identity(&self) -> io::Result<u128> {
        let mut parts = self.vectors.clone();
        for matrices in self.matrices.chunk_by(|(_, a), (_, b)| a.is_of_the_same_file(b)) {
            let file = matrices[0].1.identity()?.ok_or_else(|| {
                io::Error::other("its file was modified after the load; load the model again")
            })?;
            let file = xxh3_128(bytemuck::cast_slice(&file));
            let place = |(label, extent): &(_, Extent)| format!("{label} {}", extent.range.start);
            parts.extend(matrices.iter().map(|matrix| (place(matrix), file)));
        }
        Ok(combine(parts))
    }
}

/// A file in the cache with the fingerprint of some weights, and a checksum of that and of its key.
struct Note {
    key: u128,
    path: PathBuf,
}

impl Note {
    const BYTES: usize = 2 * size_of::<u128>();

    fn new(folder: &Path, key: u128) -> Self {
        Self { key, path: folder.join(format!("{key:032x}")) }
    }

    fn encode(&self, fingerprint: u128) -> Vec<u8> {
        let checksum = xxh3_128([self.key, fingerprint].map(u128::to_le_bytes).as_flattened());
        [fingerprint, checksum].map(u128::to_le_bytes).concat()
    }

    /// The fingerprint if there is a note, or else what is wrong with the note.
    fn read(&self) -> Result<Option<u128>, &'static str> {
        let start = |file: Extent| file.read_range(0..file.len().min(Self::BYTES + 1));
        let bytes = match Extent::open(&self.path).and_then(start) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|_| "can't be read")?,
        };
        match bytes.split_first_chunk().map(|(first, rest)| (u128::from_le_bytes(*first), rest)) {
            Some((fingerprint, _)) if self.encode(fingerprint) == bytes => Ok(Some(fingerprint)),
            // Release 0.1.0 stored the fingerprint alone.
            Some((1.., [])) => Err("has no checksum"),
            _ => Err("is damaged"),
        }
    }

    /// Fails at once if another process is writing the same note.
    fn write(&self, fingerprint: u128) -> io::Result<()> {
        let mut new = Replacement::begin(&self.path, &mut || false)?;
        new.file.write_all(&self.encode(fingerprint))?;
        new.finish()
    }
}

/// One hash of labelled hashes, whatever their order.
fn combine(mut parts: Vec<(String, u128)>) -> u128 {
    parts.sort_unstable();
    let lines: Vec<_> =
        parts.iter().map(|(label, hash)| format!("{label} {hash:032x}\n")).collect();
    xxh3_128(lines.concat().as_bytes())
}
