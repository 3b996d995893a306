//! Where the time of the forward passes goes, and the work that it buys.

/// A kind of operation.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum OpKind {
    Matmul,
    Experts,
    Attention,
    Logits,
    Other,
}

/// The totals of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Its time.
    pub seconds: f64,
    /// The part of that in which only one thread had work.
    pub serial_seconds: f64,
    /// Weights and cache, counted once for each pass.
    pub bytes: u64,
    /// Its arithmetic.
    pub multiply_adds: u64,
    /// The tasks of the operation that had fewest in the latest pass: the threads that it can use.
    pub fewest_tasks: Option<usize>,
}

/// Totals since the load.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Profile([Cost; 5]);

impl Profile {
    /// Each kind of operation, by name.
    pub fn costs(&self) -> impl Iterator<Item = (&'static str, Cost)> {
        ["products", "experts", "attention", "logits", "other"].into_iter().zip(self.0)
    }

    /// Forgets what is only about the latest pass.
    pub fn begin_pass(&mut self) {
        self.0.iter_mut().for_each(|total| total.fewest_tasks = None);
    }

    /// Adds the cost of one operation to the totals of its kind.
    pub fn add(&mut self, kind: OpKind, cost: Cost) {
        let total = &mut self.0[kind as usize];
        total.seconds += cost.seconds;
        total.serial_seconds += cost.serial_seconds;
        total.bytes += cost.bytes;
        total.multiply_adds += cost.multiply_adds;
        total.fewest_tasks = total.fewest_tasks.into_iter().chain(cost.fewest_tasks).min();
    }
}
