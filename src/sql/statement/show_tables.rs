//! `SHOW TABLES`. DataFusion's own cannot wait for a catalog's list, and would load every table.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ShowStatementOptions};
use itertools::Itertools;

use crate::model::{Error, Result};
use crate::sql::resolve::{LocalFirst, granted_among, namespaces_of, tables_of};

/// The parts of the name after `IN`, if `statement` is `SHOW TABLES [IN name]`.
pub(crate) fn tables_to_show(statement: &Statement) -> Option<Vec<String>> {
    let Statement::Statement(statement) = statement else { return None };
    let ast::Statement::ShowTables { show_options, .. } = &**statement else { return None };
    let ShowStatementOptions {
        show_in, starts_with: None, limit: None, filter_position: None, ..
    } = show_options
    else {
        return None;
    };
    let parts = show_in.iter().flat_map(|place| &place.parent_name).flat_map(|name| &name.0);
    let folded = |part: &ast::Ident| match part.quote_style {
        Some(_) => part.value.clone(),
        None => part.value.to_lowercase(),
    };
    parts.map(|part| part.as_ident().map(folded)).collect()
}

/// The tables in `place`, which is a catalog, a namespace, both or nothing.
pub(crate) async fn show_tables(ctx: &SessionContext, place: &[String]) -> Result<DataFrame> {
    let state = ctx.state();
    let default = state.config_options().catalog.default_catalog.clone();
    // The other catalogs of a configuration file may be out of reach.
    let has_default_lake = ctx.catalog(&default).is_some_and(|catalog| catalog.is::<LocalFirst>());
    let (names, namespace) = match place {
        [] if !has_default_lake => (ctx.catalog_names(), place),
        [catalog, namespace @ ..] if ctx.catalog(catalog).is_some() => {
            (vec![catalog.clone()], namespace)
        }
        namespace => (vec![default], namespace),
    };
    let mut catalogs = Vec::new();
    for name in names.into_iter().sorted().unique_by(|name| name.to_lowercase()) {
        let Some(catalog) = ctx.catalog(&name) else { continue };
        let lake = catalog
            .downcast_ref::<LocalFirst>()
            .map(|both| (both.lake_name.clone(), both.lake.clone()));
        catalogs.push((name, catalog));
        catalogs.extend(lake);
    }

    let (wanted, mut rows) = (namespace.join("."), Vec::new());
    let mut is_found = wanted.is_empty();
    for (name, catalog) in &catalogs {
        for namespace in namespaces_of(catalog.as_ref()).await? {
            if wanted.is_empty() || namespace == wanted {
                is_found = true;
                let tables = tables_of(catalog.as_ref(), &namespace).await?;
                let tables = granted_among(&state, name, &namespace, tables).await?.into_iter();
                rows.extend(tables.map(|table| [name.clone(), namespace.clone(), table]));
            }
        }
    }
    if !is_found {
        return Err(Error::invalid(format!(
            "there is no catalog or namespace `{}`; SHOW TABLES lists them all",
            place.join(".")
        )));
    }
    let columns = ["table_catalog", "table_schema", "table_name"].into_iter().enumerate();
    let columns = columns.map(|(at, name)| {
        let values = StringArray::from_iter_values(rows.iter().map(|row| &row[at]));
        (name, Arc::new(values) as ArrayRef)
    });
    Ok(ctx.read_batch(RecordBatch::try_from_iter(columns)?)?)
}
