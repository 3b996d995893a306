//! Resolves URI references (RFC 3986, section 5), without judging their syntax: schemas in the
//! wild put anything in an `$id`.

/// The address of `reference` seen from `base`. Neither has a fragment.
pub(super) fn join(base: &str, reference: &str) -> String {
    let (base_scheme, base_authority, base_rest) = split(base);
    let (scheme, authority, rest) = split(reference);
    let (base_path, _) = split_before(base_rest, &['?']);
    let (path, query) = split_before(rest, &['?']);
    let (scheme, authority, path) = match () {
        _ if reference.is_empty() => return base.into(),
        _ if !scheme.is_empty() => (scheme, authority, path.into()),
        _ if !authority.is_empty() => (base_scheme, authority, path.into()),
        _ if path.is_empty() => (base_scheme, base_authority, base_path.into()),
        _ if path.starts_with('/') => (base_scheme, base_authority, path.into()),
        _ => {
            let root = if base_authority.is_empty() { "" } else { "/" };
            let folder = base_path.rfind('/').map_or(root, |slash| &base_path[..=slash]);
            (base_scheme, base_authority, [folder, path].concat())
        }
    };
    [scheme, authority, &without_dots(&path), query].concat()
}

/// The scheme with its `:`, the authority with its `//`, and the rest.
fn split(uri: &str) -> (&str, &str, &str) {
    let colon = split_before(uri, &['/', '?']).0.find(':');
    let (scheme, rest) = uri.split_at(colon.map_or(0, |colon| colon + 1));
    let host = rest.strip_prefix("//").map(|after| split_before(after, &['/', '?']).0);
    let (authority, rest) = rest.split_at(host.map_or(0, |host| host.len() + 2));
    (scheme, authority, rest)
}

fn split_before<'a>(text: &'a str, marks: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(marks).unwrap_or(text.len()))
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            ".." if kept != [""] => _ = kept.pop(),
            "." | ".." => {}
            _ => kept.push(segment),
        }
    }
    kept.join("/")
}

/// Undoes percent-encoding. A `%` that begins no escape stands for itself.
pub(super) fn decode(fragment: &str) -> String {
    let (mut rest, mut bytes) = (fragment.as_bytes(), Vec::new());
    let digit = |byte: Option<&u8>| char::from(*byte?).to_digit(16);
    while let Some(&first) = rest.first() {
        let (byte, length) = match (first, digit(rest.get(1)), digit(rest.get(2))) {
            (b'%', Some(high), Some(low)) => ((high * 16 + low) as u8, 3),
            _ => (first, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
