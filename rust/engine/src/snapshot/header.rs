//! The header of a snapshot file, in format versions 1 and 2. docs/snapshots.md specifies both.

use std::fmt;
use std::ops::Range;

use rushlight_kernels::{PAGE_TOKENS, PageLayout};
use serde_json::{Map, Value, json};

use super::fingerprint::Fingerprint;

pub(super) const FORMAT: &str = "rushlight-snapshot";
/// The version that is written. Every earlier one is read.
pub(super) const VERSION: usize = 2;
/// The header's length comes first, in so many bytes.
pub(super) const LENGTH_BYTES: usize = size_of::<u64>();
/// The header is padded so that pages start on a cache line.
const ALIGNMENT: usize = 64;
const WORD: usize = size_of::<u32>();

const _: () = assert!(cfg!(target_endian = "little"), "pages are stored as they lie in memory");

/// What a file holds of one cache group. Version 1 has one section, with all layers and pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Section {
    /// Keys and values, from the page of index `first_page` on.
    Attention { layout: PageLayout, window: Option<usize>, first_page: usize },
    /// A state of `layers` times `values` after each of these numbers of tokens.
    Recurrent { layers: usize, values: usize, positions: Vec<usize> },
}

pub(super) struct Header {
    pub version: usize,
    pub fingerprint: Fingerprint,
    pub sections: Vec<Section>,
    pub made_on: String,
    pub tokens: usize,
    /// These three are as in a page table and its `Shifted`.
    pub computed: usize,
    pub kept: usize,
    pub dropped: usize,
    pub generation: Option<String>,
}

/// What a tensor of the file holds. The number is the index of its section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Pages(usize),
    States(usize),
    /// The positions after the last whole page.
    Tail(usize),
    Tokens,
    Checksums,
}

/// A tensor of the file, which consists of `parts` equal parts that each have a checksum.
pub(super) struct Tensor {
    pub content: Content,
    dtype: &'static str,
    shape: Vec<usize>,
    pub parts: usize,
    /// Counted from the end of the header.
    pub bytes: Range<usize>,
}

impl Tensor {
    /// The bytes of each part.
    pub fn part_ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (start, size) = (self.bytes.start, self.bytes.len() / self.parts.max(1));
        (0..self.parts).map(move |part| start + part * size..start + (part + 1) * size)
    }
}

impl Section {
    fn encode(&self) -> Value {
        match self {
            Self::Attention { layout, window, first_page } => json!({
                "kind": if window.is_some() { "window" } else { "full" },
                "layers": layout.layers,
                "heads": layout.heads,
                "key_size": layout.key_size,
                "value_size": layout.value_size,
                "window": window,
                "first_page": first_page,
            }),
            Self::Recurrent { layers, values, positions } => json!({
                "kind": "recurrent", "layers": layers, "values": values, "positions": positions,
            }),
        }
    }

    fn decode(entry: &Value) -> Option<Self> {
        let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let number = |name: &str| size(&entry[name]);
        let window = match entry["kind"].as_str()? {
            "full" => None,
            "window" => Some(number("window")?),
            "recurrent" => {
                let positions =
                    entry["positions"].as_array()?.iter().map(size).collect::<Option<_>>()?;
                let (layers, values) = (number("layers")?, number("values")?);
                return Some(Self::Recurrent { layers, values, positions });
            }
            _ => return None,
        };
        let (layout, first_page) = (page_layout(number)?, number("first_page")?);
        Some(Self::Attention { layout, window, first_page })
    }
}

impl fmt::Display for Section {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Attention { layout, window, .. } => {
                write!(out, "{} layers and {} bytes a token", layout.layers, layout.token_bytes())?;
                window.map_or(Ok(()), |window| write!(out, " in a window of {window}"))
            }
            Self::Recurrent { layers, values, .. } => {
                write!(out, "{layers} recurrent layers of {values} values")
            }
        }
    }
}

fn page_layout(number: impl Fn(&str) -> Option<usize>) -> Option<PageLayout> {
    Some(PageLayout {
        layers: number("layers")?,
        heads: number("heads")?,
        key_size: number("key_size")?,
        value_size: number("value_size")?,
    })
}

impl Header {
    /// The number of whole pages that its positions fill.
    pub fn whole_pages(&self) -> usize {
        (self.computed - self.dropped) / PAGE_TOKENS
    }

    /// The number of positions after those.
    pub fn tail(&self) -> usize {
        (self.computed - self.dropped) % PAGE_TOKENS
    }

    /// The file's tensors in order, or `None` if a size is impossible.
    pub fn try_tensors(&self) -> Option<Vec<Tensor>> {
        let (mut pages, mut states, mut tails) = (Vec::new(), Vec::new(), Vec::new());
        for (index, section) in self.sections.iter().enumerate() {
            match *section {
                Section::Attention { layout, first_page, .. } => {
                    let PageLayout { layers, heads, key_size, value_size } = layout;
                    let page = key_size.checked_add(value_size)?.checked_mul(PAGE_TOKENS)?;
                    product(&[layers, heads, page, 2]).filter(|&bytes| bytes > 0)?;
                    let count = self.whole_pages().checked_sub(first_page)?;
                    let tail = page / PAGE_TOKENS * self.tail();
                    pages.push((
                        Content::Pages(index),
                        "F16",
                        vec![count, layers, heads, page],
                        count,
                    ));
                    tails.push((Content::Tail(index), "F16", vec![layers, heads, tail], 1));
                }
                Section::Recurrent { layers, values, ref positions } => {
                    let count = positions.len();
                    states.push((
                        Content::States(index),
                        "F32",
                        vec![count, layers, values],
                        count,
                    ));
                }
            }
        }
        let mut all = [pages, states, tails].concat();
        all.push((Content::Tokens, "U32", vec![self.tokens], 1));
        // The first checksum is the header's.
        let checksums = all.iter().try_fold(1, |sum: usize, it| sum.checked_add(it.3))?;
        all.push((Content::Checksums, "U32", vec![checksums], 0));

        let mut end: usize = 0;
        let place = |(content, dtype, shape, parts): (_, _, Vec<usize>, _)| {
            let (start, element) = (end, if dtype == "F16" { 2 } else { WORD });
            end = end.checked_add(product(&shape)?.checked_mul(element)?)?;
            isize::try_from(end).ok().map(|_| Tensor {
                content,
                dtype,
                shape,
                parts,
                bytes: start..end,
            })
        };
        all.into_iter().map(place).collect()
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        self.try_tensors().expect("a header is checked when it is read")
    }

    /// A tensor's name and description in the safetensors header.
    fn entry(&self, Tensor { content, dtype, shape, bytes, .. }: Tensor) -> (String, Value) {
        let of_section = |name: &str, section: usize| match self.version {
            1 => name.to_owned(),
            _ => format!("{name}.{section}"),
        };
        let name = match content {
            Content::Pages(section) => of_section("pages", section),
            Content::States(section) => of_section("states", section),
            Content::Tail(section) => of_section("tail", section),
            Content::Tokens => "tokens".into(),
            Content::Checksums => "checksums".into(),
        };
        (name, json!({"dtype": dtype, "shape": shape, "data_offsets": [bytes.start, bytes.end]}))
    }

    /// All that comes before the tensors.
    pub fn encode(&self) -> Vec<u8> {
        let mut metadata = json!({
            "format": FORMAT,
            "version": self.version.to_string(),
            "made_on": self.made_on,
            "weights": format!("{:032x}", self.fingerprint.weights),
            "settings": format!("{:032x}", self.fingerprint.settings),
            "groups": Value::from_iter(self.sections.iter().map(Section::encode)).to_string(),
            "tokens": self.tokens.to_string(),
            "computed": self.computed.to_string(),
            "kept": self.kept.to_string(),
            "dropped": self.dropped.to_string(),
        });
        if let Some(generation) = &self.generation {
            metadata["generation"] = generation.as_str().into();
        }
        let tensors = self.tensors().into_iter().map(|tensor| self.entry(tensor));
        let entries = [("__metadata__".into(), metadata)].into_iter().chain(tensors);
        let mut text = Value::Object(entries.collect()).to_string().into_bytes();
        text.resize((LENGTH_BYTES + text.len()).next_multiple_of(ALIGNMENT) - LENGTH_BYTES, b' ');
        [&(text.len() as u64).to_le_bytes()[..], &text].concat()
    }

    /// `None` unless the header is complete and agrees with itself, with no size that overflows.
    pub fn decode(entries: &Map<String, Value>, version: usize) -> Option<Self> {
        let text = |name: &str| entries["__metadata__"][name].as_str();
        let hash = |name: &str| u128::from_str_radix(text(name)?, 16).ok();
        let number = |name: &str| text(name)?.parse::<usize>().ok();
        let sections = if version == 1 {
            vec![Section::Attention { layout: page_layout(number)?, window: None, first_page: 0 }]
        } else {
            let groups: Vec<Value> = serde_json::from_str(text("groups")?).ok()?;
            groups.iter().map(Section::decode).collect::<Option<_>>()?
        };
        let header = Self {
            version,
            fingerprint: Fingerprint { weights: hash("weights")?, settings: hash("settings")? },
            sections,
            made_on: text("made_on")?.to_owned(),
            tokens: number("tokens")?,
            computed: number("computed")?,
            kept: number("kept")?,
            dropped: number("dropped")?,
            generation: text("generation").map(str::to_owned),
        };
        let Self { tokens, computed, kept, dropped, .. } = header;
        let has_possible_states = |section: &Section| match section {
            Section::Attention { .. } => true,
            Section::Recurrent { positions, .. } => {
                dropped == 0 && positions.iter().all(|at| (1..=computed).contains(at))
            }
        };
        let is_listed = |tensor| {
            let (name, description) = header.entry(tensor);
            entries.get(&name) == Some(&description)
        };
        let agrees = tokens > 0
            && (kept.checked_add(dropped)?..=tokens).contains(&computed)
            && header.sections.iter().all(has_possible_states)
            && header.try_tensors()?.into_iter().all(is_listed);
        agrees.then_some(header)
    }

    pub fn file_size(&self) -> usize {
        self.encode().len() + self.tensors().last().map_or(0, |tensor| tensor.bytes.end)
    }
}

fn product(factors: &[usize]) -> Option<usize> {
    factors.iter().try_fold(1, |product: usize, &factor| product.checked_mul(factor))
}
