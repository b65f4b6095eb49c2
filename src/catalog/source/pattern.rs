//! The tables of a namespace whose names match a pattern.

use iceberg::TableIdent;

use super::table_source::TableSource;
use crate::catalog::locator::CatalogRef;
use crate::model::Result;

/// Tables of one namespace, by a name in which `*` stands for any text, as in `prod.shop.*`.
///
/// ```
/// use datafusion_iceberg_changes::{TablePattern, TableResolver};
///
/// let tables = TableResolver::new().with_catalog("prod").with_property("uri", "sqlite:///prod.db")?;
/// assert!(TablePattern::of(&tables.source("shop.order_*")?).is_some());
/// assert!(TablePattern::of(&tables.source("shop.orders")?).is_none());
/// # Ok::<(), datafusion_iceberg_changes::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TablePattern {
    source: TableSource,
    catalog: CatalogRef,
    ident: TableIdent,
}

impl TablePattern {
    /// The pattern that `source` is, if it is of a catalog and its own name has a `*`.
    pub fn of(source: &TableSource) -> Option<Self> {
        let (catalog, ident) = source.in_catalog().filter(|(_, ident)| ident.name.contains('*'))?;
        Some(TablePattern {
            source: source.clone(),
            catalog: catalog.clone(),
            ident: ident.clone(),
        })
    }

    /// The name used in errors.
    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// The Iceberg tables that match now, by name. None of them is loaded.
    pub async fn tables(&self) -> Result<Vec<TableSource>> {
        let names = self.catalog.locator.tables(self.ident.namespace()).await;
        let mut names = names.map_err(|error| error.in_table(self.name()))?;
        names.retain(|name| matches(&self.ident.name, name));
        names.sort();
        Ok(names.iter().map(|name| self.table(name)).collect())
    }

    /// Whether it would match a table with this [full name](TableSource::full_name).
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn covers(&self, full_name: &str) -> bool {
        let namespace = self.table("").full_name().unwrap_or_default();
        let name = full_name
            .strip_prefix(&namespace)
            .filter(|name| name.starts_with('"') || !name.contains('.'));
        name.is_some_and(|name| matches(&self.ident.name, name.trim_matches('"')))
    }

    /// It is named as the pattern was typed.
    fn table(&self, name: &str) -> TableSource {
        let ident = TableIdent::new(self.ident.namespace.clone(), name.to_owned());
        let start = self.name().strip_suffix(&self.ident.name);
        let typed = start.map_or_else(|| ident.to_string(), |start| format!("{start}{name}"));
        self.source.beside(self.catalog.clone(), ident).with_name(typed)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        let matching = |pattern| {
            ["a", "aba", "order_lines", "orders"].map(|name| super::matches(pattern, name))
        };
        assert_eq!(matching("*"), [true; 4]);
        assert_eq!(matching("a*a"), [false, true, false, false]);
        assert_eq!(matching("order*_*s"), [false, false, true, false]);
    }
}
