//! The rows and columns of a table that a reader may see.

use std::fmt;
use std::sync::Arc;

use datafusion::error::DataFusionError;
use datafusion::logical_expr::Expr;
use iceberg::spec::Schema;
use itertools::Itertools;

use super::error::{Error, Result};

/// It holds fields by id, so that no renaming brings a hidden one into view.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Policy {
    /// Conjuncts on the table's columns.
    pub rows: Vec<Expr>,
    /// The dotted name and id of each field in the columns that `rows` read.
    reads: Vec<(String, i32)>,
    /// The visible top-level columns, unless all are.
    columns: Option<Vec<i32>>,
}

impl Policy {
    /// `rows` and `columns` use the names of `schema`. A visible column that it lacks is passed over.
    pub fn new(schema: &Schema, rows: Vec<Expr>, columns: Option<&[String]>) -> Self {
        let top = schema.as_struct();
        let read = rows.iter().flat_map(Expr::column_refs).map(|column| &column.name).collect_vec();
        let is_read = |name: &str| {
            let mut rests = read.iter().filter_map(|column| name.strip_prefix(*column));
            rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let names = schema.field_id_to_name_map().iter().filter(|(_, name)| is_read(name));
        let reads = names.map(|(id, name)| (name.clone(), *id)).sorted().collect();
        let id_of = |name: &String| top.field_by_name(name).map(|field| field.id);
        Self { rows, reads, columns: columns.map(|names| names.iter().filter_map(id_of).collect()) }
    }

    pub fn hides_columns(&self) -> bool {
        self.columns.is_some()
    }

    /// The ids of the fields that decide which rows are visible.
    pub fn fields_read(&self) -> Vec<i32> {
        self.reads.iter().map(|(_, id)| *id).collect()
    }

    /// What the reader may know of `schema`, in which the names that it reads must keep their meaning.
    pub fn visible_in(&self, schema: &Schema) -> Result<Schema> {
        if self.reads.iter().any(|(name, id)| schema.name_by_field_id(*id) != Some(name)) {
            return Err(Error::invalid("the table's columns have changed; run the query again"));
        }
        let fields = schema.as_struct().fields().iter();
        let fields = fields.filter(|f| self.columns.as_ref().is_none_or(|ids| ids.contains(&f.id)));
        let visible =
            Schema::builder().with_schema_id(schema.schema_id()).with_fields(fields.cloned());
        let broken = |error: iceberg::Error| Error::bug(error.to_string()).concealed();
        let keyless = visible.build().map_err(broken)?;
        if keyless.as_struct().fields().is_empty() {
            return Err(Error::invalid("none of the table's columns may be read"));
        }
        // Part of a key is no key.
        if schema.identifier_field_ids().any(|id| keyless.field_by_id(id).is_none()) {
            return Ok(keyless);
        }
        let keyed = keyless.into_builder().with_identifier_field_ids(schema.identifier_field_ids());
        keyed.build().map_err(broken)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Policy")
    }
}

impl Error {
    /// An error of the same kind, for a reader under a policy. The message may hold a hidden value,
    /// a column's name, a count, or a file's name with its partition, so it goes to the log alone.
    pub(crate) fn concealed(self) -> Self {
        tracing::warn!("a read under an access policy failed: {self}");
        let detail = |problem: &str| {
            format!(
                "{problem}; access to the table is restricted, so the cause is in the engine's log"
            )
        };
        match self {
            Error::InvalidRequest(_) => Error::invalid(detail("the read was refused")),
            Error::NeedsFullReload(_) => Error::NeedsFullReload(detail("needs full reload").into()),
            Error::SchemaChanged { schema_id, .. } => {
                Error::schema_changed(detail("the schema changed"), schema_id, &[])
            }
            Error::Unavailable(_) => Error::unavailable(detail("a store or catalog failed")),
            Error::Damaged(_) => Error::Damaged(detail("a file is damaged").into()),
            Error::Unsupported(_) => Error::unsupported(detail("the table cannot be read")),
            Error::Destination(_) => Error::destination(detail("the output failed")),
            Error::Engine(cause) => Error::Engine(Arc::new(match cause.find_root() {
                DataFusionError::ResourcesExhausted(_) => {
                    DataFusionError::ResourcesExhausted(detail("the read lacks memory or disk"))
                }
                _ => DataFusionError::Execution(detail("the read or one of its filters failed")),
            })),
        }
    }

    /// [Concealed](Self::concealed) if the reader `is_restricted`.
    pub(crate) fn concealed_if(self, is_restricted: bool) -> Self {
        if is_restricted { self.concealed() } else { self }
    }
}
