//! How writers name the versions of a table's metadata.

pub(crate) const SUFFIXES: [&str; 3] = [".metadata.json", ".gz.metadata.json", ".metadata.json.gz"];

/// The version in `v3.metadata.json` or `00003-<uuid>.metadata.json`.
pub(crate) fn version_of(name: &str) -> Option<u64> {
    let stem = SUFFIXES.iter().rev().find_map(|suffix| name.strip_suffix(suffix))?;
    // A commit in progress is named by a bare uuid, whose first group may be all digits.
    if uuid::Uuid::try_parse(stem).is_ok() {
        return None;
    }
    stem.trim_start_matches('v').split('-').next()?.parse().ok()
}
