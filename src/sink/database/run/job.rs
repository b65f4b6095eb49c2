//! Brings a group of replicas up to date, starting again as often as a reload or a rival needs it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use futures::future::{Either, select};
use itertools::Itertools;

use super::moment::Version;
use super::subject::{Loaded, Subject, load_together};
use crate::exec::LookupCache;
use crate::model::{Compactions, Error, Remedy, Result, printable, spawn};
use crate::sink::database::pool::{Database, IfMissing};
use crate::sink::database::position::{Position, Request};
use crate::sink::database::replica::Target;
use crate::sink::database::write::{
    Reading, Setback, Source, Stop, TableReading, Task, ViewReading, Written, transact,
};

/// What all the jobs of a run share.
pub(super) struct Surroundings {
    pub database: Database,
    pub ctx: SessionContext,
    pub state: SessionState,
    pub follows: bool,
    pub stop: Stop,
}

/// One replica of a job.
pub(super) struct Part {
    pub subject: Subject,
    pub target: Target,
    pub request: Request,
    pub compactions: Compactions,
    pub may_adopt: bool,
    pub must_reload: bool,
    pub cache: Option<Arc<LookupCache>>,
}

pub(super) struct Job {
    pub parts: Vec<Part>,
    /// Those of all the parts, if they are known.
    pub positions: Option<Vec<Option<Position>>>,
    /// The table of the only part, as it was loaded after its position was known.
    pub polled: Option<Loaded>,
}

pub(super) struct Finished {
    pub started: Instant,
    /// Those that the last transaction was for; none if the tables did not load.
    pub versions: Vec<Vec<Version>>,
    /// Whether a replica had gone, as all do with their SQLite file.
    pub lost_a_replica: bool,
    pub outcome: Outcome,
}

pub(super) enum Outcome {
    Written(Vec<Written>),
    /// The error names its table.
    Failed(Error),
    /// A table did not load.
    Unreadable(Error),
    Stopped,
}

impl Job {
    pub async fn run(mut self, around: &Surroundings) -> Finished {
        let turn = unless_stopped(around, around.database.turn(&around.ctx)).await;
        let (started, versions, outcome) = (Instant::now(), Vec::new(), Outcome::Stopped);
        let mut finished = Finished { started, versions, lost_a_replica: false, outcome };
        if turn.is_ok() {
            let (Ok(outcome) | Err(outcome)) = self.write(around, &mut finished).await;
            finished.outcome = outcome;
        }
        finished
    }

    async fn write(
        &mut self,
        around: &Surroundings,
        finished: &mut Finished,
    ) -> Result<Outcome, Outcome> {
        let mut had_replicas = Vec::new();
        loop {
            let positions = match self.positions.take() {
                Some(positions) => positions,
                None => {
                    self.polled = None;
                    self.read_positions(around).await?
                }
            };
            finished.lost_a_replica |=
                had_replicas.iter().zip(&positions).any(|(had, now)| *had && now.is_none());
            had_replicas = positions.iter().map(Option::is_some).collect();
            // Loaded after the positions, the tables are at least as new.
            let tables = unless_stopped(around, self.load(around)).await??;
            finished.versions = tables.iter().map(Loaded::versions).collect();
            let tasks = self.parts.iter().zip(positions).zip(&tables);
            let tasks = tasks.map(|((part, position), loaded)| part.task(around, position, loaded));
            let mut tasks: Vec<_> =
                tasks.try_collect().map_err(|error| self.failed(None, error))?;
            loop {
                let (database, stop, given) =
                    (around.database.clone(), around.stop.clone(), tasks.clone());
                let transaction = spawn(async move { Ok(transact(&database, &given, stop).await) });
                match transaction.await.unwrap_or_else(|error| Err(error.into())) {
                    Ok(written) => return Ok(Outcome::Written(written)),
                    Err(Setback::Stopped) => return Ok(Outcome::Stopped),
                    Err(Setback::Moved) => break,
                    Err(Setback::Failed(Some(at), Error::NeedsFullReload(reason)))
                        if !tasks[at].reading.must_reload && tasks[at].position.is_some() =>
                    {
                        let table = printable(self.parts[at].subject.source.name());
                        tracing::warn!("reloading the whole table: {table}: {}", reason.message());
                        tasks[at].reading.must_reload = true;
                    }
                    Err(Setback::Failed(Some(at), Error::Damaged(detail))) => {
                        let has_expired =
                            unless_stopped(around, tables[at].lost_snapshots(&around.state))
                                .await?;
                        let error = if has_expired {
                            Error::Unavailable(detail)
                        } else {
                            Error::Damaged(detail)
                        };
                        return Err(self.failed(Some(at), error));
                    }
                    Err(Setback::Failed(at, error)) => return Err(self.failed(at, error)),
                }
            }
        }
    }

    async fn read_positions(
        &self,
        around: &Surroundings,
    ) -> Result<Vec<Option<Position>>, Outcome> {
        let of_all = |error| self.failed(None, error);
        let connecting = around.database.connect(IfMissing::Create);
        let mut connection = unless_stopped(around, connecting).await?.map_err(of_all)?;
        let targets = self.parts.iter().map(|part| &part.target).collect_vec();
        let reading = async {
            connection.begin(&targets).await?;
            let found = Position::read_each(&mut *connection, &targets).await?;
            connection.commit().await.map(|()| found)
        };
        let found = unless_stopped(around, reading).await.and_then(|found| found.map_err(of_all));
        connection.release(found.is_ok()).await;
        let found = found?;
        let checked = found.into_iter().zip(&self.parts).enumerate().map(|(at, (found, part))| {
            found
                .and_then(|position| part.check_own(position))
                .map_err(|error| self.failed(Some(at), error))
        });
        checked.collect()
    }

    async fn load(&mut self, around: &Surroundings) -> Result<Vec<Loaded>, Outcome> {
        let subjects = self.parts.iter().map(|part| &part.subject).collect_vec();
        let tables = load_together(&around.state, &subjects, self.polled.take()).await;
        let tables = tables.map_err(|(at, error)| {
            Outcome::Unreadable(error.in_table(subjects[at].source.name()))
        })?;
        for (at, loaded) in tables.iter().enumerate().filter(|_| around.follows) {
            loaded.check_followable().map_err(|error| self.failed(Some(at), error))?;
        }
        Ok(tables)
    }

    fn failed(&self, at: Option<usize>, error: Error) -> Outcome {
        let names = self.parts.iter().map(|part| part.subject.source.name());
        Outcome::Failed(match at {
            Some(at) => error.in_table(self.parts[at].subject.source.name()),
            None => error.in_table(&listed(names)),
        })
    }
}

/// The first few of some tables' names, for a message.
pub(super) fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first = names.by_ref().take(4).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

async fn unless_stopped<T>(
    around: &Surroundings,
    work: impl Future<Output = T>,
) -> Result<T, Outcome> {
    match select(around.stop.clone(), pin!(work)).await {
        Either::Left(_) => Err(Outcome::Stopped),
        Either::Right((done, _)) => Ok(done),
    }
}

impl Part {
    fn check_own(&self, position: Option<Position>) -> Result<Option<Position>> {
        match position {
            Some(Position { request, .. })
                if request.source != self.request.source && !self.may_adopt =>
            {
                let problem = format!(
                    "`{}` is the replica of {}, not of {}; sync into another name, \
                     or adopt the replica if the table has moved",
                    self.target, request.source, self.request.source
                );
                Err(Error::invalid(problem).with_remedy(Remedy::Adopt))
            }
            position => Ok(position),
        }
    }

    fn task(
        &self,
        around: &Surroundings,
        position: Option<Position>,
        loaded: &Loaded,
    ) -> Result<Task> {
        let mut pinned = loaded.tables.iter().map(|(_, _, pinned)| pinned);
        let source = match &loaded.view {
            Some(view) => Source::View(Box::new(ViewReading {
                view: view.clone().with_cache(self.cache.clone()),
                earlier_heads: pinned.map(|pinned| pinned.earlier_head).collect(),
                may_adopt: self.may_adopt,
            })),
            None => {
                let pinned = pinned.next().ok_or_else(|| Error::bug("a table was not loaded"))?;
                let ctx = match &self.cache {
                    Some(cache) => {
                        let mut state = around.state.clone();
                        state.config_mut().set_extension(cache.files.clone());
                        SessionContext::new_with_state(state)
                    }
                    None => around.ctx.clone(),
                };
                Source::Table(Box::new(TableReading {
                    ctx,
                    table: pinned.table.clone(),
                    earlier_head: pinned.earlier_head,
                    options: self.request.options().with_compactions(self.compactions),
                }))
            }
        };
        let reading =
            Reading { source, to: self.subject.to.clone(), must_reload: self.must_reload };
        Ok(Task { target: self.target.clone(), request: self.request.clone(), position, reading })
    }
}
