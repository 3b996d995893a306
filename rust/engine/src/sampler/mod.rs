//! Chooses the next token from a row of logits.
//!
//! A choice is a pure function of the logits, the options and the tokens so far: the random number
//! comes from the seed and the count of generated tokens, and penalties from the history.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use rushlight_kernels::Isa;

use crate::{Error, Result, Token};

/// The sampling options that a model's authors may recommend.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Recommended {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
}

impl Default for Recommended {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }
    }
}

/// How to choose tokens. The steps apply in the order of these fields.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// Added to the logits. Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// How many tokens count as recent, the prompt's included.
    pub repeat_last_n: usize,
    /// Subtracted from the logit of each token that has been generated.
    pub presence_penalty: f32,
    /// Subtracted once for each time that it has been generated.
    pub frequency_penalty: f32,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens, or all for 0.
    pub top_k: usize,
    /// Keeps the fewest of those that make up this share of their probability.
    pub top_p: f32,
    /// Keeps those at least this fraction as likely as the likeliest.
    pub min_p: f32,
    /// Keys the random numbers.
    pub seed: u64,
}

impl Default for Sampling {
    /// Greedy.
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            repeat_penalty: 1.0,
            repeat_last_n: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    pub(crate) fn validate(&self) -> Result<()> {
        let check = |name: &str, value: f32, valid: bool, rule: &str| match valid {
            true => Ok(()),
            false => Err(Error::Invalid(format!("{name} is {value}, but must be {rule}"))),
        };
        let Self { temperature, repeat_penalty, .. } = *self;
        check(
            "temperature",
            temperature,
            (0.0..f32::INFINITY).contains(&temperature),
            "finite, and 0 or more",
        )?;
        check(
            "repeat_penalty",
            repeat_penalty,
            repeat_penalty.is_normal() && repeat_penalty > 0.0,
            "finite and above 0",
        )?;
        for (name, value) in [("top_p", self.top_p), ("min_p", self.min_p)] {
            check(name, value, (0.0..=1.0).contains(&value), "from 0 to 1")?;
        }
        for (name, value) in [
            ("presence_penalty", self.presence_penalty),
            ("frequency_penalty", self.frequency_penalty),
        ] {
            check(name, value, value.is_finite(), "finite")?;
        }
        self.logit_bias.iter().try_for_each(|&(token, bias)| {
            check(
                &format!("logit_bias[{token}]"),
                bias,
                bias < f32::INFINITY,
                "finite, or -inf to ban the token",
            )
        })
    }
}

/// The natural log of a token's probability under the model itself, before any sampling option.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    /// Of the token that was chosen.
    pub chosen: f32,
    /// Of the likeliest tokens, likeliest first.
    pub top: Vec<(Token, f32)>,
}

/// What a choice depends on in its sequence.
pub(crate) struct Context<'a> {
    pub tokens: &'a [Token],
    /// How many of those weren't generated.
    pub prompt: usize,
    /// How often each token has been generated.
    pub generated: &'a BTreeMap<Token, usize>,
    /// A bit for each token that may be chosen.
    pub mask: Option<&'a [u32]>,
}

type Candidate = (Token, f32);

/// Likeliest first, and the lower id first among equals.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Scratch for sampling. It holds nothing from one choice to the next.
pub(crate) struct Sampler {
    isa: Isa,
    candidates: Vec<Candidate>,
    weights: Vec<f32>,
    raw: Vec<f32>,
    history: Vec<Token>,
}

impl Sampler {
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            candidates: Vec::new(),
            weights: Vec::new(),
            raw: Vec::new(),
            history: Vec::new(),
        }
    }

    /// Chooses the next token. With `logprobs`, also reports on it and on that many alternatives.
    pub fn sample(
        &mut self,
        logits: &mut [f32],
        options: &Sampling,
        Context { tokens, prompt, generated, mask }: Context<'_>,
        logprobs: Option<usize>,
    ) -> Result<(Token, Option<Logprob>)> {
        if !self.isa.all_finite(logits) {
            return Err(Error::Failed(
                "the model computed NaN or infinity; its weights are probably damaged".into(),
            ));
        }
        if logprobs.is_some() {
            self.raw.clear();
            self.raw.extend_from_slice(logits);
        }
        self.adjust(logits, options, tokens, generated);
        if let Some(mask) = mask {
            restrict(logits, mask);
        }
        let token =
            self.draw(logits, options, uniform(options.seed, (tokens.len() - prompt) as u64))?;
        Ok((token, logprobs.map(|alternatives| self.report(token, alternatives))))
    }

    fn adjust(
        &mut self,
        logits: &mut [f32],
        options: &Sampling,
        tokens: &[Token],
        generated: &BTreeMap<Token, usize>,
    ) {
        for &(token, bias) in &options.logit_bias {
            logits[token as usize] += bias;
        }
        if options.repeat_penalty != 1.0 {
            tokens[tokens.len().saturating_sub(options.repeat_last_n)..]
                .clone_into(&mut self.history);
            self.history.sort_unstable();
            self.history.dedup();
            for &token in &self.history {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 {
                    *logit / options.repeat_penalty
                } else {
                    *logit * options.repeat_penalty
                };
            }
        }
        if options.presence_penalty != 0.0 || options.frequency_penalty != 0.0 {
            for (&token, &count) in generated {
                logits[token as usize] -=
                    options.presence_penalty + count as f32 * options.frequency_penalty;
            }
        }
    }

    fn draw(&mut self, logits: &mut [f32], options: &Sampling, random: f64) -> Result<Token> {
        let Self { isa, candidates, weights, .. } = self;
        let greatest = isa.max(logits);
        if !greatest.is_finite() {
            return Err(Error::Invalid(
                "logit_bias and the penalties leave no token to choose, or none that the grammar allows".into(),
            ));
        }
        if options.temperature == 0.0 {
            return Ok(logits
                .iter()
                .position(|&logit| logit == greatest)
                .expect("the maximum is a logit") as Token);
        }

        // Candidates get weights, of which the likeliest token's is 1.
        let scale = (1.0 / options.temperature).min(f32::MAX);
        let cuts_by_share = options.top_p < 1.0;
        let total = if (1..logits.len()).contains(&options.top_k) {
            likeliest(logits, options.top_k, candidates);
            weights.clear();
            weights.extend(candidates.iter().map(|candidate| candidate.1));
            let total = isa.exponentiate(weights, greatest, scale);
            candidates
                .iter_mut()
                .zip(weights)
                .for_each(|(candidate, weight)| candidate.1 = *weight);
            total
        } else {
            let total = isa.exponentiate(logits, greatest, scale);
            // Tokens lighter than this can't add up to the share that top_p drops, so they are
            // all among the dropped, and need no sorting.
            let floor =
                ((1.0 - options.top_p) * total / logits.len() as f32).clamp(options.min_p, 1.0);
            candidates.clear();
            candidates
                .extend((0..).zip(logits.iter().copied()).filter(|&(_, weight)| weight >= floor));
            if cuts_by_share {
                candidates.sort_unstable_by(by_rank);
            }
            total
        };
        if cuts_by_share {
            let enough = f64::from(options.top_p * total);
            let last = running_sums(candidates).position(|sum| sum >= enough);
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        candidates.retain(|&(_, weight)| weight >= options.min_p);

        let target =
            random * running_sums(candidates).last().expect("the likeliest token always stays");
        Ok(candidates[running_sums(candidates).position(|sum| sum > target).unwrap_or(0)].0)
    }

    fn report(&mut self, token: Token, alternatives: usize) -> Logprob {
        likeliest(&self.raw, alternatives, &mut self.candidates);
        let (chosen, greatest) = (self.raw[token as usize], self.isa.max(&self.raw));
        let log_total = f64::from(self.isa.exponentiate(&mut self.raw, greatest, 1.0)).ln() as f32;
        let logprob = |logit: f32| logit - greatest - log_total;
        Logprob {
            chosen: logprob(chosen),
            top: self.candidates.iter().map(|&(token, logit)| (token, logprob(logit))).collect(),
        }
    }
}

/// Bans the tokens that `mask` lacks, and those beyond its end.
fn restrict(logits: &mut [f32], mask: &[u32]) {
    for (logits, &word) in logits.chunks_mut(32).zip(mask.iter().chain(std::iter::repeat(&0))) {
        match word {
            0 => logits.fill(f32::NEG_INFINITY),
            u32::MAX => {}
            _ => (logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0))
                .for_each(|(_, logit)| *logit = f32::NEG_INFINITY),
        }
    }
}

fn running_sums(candidates: &[Candidate]) -> impl Iterator<Item = f64> {
    candidates.iter().scan(0.0, |sum, candidate| {
        *sum += f64::from(candidate.1);
        Some(*sum)
    })
}

/// Puts the `count` greatest logits in `best`, in order of rank, in one pass over them.
fn likeliest(logits: &[f32], count: usize, best: &mut Vec<Candidate>) {
    const STRIDE: usize = 32;
    best.clear();
    let mut bar = f32::NEG_INFINITY;
    for (index, logits) in logits.chunks(STRIDE).enumerate() {
        // With no early exit this test vectorizes, and nearly every stride fails it.
        if logits.iter().fold(false, |any, &logit| any | (logit > bar)) {
            let first = (index * STRIDE) as Token;
            best.extend((first..).zip(logits.iter().copied()).filter(|&(_, logit)| logit > bar));
            if best.len() > 2 * count {
                bar = best.select_nth_unstable_by(count, by_rank).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(by_rank);
    best.truncate(count);
}

/// The `index`th number in `[0, 1)` of a seed's SplitMix64 sequence.
fn uniform(seed: u64, index: u64) -> f64 {
    let mix = |x: u64| {
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    let state = mix(seed).wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (mix(state) >> 11) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests;
