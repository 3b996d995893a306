//! A schema's text as a tree, with numbers exact and members in their written order.
//!
//! Strings borrow from the text, since most of a typical schema is descriptions.

use std::borrow::Cow;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::decimal::Decimal;
use crate::{Error, Result};

/// The deepest that arrays and objects may nest in a schema's text.
const MAX_DEPTH: usize = 128;

pub(super) type Map<'a> = IndexMap<Cow<'a, str>, Json<'a>, RandomState>;

#[derive(Debug, PartialEq)]
pub(super) enum Json<'a> {
    Null,
    Bool(bool),
    Number(Decimal),
    String(Cow<'a, str>),
    Array(Vec<Json<'a>>),
    Object(Box<Map<'a>>),
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut parser = Parser { text: text.strip_prefix('\u{feff}').unwrap_or(text), at: 0 };
        let value = parser.value(0)?;
        if parser.peek().is_some() {
            Err(parser.expected("the end of the text"))
        } else {
            Ok(value)
        }
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.as_object()?.get(name)
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    pub fn as_object(&self) -> Option<&Map<'a>> {
        if let Self::Object(members) = self { Some(members) } else { None }
    }

    /// The JSON pointers of the parts that are `wanted`, in the order of the text.
    pub fn pointers(&'a self, wanted: impl Fn(&'a Self) -> bool) -> Vec<String> {
        let (mut found, mut path) = (Vec::new(), String::new());
        let mut pending = vec![(self, 0, String::new())];
        while let Some((value, parent_length, step)) = pending.pop() {
            path.replace_range(parent_length.., &step);
            if wanted(value) {
                found.push(path.clone());
            }
            let items = value.as_array().unwrap_or_default().iter().enumerate().rev();
            pending.extend(items.map(|(index, item)| (item, path.len(), format!("/{index}"))));
            for (name, member) in value.members().rev() {
                let step = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
                pending.push((member, path.len(), step));
            }
        }
        found
    }

    /// The members of an object. Any other value has none.
    pub fn members(&'a self) -> impl DoubleEndedIterator<Item = (&'a str, &'a Self)> {
        self.as_object().into_iter().flatten().map(|(name, value)| (&**name, value))
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Parser<'a> {
    fn expected(&self, what: &str) -> Error {
        Error::in_text(self.text, self.at, format!("the schema isn't JSON: expected {what}"))
    }

    /// The next byte that isn't whitespace.
    fn peek(&mut self) -> Option<u8> {
        self.skip(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r'));
        self.text.as_bytes().get(self.at).copied()
    }

    /// Says how many bytes it skipped.
    fn skip(&mut self, wanted: impl Fn(u8) -> bool) -> usize {
        let count =
            self.text.as_bytes()[self.at..].iter().take_while(|&&byte| wanted(byte)).count();
        self.at += count;
        count
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Whether another item comes before `close`.
    fn more(&mut self, first: bool, close: u8) -> Result<bool> {
        let more = !self.eat(close);
        if more && !first && !self.eat(b',') {
            return Err(self.expected(&format!("`,` or `{}`", close as char)));
        }
        Ok(more)
    }

    fn value(&mut self, depth: usize) -> Result<Json<'a>> {
        if depth > MAX_DEPTH {
            let message = format!("the schema nests beyond the limit of {MAX_DEPTH} levels");
            return Err(Error::in_text(self.text, self.at, message));
        }
        if self.eat(b'[') {
            let mut items = Vec::new();
            while self.more(items.is_empty(), b']')? {
                items.push(self.value(depth + 1)?);
            }
            Ok(Json::Array(items))
        } else if self.eat(b'{') {
            let mut members = Box::<Map>::default();
            while self.more(members.is_empty(), b'}')? {
                let name = self.string()?;
                if !self.eat(b':') {
                    return Err(self.expected("`:`"));
                }
                members.insert(name, self.value(depth + 1)?);
            }
            Ok(Json::Object(members))
        } else {
            self.scalar()
        }
    }

    fn scalar(&mut self) -> Result<Json<'a>> {
        if self.peek() == Some(b'"') {
            return self.string().map(Json::String);
        }
        let start = self.at;
        self.skip(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.'));
        let value = match &self.text[start..self.at] {
            "null" => Some(Json::Null),
            "true" => Some(Json::Bool(true)),
            "false" => Some(Json::Bool(false)),
            word if word.ends_with(|c: char| c.is_ascii_digit())
                && word.parse().is_ok_and(f64::is_infinite) =>
            {
                let message = "this number is beyond the limit of a double, about 1.8e308";
                return Err(Error::in_text(self.text, start, message));
            }
            word if word.parse::<serde_json::Number>().is_err() => None,
            number => Decimal::parse(number).map(Json::Number),
        };
        value.ok_or_else(|| Self { at: start, ..*self }.expected("a value"))
    }

    fn string(&mut self) -> Result<Cow<'a, str>> {
        if !self.eat(b'"') {
            return Err(self.expected("a string"));
        }
        let (start, mut escaped) = (self.at - 1, false);
        let text = loop {
            self.skip(|byte| byte != b'"' && byte != b'\\' && byte >= b' ');
            match self.text.as_bytes()[self.at..] {
                [b'"', ..] => break &self.text[start..=self.at],
                [b'\\', b' '..=b'~', ..] => (self.at, escaped) = (self.at + 2, true),
                _ => return Err(self.expected("the rest of a string")),
            }
        };
        self.at += 1;
        if !escaped {
            return Ok(Cow::Borrowed(&text[1..text.len() - 1]));
        }
        let bad = |_| Self { at: start, ..*self }.expected("a string with valid escapes");
        serde_json::from_str(text).map(Cow::Owned).map_err(bad)
    }
}
