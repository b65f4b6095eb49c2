//! Where one table of a run stands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::job::{Part, Surroundings};
use super::moment::Version;
use super::spec::TableSpec;
use super::subject::{Loaded, Subject};
use crate::exec::LookupCache;
use crate::feed::ChangeFeed;
use crate::model::{ChangesOptions, Error, Result};
use crate::sink::database::position::Position;
use crate::sink::database::replica::Target;
use crate::sink::database::write::Written;
use crate::sink::delivery::{CommitReport, Ending};

/// How long a table counts as busy after a commit.
const BUSY_FOR: Duration = Duration::from_secs(300);

/// What one run did for one replica.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SyncReport {
    /// The replica's name.
    pub target: String,
    /// The snapshot that it now equals; `None` for the empty table.
    pub snapshot_id: Option<i64>,
    /// How many transactions changed it.
    pub transactions: u64,
    /// How many rows they removed or added. An update counts as both.
    pub rows: u64,
    /// Whether it reached `to`, or was stopped.
    pub ending: Ending,
}

/// How a [`DatabaseSync`](crate::DatabaseSync) ended for one of its tables.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableOutcome<T = SyncReport> {
    /// The table's [name](crate::TableSource::name).
    pub table: String,
    /// Tables that are written together have the same error.
    pub result: Result<T>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// It may be behind, and needs a job.
    Due,
    /// It is due, but tied to a replica that is being written.
    Queued,
    Running,
    /// It equals the version that was last seen.
    Current,
    /// It has failed, and is due then.
    Waiting(Instant),
    /// It has failed, in a run that does not follow.
    Failed,
}

/// The failures of a table since it last worked.
#[derive(Clone)]
pub(super) struct Trouble {
    pub error: Error,
    pub count: usize,
    /// Whether it is lasting, or has used its retries. Until then it is only a warning.
    pub is_reported: bool,
    /// Whether it gives a follower no reason to go on.
    pub is_hopeless: bool,
}

pub(super) struct Member {
    pub spec: TableSpec,
    pub subject: Subject,
    /// Which of the run's patterns it came from.
    pub pattern: Option<usize>,
    pub state: State,
    /// `None` until the database has been asked.
    pub target: Option<Result<Target>>,
    /// `None` until it has been read.
    pub position: Option<Option<Position>>,
    /// That of its last job, be it done or failed.
    pub version: Option<Vec<Version>>,
    pub polled: Option<Loaded>,
    pub trouble: Option<Trouble>,
    pub has_worked: bool,
    /// How many jobs it has had. A poll from before the last one is stale.
    pub jobs: u64,
    pub is_polling: bool,
    pub last_poll: Instant,
    pub last_commit: Option<Instant>,
    cache: Option<Arc<LookupCache>>,
    snapshot_id: Option<i64>,
    transactions: u64,
    rows: u64,
}

impl Member {
    pub fn new(spec: TableSpec) -> Self {
        let options = spec.request.options().with_compactions(spec.compactions);
        Member {
            subject: Subject::new(spec.source.clone(), spec.to.clone(), options),
            spec,
            pattern: None,
            state: State::Due,
            target: None,
            position: None,
            version: None,
            polled: None,
            trouble: None,
            has_worked: false,
            jobs: 0,
            is_polling: false,
            last_poll: Instant::now(),
            last_commit: None,
            cache: None,
            snapshot_id: None,
            transactions: 0,
            rows: 0,
        }
    }

    pub fn name(&self) -> &str {
        self.spec.source.name()
    }

    pub fn is_busy(&self) -> bool {
        self.last_commit.is_some_and(|at| at.elapsed() < BUSY_FOR)
    }

    /// Whether a commit would make it due. After a failure that may pass, only the wait does.
    pub fn awaits_commit(&self) -> bool {
        match (self.state, &self.trouble) {
            (State::Waiting(_), Some(trouble)) => {
                !trouble.error.is_retryable() && self.version.is_some()
            }
            (state, _) => state == State::Current,
        }
    }

    pub fn part(&mut self, around: &Surroundings) -> Result<Part> {
        let target =
            self.target.clone().unwrap_or_else(|| Err(Error::bug("a replica has no name")));
        // Only a table that gets commits has a use for it.
        if self.last_commit.is_some() && self.cache.is_none() {
            let bytes =
                ChangeFeed::new(self.spec.source.clone(), ChangesOptions::new()).disk_cache_bytes;
            self.cache = Some(LookupCache::new(bytes, &around.state.task_ctx()).into());
        }
        let TableSpec { source, compactions, may_adopt, must_reload, .. } = &self.spec;
        Ok(Part {
            subject: self.subject.clone(),
            target: target.map_err(|error| error.in_table(source.name()))?,
            request: self.spec.full_request()?,
            compactions: *compactions,
            may_adopt: *may_adopt,
            must_reload: *must_reload,
            cache: self.cache.clone(),
        })
    }

    pub fn note_written(&mut self, Written { position, steps, rows }: Written, started: Instant) {
        match position.as_ref().filter(|_| steps > 0) {
            Some(position) => {
                (self.spec.report)(&CommitReport::new(
                    position.cursor.clone(),
                    steps,
                    rows,
                    started,
                ));
                self.transactions += 1;
                self.rows += rows;
            }
            None if self.trouble.is_some() => (self.spec.report_idle)(),
            None => {}
        }
        self.snapshot_id = position.as_ref().and_then(|position| position.cursor.snapshot_id);
        (self.state, self.position, self.trouble) = (State::Current, Some(position), None);
        (self.has_worked, self.spec.must_reload) = (true, false);
    }

    pub fn outcome(self, follows: bool) -> TableOutcome {
        let (table, is_complete) =
            (self.name().to_owned(), self.state == State::Current && !follows);
        let result = match self.trouble.filter(|trouble| trouble.is_reported) {
            Some(trouble) => Err(trouble.error),
            None => Ok(SyncReport {
                target: match self.target {
                    Some(Ok(target)) => target.to_string(),
                    _ => self.spec.target_name().map_or(table.clone(), |name| name.table),
                },
                snapshot_id: self.snapshot_id,
                transactions: self.transactions,
                rows: self.rows,
                ending: if is_complete { Ending::Complete } else { Ending::Stopped },
            }),
        };
        TableOutcome { table, result }
    }
}
