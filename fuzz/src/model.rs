//! What must hold of any model file: it is refused, or it runs and converts. Nothing panics.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::task::Waker;

use rushlight_engine::{EncoderRequest, Generation, Model, Prompt, RequestHandle, TokenTable};
use rushlight_loader::{LoadOptions, LoadedModel, Runner};
use rushlight_models::Checkpoint;
use rushlight_plan::{Error, Pooling, Result};

/// A folder for this process's files.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    // The fuzzer's hook aborts even at the panics of `tokenizers`, which the engine expects.
    drop(std::panic::take_hook());
    let folder = std::env::temp_dir().join(format!("rushlight-fuzz-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    folder
});

/// A new file each time, since the last may still be mapped.
pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = SCRATCH.join(name);
    _ = std::fs::remove_file(&path);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// The value, unless there was an error, which must not be a panic that was caught.
pub fn unless_refused<T>(result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| {
            assert!(!matches!(error, Error::Failed(cause) if cause.contains("internal")), "{error}")
        })
        .ok()
}

/// Loads a model with a short context.
pub fn load(path: &Path) -> Option<Runner> {
    let options = LoadOptions {
        cache: SCRATCH.join("cache"),
        context_length: Some(128),
        memory_limit: 1 << 28,
        batch_tokens: 8,
        threads: 1,
        max_concurrency: 1,
        max_queue: None,
        drafting: true,
        draft_model: None,
        step_delay: None,
        numa_nodes: Vec::new(),
        packed_cache: None,
        quantize: None,
        lora: Vec::new(),
        tokenizer: None,
        rope: Default::default(),
        device: None,
        kernels: None,
        mmap: None,
        mlock: false,
        kv_type: Default::default(),
        kv_memory: None,
    };
    let model = unless_refused(LoadedModel::load(path, &options, &mut |_, _, _| Ok(())));
    _ = std::fs::remove_dir_all(options.cache);
    model.map(|loaded| loaded.runner)
}

/// Generates two tokens.
pub fn generate(model: &Model, prompt: Prompt) {
    let generation = Generation { max_tokens: Some(2), ..Generation::default() };
    let request = model.generation(prompt, generation);
    unless_refused(request.and_then(|(request, _)| finish(&model.submit(request, None)?)));
}

fn finish(handle: &RequestHandle) -> Result<()> {
    while handle.poll_end(Waker::noop())?.is_pending() {
        std::thread::yield_now();
    }
    Ok(())
}

/// Does all that a user would with a file.
pub fn check(path: &Path) {
    let Some(checkpoint) = unless_refused(Checkpoint::open(path)) else { return };
    assert!(checkpoint.settings().starts_with('{'));
    if let Some(tokenizer) = unless_refused(checkpoint.tokenizer()) {
        let tokens = unless_refused(tokenizer.encode("the red fox <s> é🦀", true, true, None));
        unless_refused(tokenizer.decode(&tokens.unwrap_or_default(), true));
        unless_refused(TokenTable::new(Arc::new(tokenizer)).vocabulary());
    }
    let Some(model) = unless_refused(checkpoint.plan()).and_then(|_| load(path)) else { return };
    let tokens = vec![0; 3];
    match &model {
        Runner::Decoder(model) => generate(model, Prompt { tokens, ..Prompt::default() }),
        Runner::Encoder(model) => {
            let (texts, modes) = (vec![(tokens, 2)], vec![Pooling::Mean]);
            let request = EncoderRequest { texts, modes, skipped: 0, continues: false };
            unless_refused(model.submit(request, None).and_then(|handle| finish(&handle)));
        }
    }
    model.close();

    let (out, recipe) = (SCRATCH.join("converted.gguf"), "q8_0".parse().unwrap());
    if unless_refused(checkpoint.convert(&out, recipe, 1, &mut |_, _, _| Ok(()))).is_some() {
        Checkpoint::open(&out)
            .and_then(|it| it.plan().and(it.tokenizer()))
            .expect("it reads its own");
    }
}
