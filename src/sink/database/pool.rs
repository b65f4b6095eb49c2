//! A database that holds replicas, and the connections and memory that its syncs share.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::prelude::SessionContext;
use futures::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connection::Connection;
use super::position::Position;
use super::replica::POSITIONS;
use crate::driver::Address;
use crate::feed::Cursor;
use crate::model::{Error, Result};
use crate::storage::Properties;

const DEFAULT_CONNECTIONS: usize = 8;
/// What a transaction needs of the memory limit, with the buffers that the pool does not count.
const TRANSACTION_BYTES: usize = 64 << 20;
/// The whole, of which each transaction takes its share.
const ALL_TURNS: u32 = 1 << 20;

/// A PostgreSQL or SQLite database. Give clones of one value to all the syncs into it, so that they
/// share its connections, and no more of them read at once than the memory limit has room for.
#[derive(Clone)]
pub struct Database {
    address: Arc<Address>,
    pool: Arc<Pool>,
}

struct Pool {
    size: usize,
    free: Arc<Semaphore>,
    idle: Mutex<Vec<Box<dyn Connection>>>,
    turns: Arc<Semaphore>,
    /// Held by the one connection beyond `size`, which asks who holds a lock.
    lookout: Arc<tokio::sync::Mutex<()>>,
}

/// Where one replica of a [`Database`] stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The replica's name.
    pub target: String,
    /// The [full name](crate::TableSource::full_name) of its table.
    pub source: String,
    /// The name that it was last synced to, which may be a branch. `None` is `main`.
    pub branch: Option<String>,
    /// The state of the table that it equals.
    pub cursor: Cursor,
}

/// What opening a SQLite file that does not exist does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfMissing {
    Create,
    Fail,
}

/// A connection of the pool. Unless it is given back, it is closed, whatever it was in the middle of.
pub(super) struct Lease {
    connection: Box<dyn Connection>,
    pool: Arc<Pool>,
    _place: OwnedSemaphorePermit,
}

impl Database {
    /// Reads a URL such as `postgresql://app@db/shop` or `sqlite:///replica.db`. It connects to
    /// nothing yet, and no error quotes the URL.
    pub fn new(url: &str) -> Result<Self> {
        let scheme = url.trim_start_matches("jdbc:").split([':', '+']).next();
        if !url.contains(':') || !matches!(scheme, Some("sqlite" | "postgresql" | "postgres")) {
            return Err(Error::invalid(
                "a destination is a URL like postgresql://USER@HOST/DATABASE or sqlite:///FILE",
            ));
        }
        let address = Address::parse(url, &Properties::default())
            .map_err(|problem| Error::invalid(format!("the destination is unusable: {problem}")))?;
        if let Address::Sqlite(file) = &address
            && matches!(file.path.to_str(), Some("" | ":memory:"))
        {
            return Err(Error::invalid(
                "a SQLite destination needs a file, as in sqlite:///replica.db",
            ));
        }
        Ok(Database { pool: Pool::new(&address, DEFAULT_CONNECTIONS), address: Arc::new(address) })
    }

    /// Writes by up to `count` connections, in place of 8. SQLite has one writer whatever it is.
    /// The result shares nothing with earlier clones.
    pub fn with_connections(mut self, count: usize) -> Self {
        self.pool = Pool::new(&self.address, count.clamp(1, ALL_TURNS as usize));
        self
    }

    /// The replicas that it holds. A schema whose positions the user may not read is a warning,
    /// or an error if there is no other.
    pub async fn replicas(&self) -> Result<Vec<ReplicaStatus>> {
        let found = self.readable_replicas().await;
        self.close_idle().await;
        let (replicas, forbidden) = found?;
        if !forbidden.is_empty() {
            let problem = format!(
                "this user may not read the positions in {}; grant it USAGE on the schema, \
                 and SELECT on that table",
                forbidden.iter().map(|schema| format!("{schema}.{POSITIONS}")).join(" and ")
            );
            if replicas.is_empty() {
                return Err(Error::destination(problem));
            }
            tracing::warn!("{}", crate::model::printable(&problem));
        }
        Ok(replicas)
    }

    /// With the schemas whose positions cannot be read.
    pub(super) async fn readable_replicas(&self) -> Result<(Vec<ReplicaStatus>, Vec<String>)> {
        let mut connection = self.connect(IfMissing::Fail).await?;
        let (mut replicas, mut forbidden) = (Vec::new(), Vec::new());
        for (schema, may_read) in connection.schemas_with_positions().await? {
            if !may_read {
                forbidden.push(schema);
                continue;
            }
            let found = Position::read_all(&mut *connection, &schema).await?;
            replicas.extend(found.into_iter().map(|(target, position)| ReplicaStatus {
                target: target.to_string(),
                source: position.request.source,
                branch: position.request.branch,
                cursor: position.cursor,
            }));
        }
        connection.give_back();
        Ok((replicas, forbidden))
    }

    /// Whether it takes two names of tables for one.
    pub fn is_same_name(&self, one: &str, other: &str) -> bool {
        self.folded(one) == self.folded(other)
    }

    /// A table's name in the form in which the database compares it.
    pub(super) fn folded(&self, name: &str) -> String {
        match *self.address {
            Address::Sqlite(_) => name.to_ascii_lowercase(),
            Address::Postgres(_) => name.to_owned(),
        }
    }

    pub(super) fn is_clone_of(&self, other: &Database) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }

    /// Waits for room to read rows in `ctx`. Take it before a connection.
    pub(super) async fn turn(&self, ctx: &SessionContext) -> Result<OwnedSemaphorePermit> {
        let affordable = match ctx.runtime_env().memory_pool.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes / TRANSACTION_BYTES,
            MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
        };
        let share = ALL_TURNS / affordable.clamp(1, self.pool.size) as u32;
        self.pool.turns.clone().acquire_many_owned(share).await.map_err(closed)
    }

    pub(super) async fn connect(&self, if_missing: IfMissing) -> Result<Lease> {
        let place = self.pool.free.clone().acquire_owned().await.map_err(closed)?;
        let idle = std::iter::from_fn(|| self.pool.idle.lock().pop()).find(|idle| idle.is_usable());
        let connection = match idle {
            Some(idle) => idle,
            None => self.open(if_missing).await?,
        };
        Ok(Lease { connection, pool: self.pool.clone(), _place: place })
    }

    #[cfg_attr(not(feature = "sqlite"), allow(unused_variables))]
    async fn open(&self, if_missing: IfMissing) -> Result<Box<dyn Connection>> {
        match &*self.address {
            #[cfg(feature = "postgres")]
            Address::Postgres(server) => {
                let lookout = self.pool.lookout.clone();
                Ok(Box::new(super::postgres::Postgres::connect(server, lookout).await?))
            }
            #[cfg(feature = "sqlite")]
            Address::Sqlite(file) => {
                let may_create = if_missing == IfMissing::Create;
                Ok(Box::new(super::sqlite::Sqlite::connect(file, may_create).await?))
            }
            #[cfg(not(all(feature = "postgres", feature = "sqlite")))]
            _ => Err(Error::unsupported("that database needs the feature `postgres` or `sqlite`")),
        }
    }

    /// A call that ends leaves no connection open.
    pub(super) async fn close_idle(&self) {
        let idle = std::mem::take(&mut *self.pool.idle.lock());
        join_all(idle.into_iter().map(Connection::close)).await;
    }
}

fn closed(_: tokio::sync::AcquireError) -> Error {
    Error::bug("a pool was closed")
}

impl Pool {
    fn new(address: &Address, size: usize) -> Arc<Self> {
        let writers = if matches!(address, Address::Sqlite(_)) { 1 } else { size };
        Arc::new(Pool {
            size,
            free: Semaphore::new(writers).into(),
            idle: Mutex::default(),
            turns: Semaphore::new(ALL_TURNS as usize).into(),
            lookout: Arc::default(),
        })
    }
}

impl Lease {
    /// It is in no transaction.
    pub fn give_back(self) {
        self.pool.idle.lock().push(self.connection);
    }

    /// Gives it back if it `has_committed`, and else ends whatever it is doing.
    pub async fn release(self, has_committed: bool) {
        if has_committed { self.give_back() } else { self.connection.close().await }
    }
}

impl Deref for Lease {
    type Target = dyn Connection;

    fn deref(&self) -> &Self::Target {
        self.connection.as_ref()
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.connection.as_mut()
    }
}

/// Its URL may hold a password.
impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").finish_non_exhaustive()
    }
}
