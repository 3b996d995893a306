//! An encoder's input: one text or a pair between special tokens, refused or truncated if too long.

use std::collections::VecDeque;

use rushlight_plan::{Error, Result, Token};

use super::encoder::{CHECK_INTERVAL, COUNTED_BYTES, EncodeOptions, Encoder};
use super::frame::{EncodedInput, Frame};
use super::model::Library;

/// How much of a text is read beyond the tokens that are kept, since it could change them.
const MARGIN_BYTES: usize = 64 << 10;

/// How long an encoder's input may be.
#[derive(Clone, Copy)]
pub struct InputOptions<'a> {
    /// The most tokens, counting the special ones.
    pub max_tokens: usize,
    /// Whether a longer input is cut, as by transformers' `longest_first`, instead of refused.
    pub truncate: bool,
    /// Is asked now and then during a long text. If it says so, the result is [`Error::Cancelled`].
    pub should_stop: &'a dyn Fn() -> bool,
}

/// The tokens at one end of a text.
#[derive(Default)]
struct Excerpt {
    tokens: Vec<Token>,
    /// Whether the text has more.
    is_partial: bool,
}

impl Excerpt {
    /// The text has at least this many tokens.
    fn least_length(&self) -> usize {
        self.tokens.len() + usize::from(self.is_partial)
    }
}

pub(super) struct InputEncoder<'a> {
    pub library: &'a Library,
    pub encoder: &'a Encoder,
    pub frame: &'a Frame,
    pub options: InputOptions<'a>,
}

impl InputEncoder<'_> {
    pub fn encode(&self, text: &str, pair: Option<&str>) -> Result<EncodedInput> {
        let InputOptions { max_tokens, truncate, .. } = self.options;
        let layout = if pair.is_some() { &self.frame.pair } else { &self.frame.single };
        let special = layout.special_tokens().count();
        let texts = [text, pair.unwrap_or_default()];
        let excerpt = |text: &str| {
            let is_counted = !truncate && text.len() <= COUNTED_BYTES;
            self.excerpt(text, if is_counted { usize::MAX } else { max_tokens })
        };
        let [first, second] = [excerpt(texts[0])?, excerpt(texts[1])?];
        let lengths = [first.least_length(), second.least_length()];
        let (prompt, context) = (special + lengths[0] + lengths[1], max_tokens);
        if prompt <= max_tokens {
            return Ok(layout.fill([&first.tokens, &second.tokens]));
        }
        let Some(budget) = max_tokens.checked_sub(special).filter(|_| truncate) else {
            return Err(match first.is_partial || second.is_partial {
                true => Error::ContextLengthAtLeast { prompt, context },
                false => Error::ContextLength { prompt, context },
            });
        };
        // The longer text is cut first, and if both are cut, it gets the odd token.
        let first_is_longer = match first.is_partial && second.is_partial && budget % 2 == 1 {
            true => self.first_is_longer(texts)?,
            false => lengths[0] > lengths[1],
        };
        let shorter = lengths[0].min(lengths[1]).min(budget / 2);
        let longer = budget - shorter;
        let kept = if first_is_longer { [longer, shorter] } else { [shorter, longer] };
        Ok(layout.fill([(&first.tokens, kept[0]), (&second.tokens, kept[1])].map(|(all, kept)| {
            if self.frame.truncates_left { &all[all.len() - kept..] } else { &all[..kept] }
        })))
    }

    /// Compares in tokens, or in bytes if both texts are too long to count.
    fn first_is_longer(&self, [first, second]: [&str; 2]) -> Result<bool> {
        if first.len().min(second.len()) > COUNTED_BYTES {
            return Ok(first.len() > second.len());
        }
        let (small, large) =
            if first.len() <= second.len() { (first, second) } else { (second, first) };
        let count = self.head(small, usize::MAX)?.tokens.len();
        let other = self.excerpt(large, count)?.least_length();
        Ok(if first.len() <= second.len() { count > other } else { other > count })
    }

    /// Up to `count` tokens, from the end of `text` that truncation keeps.
    ///
    /// A normalizer works on all that it is given, so it gets a window at that end, which grows until
    /// it has enough tokens, and then once more by the margin.
    fn excerpt(&self, text: &str, count: usize) -> Result<Excerpt> {
        let (mut size, mut had_enough) = (count.saturating_mul(8).max(4 << 10), false);
        loop {
            if size.saturating_add(MARGIN_BYTES) >= text.len() {
                size = text.len();
            }
            let excerpt = if self.options.truncate && self.frame.truncates_left {
                let start = (text.len() - size..).find(|&at| text.is_char_boundary(at));
                self.tail(&text[start.unwrap_or(0)..], count)?
            } else {
                let end = (size..).find(|&at| text.is_char_boundary(at));
                self.head(&text[..end.unwrap_or(0)], count)?
            };
            if size == text.len() || had_enough && excerpt.is_partial {
                return Ok(excerpt);
            }
            if (self.options.should_stop)() {
                return Err(Error::Cancelled);
            }
            had_enough = excerpt.is_partial;
            size = if had_enough { size + MARGIN_BYTES } else { size.saturating_mul(8) };
        }
    }

    /// The first `count` tokens.
    fn head(&self, text: &str, count: usize) -> Result<Excerpt> {
        let mut excerpt = Excerpt::default();
        let outcome = self.visit(text, |token| {
            if excerpt.tokens.len() == count {
                excerpt.is_partial = true;
                return Err(Error::Cancelled);
            }
            excerpt.tokens.try_reserve(1)?;
            excerpt.tokens.push(token);
            Ok(())
        });
        if excerpt.is_partial { Ok(excerpt) } else { outcome.map(|()| excerpt) }
    }

    /// The last `count` tokens.
    fn tail(&self, text: &str, count: usize) -> Result<Excerpt> {
        let (mut recent, mut is_partial) = (VecDeque::new(), false);
        self.visit(text, |token| {
            recent.try_reserve(1)?;
            recent.push_back(token);
            if recent.len() > count {
                recent.pop_front();
                is_partial = true;
            }
            Ok(())
        })?;
        Ok(Excerpt { tokens: recent.into(), is_partial })
    }

    fn visit(&self, text: &str, mut visit: impl FnMut(Token) -> Result<()>) -> Result<()> {
        let mut count = 0_usize;
        let mut emit = |token| {
            count += 1;
            if count.is_multiple_of(CHECK_INTERVAL) && (self.options.should_stop)() {
                return Err(Error::Cancelled);
            }
            visit(token)
        };
        self.encoder.encode_in_pieces(self.library, text, EncodeOptions::default(), &mut emit)
    }
}
