//! Compiles a regular expression, both piece by piece and through a deterministic automaton.

#![no_main]

use libfuzzer_sys::fuzz_target;
use rushlight_fuzz::choices;
use rushlight_fuzz::grammar::{check_error, exercise, matches, mutated, sentences};
use rushlight_grammar::Grammar;

fuzz_target!(|input: &[u8]| {
    let Ok(pattern) = str::from_utf8(input) else { return };
    let grammar = match Grammar::regex(pattern) {
        Ok(grammar) => grammar,
        Err(error) => return check_error(pattern, &error),
    };
    let rng = &mut choices(input);
    let mut texts = exercise(&grammar, rng);

    // An option that never matches changes nothing, but its assertion calls for the automaton.
    let twin = match Grammar::regex(&format!("{pattern}|(?!)")) {
        Ok(twin) => twin,
        Err(error) => return assert!(error.message.contains("limit"), "{error}"),
    };
    texts.extend(sentences(&twin, rng));
    for text in texts.iter().flat_map(|text| [mutated(text, rng), text.clone().into()]) {
        if let Some((one, other)) = matches(&grammar, &text).zip(matches(&twin, &text)) {
            assert_eq!(one, other, "{:?}", String::from_utf8_lossy(&text));
        }
    }
});
