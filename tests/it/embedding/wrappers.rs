//! What engines put around a provider, for metrics or access control.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::TableProviderFilterPushDown::{self, Exact, Inexact, Unsupported};
use datafusion::logical_expr::{Expr, TableType, col, lit};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangesExtension, ChangesOptions, ChangesTableProvider, TableSource,
};
use itertools::Itertools;

use super::{ask, assert_refused, embedded, two_deletes};
use crate::harness::{config, register_on_scan, rows, run};
use crate::support::{TestTable, orders};

/// What a wrapper says of the filters that it is offered.
#[derive(Clone, Copy, Debug)]
pub enum Wrapping {
    HoldsBack,
    HandsOnAndChecks,
    HandsOn,
}

impl Wrapping {
    pub const ALL: [Self; 3] = [Self::HoldsBack, Self::HandsOnAndChecks, Self::HandsOn];
}

#[derive(Debug)]
pub(super) struct Wrapper {
    inner: Arc<dyn TableProvider>,
    wrapping: Wrapping,
    /// Some of the inner provider's columns.
    schema: SchemaRef,
    /// Filters of the wrapper's own.
    policy: Vec<Expr>,
}

impl Wrapper {
    pub fn new(inner: Arc<dyn TableProvider>, wrapping: Wrapping) -> Self {
        Self { schema: inner.schema(), inner, wrapping, policy: vec![] }
    }
}

#[async_trait]
impl TableProvider for Wrapper {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let answer = |inner| match (self.wrapping, inner) {
            (Wrapping::HoldsBack, _) | (_, Unsupported) => Unsupported,
            (Wrapping::HandsOnAndChecks, _) => Inexact,
            (Wrapping::HandsOn, _) => Exact,
        };
        Ok(self.inner.supports_filters_pushdown(filters)?.into_iter().map(answer).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let shown =
            projection.map_or(Ok(Schema::clone(&self.schema)), |at| self.schema.project(at))?;
        let inner = self.inner.schema();
        let projection = shown.fields().iter().map(|f| inner.index_of(f.name())).try_collect()?;
        self.inner.scan(session, Some(&projection), &[filters, &self.policy].concat(), limit).await
    }
}

#[derive(Debug)]
struct WrappingFunction(Arc<dyn TableFunctionImpl>, Wrapping);

impl TableFunctionImpl for WrappingFunction {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(Wrapper::new(self.0.call_with_args(call)?, self.1)))
    }
}

/// A session in which the provider of each call is wrapped.
pub fn wrapping_session(wrapping: Wrapping) -> SessionContext {
    let mut extension = ChangesExtension::new().with_paths(true);
    for function in extension.table_functions.values_mut() {
        *function = Arc::new(WrappingFunction(function.clone(), wrapping));
    }
    let ctx = SessionContext::new_with_config(config());
    extension.register(&ctx).unwrap();
    ctx
}

/// A session with the feed of two deletes as `f`, behind a wrapper that has had `change`.
async fn wrapped(wrapping: Wrapping, change: impl FnOnce(&mut Wrapper)) -> SessionContext {
    let ctx = embedded().await;
    let mut wrapper = Wrapper::new(Arc::new(two_deletes(&ctx).await), wrapping);
    change(&mut wrapper);
    ctx.register_table("f", Arc::new(wrapper)).unwrap();
    ctx
}

fn with_fields(wrapper: &mut Wrapper, field: impl Fn(&Arc<Field>) -> Option<Arc<Field>>) {
    let fields: Fields = wrapper.schema.fields().iter().filter_map(field).collect();
    wrapper.schema = Arc::new(Schema::new(fields));
}

#[tokio::test]
async fn a_wrapper_keeps_deletes_however_it_forwards_the_schema() {
    let changes: [fn(&mut Wrapper); 4] = [
        |_| {},
        |w| {
            with_fields(w, |f| {
                ["id", "country", "_change_type"].contains(&&**f.name()).then(|| f.clone())
            })
        },
        |w| {
            with_fields(w, |f| {
                Some(Field::new(f.name(), f.data_type().clone(), f.is_nullable()).into())
            })
        },
        |w| w.inner = Arc::new(Wrapper::new(w.inner.clone(), Wrapping::HandsOn)),
    ];
    for (wrapping, change) in Wrapping::ALL.into_iter().cartesian_product(changes) {
        let ctx = wrapped(wrapping, change).await;
        for predicate in ["country = 'SE'", "country IN (SELECT 'SE')", "country = (SELECT 'SE')"] {
            let query = format!("SELECT id FROM f WHERE {predicate}");
            assert_eq!(ask(&ctx, &query).await, "4,7", "{wrapping:?}: {query}");
        }
        ctx.sql("PREPARE q(VARCHAR) AS SELECT id FROM f WHERE country = $1").await.unwrap();
        assert_eq!(ask(&ctx, "EXECUTE q('NO')").await, "4");
        // Its plan is analyzed twice, and the join's condition stays plain SQL.
        let join = "SELECT id FROM f JOIN (VALUES (4), (7)) v(n) ON id = n AND country = 'SE'";
        ctx.sql(&format!("CREATE TABLE joined AS {join}")).await.unwrap();
        assert_eq!(ask(&ctx, "SELECT id FROM joined").await, "7");
    }
}

#[tokio::test]
async fn a_wrapper_that_hides_the_change_type_is_refused() {
    let hide = |w: &mut _| with_fields(w, |f| (f.name() != "_change_type").then(|| f.clone()));
    let ctx = wrapped(Wrapping::HoldsBack, hide).await;
    assert_refused(&ctx, "SELECT id FROM f WHERE country = 'SE'", "did not meet this feed").await;
}

#[tokio::test]
async fn a_wrappers_own_filter_is_strict() {
    for wrapping in Wrapping::ALL {
        let ctx = wrapped(wrapping, |w| w.policy.push(col("country").eq(lit("SE")))).await;
        assert_eq!(ask(&ctx, "SELECT id FROM f").await, "7");
        assert_eq!(ask(&ctx, "SELECT id FROM f WHERE country = 'SE'").await, "7");
    }
}

#[tokio::test]
async fn a_wrapped_view_keeps_deletes() {
    let ctx = embedded().await;
    let feed = "changes(orders, 'seq:3', 'seq:4')";
    ctx.sql(&format!("CREATE VIEW v AS SELECT id, country, _change_type FROM {feed}"))
        .await
        .unwrap();
    for (name, wrapping) in ["a", "b", "c"].into_iter().zip(Wrapping::ALL) {
        let view = ctx.table_provider("v").await.unwrap();
        ctx.register_table(name, Arc::new(Wrapper::new(view, wrapping))).unwrap();
        assert_eq!(ask(&ctx, &format!("SELECT id FROM {name} WHERE country = 'SE'")).await, "4,7");
    }
}

#[tokio::test]
async fn a_function_does_not_read_past_a_wrapper() {
    let ctx = embedded().await;
    let wrapper = Wrapper::new(ctx.table_provider("orders").await.unwrap(), Wrapping::HandsOn);
    ctx.register_table("guarded", Arc::new(wrapper)).unwrap();
    assert_refused(&ctx, "SELECT * FROM changes(guarded, NULL)", "not an Iceberg table").await;
}

#[tokio::test]
async fn a_filter_that_is_handed_on_still_skips_files() {
    let mut table = TestTable::new(2, orders());
    for start in [0, 10, 20] {
        table.append(&table.generate(start..start + 10, &["i"]));
    }
    let query = format!("SELECT id FROM changes('{}', NULL) WHERE id = 15", table.path());
    let outcome = run(&wrapping_session(Wrapping::HandsOn), &query).await;
    assert_eq!((outcome.rows(), outcome.metric("files_read")), (vec!["15".to_owned()], 1));
}

#[tokio::test]
async fn wrapped_and_bare_scans_see_one_version() {
    let (ctx, mut table) = (crate::harness::session(), TestTable::new(2, orders()));
    table.append(&table.generate(0..1, &["i"]));
    let (path, state) = (table.path().to_owned(), ctx.state());
    let (source, options) = (TableSource::path(&path), ChangesOptions::new());
    let feed = ChangesTableProvider::try_new(&state, source, Bound::Open, Bound::Open, options);
    let wrapper = Wrapper::new(Arc::new(feed.await.unwrap()), Wrapping::HandsOn);
    ctx.register_table("f", Arc::new(wrapper)).unwrap();
    let table = parking_lot::Mutex::new(table);
    register_on_scan(&ctx, move || {
        let mut table = table.lock();
        let row = table.generate(1..2, &["i"]);
        table.append(&row);
    });
    let query = format!(
        "SELECT id FROM f UNION ALL SELECT n FROM on_scan UNION ALL SELECT id FROM changes('{path}', NULL)"
    );
    assert_eq!(rows(&ctx, &query).await, ["0", "0"]);
}
