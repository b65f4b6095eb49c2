//! A database that holds replicas, by its URL.

use std::fmt;
use std::sync::Arc;

use super::engine::Engine;
use super::position::Position;
use crate::catalog::Address;
use crate::feed::Cursor;
use crate::model::{Error, Result};
use crate::storage::Properties;

/// A PostgreSQL or SQLite database. Give clones of one value to all the syncs into it.
#[derive(Clone)]
pub struct Database {
    address: Arc<Address>,
    /// Held by the replica that is writing to SQLite.
    #[cfg(feature = "sqlite")]
    turns: Arc<tokio::sync::Mutex<()>>,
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
            .map_err(|problem| Error::invalid(problem.replace("`uri`", "the destination")))?;
        if let Address::Sqlite(options) = &address
            && matches!(options.get_filename().to_str(), Some("" | ":memory:"))
        {
            return Err(Error::invalid(
                "a SQLite destination needs a file, as in sqlite:///replica.db",
            ));
        }
        Ok(Database {
            address: Arc::new(address),
            #[cfg(feature = "sqlite")]
            turns: Arc::default(),
        })
    }

    /// The replicas that it holds, in every schema that the user may read.
    pub async fn replicas(&self) -> Result<Vec<ReplicaStatus>> {
        let mut engine = self.connect(IfMissing::Fail).await?;
        let found = Position::read_all(engine.as_mut()).await;
        engine.close().await;
        let statuses = found?.into_iter().map(|(target, position)| ReplicaStatus {
            target: target.to_string(),
            source: position.request.source,
            branch: position.request.branch,
            cursor: position.cursor,
        });
        Ok(statuses.collect())
    }

    /// Whether it takes two names of tables for one.
    pub fn is_same_name(&self, one: &str, other: &str) -> bool {
        match *self.address {
            Address::Sqlite(_) => one.eq_ignore_ascii_case(other),
            Address::Postgres(_) => one == other,
        }
    }

    #[cfg_attr(not(feature = "sqlite"), allow(unused_variables))]
    pub(super) async fn connect(&self, if_missing: IfMissing) -> Result<Box<dyn Engine>> {
        match &*self.address {
            #[cfg(feature = "postgres")]
            Address::Postgres(options) => {
                Ok(Box::new(super::postgres::Postgres::connect(options).await?))
            }
            #[cfg(feature = "sqlite")]
            Address::Sqlite(options) => {
                let (turns, may_create) = (self.turns.clone(), if_missing == IfMissing::Create);
                Ok(Box::new(super::sqlite::Sqlite::connect(options, turns, may_create).await?))
            }
            #[cfg(not(all(feature = "postgres", feature = "sqlite")))]
            _ => Err(Error::unsupported("that database needs the feature `postgres` or `sqlite`")),
        }
    }
}

/// Its URL may hold a password.
impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").finish_non_exhaustive()
    }
}
