//! How each family of byte-level vocabularies cuts text into words before merging.
//!
//! A GGUF file only names its family, in `tokenizer.ggml.pre`. A wrong guess would tokenize most
//! text plausibly and some of it wrongly, so an unknown name is an error.

use rushlight_plan::{Context, Result, refuse};
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::model::Library;

pub(super) struct Family {
    names: &'static [&'static str],
    /// Each pattern cuts the pieces that the ones before it left.
    patterns: &'static [&'static str],
    /// Whether a word that is itself a token skips the merges.
    pub whole_words_first: bool,
    /// Whether text is put in Unicode's composed form, NFC, when the file doesn't say.
    pub composes: bool,
    /// Whether texts start with BOS when the file doesn't say.
    pub adds_bos: bool,
    /// Whether a separator goes between the texts of a pair when the file doesn't say.
    pub adds_separator: bool,
}

pub(super) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Qwen2's, with combining marks as part of a word.
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3: &str = concat!(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3_CJK: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
const DEEPSEEK_CJK: &str = "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_PUNCTUATION: &str =
    "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+";
/// Most letters that have case. No Unicode property gives just this set.
const DEEPSEEK_WORD: &str = "\\s?[\
    A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\
    \u{295}-\u{2af}\u{370}-\u{373}\u{376}-\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\
    \u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\
    \u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\
    \u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\
    \u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\
    \u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\
    \u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\
    \u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\
    \u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\
    \u{2183}-\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}-\u{2cf3}\
    \u{a640}-\u{a66d}\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\
    \u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\
    \u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\
    \u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+";
/// Qwen2's without the English contractions, so that Turkish suffixes stay on their apostrophe.
const UFAKZEKA: &str =
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen2's, but that no line break joins the punctuation before it.
const SEED_CODER: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Tekken's, with digits in threes that are counted from a number's end.
const TEKKEN_THOUSANDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// o200k's, with runs of Chinese characters as words of their own.
const KIMI: &str = concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Runs of Hangul, of CJK punctuation, of Bopomofo, and of Chinese and Japanese.
const YOUTU_CJK: &str = "[\u{ac00}-\u{d7a3}\u{3131}-\u{318e}]+\
    |[\u{ff01}\u{2026}\u{201c}\u{201d}\u{2018}\u{2019}\u{2014}\u{ff1a}\u{ff1b}\u{ff0c}\
    \u{3001}-\u{303f}\u{fe30}-\u{fe4f}]+|[\u{3105}-\u{312f}]+|[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
/// o200k's, with single digits.
const YOUTU: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Anything up to whitespace, a parenthesis, a bar or the end of a clause.
const BLOOM: &str = " ?[^\\s()|.,!?\u{2026}\u{3002}\u{ff0c}\u{3001}\u{964}\u{6d4}\u{60c}]+";

const GRANITE_EMBEDDING: &str = "granite-embed-multi-97m";

/// `convert` writes the first name of the first family that fits.
const FAMILIES: &[Family] = &[
    Family::new(
        &["gpt-2", "phi-2", "granite-docling", "gigachat", "mellum", "trillion", "a.x-4.0"],
        &[GPT2],
    ),
    Family::new(&["jais", "exaone4", "jina-es", "jina-de", "jina-v2-es", "jina-v2-de"], &[GPT2]),
    Family {
        adds_separator: true,
        ..Family::new(&["roberta-bpe", "jina-v1-en", "jina-v2-code"], &[GPT2])
    },
    // These three have GPT-NeoX's tokenizer.
    Family { composes: true, ..Family::new(&["modern-bert", "mpt", "olmo"], &[GPT2]) },
    Family::new(&["smollm", "starcoder", "refact", "command-r"], &[r"\p{N}", GPT2]),
    Family::new(&["codeshell", "exaone", "minerva-7b", "mellum2"], &[r"\p{N}", GPT2]),
    Family::new(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[LLAMA3]).like_tiktoken(),
    Family::new(&["lfm2", "midm-2.0", "falcon-h1", "jina-v5-nano"], &[LLAMA3]).like_tiktoken(),
    Family::new(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    Family { whole_words_first: true, ..Family::new(&["glm4", "glm5"], &[LLAMA3]) },
    Family::new(&["tekken", "pixtral", "nemotron-3.5-embed"], &[TEKKEN]).like_tiktoken(),
    Family::new(&["tekken-num3"], &[TEKKEN_THOUSANDS]).like_tiktoken(),
    Family::new(&["gpt-4o", "kanana2", "llama4", "talkie", "minimax-m2"], &[O200K]),
    Family { composes: true, ..Family::new(&["qwen2", "deepseek-r1-qwen", "f2llmv2"], &[QWEN2]) },
    Family::new(&["megrez", "kormo", "domyn-edge", "stablelm2", "hunyuan", "solar-open"], &[QWEN2]),
    Family::new(&["qwen35"], &[QWEN35]),
    Family::new(
        &["deepseek-llm"],
        &[r"[\r\n]", DEEPSEEK_WORD, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"],
    ),
    Family::new(
        &["deepseek-coder"],
        &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"],
    ),
    Family::new(
        &["deepseek-v3", "joyai-llm", "hunyuan-dense"],
        &[r"\p{N}{1,3}", DEEPSEEK_V3_CJK, DEEPSEEK_V3],
    ),
    Family { whole_words_first: true, ..Family::new(&[GRANITE_EMBEDDING], &[O200K]) },
    Family { whole_words_first: true, ..Family::new(&["minicpm5"], &[r"\p{N}{1,3}", LLAMA3]) },
    Family { whole_words_first: true, ..Family::new(&["youtu"], &[YOUTU_CJK, YOUTU]) },
    Family::new(&["kimi-k2"], &[KIMI]),
    Family::new(&["seed-coder"], &[SEED_CODER]),
    Family::new(&["ufakzeka"], &[UFAKZEKA]),
    Family::new(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    Family::new(&["viking"], &[BLOOM, r"\p{N}"]),
    Family::new(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
];

/// The name for mmBERT's vocabulary, which is like Gemma's but for a `▁` before each word.
pub(super) const MMBERT: &str = "mmbert";
/// The names under which a `gpt2` model is BPE over characters, like Gemma's, and not over bytes.
pub(super) const OVER_CHARACTERS: [&str; 3] = ["gemma4", "granite-embed-multi-311m", MMBERT];

pub(super) fn family(name: Option<&str>) -> Result<&'static Family> {
    let Some(name) = name else {
        refuse!(
            "tokenizer.ggml.pre is missing, so the pre-tokenizer is unknown; convert the model to GGUF again"
        );
    };
    let Some(family) = FAMILIES.iter().find(|family| family.names.contains(&name)) else {
        let names: Vec<_> = FAMILIES
            .iter()
            .flat_map(|family| family.names)
            .copied()
            .chain(OVER_CHARACTERS)
            .collect();
        refuse!(
            "the pre-tokenizer {name:?} (tokenizer.ggml.pre) is not supported; these are: {}",
            names.join(", ")
        );
    };
    Ok(family)
}

/// A text that no two families cut alike.
pub(super) const PROBE: &str = "He's HERE'S I'LL camelCaseWord, x1 12345 678.90 ½! (a)/b.\n\n/c ?!\r\n  two   \
    spaces\t\ttabs \n e\u{301}té naïve Straße ΑΒΓδ привет 你好世界123 こんにちは 한국어 नमस्ते 🦀🦀 “q” a_b-c $5 end  ";

/// The name of the family that cuts text as `library` does.
pub(super) fn name_of(
    library: &Library,
    whole_words_first: bool,
    is_encoder: bool,
) -> Result<&'static str> {
    fn words(cutter: &impl PreTokenizer) -> Option<Vec<String>> {
        let mut text = PreTokenizedString::from(PROBE);
        cutter.pre_tokenize(&mut text).ok()?;
        let splits = text.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Some(splits.into_iter().map(|(word, ..)| word.to_owned()).collect())
    }
    // DeepSeek's files cut numbers otherwise than their family, which no merge of theirs can tell.
    let digits_apart = |words: &[String]| -> Vec<String> {
        let pieces =
            words.iter().flat_map(|word| word.split_inclusive(|it: char| it.is_ascii_digit()));
        pieces.map(str::to_owned).collect()
    };
    let theirs = library.get_pre_tokenizer().and_then(words).unwrap_or_default();
    let distance = |family: &'static Family| {
        let ours = words(&family.pre_tokenizer().ok()?)?;
        let distance = (ours != theirs, family.whole_words_first != whole_words_first);
        (digits_apart(&ours) == digits_apart(&theirs)).then_some((family, distance))
    };
    // A decoder with o200k's vocabulary gets the older name, which more readers know.
    let candidates = FAMILIES.iter().filter(|it| is_encoder || it.names != [GRANITE_EMBEDDING]);
    let best = candidates.filter_map(distance).min_by_key(|&(_, distance)| distance);
    let Some((family, _)) = best else {
        refuse!("GGUF names a tokenizer's way of cutting words, and this one's has no name here");
    };
    Ok(family.names[0])
}

impl Family {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self {
            names,
            patterns,
            whole_words_first: false,
            composes: false,
            adds_bos: false,
            adds_separator: false,
        }
    }

    const fn like_tiktoken(self) -> Self {
        Self { whole_words_first: true, adds_bos: true, ..self }
    }

    pub fn pre_tokenizer(&self) -> Result<Sequence> {
        let split = |&pattern: &&str| {
            Split::new(SplitPattern::Regex(pattern.into()), Isolated, false).map(Into::into)
        };
        let mut steps = self
            .patterns
            .iter()
            .map(split)
            .collect::<Result<Vec<_>, _>>()
            .context("the pre-tokenizer")?;
        steps.push(ByteLevel::new(false, false, false).into());
        Ok(Sequence::new(steps))
    }
}
