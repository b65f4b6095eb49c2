//! What a feed will read, as plain data.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use iceberg::spec::NestedFieldRef;
use serde::{Deserialize, Serialize};

use crate::model::Sides;
use crate::table::ContentFile;

/// The steps of a window, and the files that each must read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeltaPlan {
    /// The table's name.
    pub table: String,
    /// The snapshot that the window starts after; `None` is the empty table.
    pub from: Option<i64>,
    /// The snapshot that it ends at, and so the next cursor.
    pub to: Option<i64>,
    /// In apply order.
    pub steps: Vec<Step>,
    /// The stretches of steps that resolve equality deletes to rows.
    pub(crate) equality_runs: Vec<Arc<EqualityRun>>,
    /// Fallbacks that concern the table rather than a step.
    pub fell_back: Vec<Fallback>,
}

/// The change from one snapshot to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Its index in the window.
    pub ordinal: i32,
    /// The snapshot before; `None` is the empty table.
    pub base: Option<i64>,
    /// The snapshot after.
    pub head: i64,
    /// The head's sequence number.
    pub sequence_number: i64,
    /// The head's commit time, in milliseconds since the Unix epoch.
    pub timestamp_ms: i64,
    /// The head's operation, such as `append`.
    pub operation: Option<String>,
    /// How its rows are found.
    pub strategy: Strategy,
    /// Files whose lost rows are deletes as they stand.
    pub delete_only: Vec<FileChange>,
    /// Files whose new rows are inserts as they stand.
    pub insert_only: Vec<FileChange>,
    /// Files whose lost and new rows may cancel or pair.
    pub compared: Vec<FileChange>,
    /// Equality delete files that come out as key-only rows.
    pub key_deletes: Vec<Arc<ContentFile>>,
    /// Whether it also deletes rows of the files that its equality run carries.
    pub(crate) deletes_carried_rows: bool,
    /// Its fallbacks.
    pub fell_back: Vec<Fallback>,
}

/// How a step's rows are found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// No file changed, or filters rule out those that did.
    #[default]
    Empty,
    /// A compaction that is trusted to change no row.
    Compaction,
    /// Rows are passed on as they are read.
    Stream,
    /// Some lost rows are compared with new rows.
    Compare,
    /// Equality deletes come out as keys, and nothing is compared.
    Keys,
}

/// A data file that was added or removed, or whose deletes changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileChange {
    /// The data file.
    pub file: Arc<ContentFile>,
    /// Its position deletes or vector at the base; `None` if it is not in the base.
    pub base: Option<Vec<Arc<ContentFile>>>,
    /// The same at the head.
    pub head: Option<Vec<Arc<ContentFile>>>,
    /// Whether equality deletes may apply to it.
    pub has_equality_deletes: bool,
    /// Whether it may have rows on each side.
    pub(crate) may_have: Sides<bool>,
}

/// Consecutive steps whose equality deletes are resolved by one scan of each data file's keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EqualityRun {
    /// The ordinals of its steps.
    pub steps: Range<usize>,
    /// The equality delete files that may apply to the files it reads.
    pub deletes: Vec<EqualityDelete>,
    /// Files that lose rows to these deletes while nothing else about them changes.
    pub carried: Vec<CarriedFile>,
    /// For each set of key fields, the columns that hold them, cut down to them.
    pub keys: Vec<(Vec<i32>, Vec<NestedFieldRef>)>,
}

/// An equality delete file, and when it is live.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EqualityDelete {
    /// The delete file.
    pub file: Arc<ContentFile>,
    /// When it is live.
    pub lifetime: Lifetime,
}

/// When an equality delete file is live within its run. Earlier starts sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Lifetime {
    /// At the base only. A step that removes such a file is a run of its own.
    Removed,
    /// From the first base on.
    Throughout,
    /// From the head of the step with this ordinal on.
    AddedIn(usize),
}

/// A data file that stays as it is through some steps, but for equality deletes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CarriedFile {
    /// The data file.
    pub file: Arc<ContentFile>,
    /// Its position deletes or vector in those steps.
    pub position_deletes: Vec<Arc<ContentFile>>,
    /// The ordinals of those steps.
    pub steps: Range<usize>,
}

/// A departure from the usual way. The feed is still exact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fallback {
    /// The table's folder has no usable version hint, so its highest version was read.
    NoVersionHint {
        /// The metadata file's name.
        file: String,
    },
    /// A step's base is not its head's parent.
    Bridge {
        /// The base.
        from: i64,
        /// The head.
        to: i64,
    },
    /// The window starts at a snapshot that no reader ever saw, so it has only part of a commit.
    InsideTransaction {
        /// That snapshot.
        from: i64,
    },
    /// Key-only deletes would be wrong for a step, so it has whole rows.
    WholeRows {
        /// Why they would be wrong.
        reason: String,
    },
}

impl DeltaPlan {
    /// The table's fallbacks, then those of each step.
    pub fn fallbacks(&self) -> impl Iterator<Item = &Fallback> {
        self.fell_back.iter().chain(self.steps.iter().flat_map(|step| &step.fell_back))
    }

    /// The run that holds the step at `ordinal`, and its index.
    pub(crate) fn run_of(&self, ordinal: usize) -> Option<(usize, &Arc<EqualityRun>)> {
        let at = self.equality_runs.partition_point(|run| run.steps.end <= ordinal);
        self.equality_runs.get(at).filter(|run| run.steps.contains(&ordinal)).map(|run| (at, run))
    }

    /// The data and delete files that the step at `ordinal` may read, each once. What the
    /// steps of a run share counts towards the first of them that needs it.
    pub fn files(&self, ordinal: usize) -> impl Iterator<Item = &Arc<ContentFile>> {
        let own = self.steps.get(ordinal).into_iter().flat_map(Step::files);
        let shared = self.run_of(ordinal).into_iter().flat_map(move |(_, run)| {
            let deletes = run.deletes.iter().filter(move |delete| match delete.lifetime {
                Lifetime::AddedIn(added) => added == ordinal,
                _ => run.steps.start == ordinal,
            });
            let carried = run.carried.iter().filter(move |carried| carried.steps.start == ordinal);
            let carried =
                carried.flat_map(|carried| carried.position_deletes.iter().chain([&carried.file]));
            deletes.map(|delete| &delete.file).chain(carried)
        });
        once_each(own.chain(shared))
    }
}

impl Step {
    /// The changed data files.
    pub fn changes(&self) -> impl Iterator<Item = &FileChange> {
        self.delete_only.iter().chain(&self.compared).chain(&self.insert_only)
    }

    /// The size of the changed data files and their position and key-only deletes.
    pub fn bytes(&self) -> u64 {
        once_each(self.files()).fold(0, |sum, file| sum.saturating_add(file.bytes()))
    }

    fn files(&self) -> impl Iterator<Item = &Arc<ContentFile>> {
        self.changes().flat_map(FileChange::files).chain(&self.key_deletes)
    }
}

impl FileChange {
    pub(crate) fn new(
        file: Arc<ContentFile>,
        base: Option<Vec<Arc<ContentFile>>>,
        head: Option<Vec<Arc<ContentFile>>>,
    ) -> Self {
        let may_have = match (&base, &head) {
            (Some(base), Some(head)) => {
                let common = common_prefix(base, head);
                let (base, head) = (&base[common..], &head[common..]);
                Sides { deletes: has_others(head, base), inserts: has_others(base, head) }
            }
            _ => Sides { deletes: base.is_some(), inserts: head.is_some() },
        };
        Self { file, base, head, has_equality_deletes: false, may_have }
    }

    /// The data file and its position deletes.
    fn files(&self) -> impl Iterator<Item = &Arc<ContentFile>> {
        let [base, head] =
            [&self.base, &self.head].map(|files| files.as_deref().unwrap_or_default());
        base.iter().chain(&head[common_prefix(base, head)..]).chain([&self.file])
    }
}

/// How many leading files two lists share. A file's deletes mostly grow at their end.
pub(crate) fn common_prefix(some: &[Arc<ContentFile>], others: &[Arc<ContentFile>]) -> usize {
    let pairs = some.iter().zip(others);
    pairs.take_while(|(a, b)| Arc::ptr_eq(a, b) || a.identity() == b.identity()).count()
}

/// Whether any of `files` is not among `known`.
fn has_others(files: &[Arc<ContentFile>], known: &[Arc<ContentFile>]) -> bool {
    let known: HashSet<_> = known.iter().map(|file| file.identity()).collect();
    files.iter().any(|file| !known.contains(&file.identity()))
}

fn once_each<'a>(
    files: impl Iterator<Item = &'a Arc<ContentFile>>,
) -> impl Iterator<Item = &'a Arc<ContentFile>> {
    let mut seen = HashSet::default();
    files.filter(move |file| seen.insert(file.identity()))
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Strategy::Empty => "empty",
            Strategy::Compaction => "compaction",
            Strategy::Stream => "stream",
            Strategy::Compare => "compare",
            Strategy::Keys => "keys",
        })
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fallback::NoVersionHint { file } => {
                write!(
                    f,
                    "no version hint, so the highest version was read ({})",
                    file.escape_debug()
                )
            }
            Fallback::Bridge { from, to } => {
                write!(f, "bridge from snapshot {from}, which is not the parent of {to}")
            }
            Fallback::InsideTransaction { from } => write!(
                f,
                "`from` lies inside a transaction, so part of its commit is missing; \
                 '{from}~1' is the commit before"
            ),
            Fallback::WholeRows { reason } => write!(f, "whole rows instead of keys: {reason}"),
        }
    }
}
