//! The latest steps' changes of a view's state, each as one value.
//!
//! Scattered keys would each dirty a page of the database. Several steps' keys share those pages, so
//! they wait here and are written together. It is stored data.

use foldhash::HashMap;

use crate::model::{push_varints, take_varints};
use crate::view::StateEntry;

const MOST_STEPS: usize = 8;
/// A step reads the journal, so that may be only this many times its own size.
const MOST_TIMES_A_STEP: usize = 2 * MOST_STEPS;
const MOST_BYTES: usize = 32 << 20;

/// An entry's part and key, and its value unless it was removed.
type Change<'a> = ((usize, &'a [u8]), Option<&'a [u8]>);

/// Its steps, oldest first. For each entry a step has the part, the key's length and the value's as
/// varints, and then the key and the value, which is empty if it was removed. A CRC-32 ends the step.
#[derive(Default)]
pub(super) struct Journal(Vec<Vec<u8>>);

/// The entries of one step.
#[derive(Default)]
pub(super) struct JournalStep(Vec<u8>);

impl Journal {
    /// `None` if a step is damaged.
    pub fn new(mut steps: Vec<Vec<u8>>) -> Option<Self> {
        for step in &mut steps {
            let (entries, sum) = step.split_last_chunk()?;
            (crc32fast::hash(entries).to_le_bytes() == *sum).then_some(())?;
            step.truncate(entries.len());
        }
        Some(Self(steps))
    }

    pub fn steps(&self) -> usize {
        self.0.len()
    }

    /// Whether it is too full for `step`, however that goes on.
    pub fn is_too_full_for(&self, step: &JournalStep) -> bool {
        self.steps() >= MOST_STEPS || self.bytes() + step.0.len() > MOST_BYTES
    }

    pub fn takes(&self, step: &JournalStep) -> bool {
        !self.is_too_full_for(step) && self.bytes() <= MOST_TIMES_A_STEP * step.0.len()
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    pub fn push(&mut self, step: JournalStep) {
        self.0.push(step.0);
    }

    /// Oldest first.
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.0.iter().flat_map(|step| {
            let mut rest = &step[..];
            std::iter::from_fn(move || {
                let [part, key_length, value_length] = take_varints(&mut rest)?;
                let (key, value) = (rest.split_off(..key_length)?, rest.split_off(..value_length)?);
                Some(((part, key), Some(value).filter(|value| !value.is_empty())))
            })
        })
    }

    /// For each part, the last change of each of its keys.
    pub fn latest(&self) -> HashMap<usize, HashMap<&[u8], Option<&[u8]>>> {
        let mut parts: HashMap<_, HashMap<_, _>> = HashMap::default();
        for ((part, key), value) in self.changes() {
            parts.entry(part).or_default().insert(key, value);
        }
        parts
    }
}

impl JournalStep {
    pub fn add(&mut self, StateEntry { part, key, value }: &StateEntry) {
        let value = value.as_deref().unwrap_or_default();
        push_varints(&mut self.0, [*part, key.len(), value.len()]);
        self.0.extend(key);
        self.0.extend(value);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.0.extend(crc32fast::hash(&self.0).to_le_bytes());
        self.0
    }
}
