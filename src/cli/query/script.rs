//! Splits text into statements, at the semicolons outside strings, names and comments.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer};

pub struct Script<'a> {
    /// Without their semicolons, and without those that are only comments.
    pub statements: Vec<&'a str>,
    /// Whether the last statement has its semicolon.
    pub is_complete: bool,
}

impl<'a> Script<'a> {
    pub fn of(text: &'a str) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        // Tokens take a hundred times the room of their text, so a lone statement goes without.
        if !text.contains(';') && text.len() > 1 << 16 {
            return Script { statements: vec![text], is_complete: false };
        }
        let mut tokens = Vec::new();
        let mut tokenizer = Tokenizer::new(&GenericDialect, text);
        let is_cut_short = tokenizer.tokenize_with_location_into_buf(&mut tokens).is_err();
        let mut places = text.char_indices().scan(Location::new(1, 1), |next, (at, character)| {
            let place = *next;
            *next = match character {
                '\n' => Location::new(place.line + 1, 1),
                _ => Location::new(place.line, place.column + 1),
            };
            Some((at, place))
        });
        let (mut statements, mut start, mut is_open) = (Vec::new(), 0, false);
        for token in &tokens {
            match token.token {
                Token::SemiColon
                    if let Some((end, _)) = places.find(|(_, at)| *at == token.span.start) =>
                {
                    statements.extend(is_open.then(|| text[start..end].trim()));
                    (start, is_open) = (end + 1, false);
                }
                Token::Whitespace(_) => {}
                _ => is_open = true,
            }
        }
        is_open |= is_cut_short;
        statements.extend(is_open.then(|| text[start..].trim()));
        Script { statements, is_complete: !is_open }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        let script = Script::of("SELECT 'å;' -- a;\n, \"b;\";; /* ; */;\nSELECT 2; -- done");
        assert_eq!(script.statements, ["SELECT 'å;' -- a;\n, \"b;\"", "SELECT 2"]);
        assert!(script.is_complete);

        let script = Script::of("SELECT 1; 'open;");
        assert_eq!((script.statements, script.is_complete), (vec!["SELECT 1", "'open;"], false));
    }
}
