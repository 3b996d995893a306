//! Any bytes as a llama2.c checkpoint and its tokenizer, whose length is in the first two.
#![no_main]

use rushlight_fuzz::model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((len, rest)) = bytes.split_first_chunk() else { return };
    let (tokenizer, checkpoint) = rest.split_at(rest.len().min(u16::from_le_bytes(*len).into()));
    model::write("tokenizer.bin", tokenizer);
    model::check(&model::write("model.bin", checkpoint));
});
