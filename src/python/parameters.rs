//! The values of a query's parameters, which cross from Python as text or bytes.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::prelude::DataFrame;
use datafusion_iceberg_changes::Result;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::invalid;

#[derive(FromPyObject)]
pub struct Parameter {
    /// The Arrow type of its values, by name.
    kind: String,
    /// One, unless it is a list.
    values: Vec<Option<Value>>,
    is_list: bool,
}

#[derive(FromPyObject)]
enum Value {
    Text(String),
    Bytes(PyBackedBytes),
}

impl Parameter {
    fn scalar(self) -> Result<ScalarValue> {
        let kind: DataType = self.kind.parse()?;
        let scalar = |value| match value {
            None => ScalarValue::try_from(&kind),
            Some(Value::Text(text)) => ScalarValue::from(text).cast_to(&kind),
            Some(Value::Bytes(bytes)) => Ok(ScalarValue::LargeBinary(Some(bytes.to_vec()))),
        };
        let mut values: Vec<_> = self.values.into_iter().map(scalar).collect::<Result<_, _>>()?;
        if self.is_list {
            return Ok(ScalarValue::List(ScalarValue::new_list_nullable(&values, &kind)));
        }
        Ok(values.pop().unwrap_or(ScalarValue::Null))
    }
}

/// `frame` with the value that `given` has under each parameter's name, without its `$`.
pub fn with_parameters(frame: DataFrame, given: BTreeMap<String, Parameter>) -> Result<DataFrame> {
    let named = frame.logical_plan().get_parameter_names()?;
    if let Some(name) = named.iter().find(|name| !name.starts_with('$')) {
        return Err(invalid(format!("write a parameter as $1 or $name, and not as {name}")));
    }
    let has_value = |name: &&String| given.contains_key(name.trim_start_matches('$'));
    if let Some(name) = named.iter().filter(|name| !has_value(name)).min() {
        return Err(invalid(format!("the parameter {name} has no value; give it in `params`")));
    }
    if let Some(name) = given.keys().find(|name| !named.contains(&format!("${name}"))) {
        return Err(invalid(format!("`params` has a value for ${name}, which the query lacks")));
    }
    if given.is_empty() {
        return Ok(frame);
    }
    let values = given.into_iter().map(|(name, value)| Ok((name, value.scalar()?)));
    Ok(frame.with_param_values(values.collect::<Result<HashMap<_, _>>>()?)?)
}
