//! The one parser of locations.
//!
//! A location looks like a URL, but its key is literal: `%2F`, `?`, `#` and `//` stand for
//! themselves. A local path may be relative to the current folder, also as `file://warehouse/t`.

use std::fmt;
use std::path::{Component, PathBuf};

use object_store::path::{Path, PathPart};
use url::Url;

use crate::model::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Location<'a> {
    text: &'a str,
    /// `None` on the local file system.
    scheme: Option<&'a str>,
    /// What follows the scheme: a local path, or `bucket/key`.
    path: &'a str,
}

impl<'a> Location<'a> {
    pub fn parse(text: &'a str) -> Self {
        if let Some(rest) = text.strip_prefix("file:") {
            let path = match rest.strip_prefix("//localhost") {
                Some(path) if path.starts_with('/') => path,
                _ => rest.strip_prefix("//").unwrap_or(rest),
            };
            return Location { text, scheme: None, path };
        }
        match text.split_once(':') {
            // A scheme of one letter is a Windows drive.
            Some((scheme, rest))
                if scheme.len() > 1 && !scheme.contains('/') && rest.starts_with('/') =>
            {
                Location {
                    text,
                    scheme: Some(scheme),
                    path: rest.strip_prefix("//").unwrap_or(rest),
                }
            }
            _ => Location { text, scheme: None, path: text },
        }
    }

    pub fn is_local(self) -> bool {
        self.scheme.is_none()
    }

    /// Whether it is remote, and its key has an empty part.
    pub fn has_double_slash(self) -> bool {
        !self.is_local() && self.path.contains("//")
    }

    /// The names on the way to it, a bucket's included.
    pub fn parts(self) -> impl DoubleEndedIterator<Item = &'a str> {
        self.path.split('/').filter(|part| !matches!(*part, "" | "."))
    }

    /// What follows `folder`, from the slash on. Schemes do not count: `s3a://b/k` is `s3://b/k`.
    pub fn inside(self, folder: Location) -> Option<&'a str> {
        let mut rest = self.path;
        if !self.is_local() && !folder.is_local() {
            rest = rest.trim_start_matches('/').strip_prefix(folder.path.trim_matches('/'))?;
            return rest.starts_with('/').then_some(rest);
        }
        folder.parts().next()?;
        for part in folder.parts() {
            while let Some(shorter) = rest.strip_prefix('/').or(rest.strip_prefix("./")) {
                rest = shorter;
            }
            rest = rest.strip_prefix(part).filter(|rest| rest.starts_with('/'))?;
        }
        Some(rest)
    }

    /// The URL that a registry knows its store by.
    ///
    /// A [`Path`] cannot begin with a slash, so the slashes that begin a key end this URL.
    pub fn store_url(self) -> Result<Url> {
        let root = match self.scheme {
            None => "file:///".to_owned(),
            Some(scheme) => {
                let (authority, key) = self.authority_and_key();
                let slashes = &key[..key.len() - key.trim_start_matches('/').len()];
                format!("{scheme}://{authority}/{slashes}")
            }
        };
        Url::parse(&root).map_err(|error| self.unusable(error))
    }

    /// Its key in that store.
    pub fn key(self) -> Result<Path> {
        let absolute;
        let parts: Vec<&str> = if self.is_local() {
            absolute = std::path::absolute(self.path).map_err(|error| self.unusable(error))?;
            let mut parts = Vec::new();
            for component in absolute.components() {
                match component {
                    Component::RootDir | Component::CurDir => {}
                    Component::ParentDir => _ = parts.pop(),
                    name => parts.push(
                        name.as_os_str()
                            .to_str()
                            .ok_or_else(|| self.unusable("it is not UTF-8"))?,
                    ),
                }
            }
            parts
        } else {
            self.authority_and_key().1.split('/').collect()
        };
        // `Path::parse` refuses an empty part, and `join` keeps it.
        parts.into_iter().try_fold(Path::ROOT, |path, part| {
            Ok(path.join(PathPart::parse(part).map_err(|error| self.unusable(error))?))
        })
    }

    fn authority_and_key(self) -> (&'a str, &'a str) {
        self.path.split_once('/').unwrap_or((self.path, ""))
    }

    fn unusable(self, problem: impl fmt::Display) -> Error {
        Error::invalid(format!("{} is not a usable location: {problem}", self.text))
    }
}

/// A path or URL as a person typed it, made absolute and without a trailing slash.
pub(crate) fn absolute_location(typed: &str) -> Result<String> {
    let location = Location::parse(typed);
    if !location.is_local() {
        let (authority, _) = location.authority_and_key();
        let has_password = authority.split_once('@').is_some_and(|(user, _)| user.contains(':'));
        if has_password || typed.contains('?') {
            return Err(Error::invalid(
                "a table's URL cannot hold a password or a query; give credentials to the object store",
            ));
        }
        return Ok(typed.trim_end_matches('/').to_owned());
    }
    // Unlike a recorded `file:` location, a typed one has escapes.
    let is_url = typed.starts_with("file:") && location.path.starts_with('/');
    let from_url =
        Url::parse(typed).ok().filter(|_| is_url).and_then(|url| url.to_file_path().ok());
    let in_home = typed.strip_prefix("~/").and_then(|path| Some(std::env::home_dir()?.join(path)));
    let path = from_url.or(in_home).unwrap_or_else(|| location.path.into());
    let mut absolute: PathBuf = std::path::absolute(path)
        .map_err(|error| Error::invalid(format!("'{typed}' is not a usable path: {error}")))?
        .components()
        .collect();
    // Where `..` leads depends on symbolic links.
    if absolute.components().any(|part| part == Component::ParentDir) {
        absolute = absolute.canonicalize().unwrap_or(absolute);
    }
    Ok(absolute.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> (String, String) {
        let location = Location::parse(text);
        (location.store_url().unwrap().into(), location.key().unwrap().into())
    }

    #[test]
    fn a_remote_key_is_literal() {
        assert_eq!(split("s3://b/a//c%2Fd#e"), ("s3://b/".into(), "a//c%2Fd#e".into()));
        assert_eq!(split("s3://b//a"), ("s3://b//".into(), "a".into()));
    }

    #[test]
    #[cfg(unix)]
    fn a_local_path_has_many_spellings() {
        for text in ["/a/b", "file:/a/b", "file:///a//b", "file://localhost/a/./c/../b"] {
            assert_eq!(split(text), ("file:///".into(), "a/b".into()), "{text}");
        }
        let here = std::env::current_dir().unwrap().join("a/b");
        for text in ["a/b", "./a/b", "file:a/b", "file://a/b", "file://./a/b"] {
            assert_eq!(format!("/{}", split(text).1), here.to_str().unwrap(), "{text}");
        }
    }
}
