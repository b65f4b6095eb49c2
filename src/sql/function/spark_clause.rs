//! Parses SQL that may hold Spark's clauses, which DataFusion does not know:
//!
//! ```text
//! table CHANGES FROM VERSION|TIMESTAMP a [INCLUSIVE|EXCLUSIVE]
//!       [TO VERSION|TIMESTAMP b [INCLUSIVE|EXCLUSIVE]] [WITH (name = value, ...)]
//! table [FOR] VERSION|TIMESTAMP AS OF a
//! ```
//!
//! A clause's tokens become those of a function call. Text is never spliced, so strings,
//! comments and quoted names stay what they are.

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{Expr, VisitMut};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use itertools::Itertools;

use super::arguments::CLAUSE;
use super::call_planner::NAMES_NEXT;
use super::table_function::TableFunction;
use crate::model::Error;
use crate::request::{make_shallow, parse_within_limits, parser_dialect};
use crate::sql::function_names::{Function, snowflake_clause};
use crate::sql::workaround::select_all_where_unsaid;

/// The statement, and whether it has a clause.
pub(crate) fn parse(state: &SessionState, query: &str) -> Result<(Statement, bool)> {
    parse_within_limits(query, state.config_options().sql_parser.dialect, |tokens| {
        let (mut statement, has_clause) = parse_with_clauses(state, query, tokens)?;
        let mut inner = &mut statement;
        while let Statement::Explain(explain) = inner {
            inner = &mut explain.statement;
        }
        match inner {
            Statement::Statement(statement) => prepare(statement)?,
            Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => {
                prepare(query)?
            }
            _ => {}
        }
        Ok((statement, has_clause))
    })
}

fn prepare(syntax: &mut impl VisitMut) -> Result<()> {
    make_shallow(syntax)?;
    select_all_where_unsaid(syntax);
    Ok(())
}

fn parse_with_clauses(
    state: &SessionState,
    query: &str,
    tokens: &[TokenWithSpan],
) -> Result<(Statement, bool)> {
    let settings = &state.config_options().sql_parser;
    let dialect = parser_dialect(settings.dialect)?;
    let (mut rewritten, mut rest, mut has_clause) = (Vec::new(), tokens, false);
    while let Some((first, others)) = rest.split_first() {
        let starts_relation =
            matches!(first.token, Token::Comma | Token::LParen) || is_any(first, &["FROM", "JOIN"]);
        rewritten.push(first.clone());
        rest = others;
        let mut reader = ClauseParser { rest, dialect: dialect.as_ref(), state };
        if starts_relation && let Some(call) = reader.clause()? {
            rewritten.extend(call.into_iter().map(|token| TokenWithSpan::new(token, rest[0].span)));
            (rest, has_clause) = (reader.rest, true);
        }
    }
    if !has_clause {
        return Ok((state.sql_to_statement(query, &settings.dialect)?, false));
    }
    let parser = DFParserBuilder::new(rewritten)
        .with_dialect(dialect.as_ref())
        .with_recursion_limit(settings.recursion_limit);
    let statements = parser.build()?.parse_statements()?;
    statements
        .into_iter()
        .exactly_one()
        .map(|statement| (statement, true))
        .map_err(|_| DataFusionError::Plan("give one SQL statement at a time".to_owned()))
}

fn is_any(token: &TokenWithSpan, keywords: &[&str]) -> bool {
    matches!(&token.token, Token::Word(word)
        if word.quote_style.is_none() && keywords.iter().any(|keyword| word.value.eq_ignore_ascii_case(keyword)))
}

fn text(text: &str) -> Vec<Token> {
    vec![Token::SingleQuotedString(text.to_owned())]
}

fn null() -> Vec<Token> {
    vec![Token::make_keyword("NULL")]
}

/// Not every dialect has `name => value`.
fn name_next(name: &str) -> Vec<Token> {
    vec![Token::Placeholder(format!("{NAMES_NEXT}{name}"))]
}

const VERSION: &[&str] = &["VERSION", "SYSTEM_VERSION"];
const TIMESTAMP: &[&str] = &["TIMESTAMP", "SYSTEM_TIME"];

struct ClauseParser<'a> {
    rest: &'a [TokenWithSpan],
    dialect: &'a dyn Dialect,
    state: &'a SessionState,
}

impl<'a> ClauseParser<'a> {
    fn next_if(&mut self, accept: impl Fn(&TokenWithSpan) -> bool) -> Option<&'a Token> {
        let (first, rest) = self.rest.split_first().filter(|(first, _)| accept(first))?;
        self.rest = rest;
        Some(&first.token)
    }

    fn keyword(&mut self, keywords: &[&str]) -> bool {
        self.next_if(|token| is_any(token, keywords)).is_some()
    }

    fn symbol(&mut self, symbol: Token) -> bool {
        self.next_if(|token| token.token == symbol).is_some()
    }

    /// The call that stands for the clause that starts here, if one does.
    fn clause(&mut self) -> Result<Option<Vec<Token>>> {
        let Some(table) = self.table() else { return Ok(None) };
        if !self.keyword(&["CHANGES"]) {
            let Some([unit, value]) = self.as_of() else { return Ok(None) };
            return self.call(Function::TableAt, [text(&table), unit, value]).map(Some);
        }
        if matches!(self.rest, [open, first, ..] if open.token == Token::LParen && is_any(first, &["INFORMATION"]))
        {
            return Err(snowflake_clause(&table).into());
        }
        // `SELECT a, b changes FROM version` has an alias, and no clause.
        let Some(from) = self.keyword(&["FROM"]).then(|| self.bound()).flatten() else {
            return Ok(None);
        };
        let malformed = |problem: &str| {
            Error::invalid(format!("in the CHANGES clause, {problem}")).in_table(&table)
        };
        let to = match self.keyword(&["TO"]) {
            true => self.bound().ok_or_else(|| {
                malformed("TO must be followed by VERSION or TIMESTAMP and a value")
            })?,
            false => [null(), null(), text("true")],
        };
        let options = self
            .options()
            .ok_or_else(|| malformed("WITH must be followed by (name = value, ...)"))?;
        let arguments = [text(&table)].into_iter().chain(from).chain(to).chain(options);
        self.call(Function::Changes, arguments).map(Some)
    }

    /// A call of `function`, under the name that the session has for it.
    fn call(
        &self,
        function: Function,
        arguments: impl IntoIterator<Item = Vec<Token>>,
    ) -> Result<Vec<Token>> {
        let functions = self.state.table_functions();
        let names = functions.iter().filter(|(_, other)| {
            TableFunction::of(other.function()).is_some_and(|other| other.function == function)
        });
        let name = names.map(|(name, _)| name).min().ok_or_else(|| {
            Error::invalid(format!(
                "the clause needs {}(), which the session lacks",
                function.name()
            ))
        })?;
        let arguments = arguments.into_iter().chain([name_next(CLAUSE), null()]);
        let arguments = Itertools::intersperse(arguments, vec![Token::Comma]).flatten();
        let start = [Token::make_word(name, Some('"')), Token::LParen];
        Ok(start.into_iter().chain(arguments).chain([Token::RParen]).collect())
    }

    /// The arguments for the unit and the value of an `AS OF`.
    fn as_of(&mut self) -> Option<[Vec<Token>; 2]> {
        self.keyword(&["FOR"]);
        let unit = self.unit()?;
        (self.keyword(&["AS"]) && self.keyword(&["OF"])).then_some(())?;
        Some([unit, self.value()?])
    }

    fn table(&mut self) -> Option<String> {
        let mut parts = Vec::new();
        while parts.is_empty() || self.symbol(Token::Period) {
            parts.push(match self.next_if(|_| true)? {
                Token::SingleQuotedString(path) if parts.is_empty() => return Some(path.clone()),
                Token::Word(word) if word.quote_style.is_none() => word.value.clone(),
                Token::Word(word) => format!("\"{}\"", word.value.replace('"', "\"\"")),
                _ => return None,
            });
        }
        Some(parts.join("."))
    }

    fn unit(&mut self) -> Option<Vec<Token>> {
        let unit = [(VERSION, "version"), (TIMESTAMP, "timestamp")]
            .into_iter()
            .find(|(words, _)| self.keyword(words))?
            .1;
        Some(text(unit))
    }

    fn value(&mut self) -> Option<Vec<Token>> {
        // An interval would take the clause's TO for its own.
        let is_end = |pair: &[TokenWithSpan]| {
            is_any(&pair[0], &["TO"]) && (is_any(&pair[1], VERSION) || is_any(&pair[1], TIMESTAMP))
        };
        let tokens = &self.rest[..self.rest.windows(2).position(is_end).unwrap_or(self.rest.len())];
        let mut parser = Parser::new(self.dialect).with_tokens_with_locations(tokens.to_vec());
        parser.parse_expr().ok().filter(|value| !matches!(value, Expr::Identifier(_)))?;
        let (value, rest) = self.rest.split_at(parser.index().min(tokens.len()));
        self.rest = rest;
        Some(value.iter().map(|token| token.token.clone()).collect())
    }

    /// The arguments for a bound's unit, its value, and whether it is inclusive.
    fn bound(&mut self) -> Option<[Vec<Token>; 3]> {
        let (unit, value) = (self.unit()?, self.value()?);
        let is_inclusive = self.keyword(&["INCLUSIVE"]) || !self.keyword(&["EXCLUSIVE"]);
        Some([unit, value, text(&is_inclusive.to_string())])
    }

    /// The named arguments for `WITH (name = value, ...)`; `None` if that is malformed.
    fn options(&mut self) -> Option<Vec<Vec<Token>>> {
        let mut options = Vec::new();
        if !self.keyword(&["WITH"]) {
            return Some(options);
        }
        self.symbol(Token::LParen).then_some(())?;
        while options.is_empty() || self.symbol(Token::Comma) {
            let name = match self.next_if(|_| true)? {
                Token::Word(word) => &word.value,
                Token::SingleQuotedString(name) => name,
                _ => return None,
            };
            self.symbol(Token::Eq);
            options
                .extend([name_next(&name.to_lowercase()), vec![self.next_if(|_| true)?.clone()]]);
        }
        self.symbol(Token::RParen).then_some(options)
    }
}
