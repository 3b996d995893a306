//! Inputs that invite far more work or memory than their size calls for.
//!
//! Nothing is timed. Each case stays within a budget of steps, ends in a limit's error, or is so
//! large that the wrong order of growth would not finish.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};
use rushlight_grammar::{Grammar, Matcher, Result, SchemaOptions, Vocabulary};
use serde_json::{Map, Value, json};

fn schema(schema: &Value) -> Result<Grammar> {
    Grammar::json_schema(&schema.to_string(), &SchemaOptions::default())
}

fn matches(grammar: &Grammar, text: &str) -> bool {
    grammar.matches(text.as_bytes()).unwrap()
}

#[track_caller]
fn assert_refused(compiled: Result<Grammar>, limit: &str) {
    let error = compiled.unwrap_err();
    assert!(error.message.contains(limit), "{error}");
}

/// Reads `text` a byte at a time, and counts the bytes that take more than `steps`.
fn costly_bytes(grammar: &Grammar, text: &str, steps: u64) -> usize {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    let vocabulary = Vocabulary::new(bytes.chunks(1), &[0], &[]).unwrap();
    let mut matcher = Matcher::new(grammar, &vocabulary).unwrap();
    let is_costly = |&byte: &u8| {
        let quick = matcher.try_accept(byte.into(), steps).unwrap();
        assert!(quick.unwrap_or_else(|| matcher.accept(byte.into()).unwrap()));
        quick.is_none()
    };
    let costly = text.bytes().filter(is_costly).count();
    assert!(matcher.is_complete());
    costly
}

fn ideographs(count: u32) -> impl Iterator<Item = String> {
    (0..count).filter_map(|index| char::from_u32(0x2_0000 + index)).map(String::from)
}

#[test]
fn a_mismatch_describes_a_wide_class_without_listing_it() {
    let grammar = Grammar::gbnf(r#"root ::= [^\x00-a\u2000\U00020040]"#).unwrap();
    let ranges =
        [("b", "\u{1fff}"), ("\u{2001}", "\u{d7ff}"), ("\u{e000}", "𠀿"), ("𠁁", "\u{10ffff}")];
    let [a, b, c, d] = ranges.map(|(low, high)| format!("{low:?} to {high:?}"));
    for _ in 0..2000 {
        assert_eq!(grammar.check(b"a").unwrap().unwrap().expected, format!("{a}, {b}, {c} or {d}"));
    }
}

#[test]
fn ignoring_case_does_not_visit_every_character() {
    let grammar = Grammar::regex(&format!("(?i){}", "[l-\u{10ffff}]".repeat(300))).unwrap();
    // The Kelvin sign folds to `k`.
    assert!(matches(&grammar, &"LkK".repeat(100)));
    assert!(!matches(&grammar, &"LkJ".repeat(100)));
}

#[test]
fn only_characters_that_change_when_casemapped_have_other_cases() {
    let parsed = regex_syntax::parse(r"\P{Changes_When_Casemapped}").unwrap();
    let HirKind::Class(Class::Unicode(others)) = parsed.kind() else { panic!("not a class") };
    for c in others.iter().flat_map(|range| range.start()..=range.end().min('\u{1ffff}')) {
        let mut class = ClassUnicode::new([ClassUnicodeRange::new(c, c)]);
        class.case_fold_simple();
        assert_eq!(class.ranges(), [ClassUnicodeRange::new(c, c)]);
    }
}

#[test]
fn nested_lookaheads_are_built_once() {
    let nested = |body| format!("{}{body}{}.", "(?=".repeat(40), ")".repeat(40));
    let grammar = Grammar::regex(&nested(r"\p{L}")).unwrap();
    assert!(matches(&grammar, "é") && !matches(&grammar, "1"));
    assert_refused(Grammar::regex(&nested(r"^\p{L}")), "size limit");
}

#[test]
fn equal_lookbehinds_are_tracked_once() {
    let grammar = Grammar::regex(&"(?<!b)[ab]".repeat(5000)).unwrap();
    assert!(matches(&grammar, &("a".repeat(4999) + "b")));
    assert!(!matches(&grammar, &("a".repeat(4998) + "ba")));
}

#[test]
fn many_lookbehinds_in_many_states_are_refused() {
    let behinds: String = (1..=1000).map(|bits| format!("(?<!^{bits:b})")).collect();
    assert_refused(Grammar::regex(&format!("{behinds}a{{15000}}")), "size limit");
}

#[test]
fn an_alphabet_too_large_to_tell_apart_is_refused() {
    let options = ideographs(90_000).collect::<Vec<_>>().join("|");
    assert_refused(Grammar::regex(&format!("(?=.)(?:{options})")), "size limit");
}

#[test]
fn the_ranges_of_unicode_properties_are_limited() {
    assert_refused(Grammar::regex(&r"\p{L}".repeat(4000)), "limit of 2000000 ranges");
}

#[test]
fn the_options_of_a_left_recursive_rule_lead_to_one_state() {
    let options: String = (0..2000).map(|n| format!(r#" | root "o{n};""#)).collect();
    let grammar = Grammar::gbnf(&format!(r#"root ::= "x"{options}"#)).unwrap();
    let text: String = (0..2000).map(|n| format!("o{n};")).collect();
    assert!(costly_bytes(&grammar, &format!("x{text}"), 10_000) < 10);
}

#[test]
fn a_member_costs_less_than_the_optional_names_after_it() {
    let members = |value: Value| (0..2000).map(move |n| (format!("p{n}"), value.clone()));
    let properties: Map<_, _> = members(json!({"type": "null"})).collect();
    let grammar = schema(&json!({"properties": properties})).unwrap();
    let instance = Value::Object(members(Value::Null).collect());
    assert_eq!(costly_bytes(&grammar, &instance.to_string(), 10_000), 0);
}

#[test]
fn long_runs_of_optional_names_keep_their_order_and_their_rules() {
    // Names that start with each other, that fork inside a character, and that need escapes.
    let name = |n: usize| "a".repeat(n / 4) + ["", "é", "è", "\""][n % 4];
    let properties: Map<_, _> = (0..150).map(|n| (name(n), json!({"const": n}))).collect();
    let grammar = schema(&json!({
        "properties": properties,
        "additionalProperties": false,
        "required": [name(140)],
        "dependentRequired": {name(3): [name(70)]},
    }))
    .unwrap();
    for (first, second) in (0..150).flat_map(|a| (0..150).map(move |b| (a, b))) {
        let members = [first, second, 140].map(|n| format!("{}:{n}", json!(name(n))));
        let valid = first < second && second < 140 && (second == 70 || first != 3) && second != 3;
        let text = format!("{{{}}}", members.join(","));
        assert_eq!(matches(&grammar, &text), valid, "{text}");
    }
    assert!(!matches(&grammar, &json!({name(141): 141}).to_string()));
}

#[test]
fn an_enum_is_not_searched_for_each_constant_beside_it() {
    let numbers: Vec<_> = (0..4000).map(|n| json!(n)).collect();
    let strings = (0..4000).map(|n| json!(n.to_string())).collect();
    for values in [numbers, strings] {
        let options: Vec<_> = values[1..].iter().map(|value| json!({"const": value})).collect();
        let grammar = schema(&json!({"enum": values, "anyOf": options})).unwrap();
        assert!(matches(&grammar, &values[1].to_string()));
        assert!(!matches(&grammar, &values[0].to_string()));
    }
}
