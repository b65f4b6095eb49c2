//! Scans whose names say what they read.
//!
//! DataFusion compares scans by name and not by provider, and would otherwise answer two calls of
//! one function in a query with the same rows.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use itertools::Itertools;

use super::origin::Origin;
use crate::model::printable;
use crate::request::unqualified;

/// A scan of `provider`, which must have no logical plan of its own, in the place of the scan `like`.
pub(super) fn named_scan(
    name: &str,
    origin: &Origin,
    provider: impl TableProvider,
    like: Option<&TableScan>,
) -> Result<LogicalPlan> {
    let parameters = origin.parameters.as_ref();
    let suffix = parameters.map_or("", |parameters| &parameters.name);
    let name = TableReference::bare(printable(&format!("{name}{suffix}")));
    let (projection, filters, fetch) = match like {
        Some(scan) => {
            let filters = scan.filters.iter().cloned().map(unqualified).try_collect()?;
            (scan.projection.clone(), filters, scan.fetch)
        }
        None => {
            (None, parameters.map(|parameters| parameters.filter()).into_iter().collect(), None)
        }
    };
    let source = provider_as_source(Arc::new(provider));
    TableScan::try_new(name, source, projection, filters, fetch).map(LogicalPlan::TableScan)
}
