//! Everything that the scheduler keeps for one request.

use std::sync::Arc;
use std::time::Instant;

use rushlight_plan::{Error, Result};

use super::draft_state::DraftState;
use super::seniority::Seniority;
use super::status::Status;
use crate::cache::Table;
use crate::decode::{Collector, Logits, Sampler, TokenDecoder, TokenTable};
use crate::output_queue::{CAPACITY, FinalOutput, OutputQueue};
use crate::request::{Request, Scheduling, Task};
use crate::sequence::Sequence;
use crate::{Finish, Summary, work};

pub(crate) struct RequestState {
    pub status: Status,
    /// The prompt's sequence and, under guidance, the negative sequence. Each is cached, preempted
    /// and shifted by itself, and both get every token that is sampled.
    pub sequences: Vec<Sequence>,
    pub output: Arc<OutputQueue>,
    /// Its state in the draft model, if there is one.
    pub drafting: DraftState,
    pub scheduling: Scheduling,
    /// The priority that it has in this step: its own, or in its turn the most urgent in the queue.
    pub rank: i64,
    pub(super) seniority: Seniority,
    /// Counts up in order of arrival.
    pub number: u64,
    /// How many unfinished requests of its group are older.
    pub round: usize,
    arrived: Instant,
    task: Task,
    final_output: FinalOutput,
    /// Whether it has stopped before a context shift until its caller has read every chunk.
    held_before_shift: bool,
    /// Prompt tokens that it has never had to compute. `None` until it is first admitted.
    cached_tokens: Option<usize>,
    /// The most tokens that shifting has taken out of its context.
    dropped_tokens: usize,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

/// The parts of a request that drafting works with.
pub(super) struct Drafting<'a> {
    pub decoder: &'a mut TokenDecoder,
    pub sequence: &'a mut Sequence,
    pub state: &'a mut DraftState,
    /// The most draft tokens that the request has room for.
    pub most: usize,
}

impl RequestState {
    pub fn new(Request { task, sequences, scheduling }: Request, output: Arc<OutputQueue>) -> Self {
        output.note(|it| (it.prompt, it.arrived) = (sequences[0].prompt_len, Some(Instant::now())));
        Self {
            status: Status::Waiting,
            sequences,
            output,
            drafting: DraftState::default(),
            scheduling,
            rank: scheduling.priority,
            seniority: Seniority::default(),
            number: 0,
            round: 0,
            task,
            final_output: FinalOutput::None,
            held_before_shift: false,
            cached_tokens: None,
            dropped_tokens: 0,
            arrived: Instant::now(),
            started: None,
            first_token: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status, Status::Finished(_))
    }

    /// Whether it has ever been admitted, even if it has been preempted since.
    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// Whether it takes a snapshot of a stream, which usually finds its whole cache computed.
    pub fn is_stream_snapshot(&self) -> bool {
        self.sequences[0].options.stream.is_some()
    }

    pub fn generated(&self) -> usize {
        self.sequences[0].generated()
    }

    /// Ends the request, unless it has ended already.
    pub fn finish(&mut self, end: Result<Finish>) {
        if !self.is_finished() {
            self.status = Status::Finished(end);
        }
    }

    /// Picks up a token mask that another thread has finished, which may end the request.
    pub fn poll_mask(&mut self) {
        if !self.is_finished()
            && let Task::Generate(decoder) = &mut self.task
            && let Some(end) = decoder.prepare_next(&self.output).transpose()
        {
            self.finish(end);
        }
    }

    /// Derives the status from the reader, the grammar and the sequences.
    pub fn update_status(&mut self, now: Instant) {
        work::count(1);
        if self.is_finished() {
            return;
        }
        // A shift can't be undone, so it waits until no snapshot can ask for a token before it.
        // The flag is sticky, because a preemption empties the table and makes `must_shift` false.
        let main = &self.sequences[0];
        let at_shift = self.held_before_shift || main.is_decoding() && main.must_shift();
        self.held_before_shift = at_shift && !self.output.is_read();

        self.status = if self.output.is_full() || self.held_before_shift {
            let since = if let Status::Paused { since } = self.status { since } else { now };
            Status::Paused { since }
        } else if self.waits_for_mask() && !self.can_run_ahead_of_mask() {
            let since =
                if let Status::WaitingForMask { since } = self.status { since } else { now };
            Status::WaitingForMask { since }
        } else if !self.sequences.iter().any(Sequence::has_table) {
            if self.has_started() { Status::Preempted } else { Status::Waiting }
        } else if self.sequences.iter().all(|it| it.is_decoding() || it.held_logits.is_some()) {
            Status::Decoding
        } else {
            Status::Prefilling
        };
    }

    fn waits_for_mask(&self) -> bool {
        matches!(&self.task, Task::Generate(decoder) if decoder.waits_for_mask())
    }

    /// Lets its forward passes run while their masks are computed.
    pub fn overlap_masks(&mut self) {
        if let Task::Generate(decoder) = &mut self.task {
            decoder.overlaps_masks = true;
        }
    }

    /// Whether its newest token may run before its mask is known. The mask may end the request, so
    /// that pass must need neither a context shift nor room that the request lacks.
    fn can_run_ahead_of_mask(&self) -> bool {
        let (Task::Generate(decoder), [main]) = (&self.task, &self.sequences[..]) else {
            return false;
        };
        decoder.overlaps_masks
            && decoder.tokens_left() > 0
            && main.is_decoding()
            && !main.must_shift()
    }

    /// Records that a sequence has been admitted, and goes on from the pages in its table. At the
    /// first admission of a prompt that may use the prefix cache, returns its cached tokens.
    pub fn record_admission(&mut self, index: usize) -> Option<usize> {
        self.started.get_or_insert_with(Instant::now);
        if index > 0 {
            return None;
        }
        let main = &self.sequences[0];
        if main.generated() > 0 {
            // A stream resumes when half of its queue is free. With this much more room, it then
            // generates at least as many tokens as it has ever computed again, so streams that take
            // turns in the KV memory do work in proportion to their text.
            self.output.grow(2 * main.pending().saturating_sub(1));
        }
        let found = main.table.computed.min(main.prompt_len);
        let counts =
            self.cached_tokens.is_none() && main.shares_pages() && !self.is_stream_snapshot();
        self.cached_tokens = Some(self.cached_tokens.map_or(found, |cached| cached.min(found)));
        self.output
            .note(|it| (it.started, it.cached) = (self.started, self.cached_tokens.unwrap_or(0)));
        counts.then_some(found)
    }

    /// Empties a sequence's table. Computing it again gives the same bits, so no answer changes.
    pub fn release_pages(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        if index == 0 {
            self.dropped_tokens = self.dropped_tokens.max(sequence.table.dropped());
        }
        (sequence.table, sequence.scope) = (Table::default(), None);
        if let Task::Collect(collector) = &mut self.task {
            collector.clear();
        }
    }

    /// The earliest position that a sequence has to be able to go on from.
    ///
    /// That is its next token's, except in a shifted stream, whose snapshot stands at the last chunk
    /// that was read. The prefix cache wouldn't keep the window's pages for that. Memory is sure to
    /// suffice only for a queue of the usual capacity, so a snapshot further back computes them again.
    pub fn earliest_position(&self, index: usize) -> usize {
        let Sequence { table, tokens, .. } = &self.sequences[index];
        if table.shifted.is_none() || index > 0 {
            return table.positions();
        }
        let read = tokens.len().saturating_sub(self.output.unread().min(CAPACITY) + 1);
        read.min(table.computed).saturating_sub(table.dropped())
    }

    /// Lets a prompt's snapshot keep the recurrent state from before the last token.
    pub fn keep_state_for_snapshot(&mut self) -> Result<()> {
        let sequence = &self.sequences[0];
        match &mut self.task {
            Task::Snapshot(pending) if sequence.table.computed == sequence.reusable().len() => {
                pending.keep_state(&sequence.table)
            }
            _ => Ok(()),
        }
    }

    /// What drafting needs of a request that can have draft tokens. A guided request can't, as it
    /// would need each of them in both of its sequences.
    pub(super) fn for_drafting(&mut self) -> Option<Drafting<'_>> {
        let (Task::Generate(decoder), [sequence]) = (&mut self.task, &mut self.sequences[..])
        else {
            return None;
        };
        // The last token that there is room for needs no pass of its own.
        let most = sequence
            .draft_room()
            .min(self.output.room().min(decoder.tokens_left()).saturating_sub(1));
        Some(Drafting { decoder, sequence, state: &mut self.drafting, most })
    }

    /// Proposes up to `spare` draft tokens to follow the one that is decoded next, and returns how
    /// many. `cost` is the least chance of acceptance at which one pays.
    pub fn propose_drafts(&mut self, spare: usize, cost: f32, tokens: &TokenTable) -> usize {
        let Some(Drafting { decoder, sequence, most, .. }) = self.for_drafting() else { return 0 };
        sequence.draft.clear();
        sequence.draft.extend(sequence.tokens.last());
        sequence
            .draft
            .extend(decoder.propose(&sequence.tokens, tokens, cost).take(most.min(spare)));
        sequence.drafts()
    }

    /// Tells the coming batch which logits are needed. Guidance needs all, and so do draft tokens,
    /// whose masks aren't known yet.
    pub fn select_logits(&mut self, tokens: &TokenTable) {
        if let (Task::Generate(decoder), [sequence]) = (&mut self.task, &mut self.sequences[..]) {
            sequence.needed_logits =
                (sequence.drafts() == 0).then(|| decoder.needed_logits(tokens)).flatten();
            sequence.top_logits = decoder.top_logits(sequence.drafts());
        }
    }

    /// Takes in the output `rows` of a sequence that has run its next `count` tokens and its draft
    /// tokens. Returns how many of the latter were accepted: those that the sampler chose anyway.
    pub fn advance(
        &mut self,
        index: usize,
        count: usize,
        rows: &mut [f32],
        sampler: &mut Sampler,
        tokens: &TokenTable,
    ) -> usize {
        // The decoder writes its next mask in place, once the batch has let go of this one.
        self.sequences[index].needed_logits = None;
        let draft = std::mem::take(&mut self.sequences[index].draft);
        let (first, others) = rows.split_at_mut(rows.len() / draft.len().max(1));
        self.consume(index, count, first, sampler, tokens);
        let mut accepted = 0;
        for (token, row) in draft.iter().skip(1).zip(others.chunks_mut(first.len().max(1))) {
            let was_sampled = self.sequences[index].tokens.last() == Some(token);
            if self.is_finished() || self.waits_for_mask() || !was_sampled {
                break;
            }
            self.consume(index, 1, row, sampler, tokens);
            accepted += 1;
        }
        accepted
    }

    fn consume(
        &mut self,
        index: usize,
        count: usize,
        rows: &mut [f32],
        sampler: &mut Sampler,
        tokens: &TokenTable,
    ) {
        let holds_logits = self.sequences.len() > 1 || self.waits_for_mask();
        let sequence = &mut self.sequences[index];
        sequence.table.computed += count;
        if index == 0 && sequence.table.shifted.is_some() {
            self.output.note(|it| it.dropped = it.dropped.max(sequence.table.dropped()));
        }
        let caught_up = sequence.pending() == 0;
        match &mut self.task {
            Task::Collect(collector) => {
                collector.add(rows);
                if caught_up {
                    self.final_output = FinalOutput::Numbers(collector.finish());
                    self.finish(Ok(Finish::Length));
                }
            }
            Task::Generate(_) if caught_up && holds_logits => {
                sequence.held_logits = Some(rows.to_vec());
            }
            Task::Generate(_) if caught_up => {
                self.sample(Logits { main: rows, negative: None }, sampler, tokens);
            }
            Task::Snapshot(pending) if caught_up => {
                let back = sequence.tokens.len() - sequence.reusable().len();
                let position = sequence.table.positions() - back;
                let taken = pending.finish(&sequence.table, position, sequence.options.shift);
                let end = taken.map(|taken| self.final_output = FinalOutput::Snapshot(taken));
                self.finish(end.map(|()| Finish::Length));
            }
            Task::Generate(_) | Task::Snapshot(_) => {}
        }
    }

    /// Samples from logits that have been held, once nothing more is waited for.
    ///
    /// A guided request's two sequences needn't have run in one batch, so it works with memory for
    /// only one at a time.
    pub fn sample_held(&mut self, sampler: &mut Sampler, tokens: &TokenTable) {
        let lacks_logits = self.sequences.iter().any(|it| it.held_logits.is_none());
        if self.is_finished() || lacks_logits || self.waits_for_mask() {
            return;
        }
        let mut held = self.sequences.iter_mut().filter_map(|it| it.held_logits.take());
        let (mut main, negative) = (held.next().unwrap_or_default(), held.next());
        let before = self.sequences[0].tokens.len();
        self.sample(Logits { main: &mut main, negative: negative.as_deref() }, sampler, tokens);
        if let [main, negative] = &mut self.sequences[..] {
            negative.tokens.extend(main.tokens.get(before));
            negative.hashes.extend(&negative.tokens);
        }
    }

    fn sample(&mut self, logits: Logits<'_>, sampler: &mut Sampler, tokens: &TokenTable) {
        let Task::Generate(decoder) = &mut self.task else { return };
        let main = &mut self.sequences[0];
        let negative = logits.negative;
        let end =
            decoder.decode(logits, &mut main.tokens, sampler, tokens, &self.output).transpose();
        main.hashes.extend(&main.tokens);
        if let Some(postponed) = decoder.take_postponed() {
            main.held_logits = Some(postponed);
            self.sequences[1..].iter_mut().for_each(|it| it.held_logits = negative.map(Vec::from));
        }
        end.into_iter().for_each(|end| self.finish(end));
        self.first_token.get_or_insert_with(Instant::now);
    }
}

/// A request reports its end when it is dropped, so that no path leaves a caller waiting.
impl Drop for RequestState {
    fn drop(&mut self) {
        // By the time the caller hears, nothing here borrows its snapshot's buffer, and its grammar
        // has its cached masks back for the next request.
        self.sequences.clear();
        self.task = Task::Collect(Collector::Logits(Vec::new()));
        let now = Instant::now();
        let (started, first_token) = (self.started.unwrap_or(now), self.first_token.unwrap_or(now));
        let summarize = |finish| Summary {
            finish,
            cached: self.cached_tokens.unwrap_or(0),
            dropped: self.dropped_tokens,
            queued: started - self.arrived,
            prefill: first_token - started,
            decode: now - first_token,
        };
        let end = match &self.status {
            Status::Finished(end) => end.clone().map(summarize),
            _ => Err(Error::Closed),
        };
        self.output.finish(end, std::mem::take(&mut self.final_output));
    }
}
