//! Any bytes as a GGUF file.
#![no_main]

use rushlight_fuzz::model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::check(&model::write("model.gguf", bytes)));
