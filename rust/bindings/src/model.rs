//! Loading a model and submitting requests to it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rushlight_engine::{
    EncoderRequest, Generation, Mirostat, Prompt, ReasoningMarks, Resumption, Sampling, Scheduling,
};
use rushlight_kernels::{KvType, PAGE_TOKENS};
use rushlight_loader::{Info, LoadOptions, LoadedModel, PackedCache};
use rushlight_models::RopeOverrides;
use rushlight_plan::{Result, Token};

use crate::device::Device;
use crate::error::{brief, detached};
use crate::matcher::Matcher;
use crate::progress::reporting;
use crate::request::{Request, RequestHandle};
use crate::sentences::SentenceSettings;
use crate::snapshot::Snapshot;
use crate::tokenizer::Tokenizer;

/// Reads a struct's fields from the items of a dict that have the same names.
macro_rules! from_items {
    ($dict:expr, $type:ident { $($field:ident),* $(; $($other:ident: $value:expr),*)? }) => {
        $type { $($field: $dict.get_item(stringify!($field))?.extract()?,)* $($($other: $value,)*)? }
    };
}

/// Makes a dict of a struct's fields, and of some more items.
macro_rules! to_items {
    ($py:expr, $from:expr, [$($field:ident),*] $(, $other:ident: $value:expr)*) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($field), &$from.$field)?;)*
        $(dict.set_item(stringify!($other), $value)?;)*
        Ok(dict)
    }};
}

#[pyclass(frozen, module = "rushlight._core")]
pub struct Model(LoadedModel);

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        options: &Bound<'_, PyAny>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let quantize: Option<String> = options.get_item("quantize")?.extract()?;
        let quantize = brief(|| quantize.map(|name| name.parse()).transpose())?;
        let kv_type = match &*options.get_item("kv_type")?.extract::<String>()?.to_lowercase() {
            "f16" => KvType::F16,
            "q8_0" => KvType::Q8_0,
            other => {
                return Err(PyValueError::new_err(format!(
                    r#"kv_type is {other:?}, but must be "f16" or "q8_0""#
                )));
            }
        };
        let device: Option<PyRef<'_, Device>> = options.get_item("device")?.extract()?;
        let device = device.map(|device| device.shared());
        let (base, scale) = options.get_item("rope")?.extract()?;
        let packed_cache = match options.get_item("packed_cache")? {
            cache if cache.is_none() => None,
            cache => Some(from_items!(cache, PackedCache { folder, limit, disk_room, label })),
        };
        let options = from_items!(options, LoadOptions {
            lora, tokenizer, mlock, cache, context_length, threads, kernels, mmap, kv_memory, memory_limit, max_concurrency, max_queue, batch_tokens, drafting,
            draft_model, numa_nodes, step_delay;
            packed_cache: packed_cache, quantize: quantize, kv_type: kv_type, device: device, rope: RopeOverrides { base, scale }
        });

        reporting(py, &progress, |report| LoadedModel::load(&path, &options, report)).map(Self)
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let info = &self.0.info;
        let pooling = self.0.sentences.pooling.as_deref();
        let formats: BTreeMap<_, _> =
            info.formats.iter().map(|(format, &bytes)| (format.name(), bytes)).collect();
        to_items!(
            py, info,
            [
                architecture, parameters, layers, hidden_size, vocab_size, context_length, trained_context_length,
                active_bytes, threads, kernels, mmap, kv_bytes_per_token, kv_memory
            ],
            heads: info.heads.queries, kv_heads: info.heads.kv, head_size: info.heads.dim, formats: formats,
            pooling: pooling.unwrap_or("mean"), is_encoder: self.0.runner.encoder().is_some()
        )
    }

    fn cache_groups<'py>(&self, py: Python<'py>) -> PyResult<Vec<CacheGroupInfo<'py>>> {
        let Info { cache, context_length, .. } = &self.0.info;
        let mut groups = Vec::new();
        for group in &cache.groups {
            groups.push(CacheGroupInfo {
                kind: group.kind_name(),
                layers: PyTuple::new(py, &group.layers)?,
                bytes: group.peak_pages(*context_length, PAGE_TOKENS) * group.page_bytes(),
                bytes_per_token: group.token_bytes(),
                window: group.window(),
            });
        }
        if !cache.shared_layers.is_empty() {
            let (layers, window) = (PyTuple::new(py, &cache.shared_layers)?, None);
            groups.push(CacheGroupInfo {
                kind: "shared",
                layers,
                bytes: 0,
                bytes_per_token: 0,
                window,
            });
        }
        Ok(groups)
    }

    /// What the load decided, for the log.
    fn notes(&self) -> Vec<String> {
        self.0.info.notes.clone()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.info.warnings.clone()
    }

    fn recommended<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_items!(py, self.0.info.recommended, [temperature, top_k, top_p, min_p])
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = brief(|| self.0.runner.stats())?;
        to_items!(
            py,
            stats,
            [
                running,
                waiting,
                waiting_for_mask,
                paused,
                prompts,
                cache_hits,
                prompt_tokens,
                cached_tokens,
                prefill_tokens,
                decode_tokens,
                drafted_tokens,
                accepted_tokens,
                generated_tokens,
                prefill_seconds,
                decode_seconds,
                steps,
                kv_bytes,
                cache_bytes
            ]
        )
    }

    fn profile<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let costs = PyDict::new(py);
        for (kind, cost) in brief(|| self.0.runner.stats())?.profile.costs() {
            let cost: PyResult<_> =
                to_items!(py, cost, [seconds, serial_seconds, bytes, multiply_adds, fewest_tasks]);
            costs.set_item(kind, cost?)?;
        }
        Ok(costs)
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::of(Arc::clone(&self.0.tokenizer), Arc::clone(&self.0.tokens))
    }

    fn generation(
        &self,
        py: Python<'_>,
        prompt: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
        matcher: Option<PyRef<'_, Matcher>>,
    ) -> PyResult<(Request, String)> {
        let mirostat = Mirostat {
            version: options.get_item("mirostat")?.extract()?,
            tau: options.get_item("mirostat_tau")?.extract()?,
            eta: options.get_item("mirostat_eta")?.extract()?,
        };
        let sampling = from_items!(options, Sampling {
            guidance_scale, logit_bias, repeat_penalty, repeat_last_n, presence_penalty, frequency_penalty,
            temperature, top_k, top_p, min_p, typical_p, seed; mirostat: mirostat
        });
        let grammar = matcher.map(|matcher| matcher.0.clone());
        let reasoning = from_items!(options.get_item("reasoning")?, ReasoningMarks {
            inside, openings, tolerated_openings, first_headers, closings, reopenings, headers, footers,
            special_tokens; call_starts: options.get_item("call_starts")?.extract()?
        });
        let generation = from_items!(options, Generation { negative, max_tokens, stop, ignore_eos, logprobs, close_at_limit, reasoning_tags, reasoning_budget, spell_controls; reasoning: reasoning, sampling: sampling, grammar: grammar });
        let prompt = read_prompt(prompt)?;
        let (request, text) =
            detached(py, || self.0.runner.decoder()?.generation(prompt, generation))?;
        Ok((request.into(), text))
    }

    fn logits(&self, tokens: Vec<Token>, first: usize, salt: Option<String>) -> PyResult<Request> {
        brief(|| {
            self.0.runner.decoder()?.logits(Prompt { tokens, salt, ..Prompt::default() }, first)
        })
        .map(Request::from)
    }

    fn sentence_settings(&self) -> SentenceSettings {
        SentenceSettings(Arc::clone(&self.0.sentences))
    }

    fn embedding(&self, tokens: Vec<Token>, first: usize) -> PyResult<Request> {
        brief(|| self.0.runner.decoder()?.embedding(tokens, first)).map(Request::from)
    }

    fn encode(
        &self,
        texts: Vec<(Vec<Token>, usize)>,
        pooling: &str,
        skipped: usize,
        continues: bool,
        timeout: Option<f64>,
    ) -> PyResult<RequestHandle> {
        let encoder = self.0.runner.encoder().expect("only an encoder is asked to encode");
        brief(|| {
            let modes = pooling.split('+').map(str::parse).collect::<Result<_>>()?;
            encoder.submit(EncoderRequest { texts, modes, skipped, continues }, duration(timeout))
        })
        .map(RequestHandle)
    }

    fn prefill(&self, py: Python<'_>, prompt: &Bound<'_, PyAny>) -> PyResult<Request> {
        let prompt = read_prompt(prompt)?;
        detached(py, || self.0.runner.decoder()?.prefill(prompt)).map(Request::from)
    }

    fn stream_snapshot(
        &self,
        prompt: &Bound<'_, PyAny>,
        stream: &RequestHandle,
        generation: String,
    ) -> PyResult<Request> {
        let prompt = read_prompt(prompt)?;
        brief(|| self.0.runner.decoder()?.stream_snapshot(prompt, &stream.0, generation))
            .map(Request::from)
    }

    #[pyo3(signature = (request, timeout, group = None, priority = 0, paced = false))]
    fn submit(
        &self,
        request: &Request,
        timeout: Option<f64>,
        group: Option<u64>,
        priority: i64,
        paced: bool,
    ) -> PyResult<RequestHandle> {
        let request = request.take().scheduled(Scheduling { priority, group, paced });
        brief(|| self.0.runner.decoder()?.submit(request, duration(timeout))).map(RequestHandle)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.runner.close());
    }
}

/// The fields of `rushlight.CacheGroup`, which become a dict.
#[derive(IntoPyObject)]
struct CacheGroupInfo<'py> {
    kind: &'static str,
    layers: Bound<'py, PyTuple>,
    bytes: usize,
    bytes_per_token: usize,
    window: Option<usize>,
}

/// A timeout too long to represent is as good as none.
fn duration(seconds: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds?.max(0.0)).ok()
}

fn read_prompt(prompt: &Bound<'_, PyAny>) -> PyResult<Prompt> {
    let snapshot: Option<PyRef<'_, Snapshot>> = prompt.get_item("snapshot")?.extract()?;
    let snapshot = snapshot.map(|snapshot| snapshot.0.clone());
    let resumes = match prompt.get_item("resumes")?.extract::<Option<Bound<'_, PyAny>>>()? {
        Some(state) => {
            Some(from_items!(state, Resumption { prompt_tokens, flushed_at, mirostat_mu, steered }))
        }
        None => None,
    };
    Ok(
        from_items!(prompt, Prompt { tokens, salt, keep_tokens, next_turn_prefix; snapshot: snapshot, resumes: resumes }),
    )
}
