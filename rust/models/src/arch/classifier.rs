//! The head with which a reranker turns a pooled hidden state into a score.

use rushlight_plan::{Dialect, Head, HeadLayer, Pooling, Result};

use super::builder::Builder;
use super::names::Name;
use crate::config::{Config, Key};
use crate::model_plan::Classifier;

/// An encoder's last matrix, with a row for each label.
pub(super) const OUTPUT: Name = Name::new("cls.output", "classifier");
/// The same in a decoder.
const SCORE: Name = Name::new("cls.output", "score");
const LABELS: Key = Key("classifier.output_labels", "");

/// Whether `config.json` leaves it possible that the checkpoint classifies whole texts.
pub(super) fn is_for_sequences(config: &Config) -> Result<bool> {
    let classes = config.list(Key("", "architectures"), |name| name.as_str())?;
    Ok(classes.is_none_or(|all| all.iter().any(|it| it.ends_with("ForSequenceClassification"))))
}

/// Takes a matrix and its bias, which stay in F32.
pub(super) fn dense(b: &mut Builder<'_>, name: Name<'_>, shape: [usize; 2]) -> Result<HeadLayer> {
    let weight = matrix(b, name, shape)?;
    let bias = b.optional_vector(name, ".bias", shape[0])?;
    bias.iter().for_each(|bias| b.state_vector(name, ".bias", bias));
    state_matrix(b, name, shape, weight.clone());
    Ok(HeadLayer::Dense { weight, bias: bias.unwrap_or(vec![0.0; shape[0]]) })
}

/// Ends an encoder's head, whose `layers` so far give `width` values, with its labels.
pub(super) fn finish(
    b: &mut Builder<'_>,
    pooling: Pooling,
    mut layers: Vec<HeadLayer>,
    width: usize,
) -> Result<()> {
    let labels = rows(b, OUTPUT);
    layers.push(dense(b, OUTPUT, [labels, width])?);
    let names: Vec<_> = (0..labels).map(|label| format!("LABEL_{label}")).collect();
    b.state(LABELS, Vec::from_iter(names.iter().map(String::as_str)));
    b.classifier = Some(Classifier { pooling, head: Head(layers) });
    Ok(())
}

/// Takes the head of a decoder that was saved as a reranker, if this is one. GGUF has the rows of
/// "yes" and "no", and transformers' `score` their difference.
pub(super) fn of_decoder(config: &Config, b: &mut Builder<'_>, hidden: usize) -> Result<()> {
    if b.peek(SCORE).is_none() {
        return Ok(());
    }
    let labels = if config.dialect == Dialect::Gguf { 2 } else { 1 };
    let mut both = matrix(b, SCORE, [labels, hidden])?;
    both.resize(2 * hidden, 0.0);
    let weight = both.iter().zip(&both[hidden..]).map(|(yes, no)| yes - no).collect();
    state_matrix(b, SCORE, [2, hidden], both);
    b.state(LABELS, vec!["yes", "no"]);
    let head = Head(vec![HeadLayer::Dense { weight, bias: vec![0.0] }]);
    b.classifier = Some(Classifier { pooling: Pooling::Last, head });
    Ok(())
}

/// The rows of a matrix that has not been taken yet. Converters save one row as a vector.
fn rows(b: &Builder<'_>, name: Name<'_>) -> usize {
    b.peek(name).filter(|it| it.shape.len() == 2).map_or(1, |it| it.shape[0].max(1))
}

fn matrix(b: &mut Builder<'_>, name: Name<'_>, shape: [usize; 2]) -> Result<Vec<f32>> {
    let [gguf, transformers] = [name.gguf, name.transformers].map(|it| format!("{it}.weight"));
    b.parameter(Name::new(&gguf, &transformers), &shape)
}

fn state_matrix(b: &mut Builder<'_>, name: Name<'_>, shape: [usize; 2], values: Vec<f32>) {
    b.state_parameter(Name::new(&format!("{}.weight", name.gguf), ""), &shape, values);
}
