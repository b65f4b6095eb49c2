//! Replaces the column names in `key`, `columns` and `filter`, and keeps the rest as it was typed.

use itertools::Itertools;

use crate::model::ChangesOptions;

/// One of the ways in which people type a name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// As the schema has it, and in double quotes in a filter.
    Quoted,
    /// As the schema has it, without quotes.
    Bare,
    Lower,
    Upper,
}

impl Spelling {
    pub const ALL: [Spelling; 4] = [Self::Bare, Self::Quoted, Self::Lower, Self::Upper];

    fn in_list(self, name: &str) -> String {
        match self {
            Spelling::Quoted | Spelling::Bare => name.to_owned(),
            Spelling::Lower => name.to_lowercase(),
            Spelling::Upper => name.to_uppercase(),
        }
    }

    fn in_filter(self, name: &str) -> String {
        if self == Spelling::Quoted || !name.chars().all(is_word_character) {
            return format!("\"{}\"", name.replace('"', "\"\""));
        }
        self.in_list(name)
    }
}

/// `options` with each path of names replaced by what `rename` gives for it. For a path that only
/// starts with a field, such as a map's and its key, that may be shorter.
pub(super) fn with_names_replaced(
    options: &ChangesOptions,
    spelling: Spelling,
    rename: &mut dyn FnMut(&[String]) -> Option<Vec<String>>,
) -> ChangesOptions {
    let mut options = options.clone();
    for name in [&mut options.key, &mut options.columns].into_iter().flatten().flatten() {
        // A dot is either part of a name or leads into a struct.
        let readings = [vec![name.clone()], name.split('.').map(str::to_owned).collect()];
        for typed in readings {
            let Some(renamed) = rename(&typed).filter(|path| path.len() == typed.len()) else {
                continue;
            };
            let spell = |(typed, new): (&String, &String)| {
                if typed == new { typed.clone() } else { spelling.in_list(new) }
            };
            *name = typed.iter().zip(&renamed).map(spell).join(".");
            break;
        }
    }
    if let Some(filter) = &mut options.filter {
        *filter = replace_in_filter(filter, spelling, rename);
    }
    options
}

/// A name in a filter.
struct Part<'a> {
    /// What leads from the name before it: `.` or `[`.
    opening: &'a str,
    typed: &'a str,
    closing: &'a str,
    name: String,
}

fn replace_in_filter(
    filter: &str,
    spelling: Spelling,
    rename: &mut dyn FnMut(&[String]) -> Option<Vec<String>>,
) -> String {
    let (mut replaced, mut rest) = (String::new(), filter);
    while !rest.is_empty() {
        let (parts, after) = take_path(rest);
        if parts.is_empty() {
            let token = first_token(rest);
            replaced.push_str(token);
            rest = &rest[token.len()..];
            continue;
        }
        // As in `lower(…)`, `DATE '…'`, `x::date` and `CAST(x AS date)`.
        let before = replaced.trim_end();
        let is_no_column = after.trim_start().starts_with(['(', '\''])
            || before.ends_with("::")
            || before
                .rsplit(char::is_whitespace)
                .next()
                .is_some_and(|word| word.eq_ignore_ascii_case("as"));
        let names = parts.iter().map(|part| part.name.clone()).collect_vec();
        let renamed = if is_no_column { None } else { rename(&names) }.unwrap_or_default();
        for (index, part) in parts.iter().enumerate() {
            let text = match renamed.get(index).filter(|new| **new != part.name) {
                None => part.typed.to_owned(),
                Some(new) if part.opening == "[" => format!("'{}'", new.replace('\'', "''")),
                Some(new) => spelling.in_filter(new),
            };
            replaced.extend([part.opening, &text, part.closing]);
        }
        rest = after;
    }
    replaced
}

/// The names at the start of `text`, as in `a."b"['c']`, and what follows them.
fn take_path(text: &str) -> (Vec<Part<'_>>, &str) {
    let (mut parts, mut rest) = (Vec::new(), text);
    loop {
        let (opening, closing) = match rest.chars().next() {
            _ if parts.is_empty() => ("", ""),
            Some('.') => (".", ""),
            Some('[') => ("[", "]"),
            _ => return (parts, rest),
        };
        let typed = first_token(&rest[opening.len()..]);
        let name = match typed.chars().next() {
            Some('\'') if opening == "[" => unquoted(typed, "'"),
            _ if opening == "[" => None,
            Some('"') => unquoted(typed, "\""),
            Some('`') => unquoted(typed, "`"),
            Some(first) if first.is_alphabetic() || first == '_' => Some(typed.to_lowercase()),
            _ => None,
        };
        let after = rest[opening.len() + typed.len()..].strip_prefix(closing);
        let (Some(name), Some(after)) = (name, after) else { return (parts, rest) };
        parts.push(Part { opening, typed, closing, name });
        rest = after;
    }
}

/// A word, a text in quotes, or else one character.
fn first_token(text: &str) -> &str {
    let mut characters = text.char_indices().peekable();
    match characters.next() {
        Some((_, quote @ ('\'' | '"' | '`'))) => {
            while let Some((_, character)) = characters.next() {
                if character == quote && characters.next_if(|(_, next)| *next == quote).is_none() {
                    break;
                }
            }
        }
        Some((_, first)) if is_word_character(first) => {
            while characters.next_if(|(_, next)| is_word_character(*next)).is_some() {}
        }
        _ => {}
    }
    &text[..characters.next().map_or(text.len(), |(end, _)| end)]
}

fn unquoted(token: &str, quote: &str) -> Option<String> {
    Some(token.strip_prefix(quote)?.strip_suffix(quote)?.replace(&quote.repeat(2), quote))
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_columns_of_a_filter_are_replaced() {
        let mut rename = |path: &[String]| {
            let new = |name: &String| if name == "date" { "day".to_owned() } else { name.clone() };
            Some(path.iter().map(new).collect())
        };
        for (filter, expected) in [
            ("Date != 'date' or  \"date\">1", "day != 'date' or  day>1"),
            ("date(date) = DATE '2020-01-01'", "date(day) = DATE '2020-01-01'"),
            ("CAST(date AS date) = x::date", "CAST(day AS date) = x::date"),
            (
                "s.date = s['date'] AND dates = 'it''s date'",
                "s.day = s['day'] AND dates = 'it''s date'",
            ),
            ("å[1]. = 'open", "å[1]. = 'open"),
        ] {
            assert_eq!(replace_in_filter(filter, Spelling::Bare, &mut rename), expected);
        }
    }
}
