//! What the shell's line editor needs to know of SQL: names, and where input ends.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::AsArray;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{Result, TableResolver, escape_controls, sql};
use itertools::{Itertools, izip};
use rustyline::completion::Completer;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};

use super::script::Script;
use super::statement::Runner;

/// How long Tab waits for a catalog's list of tables.
const PATIENCE: Duration = Duration::from_secs(5);

/// A line that is no SQL, and needs no semicolon.
pub enum ShellCommand {
    Help,
    Quit,
}

impl ShellCommand {
    pub fn of(line: &str) -> Option<Self> {
        match line.trim().trim_end_matches(';').to_lowercase().as_str() {
            "help" | "\\?" | "\\h" => Some(Self::Help),
            "quit" | "exit" | "\\q" => Some(Self::Quit),
            _ => None,
        }
    }
}

pub struct Completion {
    ctx: SessionContext,
    resolver: Arc<TableResolver>,
    /// Listed at the first Tab, so that no catalog is contacted unasked.
    names: OnceCell<Vec<String>>,
}

impl Completion {
    pub fn new(runner: &Runner) -> Self {
        Self { ctx: runner.ctx.clone(), resolver: runner.resolver.clone(), names: OnceCell::new() }
    }

    fn functions(&self) -> Vec<String> {
        let state = self.ctx.state();
        let names = (state.table_functions().keys())
            .chain(state.scalar_functions().keys())
            .chain(state.aggregate_functions().keys())
            .chain(state.window_functions().keys());
        names.map(|name| format!("{name}(")).collect()
    }

    /// Those that can be listed in time. `SHOW TABLES` says why others cannot.
    fn tables(&self) -> Vec<String> {
        let (sender, receiver) = std::sync::mpsc::channel();
        let (ctx, resolver) = (self.ctx.clone(), self.resolver.clone());
        let listing =
            tokio::spawn(async move { sender.send(table_names(&ctx, &resolver).await).ok() });
        let listed = receiver.recv_timeout(PATIENCE);
        listing.abort();
        listed.ok().and_then(Result::ok).unwrap_or_default()
    }
}

async fn table_names(ctx: &SessionContext, resolver: &TableResolver) -> Result<Vec<String>> {
    const QUERY: &str = "SHOW TABLES";
    resolver.register_for(ctx, QUERY).await?;
    let defaults = ctx.copied_config().options().catalog.clone();
    let mut names = Vec::new();
    for batch in sql(ctx, QUERY).await?.collect().await? {
        let column = |at: usize| batch.column(at).as_string::<i32>().iter().flatten();
        for (catalog, namespace, table) in izip!(column(0), column(1), column(2)) {
            let mut parts = vec![catalog, namespace, table];
            if catalog == defaults.default_catalog {
                parts.drain(..if namespace == defaults.default_schema { 2 } else { 1 });
            }
            let quoted = |parts: &[&str]| {
                let parts =
                    parts.iter().map(|part| datafusion::common::utils::quote_identifier(part));
                escape_controls(&parts.format(".").to_string(), &[]).into_owned()
            };
            names.push(quoted(&parts));
            if let [_, _, _] = parts[..] {
                names.push(quoted(&parts[1..]));
            }
        }
    }
    Ok(names)
}

impl Completer for Completion {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        end: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let before =
            line[..end].trim_end_matches(|c: char| c.is_alphanumeric() || "_.\"".contains(c));
        let typed = line[before.len()..end].to_lowercase();
        let names = self.names.get_or_init(|| [self.tables(), self.functions()].concat());
        let matching = names.iter().filter(|name| name.to_lowercase().starts_with(&typed));
        Ok((before.len(), matching.sorted().dedup().cloned().collect()))
    }
}

impl Validator for Completion {
    fn validate(&self, input: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        if ShellCommand::of(input.input()).is_some() || Script::of(input.input()).is_complete {
            return Ok(ValidationResult::Valid(None));
        }
        Ok(ValidationResult::Incomplete)
    }
}

impl Hinter for Completion {
    type Hint = String;
}

impl Highlighter for Completion {}

impl Helper for Completion {}
