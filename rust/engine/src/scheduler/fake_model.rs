//! A stand-in for a model, whose every prediction is a hash of all that it finds in its cache, and
//! the same model without pages, as the tests' oracle.
//!
//! Each position's cache is one cell, which depends on its token and on the cell before it. A page
//! from another prefix, a stale page or a state that took in a rejected draft changes the answer.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rushlight_kernels::{Heads, PAGE_TOKENS};
use rushlight_plan::{
    BatchLimits, CacheKind, CacheLayout, Executor, Page, PageList, Result, Segment, Token,
    TokenCodec,
};

use crate::cache::ContextShift;

pub const VOCABULARY: usize = 26;
/// A token that makes the executor panic half way through its batch.
pub const POISON: Token = 99;

/// The size of each segment of each batch.
pub type Log = Arc<Mutex<Vec<Vec<usize>>>>;

#[derive(Clone)]
pub struct FakeModel {
    pub layout: CacheLayout,
    /// Whether it mostly predicts one token, so that draft tokens are often accepted.
    pub repetitive: bool,
}

fn mix(hash: u16, value: u32) -> u16 {
    ((u32::from(hash) * 31 + value + 1) % 65_521) as u16
}

impl FakeModel {
    /// One with an attention group for each of these windows, and perhaps a recurrent group.
    pub fn new(windows: &[Option<usize>], recurrent: bool) -> Self {
        let (mut layout, heads) =
            (CacheLayout::default(), Heads { queries: 1, kv: 1, dim: 2, ..Heads::default() });
        for (layer, &window) in windows.iter().enumerate() {
            layout.add(CacheKind::Attention { heads, window, rope: 0 }, layer);
        }
        if recurrent {
            // A little larger than two pages.
            layout.add(CacheKind::Recurrent { values: 600 }, windows.len());
        }
        Self { layout, repetitive: false }
    }

    /// The token after `len` positions. `cell(group, position)` reads the cache.
    fn predict(&self, len: usize, cell: impl Fn(usize, usize) -> u16, state: u16) -> Token {
        let mut hash = if self.layout.recurrent_group().is_some() { state } else { 0 };
        for (index, group) in
            self.layout.groups.iter().enumerate().filter(|it| !it.1.is_recurrent())
        {
            let seen = len.saturating_sub(group.window().unwrap_or(len))..len;
            hash = seen.fold(hash, |hash, position| mix(hash, cell(index, position).into()));
        }
        match self.repetitive {
            true => Token::from(hash % 7).saturating_sub(4),
            false => Token::from(hash) % VOCABULARY as Token,
        }
    }

    /// What a request generates when it runs alone.
    pub fn solo(&self, prompt: &[Token], count: usize, shift: Option<ContextShift>) -> Vec<Token> {
        let (mut tokens, mut cells, mut state) = (prompt.to_vec(), Vec::new(), 0);
        for index in 0..(prompt.len() + count).saturating_sub(1) {
            if let Some(shift) = shift.filter(|shift| cells.len() == shift.context) {
                cells.drain(shift.keep..shift.keep + shift.distance());
            }
            cells.push(mix(cells.last().copied().unwrap_or(0), tokens[index]));
            state = mix(state, 3 * tokens[index]);
            if index + 1 == tokens.len() {
                tokens.push(self.predict(cells.len(), |_, position| cells[position], state));
            }
        }
        tokens.split_off(prompt.len())
    }
}

pub struct FakeExecutor {
    model: FakeModel,
    limits: BatchLimits,
    log: Log,
    logits: Vec<f32>,
    /// The draft tokens of the last batch.
    drafts: Vec<Token>,
}

impl FakeExecutor {
    pub fn new(model: FakeModel, limits: BatchLimits, log: Log) -> Self {
        Self { model, limits, log, logits: Vec::new(), drafts: Vec::new() }
    }
}

fn read(pages: &[Option<Page>], position: usize) -> u16 {
    let page = pages[position / PAGE_TOKENS].as_ref().expect("the page is held").bytes();
    u16::from_le_bytes(page.as_chunks().0[position % PAGE_TOKENS])
}

fn write(pages: &mut [Option<Page>], position: usize, cell: u16) {
    let page = pages[position / PAGE_TOKENS].as_mut().expect("the page is held").bytes_mut();
    page.as_chunks_mut().0[position % PAGE_TOKENS] = cell.to_le_bytes();
}

impl Executor for FakeExecutor {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        let Self { model, limits, log, logits, drafts } = self;
        let sizes: Vec<_> = batch.iter().map(|segment| segment.tokens.len()).collect();
        assert!(sizes.iter().sum::<usize>() <= limits.tokens);
        log.lock().unwrap().push(sizes);
        logits.clear();
        drafts.clear();
        let recurrent = model.layout.recurrent_group();
        for segment in batch {
            let (end, outputs) = (segment.positions().end, segment.output_positions());
            let mut state = recurrent.map_or(0, |group| read(&segment.pages[group], 0));
            for (position, &token) in segment.positions().zip(segment.tokens) {
                assert!(token != POISON, "poisoned");
                let before = position.checked_sub(1).map_or(0, |at| read(&segment.pages[0], at));
                state = mix(state, 3 * token);
                let is_draft = position >= end - segment.drafts;
                drafts.extend(is_draft.then_some(token));
                for (group, pages) in segment.pages.iter_mut().enumerate() {
                    if Some(group) != recurrent {
                        write(pages, position, mix(before, token));
                    } else if !is_draft {
                        write(pages, 0, state);
                    }
                }
                for checkpoint in
                    segment.checkpoints.iter_mut().filter(|it| it.position == position + 1)
                {
                    checkpoint.state.bytes_mut()[..2].copy_from_slice(&state.to_le_bytes());
                }
                if outputs.contains(&position) {
                    let cell = |group: usize, at| read(&segment.pages[group], at);
                    let next = model.predict(position + 1, cell, state);
                    logits.extend((0..VOCABULARY as Token).map(|token| f32::from(token == next)));
                }
            }
        }
        assert!(logits.len() <= limits.outputs * VOCABULARY);
        Ok(logits)
    }

    fn embed(&mut self, _: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        unreachable!("no test here asks for an embedding")
    }

    fn accept_drafts(&mut self, pages: &mut [PageList], drafts: Range<usize>) -> Result<()> {
        if let Some(group) = self.model.layout.recurrent_group() {
            let accepted = self.drafts[drafts].iter();
            let state = accepted.fold(read(&pages[group], 0), |state, token| mix(state, 3 * token));
            write(&mut pages[group], 0, state);
        }
        Ok(())
    }

    fn shift(
        &mut self,
        _: usize,
        pages: &mut [Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        for from in positions {
            let cell = read(pages, from);
            write(pages, from - distance, cell);
        }
        Ok(())
    }
}

/// A tokenizer with one token for each letter.
pub struct Letters;

impl TokenCodec for Letters {
    fn size(&self) -> usize {
        VOCABULARY
    }

    fn ends(&self) -> &[Token] {
        &[]
    }

    fn piece(&self, token: Token) -> &[u8] {
        b"abcdefghijklmnopqrstuvwxyz".get(token as usize..=token as usize).unwrap_or_default()
    }

    fn is_control(&self, _: Token) -> bool {
        false
    }

    fn token_id(&self, _: &str) -> Option<Token> {
        None
    }

    fn encode_text(&self, text: &str) -> Result<Vec<Token>> {
        Ok(text.bytes().map(|letter| Token::from(letter - b'a')).collect())
    }
}
