//! Everything that belongs to one request. A guided one has a second sequence, its shadow.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{Error, Executor, Result, Segment, Token};

use crate::cache::{Scope, Shifted, Table};
use crate::decode::{Sampler, TokenTable};
use crate::output_queue::{FinalOutput, OutputQueue};
use crate::request::{CacheOptions, Request, Task};
use crate::{Finish, Summary};

pub(crate) struct Sequence {
    pub(super) output: Arc<OutputQueue>,
    /// The prompt, then what has been generated.
    pub tokens: Vec<Token>,
    pub options: CacheOptions,
    pub table: Table,
    /// With whom it may share its pages. `None` while it has none, not even an empty table.
    pub scope: Option<Scope>,
    /// Since when it has been waiting for its reader.
    pub paused: Option<Instant>,
    /// Whether it waits for another thread to make its mask.
    pub blocked: bool,
    /// Set when the sequence has nothing more to do.
    pub end: Option<Result<Finish>>,
    prompt: usize,
    /// Whether it has stopped before a shift. Losing its pages meanwhile doesn't set it going.
    awaits_reader: bool,
    /// Tokens of the prompt that it has never had to compute, once that is known.
    cached: Option<usize>,
    /// The most tokens that shifting has taken out of its cache.
    dropped: usize,
    task: Task,
    /// Under guidance: its logits while it waits for those of its partner, and else nothing.
    held: Option<Vec<f32>>,
    /// For the coming batch: its last token and the guesses after it, or nothing.
    draft: Vec<Token>,
    final_output: FinalOutput,
    arrived: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Sequence {
    /// A request's sequence, and then its shadow if it is guided.
    pub(super) fn of(
        order: Request,
        output: &Arc<OutputQueue>,
    ) -> impl Iterator<Item = Self> + use<> {
        let Request { tokens, options, task, shadow } = order;
        let shadow = shadow.map(|tokens| {
            let options = CacheOptions { resumes: None, ..options.clone() };
            Self::new(tokens, options, Task::Shadow, true, Arc::clone(output))
        });
        let first = Self::new(tokens, options, task, shadow.is_some(), Arc::clone(output));
        std::iter::once(first).chain(shadow)
    }

    fn new(
        tokens: Vec<Token>,
        options: CacheOptions,
        task: Task,
        guided: bool,
        output: Arc<OutputQueue>,
    ) -> Self {
        Self {
            held: guided.then(Vec::new),
            output,
            prompt: tokens.len(),
            tokens,
            options,
            table: Table::default(),
            scope: None,
            paused: None,
            blocked: false,
            end: None,
            awaits_reader: false,
            cached: None,
            dropped: 0,
            task,
            draft: Vec::new(),
            final_output: FinalOutput::None,
            arrived: Instant::now(),
            started: None,
            first_token: None,
        }
    }

    /// Catches up with what doesn't need the model: its reader, and masks made on another thread.
    pub fn settle(&mut self, now: Instant) {
        let (None, Task::Generate(decoder)) = (&self.end, &mut self.task) else { return };
        self.end = decoder.settle(&self.output).transpose();
        self.blocked = decoder.is_blocked();
        self.awaits_reader = self.is_held_at_shift();
        self.paused = self.waits_for_reader().then(|| self.paused.unwrap_or(now));
    }

    pub fn is_shadow(&self) -> bool {
        matches!(self.task, Task::Shadow)
    }

    /// Whether it has its logits, and waits for those of the other sequence of its request.
    pub fn waits_for_partner(&self) -> bool {
        self.held.as_ref().is_some_and(|logits| !logits.is_empty())
    }

    /// Chooses the next token for itself and its `shadow`, once both have their logits.
    pub fn meet(&mut self, shadow: &mut Self, sampler: &mut Sampler, tokenizer: &TokenTable) {
        if self.end.is_none() && self.waits_for_partner() && shadow.waits_for_partner() {
            let [mut logits, negative] =
                [&mut *self, shadow].map(|it| it.held.replace(Vec::new()).unwrap_or_default());
            let before = self.tokens.len();
            self.write((&mut logits, Some(&negative)), sampler, tokenizer);
            shadow.tokens.extend(&self.tokens[before..]);
        }
    }

    pub fn wants_states(&self) -> bool {
        matches!(&self.task, Task::Read(collector) if collector.wants_states())
    }

    pub fn waits_for_reader(&self) -> bool {
        self.output.is_full() || self.is_held_at_shift()
    }

    /// A shift can't be undone, so it waits until no snapshot can ask for the time before it.
    fn is_held_at_shift(&self) -> bool {
        (self.awaits_reader || self.is_decoding() && self.must_shift()) && !self.output.is_read()
    }

    /// Whether it has had a place in a batch, even if it has lost its pages since.
    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// The tokens whose cache may come from elsewhere. Logits need their own token computed.
    pub fn reusable(&self) -> &[Token] {
        match &self.task {
            Task::Generate(_) | Task::Shadow => &self.tokens[..self.tokens.len() - 1],
            Task::Snapshot(_) => &self.tokens,
            Task::Read(collector) if self.shares() => &self.tokens[..collector.first],
            Task::Read(_) => &[],
        }
    }

    /// Whether it shares pages with others. A collector without a salt could be anyone's.
    pub fn shares(&self) -> bool {
        !matches!(self.task, Task::Read(_)) || self.options.salt.is_some()
    }

    /// Whether it is the snapshot of a stream, which needs no place unless it has work to do.
    pub fn is_bookmark(&self) -> bool {
        self.options.stream.is_some()
    }

    /// Tokens that have yet to go through the model.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.table.computed
    }

    /// Those of them that fit before the next shift.
    fn runnable(&self) -> usize {
        let room = self.options.window.map(|window| window.context - self.table.positions());
        self.pending().min(room.unwrap_or(usize::MAX))
    }

    /// Whether all that is pending is the token generated last.
    pub fn is_decoding(&self) -> bool {
        self.pending() == 1 && self.tokens.len() > self.prompt
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt
    }

    pub fn must_shift(&self) -> bool {
        self.runnable() == 0 && self.pending() > 0
    }

    /// The indexes of the pages that it writes next, in a shift or else with its pending tokens.
    pub fn writes(&self) -> Range<usize> {
        let positions = match self.options.window.filter(|_| self.must_shift()) {
            Some(window) => window.keep..window.context - window.distance(),
            None => self.table.positions()..self.table.positions() + self.runnable(),
        };
        positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
    }

    /// Drops the older half of the positions that aren't kept, and moves the rest back.
    pub fn shift(&mut self, executor: &mut dyn Executor) -> Result<()> {
        let window = self.options.window.expect("only a window fills up");
        let (table, distance) = (&mut self.table, window.distance());
        // If this fails half way, the sequence ends with only its kept tokens fit for others.
        table.shifted = Some(Shifted {
            kept: window.keep,
            dropped: table.dropped() + distance,
            at: usize::MAX,
        });
        executor.shift(&mut table.pages, window.keep + distance..window.context, distance)?;
        table.shifted.iter_mut().for_each(|shifted| shifted.at = table.computed);
        table.pages.truncate(table.positions().div_ceil(PAGE_TOKENS));
        Ok(())
    }

    /// Gives up the cache. Computing it again gives the same bits, so the answer doesn't change.
    pub fn detach(&mut self) {
        self.dropped = self.dropped.max(self.table.dropped());
        (self.table, self.scope) = (Table::default(), None);
        if let Task::Read(collector) = &mut self.task {
            collector.clear();
        }
    }

    /// Notes that it goes on from its table. The first time, returns the prompt's length and how
    /// much of that is in the table.
    pub fn start(&mut self) -> Option<(usize, usize)> {
        self.started.get_or_insert_with(Instant::now);
        let found = self.table.computed.min(self.prompt);
        let first =
            self.cached.is_none() && self.shares() && !self.is_bookmark() && !self.is_shadow();
        self.cached = Some(self.cached.map_or(found, |cached| cached.min(found)));
        first.then_some((self.prompt, found))
    }

    /// The most of its next `tokens` that it can run if `outputs` rows of logits are to be had.
    pub fn fit(&self, tokens: usize, outputs: usize) -> usize {
        let tokens = tokens.min(self.runnable());
        match &self.task {
            Task::Generate(_) | Task::Shadow if outputs == 0 => tokens.min(self.pending() - 1),
            Task::Read(collector) if !collector.wants_states() => {
                tokens.min(collector.first.saturating_sub(self.table.computed) + outputs)
            }
            _ => tokens,
        }
    }

    /// The rows that it wants from its next `tokens`.
    pub fn outputs(&self, tokens: usize) -> usize {
        match &self.task {
            Task::Generate(_) | Task::Shadow => usize::from(tokens == self.pending()),
            Task::Read(collector) => {
                (self.table.computed + tokens).saturating_sub(collector.first).min(tokens)
            }
            Task::Snapshot(_) => 0,
        }
    }

    /// Those of them that are logits, of which a batch can have only so many.
    pub fn logits(&self, tokens: usize) -> usize {
        if self.wants_states() { 0 } else { self.outputs(tokens) }
    }

    /// Adds up to `most` guesses to the token that it decodes next, and returns how many.
    pub fn draft(&mut self, most: usize, cost: f32, tokenizer: &TokenTable) -> usize {
        let (Task::Generate(decoder), None) = (&mut self.task, &self.held) else { return 0 };
        // Guesses stay within the page that it has claimed, and short of a shift.
        let next = self.table.positions() + 1;
        let end = self
            .options
            .window
            .map_or(usize::MAX, |window| window.context)
            .min(next.next_multiple_of(PAGE_TOKENS));
        let most = most.min(end - next).min(self.output.room().saturating_sub(1));
        self.draft.clear();
        self.draft.extend(self.tokens.last());
        self.draft.extend(decoder.guess(&self.tokens, tokenizer, cost).take(most));
        self.guesses()
    }

    pub fn guesses(&self) -> usize {
        self.draft.len().saturating_sub(1)
    }

    /// Its next `tokens`, and any guesses after them.
    pub fn segment(&mut self, tokens: usize) -> Segment<'_> {
        Segment {
            outputs: self.outputs(tokens) + self.guesses(),
            tokens: if self.draft.is_empty() {
                &self.tokens[self.table.computed..][..tokens]
            } else {
                &self.draft
            },
            position: self.table.positions(),
            pages: &mut self.table.pages,
        }
    }

    /// Takes in the result of running its [segment](Self::segment), and returns how many guesses
    /// were right. Each of those has its cache in place, and the logits after it.
    pub fn advance(
        &mut self,
        tokens: usize,
        logits: &mut [f32],
        sampler: &mut Sampler,
        tokenizer: &TokenTable,
    ) -> usize {
        let draft = std::mem::take(&mut self.draft);
        let (first, others) = logits.split_at_mut(logits.len() / draft.len().max(1));
        self.take_in(tokens, first, sampler, tokenizer);
        let mut kept = 0;
        for (guess, row) in draft.iter().skip(1).zip(others.chunks_mut(first.len().max(1))) {
            let blocked = matches!(&self.task, Task::Generate(decoder) if decoder.is_blocked());
            if self.end.is_some() || blocked || self.tokens.last() != Some(guess) {
                break;
            }
            self.take_in(1, row, sampler, tokenizer);
            kept += 1;
        }
        kept
    }

    fn take_in(
        &mut self,
        tokens: usize,
        logits: &mut [f32],
        sampler: &mut Sampler,
        tokenizer: &TokenTable,
    ) {
        self.table.computed += tokens;
        let caught_up = self.pending() == 0;
        match &mut self.task {
            Task::Read(collector) => {
                collector.add(logits);
                if caught_up {
                    self.final_output = FinalOutput::Numbers(collector.finish(self.tokens.len()));
                    self.end = Some(Ok(Finish::Length));
                }
            }
            Task::Generate(_) | Task::Shadow if caught_up => match &mut self.held {
                Some(held) => held.extend_from_slice(logits),
                None => self.write((logits, None), sampler, tokenizer),
            },
            Task::Snapshot(pending) if caught_up => {
                let taken = pending
                    .finish(&self.table)
                    .map(|taken| self.final_output = FinalOutput::Snapshot(taken));
                self.end = Some(taken.map(|()| Finish::Length));
            }
            _ => {}
        }
    }

    fn write(
        &mut self,
        rows: (&mut [f32], Option<&[f32]>),
        sampler: &mut Sampler,
        tokenizer: &TokenTable,
    ) {
        let Task::Generate(decoder) = &mut self.task else { return };
        self.end =
            decoder.write(rows, &mut self.tokens, sampler, tokenizer, &self.output).transpose();
        self.first_token.get_or_insert_with(Instant::now);
    }
}

/// A sequence reports its end when it is dropped, so that no path leaves a caller waiting.
impl Drop for Sequence {
    fn drop(&mut self) {
        // By the time the caller hears, nothing here borrows its snapshot's buffer.
        (self.table, self.options) = Default::default();
        if self.is_shadow() {
            return;
        }
        let now = Instant::now();
        let (started, first_token) = (self.started.unwrap_or(now), self.first_token.unwrap_or(now));
        let summarize = |finish| Summary {
            finish,
            cached: self.cached.unwrap_or(0),
            dropped: self.dropped,
            queued: started - self.arrived,
            prefill: first_token - started,
            decode: now - first_token,
        };
        let end = self.end.take().unwrap_or(Err(Error::Closed)).map(summarize);
        self.output.finish(end, std::mem::take(&mut self.final_output));
    }
}
