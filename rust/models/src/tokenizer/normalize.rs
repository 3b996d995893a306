//! The `tokenizers` library's normalizers, without its 16 bytes of offsets for each byte of text.

use std::borrow::Cow;

use rushlight_plan::{Context, Error, Result};
use tokenizers::normalizer::Range;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{BertNormalizer, Precompiled};
use tokenizers::utils::SysRegex;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};
use unicode_categories::UnicodeCategories;
use unicode_normalization_alignments::char::is_combining_mark;
use unicode_normalization_alignments::{self as unicode, IsNormalized, UnicodeNormalization};

use super::charsmap;
use super::text::{Part, append, collected, occurrences, prefixed, replaced, untokenizable};

/// Unicode normalization sorts a run of combining marks, and so holds all of it.
const MOST_COMBINING_MARKS: usize = 1 << 20;

enum Step {
    Unicode(Form),
    Lowercase,
    Bert(BertNormalizer),
    Charsmap(Precompiled),
    Prepend(String),
    Replace {
        pattern: String,
        content: String,
    },
    ReplaceRegex {
        pattern: SysRegex,
        content: String,
    },
    Strip {
        left: bool,
        right: bool,
    },
    /// A step that no supported family has. The library does it, on a text of limited length.
    Library(NormalizerWrapper),
}

#[derive(Clone, Copy)]
enum Form {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
}

/// A tokenizer's normalizers, in order.
pub(super) struct Normalizers(Vec<Step>);

/// A normalized [`Part`], which is a copy only if some step may have changed it.
pub(super) struct Normalized<'a> {
    text: Cow<'a, str>,
    is_first: bool,
}

impl Normalized<'_> {
    pub fn part(&self) -> Part<'_> {
        Part { text: &self.text, is_first: self.is_first }
    }
}

/// The steps of a normalizer, in order, with none that is a sequence of others.
pub(super) fn flattened(normalizer: Option<&NormalizerWrapper>) -> Vec<&NormalizerWrapper> {
    match normalizer {
        Some(NormalizerWrapper::Sequence(all)) => {
            all.as_ref().iter().flat_map(|step| flattened(Some(step))).collect()
        }
        other => Vec::from_iter(other),
    }
}

impl Normalizers {
    pub fn new(normalizer: Option<&NormalizerWrapper>) -> Result<Self> {
        let mut steps = Self(Vec::new());
        flattened(normalizer).into_iter().try_for_each(|it| steps.add(it))?;
        Ok(steps)
    }

    fn add(&mut self, normalizer: &NormalizerWrapper) -> Result<()> {
        self.0.push(match normalizer {
            NormalizerWrapper::BertNormalizer(step) => Step::Bert(*step),
            NormalizerWrapper::Precompiled(map) => {
                charsmap::check(&charsmap::to_bytes(map)?)?;
                Step::Charsmap(map.clone())
            }
            NormalizerWrapper::NFC(_) => Step::Unicode(Form::Nfc),
            NormalizerWrapper::NFD(_) => Step::Unicode(Form::Nfd),
            NormalizerWrapper::NFKC(_) => Step::Unicode(Form::Nfkc),
            NormalizerWrapper::NFKD(_) => Step::Unicode(Form::Nfkd),
            NormalizerWrapper::Lowercase(_) => Step::Lowercase,
            NormalizerWrapper::Prepend(step) => Step::Prepend(step.prepend.clone()),
            NormalizerWrapper::StripNormalizer(step) => {
                Step::Strip { left: step.strip_left, right: step.strip_right }
            }
            NormalizerWrapper::Replace(step) => {
                // The library shows the pattern in no other way.
                let pattern = serde_json::to_value(step)
                    .and_then(|mut json| serde_json::from_value(json["pattern"].take()));
                let content = step.content.clone();
                match pattern.context("the normalizer")? {
                    ReplacePattern::String(pattern) => Step::Replace { pattern, content },
                    ReplacePattern::Regex(pattern) => {
                        let pattern = SysRegex::new(&pattern).context("the normalizer")?;
                        Step::ReplaceRegex { pattern, content }
                    }
                }
            }
            other => Step::Library(other.clone()),
        });
        Ok(())
    }

    pub fn apply<'a>(&self, part: Part<'a>) -> Result<Normalized<'a>> {
        let mut current = Normalized { text: part.text.into(), is_first: part.is_first };
        for step in &self.0 {
            if let Some(changed) = step.apply(current.part())? {
                current = changed;
            }
        }
        Ok(current)
    }
}

impl Step {
    /// Returns `None` if the text stays as it is.
    fn apply(&self, part: Part<'_>) -> Result<Option<Normalized<'static>>> {
        let text = part.text;
        // The second value says whether the result's first character comes from the text's.
        let (changed, keeps_start) = match self {
            _ if text.is_empty() => return Ok(None),
            Self::Unicode(form) if form.surely_holds(text) => return Ok(None),
            Self::Unicode(form) => (form.apply(text)?, true),
            Self::Lowercase => {
                (collected(text.len(), text.chars().flat_map(char::to_lowercase))?, true)
            }
            Self::Bert(step) => {
                let first = text.split_inclusive(|_| true).next().unwrap_or_default();
                (bert(step, text)?, !bert(step, first)?.is_empty())
            }
            Self::Charsmap(map) => (charsmap::apply(map, text)?, true),
            Self::Prepend(prefix) => (prefixed(prefix, text)?, true),
            Self::Replace { pattern, .. } if !text.contains(pattern) => return Ok(None),
            Self::Replace { pattern, content } => {
                replace(text, occurrences(text, pattern), content)?
            }
            Self::ReplaceRegex { pattern, content } => {
                replace(text, pattern.find_iter(text), content)?
            }
            Self::Strip { left, right } => {
                let rest = if *left { text.trim_start() } else { text };
                let kept = if *right { rest.trim_end() } else { rest };
                (prefixed("", kept)?, rest.len() == text.len())
            }
            Self::Library(normalizer) => {
                let mut string = NormalizedString::from(part.uncut("normalizer")?);
                normalizer.normalize(&mut string).map_err(untokenizable)?;
                let origin = string.convert_offsets(Range::Normalized(..));
                (string.get().to_owned(), origin.is_some_and(|it| it.start == 0))
            }
        };
        Ok(Some(Normalized { text: changed.into(), is_first: part.is_first && keeps_start }))
    }
}

/// BERT's normalizer. Printable ASCII only changes its case, and no step looks across it.
fn bert(step: &BertNormalizer, mut text: &str) -> Result<String> {
    let is_printable = |byte: u8| matches!(byte, b' '..=b'~');
    let mut result = String::new();
    result.try_reserve(text.len())?;
    while !text.is_empty() {
        let (printable, rest) =
            text.split_at(text.bytes().take_while(|&it| is_printable(it)).count());
        let (other, rest) = rest.split_at(rest.bytes().take_while(|&it| !is_printable(it)).count());
        let start = result.len();
        append(&mut result, printable)?;
        if step.lowercase {
            result[start..].make_ascii_lowercase();
        }
        append(&mut result, &bert_in_steps(step, other)?)?;
        text = rest;
    }
    Ok(result)
}

fn bert_in_steps(step: &BertNormalizer, text: &str) -> Result<String> {
    let cleaned = text.chars().filter_map(|character| match character {
        _ if !step.clean_text => Some(character),
        '\t' | '\n' | '\r' => Some(' '),
        _ if character == '\u{fffd}' || character.is_other() => None,
        _ => Some(if character.is_whitespace() { ' ' } else { character }),
    });
    let spaced = cleaned.flat_map(|character| {
        let space = (step.handle_chinese_chars && is_chinese(character)).then_some(' ');
        [space, Some(character), space].into_iter().flatten()
    });
    let mut text = collected(text.len(), spaced)?;
    if step.strip_accents.unwrap_or(step.lowercase) && !text.is_ascii() {
        text = Form::Nfd.apply(&text)?;
        text.retain(|character| !character.is_mark_nonspacing());
    }
    if step.lowercase {
        text = collected(text.len(), text.chars().flat_map(char::to_lowercase))?;
    }
    Ok(text)
}

/// The blocks of CJK ideographs, as the library has them: it leaves out U+2B820 to U+2B91F.
fn is_chinese(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4dbf
            | 0x4e00..=0x9fff
            | 0xf900..=0xfaff
            | 0x20000..=0x2a6df
            | 0x2a700..=0x2b81f
            | 0x2b920..=0x2ceaf
            | 0x2f800..=0x2fa1f
    )
}

/// Also returns whether the result's first character comes from the text's. To the library, a
/// replacement comes from the last character that it replaces.
fn replace(
    text: &str,
    ranges: impl Iterator<Item = (usize, usize)>,
    content: &str,
) -> Result<(String, bool)> {
    let mut ranges = ranges.peekable();
    let keeps_start = match ranges.peek() {
        Some(&(0, end)) if end > 0 => !content.is_empty() && text[..end].chars().count() == 1,
        _ => true,
    };
    Ok((replaced(text, ranges, content)?, keeps_start))
}

impl Form {
    fn surely_holds(self, text: &str) -> bool {
        let answer = match self {
            _ if text.is_ascii() => IsNormalized::Yes,
            Self::Nfc => unicode::is_nfc_quick(text.chars()),
            Self::Nfd => unicode::is_nfd_quick(text.chars()),
            Self::Nfkc => unicode::is_nfkc_quick(text.chars()),
            Self::Nfkd => unicode::is_nfkd_quick(text.chars()),
        };
        answer == IsNormalized::Yes
    }

    fn apply(self, text: &str) -> Result<String> {
        // The halfwidth sound marks are letters, whose compatibility forms are combining marks.
        let is_mark = |it: char| is_combining_mark(it) || matches!(it, '\u{ff9e}' | '\u{ff9f}');
        let is_too_long = |run: &str| run.chars().count() > MOST_COMBINING_MARKS;
        if text.len() > MOST_COMBINING_MARKS && text.split(|it| !is_mark(it)).any(is_too_long) {
            return Err(Error::Invalid(format!(
                "can't normalize the text: it has a run of combining marks beyond the limit of \
                 {MOST_COMBINING_MARKS}"
            )));
        }
        let character = |(character, _): (char, isize)| character;
        match self {
            Self::Nfc => collected(text.len(), text.nfc().map(character)),
            Self::Nfd => collected(text.len(), text.nfd().map(character)),
            Self::Nfkc => collected(text.len(), text.nfkc().map(character)),
            Self::Nfkd => collected(text.len(), text.nfkd().map(character)),
        }
    }
}
