//! The cheapest way to read a window for a replica that needs only the state at its end.
//!
//! One netted step skips all that later commits undid. Single steps are cheaper only where they
//! spare reading: a trusted compaction, or equality deletes on the replica's own key.

use itertools::Itertools;

use crate::model::{ChangesOptions, Compactions, Deletes, Output, Pairing, Result};
use crate::plan::DeltaPlan;
use crate::request::{Bounds, Window};
use crate::table::{LoadedTable, Snapshot};

pub(super) struct ReplicaMethod {
    /// The field ids of the replica's key. The replica pairs updates by it, so the feed does not.
    pub key: Vec<i32>,
    /// Worth trying first, and right if the plan [`deletes_only_by_key`](Self::deletes_only_by_key).
    pub by_keys: Option<ChangesOptions>,
    pub whole_rows: ChangesOptions,
}

impl ReplicaMethod {
    /// Summaries only choose between ways that are all exact.
    pub async fn choose(
        table: &LoadedTable,
        bounds: &Bounds,
        options: &ChangesOptions,
        schema_id: i32,
    ) -> Result<Self> {
        let key = match Output::bind(options, &*table.schema(schema_id)?, false)?.pairing {
            Pairing::Key(ids) => ids,
            Pairing::None | Pairing::RowId => Vec::new(),
        };
        let unpaired = ChangesOptions { key: None, updates: Some(false), ..options.clone() };
        let window = Window::resolve(table, bounds, &unpaired.clone().with_net(true)).await?;
        let snapshots = table.snapshots_between(window.from, window.to);
        let any = |test: fn(&Snapshot) -> bool| !options.net && snapshots.iter().copied().any(test);
        let skips_compactions = options.compactions == Compactions::Trust
            && any(|snapshot| snapshot.operation() == Some("replace"));
        let has_key_deletes = !key.is_empty() && any(may_add_equality_deletes);
        Ok(ReplicaMethod {
            by_keys: has_key_deletes.then(|| unpaired.clone().with_deletes(Deletes::Keys)),
            whole_rows: unpaired.with_net(!skips_compactions),
            key,
        })
    }

    /// Whether `plan` has equality deletes, and all are on the key.
    pub fn deletes_only_by_key(&self, plan: &DeltaPlan) -> bool {
        let mut files = plan.steps.iter().flat_map(|step| &step.key_deletes).peekable();
        files.peek().is_some()
            && files.all(|file| {
                file.equality_ids().unwrap_or_default().iter().sorted().eq(self.key.iter().sorted())
            })
    }
}

fn may_add_equality_deletes(snapshot: &Snapshot) -> bool {
    match snapshot.summary("added-equality-deletes") {
        Some(count) => count != "0",
        None => snapshot.summary("total-equality-deletes").is_none(),
    }
}
