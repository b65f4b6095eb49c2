//! Tables that were copied or moved, and still record their old locations.

use serde::{Deserialize, Serialize};

use super::location::Location;

/// A folder that lies somewhere else than a table's metadata records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Relocation {
    pub recorded: String,
    pub actual: String,
}

impl Relocation {
    /// What it tells that the metadata file of the table recorded at `table` lies at `file`.
    ///
    /// `metadata_path` is where the table says that its metadata is, if not in `table/metadata`.
    pub fn infer(file: &str, table: &str, metadata_path: Option<&str>) -> Option<Self> {
        let (folder, _) = file.rsplit_once('/')?;
        if let Some(metadata_path) = metadata_path {
            let parts = |location| Location::parse(location).parts().collect::<Vec<_>>();
            let (of_table, of_metadata) = (parts(table), parts(metadata_path));
            // Had the two moved together, the way from their common folder would be the same.
            let common = of_table.iter().zip(&of_metadata).take_while(|(a, b)| a == b).count();
            let way = &of_metadata[common..];
            if let Some(actual) = without_ending(folder, way) {
                let recorded = without_ending(metadata_path, way).filter(|_| common > 0)?;
                return Some(Relocation {
                    recorded: recorded.to_owned(),
                    actual: actual.to_owned(),
                });
            }
        }
        let actual = without_ending(folder, &["metadata"])?;
        Some(Relocation { recorded: table.to_owned(), actual: actual.to_owned() })
    }

    /// Where the file recorded at `location` lies, if it is in the folder.
    pub fn apply(&self, location: &str) -> Option<String> {
        let inside = Location::parse(location).inside(Location::parse(&self.recorded))?;
        Some(format!("{}{inside}", self.actual))
    }
}

/// `folder` without its last `parts`, if it ends in those.
fn without_ending<'a>(folder: &'a str, parts: &[&str]) -> Option<&'a str> {
    parts.iter().rev().try_fold(folder.trim_end_matches('/'), |rest, part| {
        let (parent, name) = rest.rsplit_once('/').unwrap_or(("", rest));
        (name == *part).then(|| parent.trim_end_matches('/'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where `data` is read from, when the metadata file lies in `folder`.
    fn resolve(folder: &str, table: &str, metadata_path: Option<&str>, data: &str) -> String {
        let relocation = Relocation::infer(&format!("{folder}/v1.json"), table, metadata_path);
        relocation.and_then(|moved| moved.apply(data)).unwrap_or_else(|| data.to_owned())
    }

    #[test]
    fn the_files_of_a_moved_table_move_with_it() {
        for (table, data) in [
            ("s3://b/t/", "s3a://b/t/d"),
            ("file:/old/t", "/old/t/d"),
            ("./wh/t", "wh/t/d"),
            ("file://./wh//t", "file://wh/t/d"),
        ] {
            assert_eq!(resolve("/new/metadata", table, None, data), "/new/d", "{table}");
        }
        assert_eq!(resolve("/new/metadata", "s3://b/t", None, "s3://b/t2/d"), "s3://b/t2/d");
    }

    #[test]
    fn double_slashes_stay() {
        assert_eq!(resolve("s3://b/t//metadata", "s3://b/t/", None, "s3://b/t//d"), "s3://b/t//d");
        assert_eq!(resolve("s3://b//t/metadata", "s3://b//t", None, "s3://b//t/d"), "s3://b//t/d");
    }

    #[test]
    fn a_metadata_path_is_no_move() {
        for path in ["s3://b/other/metadata", "s3://c/metadata", "s3://b/t/a/metadata", "/metadata"]
        {
            assert_eq!(resolve(path, "s3://b/t", Some(path), "s3://b/t/d"), "s3://b/t/d", "{path}");
        }
        assert_eq!(resolve("/new/m/t", "s3://b/t", Some("s3://b/m/t/"), "s3://b/t/d"), "/new/t/d");
    }
}
