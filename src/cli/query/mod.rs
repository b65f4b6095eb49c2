//! The `sql` command: statements from an argument, a file, stdin or a shell, in one session.

mod completion;
mod script;
mod shell;
mod statement;

use std::io::IsTerminal;

use datafusion::prelude::{SessionConfig, SessionContext};

pub use self::script::Script;
use self::statement::Runner;
use crate::cli::args::SqlArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::{session, signals};

/// A join hands a scan up to this many keys one by one, and beyond that only their range.
const MOST_JOIN_KEYS: usize = 10_000;

pub async fn run(args: SqlArgs) -> Result<()> {
    let mut config = SessionConfig::new();
    config.options_mut().optimizer.hash_join_inlist_pushdown_max_distinct_values = MOST_JOIN_KEYS;
    run_in(&session::context(&args.session, config)?, &args).await
}

pub async fn run_in(ctx: &SessionContext, args: &SqlArgs) -> Result<()> {
    let mut runner = Runner::new(ctx, args)?;
    let text = match (&args.query, &args.file) {
        (Some(query), _) => query.clone(),
        (None, Some(file)) => std::fs::read_to_string(file)
            .map_err(|error| Failure::Error(format!("cannot read {}: {error}", file.display())))?,
        (None, None) if std::io::stdin().is_terminal() => return shell::run(runner).await,
        (None, None) => std::io::read_to_string(std::io::stdin())
            .map_err(|error| Failure::Error(format!("cannot read stdin: {error}")))?,
    };
    let statements = Script::of(&text).statements;
    if statements.is_empty() {
        return Err(Failure::Error("there is no SQL statement to run".to_owned()));
    }
    let mut stop = Box::pin(signals::stop_query(ctx)?);
    for statement in statements {
        if runner.run(statement, &mut stop).await?.is_none() {
            signals::remove_spill_files(&ctx.runtime_env().disk_manager);
            return Err(Failure::Error("stopped by a signal".to_owned()));
        }
    }
    Ok(())
}
