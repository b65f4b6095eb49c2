//! Numbered byte strings on local disk, any of which is one small read away.
//!
//! They lie in files of the session's disk manager, whose names are removed at once, so that no other
//! user can open them and they go with the process. A block of a few values is a CRC-32 of the rest, then each value after its length.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use datafusion::execution::disk_manager::RefCountedTempFile;
use itertools::Itertools;
use parking_lot::Mutex;

use super::budget::{Budget, Claim, Commons};

const BLOCK_VALUES: usize = 16;
/// A file takes no more blocks past this size, so that it can go once its values are dropped.
const SEGMENT_BYTES: u64 = 32 << 20;

struct Segment {
    file: RefCountedTempFile,
    size: u64,
    claim: Claim,
}

/// The files that all values of a cache share.
pub(super) struct Disk {
    pub budget: Arc<Budget>,
    commons: Arc<Commons>,
    open: Mutex<Option<Arc<Mutex<Segment>>>>,
}

impl Disk {
    pub fn new(bytes: u64, commons: Arc<Commons>) -> Self {
        Self { budget: commons.disk(bytes), commons, open: Mutex::default() }
    }

    /// Returns the segment that took `bytes`, and where they start in it.
    fn append(&self, bytes: &[u8]) -> io::Result<(Arc<Mutex<Segment>>, u64)> {
        let shared = {
            let mut open = self.open.lock();
            match open.as_ref().filter(|segment| segment.lock().size < SEGMENT_BYTES) {
                Some(segment) => segment.clone(),
                None => {
                    let file =
                        self.commons.disk_manager().create_tmp_file("caching a follower's rows");
                    let file = file.map_err(io::Error::other)?;
                    // Where an open file must keep its name, it goes when it is dropped.
                    std::fs::remove_file(file.path()).ok();
                    let segment = Segment { file, size: 0, claim: self.budget.claim() };
                    open.insert(Arc::new(Mutex::new(segment))).clone()
                }
            }
        };
        let mut segment = shared.lock();
        if !segment.claim.try_grow(bytes.len() as u64) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let start = segment.size;
        segment.size += bytes.len() as u64;
        let mut file = segment.file.inner().as_file();
        file.seek(SeekFrom::Start(start))?;
        file.write_all(bytes)?;
        segment.file.update_disk_usage().map_err(|_| io::ErrorKind::QuotaExceeded)?;
        drop(segment);
        Ok((shared, start))
    }

    /// Lets the open file go with its values, as the others do.
    pub fn close(&self) {
        self.open.lock().take();
    }
}

/// Values that were appended together.
struct Chunk {
    segment: Arc<Mutex<Segment>>,
    first: u32,
    start: u64,
    /// Where each block ends, from `start`.
    ends: Vec<u32>,
}

#[derive(Default)]
pub(super) struct DiskValues {
    chunks: Vec<Chunk>,
    count: u32,
}

impl DiskValues {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn append<'a>(
        &mut self,
        disk: &Disk,
        values: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let length = |length: usize| u32::try_from(length).map_err(io::Error::other);
        let (mut bytes, mut ends, first) = (Vec::new(), Vec::new(), self.count);
        let mut values = values.peekable();
        while values.peek().is_some() {
            let start = bytes.len();
            bytes.extend([0; 4]);
            for value in values.by_ref().take(BLOCK_VALUES) {
                bytes.extend(length(value.len())?.to_le_bytes());
                bytes.extend_from_slice(value);
                self.count += 1;
            }
            let checksum = crc32fast::hash(&bytes[start + 4..]);
            bytes[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
            ends.push(length(bytes.len())?);
        }
        let (segment, start) = disk.append(&bytes)?;
        self.chunks.push(Chunk { segment, first, start, ends });
        Ok(())
    }

    /// Calls `found` with each of the values `numbers`, which ascend and are below the count.
    pub fn read(&self, numbers: &[u32], mut found: impl FnMut(u32, &[u8])) -> io::Result<()> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "a block is damaged");
        let place = |number: &&u32| {
            let chunk = self.chunks.partition_point(|chunk| chunk.first <= **number) - 1;
            (chunk, (**number - self.chunks[chunk].first) as usize / BLOCK_VALUES)
        };
        let mut bytes = Vec::new();
        for ((chunk, block), numbers) in &numbers.iter().chunk_by(place) {
            let Chunk { segment, first, start, ends } = &self.chunks[chunk];
            let offset = block.checked_sub(1).map_or(0, |previous| ends[previous]);
            bytes.resize((ends[block] - offset) as usize, 0);
            {
                let segment = segment.lock();
                let mut file = segment.file.inner().as_file();
                file.seek(SeekFrom::Start(start + u64::from(offset)))?;
                file.read_exact(&mut bytes)?;
            }
            let (checksum, mut rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
            if u32::from_le_bytes(*checksum) != crc32fast::hash(rest) {
                return Err(damaged());
            }
            let values = std::iter::from_fn(|| {
                let (length, after) = rest.split_first_chunk()?;
                let (value, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
                rest = after;
                Some(value)
            });
            let mut values = (first + (block * BLOCK_VALUES) as u32..).zip(values);
            for number in numbers {
                let (_, value) = values.find(|(other, _)| other == number).ok_or_else(damaged)?;
                found(*number, value);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(bytes: u64) -> Disk {
        Disk::new(bytes, Commons::of(&Default::default()))
    }

    fn numbered(disk: &Disk) -> io::Result<DiskValues> {
        let mut values = DiskValues::default();
        for numbers in [0..20, 20..21, 21..70] {
            let texts = numbers.map(|number| number.to_string()).collect_vec();
            values.append(disk, texts.iter().map(String::as_bytes))?;
        }
        Ok(values)
    }

    fn read(values: &DiskValues, numbers: &[u32]) -> io::Result<String> {
        let mut texts = Vec::new();
        values.read(numbers, |_, value| texts.push(String::from_utf8(value.to_vec()).unwrap()))?;
        Ok(texts.join(" "))
    }

    #[test]
    fn values_come_back_by_number() {
        let values = numbered(&disk(1 << 20)).unwrap();
        assert_eq!(read(&values, &[0, 15, 16, 20, 21, 37, 69]).unwrap(), "0 15 16 20 21 37 69");
    }

    #[test]
    fn a_changed_or_missing_byte_is_an_error() {
        let values = numbered(&disk(1 << 20)).unwrap();
        let mut file = values.chunks[0].segment.lock().file.inner().as_file().try_clone().unwrap();
        file.seek(SeekFrom::Start(8)).unwrap();
        file.write_all(b"7").unwrap();
        assert!(read(&values, &[0]).is_err() && read(&values, &[16]).is_ok());
        file.set_len(20).unwrap();
        assert!(read(&values, &[16]).is_err());
    }

    #[test]
    fn the_disk_manager_counts_the_files() {
        let disk = disk(1 << 20);
        let values = numbered(&disk).unwrap();
        assert_eq!(disk.commons.disk_manager().used_disk_space(), (1 << 20) - disk.budget.free());
        disk.close();
        drop(values);
        assert_eq!(disk.commons.disk_manager().used_disk_space(), 0);
    }

    #[test]
    fn the_budget_holds_and_is_given_back() {
        let disk = disk(200);
        assert!(numbered(&disk).is_err());
        disk.close();
        assert_eq!(disk.budget.free(), 200);
    }
}
