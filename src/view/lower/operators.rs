//! Lowers each kind of operator, and the expressions in it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::{
    self as logical, Expr, FetchType, LogicalPlan, SkipType, SortExpr, TableScan, cast, ident, lit,
};
use itertools::Itertools;

use super::builder::{Builder, Lowered, ties};
use super::refusal::refused;
use crate::model::{Error, Result};
use crate::request::{column_names, unqualified};
use crate::view::deep::deep;
use crate::view::node::{Join, Node, Op, Scan, Top, project};

impl Builder<'_> {
    pub fn lower(&mut self, plan: &LogicalPlan) -> Result<Lowered> {
        self.lower_in_order(plan, false)
    }

    /// If a `LIMIT` above `needs_order`, the result keeps the keys of a sort.
    fn lower_in_order(&mut self, plan: &LogicalPlan, needs_order: bool) -> Result<Lowered> {
        deep(|| self.operator(plan, needs_order))
    }

    fn operator(&mut self, plan: &LogicalPlan, needs_order: bool) -> Result<Lowered> {
        match plan {
            LogicalPlan::TableScan(scan) => match (self.place_of)(scan) {
                Some(at) => self.scan(scan, at),
                None => self.constant(plan),
            },
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => self.constant(plan),
            LogicalPlan::SubqueryAlias(alias) => self.lower_in_order(&alias.input, needs_order),
            LogicalPlan::Subquery(subquery) => self.lower_in_order(&subquery.subquery, needs_order),
            LogicalPlan::Repartition(repartition) => self.lower(&repartition.input),
            LogicalPlan::Projection(projection) => {
                let mut input = self.lower_in_order(&projection.input, needs_order)?;
                let mut exprs =
                    self.exprs(&projection.expr, projection.input.schema(), &mut input)?;
                exprs.extend(input.order.iter().map(|key| key.expr.clone()));
                let mut selected = self.select(input.node, exprs)?;
                selected.columns.truncate(projection.expr.len());
                Ok(Lowered { order: input.order, ..selected })
            }
            LogicalPlan::Filter(filter) => {
                let mut input = self.lower_in_order(&filter.input, needs_order)?;
                let predicate = self.expr(&filter.predicate, filter.input.schema(), &mut input)?;
                let node = self.for_filter(input.node, &predicate)?;
                Ok(Lowered { node: self.node(Op::Filter(predicate.into()), [node])?, ..input })
            }
            LogicalPlan::Sort(sort) if needs_order || sort.fetch.is_some() => {
                let mut input = self.lower(&sort.input)?;
                let keys = sort.expr.iter().map(|key| &key.expr);
                let keys = self.exprs(keys, sort.input.schema(), &mut input)?;
                let keys = self.extend(&mut input.node, keys)?.into_iter().zip(&sort.expr);
                let keys = keys.unique_by(|(name, _)| name.clone());
                input.order = keys.map(|(name, key)| key.with_expr(ident(name))).collect();
                self.top(input, 0, sort.fetch, needs_order)
            }
            LogicalPlan::Sort(sort) => self.lower(&sort.input),
            LogicalPlan::Limit(limit) => {
                let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                    (limit.get_skip_type()?, limit.get_fetch_type()?)
                else {
                    return Err(Error::unsupported("a view's LIMIT and OFFSET must be constants"));
                };
                if plan.schema().fields().is_empty() && (skip, fetch) == (0, Some(1)) {
                    let input = self.lower(&limit.input)?;
                    return self.any_row(input);
                }
                let input = self.lower_in_order(&limit.input, true)?;
                self.top(input, skip, fetch, needs_order)
            }
            LogicalPlan::Union(union) => {
                let (names, inputs) = self.alike(union.inputs.iter().map(AsRef::as_ref))?;
                Ok(Lowered::new(self.node(Op::Union, inputs)?, names))
            }
            LogicalPlan::RecursiveQuery(query) => {
                let (names, terms) = self.alike([&*query.static_term, &*query.recursive_term])?;
                let columns = query.static_term.schema().fields().iter();
                // Its work table needs names that differ, and reads columns by their places.
                let columns =
                    columns.enumerate().map(|(at, field)| format!("{} {at}", field.name()));
                let columns = columns.pad_using(1, |_| String::new()).collect();
                let (name, is_distinct) = (query.name.clone(), query.is_distinct);
                Ok(Lowered::new(
                    self.node(Op::Recursive { name, is_distinct, columns }, terms)?,
                    names,
                ))
            }
            LogicalPlan::Unnest(unnest) => self.unnest(unnest),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Extension(extension) => {
                Err(refused(format_args!("have the operator {}", extension.node.name())))
            }
            other => {
                Err(Error::invalid(format!("a view must be a query, not {}", other.display())))
            }
        }
    }

    /// `expr`, which reads `schema`, on the columns of `input`. That gains one for each subquery.
    pub(super) fn expr(
        &mut self,
        expr: &Expr,
        schema: &DFSchema,
        input: &mut Lowered,
    ) -> Result<Expr> {
        let lowered = expr.clone().transform_up(|expr| {
            Ok(Transformed::yes(match expr {
                Expr::Column(column) => ident(&input.columns[schema.index_of_column(&column)?]),
                Expr::Alias(alias) => *alias.expr,
                Expr::ScalarSubquery(subquery) if subquery.outer_ref_columns.is_empty() => {
                    let rows = self.lower(&subquery.subquery)?;
                    let Lowered { node, columns, .. } = self.single_value(rows)?;
                    let each = Join {
                        kind: JoinType::Inner,
                        on: vec![],
                        filter: None,
                        null_equality: NullEquality::NullEqualsNothing,
                        is_null_aware: false,
                        mark: String::new(),
                    };
                    input.node = self.node(Op::Join(each.into()), [input.node.clone(), node])?;
                    ident(columns.concat())
                }
                Expr::ScalarSubquery(_)
                | Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_)
                | Expr::OuterReferenceColumn(..) => {
                    let problem = format!("DataFusion cannot run the subquery at `{expr}`");
                    return Err(Error::unsupported(problem).into());
                }
                other => other,
            }))
        });
        Ok(lowered?.data)
    }

    pub(super) fn exprs<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        schema: &DFSchema,
        input: &mut Lowered,
    ) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr, schema, input)).collect()
    }

    fn scan(&mut self, scan: &TableScan, at: usize) -> Result<Lowered> {
        let filters: Vec<Expr> = scan.filters.iter().cloned().map(unqualified).try_collect()?;
        let mut fields = scan.projected_schema.fields().to_vec();
        let count = fields.len();
        if count == 0 {
            // Counting rows takes some column, and best one that is read anyway, or is narrow.
            let (filtered, all) =
                (filters.iter().flat_map(column_names).collect_vec(), scan.source.schema());
            fields.extend(all.fields().iter().cloned().min_by_key(|field| {
                (!filtered.contains(&field.name().as_str()), !field.data_type().is_primitive())
            }));
        }
        let names = self.names(fields.len());
        let columns =
            names.iter().cloned().zip(fields.into_iter().map(Arc::unwrap_or_clone)).collect();
        let node = self.node(Op::Scan(Scan { at, columns, filters }), [])?;
        Ok(Lowered::new(node, names[..count].to_vec()))
    }

    fn constant(&mut self, plan: &LogicalPlan) -> Result<Lowered> {
        let mut has_subquery = false;
        plan.apply_subqueries(|_| {
            has_subquery = true;
            Ok(TreeNodeRecursion::Stop)
        })?;
        if has_subquery {
            return Err(Error::unsupported("a view's VALUES cannot hold a subquery; use SELECT"));
        }
        let columns = plan.schema().columns();
        let (count, names) = (columns.len(), self.names(columns.len().max(1)));
        let values = columns.into_iter().map(Expr::Column).chain([lit(true)]);
        let plan = project(plan.clone(), names.iter().cloned().zip(values))?;
        Ok(Lowered::new(self.node(Op::Constant(plan.into()), [])?, names[..count].to_vec()))
    }

    fn top(
        &mut self,
        mut input: Lowered,
        skip: usize,
        fetch: Option<usize>,
        needs_order: bool,
    ) -> Result<Lowered> {
        if skip > 0 || fetch.is_some() {
            let ties = ties(&input.node, input.order.iter().map(|key| &key.expr));
            let order: Vec<SortExpr> = input.order.iter().cloned().chain(ties).collect();
            input.node = self.node(Op::Top(Top { order, skip, fetch }), [input.node])?;
        }
        input.order.retain(|_| needs_order);
        Ok(input)
    }

    /// `plans` under the same names, and with the types of the first.
    fn alike<'p>(
        &mut self,
        plans: impl IntoIterator<Item = &'p LogicalPlan>,
    ) -> Result<(Vec<String>, Vec<Arc<Node>>)> {
        let inputs: Vec<Lowered> = plans.into_iter().map(|plan| self.lower(plan)).try_collect()?;
        let count = inputs.first().map_or(0, |input| input.columns.len());
        let (mut names, mut nodes) = (self.names(count.max(1)), Vec::<Arc<Node>>::new());
        for input in inputs {
            let mut node = self.renamed(input, &names)?;
            if let Some(first) = nodes.first() {
                let fields = first.schema.fields().iter().zip(node.schema.fields());
                let columns = fields.map(|(wanted, field)| match ident(field.name()) {
                    column if field.data_type() == wanted.data_type() => {
                        (field.name().clone(), column)
                    }
                    column => (field.name().clone(), cast(column, wanted.data_type().clone())),
                });
                node = self.project(node.clone(), columns.collect())?;
            }
            nodes.push(node);
        }
        names.truncate(count);
        Ok((names, nodes))
    }

    fn unnest(&mut self, unnest: &logical::Unnest) -> Result<Lowered> {
        let input = self.lower(&unnest.input)?;
        let names = self.names(input.columns.len());
        let input = self.renamed(input, &names)?;
        let name_of = |column: &Column| {
            Ok::<_, Error>(names[unnest.input.schema().index_of_column(column)?].clone())
        };
        let mut options = unnest.options.clone();
        options.recursions.retain(|recursion| name_of(&recursion.input_column).is_ok());
        for recursion in &mut options.recursions {
            recursion.input_column = Column::from_name(name_of(&recursion.input_column)?);
            recursion.output_column = Column::from_name(self.name());
        }
        let columns = unnest.exec_columns.iter().map(name_of).try_collect()?;
        let node = self.node(Op::Unnest(columns, options), [input])?;
        let columns = node.names().cloned().collect();
        Ok(Lowered::new(node, columns))
    }

    fn join(&mut self, join: &logical::Join) -> Result<Lowered> {
        use JoinType as J;
        let (mut left, mut right) = (self.lower(&join.left)?, self.lower(&join.right)?);
        let keys = self.exprs(join.on.iter().map(|(key, _)| key), join.left.schema(), &mut left)?;
        let left_keys = self.extend(&mut left.node, keys)?;
        let keys =
            self.exprs(join.on.iter().map(|(_, key)| key), join.right.schema(), &mut right)?;
        let right_keys = self.extend(&mut right.node, keys)?;
        let mut on = left_keys.into_iter().zip(right_keys).map(<[_; 2]>::from).collect_vec();

        // The filter reads both sides, and its subqueries join the left.
        let mut both = Lowered::new(left.node, [&left.columns[..], &right.columns].concat());
        let fields = join.left.schema().iter().chain(join.right.schema().iter());
        let filter = match &join.filter {
            Some(filter) => {
                let fields = fields.map(|(table, field)| (table.cloned(), field.clone())).collect();
                let schema = DFSchema::new_with_metadata(fields, Default::default())?;
                Some(self.expr(filter, &schema, &mut both)?)
            }
            None => None,
        };
        let mark = self.name();
        let columns = match join.join_type {
            J::Inner | J::Left | J::Right | J::Full => both.columns,
            J::LeftSemi | J::LeftAnti => left.columns,
            J::RightSemi | J::RightAnti => right.columns,
            J::LeftMark => [left.columns, vec![mark.clone()]].concat(),
            J::RightMark => [right.columns, vec![mark.clone()]].concat(),
        };
        let (mut kind, mut inputs) = (join.join_type, [both.node, right.node]);
        if matches!(kind, J::Right | J::RightSemi | J::RightAnti | J::RightMark) {
            kind = kind.swap();
            inputs.reverse();
            on.iter_mut().for_each(|keys| keys.reverse());
        }
        let (null_equality, is_null_aware) = (join.null_equality, join.null_aware);
        let join = Join { kind, on, filter, null_equality, is_null_aware, mark };
        Ok(Lowered::new(self.node(Op::Join(join.into()), inputs)?, columns))
    }
}
