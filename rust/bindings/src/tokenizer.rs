//! The tokenizer, alone or as part of a model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use rushlight_engine::TokenTable;
use rushlight_models::{self as models, EncodeOptions, GuardedTokens, InputOptions};
use rushlight_plan::{Token, TokenCodec};

use crate::error::{brief, detached};
use crate::matcher::Vocabulary;
use crate::memory::release_after;
use crate::token_lists::{from_list, to_list};

/// Searching a text of up to this many bytes takes less time than getting the GIL back may.
const BRIEF_SEARCH: usize = 64 << 10;

#[derive(Clone)]
#[pyclass(frozen, module = "rushlight._core")]
pub struct Tokenizer {
    codec: Arc<models::Tokenizer>,
    table: Arc<TokenTable>,
    /// Set if every text is a prompt for a context of this length.
    context: Option<usize>,
    /// Set if `protect` guards more than the control tokens.
    guarded: Option<Arc<GuardedTokens>>,
}

impl Tokenizer {
    pub fn of(codec: Arc<models::Tokenizer>, table: Arc<TokenTable>) -> Self {
        Self { codec, table, context: None, guarded: None }
    }
}

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let tokenizer = Arc::new(detached(py, || models::Tokenizer::open(&path))?);
        Ok(Self::of(Arc::clone(&tokenizer), Arc::new(TokenTable::new(tokenizer))))
    }

    /// The same tokenizer, whose `encode` gives up on a text that is far beyond the `context`.
    fn for_context(&self, context: usize) -> Self {
        Self { context: Some(context), ..self.clone() }
    }

    /// The same tokenizer, whose `protect` also guards those of `spellings` that are added tokens.
    fn with_guarded(&self, py: Python<'_>, spellings: Vec<String>) -> PyResult<Self> {
        let guarded = detached(py, || self.codec.guarded(&spellings))?;
        Ok(Self { guarded: Some(Arc::new(guarded)), ..self.clone() })
    }

    fn token_id(&self, spelling: &str) -> Option<Token> {
        self.codec.token_id(spelling)
    }

    fn size(&self) -> usize {
        self.codec.size()
    }

    fn bos(&self) -> Option<Token> {
        self.codec.bos()
    }

    fn closing(&self) -> Option<Token> {
        self.codec.closing()
    }

    fn ends(&self) -> Vec<Token> {
        self.codec.ends().to_vec()
    }

    fn infill(&self) -> (Option<Token>, Option<Token>, Option<Token>) {
        self.codec.infill().into()
    }

    fn chat(&self) -> ChatSettings {
        let chat = self.codec.chat().clone();
        ChatSettings {
            template: chat.template,
            tool_template: chat.tool_template,
            variables: chat.variables,
        }
    }

    fn vocabulary(&self, py: Python<'_>) -> PyResult<Vocabulary> {
        detached(py, || self.table.vocabulary()).map(Vocabulary)
    }

    fn piece(&self, token: Token) -> &[u8] {
        self.codec.piece(token)
    }

    /// `checkpoint` is called now and then during a long text, and may raise.
    #[pyo3(signature = (text, special, add_bos, guard, piece_bytes = None, checkpoint = None))]
    #[allow(clippy::too_many_arguments)]
    fn encode<'py>(
        &self,
        py: Python<'py>,
        text: &str,
        special: bool,
        add_bos: bool,
        guard: Option<&str>,
        piece_bytes: Option<usize>,
        checkpoint: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyList>> {
        let piece_bytes = piece_bytes.unwrap_or(EncodeOptions::default().piece_bytes);
        let context = self.context;
        let tokens = interruptible(py, checkpoint, |should_stop| {
            let options =
                EncodeOptions { special, add_bos, guard, context, piece_bytes, should_stop };
            self.codec.encode_with(text, options)
        });
        let list = tokens.and_then(|tokens| to_list(py, &tokens));
        release_after(py, text.len());
        list
    }

    /// An encoder's input with its special tokens, and the index of the first token of type 1.
    #[pyo3(signature = (text, pair, max_tokens, truncate, checkpoint = None))]
    fn encode_input<'py>(
        &self,
        py: Python<'py>,
        text: &str,
        pair: Option<&str>,
        max_tokens: usize,
        truncate: bool,
        checkpoint: Option<Py<PyAny>>,
    ) -> PyResult<(Bound<'py, PyList>, usize)> {
        let input = interruptible(py, checkpoint, |should_stop| {
            self.codec.encode_input(text, pair, InputOptions { max_tokens, truncate, should_stop })
        });
        release_after(py, text.len() + pair.map_or(0, str::len));
        let input = input?;
        Ok((to_list(py, &input.tokens)?, input.second_start))
    }

    fn protect<'py>(
        &self,
        py: Python<'py>,
        text: &str,
        guard: &str,
    ) -> PyResult<Bound<'py, PyString>> {
        let protect = || match &self.guarded {
            Some(tokens) => tokens.protect(text, guard),
            None => self.codec.protect(text, guard),
        };
        let protected =
            if text.len() <= BRIEF_SEARCH { brief(protect) } else { detached(py, protect) }?;
        PyString::from_bytes(py, protected.as_bytes())
    }

    fn decode<'py>(
        &self,
        py: Python<'py>,
        tokens: &Bound<'py, PyList>,
        special: bool,
    ) -> PyResult<Bound<'py, PyString>> {
        let ids = from_list(tokens)?;
        let text = detached(py, move || self.codec.decode(&ids, special))
            .and_then(|text| PyString::from_bytes(py, text.as_bytes()));
        release_after(py, tokens.len() * size_of::<Token>());
        text
    }
}

/// Runs `work` without the GIL. It is told to stop once `checkpoint` raises, and that is the error.
fn interruptible<T: Send>(
    py: Python<'_>,
    checkpoint: Option<Py<PyAny>>,
    work: impl FnOnce(&dyn Fn() -> bool) -> rushlight_plan::Result<T> + Send,
) -> PyResult<T> {
    let raised = OnceLock::new();
    let should_stop = || {
        let call = |it: &Py<PyAny>| Python::attach(|py| it.call0(py).err());
        checkpoint.as_ref().and_then(call).map(|error| raised.set(error)).is_some()
    };
    let result = detached(py, || work(&should_stop));
    raised.into_inner().map_or(result, Err)
}

/// A model's chat templates and the variables that they expect, which become a dict.
#[derive(IntoPyObject)]
struct ChatSettings {
    template: Option<String>,
    tool_template: Option<String>,
    variables: BTreeMap<String, String>,
}
