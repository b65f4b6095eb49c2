//! The schema changes, rows and positions of some replicas, as one transaction.
//!
//! Before it writes, it locks the replicas and checks that their positions are still those that
//! it read from, so two processes never apply a step twice.

use std::pin::pin;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use futures::future::{BoxFuture, Either, Shared, select};
use futures::stream::BoxStream;
use itertools::Itertools;
use uuid::Uuid;

use super::merge::merge;
use super::reading::{Reading, Source};
use super::reload::difference;
use super::staged::Staged;
use super::view::{ViewEvents, ViewReading, events_of};
use super::view_state::{StagedState, StoredState, state_table};
use crate::feed::{Cursor, FeedEvent, FeedStep};
use crate::model::{Error, Result};
use crate::sink::database::connection::Connection;
use crate::sink::database::pool::{Database, IfMissing, Lease};
use crate::sink::database::position::{Position, Request};
use crate::sink::database::replica::{
    KEY_REMEDY, Migration, Refusal, ReplicaSchema, Rows, Target, events_with,
};
use crate::view::State;

/// A key of this many bytes fits in an index entry, so an error is due to another index.
const SURELY_FITS: i64 = 2000;

/// Is ready once the run is to end.
pub(crate) type Stop = Shared<BoxFuture<'static, ()>>;

/// One replica's part in a transaction.
#[derive(Clone)]
pub(crate) struct Task {
    pub target: Target,
    pub request: Request,
    /// As last read; `None` if there is no replica yet.
    pub position: Option<Position>,
    pub reading: Reading,
}

/// What a transaction did for a task.
pub(crate) struct Written {
    pub position: Option<Position>,
    pub steps: usize,
    pub rows: u64,
}

/// Why a transaction was rolled back.
pub(crate) enum Setback {
    /// Another process has moved or dropped a replica.
    Moved,
    /// With the task that it is due to, if that is known. [`Error::NeedsFullReload`] asks for one.
    Failed(Option<usize>, Error),
    Stopped,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Setback::Failed(None, error)
    }
}

impl Setback {
    fn of_task(self, task: usize) -> Self {
        match self {
            Setback::Failed(None, error) => Setback::Failed(Some(task), error),
            setback => setback,
        }
    }
}

/// The steps that were read for a task.
struct Changes {
    task: usize,
    first: FeedStep,
    /// The latest, and its number.
    step: (i32, FeedStep),
    rows: u64,
    next: Position,
    route: Route,
    /// The length of the longest key, and that key.
    longest_key: Option<(i64, String)>,
}

enum Route {
    /// No row has come yet.
    Undecided,
    IntoNewTable,
    Appended,
    Staged(Box<Staged>),
}

struct Transaction<'a> {
    database: &'a Database,
    tasks: &'a [Task],
    /// Taken only once there is something to write.
    connection: Option<Lease>,
    is_locked: bool,
    /// Of the views that have been read.
    states: Vec<StagedState>,
}

/// Brings each replica of `tasks` to its table's version. It can be stopped until it commits.
pub(crate) async fn transact(
    database: &Database,
    tasks: &[Task],
    stop: Stop,
) -> Result<Vec<Written>, Setback> {
    let mut transaction =
        Transaction { database, tasks, connection: None, is_locked: false, states: vec![] };
    let mut outcome = match select(stop, pin!(transaction.write())).await {
        Either::Left(_) => Err(Setback::Stopped),
        Either::Right((outcome, _)) => outcome,
    };
    let Some(mut connection) = transaction.connection else { return outcome };
    if outcome.is_ok() {
        outcome = connection.commit().await.map_err(Setback::from).and(outcome);
    }
    connection.release(outcome.is_ok()).await;
    outcome
}

impl Transaction<'_> {
    async fn write(&mut self) -> Result<Vec<Written>, Setback> {
        let (mut all_changes, mut written) = (Vec::new(), Vec::new());
        for (at, task) in self.tasks.iter().enumerate() {
            let changes = self.read(at).await.map_err(|setback| setback.of_task(at))?;
            written.push(match &changes {
                Some(changes) => Written {
                    position: Some(changes.next.clone()),
                    steps: changes.step.0 as usize + 1,
                    rows: changes.rows,
                },
                None => Written { position: renamed(task), steps: 0, rows: 0 },
            });
            all_changes.extend(changes);
        }
        let moves = self
            .tasks
            .iter()
            .zip(&written)
            .filter(|(task, written)| task.position != written.position);
        let moves =
            moves.filter_map(|(task, written)| Some((&task.target, written.position.as_ref()?)));
        let moves = moves.collect_vec();
        if moves.is_empty() && all_changes.is_empty() {
            return Ok(written);
        }
        let (tasks, states) = (self.tasks, std::mem::take(&mut self.states));
        let connection = self.locked().await?;
        for (target, position) in moves {
            position.write(connection, target).await?;
        }
        for state in states {
            state.apply(connection).await?;
        }
        let longest_key =
            all_changes.iter().filter_map(|changes| changes.longest_key.clone()).max();
        apply(connection, tasks, all_changes)
            .await
            .map_err(|setback| name_long_key(setback, longest_key))?;
        connection.finish().await?;
        Ok(written)
    }

    async fn open(&mut self) -> Result<&mut dyn Connection> {
        if self.connection.is_none() {
            let connection =
                self.connection.insert(self.database.connect(IfMissing::Create).await?);
            let new = self.tasks.iter().filter(|task| task.position.is_none());
            for schema in new.map(|task| &task.target.schema).unique().collect_vec() {
                connection.create_positions(schema).await?;
            }
            connection.begin(&self.tasks.iter().map(|task| &task.target).collect_vec()).await?;
        }
        match &mut self.connection {
            Some(connection) => Ok(&mut **connection),
            None => Err(Error::bug("a transaction has no connection")),
        }
    }

    async fn locked(&mut self) -> Result<&mut dyn Connection, Setback> {
        let (tasks, was_locked) = (self.tasks, std::mem::replace(&mut self.is_locked, true));
        let connection = self.open().await?;
        if !was_locked {
            let targets = tasks.iter().map(|task| &task.target).collect_vec();
            connection.lock(&targets).await?;
            let found = Position::read_each(connection, &targets).await?;
            if tasks
                .iter()
                .zip(found)
                .any(|(task, found)| found.ok().as_ref() != Some(&task.position))
            {
                return Err(Setback::Moved);
            }
        }
        Ok(connection)
    }

    /// `None` if the replica is at the table's version already.
    async fn read(&mut self, at: usize) -> Result<Option<Changes>, Setback> {
        let task = &self.tasks[at];
        let cursor = task.position.as_ref().map(|position| &position.cursor);
        match &task.reading.source {
            Source::Table(table) => self.read_events(at, table.events(&task.reading, cursor)).await,
            Source::View(view) => {
                self.read_view(at, view, cursor.filter(|_| !task.reading.must_reload)).await
            }
        }
    }

    /// It reads the state without a lock. If another sync moves that, it moves the position too.
    async fn read_view(
        &mut self,
        at: usize,
        reading: &ViewReading,
        cursor: Option<&Cursor>,
    ) -> Result<Option<Changes>, Setback> {
        let task = &self.tasks[at];
        let Some(step) = reading.step(cursor, &task.reading.to).await? else { return Ok(None) };
        let (layout, table) = (reading.view.state_layout(), state_table(&task.target));
        let mut stored =
            StoredState::open(self.open().await?, table, layout.as_deref().zip(cursor)).await?;
        let is_kept = stored.is_kept();
        let state = if is_kept { State::Kept(&mut stored) } else { State::Rebuilt };
        let ViewEvents { events, state } = match events_of(&reading.view, &step, state).await {
            Ok(found) => found,
            Err(error) => {
                // What looks like damage may be the work of another sync.
                if is_kept {
                    self.locked().await?;
                }
                return Err(error.into());
            }
        };
        if layout.is_some() || cursor.is_none() {
            let staged = stored.stage(state, (layout.as_deref(), &step.described.cursor)).await?;
            self.states.push(staged);
        }
        self.read_events(at, events).await
    }

    async fn read_events(
        &mut self,
        at: usize,
        mut events: BoxStream<'static, Result<FeedEvent>>,
    ) -> Result<Option<Changes>, Setback> {
        let task = &self.tasks[at];
        let mut changes: Option<Changes> = None;
        while let Some(event) = events.try_next().await? {
            match (event, &mut changes) {
                (FeedEvent::Begin(step), None) => changes = Some(self.begin(at, step).await?),
                (FeedEvent::Begin(step), Some(changes)) if !step.is_reload => {
                    changes.next.cursor = step.cursor.clone();
                    changes.step = (changes.step.0 + 1, step);
                }
                (FeedEvent::Begin(_) | FeedEvent::Discard, _) => {
                    return Err(reload_for("its history could not be read to the end").into());
                }
                (FeedEvent::Rows(events), Some(changes)) => match self.take(changes, &events).await
                {
                    // A later step may repair the rows, and a reload goes straight to the last.
                    Err(Setback::Failed(_, error))
                        if changes.step.1.steps_left > 0 && Refusal::of(&error).is_some() =>
                    {
                        return Err(reload_for(&error.to_string()).into());
                    }
                    outcome => outcome
                        .map_err(|setback| name_long_key(setback, changes.longest_key.clone()))?,
                },
                _ => {}
            }
        }
        if let Some(changes) = &changes {
            let connection = self.open().await?;
            let done = match changes.route {
                Route::IntoNewTable => connection.index(&task.target, &changes.next.schema).await,
                _ => connection.flush().await,
            };
            done.map_err(|error| name_long_key(error.into(), changes.longest_key.clone()))?;
        }
        Ok(changes)
    }

    async fn begin(&mut self, at: usize, step: FeedStep) -> Result<Changes, Setback> {
        let (task, schema) = (&self.tasks[at], ReplicaSchema::of(&step)?);
        self.open().await?.check_names(&schema)?;
        let id = task.position.as_ref().map_or_else(Uuid::new_v4, |position| position.id);
        let mut route = Route::Undecided;
        match &task.position {
            None => {
                self.locked().await?.create(&task.target, &schema, id).await?;
                route = Route::IntoNewTable;
            }
            Some(_) if step.is_reload => {
                route = Route::Staged(
                    Staged::create(self.open().await?, &task.target, &schema, at).await?.into(),
                );
            }
            Some(position) => {
                let migration = migration(position, &schema, &step);
                if let Some(reason) = migration.reason_to_reload(task.reading.name_mapping()) {
                    return Err(reload_for(&reason).into());
                }
            }
        }
        let next =
            Position { id, request: task.request.clone(), cursor: step.cursor.clone(), schema };
        Ok(Changes {
            task: at,
            first: step.clone(),
            step: (0, step),
            rows: 0,
            next,
            route,
            longest_key: None,
        })
    }

    async fn take(&mut self, changes: &mut Changes, events: &RecordBatch) -> Result<(), Setback> {
        let (target, schema) = (&self.tasks[changes.task].target, &changes.next.schema);
        let has_removals =
            events.column_by_name("before").is_some_and(|rows| rows.null_count() < rows.len());
        if let Route::Undecided = changes.route {
            changes.route = if !has_removals && self.may_append(changes).await? {
                Route::Appended
            } else {
                Route::Staged(
                    Staged::create(self.open().await?, target, schema, changes.task).await?.into(),
                )
            };
        }
        changes.rows += events.num_rows() as u64;
        let (connection, (number, step)) = (self.open().await?, &changes.step);
        match &mut changes.route {
            Route::Staged(staged) => staged.remove(connection, events, (*number, step)).await?,
            _ if has_removals => Err(Error::bug("a step's removals came after its additions"))?,
            _ => {}
        }
        let Some((_, after)) = events_with("after", events)? else { return Ok(()) };
        let rows = Rows::new(&after, &step.columns, &schema.all(), &schema.key)?;
        rows.check_no_key_is_null()?;
        if let Some((length, row)) = rows.longest_key()?
            && changes.longest_key.as_ref().is_none_or(|(longest, _)| length > *longest)
        {
            changes.longest_key = Some((length, rows.describe(row)));
        }
        match &mut changes.route {
            Route::Staged(staged) => Ok(staged.add(connection, rows, *number).await?),
            _ => Ok(connection.insert(&target.sql(), rows).await?),
        }
    }

    /// Whether a step that only adds rows is all that the transaction does, and nothing meddles.
    async fn may_append(&mut self, changes: &Changes) -> Result<bool, Setback> {
        let [Task { target, position: Some(position), .. }] = self.tasks else { return Ok(false) };
        if changes.step.1.steps_left > 0 || position.schema != changes.next.schema {
            return Ok(false);
        }
        Ok(self.locked().await?.attachments(target).await?.triggers.is_empty())
    }
}

/// All has been read, and the replicas are locked.
async fn apply(
    connection: &mut dyn Connection,
    tasks: &[Task],
    all_changes: Vec<Changes>,
) -> Result<(), Setback> {
    let (mut all_staged, mut to_index) = (Vec::new(), Vec::new());
    for changes in all_changes {
        let (at, schema) = (changes.task, changes.next.schema.clone());
        let prepared = prepare(connection, &tasks[at], changes).await;
        let (staged, needs_index) = prepared.map_err(|error| Setback::Failed(Some(at), error))?;
        all_staged.extend(staged);
        to_index.extend(needs_index.then_some((at, schema)));
    }
    merge(connection, &all_staged).await.map_err(|(task, error)| Setback::Failed(task, error))?;
    for (at, schema) in to_index {
        let indexed = connection.index(&tasks[at].target, &schema).await;
        indexed.map_err(|error| Setback::Failed(Some(at), error))?;
    }
    Ok(())
}

/// Changes the replica's columns. Returns the rows to write, and whether it then needs a new index.
async fn prepare(
    connection: &mut dyn Connection,
    task: &Task,
    changes: Changes,
) -> Result<(Option<Staged>, bool)> {
    let (Some(position), Route::Undecided | Route::Staged(_)) = (&task.position, &changes.route)
    else {
        return Ok((None, false));
    };
    let attachments = connection.attachments(&task.target).await?;
    let migration = migration(position, &changes.next.schema, &changes.first);
    let Route::Staged(mut staged) = changes.route else {
        return connection.migrate(&task.target, &migration).await.map(|()| (None, false));
    };
    staged.attachments = attachments;
    staged.analyze(connection).await?;
    connection.migrate(&task.target, &migration).await?;
    if migration.empties() {
        // Its old rows may have been held back.
        if connection.count(&staged.table).await? > 0 {
            return Err(staged.blame_triggers());
        }
    } else if migration.is_reload() {
        *staged = difference(connection, *staged).await?;
    } else if changes.step.0 > 0 {
        staged.net(connection).await?;
    }
    Ok((Some(*staged), migration.changes_key()))
}

fn migration<'a>(old: &'a Position, new: &'a ReplicaSchema, step: &'a FeedStep) -> Migration<'a> {
    // A view's ids are only the places of its columns.
    let is_same_table = old.cursor.view.is_none()
        && step.cursor.view.is_none()
        && (old.cursor.table_uuid.is_none() || old.cursor.table_uuid == step.cursor.table_uuid);
    Migration::between(&old.schema, new, step, is_same_table)
}

/// The position with a new name of the source or the branch, which is stored even without a step.
fn renamed(task: &Task) -> Option<Position> {
    let mut position = task.position.clone()?;
    position.request.source = task.request.source.clone();
    position.request.branch = task.request.branch.clone();
    Some(position)
}

fn reload_for(reason: &str) -> Error {
    Error::NeedsFullReload(reason.to_owned().into())
}

/// The database names only its index.
fn name_long_key(setback: Setback, longest_key: Option<(i64, String)>) -> Setback {
    match (setback, longest_key) {
        (Setback::Failed(task, error), Some((bytes, key)))
            if Refusal::of(&error) == Some(Refusal::TooLongForIndex) && bytes > SURELY_FITS =>
        {
            let problem = format!(
                "the key {key} has {bytes} bytes, which is too long for an index; {KEY_REMEDY}"
            );
            Setback::Failed(task, Refusal::Other.error(problem))
        }
        (setback, _) => setback,
    }
}
