//! The `tokenizers` library's pre-tokenizers, handing over one word at a time and keeping none.

use std::iter;
use std::sync::LazyLock;

use regex::Regex;
use rushlight_plan::{Error, Result};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::utils::SysRegex;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
    SplitDelimiterBehavior as Behavior,
};
use unicode_categories::UnicodeCategories;

use super::pieces::character_of;
use super::pre::GPT2;
use super::text::{Part, collected, occurrences, prefixed, replaced, untokenizable};

/// Each step is a level of recursion. Real tokenizers have up to seven.
const MOST_STEPS: usize = 64;
/// How nearly every family's pattern ends. A run of whitespace is a word, but it leaves its last
/// character to a word that follows.
const WHITESPACE_RULE: &str = r"|\s+(?!\S)|\s+";

type Visit<'a> = &'a mut dyn FnMut(Part<'_>) -> Result<()>;

/// A tokenizer's pre-tokenizers, in order.
pub(super) struct PreTokenizers<'a>(Vec<&'a PreTokenizerWrapper>);

impl<'a> PreTokenizers<'a> {
    pub fn new(pre_tokenizer: Option<&'a PreTokenizerWrapper>) -> Result<Self> {
        let (mut steps, mut pending) = (Vec::new(), Vec::from_iter(pre_tokenizer));
        while let Some(next) = pending.pop() {
            match next {
                PreTokenizerWrapper::Sequence(all) => pending.extend(all.as_ref().iter().rev()),
                step => steps.push(step),
            }
        }
        if steps.len() > MOST_STEPS {
            return Err(Error::Invalid(format!(
                "can't tokenize a long text: this tokenizer has {} pre-tokenizers, which is beyond \
                 the limit of {MOST_STEPS}",
                steps.len()
            )));
        }
        Ok(Self(steps))
    }

    /// Visits the words of `part` in order, as the model's vocabulary spells them.
    pub fn split(&self, part: Part<'_>, visit: Visit<'_>) -> Result<()> {
        apply_all(&self.0, part, visit)
    }
}

fn apply_all(steps: &[&PreTokenizerWrapper], part: Part<'_>, visit: Visit<'_>) -> Result<()> {
    match steps {
        _ if part.text.is_empty() => Ok(()),
        [] => visit(part),
        [step, later @ ..] => apply(step, part, &mut |word| apply_all(later, word, visit)),
    }
}

fn apply(step: &PreTokenizerWrapper, part: Part<'_>, visit: Visit<'_>) -> Result<()> {
    let text = part.text;
    match step {
        PreTokenizerWrapper::Split(step) if matches!(&step.pattern, SplitPattern::Regex(it) if it == GPT2) => {
            split(part, gpt2_words(text), step.behavior, step.invert, visit)
        }
        PreTokenizerWrapper::Split(step) => {
            let has_rule =
                matches!(&step.pattern, SplitPattern::Regex(it) if it.ends_with(WHITESPACE_RULE));
            let matches = regex_matches(&step.regex, has_rule, text);
            split(part, matches, step.behavior, step.invert, visit)
        }
        PreTokenizerWrapper::Digits(step) => {
            let behavior =
                if step.individual_digits { Behavior::Isolated } else { Behavior::Contiguous };
            split(part, characters(text, char::is_numeric), behavior, false, visit)
        }
        PreTokenizerWrapper::Punctuation(step) => {
            split(part, characters(text, is_punctuation), step.behavior, false, visit)
        }
        PreTokenizerWrapper::WhitespaceSplit(_) => split_at_whitespace(part, visit),
        PreTokenizerWrapper::BertPreTokenizer(_) => split_at_whitespace(part, &mut |word| {
            split(word, characters(word.text, is_punctuation), Behavior::Isolated, false, visit)
        }),
        PreTokenizerWrapper::ByteLevel(step) => byte_level(step, part, visit),
        PreTokenizerWrapper::Metaspace(step) => metaspace(step, part, visit),
        // No supported family has the others. The library does them, on a text of limited length.
        _ => {
            let mut string = PreTokenizedString::from(part.uncut("pre-tokenizer")?);
            step.pre_tokenize(&mut string).map_err(untokenizable)?;
            let words = string.get_splits(OffsetReferential::Original, OffsetType::Byte);
            words.into_iter().try_for_each(|(text, (start, _), _)| {
                visit(Part { text, is_first: part.is_first && start == 0 })
            })
        }
    }
}

fn is_punctuation(character: char) -> bool {
    character.is_ascii_punctuation() || !character.is_ascii() && character.is_punctuation()
}

fn split_at_whitespace(part: Part<'_>, visit: Visit<'_>) -> Result<()> {
    split(part, characters(part.text, char::is_whitespace), Behavior::Removed, false, visit)
}

/// The range of each match of GPT-2's pattern. With its look-ahead applied here, the rest needs no
/// backtracking, and is several times as fast.
fn gpt2_words(text: &str) -> impl Iterator<Item = (usize, usize)> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = GPT2.replace(WHITESPACE_RULE, r"|\s+");
        Regex::new(&format!("^(?:{pattern})")).expect("a valid pattern")
    });
    let mut done = 0;
    iter::from_fn(move || {
        let (start, word) = (done, WORD.find(&text[done..])?.as_str());
        let (last, character) = word.char_indices().next_back()?;
        let leaves_last = character.is_whitespace() && last > 0 && start + word.len() < text.len();
        done += if leaves_last { last } else { word.len() };
        Some((start, done))
    })
}

fn byte_level(step: &ByteLevel, part: Part<'_>, visit: Visit<'_>) -> Result<()> {
    let needs_space = step.add_prefix_space && !part.text.starts_with(' ');
    let spaced = needs_space.then(|| prefixed(" ", part.text)).transpose()?;
    let part = Part { text: spaced.as_deref().unwrap_or(part.text), ..part };
    let mut spell = |word: Part<'_>| {
        let size = word.text.bytes().map(|byte| character_of(byte).len_utf8()).sum();
        visit(Part { text: &collected(size, word.text.bytes().map(character_of))?, ..word })
    };
    if !step.use_regex {
        return spell(part);
    }
    split(part, gpt2_words(part.text), Behavior::Isolated, false, &mut spell)
}

fn metaspace(step: &Metaspace, part: Part<'_>, visit: Visit<'_>) -> Result<()> {
    let space = step.get_replacement();
    let wants_prefix = match step.prepend_scheme {
        PrependScheme::Always => true,
        PrependScheme::First => part.is_first,
        PrependScheme::Never => false,
    };
    // The prefix replaces an empty range at the start.
    let prefix = (wants_prefix && !part.text.starts_with([' ', space])).then_some((0, 0));
    let ranges = prefix.into_iter().chain(occurrences(part.text, " "));
    let text = replaced(part.text, ranges, space.encode_utf8(&mut [0; 4]))?;
    let part = Part { text: &text, ..part };
    if !step.split {
        return visit(part);
    }
    split(part, characters(&text, |it| it == space), Behavior::MergedWithNext, false, visit)
}

/// The range of each character that `is_match` accepts.
fn characters(text: &str, is_match: impl Fn(char) -> bool) -> impl Iterator<Item = (usize, usize)> {
    let found = text.char_indices().filter(move |&(_, character)| is_match(character));
    found.map(|(start, character)| (start, start + character.len_utf8()))
}

/// The range of each match. `has_rule` says whether the pattern ends in [`WHITESPACE_RULE`].
///
/// That rule overflows the regex engine's stack on a million characters of whitespace, and the
/// library then reports no more matches. So there the rule is applied here, and the search goes on.
fn regex_matches(
    regex: &SysRegex,
    has_rule: bool,
    text: &str,
) -> impl Iterator<Item = (usize, usize)> {
    let (mut search, mut searched_from, mut done) = (regex.find_iter(text), 0, 0);
    iter::from_fn(move || {
        if let Some((start, end)) = search.next() {
            done = searched_from + end;
            return Some((searched_from + start, done));
        }
        let (start, after) = (done, text[done..].trim_start());
        let run = &text[start..text.len() - after.len()];
        let (last, _) = run.char_indices().next_back().filter(|_| has_rule)?;
        done += if after.is_empty() || last == 0 { run.len() } else { last };
        (search, searched_from) = (regex.find_iter(&text[done..]), done);
        Some((start, done))
    })
}

/// Cuts `part` at the delimiters, which are the `matches`, or with `invert` what lies between them.
fn split(
    part: Part<'_>,
    matches: impl Iterator<Item = (usize, usize)>,
    behavior: Behavior,
    invert: bool,
    visit: Visit<'_>,
) -> Result<()> {
    // The word so far is `word_start..done`. It is visited once the next span doesn't join it.
    let (mut word_start, mut done, mut after_delimiter) = (0, 0, false);
    let mut add_span = |end: usize, is_delimiter: bool| {
        let joins = match behavior {
            Behavior::Isolated | Behavior::Removed => false,
            Behavior::Contiguous => is_delimiter == after_delimiter,
            Behavior::MergedWithPrevious => is_delimiter && !after_delimiter,
            Behavior::MergedWithNext => after_delimiter && !is_delimiter,
        };
        if !joins {
            if word_start < done {
                visit(part.slice(word_start, done))?;
            }
            word_start = if is_delimiter && behavior == Behavior::Removed { end } else { done };
        }
        (done, after_delimiter) = (end, is_delimiter);
        Ok::<_, Error>(())
    };
    let mut matched = 0;
    for (start, end) in matches {
        if matched < start {
            add_span(start, invert)?;
        }
        add_span(end, !invert)?;
        matched = end;
    }
    if matched < part.text.len() {
        add_span(part.text.len(), invert)?;
    }
    if word_start < done { visit(part.slice(word_start, done)) } else { Ok(()) }
}
