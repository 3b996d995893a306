//! Recurrent layers on a device: their states' frames, checkpoints and draft tokens.

use candle_core::{DType, Device, Tensor};
use rushlight_plan::{self as plan, Frames, Recurrence, Segment};

use crate::convolution::ConvolutionLayer;
use crate::delta::DeltaLayer;
use crate::error::{Result, at_edge};
use crate::rows::{download, flat, join};
use crate::upload::frame;

/// The frames of the recurrent cache group, which have the layout that a page has on the host.
#[derive(Clone)]
pub(crate) struct States {
    /// For each layer `[frame][state]`.
    layers: Vec<Tensor>,
    frames: usize,
    values: usize,
}

impl States {
    pub fn new(values: usize, layers: usize, frames: usize, device: &Device) -> Result<Self> {
        // Metal rounds up to a power of two what it makes itself, but not what it is given.
        let maker = if device.is_metal() { &Device::Cpu } else { device };
        let layers = (0..layers)
            .map(|_| Tensor::zeros((frames, values), DType::F32, maker)?.to_device(device));
        Ok(Self { layers: layers.collect::<Result<_, _>>()?, frames, values })
    }

    /// A copy, since frames are written in place.
    fn get(&self, layer: usize, frame: usize) -> Result<Tensor> {
        Ok(self.layers[layer].get(frame)?.force_contiguous()?)
    }

    fn set(&self, layer: usize, frame: usize, state: &Tensor) -> Result<()> {
        Ok(self.layers[layer].slice_set(&flat(state)?.unsqueeze(0)?, 0, frame)?)
    }

    fn set_all(&self, frame: usize, state: impl Fn(usize) -> Result<Tensor>) -> plan::Result<()> {
        at_edge(|| {
            (0..self.layers.len()).try_for_each(|layer| self.set(layer, frame, &state(layer)?))
        })
    }
}

impl Frames for States {
    fn count(&self) -> usize {
        self.frames
    }

    fn clear(&self, frame: usize) -> plan::Result<()> {
        self.set_all(frame, |_| {
            Ok(Tensor::zeros(self.values, DType::F32, self.layers[0].device())?)
        })
    }

    fn copy(&self, from: usize, to: usize) -> plan::Result<()> {
        self.set_all(to, |layer| self.get(layer, from))
    }

    fn upload(&self, page: &[u8], frame: usize) -> plan::Result<()> {
        self.set_all(frame, |layer| {
            let words = &page.as_chunks().0[layer * self.values..][..self.values];
            let values = words.iter().map(|&word| f32::from_le_bytes(word));
            Ok(Tensor::from_iter(values, self.layers[0].device())?)
        })
    }

    fn download(&self, frame: usize, page: &mut [u8]) -> plan::Result<()> {
        for (layer, words) in page.as_chunks_mut().0.chunks_exact_mut(self.values).enumerate() {
            let values: Vec<f32> = at_edge(|| download(&self.get(layer, frame)?))?;
            words.iter_mut().zip(values).for_each(|(word, value)| *word = value.to_le_bytes());
        }
        Ok(())
    }
}

/// One recurrent layer, with its weights on the device.
pub(crate) struct RecurrentLayer {
    /// Its index in the group.
    layer: usize,
    kind: Kind,
}

enum Kind {
    DeltaRule(DeltaLayer),
    Convolution(ConvolutionLayer),
}

impl RecurrentLayer {
    pub fn new(recurrence: &Recurrence, layer: usize, device: &Device) -> Result<Self> {
        let kind = match recurrence {
            Recurrence::DeltaRule(shape, weights) => {
                Kind::DeltaRule(DeltaLayer::new(*shape, weights, device)?)
            }
            Recurrence::Convolution(own) => Kind::Convolution(ConvolutionLayer::new(own, device)?),
        };
        Ok(Self { layer, kind })
    }

    /// Runs a batch, whose states are in this cache `group`. Returns the outputs, and the rows of
    /// the draft tokens, if there are any.
    pub fn run_batch(
        &self,
        states: &States,
        group: usize,
        rows: &Tensor,
        segments: &[Segment<'_>],
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (mut outputs, mut drafts, mut row) = (Vec::new(), Vec::new(), 0);
        for segment in segments {
            let own = frame(&segment.pages[group][0]);
            let (mut state, mut position) = (states.get(self.layer, own)?, segment.position);
            let checkpoints = segment.checkpoints.iter().map(|it| (it.position, it.state.frame()));
            let end = segment.positions().end;
            // Each stop says where the state is stored. After the draft tokens it is not.
            for (stop, target) in
                checkpoints.chain([(end - segment.drafts, Some(own)), (end, None)])
            {
                if stop > position {
                    let run = rows.narrow(0, row, stop - position)?;
                    outputs.push(self.run(&mut state, &run)?);
                    drafts.extend(target.is_none().then_some(run));
                    (row, position) = (row + stop - position, stop);
                }
                target.map_or(Ok(()), |frame| states.set(self.layer, frame, &state))?;
            }
        }
        Ok((join(&outputs, 0)?, (!drafts.is_empty()).then(|| join(&drafts, 0)).transpose()?))
    }

    /// Runs the rows of accepted draft tokens through the state in a frame.
    pub fn accept(&self, states: &States, frame: usize, rows: &Tensor) -> Result<()> {
        let mut state = states.get(self.layer, frame)?;
        self.run(&mut state, rows)?;
        states.set(self.layer, frame, &state)
    }

    /// Takes some tokens into a flat state, and returns their outputs.
    fn run(&self, state: &mut Tensor, rows: &Tensor) -> Result<Tensor> {
        match &self.kind {
            Kind::DeltaRule(layer) => layer.run(state, rows),
            Kind::Convolution(layer) => layer.run(state, rows),
        }
    }
}
