//! SentencePiece's Unigram model: a word's tokens are those with the highest sum of scores.
//!
//! The `tokenizers` library has this model too, and its ids are the ones given here. But it keeps a
//! hash table for each node of its trie, which is hundreds of megabytes for XLM-RoBERTa, and it
//! matches control tokens in a text like any others.

use rushlight_plan::{Error, Result, Token, refuse};

use super::trie::Trie;

/// The score of a token that text never becomes.
pub(super) const UNMATCHED: f64 = f64::NEG_INFINITY;
/// How far below the rarest token an unknown character scores.
const UNKNOWN_PENALTY: f64 = 10.0;
/// The most bytes that one search covers. It ends far sooner, at a place that no token lies across,
/// unless the text is something like one letter over and over. Such a run is cut here.
const LONGEST_SEARCH: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Unigram {
    /// All spellings, one after another, and where each ends.
    spellings: String,
    ends: Vec<usize>,
    scores: Vec<f64>,
    trie: Trie,
    pub unknown: Option<Token>,
    unknown_score: f64,
    /// Whether an unknown character becomes tokens like `<0xE2>`.
    pub byte_fallback: bool,
}

/// The last token of the best path to some offset in a word.
#[derive(Clone, Copy)]
struct Step {
    /// The sum of the scores on the path.
    score: f64,
    start: usize,
    /// `None` for an unknown character.
    token: Option<Token>,
}

const UNREACHED: Step = Step { score: UNMATCHED, start: 0, token: None };

impl Unigram {
    pub fn new(
        pieces: &[(String, f64)],
        unknown: Option<Token>,
        byte_fallback: bool,
    ) -> Result<Self> {
        if let Some(unknown) = unknown.filter(|&id| id as usize >= pieces.len()) {
            refuse!("the unknown token's id is {unknown}, but there are {} tokens", pieces.len());
        }
        // Sums of such scores stay finite.
        let is_sane = |score: f64| score == UNMATCHED || score.abs() <= f32::MAX.into();
        if let Some((text, score)) = pieces.iter().find(|(_, score)| !is_sane(*score)) {
            refuse!("the token {text:?} has a score of {score:e}");
        }
        let (texts, scores): (Vec<&str>, Vec<f64>) =
            pieces.iter().map(|(text, score)| (text.as_str(), score)).unzip();
        let ends = texts.iter().scan(0, |end, text| {
            *end += text.len();
            Some(*end)
        });
        let lowest = scores.iter().copied().filter(|&it| it != UNMATCHED).reduce(f64::min);
        Ok(Self {
            spellings: texts.concat(),
            ends: ends.collect(),
            scores,
            trie: Trie::new(&texts),
            unknown,
            unknown_score: lowest.unwrap_or(0.0) - UNKNOWN_PENALTY,
            byte_fallback,
        })
    }

    /// The same model, but that text never becomes one of the `controls`.
    pub fn without(&self, controls: impl Iterator<Item = Token>) -> Self {
        let mut model = self.clone();
        for control in controls.filter(|&id| (id as usize) < self.len()) {
            model.scores[control as usize] = UNMATCHED;
        }
        model
    }

    pub fn len(&self) -> usize {
        self.scores.len()
    }

    pub fn id(&self, spelling: &str) -> Option<Token> {
        self.trie.get(spelling)
    }

    pub fn spelling(&self, token: Token) -> Option<&str> {
        let end = *self.ends.get(token as usize)?;
        let start = token.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        Some(&self.spellings[start..end])
    }

    pub fn score(&self, token: Token) -> Option<f64> {
        self.scores.get(token as usize).copied().filter(|&score| score != UNMATCHED)
    }

    /// The Viterbi search. Every path goes through a place that no token lies across, so the tokens
    /// up to there are handed over before the rest of the word is read.
    pub fn encode(&self, word: &str, emit: &mut impl FnMut(Token) -> Result<()>) -> Result<()> {
        // `best[n]` is for the offset `settled + n`.
        let (mut best, mut settled) = (Vec::with_capacity(32), 0);
        best.push(Step { score: 0.0, ..UNREACHED });
        let (mut path, mut unknown_start) = (Vec::new(), None);
        for (start, character) in word.char_indices() {
            let (so_far, width) = (best[start - settled].score, character.len_utf8());
            let mut offer = |len: usize, token: Option<Token>, score: f64| {
                let end = start - settled + len;
                best.resize(best.len().max(end + 1), UNREACHED);
                if score + so_far > best[end].score {
                    best[end] = Step { score: score + so_far, start, token };
                }
            };
            let mut is_known = false;
            for (len, token) in self.trie.prefixes(&word[start..]) {
                if let Some(score) = self.score(token) {
                    offer(len, Some(token), score);
                    is_known |= len == width;
                }
            }
            if !is_known {
                offer(width, None, self.unknown_score);
            }

            let read = start + width - settled;
            if read + 1 < best.len() && read < LONGEST_SEARCH {
                continue;
            }
            let mut end = read;
            while end > 0 {
                path.push(best[end]);
                end = best[end].start - settled;
            }
            for step in path.drain(..).rev() {
                let Some(token) = step.token else {
                    unknown_start.get_or_insert(step.start);
                    continue;
                };
                if let Some(from) = unknown_start.take() {
                    self.encode_unknown(&word[from..step.start], emit)?;
                }
                emit(token)?;
            }
            best[0] = best[read];
            best.truncate(1);
            settled += read;
        }
        unknown_start.map_or(Ok(()), |from| self.encode_unknown(&word[from..], emit))
    }

    /// A run of unknown characters is one token, or a token for each of its bytes.
    fn encode_unknown(&self, run: &str, emit: &mut impl FnMut(Token) -> Result<()>) -> Result<()> {
        let bytes = run.bytes().map(|byte| self.id(&format!("<0x{byte:02X}>")));
        if self.byte_fallback && bytes.clone().all(|token| token.is_some()) {
            return bytes.flatten().try_for_each(emit);
        }
        emit(self.unknown.ok_or_else(|| {
            let first: String = run.chars().take(1).collect();
            Error::Invalid(format!(
                "can't tokenize the text: the vocabulary has no token for {first:?}, and none for \
                 unknown characters"
            ))
        })?)
    }
}
