//! A view as a tree of the few operators whose changes can be derived.
//!
//! Each is repeatable: equal inputs, in any order, give equal rows. Every column has a name of its own,
//! every key is a column, and no operator is without columns.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::{Column, DFSchema, JoinConstraint, JoinType, NullEquality, UnnestOptions};
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::logical_expr::{
    self as logical, EmptyRelation, Expr, LogicalPlan, SortExpr, ident, lit,
};
use itertools::Itertools;

use super::function::{Least, exact_sum};
use crate::model::{Error, Result};

pub(super) type Name = String;

const LONGEST_KEPT_LIMIT: usize = 5000;
const SPARE_ROWS: usize = 16;

#[derive(Debug)]
pub(super) struct Node {
    /// It follows those of its inputs, and names its stored state.
    pub id: usize,
    pub op: Op,
    pub inputs: Vec<Arc<Node>>,
    /// All of its fields are nullable.
    pub schema: SchemaRef,
    /// The operator that it was put in the place of, which shows its keys better.
    pub stands_for: Option<Arc<Node>>,
}

#[derive(Debug)]
pub(super) enum Op {
    Scan(Scan),
    /// Rows that no commit changes, or the work table of a recursion.
    Constant(Box<LogicalPlan>),
    Project(Vec<(Name, Expr)>),
    Filter(Box<Expr>),
    /// Of inputs with the same names.
    Union,
    Unnest(Vec<Name>, UnnestOptions),
    Join(Box<Join>),
    Aggregate(Aggregate),
    Window(Window),
    Top(Top),
    /// Its two terms have the same names, and its work table has `columns` in their place.
    Recursive {
        name: String,
        is_distinct: bool,
        columns: Vec<String>,
    },
}

#[derive(Debug)]
pub(super) struct Scan {
    /// Its place among the view's scans.
    pub at: usize,
    /// Each column, with its field in the table.
    pub columns: Vec<(Name, Field)>,
    /// On the table's own names.
    pub filters: Vec<Expr>,
}

#[derive(Clone, Debug)]
pub(super) struct Join {
    /// In a node, never one that keeps only the right side.
    pub kind: JoinType,
    pub on: Vec<[Name; 2]>,
    pub filter: Option<Expr>,
    pub null_equality: NullEquality,
    /// Whether it is DataFusion's join for `NOT IN`, in which a NULL key concerns all rows.
    pub is_null_aware: bool,
    /// The column that a mark join adds.
    pub mark: Name,
}

#[derive(Debug)]
pub(super) struct Aggregate {
    /// The columns that all of its grouping sets have.
    pub keys: Vec<Name>,
    /// Its grouping sets, and the column that tells them apart.
    pub sets: Option<(Box<Expr>, Name)>,
    /// The first counts the rows.
    pub totals: Vec<Total>,
    /// The calls that need all of a group's rows again when one changes.
    pub calls: Vec<Expr>,
    /// Whether a group's row follows from its old row and its changes alone.
    pub is_summary: bool,
}

/// An aggregate that can be brought up to date. Only a group that loses all its least rows cannot.
#[derive(Clone, Debug)]
pub(super) struct Total {
    pub name: Name,
    pub kind: TotalKind,
    pub of: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum TotalKind {
    Count,
    Sum,
    ExactSum,
    Least(Least),
}

#[derive(Clone, Debug)]
pub(super) struct Window {
    pub keys: Vec<Name>,
    /// Calls whose order leaves no ties.
    pub by_row: Vec<Expr>,
    /// Calls that treat rows of equal order alike. They get their rows as `by_row` leaves them.
    pub by_peers: Vec<Expr>,
    /// Whether a result of `by_peers` depends on that.
    pub relies_on_order: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Top {
    /// It leaves no ties.
    pub order: Vec<SortExpr>,
    pub skip: usize,
    pub fetch: Option<usize>,
}

impl Node {
    pub fn new(id: usize, op: Op, inputs: Vec<Arc<Node>>) -> Result<Self> {
        let nullable = |field: &Field| field.clone().with_nullable(true);
        let fields: Fields = match &op {
            Op::Scan(scan) => {
                scan.columns.iter().map(|(name, field)| nullable(field).with_name(name)).collect()
            }
            _ => {
                let plan = op.over(inputs.iter().map(|input| input.no_rows()).try_collect()?)?;
                plan.schema().fields().iter().map(|field| nullable(field)).collect()
            }
        };
        Ok(Self { id, op, inputs, schema: Arc::new(Schema::new(fields)), stands_for: None })
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.schema.fields().iter().map(|field| field.name())
    }

    pub fn has(&self, column: &str) -> bool {
        self.names().any(|name| name == column)
    }

    pub fn type_of(&self, column: &str) -> Result<&DataType> {
        Ok(self.schema.field_with_name(column)?.data_type())
    }

    pub fn types(&self) -> Vec<String> {
        self.schema.fields().iter().map(|field| field.data_type().to_string()).collect()
    }

    fn no_rows(&self) -> Result<LogicalPlan> {
        let schema = Arc::new(DFSchema::try_from(self.schema.clone())?);
        Ok(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema }))
    }

    /// It and all below it, inputs first.
    pub fn all(&self) -> Vec<&Node> {
        self.inputs.iter().flat_map(|input| input.all()).chain([self]).collect()
    }

    /// Each once, though two operators may share one.
    pub fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.all().into_iter().unique_by(|node| node.id).filter_map(|node| match &node.op {
            Op::Scan(scan) => Some(scan),
            _ => None,
        })
    }

    /// Those whose changes are derived, inputs first.
    pub fn derived(&self) -> Vec<&Node> {
        match self.op {
            _ if self.scans().next().is_none() => vec![],
            Op::Recursive { .. } => vec![self],
            _ => self.inputs.iter().flat_map(|input| input.derived()).chain([self]).collect(),
        }
    }

    /// How many of its input's first rows it stores, if it is a limit that can.
    pub fn rows_to_keep(&self) -> Option<usize> {
        let Op::Top(top) = &self.op else { return None };
        let is_flat = self.schema.fields().iter().all(|field| !field.data_type().is_nested());
        top.reach()
            .filter(|reach| is_flat && *reach <= LONGEST_KEPT_LIMIT)
            .map(|reach| 2 * reach + SPARE_ROWS)
    }

    /// The columns that tell its groups apart, if it is a summary. They come first.
    pub fn group_columns(&self) -> Vec<Name> {
        let totals = self.summary().map_or(usize::MAX, |summary| summary.totals.len());
        self.names().take(self.schema.fields().len().saturating_sub(totals)).cloned().collect()
    }

    pub fn summary(&self) -> Option<&Aggregate> {
        match &self.op {
            Op::Aggregate(aggregate) if aggregate.is_summary => Some(aggregate),
            _ => None,
        }
    }
}

impl Op {
    /// Whether each of its rows comes from one row of an input or a table, whatever the others are.
    pub fn is_linear(&self) -> bool {
        matches!(self, Op::Scan(_) | Op::Project(_) | Op::Filter(_) | Op::Union | Op::Unnest(..))
    }

    /// All that its rows depend on, in the same words in every process.
    pub fn describe(&self) -> String {
        let list = |exprs: &[Expr]| exprs.iter().join(", ");
        match self {
            Op::Scan(scan) => {
                let columns = scan.columns.iter().map(|(_, field)| field.name()).join(", ");
                format!("{columns} where {}", list(&scan.filters))
            }
            Op::Constant(plan) => plan.display_indent().to_string(),
            Op::Project(columns) => {
                columns.iter().map(|(name, expr)| format!("{expr} as {name}")).join(", ")
            }
            Op::Filter(predicate) => predicate.to_string(),
            Op::Join(join) => {
                format!(
                    "{} on {:?} {} {:?}",
                    join.kind,
                    join.on,
                    list(join.filter.as_slice()),
                    join.null_equality
                )
            }
            Op::Aggregate(all) => {
                let totals = all
                    .totals
                    .iter()
                    .map(|total| format!("{:?} of {}", total.kind, list(&total.of)))
                    .join(", ");
                let sets = all.sets.iter().map(|(sets, _)| sets).join("");
                format!("{totals}, {} by {:?} {sets}", list(&all.calls), all.keys)
            }
            Op::Window(window) => format!("{}; {}", list(&window.by_row), list(&window.by_peers)),
            Op::Top(top) => {
                format!("{} from {} for {:?}", top.order.iter().join(", "), top.skip, top.fetch)
            }
            Op::Union | Op::Unnest(..) | Op::Recursive { .. } => format!("{self:?}"),
        }
    }

    /// The plan that applies it to `inputs`. It needs no analyzer or optimizer.
    pub fn over(&self, inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
        if matches!(self, Op::Union) {
            return union(inputs);
        }
        let mut inputs = inputs.into_iter();
        let mut input = || inputs.next().ok_or_else(|| Error::bug("an operator lacks an input"));
        match self {
            Op::Scan(_) | Op::Union => Err(Error::bug("a scan has no inputs")),
            Op::Constant(plan) => Ok(LogicalPlan::clone(plan)),
            Op::Project(columns) => project(input()?, columns.iter().cloned()),
            Op::Filter(predicate) => filter(input()?, Expr::clone(predicate)),
            Op::Unnest(columns, options) => {
                let columns = columns.iter().map(Column::from_name).collect();
                let unnest = logical::Unnest::try_new(input()?.into(), columns, options.clone())?;
                Ok(LogicalPlan::Unnest(unnest))
            }
            Op::Join(join) => join.over(input()?, input()?),
            Op::Aggregate(aggregate) => aggregate.over(input()?),
            Op::Window(window) => {
                let mut layers = [&window.by_row, &window.by_peers].into_iter();
                layers.try_fold(input()?, |plan, calls| match calls.is_empty() {
                    true => Ok(plan),
                    false => Ok(LogicalPlan::Window(logical::Window::try_new(
                        calls.clone(),
                        plan.into(),
                    )?)),
                })
            }
            Op::Top(top) => top.over(input()?),
            Op::Recursive { name, is_distinct, columns } => {
                let (first, next) = (input()?, input()?);
                let own = first.schema().fields().iter().map(|field| field.name().clone());
                let own = own.collect_vec();
                let (first, next) =
                    (renamed(first, columns)?.into(), renamed(next, columns)?.into());
                let query =
                    logical::RecursiveQuery::try_new(name.clone(), first, next, *is_distinct)?;
                renamed(LogicalPlan::RecursiveQuery(query), &own)
            }
        }
    }
}

impl Join {
    pub fn over(&self, left: LogicalPlan, right: LogicalPlan) -> Result<LogicalPlan> {
        let join = LogicalPlan::Join(logical::Join::try_new(
            left.into(),
            right.into(),
            self.on.iter().map(|[left, right]| (ident(left), ident(right))).collect(),
            self.filter.clone(),
            self.kind,
            JoinConstraint::On,
            self.null_equality,
            self.is_null_aware,
        )?);
        match self.kind {
            JoinType::LeftMark => renaming(join, "mark", &self.mark),
            _ => Ok(join),
        }
    }
}

impl Aggregate {
    pub fn over(&self, input: LogicalPlan) -> Result<LogicalPlan> {
        let totals =
            self.totals.iter().map(|total| total.kind.of(total.of.clone()).alias(&total.name));
        let calls = totals.chain(self.calls.iter().cloned()).collect();
        let Some((sets, set_id)) = &self.sets else { return aggregate(input, &self.keys, calls) };
        let plan = logical::Aggregate::try_new(input.into(), vec![Expr::clone(sets)], calls)?;
        renaming(LogicalPlan::Aggregate(plan), logical::Aggregate::INTERNAL_GROUPING_ID, set_id)
    }
}

impl TotalKind {
    fn of(&self, mut arguments: Vec<Expr>) -> Expr {
        match self {
            TotalKind::Count => count(arguments.remove(0)),
            TotalKind::Sum => sum(arguments.remove(0)),
            TotalKind::ExactSum => exact_sum(arguments),
            TotalKind::Least(least) => least.of(arguments),
        }
    }
}

impl Top {
    /// How many of the first rows decide its own.
    pub fn reach(&self) -> Option<usize> {
        self.fetch.map(|fetch| fetch.saturating_add(self.skip))
    }

    pub fn over(&self, input: LogicalPlan) -> Result<LogicalPlan> {
        let number = |count: usize| Box::new(lit(i64::try_from(count).unwrap_or(i64::MAX)));
        let fetch = self.reach();
        let sorted = match self.order.is_empty() {
            true => input,
            false => LogicalPlan::Sort(logical::Sort {
                expr: self.order.clone(),
                input: input.into(),
                fetch,
            }),
        };
        let (skip, fetch) = (Some(number(self.skip)), self.fetch.map(number));
        Ok(LogicalPlan::Limit(logical::Limit { skip, fetch, input: sorted.into() }))
    }
}

pub(super) fn project(
    input: LogicalPlan,
    columns: impl IntoIterator<Item = (Name, Expr)>,
) -> Result<LogicalPlan> {
    let named =
        |(name, expr): (Name, Expr)| if expr == ident(&name) { expr } else { expr.alias(name) };
    let columns = columns.into_iter().map(named).collect();
    Ok(LogicalPlan::Projection(logical::Projection::try_new(columns, input.into())?))
}

/// A column as it is, in a projection.
pub(super) fn kept(name: &Name) -> (Name, Expr) {
    (name.clone(), ident(name))
}

pub(super) fn renamed(input: LogicalPlan, names: &[String]) -> Result<LogicalPlan> {
    let columns = input.schema().columns().into_iter().map(Expr::Column);
    project(input, names.iter().cloned().zip(columns))
}

fn renaming(input: LogicalPlan, old: &str, new: &Name) -> Result<LogicalPlan> {
    let names = input.schema().fields().iter().map(|field| field.name());
    let names = names.map(|name| if name == old { new } else { name }).cloned().collect_vec();
    renamed(input, &names)
}

pub(super) fn filter(input: LogicalPlan, predicate: Expr) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Filter(logical::Filter::try_new(predicate, input.into())?))
}

pub(super) fn aggregate(
    input: LogicalPlan,
    keys: &[Name],
    calls: Vec<Expr>,
) -> Result<LogicalPlan> {
    let keys = keys.iter().map(ident).collect();
    Ok(LogicalPlan::Aggregate(logical::Aggregate::try_new(input.into(), keys, calls)?))
}

/// Of at least one input.
pub(super) fn union(mut inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    if inputs.len() == 1 {
        return Ok(inputs.remove(0));
    }
    let inputs = inputs.into_iter().map(Arc::new).collect();
    Ok(LogicalPlan::Union(logical::Union::try_new_with_loose_types(inputs)?))
}
