//! The engine of a loaded model, which is of one of two kinds.

use rushlight_engine::{EncoderModel, Model, Stats};
use rushlight_plan::{Error, Result};

/// Takes a model's requests.
#[allow(missing_docs)]
pub enum Runner {
    Decoder(Box<Model>),
    Encoder(Box<EncoderModel>),
}

impl Runner {
    /// The engine of a decoder, or an error that says what an encoder can do.
    pub fn decoder(&self) -> Result<&Model> {
        match self {
            Self::Decoder(model) => Ok(model),
            Self::Encoder(_) => Err(Error::Invalid(
                "this model is an encoder, which predicts no tokens and can only embed or rerank"
                    .into(),
            )),
        }
    }

    /// The engine of an encoder, if this is one.
    pub fn encoder(&self) -> Option<&EncoderModel> {
        if let Self::Encoder(model) = self { Some(model) } else { None }
    }

    /// The engine's load and totals.
    pub fn stats(&self) -> Result<Stats> {
        match self {
            Self::Decoder(model) => model.stats(),
            Self::Encoder(model) => model.stats(),
        }
    }

    /// Fails all requests, and waits until the weights are freed.
    pub fn close(&self) {
        match self {
            Self::Decoder(model) => model.close(),
            Self::Encoder(model) => model.close(),
        }
    }
}
