//! What Glue and Hive share: a table's parameters say that it is Iceberg's, and where it is.

use std::collections::HashMap;

use iceberg::TableIdent;

use crate::model::{Error, Result};

pub(super) type Parameters = HashMap<String, String>;

pub(super) fn is_iceberg(parameters: &Parameters) -> bool {
    parameters.get("table_type").is_some_and(|kind| kind.eq_ignore_ascii_case("iceberg"))
}

pub(super) fn metadata_location(table: &TableIdent, parameters: &Parameters) -> Result<String> {
    if !is_iceberg(parameters) {
        let kind = parameters.get("table_type").map_or("not set", String::as_str);
        return Err(Error::invalid(format!(
            "`{table}` is not an Iceberg table: its `table_type` is {kind}"
        )));
    }
    let location = parameters.get("metadata_location").filter(|location| !location.is_empty());
    location.cloned().ok_or_else(|| {
        Error::unsupported(format!(
            "the catalog has no `metadata_location` for `{table}`; open the table by its path"
        ))
    })
}
