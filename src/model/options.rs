//! What a caller can ask of a feed, besides its window.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::change_type::choose;
use super::{Dialect, Error, Policy, Result};

/// The typed form of the options of `changes()` and `change_events()`.
///
/// ```
/// use datafusion_iceberg_changes::ChangesOptions;
///
/// let options = ChangesOptions::new().with_key(["id"]).with_filter("country = 'SE'");
/// assert_eq!(options.to_string(), "key => 'id', filter => 'country = ''SE'''");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangesOptions {
    /// Columns that pair a step's delete and insert into an update.
    pub key: Option<Vec<String>>,
    /// Pair by `key`, else the table's identifier fields, else v3 row ids.
    /// Unset, rows are paired when there is a `key`, and events whenever they can be.
    pub updates: Option<bool>,
    /// One step from `from` to `to`.
    pub net: bool,
    /// The only columns to watch and output.
    pub columns: Option<Vec<String>>,
    /// A SQL predicate: the only rows to watch.
    pub filter: Option<String>,
    /// How equality deletes come out.
    pub deletes: Deletes,
    /// The names of the change columns and labels.
    pub dialect: Dialect,
    /// Rows as `changes()` gives them, or events as `change_events()` does.
    pub shape: Shape,
    /// What makes one step.
    #[serde(default)]
    pub steps: Steps,
    /// Whether commits that are labelled as compactions are read.
    #[serde(default)]
    pub compactions: Compactions,
    /// A `WHERE` on the feed is plain SQL, and drops the deletes that it cannot judge.
    #[serde(default)]
    pub plain_sql: bool,
    /// What an engine's access hook lets the reader see.
    #[serde(skip)]
    pub(crate) policy: Option<Arc<Policy>>,
}

impl ChangesOptions {
    /// The defaults: every row and column, commit by commit, unpaired.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`key`](Self::key).
    pub fn with_key(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.key = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Sets [`updates`](Self::updates).
    pub fn with_updates(mut self, updates: bool) -> Self {
        self.updates = Some(updates);
        self
    }

    /// Sets [`net`](Self::net).
    pub fn with_net(mut self, net: bool) -> Self {
        self.net = net;
        self
    }

    /// Sets [`columns`](Self::columns).
    pub fn with_columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Sets [`filter`](Self::filter).
    pub fn with_filter(mut self, predicate: impl Into<String>) -> Self {
        self.filter = Some(predicate.into());
        self
    }

    /// Sets [`deletes`](Self::deletes).
    pub fn with_deletes(mut self, deletes: Deletes) -> Self {
        self.deletes = deletes;
        self
    }

    /// Sets [`dialect`](Self::dialect).
    pub fn with_dialect(mut self, dialect: Dialect) -> Self {
        self.dialect = dialect;
        self
    }

    /// Sets [`shape`](Self::shape).
    pub fn with_shape(mut self, shape: Shape) -> Self {
        self.shape = shape;
        self
    }

    /// Sets [`steps`](Self::steps).
    pub fn with_steps(mut self, steps: Steps) -> Self {
        self.steps = steps;
        self
    }

    /// Sets [`compactions`](Self::compactions).
    pub fn with_compactions(mut self, compactions: Compactions) -> Self {
        self.compactions = compactions;
        self
    }

    /// Sets [`plain_sql`](Self::plain_sql).
    pub fn with_plain_sql(mut self, plain_sql: bool) -> Self {
        self.plain_sql = plain_sql;
        self
    }

    /// Splits a list as SQL's `key` and `columns` take it. Double quotes or backticks
    /// enclose a name that holds a comma.
    ///
    /// ```
    /// use datafusion_iceberg_changes::ChangesOptions;
    ///
    /// assert_eq!(ChangesOptions::split_names(r#"id, Order Total, "a,b""#)?, ["id", "Order Total", "a,b"]);
    /// # Ok::<(), datafusion_iceberg_changes::Error>(())
    /// ```
    pub fn split_names(list: &str) -> Result<Vec<String>> {
        let malformed = || Error::invalid(format!("'{list}' is not a list of names like 'a, b'"));
        let mut names = Vec::new();
        let mut rest = list.trim().chars().peekable();
        while rest.peek().is_some() {
            let mut name = String::new();
            let quote = rest.next_if(|c| matches!(c, '"' | '`'));
            if let Some(quote) = quote {
                loop {
                    let character = rest.next().ok_or_else(malformed)?;
                    if character == quote && rest.next_if_eq(&quote).is_none() {
                        break;
                    }
                    name.push(character);
                }
            }
            let bare: String = rest.by_ref().take_while(|c| *c != ',').collect();
            if quote.is_some() != bare.trim().is_empty() {
                return Err(malformed());
            }
            names.push(name + bare.trim());
            while rest.next_if(|c| c.is_whitespace()).is_some() {}
        }
        Ok(names)
    }
}

/// The options that are set, as SQL arguments.
impl fmt::Display for ChangesOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |name: &str, value: &str| format!("{name} => '{}'", value.replace('\'', "''"));
        let quoted = |name: &String| {
            let plain = name.chars().all(|c| c.is_alphanumeric() || c == '_');
            if plain { name.clone() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
        };
        let list =
            |name: &str, names: &Vec<String>| text(name, &names.iter().map(quoted).join(", "));
        let set = [
            self.key.as_ref().map(|key| list("key", key)),
            self.updates.map(|updates| format!("updates => {updates}")),
            self.net.then(|| "net => true".to_owned()),
            self.columns.as_ref().map(|columns| list("columns", columns)),
            self.filter.as_ref().map(|filter| text("filter", filter)),
            (self.deletes == Deletes::Keys).then(|| text("deletes", "keys")),
            (self.dialect == Dialect::Spark).then(|| text("dialect", "spark")),
            (self.steps == Steps::Snapshots).then(|| text("steps", "snapshots")),
            (self.compactions == Compactions::Trust).then(|| text("compactions", "trust")),
            self.plain_sql.then(|| "plain_sql => true".to_owned()),
        ];
        write!(f, "{}", set.into_iter().flatten().format(", "))
    }
}

/// How equality deletes come out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Deletes {
    /// Resolved against the base snapshot into whole rows.
    #[default]
    Rows,
    /// As their keys, with the other columns blank and `_delete_key` naming the key.
    Keys,
}

impl FromStr for Deletes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("`deletes` value", text, [("rows", Self::Rows), ("keys", Self::Keys)])
    }
}

/// What makes one step of a feed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Steps {
    /// A commit, which may hold several snapshots. Every step ends in a state that readers saw.
    #[default]
    Commits,
    /// A snapshot, even inside a transaction.
    Snapshots,
}

impl FromStr for Steps {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("`steps` value", text, [("commits", Self::Commits), ("snapshots", Self::Snapshots)])
    }
}

/// What a feed does with a commit that is labelled `replace`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compactions {
    /// Reads it like any rewrite.
    #[default]
    Read,
    /// Takes it to change no row, unless its row counts disagree.
    Trust,
}

impl FromStr for Compactions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("`compactions` value", text, [("read", Self::Read), ("trust", Self::Trust)])
    }
}

/// The layout of a feed's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    /// The table's columns, then the change columns.
    #[default]
    Rows,
    /// `op`, `before`, `after`, `snapshot`, `ts` and `ordinal`.
    Events,
}
