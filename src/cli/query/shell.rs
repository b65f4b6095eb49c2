//! The shell that `sql` opens on a terminal.

use std::io::Write;
use std::time::Instant;

use futures::FutureExt;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Editor};

use super::completion::{Completion, ShellCommand};
use super::script::Script;
use super::statement::Runner;
use crate::cli::failure::{Failure, Result};

const HISTORY_FILE: &str = ".iceberg_changes_history";
const HISTORY_LINES: usize = 1000;

const GREETING: &str = "End a statement with `;`. Tab completes, `help` helps, and Ctrl-D leaves.";
const HELP: &str = "\
SHOW TABLES;                                       DESCRIBE t;
SELECT * FROM snapshots(t);                        SELECT * FROM table_at(t, 'yesterday');
SELECT * FROM changes(t, 'main~1');                SELECT * FROM change_events(t, '2 hours ago', key => 'id');
SELECT * FROM history(t, NULL, key => 'id');       SELECT * FROM changes(t, 'main', follow => true);
SELECT * FROM diff(t, other, key => 'id');
Ctrl-C cancels a query. `quit` or Ctrl-D leaves.";

pub async fn run(mut runner: Runner) -> Result<()> {
    let config =
        Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_LINES)?;
    let mut editor = Editor::<Completion, FileHistory>::with_config(config.build())?;
    let history = std::env::home_dir().map(|home| home.join(HISTORY_FILE));
    if let Some(file) = history.as_ref().filter(|file| file.exists())
        && let Err(error) = editor.load_history(file)
    {
        tracing::warn!("cannot read {}: {error}", file.display());
    }
    say(GREETING);
    loop {
        editor.set_helper(Some(Completion::new(&runner)));
        let text = match editor.readline("iceberg> ") {
            Ok(text) => text,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        if editor.add_history_entry(text.trim())?
            && let Some(file) = &history
            && let Err(error) = editor.append_history(file)
        {
            tracing::debug!("cannot write {}: {error}", file.display());
        }
        match ShellCommand::of(&text) {
            Some(ShellCommand::Quit) => return Ok(()),
            Some(ShellCommand::Help) => say(HELP),
            None => run_all(&mut runner, &text).await?,
        }
    }
}

/// Runs the statements of `text`, up to the first that fails or is cancelled.
async fn run_all(runner: &mut Runner, text: &str) -> Result<()> {
    for statement in Script::of(text).statements {
        let start = Instant::now();
        match runner.run(statement, tokio::signal::ctrl_c().map(drop)).await {
            Ok(Some(rows)) => {
                let unit = if rows == 1 { "row" } else { "rows" };
                say(&format!("{rows} {unit} in {:.3} s", start.elapsed().as_secs_f64()));
                continue;
            }
            Ok(None) => say("\ncancelled"),
            Err(Failure::ClosedPipe) => return Err(Failure::ClosedPipe),
            Err(failure) => drop(failure.report()),
        }
        break;
    }
    Ok(())
}

fn say(text: &str) {
    writeln!(std::io::stderr(), "{text}").ok();
}

impl From<ReadlineError> for Failure {
    fn from(error: ReadlineError) -> Self {
        Failure::Error(format!("cannot use the terminal: {error}"))
    }
}
