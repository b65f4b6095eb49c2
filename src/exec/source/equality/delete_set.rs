//! A run's equality deletes that have the same key fields, ranked so that those which reach a data
//! file are two ranges: the newer global ones, and the newer ones of its partition.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use crate::plan::{EqualityDelete, EqualityRun};
use crate::table::{ContentFile, Layouts, Partition};

pub(super) struct DeleteSet {
    /// By scope, and in each oldest first. A delete's index is its rank.
    pub deletes: Vec<EqualityDelete>,
    /// For each delete, the rank that ends its scope.
    pub scope_ends: Vec<u32>,
    /// The ranks of each partition's deletes, and under `None` of the global ones.
    scopes: HashMap<Option<Partition>, Range<usize>>,
}

/// The ranks of the deletes that reach a data file.
#[derive(Clone)]
pub(super) struct Reaching {
    global: Range<usize>,
    own: Range<usize>,
}

impl Reaching {
    pub fn ranges(&self) -> impl Iterator<Item = &Range<usize>> {
        [&self.global, &self.own].into_iter().filter(|ranks| !ranks.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.ranges().next().is_none()
    }
}

impl DeleteSet {
    pub fn new(run: &EqualityRun, key_ids: &[i32], layouts: &Layouts) -> Self {
        let own = run.deletes.iter().filter(|delete| delete.file.equality_ids() == Some(key_ids));
        let by_scope = own.cloned().into_group_map_by(|delete| {
            (!layouts.is_global(&delete.file)).then(|| delete.file.partition.clone())
        });
        let mut set = Self { deletes: vec![], scope_ends: vec![], scopes: HashMap::new() };
        for (scope, mut deletes) in by_scope {
            deletes.sort_by_key(|delete| delete.file.sequence_number);
            let ranks = set.deletes.len()..set.deletes.len() + deletes.len();
            set.deletes.append(&mut deletes);
            set.scope_ends.resize(ranks.end, ranks.end as u32);
            set.scopes.insert(scope, ranks);
        }
        set
    }

    pub fn reaching(&self, data: &ContentFile) -> Reaching {
        let newer = |scope: Option<Partition>| {
            let ranks = self.scopes.get(&scope).cloned().unwrap_or_default();
            let is_older =
                |delete: &EqualityDelete| delete.file.sequence_number <= data.sequence_number;
            ranks.start + self.deletes[ranks.clone()].partition_point(is_older)..ranks.end
        };
        Reaching { global: newer(None), own: newer(Some(data.partition.clone())) }
    }

    /// The ranks of the deletes that are among any of `reaching`.
    pub fn union<'a>(&self, reaching: impl Iterator<Item = &'a Reaching>) -> Vec<usize> {
        let ranges = reaching.flat_map(Reaching::ranges).map(|ranks| (ranks.end, ranks.start));
        let starts = ranges.into_grouping_map().min();
        starts.into_iter().flat_map(|(end, start)| start..end).sorted().collect()
    }
}
