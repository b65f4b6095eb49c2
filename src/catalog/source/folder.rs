//! Finds the current metadata file in a table's folder.
//!
//! Creating `v3.metadata.json` is the commit, so the highest such file is current, whatever the
//! hint says. `00003-<uuid>.metadata.json` is written before a catalog accepts it, and stays if
//! the catalog does not, so it is read only if the hint names it or the caller allows a guess.
//!
//! With the last look in hand, finding that nothing has changed takes two small requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{join, try_join, try_join_all};
use itertools::Itertools;

use super::metadata_file::{self, Contents, MetadataFile, if_present};
use crate::model::{Error, Remedy, Result};
use crate::storage::{Files, Listed, Stamp};
use crate::table::{SUFFIXES, version_of};

/// How long polls build on one full look. They would miss a writer that changes how it names files.
const FULL_LOOK_EVERY: Duration = Duration::from_secs(300);
/// How long the next version may stay unfinished and untouched before it counts as damaged.
const WRITER_PATIENCE: Duration = Duration::from_secs(60);
/// An unfinished file that is younger than this is worth a retry.
const JUST_WRITTEN: Duration = Duration::from_secs(10);

/// What a look at a folder found.
#[derive(Clone)]
pub(super) struct Look {
    pub file: Arc<MetadataFile>,
    /// The hint that led to the file. Without one, it was picked as the highest version.
    hint: Option<Hint>,
    last_full_look: Instant,
    unfinished: Option<Unfinished>,
}

impl Look {
    pub fn folder(&self) -> &str {
        self.file.location.rsplit_once('/').map_or("", |(folder, _)| folder)
    }

    /// The file's name, if it was picked for want of a usable hint.
    pub fn guessed_file(&self) -> Option<&str> {
        self.hint.is_none().then(|| self.name())
    }

    fn name(&self) -> &str {
        name_of(&self.file.location)
    }
}

/// The next version, as it was first seen unfinished.
#[derive(Clone)]
struct Unfinished {
    stamp: Stamp,
    since: Instant,
}

/// `version-hint.text`: a version, or a file's name. Writers update it after they commit.
#[derive(Clone, PartialEq)]
struct Hint {
    stem: String,
    stamp: Stamp,
}

impl Hint {
    fn version(&self) -> Option<u64> {
        self.stem.trim_start_matches('v').parse::<u32>().map(u64::from).ok()
    }

    fn names(&self, name: &str) -> bool {
        match self.version() {
            Some(version) => version_of(name) == Some(version),
            None => stem_of(name) == self.stem,
        }
    }
}

enum Poll {
    Unchanged,
    /// The version after the last look's exists.
    Advanced(u64),
    /// Only a full look can tell. This is the hint now.
    Unknown(Option<Hint>),
}

/// A folder that may hold metadata files.
pub(super) struct Folder<'a> {
    pub files: &'a Files,
    pub location: &'a str,
    pub may_guess: bool,
    pub last: Option<&'a Look>,
}

impl Folder<'_> {
    /// `None` if it holds no table.
    pub async fn look(&self) -> Result<Option<Look>> {
        let Some(last) = self.last.filter(|last| last.last_full_look.elapsed() < FULL_LOOK_EVERY)
        else {
            return self.full_look(self.hint().await?).await;
        };
        match self.poll(last).await? {
            Poll::Unchanged => Ok(Some(last.clone())),
            Poll::Advanced(version) => {
                let look = self.settle(self.numbered_from(version).await?, last.hint.clone())?;
                Ok(Some(Look { last_full_look: last.last_full_look, ..look }))
            }
            Poll::Unknown(hint) => self.full_look(hint).await,
        }
    }

    async fn poll(&self, last: &Look) -> Result<Poll> {
        let (name, is_local) = (last.name(), self.files.is_local(self.location));
        let is_numbered = name.starts_with('v') && !is_catalog_style(name);
        // Requests are free on a local disk, where only a listing is worth saving.
        let is_worth_it = !is_local || (is_numbered && last.hint.is_none());
        let Some(version) = version_of(name).filter(|version| is_worth_it && *version < u64::MAX)
        else {
            return Ok(Poll::Unknown(self.hint().await?));
        };
        if !is_numbered {
            let (hint, is_highest) =
                try_join(self.hint(), self.is_still_highest(name, version)).await?;
            let is_unchanged = is_highest && (last.hint.is_none() || hint == last.hint);
            return Ok(if is_unchanged { Poll::Unchanged } else { Poll::Unknown(hint) });
        }
        let own_suffix = [&name[stem_of(name).len()..]];
        let next = self.exists(version + 1, if is_local { &SUFFIXES } else { &own_suffix });
        // The hint, or else the file itself, shows whether the table was replaced meanwhile.
        let has_next = if last.hint.is_some() {
            let (hint, has_next) = try_join(self.hint(), next).await?;
            if hint != last.hint {
                return Ok(Poll::Unknown(hint));
            }
            has_next
        } else {
            let (stamp, has_next) = join(self.files.stamp(&last.file.location), next).await;
            if if_present(stamp)?.as_ref() != Some(&last.file.stamp) {
                return Ok(Poll::Unknown(self.hint().await?));
            }
            has_next?
        };
        Ok(if has_next { Poll::Advanced(version + 1) } else { Poll::Unchanged })
    }

    /// Whether `name` is there, with no rival and no successor, by one page of a listing.
    async fn is_still_highest(&self, name: &str, version: u64) -> Result<bool> {
        // Only numbers that are padded to one width sort by their value.
        let (own, next) = (format!("{version:05}"), format!("{:05}", version + 1));
        if !name.starts_with(&own) || own.len() != next.len() {
            return Ok(false);
        }
        let near = self.files.list_between(self.location, own..format!("{next}z")).await?;
        let mut rivals = near.iter().filter(|file| version_of(&file.name) >= Some(version));
        Ok(rivals.next().is_some_and(|file| file.name == name) && rivals.next().is_none())
    }

    async fn full_look(&self, hint: Option<Hint>) -> Result<Option<Look>> {
        let mut hinted = None;
        if let Some(hint) = &hint {
            let contents = match hint.version() {
                Some(version) => self.numbered_from(version).await?,
                None => self.read_stem(&hint.stem).await?,
            };
            match contents {
                Contents::Missing(_) => {}
                _ if hint.version().is_some() => {
                    return self.settle(contents, Some(hint.clone())).map(Some);
                }
                // Such a name cannot be probed forward, so only a listing shows a stale hint.
                _ => hinted = Some(contents),
            }
        }
        let floor = hinted.as_ref().and(hint.as_ref());
        let floor = floor.and_then(|hint| version_of(&format!("{}{}", hint.stem, SUFFIXES[0])));
        let listing = if_present(self.files.list(self.location).await)?.unwrap_or_default();
        let Some(highest) = self.highest_above(floor, &listing)? else {
            return hinted.map(|contents| self.settle(contents, hint)).transpose();
        };
        let hint = hint.filter(|hint| hint.names(&highest.name));
        if is_catalog_style(&highest.name) && hint.is_none() && !self.may_guess {
            return Err(self.refusal(&highest.name));
        }
        let look = self.settle(self.read(&highest.name).await?, hint)?;
        self.check_one_table(&look, highest, &listing).await?;
        Ok(Some(look))
    }

    fn highest_above<'a>(
        &self,
        floor: Option<u64>,
        listing: &'a [Listed],
    ) -> Result<Option<&'a Listed>> {
        let later = listing.iter().filter(|file| version_of(&file.name) > floor);
        let highest = later.max_set_by_key(|file| version_of(&file.name));
        if highest.len() > 1 {
            return Err(Error::invalid(format!(
                "{} in {} have the same version, so not even a guess can choose; \
                 name the current file, or use the table's catalog",
                highest.iter().map(|file| &file.name).sorted().join(" and "),
                self.location
            )));
        }
        Ok(highest.first().copied())
    }

    fn refusal(&self, newest: &str) -> Error {
        let message = format!(
            "no version hint names the newest file in {}, {newest}, and only the table's catalog \
             knows whether it was ever committed; read the table through its catalog, name a \
             metadata file, or take the risk of guessing the version (`guess_version => true`)",
            self.location
        );
        match self.last {
            // This folder's writer keeps a hint, and may be about to move it.
            Some(last) if last.hint.is_some() => Error::unavailable(message),
            _ => Error::invalid(message).with_remedy(Remedy::GuessVersion),
        }
    }

    /// A table that is dropped and created again counts from 0, beside the old one's files.
    async fn check_one_table(
        &self,
        look: &Look,
        highest: &Listed,
        listing: &[Listed],
    ) -> Result<()> {
        let versions = listing.iter().filter(|file| version_of(&file.name).is_some());
        let newest = versions.max_by_key(|file| file.modified);
        if let Some(newest) = newest.filter(|newest| newest.modified > highest.modified)
            && let Contents::Whole(newest) = self.read(&newest.name).await?
            && let (Some(old), Some(new)) = (&look.file.metadata.uuid, &newest.metadata.uuid)
            && old != new
        {
            return Err(Error::invalid(format!(
                "{} holds the metadata of two tables; name the current file, or use the table's catalog",
                self.location
            )));
        }
        Ok(())
    }

    /// The look that ends at `contents`, unless that file is gone or unfinished.
    fn settle(&self, contents: Contents, hint: Option<Hint>) -> Result<Look> {
        let (location, stamp, error) = match contents {
            Contents::Whole(file) => {
                return Ok(Look { file, hint, last_full_look: Instant::now(), unfinished: None });
            }
            Contents::Missing(error) => {
                let problem = format!("{} changed while it was read; retry", self.location);
                return Err(Error::unavailable(problem).caused_by(error));
            }
            Contents::Unparsed { location, stamp, error } => (location, stamp, error),
        };
        let name = name_of(&location);
        let is_hinted = hint.is_some_and(|hint| hint.names(name));
        let earlier = self.last.filter(|last| last.name() != name);
        // Until the next version is whole, the last one is current.
        if let Some(last) = earlier
            && !is_hinted
            && version_of(last.name()).and_then(|last| last.checked_add(1)) == version_of(name)
        {
            let seen = last.unfinished.as_ref().filter(|seen| seen.stamp == stamp);
            let since = seen.map_or_else(Instant::now, |seen| seen.since);
            if since.elapsed() < WRITER_PATIENCE {
                return Ok(Look { unfinished: Some(Unfinished { stamp, since }), ..last.clone() });
            }
        }
        if stamp.is_younger_than(JUST_WRITTEN) && (!is_hinted || earlier.is_some()) {
            let problem = format!("{location} is cut short, and may still be being written; retry");
            return Err(Error::unavailable(problem).caused_by(error));
        }
        Err(error)
    }

    /// The last of `v{version}` and the files that follow it without a gap.
    async fn numbered_from(&self, mut version: u64) -> Result<Contents> {
        let stem = format!("v{version}");
        let (contents, has_next) =
            join(self.read_stem(&stem), self.exists(version + 1, &SUFFIXES)).await;
        if !has_next? {
            return contents;
        }
        version += 1;
        while self.exists(version + 1, &SUFFIXES).await? {
            version += 1;
        }
        self.read_stem(&format!("v{version}")).await
    }

    async fn exists(&self, version: u64, suffixes: &[&str]) -> Result<bool> {
        let locations = suffixes.iter().map(|suffix| self.join(&format!("v{version}{suffix}")));
        let probe = async |location: String| if_present(self.files.stamp(&location).await);
        Ok(try_join_all(locations.map(probe).collect_vec()).await?.iter().any(Option::is_some))
    }

    async fn read_stem(&self, stem: &str) -> Result<Contents> {
        let [plain, compressed @ ..] = SUFFIXES;
        let mut contents = self.read(&format!("{stem}{plain}")).await?;
        for suffix in compressed {
            if let Contents::Missing(_) = contents {
                contents = self.read(&format!("{stem}{suffix}")).await?;
            }
        }
        Ok(contents)
    }

    async fn read(&self, name: &str) -> Result<Contents> {
        metadata_file::read(self.files, &self.join(name), self.last.map(|last| &last.file)).await
    }

    /// `None` if there is none, or it names nothing, as while it is being written.
    async fn hint(&self) -> Result<Option<Hint>> {
        const LONGEST_NAME: usize = 200;
        let read = self.files.read_stamped(&self.join("version-hint.text")).await;
        let Some((bytes, stamp)) = if_present(read)? else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        let stem = stem_of(name_of(text.trim()));
        let is_name = (1..=LONGEST_NAME).contains(&stem.len()) && !stem.contains(char::is_control);
        Ok(is_name.then(|| Hint { stem: stem.to_owned(), stamp }))
    }

    fn join(&self, name: &str) -> String {
        format!("{}/{name}", self.location)
    }
}

fn name_of(location: &str) -> &str {
    location.rsplit_once('/').map_or(location, |(_, name)| name)
}

fn stem_of(name: &str) -> &str {
    SUFFIXES.iter().rev().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name)
}

/// Whether a uuid follows the version, so that writing the file settles nothing.
fn is_catalog_style(name: &str) -> bool {
    name.contains('-')
}
