//! The formats that are enforced. Any other is an annotation.
//!
//! Validators disagree at the edges of a format, so each has two patterns: the narrow one for
//! strings that all accept, and the wide one for those that any might.

use std::sync::OnceLock;

use super::language::Language;
use crate::ast::Count;
use crate::regex::{Pattern, Reading};

struct Format {
    name: &'static str,
    /// `<name>` stands for one of [`PIECES`].
    narrow: &'static str,
    wide: &'static str,
}

const fn format(name: &'static str, narrow: &'static str, wide: &'static str) -> Format {
    Format { name, narrow, wide }
}

const FORMATS: &[Format] = &[
    format("date", "<date>", r"\d{4}-\d\d-\d\d"),
    format("time", "<time>", r"\d\d:\d\d.*"),
    format("date-time", "<date>[Tt]<time>", r"\d{4}-\d\d-\d\d.\d\d:\d\d.*"),
    format("duration", "P(<days>(<hours>)?|<hours>|[0-9]+W)", "[-+]?[Pp].+"),
    format("email", "<email>", ".*@.*"),
    format("idn-email", "<email>", ".*@.*"),
    format("hostname", "<hostname>", "[^ :/@]*"),
    format("idn-hostname", "<hostname>", "[^ :/@]*"),
    format("ipv4", "<ipv4>", "[0-9]+(\\.[0-9]+){3}"),
    format("ipv6", "<ipv6>", "[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%.*)?"),
    format("uri", "<uri>", "<scheme>:.*"),
    format("uri-reference", "<uri>|<relative>", "[^ \\\\]*"),
    format("iri", "<uri>", "<scheme>:.*"),
    format("iri-reference", "<uri>|<relative>", "[^ \\\\]*"),
    format("uri-template", "([!#$&(-;=?-\\[\\]_a-z~]|<percent>|<expression>)*", ".*"),
    format("json-pointer", "<pointer>", "(/.*)?"),
    format("relative-json-pointer", "(0|[1-9][0-9]*)(#|<pointer>)", r"\d.*"),
    format("regex", "<regex>", ".*"),
    format("uuid", "<hex>{8}(-<hex>{4}){3}-<hex>{12}", "<any uuid>"),
    // Pydantic's own.
    format("uuid1", "<hex>{8}-<hex>{4}-1<uuid end>", "<any uuid>"),
    format("uuid3", "<hex>{8}-<hex>{4}-3<uuid end>", "<any uuid>"),
    format("uuid4", "<hex>{8}-<hex>{4}-4<uuid end>", "<any uuid>"),
    format("uuid5", "<hex>{8}-<hex>{4}-5<uuid end>", "<any uuid>"),
    format("uuid6", "<hex>{8}-<hex>{4}-6<uuid end>", "<any uuid>"),
    format("uuid7", "<hex>{8}-<hex>{4}-7<uuid end>", "<any uuid>"),
    format("uuid8", "<hex>{8}-<hex>{4}-8<uuid end>", "<any uuid>"),
    format("ipvanyaddress", "<ipv4>|<ipv6>", ".*"),
];

/// A piece may use those that come after it.
const PIECES: &[(&str, &str)] = &[
    ("date", "<year>-<day>|<leap year>-02-29"),
    ("year", "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"),
    ("leap year", "[0-9]{2}<fourth>|<fourth>00"),
    ("fourth", "0[48]|[2468][048]|[13579][26]"),
    ("day", "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"),
    ("time", r"<clock>:[0-5][0-9](\.[0-9]+)?([Zz]|[-+]<clock>)"),
    ("clock", "([01][0-9]|2[0-3]):[0-5][0-9]"),
    ("days", "[0-9]+(Y([0-9]+M([0-9]+D)?)?|M([0-9]+D)?|D)"),
    ("hours", "T[0-9]+(H([0-9]+M([0-9]+S)?)?|M([0-9]+S)?|S)"),
    ("email", r"<atom>(\.<atom>)*@([A-Za-z0-9]<label end>\.)+[A-Za-z]<label end>"),
    ("atom", "[-A-Za-z0-9!#$%&'*+/=?^_`{|}~]+"),
    ("label end", "(-*[A-Za-z0-9])*"),
    // Hyphens in third and fourth place mark Punycode, which no automaton can check.
    ("hostname", r"<label>(\.<label>)*"),
    ("label", "(?![^.]{2}--)[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?"),
    ("uri", "<scheme>:(<rooted>|(<path char>+(/<path char>*)*)?)<query>"),
    ("relative", "(<rooted>|((<name char>|@)+(/<path char>*)*)?)<query>"),
    ("scheme", "[A-Za-z][-+.A-Za-z0-9]*"),
    ("rooted", "//<authority>(/<path char>*)*|/(<path char>+(/<path char>*)*)?"),
    ("authority", r"((<name char>|:)*@)?(<name char>*|\[<ipv6>\])(:[0-9]*)?"),
    ("query", r"(\?(<path char>|[/?])*)?(#(<path char>|[/?])*)?"),
    ("path char", "<name char>|[:@]"),
    ("name char", "[-A-Za-z0-9._~!$&'()*+,;=]|<percent>"),
    ("percent", "%<hex>{2}"),
    (
        "ipv6",
        "(<group>:){6}<last two>|::(<group>:){0,5}<last two>|(<group>(:<group>){0,6})?::\
         |(<group>(:<group>){0,5})?::<group>|(<group>:){1}:(<group>:){0,4}<last two>\
         |(<group>:){2}:(<group>:){0,3}<last two>|(<group>:){3}:(<group>:){0,2}<last two>\
         |(<group>:){4}:(<group>:){0,1}<last two>|(<group>:){5}:<last two>",
    ),
    ("last two", "<hex>{1,4}:<hex>{1,4}|<ipv4>"),
    ("group", "<hex>{1,4}"),
    ("ipv4", r"<octet>(\.<octet>){3}"),
    ("octet", "25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9]"),
    ("expression", r"\{[+#./;?&]?<variable>(,<variable>)*\}"),
    ("variable", r"\w+(\.\w+)*(:[1-9][0-9]{0,2}|\*)?"),
    ("pointer", "(/([^/~]|~[01])*)*"),
    // Regular expressions aren't a regular language: these have groups two deep, and no counts
    // or ranges that could be out of order.
    ("regex", r"(<regex part>|\((\?:)?(<regex part>|\((\?:)?<regex part>*\)<times>)*\)<times>)*"),
    ("regex part", r"[|^$]|([^\\|^$*+?()\[\]{}]|<regex escape>|\[\^?<regex member>+-?\])<times>"),
    ("regex member", r"a-[b-z]|A-[B-Z]|[01]-[1-9]|[\w .,:;/@#%=!*+?$(){}]|<regex escape>"),
    ("regex escape", r"\\[dDsSwWnrt\\/.|^$*+?()\[\]{}]"),
    ("times", r"(([*+?]|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\})\??)?"),
    ("uuid end", "<hex>{3}-[89ABab]<hex>{3}-<hex>{12}"),
    ("any uuid", "[-0-9A-Za-z:{}]{32,}"),
    ("hex", "[0-9A-Fa-f]"),
];

pub(super) fn find(name: &str) -> Option<usize> {
    FORMATS.iter().position(|format| format.name == name)
}

/// The strings of a format, which are worked out once for the process.
pub(super) fn language(index: usize, reading: Reading) -> &'static Language {
    static BUILT: [[OnceLock<Language>; 2]; FORMATS.len()] =
        [const { [OnceLock::new(), OnceLock::new()] }; FORMATS.len()];
    BUILT[index][reading as usize].get_or_init(|| {
        let Format { name, narrow, wide } = FORMATS[index];
        // Validators written with Python's `$` overlook a last newline.
        let source = match reading {
            Reading::Narrow => narrow.to_owned(),
            Reading::Wide => format!("(?s)({wide})\n?"),
        };
        let expand = |source: String, &(name, piece)| {
            source.replace(&format!("<{name}>"), &format!("({piece})"))
        };
        let pattern = Pattern::parse(&PIECES.iter().fold(source, expand), &mut 0);
        let dfa = pattern.expect("a format's pattern is sound").whole(reading);
        let max = (name.ends_with("hostname") && reading == Reading::Narrow).then_some(253);
        Language { length: Count { min: 0, max }, ..Language::new(dfa.expect("a format is small")) }
    })
}
