//! Builds the session, and finds the tables that the arguments name.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use datafusion::catalog::{CatalogProvider, SchemaProvider};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    LakeCatalog, LakeStores, TableSource, register, register_catalog, register_table,
};
use iceberg::TableIdent;
use itertools::Itertools;

use crate::args::SessionArgs;
use crate::failure::{Failure, Result};
use crate::pyiceberg::Config;

/// The stores and memory pool that the flags ask for.
pub fn runtime(args: &SessionArgs) -> Result<Arc<RuntimeEnv>> {
    // With --catalog, a table named by URL is read with that catalog's store settings too.
    let config = if args.catalog.is_some() { Config::load()? } else { Config::default() };
    let configured = args.catalog.as_deref().and_then(|name| config.catalog(name));
    let configured = configured.into_iter().flatten().map(|(k, v)| (k.as_str(), v.as_str()));
    let stores = LakeStores::new(configured.chain(args.properties()?));
    let mut builder = RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(stores));
    if let Some(limit) = args.memory_limit {
        builder = builder.with_memory_limit(limit, 1.0);
    }
    Ok(builder.build_arc()?)
}

/// A session with the feed's functions and no tables.
pub fn context(args: &SessionArgs, config: SessionConfig) -> Result<SessionContext> {
    let ctx = SessionContext::new_with_config_rt(config, runtime(args)?);
    register(&ctx)?;
    Ok(ctx)
}

/// Registers the tables and catalogs that `query` may name. No catalog is contacted.
pub async fn register_sources(ctx: &SessionContext, args: &SessionArgs, query: &str) -> Result<()> {
    let query = query.to_lowercase();
    let tables = args.tables()?;
    if let Some((name, _)) = tables.iter().duplicates_by(|(name, _)| *name).next() {
        return Err(Failure::WrongFlags(format!("--table names `{name}` twice")));
    }
    let parts_of = |text: &str| -> HashSet<String> {
        let parts = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        parts.filter(|part| !part.is_empty()).map(str::to_lowercase).collect()
    };
    let in_query = parts_of(&query);
    let mentioned = |name: &str| parts_of(name).is_subset(&in_query);
    // A query that mentions none has a typo, and its error should list them all.
    let any_mentioned = tables.iter().any(|(name, _)| mentioned(name));
    for (name, location) in tables.iter().filter(|(name, _)| !any_mentioned || mentioned(name)) {
        register_table(ctx, name, TableSource::path(*location)).await?;
    }
    // The name of a catalog's table always has a dot.
    if args.catalog.is_none() && !query.contains('.') {
        return Ok(());
    }

    let config = Config::load()?;
    let words: HashSet<_> =
        query.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).collect();
    let is_named = |name: &&String| {
        let prefix = format!("{name}.");
        words.iter().any(|word| word.starts_with(&prefix) && word[prefix.len()..].contains('.'))
    };
    let only_named = config.catalogs.keys().filter(is_named).exactly_one().ok();
    let chosen = args.catalog.as_ref().or(only_named).map_or(config.default_catalog(), |name| name);
    for (name, properties) in &config.catalogs {
        register_catalog(ctx, name, Arc::new(LakeCatalog::new(name, properties)));
    }
    match chosen_catalog(args, &config, chosen)? {
        Some(catalog) => register_catalog(ctx, &chosen.to_lowercase(), catalog),
        None if args.catalog.is_some() => return Err(unknown_catalog(&config, chosen)),
        None => {}
    }

    let session_catalog = ctx.copied_config().options().catalog.default_catalog.clone();
    let default = args.catalog.as_deref().unwrap_or(config.default_catalog()).to_lowercase();
    if let (Some(local), Some(lake)) = (ctx.catalog(&session_catalog), ctx.catalog(&default)) {
        ctx.register_catalog(session_catalog, Arc::new(LocalFirst { local, lake }));
    }
    Ok(())
}

/// The table that `read` or `log` names.
pub fn source(args: &SessionArgs, table: &str) -> Result<TableSource> {
    if let Some((name, location)) = args.tables()?.into_iter().find(|(name, _)| *name == table) {
        return Ok(TableSource::path(location).with_name(name));
    }
    let is_near = |(name, _): &(&str, &str)| strsim::damerau_levenshtein(table, name) <= 2;
    if let Some((name, _)) = args.tables()?.into_iter().find(is_near)
        && !table.contains(['/', '.'])
        && !Path::new(table).exists()
    {
        return Err(Failure::Error(format!("there is no table `{table}`; did you mean `{name}`?")));
    }
    let is_path = table.contains(['/', std::path::MAIN_SEPARATOR]) || !table.contains('.');
    if is_path || (args.catalog.is_none() && Path::new(table).exists()) {
        return Ok(TableSource::path(table));
    }

    let config = Config::load()?;
    let parts = name_parts(table);
    let is_catalog = |name: &str| match &args.catalog {
        Some(catalog) => catalog.eq_ignore_ascii_case(name),
        None => config.catalog(name).is_some(),
    };
    let (name, parts) = match parts.as_slice() {
        [first, rest @ ..] if rest.len() >= 2 && is_catalog(first) => (first.as_str(), rest),
        parts => (args.catalog.as_deref().unwrap_or(config.default_catalog()), parts),
    };
    let Some(catalog) = chosen_catalog(args, &config, name)? else {
        return Err(match (&args.catalog, parts) {
            (Some(_), _) => unknown_catalog(&config, name),
            (None, [first, _, _, ..]) => unknown_catalog(&config, first),
            (None, _) => Failure::Error(format!(
                "{table} is not a folder or file, and there is no default catalog; {}",
                how_to_choose(&config, "")
            )),
        });
    };
    let ident = TableIdent::from_strs(parts)
        .map_err(|_| Failure::WrongFlags(format!("{table} is not like NAMESPACE.TABLE")))?;
    Ok(TableSource::catalog(catalog, ident).with_name(table))
}

/// Splits a name at the dots that are outside double quotes.
fn name_parts(name: &str) -> Vec<String> {
    let mut quoted = false;
    let parts = name.split(|character| {
        quoted ^= character == '"';
        character == '.' && !quoted
    });
    parts.map(|part| part.replace('"', "")).collect()
}

/// The catalog `name` with `--property` applied. No other catalog gets those, as they may be secret.
fn chosen_catalog(
    args: &SessionArgs,
    config: &Config,
    name: &str,
) -> Result<Option<Arc<LakeCatalog>>> {
    let (configured, flags) = (config.catalog(name), args.properties()?);
    let is_defined = configured.is_some() || flags.iter().any(|(key, _)| *key == "uri");
    let configured = configured.into_iter().flatten().map(|(k, v)| (k.as_str(), v.as_str()));
    Ok(is_defined.then(|| Arc::new(LakeCatalog::new(name, configured.chain(flags)))))
}

fn unknown_catalog(config: &Config, name: &str) -> Failure {
    Failure::Error(format!("there is no catalog `{name}`; {}", how_to_choose(config, name)))
}

fn how_to_choose(config: &Config, given: &str) -> String {
    let names = || config.catalogs.keys();
    let nearest = names().map(|name| (strsim::damerau_levenshtein(given, name), name)).min();
    match nearest {
        None => "define one in .pyiceberg.yaml, or with --catalog NAME --property uri=…".to_owned(),
        Some((..=2, name)) if !given.is_empty() => format!("did you mean `{name}`?"),
        Some(_) => format!("--catalog can be {}", names().join(", ")),
    }
}

/// The session's own schemas, then the default catalog's namespaces.
#[derive(Debug)]
struct LocalFirst {
    local: Arc<dyn CatalogProvider>,
    lake: Arc<dyn CatalogProvider>,
}

impl CatalogProvider for LocalFirst {
    fn schema_names(&self) -> Vec<String> {
        self.local.schema_names()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        self.local.schema(name).or_else(|| self.lake.schema(name))
    }
}
