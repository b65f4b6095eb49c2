//! Resolves a view's bounds. A bound applies to each of its tables, or lists them as `name=bound`.

use datafusion::common::TableReference;
use itertools::Itertools;

use super::compiled::{View, ViewTable};
use crate::model::{Bound, Error, Result};
use crate::request::{Bounds, Commit, Window};

/// A snapshot of each of a view's tables, in their order. `None` is the empty table.
pub(crate) type Point = Vec<Option<i64>>;

impl View {
    /// What `bounds` stand for. The first is `None` if `from` is open, which means no rows.
    pub async fn resolve(&self, bounds: &Bounds) -> Result<(Option<Point>, Point)> {
        let (from, to) =
            (self.each_table(&bounds.from, "from")?, self.each_table(&bounds.to, "to")?);
        let (options, mut points) = (self.options.clone().with_net(true), (vec![], vec![]));
        for ((table, from), to) in self.tables.iter().zip(from).zip(to) {
            let bounds = Bounds { from, to, may_rewind: bounds.may_rewind };
            let window = Window::resolve(&table.loaded, &bounds, &options).await;
            let window = window.map_err(|error| error.in_table(table.loaded.name()))?;
            points.0.push(window.from);
            points.1.push(window.to);
        }
        Ok(((bounds.from != Bound::Open).then_some(points.0), points.1))
    }

    /// The bound of each table. `end` names the argument.
    pub fn each_table(&self, bound: &Bound, end: &str) -> Result<Vec<Bound>> {
        let list = match bound {
            Bound::Named(list) if list.contains('=') => list,
            _ => return Ok(vec![bound.clone(); self.tables.len()]),
        };
        let wrong = |problem: String| {
            Error::invalid(format!("`{end}` {problem}")).in_table(self.source.name())
        };
        let mut found = vec![None; self.tables.len()];
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = (item
                .split_once('=')
                .map(|(name, value)| (name.trim(), value.trim())))
            .ok_or_else(|| wrong(format!("lists `{item}`, which is not like name=bound")))?;
            let (exact, folded) =
                (TableReference::parse_str_normalized(name, true), TableReference::parse_str(name));
            let readings = [vec![name.to_owned()], exact.to_vec(), folded.to_vec()];
            let named = |parts: &Vec<String>| {
                self.tables.iter().positions(|table| table.name.ends_with(parts)).collect_vec()
            };
            let bound = if value.eq_ignore_ascii_case("null") { Bound::Open } else { value.into() };
            match readings.iter().map(named).find(|places| !places.is_empty()).as_deref() {
                None => {}
                Some([at]) if found[*at].replace(bound).is_none() => {}
                Some([_]) => return Err(wrong(format!("lists `{name}` twice"))),
                Some(places) => {
                    let names =
                        places.iter().map(|at| self.tables[*at].name.join(".")).join(" and ");
                    return Err(wrong(format!(
                        "lists `{name}`, which may be {names}; give more of its name"
                    )));
                }
            }
        }
        let given = |(bound, table): (Option<Bound>, &ViewTable)| {
            let name = self.short_name(table);
            bound.ok_or_else(|| {
                wrong(format!("has no bound for the table `{name}`; add `{name}=bound`"))
            })
        };
        found.into_iter().zip(&self.tables).map(given).collect()
    }

    /// As much of the table's name as tells it from the view's others.
    pub fn short_name(&self, table: &ViewTable) -> String {
        let endings = (0..table.name.len()).rev().map(|skipped| &table.name[skipped..]);
        let mut own = endings.filter(|ending| {
            self.tables.iter().filter(|other| other.name.ends_with(ending)).count() == 1
        });
        own.next().unwrap_or(&table.name).join(".")
    }

    /// `point` as a bound.
    pub fn describe(&self, point: &Point) -> String {
        let id = |id: &Option<i64>| id.map_or("NULL".to_owned(), |id| id.to_string());
        self.tables
            .iter()
            .zip(point)
            .map(|(table, at)| format!("{}={}", self.short_name(table), id(at)))
            .join(", ")
    }

    /// The labels of a step that ends at `point`: those of its latest commit, or else zeros.
    pub fn commit_at(&self, point: &Point, ordinal: i32) -> Commit {
        let heads =
            self.tables.iter().zip(point).filter_map(|(table, id)| table.loaded.snapshot((*id)?));
        let latest = heads.max_by_key(|head| head.timestamp_ms);
        Commit {
            ordinal,
            snapshot_id: latest.map_or(0, |head| head.snapshot_id),
            sequence_number: latest.map_or(0, |head| head.sequence_number),
            timestamp_ms: latest.map_or(0, |head| head.timestamp_ms),
        }
    }
}
