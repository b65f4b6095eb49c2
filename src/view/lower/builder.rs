//! Makes nodes, and names for their columns.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr, TableScan, ident, lit};
use itertools::Itertools;

use crate::model::Result;
use crate::view::function::Helper;
use crate::view::node::{Name, Node, Op, kept};

pub(in crate::view) struct Builder<'a> {
    /// The place of a scan among the view's, unless its rows are constant.
    pub(super) place_of: &'a (dyn Fn(&TableScan) -> Option<usize> + Sync),
    names: usize,
    nodes: usize,
}

/// A part of DataFusion's plan as a node.
#[derive(Clone)]
pub(in crate::view) struct Lowered {
    pub node: Arc<Node>,
    /// The node's column for each of the plan's. It may have others too.
    pub columns: Vec<Name>,
    /// How the rows would be sorted, if a `LIMIT` above asks. It reads only columns.
    pub(super) order: Vec<SortExpr>,
}

impl Lowered {
    pub(super) fn new(node: Arc<Node>, columns: Vec<Name>) -> Self {
        Self { node, columns, order: vec![] }
    }
}

impl<'a> Builder<'a> {
    pub fn new(place_of: &'a (dyn Fn(&TableScan) -> Option<usize> + Sync)) -> Self {
        Self { place_of, names: 0, nodes: 0 }
    }

    pub(super) fn name(&mut self) -> Name {
        self.names += 1;
        format!("c{}", self.names)
    }

    pub(super) fn names(&mut self, count: usize) -> Vec<Name> {
        (0..count).map(|_| self.name()).collect()
    }

    pub fn node(&mut self, op: Op, inputs: impl Into<Vec<Arc<Node>>>) -> Result<Arc<Node>> {
        self.nodes += 1;
        Ok(Arc::new(Node::new(self.nodes, op, inputs.into())?))
    }

    /// A node whose keys and NULLs are to be judged by `other`.
    pub(super) fn in_place_of(
        &mut self,
        other: &Arc<Node>,
        op: Op,
        inputs: impl Into<Vec<Arc<Node>>>,
    ) -> Result<Arc<Node>> {
        self.nodes += 1;
        let node = Node::new(self.nodes, op, inputs.into())?;
        Ok(Arc::new(Node { stands_for: Some(other.clone()), ..node }))
    }

    pub fn project(
        &mut self,
        input: Arc<Node>,
        mut columns: Vec<(Name, Expr)>,
    ) -> Result<Arc<Node>> {
        if columns.is_empty() {
            columns.push((self.name(), lit(true)));
        }
        if columns.iter().cloned().eq(input.names().map(kept)) {
            return Ok(input);
        }
        self.node(Op::Project(columns), [input])
    }

    /// A node with only `exprs`, of which a column keeps its name.
    pub(super) fn select(&mut self, input: Arc<Node>, exprs: Vec<Expr>) -> Result<Lowered> {
        let mut columns: Vec<(Name, Expr)> = Vec::new();
        let mut name = |expr: Expr| {
            if let Some((name, _)) = columns.iter().find(|(_, known)| *known == expr) {
                return name.clone();
            }
            let name = expr.try_as_col().map_or_else(|| self.name(), |column| column.name.clone());
            columns.push((name.clone(), expr));
            name
        };
        let names = exprs.into_iter().map(&mut name).collect();
        Ok(Lowered::new(self.project(input, columns)?, names))
    }

    /// Gives `node` a column for each of `exprs`, and returns their names.
    pub(super) fn extend(&mut self, node: &mut Arc<Node>, exprs: Vec<Expr>) -> Result<Vec<Name>> {
        let all = node.names().map(ident).chain(exprs).collect();
        let mut extended = self.select(node.clone(), all)?;
        let names = extended.columns.split_off(node.schema.fields().len());
        *node = extended.node;
        Ok(names)
    }

    /// `input` with only its plan's columns, under these `names`.
    pub(super) fn renamed(&mut self, input: Lowered, names: &[Name]) -> Result<Arc<Node>> {
        let values = input.columns.iter().map(ident).chain([lit(true)]);
        self.project(input.node, names.iter().cloned().zip(values).collect())
    }
}

/// Whether a stored group can have `column` of `input` as a key.
pub(super) fn is_flat(column: &str, input: &Node) -> bool {
    input.type_of(column).is_ok_and(|kind| !kind.is_nested() && !kind.is_null())
}

pub(super) fn type_of(expr: &Expr, input: &Node) -> Result<DataType> {
    Ok(expr.get_type(&DFSchema::try_from(input.schema.clone())?)?)
}

/// Sort keys that, after those that read `settled`, leave only equal rows of `input` tied.
pub(super) fn ties<'a>(input: &Node, settled: impl IntoIterator<Item = &'a Expr>) -> Vec<SortExpr> {
    let settled = settled.into_iter().collect_vec();
    let keys = input.schema.fields().iter().filter_map(|field| match ident(field.name()) {
        column if field.data_type().is_null() || settled.contains(&&column) => None,
        column if field.data_type().is_nested() => Some(Helper::Bytes.of([column])),
        column => Some(column),
    });
    keys.map(|key| key.sort(true, false)).collect()
}
