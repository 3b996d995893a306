//! What must hold of any grammar, whichever front end compiled it.

use fastrand::Rng;
use rushlight_grammar::{Error, Grammar, Matcher, Place, Token, Vocabulary};

/// Sentences longer than this, in characters, take time and show nothing new.
const LONGEST: u64 = 300;
/// The work allowed for one mask or token, far below the limit so that inputs stay quick.
const STEPS: u64 = 200_000;
const END: Token = 0;
const SPECIAL: Token = 1;

/// Checks that an error has a cause, and a place that is in `source`.
pub fn check_error(source: &str, error: &Error) {
    assert!(!error.message.is_empty());
    match &error.place {
        Place::Whole => {}
        Place::Text(line, column) => {
            assert!((1..=1 + source.matches(['\n', '\r']).count()).contains(line), "{error}");
            assert!((1..=1 + source.chars().count()).contains(column), "{error}");
        }
        Place::Pointer(path) => assert!(path.is_empty() || path.starts_with('/'), "{error}"),
    }
}

/// Checks samples, mismatches and masks against each other, and returns the samples.
pub fn exercise(grammar: &Grammar, rng: &mut Rng) -> Vec<String> {
    let sentences = sentences(grammar, rng);
    for sentence in &sentences {
        check_mismatch(grammar, &mutated(sentence, rng));
    }
    let vocabulary = vocabulary(&sentences, rng);
    // A token reference may name what this vocabulary lacks.
    if let Ok(matcher) = Matcher::new(grammar, &vocabulary) {
        generate(grammar, matcher, !sentences.is_empty(), rng);
    }
    sentences
}

/// A few samples, each checked to fit and to match. Token references allow none.
pub fn sentences(grammar: &Grammar, rng: &mut Rng) -> Vec<String> {
    let shortest = grammar.shortest();
    if shortest > LONGEST {
        return Vec::new();
    }
    let draw = |size| {
        let text = grammar.sample(size, &mut |options| rng.usize(..options)).ok()?;
        assert!(text.chars().count() as u64 <= size, "{text:?} is longer than {size}");
        assert_ne!(matches(grammar, text.as_bytes()), Some(false), "the sample {text:?}");
        Some(text)
    };
    [shortest, shortest + 8, shortest + 40].into_iter().filter_map(draw).collect()
}

/// Whether `text` is a sentence, or `None` beyond a limit.
pub fn matches(grammar: &Grammar, text: &[u8]) -> Option<bool> {
    let excused = |error: &Error| assert!(error.message.contains("limit"), "{error}");
    grammar.matches(text).inspect_err(excused).ok()
}

/// `text` with a few bytes replaced by others of its own, or by any one.
pub fn mutated(text: &str, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    let new = if rng.bool() { piece(&bytes, rng).to_vec() } else { vec![rng.u8(..)] };
    let start = rng.usize(..=bytes.len());
    bytes.splice(start..bytes.len().min(start + rng.usize(..3)), new);
    bytes
}

fn piece<'a>(text: &'a [u8], rng: &mut Rng) -> &'a [u8] {
    let start = rng.usize(..=text.len());
    &text[start..text.len().min(start + rng.usize(..8))]
}

fn check_mismatch(grammar: &Grammar, text: &[u8]) {
    let (Some(matched), Ok(mismatch)) = (matches(grammar, text), grammar.check(text)) else {
        return;
    };
    assert_eq!(matched, mismatch.is_none(), "{text:?}");
    assert!(!matched || str::from_utf8(text).is_ok(), "{text:?}");
    if let Some(mismatch) = mismatch {
        assert!(mismatch.offset <= text.len() && !mismatch.expected.is_empty(), "{mismatch:?}");
    }
}

/// Every byte, so that any text can go on, and pieces of sentences, which cross their parts.
fn vocabulary(sentences: &[String], rng: &mut Rng) -> Vocabulary {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let mut tokens = vec![&b"</s>"[..], b"<think>", b"ab", b"aab", "é".as_bytes()];
    tokens.extend(bytes.chunks(1));
    for sentence in sentences {
        tokens.extend((0..16).map(|_| piece(sentence.as_bytes(), rng)));
    }
    Vocabulary::new(tokens, &[END], &[SPECIAL]).expect("the tokens are few and short")
}

/// Follows the masks for a few tokens. `plain` says that the grammar has no token references.
fn generate(grammar: &Grammar, mut matcher: Matcher, plain: bool, rng: &mut Rng) -> Option<()> {
    let (vocabulary, mut text) = (matcher.vocabulary().clone(), Vec::new());
    for _ in 0..6 {
        let mut allowed = allowed(&mut matcher)?;
        assert_eq!(allowed.contains(&END), matcher.is_complete(), "after {text:?}");
        if plain {
            assert!(!allowed.is_empty(), "{text:?} is a dead end");
            assert_eq!(matches(grammar, &text)?, matcher.is_complete(), "after {text:?}");
            let forced = [text.clone(), matcher.forced_text(&text, 16)].concat();
            let taken = grammar.check(&forced).ok()?.map_or(forced.len(), |found| found.offset);
            assert_eq!(taken, forced.len(), "{forced:?} is forced after {text:?}");
        }
        // The pieces of sentences come last, and lead further than single bytes.
        allowed.retain(|&token| token != END);
        let from = if rng.bool() { allowed.len().saturating_sub(4) } else { 0 };
        let token = *rng.choice(&allowed[from..])?;
        assert!(matcher.try_accept(token, STEPS).ok()??);
        text.extend(vocabulary.spelling(token)?);
    }
    Some(())
}

/// The tokens in the next mask, which must be those that are accepted, with caches or without.
fn allowed(matcher: &mut Matcher) -> Option<Vec<Token>> {
    let mask = |matcher: &mut Matcher| {
        let mut words = vec![0; matcher.vocabulary().words()];
        matcher.try_fill_mask(&mut words, STEPS).ok()?.map(|()| words)
    };
    let words = mask(matcher)?;
    assert_eq!(words, mask(&mut matcher.clone().without_cache())?);
    let mut allowed = Vec::new();
    for token in 0..matcher.vocabulary().size() as Token {
        let accepted = matcher.try_accept(token, STEPS).ok()??;
        matcher.rollback(accepted.into());
        assert_eq!(words[token as usize / 32] >> (token % 32) & 1 == 1, accepted, "token {token}");
        allowed.extend(accepted.then_some(token));
    }
    Some(allowed)
}
