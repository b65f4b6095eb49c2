//! Turns the arguments of a SQL call into a typed request.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::array::Array;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use chrono::{DateTime, TimeDelta, Utc};
use datafusion::common::ScalarValue;
use datafusion::common::metadata::FieldMetadata;
use datafusion::logical_expr::Expr;
use itertools::Itertools;

use crate::model::{
    Bound, ChangesOptions, Dialect, Error, Result, Shape, Steps, one_of, parse_duration,
};
use crate::request::{Bounds, has_parameter};

const OPTIONS: [&str; 13] = [
    "key",
    "updates",
    "net",
    "columns",
    "filter",
    "deletes",
    "dialect",
    "steps",
    "compactions",
    "plain_sql",
    "guess_version",
    "follow",
    "poll_interval",
];

const DIFF_OPTIONS: [&str; 10] = [
    "from",
    "to",
    "key",
    "updates",
    "columns",
    "filter",
    "events",
    "dialect",
    "plain_sql",
    "guess_version",
];

pub(super) const BOUNDS: [&str; 3] = ["from", "to", "bound"];
/// Names an argument that only Spark's clauses give. A name that is typed is read in lower case.
pub(super) const CLAUSE: &str = "CLAUSE";
const NAMES_NEXT: &str = "names the next argument";

/// An argument that gives the next one a name. An alias would not survive constant folding.
pub(crate) fn name_for_next(name: String) -> Expr {
    Expr::Literal(
        ScalarValue::Null,
        Some(FieldMetadata::from(BTreeMap::from([(NAMES_NEXT.to_owned(), name)]))),
    )
}

fn name_given_by(argument: &Expr) -> Option<&String> {
    let Expr::Literal(_, Some(metadata)) = argument else { return None };
    metadata.inner().get(NAMES_NEXT)
}

/// A call's columns must be known when it is planned, and only its bounds leave them as they are.
pub(super) fn check_only_bounds_are_parameters(tables: &[&str], arguments: &[Expr]) -> Result<()> {
    for at in arguments.iter().positions(has_parameter) {
        let given = at.checked_sub(1).and_then(|before| name_given_by(&arguments[before]));
        let name = given.map(String::as_str).or(tables.get(at).copied());
        if let Some(name) = name.filter(|name| !BOUNDS.contains(name)) {
            return Err(Error::invalid(format!(
                "only a bound can be a parameter, and not `{name}`"
            )));
        }
    }
    Ok(())
}

/// The constant arguments of a call.
pub(crate) struct Arguments {
    usage: &'static str,
    positional: std::vec::IntoIter<ScalarValue>,
    named: Vec<(String, ScalarValue)>,
    /// Whether NULL stands in for a bound that is a parameter.
    has_parameters: bool,
}

impl Arguments {
    pub fn new(usage: &'static str, exprs: &[Expr], has_parameters: bool) -> Result<Self> {
        let (mut positional, mut named) = (Vec::new(), Vec::<(String, ScalarValue)>::new());
        let mut next_name = None;
        for expr in exprs {
            let Expr::Literal(value, _) = expr.clone() else {
                return Err(Error::invalid(format!(
                    "the argument `{expr}` is not a constant; call {usage} with constants"
                )));
            };
            match std::mem::replace(&mut next_name, name_given_by(expr).cloned()) {
                _ if next_name.is_some() => {}
                Some(name) if named.iter().any(|(other, _)| *other == name) => {
                    return Err(Error::invalid(format!("the option `{name}` is given twice")));
                }
                Some(name) => named.push((name, value)),
                _ if named.is_empty() => positional.push(value),
                _ => {
                    return Err(Error::invalid(format!(
                        "an argument without a name follows a named one; call {usage}"
                    )));
                }
            }
        }
        Ok(Self { usage, positional: positional.into_iter(), named, has_parameters })
    }

    fn named(&mut self, name: &str) -> Option<ScalarValue> {
        let at = self.named.iter().position(|(other, _)| other == name)?;
        Some(self.named.remove(at).1)
    }

    fn next(&mut self, name: &str) -> Option<ScalarValue> {
        self.positional.next().or_else(|| self.named(name))
    }

    fn required(&mut self, name: &str) -> Result<ScalarValue> {
        self.next(name)
            .ok_or_else(|| Error::invalid(format!("`{name}` is missing; call {}", self.usage)))
    }

    pub fn table(&mut self, name: &str) -> Result<String> {
        text(name, &self.required(name)?).map(str::to_owned)
    }

    pub fn is_clause(&mut self) -> bool {
        self.named(CLAUSE).is_some()
    }

    pub fn guess_version(&mut self) -> Result<bool> {
        let name = "guess_version";
        self.named(name).map_or(Ok(false), |value| boolean(name, &value))
    }

    /// The poll interval, if the feed is to be followed.
    pub fn follow(&mut self) -> Result<Option<Duration>> {
        let follows = self.named("follow").map_or(Ok(false), |value| boolean("follow", &value))?;
        match (follows, self.named("poll_interval")) {
            (false, None) => Ok(None),
            (false, Some(_)) => Err(Error::invalid("`poll_interval` needs `follow => true`")),
            (true, None) => Ok(Some(Duration::from_secs(1))),
            (true, Some(value)) => duration(&value).map(Some).ok_or_else(|| {
                Error::invalid(format!(
                    "`poll_interval` must be a time like '500 ms' or '5 seconds', not {value}"
                ))
            }),
        }
    }

    pub fn one_bound(&mut self) -> Result<Bound> {
        bound("bound", &self.required("bound")?)
    }

    /// The bound of Spark's `AS OF`, from its unit and its value.
    pub fn as_of_bound(&mut self) -> Result<Bound> {
        let (unit, value) = (self.required("unit")?, self.required("AS OF")?);
        let unit = text("unit", &unit)?;
        let found = match (unit, bound("AS OF", &value)?) {
            (_, Bound::Open) if self.has_parameters => Some(Bound::Open),
            ("version", version @ (Bound::Snapshot(_) | Bound::Named(_))) => Some(version),
            ("timestamp", time @ Bound::Time(_)) => Some(time),
            ("timestamp", Bound::Snapshot(seconds)) if value.data_type().is_integer() => {
                DateTime::from_timestamp(seconds, 0).map(Bound::Time)
            }
            ("timestamp", Bound::Named(text)) => {
                string_to_datetime(&Utc, text.trim()).ok().map(Bound::Time)
            }
            _ => None,
        };
        found.ok_or_else(|| Error::invalid(format!("`AS OF` ({value}) is not a {unit}")))
    }

    pub fn history_options(self) -> Result<ChangesOptions> {
        if let Some((name, _)) =
            self.named.iter().find(|(name, _)| name == "dialect" || name == "deletes")
        {
            return Err(Error::invalid(format!("history() takes no `{name}`; drop it")));
        }
        let options = self.options(ChangesOptions::new().with_updates(true))?;
        if options.updates == Some(false) {
            return Err(Error::invalid("history() always pairs rows; drop `updates`"));
        }
        Ok(options)
    }

    pub fn bounds(&mut self) -> Result<Bounds> {
        let from = bound("from", &self.required("from")?)?;
        let to = self.next("to").map_or(Ok(Bound::Open), |to| bound("to", &to))?;
        Ok(Bounds { from, to, may_rewind: false })
    }

    /// A bound for each side of a diff.
    pub fn diff_bounds(&mut self) -> Result<Bounds> {
        let mut read = |name| self.next(name).map_or(Ok(Bound::Open), |value| bound(name, &value));
        Ok(Bounds { from: read("from")?, to: read("to")?, may_rewind: false })
    }

    pub fn diff_options(mut self) -> Result<ChangesOptions> {
        let events = self.named("events").map_or(Ok(false), |value| boolean("events", &value))?;
        let known = || DIFF_OPTIONS.into_iter();
        if let Some((name, _)) = self.named.iter().find(|(name, _)| !known().contains(&&**name)) {
            let problem = format!("diff() takes no option `{name}`; {}", one_of(name, known()));
            return Err(Error::invalid(problem));
        }
        let shape = if events { Shape::Events } else { Shape::Rows };
        self.options(ChangesOptions::new().with_shape(shape))
    }

    /// The bounds of Spark's clause: each is a unit, a value, and whether it is inclusive.
    pub fn clause_bounds(&mut self) -> Result<Bounds> {
        let mut read = |name: &str, stops_before_if: bool| {
            let (unit, value) = (self.required("unit")?, self.required(name)?);
            let stops_before = boolean(name, &self.required("inclusive")?)? == stops_before_if;
            let bound = match (unit.try_as_str().flatten(), bound(name, &value)?) {
                (None, _) => return Ok(Bound::Open),
                (_, Bound::Open) if self.has_parameters => return Ok(Bound::Open),
                (Some("version"), Bound::Snapshot(version)) => Bound::Version(version),
                (Some("version"), named @ Bound::Named(_)) => named,
                (Some("timestamp"), time @ Bound::Time(_)) => time,
                (Some("timestamp"), Bound::Named(text))
                    if let Ok(time) = string_to_datetime(&Utc, text.trim()) =>
                {
                    Bound::Time(time)
                }
                (Some(unit), _) => {
                    return Err(Error::invalid(format!("`{name}` ({value}) is not a {unit}")));
                }
            };
            Ok(match bound {
                Bound::Time(time) => {
                    let margin = TimeDelta::nanoseconds(stops_before.into());
                    Bound::CommittedBy(time.checked_sub_signed(margin).unwrap_or(time))
                }
                bound if !stops_before => bound,
                bound => Bound::ParentOf(Box::new(bound)),
            })
        };
        Ok(Bounds { from: read("from", true)?, to: read("to", false)?, may_rewind: false })
    }

    /// The options of Spark's clause, and ours.
    pub fn clause_options(mut self) -> Result<ChangesOptions> {
        for (name, value) in &mut self.named {
            match name.as_str() {
                "computeupdates" => *name = "updates".to_owned(),
                "deduplicationmode" => {
                    let mode = text("deduplicationMode", value)?;
                    let modes = ["dropCarryovers", "netChanges"];
                    let at = modes
                        .iter()
                        .position(|other| other.eq_ignore_ascii_case(mode))
                        .ok_or_else(|| {
                            Error::invalid(format!(
                                "`deduplicationMode` cannot be '{mode}'; {}",
                                one_of(mode, modes)
                            ))
                        })?;
                    (*name, *value) = ("net".to_owned(), (at == 1).into());
                }
                _ => {}
            }
        }
        self.options(
            ChangesOptions::new().with_dialect(Dialect::Spark).with_steps(Steps::Snapshots),
        )
    }

    pub fn options(mut self, mut options: ChangesOptions) -> Result<ChangesOptions> {
        for (name, value) in std::mem::take(&mut self.named) {
            match name.as_str() {
                "key" => options.key = Some(names(&name, &value)?),
                "updates" => options.updates = Some(boolean(&name, &value)?),
                "net" => options.net = boolean(&name, &value)?,
                "columns" => options.columns = Some(names(&name, &value)?),
                "filter" => options.filter = Some(text(&name, &value)?.to_owned()),
                "deletes" => options.deletes = text(&name, &value)?.parse()?,
                "dialect" => options.dialect = text(&name, &value)?.parse()?,
                "steps" => options.steps = text(&name, &value)?.parse()?,
                "compactions" => options.compactions = text(&name, &value)?.parse()?,
                "plain_sql" => options.plain_sql = boolean(&name, &value)?,
                "follow" | "poll_interval" => {
                    return Err(Error::invalid(format!(
                        "only changes() and change_events() take `{name}`"
                    )));
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "unknown option `{name}`; {}",
                        one_of(&name, OPTIONS)
                    )));
                }
            }
        }
        self.finish().map(|()| options)
    }

    pub fn finish(self) -> Result<()> {
        match self.positional.len() + self.named.len() {
            0 => Ok(()),
            _ => Err(Error::invalid(format!("too many arguments; call {}", self.usage))),
        }
    }
}

fn text<'a>(name: &str, value: &'a ScalarValue) -> Result<&'a str> {
    value
        .try_as_str()
        .flatten()
        .ok_or_else(|| Error::invalid(format!("`{name}` must be a string, not {value}")))
}

fn boolean(name: &str, value: &ScalarValue) -> Result<bool> {
    let parsed = match value {
        ScalarValue::Boolean(value) => *value,
        other => {
            other.try_as_str().flatten().and_then(|text| text.trim().to_lowercase().parse().ok())
        }
    };
    parsed.ok_or_else(|| Error::invalid(format!("`{name}` must be true or false, not {value}")))
}

fn names(name: &str, value: &ScalarValue) -> Result<Vec<String>> {
    let ScalarValue::List(list) = value else {
        return ChangesOptions::split_names(text(name, value)?);
    };
    let items = list.values();
    let item = |at| Ok(text(name, &ScalarValue::try_from_array(items, at)?)?.to_owned());
    (0..items.len()).map(item).try_collect()
}

fn bound(name: &str, value: &ScalarValue) -> Result<Bound> {
    let bound = match value.data_type() {
        _ if value.is_null() => Some(Bound::Open),
        _ if let Some(Some(text)) = value.try_as_str() => Some(text.into()),
        integer if integer.is_integer() => {
            value.cast_to(&DataType::Int64).and_then(i64::try_from).ok().map(Bound::Snapshot)
        }
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => {
            time(value).map(Bound::Time)
        }
        _ => None,
    };
    bound.ok_or_else(|| {
        Error::invalid(format!(
            "`{name}` must be a snapshot id, a branch or tag, a timestamp or NULL, not {value}"
        ))
    })
}

fn time(value: &ScalarValue) -> Option<DateTime<Utc>> {
    let micros =
        value.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))).ok()?;
    let ScalarValue::TimestampMicrosecond(micros, _) = micros else { return None };
    DateTime::from_timestamp_micros(micros?)
}

fn duration(value: &ScalarValue) -> Option<Duration> {
    if let Some(text) = value.try_as_str() {
        return parse_duration(text?).filter(|duration| !duration.is_zero());
    }
    let interval = value.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()?;
    let ScalarValue::IntervalMonthDayNano(Some(interval)) = interval else { return None };
    let days = Duration::from_secs(86_400 * u64::try_from(interval.days).ok()?);
    let duration = days + Duration::from_nanos(interval.nanoseconds.try_into().ok()?);
    (interval.months == 0 && !duration.is_zero()).then_some(duration)
}
