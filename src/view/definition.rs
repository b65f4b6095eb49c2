//! What a view needs of the session's SQL, which is of a later folder.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, TableScan};

use crate::catalog::TableSource;
use crate::model::{Error, Result};
use crate::request::BoundFeed;
use crate::table::LoadedTable;

#[async_trait]
pub(crate) trait Definition: Send + Sync {
    /// Equal for two views only if they are one query.
    fn text(&self) -> String;

    /// The query as of now, and a session like `state` that can run it.
    async fn plan(&self, state: &SessionState) -> Result<(LogicalPlan, SessionState)>;

    /// For each of `scans`, its table as `state` may read it now, or `None` if its rows are constant.
    async fn open(
        &self,
        scans: &[TableScan],
        state: &SessionState,
    ) -> Result<Vec<Option<ScannedTable>>>;
}

pub(crate) struct ScannedTable {
    /// The parts of its name.
    pub name: Vec<String>,
    /// All of its rows, in the columns that the query was planned with.
    pub feed: Arc<BoundFeed>,
    pub loaded: LoadedTable,
}

pub(crate) fn source_of(definition: impl Definition + 'static) -> TableSource {
    TableSource::of_view(Arc::new(Arc::new(definition) as Arc<dyn Definition>))
}

pub(crate) fn definition_of(source: &TableSource) -> Result<&Arc<dyn Definition>> {
    source.view_definition().ok_or_else(|| Error::bug("a table was taken for a view"))
}
