//! The tokenizer, alone or as part of a model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use rushlight_engine::TokenTable;
use rushlight_models as models;
use rushlight_plan::{Token, TokenCodec};

use crate::error::detached;
use crate::matcher::Vocabulary;

#[pyclass(frozen, module = "rushlight._core")]
pub struct Tokenizer(pub Arc<models::Tokenizer>, pub Arc<TokenTable>);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let tokenizer = Arc::new(detached(py, || models::Tokenizer::open(&path))?);
        Ok(Self(Arc::clone(&tokenizer), Arc::new(TokenTable::new(tokenizer))))
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn bos(&self) -> Option<Token> {
        self.0.bos()
    }

    fn closing(&self) -> Option<Token> {
        self.0.closing()
    }

    fn ends(&self) -> Vec<Token> {
        self.0.ends().to_vec()
    }

    fn chat(&self) -> ChatSettings {
        let chat = self.0.chat().clone();
        ChatSettings {
            template: chat.template,
            tool_template: chat.tool_template,
            variables: chat.variables,
        }
    }

    fn vocabulary(&self, py: Python<'_>) -> PyResult<Vocabulary> {
        detached(py, || self.1.vocabulary()).map(Vocabulary)
    }

    fn piece(&self, token: Token) -> &[u8] {
        self.0.piece(token)
    }

    fn encode(
        &self,
        py: Python<'_>,
        text: &str,
        special: bool,
        add_bos: bool,
        guard: Option<&str>,
    ) -> PyResult<Vec<Token>> {
        detached(py, || self.0.encode(text, special, add_bos, guard))
    }

    fn protect(&self, text: &str, guard: &str) -> PyResult<String> {
        crate::error::brief(|| self.0.protect(text, guard))
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<Token>, special: bool) -> PyResult<String> {
        detached(py, || Ok(self.0.decode(&tokens, special)))
    }
}

/// A model's chat templates and the variables that they expect, which become a dict.
#[derive(IntoPyObject)]
struct ChatSettings {
    template: Option<String>,
    tool_template: Option<String>,
    variables: BTreeMap<String, String>,
}
