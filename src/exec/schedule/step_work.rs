//! One partition's share of a step, as plain data.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::file_group::FileGroup;
use crate::model::Sides;
use crate::plan::FileChange;
use crate::request::Commit;
use crate::table::ContentFile;

/// Each busy partition's share of the steps, in order.
pub(crate) type Partitions = Vec<Vec<Arc<StepWork>>>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StepWork {
    pub commit: Commit,
    /// The index of the step's equality run.
    pub run: Option<usize>,
    pub key_deletes: Vec<Arc<ContentFile>>,
    /// Whether the rows that key-only deletes reach are left to them.
    pub has_key_deletes: bool,
    /// Whether it takes the step's deletes from the run's carried files. They are compared with
    /// the one group of `compared`, if there is one.
    pub deletes_carried_rows: bool,
    /// Whether it is labelled as a compaction, and so is likely to change no row.
    pub is_compaction: bool,
    /// The files that need no comparing.
    pub streamed: Sides<Vec<FilePart>>,
    pub compared: Vec<FileGroup>,
    /// About how much it reads.
    pub bytes: u64,
}

/// A changed file, or a range of its rows.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FilePart {
    pub change: FileChange,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<Range<u32>>,
}

impl StepWork {
    pub fn changes(&self) -> impl Iterator<Item = &FileChange> {
        let streamed = self.streamed.deletes.iter().chain(&self.streamed.inserts);
        streamed.map(|part| &part.change).chain(self.compared.iter().flat_map(FileGroup::changes))
    }
}
