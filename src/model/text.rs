//! Text for messages: escaping what could steer a terminal, and suggesting a near name.

use std::borrow::Cow;

use itertools::Itertools;

/// Control characters, and those that reorder the text around them.
pub(crate) fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with all that could steer a terminal escaped, apart from the `kept` characters.
pub fn escape_controls<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let is_escaped = |character| steers_terminal(character) && !kept.contains(&character);
    if !text.contains(is_escaped) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_escaped(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

/// `text` as one line that cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    escape_controls(text, &[]).into_owned()
}

/// Lists the `valid` choices for a message, after the one nearest to `given`.
pub(crate) fn one_of<S: AsRef<str>>(given: &str, valid: impl IntoIterator<Item = S>) -> String {
    const MOST_LISTED: usize = 40;
    let valid: Vec<S> = valid.into_iter().collect();
    if valid.is_empty() {
        return "there are none".to_owned();
    }
    let names = || valid.iter().map(S::as_ref);
    let given = given.to_lowercase();
    let nearest = names()
        .map(|name| (strsim::normalized_damerau_levenshtein(&given, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| format!("did you mean `{name}`? "))
        .unwrap_or_default();
    let more = if valid.len() > MOST_LISTED { ", …" } else { "" };
    format!("{nearest}valid: {}{more}", names().take(MOST_LISTED).join(", "))
}
