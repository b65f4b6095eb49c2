//! `changed_columns(before, after)`.

use std::sync::Arc;

use arrow::array::{Array, AsArray, ListBuilder, StringBuilder};
use arrow::datatypes::{DataType, Fields};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::exec::comparable;
use crate::model::Error;

pub(crate) fn changed_columns() -> ScalarUDF {
    ChangedColumns(Signature::variadic_any(Volatility::Immutable)).into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ChangedColumns(Signature);

fn misused() -> Error {
    Error::invalid(
        "changed_columns takes two structs with the same fields; \
         call changed_columns(before, after) on change_events()",
    )
}

fn are_alike(some: &Fields, others: &Fields) -> bool {
    some.len() == others.len()
        && some.iter().zip(others).all(|(one, other)| {
            one.name() == other.name() && one.data_type().equals_datatype(other.data_type())
        })
}

impl ScalarUDFImpl for ChangedColumns {
    fn name(&self) -> &str {
        "changed_columns"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match arguments {
            [DataType::Struct(before), DataType::Struct(after)] if are_alike(before, after) => {
                Ok(DataType::new_list(DataType::Utf8, true))
            }
            _ => Err(misused().into()),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [before, after] = &call.args[..] else { return Err(misused().into()) };
        let (before, after) =
            (before.to_array(call.number_rows)?, after.to_array(call.number_rows)?);
        let (before, after) =
            before.as_struct_opt().zip(after.as_struct_opt()).ok_or_else(misused)?;
        let mut columns = Vec::new();
        for ((field, old), new) in before.fields().iter().zip(before.columns()).zip(after.columns())
        {
            let values = |column| comparable(std::slice::from_ref(column));
            columns.push((field.name(), values(old)?, values(new)?));
        }
        let mut lists = ListBuilder::new(StringBuilder::new());
        for row in 0..call.number_rows {
            // A row that comes or goes changes every column, so a `WHERE` on one keeps its delete.
            let comes_or_goes = before.is_valid(row) != after.is_valid(row);
            if before.is_null(row) && after.is_null(row) {
                lists.append_null();
                continue;
            }
            let changed = columns
                .iter()
                .filter(|(_, old, new)| comes_or_goes || old.row(row) != new.row(row));
            lists.append_value(changed.map(|(name, ..)| Some(name)));
        }
        Ok(ColumnarValue::Array(Arc::new(lists.finish())))
    }
}
