//! The frequencies of rotary embedding, with linear, Llama 3, YaRN, LongRoPE or proportional scaling.

use std::f32::consts::TAU;

use rushlight_kernels::Pairing;
use rushlight_plan::{Dialect, Error, QueryScale, Result, Rope, refuse};

use super::builder::Builder;
use super::decoder::CONTEXT;
use super::names::Name;
use crate::config::{Config, Key};

pub(super) const BASE: Key = Key("rope.freq_base", "rope_theta");
pub(super) const QUERY_SCALE: Key = Key("attention.temperature_scale", "llama_4_scaling_beta");
const DIMENSIONS: Key = Key("rope.dimension_count", "");
/// GGUF stores Llama 3's scaling and LongRoPE's as a divisor for each frequency.
const DIVISORS: Name = Name::new("rope_freqs", "");
/// The divisor of a pair that doesn't rotate.
const NO_ROTATION: f32 = 1e30;
const LONG: Name = Name::new("rope_factors_long", "");
const SHORT: Name = Name::new("rope_factors_short", "");

/// For a model that rotates all `dim` values.
pub(super) fn whole(
    config: &Config,
    b: &mut Builder<'_>,
    dim: usize,
    pairing: Pairing,
) -> Result<Rope> {
    let settings = Settings::of(config);
    settings.0.only(DIMENSIONS, dim)?;
    settings.0.only(Key("", "partial_rotary_factor"), 1)?;
    settings.rope(b, dim, pairing)
}

/// For one whose settings may say that only the start of `dim` values rotates.
pub(super) fn partial(
    config: &Config,
    b: &mut Builder<'_>,
    dim: usize,
    pairing: Pairing,
) -> Result<Rope> {
    let settings = Settings::of(config);
    let share = settings.0.positive(Key("", "partial_rotary_factor"))?.unwrap_or(1.0);
    let rotated = config.size(DIMENSIONS)?.unwrap_or((dim as f32 * share) as usize);
    if !(2..=dim).contains(&rotated) || rotated % 2 != 0 {
        refuse!("{rotated} of a head's {dim} values can't rotate in pairs");
    }
    settings.rope(b, rotated, pairing)
}

/// For Gemma 4's layers with full attention. In proportional RoPE the frequencies are those of all
/// `dim` values, and the slower pairs don't rotate at all.
pub(super) fn proportional(
    config: &Config,
    b: &mut Builder<'_>,
    dim: usize,
    pairing: Pairing,
) -> Result<Rope> {
    let mut settings = Settings::of(config);
    if settings.kind()? != Some("proportional") {
        // GGUF has it as divisors. llama.cpp needs them, so a file that we write always has some.
        let rope = whole(config, b, dim, pairing)?;
        if config.dialect == Dialect::Transformers && settings.kind()? != Some("llama3") {
            b.state_vector(DIVISORS, ".weight", &vec![1.0; dim / 2]);
        }
        return Ok(rope);
    }
    settings.0.set(KIND, None);
    let share = settings.0.positive(Key("", "partial_rotary_factor"))?.unwrap_or(1.0);
    let rotating = (f64::from(share) * dim as f64 / 2.0 + 1e-6) as usize;
    let divisors: Vec<_> =
        (0..dim / 2).map(|pair| if pair < rotating { 1.0 } else { NO_ROTATION }).collect();
    b.state_vector(DIVISORS, ".weight", &divisors);
    let mut rope = settings.rope(b, dim, pairing)?;
    divide(&mut rope.frequencies, divisors);
    Ok(rope)
}

pub(super) fn base(config: &Config) -> Result<f32> {
    Settings::of(config).base()
}

/// What DeepSeek's YaRN multiplies the scores of attention by.
pub(super) fn softmax_correction(config: &Config) -> Result<f32> {
    let settings = Settings::of(config);
    let stated = settings.strength_for_all()?.filter(|_| settings.kind() == Ok(Some("yarn")));
    let usual = match stated {
        Some(strength) => warmth(settings.factor_or(Settings::yarn_factor)?, strength),
        None => 1.0,
    };
    // llama.cpp applies GGUF's factor here as well as in the rotation.
    Ok((usual * settings.0.positive(MAGNITUDE)?.unwrap_or(1.0)).powi(2))
}

/// How queries grow with their position, if they do.
pub(super) fn query_scale(config: &Config, b: &mut Builder<'_>) -> Result<Option<QueryScale>> {
    let settings = Settings::of(config);
    let Some(beta) = settings.nonzero(QUERY_SCALE)? else { return Ok(None) };
    let original = settings.0.size(ORIGINAL)?;
    let original = original.map_or_else(|| config.require(CONTEXT, Config::size), Ok)?;
    b.state(QUERY_SCALE, beta);
    b.state(ORIGINAL, original);
    Ok(Some(QueryScale { beta, original_context: original }))
}

/// What GGUF's `yarn_log_multiplier` is `mscale_all_dim` times, in the files of this architecture.
fn strength_unit(family: &str) -> f32 {
    if family == "mistral3" { 1.0 } else { 0.1 }
}

/// How much YaRN scales queries and keys up, to make up for its flatter scores.
fn warmth(factor: f32, strength: f32) -> f32 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

/// The settings, with those of RoPE moved to the top level.
struct Settings(Config);

const KIND: Key = Key("rope.scaling.type", "rope_type");
const MAGNITUDE: Key = Key("rope.scaling.attn_factor", "");
const YARN_MAGNITUDE: Key = Key("rope.scaling.yarn_attn_factor", "attention_factor");
const STRENGTH: Key = Key("rope.scaling.yarn_log_multiplier", "mscale_all_dim");
const TRUNCATE: Key = Key("rope.scaling.yarn_truncate", "truncate");
const FACTOR: Key = Key("rope.scaling.factor", "factor");
const ORIGINAL: Key =
    Key("rope.scaling.original_context_length", "original_max_position_embeddings");

impl Settings {
    fn of(config: &Config) -> Self {
        // transformers 5 moved everything from `rope_scaling` and the top level to `rope_parameters`.
        let mut flat = config.clone().within("rope_parameters");
        // Users add `rope_scaling` by hand, often with the older name for its type.
        if config.get(Key("", "rope_scaling.type")).is_some() {
            flat.set(KIND, None);
        }
        flat = flat.within("rope_scaling");
        if let Some(original) = config.get(ORIGINAL) {
            flat.set(ORIGINAL, Some(original.clone()));
        }
        Self(flat)
    }

    fn kind(&self) -> Result<Option<&str>> {
        Ok(self.0.text(KIND)?.or(self.0.text(Key("", "type"))?))
    }

    fn base(&self) -> Result<f32> {
        Ok(self.0.rope.base.or(self.0.positive(BASE)?).unwrap_or(10_000.0))
    }

    /// What positions are divided by: as the load asks, or else the model's `own`.
    fn factor_or(&self, own: impl FnOnce(&Self) -> Result<f32>) -> Result<f32> {
        self.0.rope.scale.map_or_else(|| own(self), |scale| Ok(1.0 / scale))
    }

    fn required(&self, key: Key<'_>) -> Result<f32> {
        let missing = || Error::Load(format!("the RoPE setting {} is missing", self.0.name(key)));
        self.0.positive(key)?.ok_or_else(missing)
    }

    /// A setting for which 0 means none.
    fn nonzero(&self, key: Key<'_>) -> Result<Option<f32>> {
        if self.0.get(key).is_some_and(|value| *value == 0.0) {
            Ok(None)
        } else {
            self.0.positive(key)
        }
    }

    fn rope(&self, b: &mut Builder<'_>, dim: usize, pairing: Pairing) -> Result<Rope> {
        let base = self.base()?;
        b.state(BASE, base);
        b.state(DIMENSIONS, dim);
        let plain = (0..dim / 2)
            .map(|pair| 1.0 / f64::from(base).powf(2.0 * pair as f64 / dim as f64) as f32);
        let mut rope = Rope::new(plain.collect(), pairing);
        let has_factors = b.peek(LONG).is_some() || self.0.get(Key("", "long_factor")).is_some();
        match self.kind()? {
            // Phi-3's files have called it by all these names, or by none.
            None | Some("longrope" | "su" | "yarn") if has_factors => {
                self.long_rope(b, &mut rope)?;
                self.linear(b, &mut rope, |_| Ok(1.0))?
            }
            Some("default" | "none") => self.linear(b, &mut rope, |_| Ok(1.0))?,
            // In GGUF, a factor with no type means linear scaling.
            None => self.linear(b, &mut rope, |it| {
                Ok(it.nonzero(FACTOR)?.or(it.nonzero(Key("rope.scale_linear", ""))?).unwrap_or(1.0))
            })?,
            Some("linear") => self.linear(b, &mut rope, |it| it.required(FACTOR))?,
            Some("llama3") => {
                self.llama3(b, &mut rope)?;
                self.linear(b, &mut rope, |_| Ok(1.0))?
            }
            Some("yarn") => self.yarn(b, base, &mut rope)?,
            Some(other) => refuse!(
                "RoPE scaling of type {other:?} is not supported; these are: linear, llama3, yarn, and longrope with its factors"
            ),
        }
        if b.peek(DIVISORS).is_some() {
            divide(&mut rope.frequencies, b.vector(DIVISORS, dim / 2)?);
        }
        rope.magnitude *= self.0.positive(MAGNITUDE)?.unwrap_or(1.0);
        Ok(rope)
    }

    fn linear(
        &self,
        b: &mut Builder<'_>,
        rope: &mut Rope,
        own: impl FnOnce(&Self) -> Result<f32>,
    ) -> Result<()> {
        let factor = self.factor_or(own)?;
        if factor != 1.0 {
            b.state(KIND, "linear");
            b.state(FACTOR, factor);
        }
        let long = rope.long.iter_mut().flat_map(|(_, frequencies)| frequencies);
        rope.frequencies.iter_mut().chain(long).for_each(|frequency| *frequency /= factor);
        Ok(())
    }

    /// A pair that turns fewer than `low` times in the original context is slowed by the whole
    /// factor, and one that turns more than `high` times not at all.
    fn llama3(&self, b: &mut Builder<'_>, rope: &mut Rope) -> Result<()> {
        let (factor, context) = (self.required(FACTOR)?, self.required(ORIGINAL)?);
        let (low, high) = (
            self.required(Key("", "low_freq_factor"))?,
            self.required(Key("", "high_freq_factor"))?,
        );
        let mut divisors = Vec::new();
        for frequency in &mut rope.frequencies {
            let turns = context * *frequency / TAU;
            let kept =
                if turns >= high { 1.0 } else { ((turns - low) / (high - low)).clamp(0.0, 1.0) };
            *frequency = *frequency * kept + *frequency / factor * (1.0 - kept);
            divisors.push(1.0 / (kept + (1.0 - kept) / factor));
        }
        b.state_vector(DIVISORS, ".weight", &divisors);
        Ok(())
    }

    /// The same idea, with a ramp over the pairs' indexes.
    fn yarn(&self, b: &mut Builder<'_>, base: f32, rope: &mut Rope) -> Result<()> {
        self.0.only(Key("rope.scaling.yarn_ext_factor", "extrapolation_factor"), 1)?;
        let (factor, pairs) = (self.factor_or(Self::yarn_factor)?, rope.frequencies.len() as f64);
        let context =
            f64::from(self.0.positive(ORIGINAL)?.map_or_else(|| self.required(CONTEXT), Ok)?);
        b.state(KIND, "yarn");
        b.state(FACTOR, factor);
        b.state(ORIGINAL, context as usize);
        let mut pair_that_turns = |key, usual| -> Result<f64> {
            let stated = self.nonzero(key)?.inspect(|&turns| b.state(key, turns));
            let turns = f64::from(stated.unwrap_or(usual));
            Ok(pairs * (context / (turns * std::f64::consts::TAU)).ln() / f64::from(base).ln())
        };
        let mut low = pair_that_turns(Key("rope.scaling.yarn_beta_fast", "beta_fast"), 32.0)?;
        let mut high = pair_that_turns(Key("rope.scaling.yarn_beta_slow", "beta_slow"), 1.0)?;
        if self.0.flag(TRUNCATE)?.inspect(|&flag| b.state(TRUNCATE, flag)).unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - low) / if high == low { 0.001 } else { high - low })
                .clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor * slowed + *frequency * (1.0 - slowed);
        }
        rope.magnitude = self.yarn_magnitude(b, factor)?;
        Ok(())
    }

    /// What YaRN multiplies queries and keys by, apart from GGUF's `attn_factor`.
    fn yarn_magnitude(&self, b: &mut Builder<'_>, factor: f32) -> Result<f32> {
        let ratio = |own: Option<f32>, all: Option<f32>| {
            own.zip(all)
                .map_or(warmth(factor, 1.0), |(own, all)| warmth(factor, own) / warmth(factor, all))
        };
        let (for_all, family) = (self.strength_for_all()?, b.family());
        let is_gguf = self.0.dialect == Dialect::Gguf;
        // llama.cpp reads the strength for two architectures. GGUF has no place for `mscale`, which
        // is 1 in Ministral 3, and equal to the other strength in every DeepSeek.
        let kept = for_all.filter(|_| is_gguf || ["deepseek2", "mistral3"].contains(&family));
        kept.into_iter().for_each(|all| b.state(STRENGTH, strength_unit(family) * all));
        let implied = ratio(if family == "mistral3" { Some(1.0) } else { kept }, kept);

        let magnitude = if !is_gguf {
            let usual = ratio(self.nonzero(Key("", "mscale"))?, for_all);
            self.0.positive(YARN_MAGNITUDE)?.unwrap_or(usual)
        } else if self.is_from_our_first_converter() {
            self.0.positive(YARN_MAGNITUDE)?.unwrap_or(implied)
        } else {
            // llama.cpp doesn't read `yarn_attn_factor`. Its converter puts `attention_factor` there,
            // but also `attn_factor`, which means something else and which transformers ignores.
            implied
        };
        if magnitude != implied {
            b.state(MAGNITUDE, self.0.positive(MAGNITUDE)?.unwrap_or(1.0) * magnitude / implied);
        }
        Ok(magnitude)
    }

    /// `convert` once stated YaRN's magnitude as `yarn_attn_factor`. Unlike llama.cpp's files and its
    /// own later ones, those files have no `general.type`.
    fn is_from_our_first_converter(&self) -> bool {
        let has = |key| self.0.values.contains_key(key);
        has("general.file_type") && !has("general.type")
    }

    fn yarn_factor(&self) -> Result<f32> {
        self.0
            .positive(FACTOR)?
            .map_or_else(|| Ok(self.required(CONTEXT)? / self.required(ORIGINAL)?), Ok)
    }

    fn strength_for_all(&self) -> Result<Option<f32>> {
        let stated = self.nonzero(STRENGTH)?;
        let is_gguf = self.0.dialect == Dialect::Gguf;
        Ok(stated
            .map(|x| if is_gguf { strength_unit(&self.0.architecture).recip() * x } else { x }))
    }

    /// Each frequency has a divisor for the original context, and another for a longer one.
    fn long_rope(&self, b: &mut Builder<'_>, rope: &mut Rope) -> Result<()> {
        let (pairs, original) = (rope.frequencies.len(), self.0.require(ORIGINAL, Config::size)?);
        let mut divided = |name, field| {
            let positive =
                |x: &serde_json::Value| x.as_f64().map(|x| x as f32).filter(|&x| x > 0.0);
            let divisors =
                self.0.list(Key("", field), positive)?.map_or_else(|| b.vector(name, pairs), Ok)?;
            if divisors.len() != pairs {
                refuse!("the setting {field} has {} numbers for {pairs} pairs", divisors.len());
            }
            b.state_vector(name, ".weight", &divisors);
            let mut frequencies = rope.frequencies.clone();
            divide(&mut frequencies, divisors);
            Ok(frequencies)
        };
        let (short, long) = (divided(SHORT, "short_factor")?, divided(LONG, "long_factor")?);
        (rope.frequencies, rope.long) = (short, Some((original, long)));
        b.state(ORIGINAL, original);
        // GGUF states the result as its `attn_factor`.
        if self.0.dialect == Dialect::Transformers {
            let usual = (1.0 + self.yarn_factor()?.max(1.0).ln() / (original as f32).ln()).sqrt();
            rope.magnitude = self.0.positive(Key("", "attention_factor"))?.unwrap_or(usual);
            b.state(MAGNITUDE, rope.magnitude);
        }
        Ok(())
    }
}

fn divide(frequencies: &mut [f32], divisors: impl IntoIterator<Item = f32>) {
    for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
        // The quotient's sine would make subnormal products, which are slow.
        *frequency = if divisor >= NO_ROTATION { 0.0 } else { *frequency / divisor };
    }
}
