//! The live files of one snapshot, read only as far as they are needed.
//!
//! A step is the difference of two live sets. Manifests in both lists hold the same files, so
//! only the others are read for it. DELETED entries and summaries play no part: writers omit
//! them or get them wrong. A manifest or file that is listed twice counts twice.

use std::sync::Arc;

use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::model::{Result, spawn};
use crate::table::{
    Content, ContentFile, LoadedTable, Manifest, ManifestFile, ManifestList, Partition,
    read_manifest,
};

/// How many metadata files are asked for at once.
pub(super) const FETCHES_AT_ONCE: usize = 256;

pub(super) type File = Arc<ContentFile>;
/// Manifests that have been read, each with its place in its list.
pub(super) type Loaded = Vec<(usize, Arc<Manifest>)>;

/// Fetches and decodes the manifests at `places` of `list` on all cores.
pub(super) async fn load(
    table: &LoadedTable,
    list: &ManifestList,
    places: Vec<usize>,
) -> Result<Loaded> {
    let read = |at: usize| {
        let (files, metadata) = (table.files.clone(), table.metadata.clone());
        let manifest = list[at].clone();
        spawn(async move { Ok((at, read_manifest(&files, &metadata, &manifest).await?)) })
    };
    stream::iter(places).map(read).buffered(FETCHES_AT_ONCE).boxed().try_collect().await
}

/// How one manifest list becomes another.
pub(super) struct ListChange {
    /// For each manifest of the new list, its place in the old one.
    origins: Vec<Option<usize>>,
    /// The places in the old list of the manifests that the new one lacks.
    pub gone: Vec<usize>,
}

impl ListChange {
    pub fn between(old: &ManifestList, new: &ManifestList) -> Self {
        let mut places: HashMap<_, Vec<usize>> = HashMap::default();
        for (at, manifest) in old.iter().enumerate() {
            places.entry(manifest.identity()).or_default().push(at);
        }
        let origin = |manifest| places.get_mut(&ManifestFile::identity(manifest))?.pop();
        let origins = new.iter().map(|manifest| &**manifest).map(origin).collect();
        Self { origins, gone: places.into_values().flatten().sorted().collect() }
    }

    /// The places in the new list of the manifests that the old one lacks.
    pub fn new_places(&self) -> Vec<usize> {
        self.origins.iter().positions(Option::is_none).collect()
    }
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

    /// Whether the step does anything but add data files.
    pub fn may_remove_rows(&self) -> bool {
        !self.removed.is_empty() || self.added.iter().any(|file| file.content != Content::Data)
    }
}

#[derive(Default)]
pub(super) struct Live {
    pub list: ManifestList,
    /// For each manifest of `list`, its files if they are in `index`.
    loaded: Vec<Option<Arc<Manifest>>>,
    index: HashMap<IndexKey, Vec<File>>,
    /// Whether a manifest has held another kind of file than its list said.
    pub met_wrong_label: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum IndexKey {
    Data(String),
    DeletesOfFile(String),
    DeletesOfPartition(Partition),
    DeletesOfUnknownPartition,
    Equality,
}

impl IndexKey {
    fn of(file: &ContentFile) -> IndexKey {
        match (&file.content, &file.referenced_file) {
            (Content::Data, _) => IndexKey::Data(file.path.clone()),
            (Content::EqualityDeletes(_), _) => IndexKey::Equality,
            (_, Some(data_file)) => IndexKey::DeletesOfFile(data_file.clone()),
            _ if !file.partition.is_known() => IndexKey::DeletesOfUnknownPartition,
            (_, None) => IndexKey::DeletesOfPartition(file.partition.clone()),
        }
    }
}

impl Live {
    /// The places of the manifests that `wanted` picks and that are not read yet.
    pub fn unread(&self, wanted: impl Fn(&ManifestFile) -> bool) -> Vec<usize> {
        let manifests = self.list.iter().zip(&self.loaded);
        manifests.positions(|(manifest, files)| files.is_none() && wanted(manifest)).collect()
    }

    /// Reads the manifests that `wanted` picks.
    pub async fn read(
        &mut self,
        table: &LoadedTable,
        wanted: impl Fn(&ManifestFile) -> bool,
    ) -> Result<()> {
        self.read_places(table, self.unread(wanted)).await
    }

    pub async fn read_places(&mut self, table: &LoadedTable, mut places: Vec<usize>) -> Result<()> {
        places.retain(|at| self.loaded[*at].is_none());
        self.insert(load(table, &self.list, places).await?);
        Ok(())
    }

    /// Reads the delete manifests that may apply to data files of this sequence number or later.
    pub async fn read_deletes_for(
        &mut self,
        table: &LoadedTable,
        oldest_data: Option<i64>,
    ) -> Result<()> {
        let Some(oldest) = oldest_data else { return Ok(()) };
        let may_apply = |list: &ManifestFile| list.holds_deletes && list.sequence_number >= oldest;
        self.read(table, may_apply).await
    }

    pub fn insert(&mut self, manifests: Loaded) {
        for (at, files) in manifests {
            if self.loaded[at].is_none() {
                for file in files.iter() {
                    self.met_wrong_label |= file.is_deletes() != self.list[at].holds_deletes;
                    self.index.entry(IndexKey::of(file)).or_default().push(file.clone());
                }
                self.loaded[at] = Some(files);
            }
        }
    }

    /// The manifests that hold a live file, or are not read yet.
    pub fn manifests_in_use(&self) -> impl Iterator<Item = &ManifestFile> {
        let manifests = self.list.iter().zip(&self.loaded);
        manifests
            .filter(|(_, files)| files.as_ref().is_none_or(|files| !files.is_empty()))
            .map(|(manifest, _)| &**manifest)
    }

    /// What replacing the manifests at `gone`, which have been read, with `new` does to the files.
    pub fn difference(&self, gone: &[usize], new: &Loaded) -> Difference {
        let old = || gone.iter().flat_map(|at| &self.loaded[*at]).flat_map(|files| files.iter());
        let new = || new.iter().flat_map(|(_, files)| files.iter());
        Difference { removed: surplus(old(), new()), added: surplus(new(), old()) }
    }

    /// Moves on to the snapshot with `list`.
    pub fn advance(&mut self, list: ManifestList, change: &ListChange) {
        let mut leaving: HashMap<IndexKey, HashMap<*const ContentFile, usize>> = HashMap::default();
        for file in change.gone.iter().flat_map(|at| &self.loaded[*at]).flat_map(|m| m.iter()) {
            *leaving
                .entry(IndexKey::of(file))
                .or_default()
                .entry(Arc::as_ptr(file))
                .or_default() += 1;
        }
        for (key, mut copies) in leaving {
            if let Some(files) = self.index.get_mut(&key) {
                files.retain(|file| !take_copy(copies.get_mut(&Arc::as_ptr(file))));
                if files.is_empty() {
                    self.index.remove(&key);
                }
            }
        }
        let staying = change.origins.iter().map(|origin| self.loaded[(*origin)?].take());
        self.loaded = staying.collect();
        self.list = list;
    }

    fn under(&self, key: &IndexKey) -> &[File] {
        self.index.get(key).map_or(&[], Vec::as_slice)
    }

    /// The data files read so far.
    pub fn data(&self) -> impl Iterator<Item = &File> {
        self.index
            .iter()
            .filter(|(key, _)| matches!(key, IndexKey::Data(_)))
            .flat_map(|(_, files)| files)
    }

    pub fn data_at(&self, path: &str) -> &[File] {
        self.under(&IndexKey::Data(path.to_owned()))
    }

    pub fn equality_deletes(&self) -> &[File] {
        self.under(&IndexKey::Equality)
    }

    /// The vector of `data`, or else its position delete files, oldest first: a vector holds all
    /// of theirs.
    pub fn position_deletes(&self, data: &ContentFile) -> Vec<File> {
        let of_file = self.under(&IndexKey::DeletesOfFile(data.path.clone()));
        let mut of_partition =
            self.under(&IndexKey::DeletesOfUnknownPartition).iter().collect_vec();
        if data.partition.is_known() {
            of_partition.extend(self.under(&IndexKey::DeletesOfPartition(data.partition.clone())));
        } else {
            let all =
                self.index.iter().filter(|(key, _)| matches!(key, IndexKey::DeletesOfPartition(_)));
            of_partition.extend(all.flat_map(|(_, files)| files));
        }
        of_partition.retain(|deletes| deletes.partition.may_equal(&data.partition));
        let applying =
            of_file.iter().chain(of_partition).filter(|deletes| deletes.may_name(data)).cloned();
        let (vectors, mut files): (Vec<_>, Vec<_>) =
            applying.partition(|file| matches!(file.content, Content::DeletionVector(_)));
        files.sort_by_key(|file| file.sequence_number);
        if vectors.is_empty() { files } else { vectors }
    }
}

/// Takes one of some copies, if any is left.
fn take_copy(copies: Option<&mut usize>) -> bool {
    let Some(left @ 1..) = copies else { return false };
    *left -= 1;
    true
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
    let mut copies: HashMap<_, usize> = HashMap::default();
    others.for_each(|file| *copies.entry(file.identity()).or_default() += 1);
    files.filter(|file| !take_copy(copies.get_mut(&file.identity()))).cloned().collect()
}
