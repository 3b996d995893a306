//! Any bytes as a snapshot, which is refused, or can be written again and generated from.
#![no_main]

use std::sync::{Arc, LazyLock};

use rushlight_engine::{Prompt, Resumption, Snapshot};
use rushlight_fuzz::model::{self, unless_refused};
use rushlight_loader::Runner;

/// The one that made the seeds.
static MODEL: LazyLock<Runner> =
    LazyLock::new(|| model::load("corpus/model.gguf".as_ref()).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = forge_checksums(bytes.to_vec()).unwrap_or(bytes.to_vec());
    let memory = Arc::new(bytes.clone());
    unless_refused(Snapshot::from_memory(memory.clone(), true));
    let Some(snapshot) = unless_refused(Snapshot::from_memory(memory, false)) else { return };
    let mut again = vec![0; snapshot.size()];
    snapshot.write_into(&mut again).unwrap();
    assert!(bytes.starts_with(&again));

    let resumption =
        Resumption { prompt_tokens: 1, flushed_at: 0, mirostat_mu: None, steered: false };
    for (resumes, keep_tokens) in
        [(None, None), (Some(resumption), None), (Some(resumption), Some(4))]
    {
        let (tokens, snapshot) = (snapshot.tokens().to_vec(), Some(snapshot.clone()));
        model::generate(
            MODEL.decoder().unwrap(),
            Prompt { tokens, snapshot, resumes, keep_tokens, ..Prompt::default() },
        );
    }
});

/// Otherwise no change to the header or to the tokens would get past them.
fn forge_checksums(mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let start = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?)).ok()?.checked_add(8)?;
    let header: serde_json::Value = serde_json::from_slice(bytes.get(8..start)?).ok()?;
    let place = |name: &str| {
        let at =
            |end: usize| start.checked_add(header[name]["data_offsets"][end].as_u64()? as usize);
        Some(at(0)?..at(1)?)
    };
    let sums = [0..start, place("tokens")?].map(|part| bytes.get(part).map(crc32fast::hash));
    let words = bytes.get_mut(place("checksums")?)?.as_chunks_mut().0;
    *words.first_mut()? = sums[0]?.to_le_bytes();
    *words.last_mut()? = sums[1]?.to_le_bytes();
    Some(bytes)
}
