//! The live files of one snapshot, read only as far as they are needed.
//!
//! A step is the difference of two live sets. Manifests in both lists hold the same files, so
//! only the others are read for it. DELETED entries and summaries play no part: writers omit
//! them or get them wrong.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::model::{Error, Result};
use crate::table::LoadedTable;
use crate::table::{
    Content, ContentFile, Manifest, ManifestFile, ManifestList, Partition, read_manifest,
};

/// How many metadata files are fetched at once.
pub(super) const FETCHES_AT_ONCE: usize = 48;

type File = Arc<ContentFile>;
pub(super) type Loaded = Vec<(Arc<ManifestFile>, Arc<Manifest>)>;

/// Fetches and decodes `manifests` on all cores.
pub(super) async fn load(table: &LoadedTable, manifests: Vec<Arc<ManifestFile>>) -> Result<Loaded> {
    let reads = manifests.into_iter().map(|manifest| {
        let (files, metadata) = (table.files.clone(), table.metadata.clone());
        spawned(async move {
            Ok((manifest.clone(), read_manifest(&files, &metadata, &manifest).await?))
        })
    });
    stream::iter(reads.collect_vec()).buffered(FETCHES_AT_ONCE).try_collect().await
}

/// Runs `work` as a task of its own, from the first poll until it ends or is dropped.
pub(super) async fn spawned<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task = SpawnedTask::spawn(tracing::Instrument::in_current_span(work));
    task.await.map_err(|error| Error::bug(error.to_string()))?
}

/// The manifests of `list` that `other` lacks.
pub(super) fn only_in(list: &ManifestList, other: &ManifestList) -> Vec<Arc<ManifestFile>> {
    let mut seen: foldhash::HashSet<_> = other.iter().map(|manifest| manifest.identity()).collect();
    list.iter().filter(|manifest| seen.insert(manifest.identity())).cloned().collect()
}

/// The files that a step adds and removes.
#[derive(Default)]
pub(super) struct Difference {
    pub removed: Vec<File>,
    pub added: Vec<File>,
}

impl Difference {
    pub fn removed_data(&self) -> impl Iterator<Item = &File> {
        self.removed.iter().filter(|file| file.content == Content::Data)
    }

    pub fn added_data(&self) -> impl Iterator<Item = &File> {
        self.added.iter().filter(|file| file.content == Content::Data)
    }

    pub fn removed_equality(&self) -> impl Iterator<Item = &File> {
        self.removed.iter().filter(|file| file.equality_ids().is_some())
    }

    pub fn added_equality(&self) -> impl Iterator<Item = &File> {
        self.added.iter().filter(|file| file.equality_ids().is_some())
    }

    /// Position delete files and vectors that came or went.
    pub fn changed_positions(&self) -> impl Iterator<Item = &File> {
        let changed = self.removed.iter().chain(&self.added);
        changed.filter(|file| {
            matches!(file.content, Content::PositionDeletes | Content::DeletionVector(_))
        })
    }
}

#[derive(Default)]
pub(super) struct Live {
    pub list: ManifestList,
    /// The manifests of `list` whose files are in `index`, by path.
    loaded: foldhash::HashMap<String, Arc<Manifest>>,
    index: foldhash::HashMap<Shelf, Vec<File>>,
}

/// Where a file is found in the index.
#[derive(PartialEq, Eq, Hash)]
enum Shelf {
    Data(String),
    DeletesOfFile(String),
    DeletesOfPartition(Partition),
    Equality,
}

impl Shelf {
    fn of(file: &ContentFile) -> Shelf {
        match (&file.content, &file.referenced_file) {
            (Content::Data, _) => Shelf::Data(file.path.clone()),
            (Content::EqualityDeletes(_), _) => Shelf::Equality,
            (_, Some(data_file)) => Shelf::DeletesOfFile(data_file.clone()),
            (_, None) => Shelf::DeletesOfPartition(file.partition.clone()),
        }
    }
}

impl Live {
    /// The manifests that `wanted` picks and that are not read yet.
    pub fn unread(&self, wanted: impl Fn(&ManifestFile) -> bool) -> Vec<Arc<ManifestFile>> {
        let unread = self
            .list
            .iter()
            .filter(|manifest| wanted(manifest) && !self.loaded.contains_key(&manifest.path));
        unread.cloned().collect()
    }

    pub fn insert(&mut self, manifests: Loaded) {
        for (manifest, files) in manifests {
            if self.loaded.insert(manifest.path.clone(), files.clone()).is_none() {
                files.iter().for_each(|file| {
                    self.index.entry(Shelf::of(file)).or_default().push(file.clone())
                });
            }
        }
    }

    /// What replacing the manifests `gone`, which have been read, with `new` does to the files.
    pub fn difference(&self, gone: &[Arc<ManifestFile>], new: &Loaded) -> Difference {
        let old = || {
            gone.iter()
                .filter_map(|manifest| self.loaded.get(&manifest.path))
                .flat_map(|files| files.iter())
        };
        let new = || new.iter().flat_map(|(_, files)| files.iter());
        Difference { removed: surplus(old(), new()), added: surplus(new(), old()) }
    }

    /// Moves on to the snapshot with `list`, which lacks the manifests `gone`.
    pub fn advance(&mut self, list: ManifestList, gone: &[Arc<ManifestFile>]) {
        let unloaded =
            gone.iter().filter_map(|manifest| self.loaded.remove(&manifest.path)).collect_vec();
        let mut by_shelf: HashMap<Shelf, HashSet<*const ContentFile>> = HashMap::new();
        for file in unloaded.iter().flat_map(|files| files.iter()) {
            by_shelf.entry(Shelf::of(file)).or_default().insert(Arc::as_ptr(file));
        }
        for (shelf, leaving) in by_shelf {
            if let Some(files) = self.index.get_mut(&shelf) {
                files.retain(|file| !leaving.contains(&Arc::as_ptr(file)));
                if files.is_empty() {
                    self.index.remove(&shelf);
                }
            }
        }
        self.list = list;
    }

    fn on(&self, shelf: &Shelf) -> &[File] {
        self.index.get(shelf).map_or(&[], Vec::as_slice)
    }

    /// The data files read so far.
    pub fn data(&self) -> impl Iterator<Item = &File> {
        self.index
            .iter()
            .filter(|(shelf, _)| matches!(shelf, Shelf::Data(_)))
            .flat_map(|(_, files)| files)
    }

    pub fn data_at(&self, path: &str) -> &[File] {
        self.on(&Shelf::Data(path.to_owned()))
    }

    pub fn equality_deletes(&self) -> &[File] {
        self.on(&Shelf::Equality)
    }

    /// The vector of `data`, or else its position delete files: a vector holds all of theirs.
    pub fn position_deletes(&self, data: &ContentFile) -> Vec<File> {
        let of_file = self.on(&Shelf::DeletesOfFile(data.path.clone()));
        let of_partition = self.on(&Shelf::DeletesOfPartition(data.partition.clone()));
        let applying =
            of_file.iter().chain(of_partition).filter(|deletes| deletes.may_name(data)).cloned();
        let (vectors, files): (Vec<_>, _) =
            applying.partition(|file| matches!(file.content, Content::DeletionVector(_)));
        if vectors.is_empty() { files } else { vectors }
    }
}

/// `files` less `others`, as multisets.
pub(super) fn surplus<'a>(
    files: impl Iterator<Item = &'a File>,
    others: impl Iterator<Item = &'a File>,
) -> Vec<File> {
    let mut files = files.peekable();
    if files.peek().is_none() {
        return vec![];
    }
    let mut matches: foldhash::HashMap<_, usize> = Default::default();
    others.for_each(|file| *matches.entry(file.identity()).or_default() += 1);
    let unmatched = files.filter(|file| match matches.get_mut(&file.identity()) {
        Some(left @ 1..) => {
            *left -= 1;
            false
        }
        _ => true,
    });
    unmatched.cloned().collect()
}
