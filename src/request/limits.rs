//! Keeps SQL shallow enough for code that recurses over it, DataFusion's and ours.
//!
//! A parser reads `a OR b OR c OR d` as `((a OR b) OR c) OR d`, one level for each term. Long chains
//! of `OR` become `(a OR b) OR (c OR d)`. Whatever is still too deep is refused.

use std::ops::ControlFlow;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRewriter};
use datafusion::config::Dialect;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, SetExpr, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::dialect::{Dialect as ParserDialect, dialect_from_str};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use itertools::Itertools;

use crate::model::{Error, Result};

const MOST_BYTES: usize = 4 << 20;
const MOST_LEVELS: usize = 500;
/// A level of a type takes far more stack than an operator.
const MOST_TYPE_LEVELS: usize = 50;
/// Shorter chains stay as they were written.
const LONG_CHAIN: usize = 32;

fn too_deep() -> Error {
    Error::invalid(format!(
        "the SQL is nested past the limit of {MOST_LEVELS} levels, where each operator of a chain \
         but OR is one, as is each UNION, JOIN and CTE; use IN or NOT IN, or group terms in parentheses"
    ))
}

/// Runs `parse` on a stack that can drop any syntax tree of `text`, which it must make shallow.
/// It is given the tokens of `text`, without white space.
pub(crate) fn parse_within_limits<T: Send>(
    text: &str,
    dialect: Dialect,
    parse: impl FnOnce(&[TokenWithSpan]) -> DataFusionResult<T> + Send,
) -> DataFusionResult<T> {
    const STACK_BYTES: usize = 8 << 20;
    const STACK_BYTES_PER_BYTE: usize = 128;
    if text.len() > MOST_BYTES {
        let limit = MOST_BYTES >> 20;
        return Err(Error::invalid(format!("the SQL is over the limit of {limit} MiB")).into());
    }
    let tokens = Tokenizer::new(parser_dialect(dialect)?.as_ref(), text).tokenize_with_location();
    let mut tokens = tokens.map_err(ParserError::from)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    check_tokens(&tokens)?;
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new()
            .stack_size(STACK_BYTES + text.len() * STACK_BYTES_PER_BYTE)
            .spawn_scoped(scope, || parse(&tokens))
            .map_err(|error| Error::unavailable("cannot start a thread").caused_by(error))?;
        parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub(crate) fn parser_dialect(dialect: Dialect) -> Result<Box<dyn ParserDialect>> {
    dialect_from_str(dialect).ok_or_else(|| Error::bug("the session's dialect is unknown"))
}

/// Limits the nesting that no visitor sees, as in `EXPLAIN EXPLAIN …`, `int[][]…` or `ARRAY<ARRAY<…`.
fn check_tokens(tokens: &[TokenWithSpan]) -> Result<()> {
    let tokens = tokens.iter().map(|token| &token.token);
    let is_any = |token: &Token, keywords: &[Keyword]| matches!(token, Token::Word(word) if keywords.contains(&word.keyword));
    let (mut explains, mut dimensions, mut types) = (0, 0, 0usize);
    for (before, token) in tokens.tuple_windows() {
        explains += usize::from(is_any(before, &[Keyword::EXPLAIN, Keyword::DESCRIBE]));
        match token {
            Token::Word(_) => {}
            Token::LBracket if *before == Token::RBracket => dimensions += 1,
            Token::LBracket => dimensions = 0,
            Token::Lt if is_any(before, &[Keyword::ARRAY, Keyword::STRUCT]) => types += 1,
            Token::Gt => types = types.saturating_sub(1),
            Token::ShiftRight => types = types.saturating_sub(2),
            _ => explains = 0,
        }
        if dimensions.max(types).max(explains) > MOST_TYPE_LEVELS {
            return Err(Error::invalid(format!(
                "a type, an index or an EXPLAIN is nested past the limit of {MOST_TYPE_LEVELS} levels"
            )));
        }
    }
    Ok(())
}

/// Balances the chains of `OR` in a syntax tree, and checks its depth.
pub(crate) fn make_shallow(syntax: &mut impl VisitMut) -> Result<()> {
    match syntax.visit(&mut Depth::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

/// The same for an expression that DataFusion has planned.
pub(crate) fn shallow(expr: Expr) -> DataFusionResult<Transformed<Expr>> {
    expr.rewrite(&mut Depth::default())
}

/// Does the same while DataFusion plans a chain, for SQL that it has parsed itself. Its planner
/// would overflow the stack before any rule could see the chain.
#[derive(Debug)]
pub(crate) struct ChainPlanner;

impl ExprPlanner for ChainPlanner {
    fn plan_binary_op(
        &self,
        RawBinaryExpr { op, mut left, mut right }: RawBinaryExpr,
        _: &DFSchema,
    ) -> DataFusionResult<PlannerResult<RawBinaryExpr>> {
        let chain = std::iter::successors(Some(&left), |expr| match expr {
            Expr::BinaryExpr(binary) => Some(&binary.left),
            _ => None,
        });
        if chain.count() > MOST_LEVELS {
            return Err(too_deep().into());
        }
        if op == BinaryOperator::Or
            && is_long_chain(&left)
            && let Expr::BinaryExpr(chain) = left
        {
            (left, right) = (*chain.left, appended(*chain.right, right));
        }
        Ok(PlannerResult::Original(RawBinaryExpr { op, left, right }))
    }
}

/// `tree OR term`. A tree that grows this way fills each level before it starts the next.
fn appended(tree: Expr, term: Expr) -> Expr {
    let height = |child: fn(&BinaryExpr) -> &Expr| {
        let edge = std::iter::successors(Some(&tree), |expr| match expr {
            Expr::BinaryExpr(binary) if binary.op == Operator::Or => Some(child(binary)),
            _ => None,
        });
        edge.count()
    };
    let has_room = height(|binary| &binary.right) < height(|binary| &binary.left);
    match tree {
        Expr::BinaryExpr(tree) if has_room => tree.left.or(appended(*tree.right, term)),
        full => full.or(term),
    }
}

/// How deep a walk is.
#[derive(Default)]
struct Depth(usize);

impl Depth {
    fn descend(&mut self, levels: usize) -> ControlFlow<Error> {
        self.0 += levels;
        if self.0 > MOST_LEVELS {
            ControlFlow::Break(too_deep())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn ascend(&mut self, levels: usize) -> ControlFlow<Error> {
        self.0 -= levels;
        ControlFlow::Continue(())
    }
}

impl VisitorMut for Depth {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        self.descend(plan_levels(query))
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        self.ascend(plan_levels(query))
    }

    fn pre_visit_table_factor(&mut self, _: &mut ast::TableFactor) -> ControlFlow<Error> {
        self.descend(1)
    }

    fn post_visit_table_factor(&mut self, _: &mut ast::TableFactor) -> ControlFlow<Error> {
        self.ascend(1)
    }

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        if is_long_chain(&*expr) {
            *expr = balanced(std::mem::replace(expr, ast::Expr::value(ast::Value::Null)));
        }
        self.descend(expr_levels(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Error> {
        self.ascend(expr_levels(expr))
    }
}

impl TreeNodeRewriter for Depth {
    type Node = Expr;

    fn f_down(&mut self, expr: Expr) -> DataFusionResult<Transformed<Expr>> {
        self.0 += 1;
        // Planning adds casts and aliases to what was written.
        if self.0 > MOST_LEVELS + LONG_CHAIN {
            return Err(too_deep().into());
        }
        Ok(if is_long_chain(&expr) {
            Transformed::yes(balanced(expr))
        } else {
            Transformed::no(expr)
        })
    }

    fn f_up(&mut self, expr: Expr) -> DataFusionResult<Transformed<Expr>> {
        self.0 -= 1;
        Ok(Transformed::no(expr))
    }
}

/// Each field and index of `a.b[1].c` is planned as a call.
fn expr_levels(expr: &ast::Expr) -> usize {
    match expr {
        ast::Expr::CompoundFieldAccess { access_chain, .. } => access_chain.len(),
        ast::Expr::CompoundIdentifier(parts) => parts.len().saturating_sub(2).max(1),
        _ => 1,
    }
}

/// The levels that the set operations, joins, CTEs and pipe operators of `query` add to its plan.
fn plan_levels(query: &ast::Query) -> usize {
    let (mut deepest, mut pending) = (0, vec![(&*query.body, 0)]);
    while let Some((body, mut levels)) = pending.pop() {
        match body {
            SetExpr::SetOperation { left, right, .. } => {
                pending.extend([(&**left, levels + 1), (&**right, levels + 1)]);
            }
            SetExpr::Select(select) => {
                levels += select.from.iter().map(|from| 1 + from.joins.len()).sum::<usize>();
            }
            _ => {}
        }
        deepest = deepest.max(levels);
    }
    let ctes = query.with.as_ref().map_or(0, |with| with.cte_tables.len());
    deepest + ctes + query.pipe_operators.len()
}

/// An expression, as it is parsed or planned, that may be an `OR`.
trait Disjunction: Sized {
    fn left_of_or(&self) -> Option<&Self>;
    /// Moves its right side to `terms`, and gives its left.
    fn split_or(self, terms: &mut Vec<Self>) -> Self;
    fn or(self, right: Self) -> Self;
}

fn is_long_chain<T: Disjunction>(expr: &T) -> bool {
    std::iter::successors(Some(expr), |expr| expr.left_of_or()).nth(LONG_CHAIN).is_some()
}

fn balanced<T: Disjunction>(chain: T) -> T {
    fn join<T: Disjunction>(first: T, mut rest: Vec<T>) -> T {
        let mut second_half = rest.split_off(rest.len() / 2).into_iter();
        match second_half.next() {
            Some(middle) => join(first, rest).or(join(middle, second_half.collect_vec())),
            None => first,
        }
    }
    let (mut first, mut rest) = (chain, Vec::new());
    while first.left_of_or().is_some() {
        first = first.split_or(&mut rest);
    }
    rest.reverse();
    join(first, rest)
}

impl Disjunction for ast::Expr {
    fn left_of_or(&self) -> Option<&Self> {
        match self {
            ast::Expr::BinaryOp { left, op: BinaryOperator::Or, .. } => Some(left),
            _ => None,
        }
    }

    fn split_or(self, terms: &mut Vec<Self>) -> Self {
        let ast::Expr::BinaryOp { left, right, .. } = self else { return self };
        terms.push(*right);
        *left
    }

    fn or(self, right: Self) -> Self {
        ast::Expr::BinaryOp { left: self.into(), op: BinaryOperator::Or, right: right.into() }
    }
}

impl Disjunction for Expr {
    fn left_of_or(&self) -> Option<&Self> {
        match self {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, .. }) => Some(left),
            _ => None,
        }
    }

    fn split_or(self, terms: &mut Vec<Self>) -> Self {
        let Expr::BinaryExpr(BinaryExpr { left, right, .. }) = self else { return self };
        terms.push(*right);
        *left
    }

    fn or(self, right: Self) -> Self {
        Expr::or(self, right)
    }
}
