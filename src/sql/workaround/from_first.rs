//! Reads `FROM t` as `SELECT * FROM t`.
//!
//! DataFusion parses it and selects no column, so a feed seems to be empty:
//! <https://github.com/apache/datafusion/pull/17520>. Only this crate's parser can mend that.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Select, SelectFlavor, SelectItem, VisitMut, VisitorMut};

pub(crate) fn select_all_where_unsaid(syntax: &mut impl VisitMut) {
    let ControlFlow::Continue(()) = syntax.visit(&mut SelectAll);
}

struct SelectAll;

impl VisitorMut for SelectAll {
    type Break = Infallible;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Infallible> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        ControlFlow::Continue(())
    }
}
