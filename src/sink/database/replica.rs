//! A replica as a [`Sink`]: its schema changes, rows and position are one transaction.
//!
//! Each transaction first locks the replica and checks that its position is still the one that
//! the feed started from, so two processes never apply a step twice.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use iceberg::spec::{Literal, NestedFieldRef};
use uuid::Uuid;

use super::address::{Database, IfMissing};
use super::engine::Engine;
use super::layout::{Column, Layout};
use super::migration::Migration;
use super::position::{Position, Request};
use super::rows::{ColumnValues, Rows};
use super::step_writer::StepWriter;
use super::target::{Target, TargetName, quoted};
use crate::feed::{Cursor, FeedStep};
use crate::model::{Error, Result, SchemaChangeKind, Value, arrow_type};
use crate::sink::destination::{Sink, SinkCursor};

pub(super) struct Replica {
    database: Database,
    name: TargetName,
    request: Request,
    may_adopt: bool,
    /// As last read or written.
    pub position: Option<Position>,
    pub target: Option<Target>,
    session: Option<Session>,
}

struct Session {
    engine: Box<dyn Engine>,
    target: Target,
    transaction: Option<Transaction>,
}

struct Transaction {
    replica_id: Uuid,
    writer: StepWriter,
    needs_index: bool,
    /// Whether later steps of the transaction are known, so that no reader sees this one's rows.
    is_passing: bool,
}

impl Replica {
    pub fn new(database: Database, name: TargetName, request: Request, may_adopt: bool) -> Self {
        Replica { database, name, request, may_adopt, position: None, target: None, session: None }
    }

    async fn disconnect(&mut self) {
        if let Some(session) = self.session.take() {
            session.engine.close().await;
        }
    }
}

fn connected(session: &mut Option<Session>) -> Result<&mut Session> {
    session.as_mut().ok_or_else(|| Error::bug("a replica was not asked for its cursor"))
}

#[async_trait]
impl Sink for Replica {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        self.disconnect().await;
        let mut engine = self.database.connect(IfMissing::Create).await?;
        let target = engine.resolve(&self.name).await?;
        self.position = Position::read(engine.as_mut(), &target).await?;
        if let Some(Position { request, .. }) = &self.position
            && request.source != self.request.source
            && !self.may_adopt
        {
            return Err(Error::invalid(format!(
                "`{target}` is the replica of {}, not of {}; sync into another name, \
                 or pass --adopt if the table has moved",
                request.source, self.request.source
            )));
        }
        self.target = Some(target.clone());
        self.session = Some(Session { engine, target, transaction: None });
        Ok(self.position.as_ref().map(|position| position.cursor.clone()).into())
    }

    /// Stores a new name of the source or the branch, even if no step follows.
    async fn start(&mut self, _schema: &SchemaRef) -> Result<()> {
        let Some(stored) = &self.position else { return Ok(()) };
        let mut renamed = stored.clone();
        renamed.request.source = self.request.source.clone();
        renamed.request.branch = self.request.branch.clone();
        if renamed != *stored {
            let session = connected(&mut self.session)?;
            session.lock(Some(stored)).await?;
            renamed.write(session.engine.as_mut(), &session.target).await?;
            session.engine.commit().await?;
            self.position = Some(renamed);
        }
        Ok(())
    }

    async fn begin(&mut self, step: &FeedStep) -> Result<()> {
        // A step that was discarded comes again at once.
        if let (None, Some(target)) = (&self.session, &self.target) {
            let engine = self.database.connect(IfMissing::Create).await?;
            self.session = Some(Session { engine, target: target.clone(), transaction: None });
        }
        connected(&mut self.session)?.begin(step, self.position.as_ref()).await
    }

    async fn write(&mut self, events: &RecordBatch) -> Result<()> {
        let Session { engine, transaction, .. } = connected(&mut self.session)?;
        let open = transaction.as_mut().ok_or_else(|| Error::bug("rows came outside a step"))?;
        let outcome = open.writer.write(engine.as_mut(), events).await;
        outcome.map_err(|error| open.unless_passing(error))
    }

    /// [`Session::lock`] has compared the whole position, of which `expected` is a part.
    async fn commit(&mut self, _expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        let session = connected(&mut self.session)?;
        let Transaction { replica_id: id, writer, .. } = session.finish_step().await?;
        let (request, layout) = (self.request.clone(), writer.layout);
        let position = Position { id, request, cursor: next.clone(), layout };
        position.write(session.engine.as_mut(), &session.target).await?;
        session.engine.commit().await?;
        self.position = Some(position);
        Ok(())
    }

    /// A new connection is in a known state, whatever the old one was in the middle of.
    async fn abort(&mut self) -> Result<()> {
        self.disconnect().await;
        Ok(())
    }

    async fn close(&mut self, _is_complete: bool) -> Result<()> {
        self.disconnect().await;
        Ok(())
    }
}

impl Transaction {
    /// A later step may repair what the database refuses, and a reload goes straight to the last.
    fn unless_passing(&self, error: Error) -> Error {
        match error {
            Error::Destination(detail) if self.is_passing => Error::NeedsFullReload(detail),
            error => error,
        }
    }
}

impl Session {
    async fn lock(&mut self, expected: Option<&Position>) -> Result<()> {
        self.engine.begin_writing(&self.target, expected.is_none()).await?;
        if Position::read(self.engine.as_mut(), &self.target).await?.as_ref() != expected {
            return Err(Error::unavailable(format!(
                "another process has moved or dropped `{}`",
                self.target
            )));
        }
        Ok(())
    }

    async fn begin(&mut self, step: &FeedStep, position: Option<&Position>) -> Result<()> {
        let layout = Layout::of(step)?;
        self.engine.check_names(&layout)?;
        let mut open = if self.transaction.is_some() {
            let open = self.finish_step().await?;
            if open.writer.layout == layout && step.schema_changes.is_empty() && !step.is_reload {
                open
            } else {
                // Only a feed that was read again can get here, and starting over is simpler.
                return Err(Error::unavailable("the table changed within a transaction"));
            }
        } else {
            self.lock(position).await?;
            match position {
                Some(position) => self.migrate(position, layout, step).await?,
                None => self.create(layout, step).await?,
            }
        };
        open.is_passing = step.steps_left > 0;
        self.transaction = Some(open);
        Ok(())
    }

    async fn create(&mut self, layout: Layout, step: &FeedStep) -> Result<Transaction> {
        let replica_id = Uuid::new_v4();
        self.engine.create(&self.target, &layout, replica_id).await?;
        let writer = StepWriter::new(&self.target, layout, step.columns.clone());
        Ok(Transaction { replica_id, writer, needs_index: true, is_passing: false })
    }

    async fn migrate(
        &mut self,
        old: &Position,
        new: Layout,
        step: &FeedStep,
    ) -> Result<Transaction> {
        let is_same_table =
            old.cursor.table_uuid.is_none() || old.cursor.table_uuid == step.cursor.table_uuid;
        let migration = Migration::between(&old.layout, &new, is_same_table);
        let mut writer = StepWriter::new(&self.target, new.clone(), step.columns.clone());
        if step.is_reload && migration.can_keep_rows() {
            self.engine.migrate(&self.target, &migration).await?;
            writer.remove_all(self.engine.as_mut()).await?;
        } else if step.is_reload {
            // After TRUNCATE, a reader with an older snapshot would find the table empty.
            self.engine.execute(&format!("DELETE FROM {}", self.target.sql())).await?;
            self.engine.migrate(&self.target, &migration).await?;
        } else {
            let defaults = defaults_to_fill(&migration, step)
                .map_err(|reason| Error::NeedsFullReload(reason.into()))?;
            self.engine.migrate(&self.target, &migration).await?;
            for default in defaults {
                self.fill(default).await?;
            }
        }
        Ok(Transaction {
            replica_id: old.id,
            writer,
            needs_index: migration.changes_key(),
            is_passing: false,
        })
    }

    /// Sets a column to one value in every row.
    async fn fill(&mut self, default: ColumnValues) -> Result<()> {
        let (name, rows) = (quoted(&default.column.name), Rows::of_one_column(default));
        let columns = rows.column_list();
        let staged = self.engine.create_staging("_iceberg_changes_default", &columns, &[]).await?;
        self.engine.insert(&staged, &rows).await?;
        let table = self.target.sql();
        let update = format!("UPDATE {table} SET {name} = (SELECT d.{name} FROM {staged} d)");
        self.engine.execute(&update).await.map(drop)
    }

    async fn finish_step(&mut self) -> Result<Transaction> {
        let open = self.transaction.take();
        let mut open = open.ok_or_else(|| Error::bug("a step did not begin"))?;
        let outcome = open.writer.finish_step(self.engine.as_mut()).await;
        outcome.map_err(|error| open.unless_passing(error))?;
        if std::mem::take(&mut open.needs_index) {
            self.engine.index(&self.target, &open.writer.layout).await?;
        }
        Ok(open)
    }
}

/// The values of the new columns in older rows, or else why those rows must be loaded again.
fn defaults_to_fill(migration: &Migration, step: &FeedStep) -> Result<Vec<ColumnValues>, String> {
    if let Some(reason) = migration.reason_to_reload() {
        return Err(reason);
    }
    let mut changes = step.schema_changes.iter();
    if let Some(change) = changes.find(|change| change.kind == SchemaChangeKind::DefaultChanged) {
        return Err(change.to_string());
    }
    let mut defaults = Vec::new();
    for column in &migration.added {
        let field = step.columns.iter().find(|field| field.id == column.field_id);
        if let Some(field) = field.filter(|field| field.initial_default.is_some()) {
            // Without a key, the value is part of each row's hash.
            let default = primitive_default(column, field).filter(|_| migration.new.has_key());
            defaults.push(default.ok_or(format!("`{}` was added with a default", column.name))?);
        }
    }
    Ok(defaults)
}

fn primitive_default(column: &Column, field: &NestedFieldRef) -> Option<ColumnValues> {
    let Some(Literal::Primitive(literal)) = &field.initial_default else { return None };
    let value = Value::from_literal(literal)?.to_scalar(&arrow_type(&field.field_type))?;
    Some(ColumnValues::new(column, value.to_array().ok()?))
}
