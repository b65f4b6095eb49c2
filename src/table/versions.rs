//! What the earlier versions of a table's metadata held.
//!
//! The metadata log has the file and the time of each. It lists only the latest, so it is followed
//! back through the files that it names, as far as a question needs.
//!
//! A version's time is not always by the clock that stamps snapshots, since a catalog may use its
//! own. So times say where to look, and prove nothing unless the table [has one clock].
//!
//! [has one clock]: Versions::has_one_clock

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::loaded::LoadedTable;
use super::metadata::{MetadataLog, MetadataVersion, Snapshot};
use crate::model::{Error, Result};

const FETCHES_AT_ONCE: usize = 32;

pub(crate) struct Versions<'a> {
    table: &'a LoadedTable,
    /// Newest first. A version's age is its index here.
    earlier: Vec<MetadataVersion>,
    /// Their times, and that of the table's own version.
    times: BTreeSet<i64>,
    /// The times of the retained snapshots.
    stamps: HashSet<i64>,
    /// By age. `None` if the file is gone, forbidden, unreadable or now another table's.
    contents: HashMap<usize, Option<Arc<MetadataLog>>>,
    has_one_clock: bool,
}

/// The version before the first that held a snapshot.
pub(crate) enum VersionBefore {
    Read(Arc<MetadataLog>),
    /// The table's oldest version has the snapshot. This is that version's file, if it has one.
    None(Option<String>),
    Gone,
}

impl LoadedTable {
    pub(crate) fn versions(&self) -> Versions<'_> {
        let earlier = self.metadata.metadata_log.iter().rev().cloned().collect_vec();
        let times = earlier.iter().map(|version| version.timestamp_ms);
        let times: BTreeSet<i64> = times.chain([self.last_updated_ms()]).collect();
        let stamps: HashSet<i64> = self.snapshots().iter().map(|at| at.timestamp_ms).collect();
        let of_retained = || times.range(stamps.iter().min().copied().unwrap_or(i64::MAX)..);
        let copies = of_retained().filter(|time| stamps.contains(time)).count();
        let has_one_clock = copies > 0 && 3 * copies >= of_retained().count();
        Versions { table: self, earlier, times, stamps, contents: HashMap::new(), has_one_clock }
    }
}

impl Versions<'_> {
    /// Whether its writers give a version the very time of its last snapshot. They do if a third
    /// of the versions have such a time, since some add no snapshot and a few may match by chance.
    pub fn has_one_clock(&self) -> bool {
        self.has_one_clock
    }

    /// Whether a version has a time from `start` to `end`; `None` if the log ends after `start`.
    pub async fn has_time_in(&mut self, start: i64, end: i64) -> Result<Option<bool>> {
        loop {
            if self.times.range(start..).next().is_some_and(|time| *time <= end) {
                return Ok(Some(true));
            }
            if self.times.range(..start).next().is_some() {
                return Ok(Some(false));
            }
            if !self.follow_back().await? {
                return Ok(None);
            }
        }
    }

    /// Whether the table has one clock, and a version has this very `time`.
    pub async fn is_stamped(&mut self, time: i64) -> Result<bool> {
        Ok(self.has_one_clock && self.has_time_in(time, time).await? == Some(true))
    }

    /// Whether the first version from `time` on has the very time of a snapshot.
    pub fn is_next_stamped(&self, time: i64) -> bool {
        self.has_one_clock
            && self.times.range(time..).next().is_some_and(|at| self.stamps.contains(at))
    }

    /// Whether provably no version was written from `start` to `end`, by the snapshots' clock.
    pub async fn has_none_in(&mut self, start: i64, end: i64) -> Result<bool> {
        Ok(self.has_one_clock && self.has_time_in(start, end).await? == Some(false))
    }

    /// Reads together the versions at which a search for each of `snapshots` starts.
    pub async fn fetch_ahead(&mut self, snapshots: &[&Snapshot]) -> Result<()> {
        let ages = snapshots.iter().map(|snapshot| self.likely_age_before(snapshot));
        let ages = ages.filter(|age| *age < self.earlier.len() && !self.contents.contains_key(age));
        let (table, wanted) =
            (self.table, ages.unique().map(|age| (age, self.earlier[age].clone())));
        let reads = stream::iter(wanted.collect_vec()).map(|(age, version)| async move {
            Ok::<_, Error>((age, read(table, &version).await?))
        });
        let read: Vec<_> = reads.buffer_unordered(FETCHES_AT_ONCE).boxed().try_collect().await?;
        self.contents.extend(read);
        Ok(())
    }

    /// The last version that lacks `snapshot`, or any that lacks it and holds `enough`.
    ///
    /// The search starts where the times suggest, in strides that double until it has passed.
    pub async fn before(
        &mut self,
        snapshot: &Snapshot,
        enough: Option<i64>,
    ) -> Result<VersionBefore> {
        // Versions younger than `holders` have it. That of the age `lacking` has not, or is gone.
        let (mut holders, mut lacking) = (0, None::<usize>);
        let (mut age, mut stride) = (self.likely_age_before(snapshot), 1);
        loop {
            while age >= self.earlier.len() && self.follow_back().await? {}
            if holders == self.earlier.len() {
                return self.before_the_oldest().await;
            }
            age = age.min(self.earlier.len() - 1);
            match self.content(age).await? {
                Some(version) if version.has(Some(snapshot.snapshot_id)) => holders = age + 1,
                Some(version) if version.has(enough) => return Ok(VersionBefore::Read(version)),
                _ => lacking = Some(age),
            }
            age = match lacking {
                None => age + stride,
                Some(lacking) if lacking == holders => {
                    return Ok(self
                        .content(lacking)
                        .await?
                        .map_or(VersionBefore::Gone, VersionBefore::Read));
                }
                Some(lacking) => lacking.saturating_sub(stride).max(holders.midpoint(lacking)),
            };
            stride *= 2;
        }
    }

    async fn before_the_oldest(&mut self) -> Result<VersionBefore> {
        let Some(oldest) = self.earlier.len().checked_sub(1) else {
            return Ok(VersionBefore::None(self.table.location.clone()));
        };
        Ok(match self.content(oldest).await? {
            Some(_) => VersionBefore::None(Some(self.earlier[oldest].metadata_file.clone())),
            None => VersionBefore::Gone,
        })
    }

    fn likely_age_before(&self, snapshot: &Snapshot) -> usize {
        self.earlier.partition_point(|version| version.timestamp_ms >= snapshot.timestamp_ms)
    }

    /// Learns of older versions. False once the log has ended.
    async fn follow_back(&mut self) -> Result<bool> {
        let Some(oldest) = self.earlier.len().checked_sub(1) else { return Ok(false) };
        let Some(content) = self.content(oldest).await? else { return Ok(false) };
        // Leaving out known files ends a cycle in damaged metadata.
        let known: HashSet<&str> = self.earlier.iter().map(|known| &*known.metadata_file).collect();
        let older =
            content.versions.iter().rev().filter(|old| !known.contains(&*old.metadata_file));
        let older = older.cloned().collect_vec();
        self.times.extend(older.iter().map(|version| version.timestamp_ms));
        self.earlier.extend(older);
        Ok(self.earlier.len() > oldest + 1)
    }

    async fn content(&mut self, age: usize) -> Result<Option<Arc<MetadataLog>>> {
        if let Some(known) = self.contents.get(&age) {
            return Ok(known.clone());
        }
        let content = read(self.table, &self.earlier[age]).await?;
        self.contents.insert(age, content.clone());
        Ok(content)
    }
}

async fn read(table: &LoadedTable, version: &MetadataVersion) -> Result<Option<Arc<MetadataLog>>> {
    let (files, location) = (&table.files, &version.metadata_file);
    let key = files.cache_key(location, format_args!("log {}", version.timestamp_ms));
    let read = async { MetadataLog::parse(location, &files.read(location).await?) };
    match files.caches.table_metadata.get_or_load(key, &Default::default(), read).await {
        // A v1 table may have got its UUID since.
        Ok(log) if log.uuid.is_none() || log.uuid == table.metadata.uuid => Ok(Some(log)),
        Ok(_) => Ok(None),
        Err(error) if error.is_retryable() || matches!(error, Error::Engine(_)) => Err(error),
        Err(error) => {
            tracing::debug!("an earlier version is gone: {error}");
            Ok(None)
        }
    }
}
