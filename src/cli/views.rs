//! The views of `sync --query` and `sync --file`.

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion_iceberg_changes::{TableResolver, TableSource, parse_sql};
use itertools::Itertools;

use crate::cli::failure::{Failure, Result};
use crate::cli::query::Script;

/// A source for each `CREATE VIEW` in `file`, under the view's name.
pub fn views_in(
    file: &Path,
    resolver: &Arc<TableResolver>,
    state: &SessionState,
) -> Result<Vec<TableSource>> {
    let wrong = |problem: String| Failure::Error(format!("{}: {problem}", file.display()));
    let text = std::fs::read_to_string(file).map_err(|error| wrong(error.to_string()))?;
    let (mut views, mut sources) = (Vec::<(String, &str)>::new(), Vec::new());
    for (statement, number) in Script::of(&text).statements.into_iter().zip(1..) {
        let parsed = parse_sql(state, statement)
            .map_err(|error| wrong(format!("statement {number}: {error}")))?;
        let name = view_name(&parsed).ok_or_else(|| {
            wrong(format!("statement {number} is not like CREATE VIEW name AS SELECT …"))
        })?;
        if views.iter().any(|(earlier, _)| *earlier == name) {
            return Err(wrong(format!("it creates `{name}` twice")));
        }
        // A replica is tied to the views that it reads, and to no other.
        let mut needed = vec![statement];
        for (name, earlier) in views.iter().rev() {
            if needed.iter().any(|later| mentions(later, name)) {
                needed.insert(0, earlier);
            }
        }
        let query = format!("SELECT * FROM \"{}\"", name.replace('"', "\"\""));
        let needed = needed.into_iter().map(str::to_owned).collect_vec();
        sources.push(resolver.view(&query, needed, vec![]).with_name(&name));
        views.push((name, statement));
    }
    if sources.is_empty() { Err(wrong("it has no CREATE VIEW".to_owned())) } else { Ok(sources) }
}

fn view_name(statement: &Statement) -> Option<String> {
    let Statement::Statement(statement) = statement else { return None };
    let ast::Statement::CreateView(view) = &**statement else { return None };
    let name = view.name.0.iter().exactly_one().ok()?.as_ident()?;
    Some(if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() })
}

fn mentions(statement: &str, name: &str) -> bool {
    let (statement, name) = (statement.to_lowercase(), name.to_lowercase());
    let is_in_word = |next: char| next.is_alphanumeric() || next == '_';
    statement.match_indices(&name).any(|(at, _)| {
        !statement[..at].ends_with(is_in_word)
            && !statement[at + name.len()..].starts_with(is_in_word)
    })
}
