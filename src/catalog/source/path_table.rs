//! A table that is named by the path or URL of its folder or of a metadata file.

use std::path::MAIN_SEPARATOR;
use std::sync::Arc;

use datafusion::execution::object_store::ObjectStoreRegistry;
use parking_lot::Mutex;

use super::folder::{Folder, Look};
use super::metadata_file::{self, Contents, MetadataFile};
use crate::model::{Error, Result};
use crate::storage::{Backend, Caches, Files, Relocation, absolute_location};
use crate::table::LoadedTable;

pub(super) struct PathTable {
    typed: String,
    last: Mutex<Option<LastLoad>>,
}

#[derive(Clone)]
struct LastLoad {
    /// In another session's stores, the same URL may be another table.
    stores: Arc<dyn ObjectStoreRegistry>,
    location: String,
    may_guess: bool,
    found: Found,
}

#[derive(Clone)]
enum Found {
    File(Arc<MetadataFile>),
    Folder(Look),
}

impl PathTable {
    pub fn new(typed: String) -> Self {
        PathTable { typed, last: Mutex::default() }
    }

    /// Whether it names one version of a table for good.
    pub fn is_metadata_file(&self) -> bool {
        let typed = self.typed.trim_end_matches('/');
        typed.ends_with(".json") || typed.ends_with(".json.gz")
    }

    /// The table's own folder, whether that, the folder of its metadata or a file there was typed.
    pub fn folder(&self) -> Result<String> {
        let location = absolute_location(&self.typed)?;
        let mut folder = location.as_str();
        if self.is_metadata_file() {
            folder = folder.rsplit_once(['/', MAIN_SEPARATOR]).map_or(folder, |(parent, _)| parent);
        }
        let parent = folder.strip_suffix("metadata");
        let parent = parent.and_then(|parent| parent.strip_suffix(['/', MAIN_SEPARATOR]));
        Ok(parent.unwrap_or(folder).to_owned())
    }

    pub fn typed(&self) -> &str {
        &self.typed
    }

    pub fn is_same_as(&self, other: &PathTable) -> bool {
        let locations = (absolute_location(&self.typed), absolute_location(&other.typed));
        matches!(locations, (Ok(one), Ok(another)) if one == another)
    }

    pub async fn load(
        &self,
        name: &str,
        stores: Arc<dyn ObjectStoreRegistry>,
        caches: Arc<Caches>,
        may_guess: bool,
    ) -> Result<LoadedTable> {
        let location = absolute_location(&self.typed)?;
        let mut files = Files::for_look_up(Backend::Stores(stores.clone()), caches);
        let last = self.last.lock().clone().filter(|last| {
            Arc::ptr_eq(&last.stores, &stores)
                && last.location == location
                && last.may_guess == may_guess
        });
        let found = match last.map(|last| last.found) {
            Some(Found::File(file)) => Found::File(file),
            Some(Found::Folder(last)) => {
                Found::Folder(look(&files, &location, may_guess, Some(&last)).await?)
            }
            None if self.is_metadata_file() => {
                match metadata_file::read(&files, &location, None).await? {
                    Contents::Missing(_) => return Err(no_table(&location)),
                    contents => Found::File(contents.whole()?),
                }
            }
            None => Found::Folder(look(&files, &location, may_guess, None).await?),
        };
        *self.last.lock() = Some(LastLoad { stores, location, may_guess, found: found.clone() });

        let (file, guessed_file) = match &found {
            Found::File(file) => (file, None),
            Found::Folder(look) => (&look.file, look.guessed_file().map(str::to_owned)),
        };
        let metadata = &file.metadata;
        files.relocation = Relocation::infer(
            &file.location,
            &metadata.location,
            metadata.metadata_path.as_deref(),
        );
        let table = metadata_file::loaded(name, metadata.clone(), Some(&file.location), files);
        Ok(LoadedTable { guessed_file, ..table })
    }
}

/// Looks in `table/metadata`, and then in `table`, which may itself be the folder of the metadata.
async fn look(files: &Files, table: &str, may_guess: bool, last: Option<&Look>) -> Result<Look> {
    let inner = format!("{table}/metadata");
    let mut locations = [inner.as_str(), table];
    if last.is_some_and(|last| last.folder() == table) {
        locations.reverse();
    }
    for location in locations {
        let last = last.filter(|last| last.folder() == location);
        if let Some(look) = (Folder { files, location, may_guess, last }).look().await? {
            return Ok(look);
        }
    }
    Err(no_table(table))
}

fn no_table(location: &str) -> Error {
    Error::invalid(format!(
        "there is no Iceberg table at {location}; \
         name a table's folder, or one of its *.metadata.json files"
    ))
}
