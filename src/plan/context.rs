//! What stays the same while a window is planned, and which files a query's filters rule out.

use std::sync::atomic::AtomicBool;

use super::delta_plan::{FileChange, Step, Strategy};
use super::evidence::{ManifestEvidence, Trust};
use crate::format::FileReader;
use crate::model::{Output, PruningPredicate, Side, Sides};
use crate::request::{Pushdown, Window};
use crate::table::ContentFile;

pub(super) struct Context<'a> {
    pub window: &'a Window<'a>,
    pub output: &'a Output,
    pub pushdown: &'a Pushdown,
    pub reader: &'a FileReader,
    pub evidence: ManifestEvidence<'a>,
    /// Whether every manifest is read to learn if it holds data or deletes.
    pub checks_labels: bool,
    /// Set at the first sign that a manifest list is wrong about that.
    pub doubts_labels: AtomicBool,
}

impl Context<'_> {
    /// Whether `file` may hold a row that passes `test`. If not, it is counted as skipped.
    pub fn passes(&self, file: &ContentFile, test: &PruningPredicate, trust: Trust) -> bool {
        let passes = test.may_hold(&self.evidence.of_file(file, trust));
        if !passes {
            self.skip(file);
        }
        passes
    }

    pub fn skip(&self, file: &ContentFile) {
        self.reader.files.metrics.files_skipped.add(1);
        self.reader.files.metrics.bytes_skipped.add(file.bytes() as usize);
    }

    /// Sorts a step's changed files by how they are read. Where it both loses and gains rows, all
    /// of them are compared: bounds and partition values that say otherwise may be wrong.
    pub fn arrange(&self, step: &mut Step, mut changes: Vec<FileChange>, trust: Trust) {
        changes.sort_by(|a, b| {
            (a.file.sequence_number, &a.file.path).cmp(&(b.file.sequence_number, &b.file.path))
        });
        let has = Sides::from_fn(|side| changes.iter().any(|change| change.may_have[side]));
        let has_deletes = has.deletes || step.deletes_carried_rows;
        if has_deletes && has.inserts && step.strategy != Strategy::Keys {
            step.compared = changes;
            step.strategy = Strategy::Compare;
            return;
        }
        let wanted = self.pushdown.wanted[step.ordinal as usize];
        let streamed = Sides::from_fn(|side| {
            let is_read = |change: &&FileChange| {
                if !wanted[side] {
                    self.skip(&change.file);
                }
                wanted[side] && self.passes(&change.file, &self.pushdown.one_side[side], trust)
            };
            changes.iter().filter(|change| change.may_have[side]).filter(is_read).cloned().collect()
        });
        (step.delete_only, step.insert_only) = (streamed.deletes, streamed.inserts);
        step.deletes_carried_rows &= wanted[Side::Delete];
        let has_rows = step.deletes_carried_rows || step.changes().next().is_some();
        if step.strategy == Strategy::Empty && has_rows {
            step.strategy = Strategy::Stream;
        }
    }
}
