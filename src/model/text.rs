//! Text for messages: escaping what could steer a terminal, and suggesting a near name.

use itertools::Itertools;

/// `text` with its control characters escaped, so that it cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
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
