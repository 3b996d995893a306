//! A model's settings, read alike from GGUF metadata and from `config.json`.

use rushlight_plan::{Dialect, Error, Result, refuse};
use serde_json::{Map, Value};

/// Above any real model's size along one axis, and small enough that products can't overflow.
const MAX_SIZE: u64 = 1 << 28;

/// A setting's name in GGUF, after the architecture's prefix, and in `config.json`.
/// An empty name means that the dialect has no such setting.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a>(pub &'a str, pub &'a str);

#[derive(Clone)]
pub(crate) struct Config {
    pub dialect: Dialect,
    pub architecture: String,
    pub values: Map<String, Value>,
    pub rope: RopeOverrides,
    /// Whether sentence-transformers' files lie beside it.
    pub is_for_embeddings: bool,
}

/// What to take instead of a model's own settings for RoPE.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOverrides {
    /// Of the frequencies.
    pub base: Option<f32>,
    /// Multiplies the positions.
    pub scale: Option<f32>,
}

impl Config {
    pub fn new(dialect: Dialect, values: Map<String, Value>) -> Result<Self> {
        let key = match dialect {
            Dialect::Gguf => "general.architecture",
            Dialect::Transformers => "model_type",
        };
        let Some(architecture) = values.get(key).and_then(Value::as_str) else {
            refuse!("the setting {key} is missing, so the architecture is unknown");
        };
        Ok(Self {
            dialect,
            architecture: architecture.to_owned(),
            values,
            rope: RopeOverrides::default(),
            is_for_embeddings: false,
        })
    }

    /// The settings of some other JSON file than `config.json`.
    pub fn of_json(values: Map<String, Value>) -> Self {
        let (architecture, rope) = Default::default();
        Self {
            dialect: Dialect::Transformers,
            architecture,
            values,
            rope,
            is_for_embeddings: false,
        }
    }

    /// The setting's full name in this checkpoint.
    pub fn name(&self, key: Key<'_>) -> String {
        match self.dialect {
            Dialect::Gguf => format!("{}.{}", self.architecture, key.0),
            Dialect::Transformers => key.1.to_owned(),
        }
    }

    /// The value, unless it is absent or null. In `config.json`, a dot leads into an object.
    pub fn get(&self, key: Key<'_>) -> Option<&Value> {
        let value = match (self.dialect, key.1.split_once('.')) {
            (Dialect::Transformers, Some((object, field))) => self.values.get(object)?.get(field),
            _ => self.values.get(&self.name(key)),
        };
        value.filter(|value| !value.is_null())
    }

    /// The same with no settings.
    pub fn emptied(&self) -> Self {
        let (values, rope) = Default::default();
        Self { values, rope, architecture: self.architecture.clone(), ..*self }
    }

    /// The same with the fields of an object in `config.json` at the top level too.
    pub fn within(mut self, object: &str) -> Self {
        let fields = self.values.get(object).and_then(Value::as_object).cloned();
        self.values.extend(fields.unwrap_or_default());
        self
    }

    pub fn set(&mut self, key: Key<'_>, value: Option<Value>) {
        self.values.insert(self.name(key), value.unwrap_or_default());
    }

    /// Gives a setting that `config.json` leaves out the default that transformers has for it.
    pub fn assume(&mut self, key: Key<'_>, value: impl Into<Value>) {
        if self.dialect == Dialect::Transformers {
            self.values.entry(key.1).or_insert(value.into());
        }
    }

    /// A size, or 0.
    pub fn count(&self, key: Key<'_>) -> Result<Option<usize>> {
        if self.get(key).is_some_and(|value| *value == 0) { Ok(Some(0)) } else { self.size(key) }
    }

    /// A size, for which 0 means none.
    pub fn size_or_zero(&self, key: Key<'_>) -> Result<Option<usize>> {
        Ok(self.count(key)?.filter(|&size| size > 0))
    }

    pub fn list<'a, T>(
        &'a self,
        key: Key<'_>,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.typed(key, "a list of the right kind", |value| {
            value.as_array()?.iter().map(&convert).collect()
        })
    }

    /// One layer's size, from a setting that is either a list of them or the same for all layers.
    pub fn require_for_layer(&self, key: Key<'_>, layer: usize) -> Result<usize> {
        if !self.get(key).is_some_and(Value::is_array) {
            return self.require(key, Self::size);
        }
        let size = |sizes: &Value| plausible_size(sizes.get(layer)?);
        Ok(self.typed(key, "a list with a size for every layer", size)?.expect("it is there"))
    }

    /// One layer's flag, if the setting is there. It is a list of booleans, or of 0 and 1.
    pub fn layer_flag(&self, key: Key<'_>, layer: usize) -> Result<Option<bool>> {
        self.typed(key, "a list with a flag for every layer", |flags| {
            let flag = flags.get(layer)?;
            flag.as_bool().or(flag.as_u64().map(|number| number != 0))
        })
    }

    pub fn size(&self, key: Key<'_>) -> Result<Option<usize>> {
        self.typed(key, "a positive integer of a plausible size", plausible_size)
    }

    pub fn positive(&self, key: Key<'_>) -> Result<Option<f32>> {
        let positive =
            |value: &Value| Some(value.as_f64()? as f32).filter(|x| x.is_normal() && *x > 0.0);
        self.typed(key, "a positive number", positive)
    }

    pub fn text(&self, key: Key<'_>) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn object(&self, key: Key<'_>) -> Result<Option<&Map<String, Value>>> {
        self.typed(key, "an object", Value::as_object)
    }

    pub fn flag(&self, key: Key<'_>) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// Reads a setting that has no default.
    pub fn require<T>(
        &self,
        key: Key<'_>,
        read: fn(&Self, Key<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, key)?
            .ok_or_else(|| Error::Load(format!("the setting {} is missing", self.name(key))))
    }

    /// Refuses a setting that is present with any value but the one that is implemented.
    pub fn only(&self, key: Key<'_>, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same_number = |value: &Value| value.is_number() && value.as_f64() == supported.as_f64();
        match self.get(key) {
            Some(value) if *value != supported && !same_number(value) => {
                refuse!(
                    "the setting {} is {value}, but only {supported} is supported",
                    self.name(key)
                )
            }
            _ => Ok(()),
        }
    }

    /// Refuses a setting that is present at all.
    pub fn absent(&self, key: Key<'_>) -> Result<()> {
        if self.get(key).is_some() {
            refuse!("the setting {} is not supported", self.name(key));
        }
        Ok(())
    }

    fn typed<'a, T>(
        &'a self,
        key: Key<'_>,
        what: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value| {
            Error::Load(format!("the setting {} is {value}, but must be {what}", self.name(key)))
        };
        self.get(key).map(|value| convert(value).ok_or_else(|| wrong(value))).transpose()
    }
}

fn plausible_size(value: &Value) -> Option<usize> {
    value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize)
}
