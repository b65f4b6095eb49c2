//! The formats, and how they are shown.

use std::fmt;
use std::str::FromStr;

use crate::model::{Error, Result, one_of};

/// How a [`BatchWriter`](crate::BatchWriter) encodes rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputFormat {
    /// Aligned columns.
    Table,
    /// One JSON object per line.
    Jsonl,
    /// With a header; nested values as JSON.
    Csv,
    /// An Arrow IPC stream.
    Arrow,
    /// One Parquet file.
    Parquet,
    /// A spreadsheet, for people. It needs the feature `command`.
    Xlsx,
    /// Events, each as a line for its old row and one for its new row.
    Diff,
    /// Events in Debezium's JSON envelope, one on each line.
    Debezium,
    /// The same after the message's key and a tab, with a tombstone after each delete.
    DebeziumKeyed,
}

impl OutputFormat {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Table,
        Self::Jsonl,
        Self::Csv,
        Self::Arrow,
        Self::Parquet,
        Self::Xlsx,
        Self::Diff,
        Self::Debezium,
        Self::DebeziumKeyed,
    ];

    /// The name that it is parsed from.
    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Jsonl => "jsonl",
            Self::Csv => "csv",
            Self::Arrow => "arrow",
            Self::Parquet => "parquet",
            Self::Xlsx => "xlsx",
            Self::Diff => "diff",
            Self::Debezium => "debezium",
            Self::DebeziumKeyed => "debezium-keyed",
        }
    }

    /// Whether it takes only events, and must be told of [each step](crate::BatchWriter::begin_step).
    pub fn is_debezium(self) -> bool {
        matches!(self, Self::Debezium | Self::DebeziumKeyed)
    }

    /// Whether it is unfit for a terminal.
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Arrow | Self::Parquet | Self::Xlsx)
    }

    /// Whether all its rows have the schema that it starts with.
    pub fn has_fixed_schema(self) -> bool {
        matches!(self, Self::Csv | Self::Arrow | Self::Parquet | Self::Xlsx)
    }

    /// Whether no row can be read before the output is finished.
    pub fn is_readable_only_at_end(self) -> bool {
        matches!(self, Self::Parquet | Self::Xlsx)
    }
}

impl fmt::Display for OutputFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for OutputFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_lowercase();
        if matches!(name.as_str(), "json" | "ndjson") {
            return Ok(Self::Jsonl);
        }
        Self::ALL.iter().copied().find(|format| format.name() == name).ok_or_else(|| {
            let valid = one_of(text, Self::ALL.iter().map(|format| format.name()));
            Error::invalid(format!("there is no format `{text}`; {valid}"))
        })
    }
}

/// How text is shown. The default suits a file or a pipe.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OutputStyle {
    /// Whether control characters are escaped in `jsonl` and `csv` too.
    pub on_terminal: bool,
    /// Whether `diff` is red and green.
    pub coloured: bool,
}
