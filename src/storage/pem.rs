//! Certificates and keys, as settings name them.

use std::path::Path;
use std::{fs, io};

use itertools::Itertools;

/// A PEM file, or all those of a folder.
pub(crate) fn read_pem(path: &str) -> io::Result<Vec<u8>> {
    if !Path::new(path).is_dir() {
        return fs::read(path);
    }
    let files = fs::read_dir(path)?.map_ok(|entry| entry.path()).filter_ok(|path| path.is_file());
    Ok(files.map(|file| fs::read(file?)).collect::<io::Result<Vec<_>>>()?.join(&b'\n'))
}
