//! The one value that holds all that a session gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::catalog::{
    TableFunction as NamedFunction, TableFunctionImpl, TableProviderFactory,
};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::ScalarUDF;
use datafusion::logical_expr::planner::{ExprPlanner, RelationPlanner};
use datafusion::optimizer::{AnalyzerRule, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::{SessionConfig, SessionContext};
use itertools::Itertools;

use super::rebuild::rebuilt;
use crate::request::ChainPlanner;
use crate::sql::access::{AccessSettings, TableAccess};
use crate::sql::function::{CallPlanner, TableFunction, renamed, scalar_functions};
use crate::sql::function_names::Function;
use crate::sql::live;
use crate::sql::placed::{Place, Placed};
use crate::sql::resolve::IcebergFactory;
use crate::sql::rule::{
    GroupByViews, KeepDeletes, MarkFilters, MatchApplyOrder, NeedsGrant, OnePlan,
    ShallowExpressions, Spilling,
};
use crate::sql::workaround::{self, Scope};
use crate::storage::Caches;

/// Adds `changes()`, `change_events()`, `history()`, `diff()` and the other functions
/// to a session, with the rule that a filter on a feed keeps the deletes that it cannot judge.
///
/// It is short for `ChangesExtension::new().register(ctx)`.
pub fn register(ctx: &SessionContext) -> Result<()> {
    ChangesExtension::new().register(ctx)
}

/// The functions, rules and planners of this crate, and what an engine allows them to read.
///
/// Change its fields to move, wrap or leave out any of them.
///
/// ```
/// use datafusion::execution::SessionStateBuilder;
/// use datafusion_iceberg_changes::ChangesExtension;
///
/// let mut extension = ChangesExtension::new().with_function_name("changes", "table_changes");
/// extension.table_functions.remove("change_plan");
/// let state = extension.install(SessionStateBuilder::new_with_default_features()).build();
/// assert!(state.table_functions().contains_key("table_changes"));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChangesExtension {
    /// By the name that SQL calls each. Spark's clauses need `changes` and `table_at`, under any name.
    pub table_functions: BTreeMap<String, Arc<dyn TableFunctionImpl>>,
    /// `changed_columns` and the functions on variants.
    pub scalar_functions: Vec<Arc<ScalarUDF>>,
    /// By the word after `STORED AS`, in capitals.
    pub table_factories: BTreeMap<String, Arc<dyn TableProviderFactory>>,
    /// The first marks a query's own filters, so it must come before any rule that adds a policy.
    pub analyzer_rules: Vec<Placed<dyn AnalyzerRule + Send + Sync>>,
    /// The first makes those filters keep deletes, so it must come before any that rewrites them.
    pub optimizer_rules: Vec<Placed<dyn OptimizerRule + Send + Sync>>,
    /// Without them a feed takes no join's keys, and cannot follow its table.
    pub physical_optimizer_rules: Vec<Placed<dyn PhysicalOptimizerRule + Send + Sync>>,
    /// They go behind the session's own.
    pub expr_planners: Vec<Arc<dyn ExprPlanner>>,
    /// Whether to install the [`relation_planner`](Self::relation_planner).
    pub has_relation_planner: bool,
    scope: Scope,
    settings: AccessSettings,
}

impl Default for ChangesExtension {
    fn default() -> Self {
        Self::new()
    }
}

impl ChangesExtension {
    /// Everything under its usual name. SQL may name only the session's tables.
    pub fn new() -> Self {
        Self::with_scope(Scope::OurTables)
    }

    /// The same, but its workarounds for DataFusion's bugs apply to every query of the session, and
    /// not only to those that read a table through this crate.
    pub fn for_every_query() -> Self {
        Self::with_scope(Scope::EveryQuery)
    }

    fn with_scope(scope: Scope) -> Self {
        let function = |function: Function| {
            let value = Arc::new(TableFunction { function, needs_hook: false });
            (function.name().to_owned(), value as Arc<dyn TableFunctionImpl>)
        };
        let mut analyzer_rules = vec![
            Placed { rule: Arc::new(MarkFilters) as _, place: Place::First },
            Placed { rule: Arc::new(ShallowExpressions) as _, place: Place::First },
            Placed { rule: Arc::new(OnePlan) as _, place: Place::Last },
        ];
        analyzer_rules.extend(workaround::analyzer_rules(scope));
        let keep_deletes = vec![Placed { rule: Arc::new(KeepDeletes) as _, place: Place::First }];
        let for_speed = vec![
            Placed { rule: Arc::new(MatchApplyOrder) as _, place: Place::First },
            Placed { rule: Arc::new(GroupByViews) as _, place: Place::Before("SanityCheckPlan") },
        ];
        Self {
            table_functions: Function::ALL.into_iter().map(function).collect(),
            scalar_functions: scalar_functions().collect(),
            table_factories: [("ICEBERG".to_owned(), Arc::new(IcebergFactory) as _)].into(),
            analyzer_rules,
            optimizer_rules: [
                keep_deletes,
                workaround::optimizer_rules(scope),
                live::optimizer_rules(),
            ]
            .concat(),
            physical_optimizer_rules: [
                for_speed,
                workaround::physical_rules(scope),
                live::physical_rules(),
            ]
            .concat(),
            expr_planners: [vec![Arc::new(ChainPlanner) as _], workaround::expr_planners(scope)]
                .concat(),
            scope,
            has_relation_planner: true,
            settings: AccessSettings::default(),
        }
    }

    /// Lets SQL name a table by its path or URL, as [`SessionContext::enable_url_table`] does too.
    /// Whoever sends SQL can then read any Iceberg table that the session's stores reach, local
    /// files included, unless an [access hook](Self::with_access) refuses it.
    pub fn with_paths(mut self, allows_paths: bool) -> Self {
        self.settings.allows_paths = allows_paths;
        self
    }

    /// Lets `hook` decide on each Iceberg table that a query names.
    pub fn with_access(mut self, hook: Arc<dyn TableAccess>) -> Self {
        if self.settings.hook.replace(hook).is_none() {
            self.analyzer_rules.push(Placed { rule: Arc::new(NeedsGrant), place: Place::Last });
        }
        for value in self.table_functions.values_mut() {
            if let Some(&TableFunction { function, .. }) = TableFunction::of(value) {
                *value = Arc::new(TableFunction { function, needs_hook: true });
            }
        }
        self
    }

    /// Lets the joins of every query spill, and its windows hold a few partitions at a time, as
    /// inside a view. No codec can send those operators, and no rule that is added later knows them.
    pub fn with_spilling(mut self) -> Self {
        let rule = Placed { rule: Arc::new(Spilling) as _, place: Place::Last };
        self.physical_optimizer_rules.push(rule);
        self
    }

    /// Gives the table or scalar function `name` another name.
    pub fn with_function_name(mut self, name: &str, new_name: &str) -> Self {
        if let Some(function) = self.table_functions.remove(name) {
            self.table_functions.insert(new_name.to_owned(), function);
        }
        for function in self.scalar_functions.iter_mut().filter(|function| function.name() == name)
        {
            *function = Arc::new(renamed(function, new_name));
        }
        self
    }

    /// Lets the [`table_functions`](Self::table_functions), under the names that they have now, take
    /// named arguments, bare table names and Spark's clauses.
    pub fn relation_planner(&self) -> Arc<dyn RelationPlanner> {
        let functions = self.table_functions.iter().map(|(name, value)| {
            // One that an engine has wrapped is known by its name alone.
            let usual = Function::ALL.into_iter().find(|function| function.name() == name);
            let function = TableFunction::of(value).map(|ours| ours.function).or(usual);
            (name.clone(), function.unwrap_or(Function::Changes).tables())
        });
        Arc::new(CallPlanner { functions: functions.collect() })
    }

    /// One of the session's own optimizer rules, as [`install`](Self::install) leaves it. Two of
    /// DataFusion's fail queries on structs, and are turned off wherever the workarounds apply.
    pub fn mended(
        &self,
        rule: Arc<dyn OptimizerRule + Send + Sync>,
    ) -> Arc<dyn OptimizerRule + Send + Sync> {
        workaround::wrap_optimizer_rule(rule, self.scope)
    }

    /// Gives `config` the choices on paths and access, and default [`Caches`] unless it has some.
    /// It takes away neither paths nor a hook that `config` has.
    pub fn configure(&self, config: &mut SessionConfig) {
        let earlier = config.get_extension::<AccessSettings>().unwrap_or_default();
        config.set_extension(Arc::new(AccessSettings {
            allows_paths: self.settings.allows_paths || earlier.allows_paths,
            hook: self.settings.hook.clone().or(earlier.hook.clone()),
        }));
        config.set_extension(Caches::of(config));
    }

    /// Adds all of it to `builder`, but for the functions, factories and rules whose names are taken.
    ///
    /// Call it last: a builder's `with_config` and its like replace what it has.
    pub fn install(mut self, mut builder: SessionStateBuilder) -> SessionStateBuilder {
        self.configure(builder.config().get_or_insert_default());
        self.install_functions(&mut builder);
        let factories = builder.table_factories().get_or_insert_default();
        for (name, factory) in &self.table_factories {
            factories.entry(name.clone()).or_insert(factory.clone());
        }
        let rules = &mut builder.analyzer().get_or_insert_default().rules;
        Placed::insert_all(&self.analyzer_rules, rules, |rule| rule.name());
        let rules = &mut builder.optimizer().get_or_insert_default().rules;
        if rules.iter().all(|rule| rule.name() != KeepDeletes.name()) {
            rules.iter_mut().for_each(|rule| *rule = self.mended(rule.clone()));
        }
        Placed::insert_all(&self.optimizer_rules, rules, |rule| rule.name());
        let rules = &mut builder.physical_optimizers().get_or_insert_default().rules;
        Placed::insert_all(&self.physical_optimizer_rules, rules, |rule| rule.name());

        // Planners have no names.
        let planners = builder.expr_planners().get_or_insert_default();
        let theirs = planners.iter().map(|planner| format!("{planner:?}")).collect_vec();
        planners.extend(
            self.expr_planners.iter().filter(|p| !theirs.contains(&format!("{p:?}"))).cloned(),
        );
        let (planners, ours) =
            (builder.relation_planners().get_or_insert_default(), self.relation_planner());
        if self.has_relation_planner
            && planners.iter().all(|p| format!("{p:?}") != format!("{ours:?}"))
        {
            planners.insert(0, ours);
        }
        builder
    }

    /// Leaves `table_functions` with those that the session will have.
    fn install_functions(&mut self, builder: &mut SessionStateBuilder) {
        let functions = builder.table_functions().get_or_insert_default();
        self.table_functions.retain(|name, ours| match functions.get(name) {
            Some(theirs) => TableFunction::of(theirs.function()).is_some(),
            None => {
                functions
                    .insert(name.clone(), Arc::new(NamedFunction::new(name.clone(), ours.clone())));
                true
            }
        });
        let functions = builder.scalar_functions().get_or_insert_default();
        for ours in &self.scalar_functions {
            let has_name = |theirs: &Arc<ScalarUDF>| {
                theirs.name() == ours.name()
                    || theirs.aliases().iter().any(|name| name == ours.name())
            };
            if !functions.iter().any(has_name) {
                functions.push(ours.clone());
            }
        }
    }

    /// [Installs](Self::install) it in a session that has been built, which keeps its own functions,
    /// settings and prepared statements. A second call adds only what the session has lost.
    pub fn register(self, ctx: &SessionContext) -> Result<()> {
        let added =
            self.scalar_functions.iter().map(|function| function.name().to_owned()).collect_vec();
        let state = ctx.state_ref();
        let mut state = state.write();
        let mut new = rebuilt(&state, &added, |builder| self.clone().install(builder))?;
        // The builder turns off the default catalog, for any session made from this one's settings.
        *new.config_mut() = state.config().clone();
        self.configure(new.config_mut());
        *state = new;
        Ok(())
    }
}
