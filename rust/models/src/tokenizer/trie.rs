//! A vocabulary as a byte trie in three flat arrays, at nine bytes a node.

use std::collections::VecDeque;

use rushlight_plan::Token;

const NO_TOKEN: Token = Token::MAX;

/// Nodes are in breadth-first order from the root, so a node's children are consecutive.
#[derive(Clone)]
pub(super) struct Trie {
    /// The byte that leads to each node.
    labels: Vec<u8>,
    /// Node `n` has the children `first_child[n]..first_child[n + 1]`, in the order of their labels.
    first_child: Vec<u32>,
    tokens: Vec<Token>,
}

impl Trie {
    /// Of tokens with the same spelling, the last is found.
    pub fn new(spellings: &[&str]) -> Self {
        let bytes = |id: &Token| spellings[*id as usize].as_bytes();
        let mut sorted = Vec::from_iter(0..spellings.len() as Token);
        sorted.sort_by_key(bytes);

        let mut trie = Self { labels: vec![0], first_child: Vec::new(), tokens: Vec::new() };
        // For each node to come, the tokens that pass through it, and its depth.
        let mut pending = VecDeque::from([(sorted.as_slice(), 0)]);
        while let Some((ids, depth)) = pending.pop_front() {
            let (ending, longer) = ids.split_at(ids.partition_point(|id| bytes(id).len() == depth));
            trie.tokens.push(ending.last().copied().unwrap_or(NO_TOKEN));
            trie.first_child.push(trie.labels.len() as u32);
            for child in longer.chunk_by(|a, b| bytes(a)[depth] == bytes(b)[depth]) {
                trie.labels.push(bytes(&child[0])[depth]);
                pending.push_back((child, depth + 1));
            }
        }
        trie.first_child.push(trie.labels.len() as u32);
        trie
    }

    /// The length and the id of each token that `text` starts with, shortest first.
    pub fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, Token)> {
        let path = text.bytes().scan(0, |node: &mut usize, byte| {
            let children = self.first_child[*node] as usize..self.first_child[*node + 1] as usize;
            *node = children.start + self.labels[children].binary_search(&byte).ok()?;
            Some(self.tokens[*node])
        });
        (1..).zip(path).filter(|&(_, token)| token != NO_TOKEN)
    }

    pub fn get(&self, spelling: &str) -> Option<Token> {
        self.prefixes(spelling).find(|&(len, _)| len == spelling.len()).map(|(_, token)| token)
    }
}
