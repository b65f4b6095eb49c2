//! Where tables are found, and what reading them may use.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{TableResolver, command_session, parse_size, reader_config};
use pyo3::prelude::*;

use crate::engine::{Held, wait};
use crate::errors::invalid;

/// A DataFusion session, and the catalogs that its names lead to.
#[pyclass(frozen, module = "iceberg_changes._native")]
pub struct Session {
    pub ctx: Held<SessionContext>,
    pub resolver: Held<Arc<TableResolver>>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        catalog: Option<String>,
        properties: BTreeMap<String, String>,
        guess_version: bool,
        memory_limit: Option<String>,
        follows: bool,
    ) -> PyResult<Self> {
        wait(py, async {
            let mut resolver = TableResolver::new().with_guess_version(guess_version);
            if let Some(catalog) = catalog {
                resolver = resolver.with_catalog(catalog);
            }
            for (key, value) in &properties {
                resolver = resolver.with_property(key, value)?;
            }
            let limit = memory_limit.as_deref().map(parse_size).transpose();
            let limit = limit.map_err(|problem| invalid(format!("memory_limit: {problem}")))?;
            let config = if follows { reader_config() } else { SessionConfig::new() };
            let ctx = command_session(&resolver, limit, config)?;
            Ok(Session { ctx: Held::new(ctx), resolver: Held::new(Arc::new(resolver)) })
        })
    }
}
