//! Renews credentials that another client got from a REST catalog. It connects only when it must.

use async_trait::async_trait;
use iceberg::TableIdent;
use tokio::sync::OnceCell;

use super::client::RestCatalog;
use crate::catalog::client::settings::Settings;
use crate::model::Result;
use crate::storage::{Properties, ScopedStores, Scopes, Vendor};

/// The stores of `table`, which start with `vended`, unless the catalog has to sign.
pub(in crate::catalog) fn renewed_stores(
    catalog: Settings,
    table: TableIdent,
    vended: &Properties,
) -> ScopedStores {
    let is_signed = vended.asks_for_remote_signing() == Some(true);
    let first = (!is_signed).then(|| Scopes::new(vended, &[], None));
    ScopedStores::vended(first, Box::new(LazyVendor { catalog, table, client: OnceCell::new() }))
}

struct LazyVendor {
    catalog: Settings,
    table: TableIdent,
    client: OnceCell<RestCatalog>,
}

#[async_trait]
impl Vendor for LazyVendor {
    async fn vend(&self) -> Result<Scopes> {
        let client = self.client.get_or_try_init(|| RestCatalog::connect(self.catalog.clone()));
        client.await?.vendor_of(&self.table)?.vend().await
    }
}
