//! The settings that differ between Gemma 4's layers. GGUF has lists of them, and `config.json` has
//! rules and overrides.

use rushlight_kernels::Heads;
use rushlight_plan::{Dialect, Error, Result, refuse};

use crate::arch::builder::Builder;
use crate::arch::decoder::{self, HEAD_SIZE, HEADS, INNER, KV_HEADS, LAYERS, VALUE_SIZE, WINDOW};
use crate::arch::gemma::{PATTERN, PERIOD};
use crate::arch::names::{ATTENTION_NORM, QKV, VALUE};
use crate::config::{Config, Key};

const SHARED: Key = Key("attention.shared_kv_layers", "num_kv_shared_layers");
const KEYS_AS_VALUES: Key = Key("", "attention_k_eq_v");
const WINDOW_HEAD_SIZE: Key = Key("attention.key_length_swa", "head_dim");
const WINDOW_VALUE_SIZE: Key = Key("attention.value_length_swa", "");
const FULL_HEAD_SIZE: Key = Key(HEAD_SIZE.0, "global_head_dim");
const FULL_KV_HEADS: Key = Key("", "num_global_key_value_heads");
/// Newer versions of transformers write the last two as overrides, by the index of the layer.
const OVERRIDES: Key = Key("", "per_layer_config");

pub(super) struct Layer {
    pub heads: Heads,
    pub window: Option<usize>,
    /// The width of the dense feed-forward block.
    pub inner: usize,
    /// Whether one projection gives both the keys and the values.
    pub keys_as_values: bool,
    /// The layer whose keys and values it reads, if it has none of its own.
    pub kv_source: Option<usize>,
}

pub(super) struct Layers {
    pub all: Vec<Layer>,
    /// So many come first, and the others have shared KV.
    pub with_own_kv: usize,
    pub full_heads: Heads,
    /// The head size of the layers with a window.
    pub window_dim: usize,
}

impl Layer {
    /// Its index among the plan's RoPEs.
    pub fn rope(&self) -> usize {
        self.window.is_some().into()
    }
}

pub(super) fn read(config: &Config, b: &mut Builder<'_>) -> Result<Layers> {
    let (count, shared) =
        (config.require(LAYERS, Config::size)?, config.count(SHARED)?.unwrap_or(0));
    let (window, with_own_kv) =
        (config.require(WINDOW, Config::size)?, count.saturating_sub(shared));
    let mut all: Vec<Layer> = Vec::new();
    for index in 0..count {
        // A damaged count must not be looped over.
        b.expect(ATTENTION_NORM.at(index))?;
        let window = slides(config, index, count)?.then_some(window);
        let heads = heads(config, index, window.is_some())?;
        let is_shared = index >= with_own_kv;
        let source = || all[..with_own_kv].iter().rposition(|other| other.window == window);
        let kv_source = is_shared.then(source).flatten();
        if is_shared && kv_source.is_none_or(|source| all[source].heads != heads) {
            refuse!(
                "layer {index} shares its keys and values, but no earlier layer has its kind of them"
            );
        }
        let is_doubled = is_shared && config.flag(Key("", "use_double_wide_mlp"))? == Some(true);
        let inner = config.require_for_layer(INNER, index)? * if is_doubled { 2 } else { 1 };
        let keys_as_values = match config.dialect {
            Dialect::Gguf => [VALUE, QKV].iter().all(|name| b.peek(name.at(index)).is_none()),
            Dialect::Transformers => window.is_none() && config.flag(KEYS_AS_VALUES)? == Some(true),
        };
        all.push(Layer { heads, window, inner, keys_as_values, kv_source });
    }

    let heads_of = |slides: bool| -> Result<Option<Heads>> {
        let mut of_kind = all.iter().filter(|layer| layer.window.is_some() == slides);
        let first = of_kind.next().map(|layer| layer.heads);
        if of_kind.any(|layer| first.is_some_and(|first| first.dim != layer.heads.dim)) {
            refuse!("layers of one kind have different head sizes, which is not supported");
        }
        Ok(first)
    };
    let lacking = || Error::Load("no layer has full attention, but Gemma 4 needs one".into());
    let full_heads = heads_of(false)?.ok_or_else(lacking)?;
    let window_dim = heads_of(true)?.map_or(full_heads.dim, |heads| heads.dim);

    b.record("shared layers", &[shared as f32]);
    b.state(SHARED, shared);
    b.state(WINDOW, window);
    b.state(PATTERN, Vec::from_iter(all.iter().map(|layer| layer.window.is_some())));
    b.state(WINDOW_HEAD_SIZE, window_dim);
    b.state(WINDOW_VALUE_SIZE, window_dim);
    b.state_for_layers(KV_HEADS, all.iter().map(|layer| layer.heads.kv).collect());
    b.state_for_layers(INNER, all.iter().map(|layer| layer.inner).collect());
    Ok(Layers { all, with_own_kv, full_heads, window_dim })
}

fn slides(config: &Config, index: usize, count: usize) -> Result<bool> {
    let listed = decoder::is_listed_as(config, index, "sliding_attention")?;
    let listed = listed.or(config.layer_flag(Key(PATTERN.0, ""), index)?);
    // transformers gives the last layer full attention, whatever the list says.
    let is_forced = config.dialect == Dialect::Transformers && index + 1 == count;
    Ok(!is_forced && listed.unwrap_or(!(index + 1).is_multiple_of(PERIOD)))
}

fn heads(config: &Config, index: usize, slides: bool) -> Result<Heads> {
    let queries = config.require_for_layer(HEADS, index)?;
    let mut kv = config.require_for_layer(KV_HEADS, index)?;
    let dim = if let Some(overrides) = config.get(OVERRIDES) {
        let own =
            overrides.as_object().into_iter().flatten().find(|(key, _)| key.parse() == Ok(index));
        let mut layer = config.emptied();
        layer.values = own.and_then(|(_, own)| own.as_object().cloned()).unwrap_or_default();
        let is_read = |key: &&String| [HEAD_SIZE.1, KV_HEADS.1].contains(&key.as_str());
        if let Some(key) = layer.values.keys().find(|key| !is_read(key)) {
            refuse!("the setting {key} in per_layer_config is not supported");
        }
        kv = layer.size(KV_HEADS)?.unwrap_or(kv);
        layer.size(HEAD_SIZE)?.map_or_else(|| config.require(HEAD_SIZE, Config::size), Ok)?
    } else if slides {
        config.require(WINDOW_HEAD_SIZE, Config::size)?
    } else {
        if config.flag(KEYS_AS_VALUES)? == Some(true) {
            kv = config.size(FULL_KV_HEADS)?.unwrap_or(kv);
        }
        config.size(FULL_HEAD_SIZE)?.unwrap_or(512)
    };
    config.only(if slides { WINDOW_VALUE_SIZE } else { VALUE_SIZE }, dim)?;
    decoder::checked_heads(queries, kv, dim)
}
