//! How a model embeds and reranks, and the layers after its pooling.

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use rushlight_models as models;
use rushlight_plan::{Head, Token};

use crate::error::{brief, detached};

/// `python/rushlight/_core.pyi` describes the fields.
#[pyclass(frozen, module = "rushlight._core")]
pub struct SentenceSettings(pub Arc<models::SentenceSettings>);

#[pymethods]
impl SentenceSettings {
    #[getter]
    fn problem(&self) -> Option<&str> {
        self.0.problem.as_deref()
    }

    #[getter]
    fn include_prompt(&self) -> bool {
        self.0.include_prompt
    }

    #[getter]
    fn normalize(&self) -> Option<bool> {
        self.0.normalize
    }

    #[getter]
    fn dimensions(&self) -> Option<usize> {
        self.0.dimensions
    }

    #[getter]
    fn lowercase(&self) -> bool {
        self.0.lowercase
    }

    #[getter]
    fn max_length(&self) -> Option<usize> {
        self.0.max_length
    }

    #[getter]
    fn prompts(&self) -> BTreeMap<String, String> {
        self.0.prompts.clone()
    }

    #[getter]
    fn default_prompt(&self) -> Option<&str> {
        self.0.default_prompt.as_deref()
    }

    #[getter]
    fn scoring_pooling(&self) -> Option<&str> {
        self.0.scoring_pooling.as_deref()
    }

    #[getter]
    fn answer_tokens(&self) -> Vec<Token> {
        self.0.answer_tokens.clone()
    }

    fn output_width(&self, width: usize, scoring: bool) -> PyResult<usize> {
        brief(|| self.head(scoring).output_width(width))
    }

    fn apply_head<'py>(
        &self,
        py: Python<'py>,
        vectors: PyReadonlyArray1<'py, f32>,
        width: usize,
        scoring: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let (head, vectors) = (self.head(scoring), vectors.as_array().to_vec());
        let apply = || head.apply(&vectors, width);
        Ok(if head.0.is_empty() { brief(apply) } else { detached(py, apply) }?.into_pyarray(py))
    }
}

impl SentenceSettings {
    fn head(&self, scoring: bool) -> &Head {
        if scoring { &self.0.scoring_head } else { &self.0.embedding_head }
    }
}
