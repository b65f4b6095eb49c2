//! libpq's files of services and of passwords.

use std::path::{Path, PathBuf};

use itertools::Itertools;

/// A file in the user's own folder, under its name on Unix or on Windows.
pub(super) fn own_file(on_unix: &str, on_windows: &str) -> Option<PathBuf> {
    if cfg!(windows) {
        return Some(Path::new(&std::env::var_os("APPDATA")?).join("postgresql").join(on_windows));
    }
    Some(std::env::home_dir()?.join(on_unix))
}

/// The settings of the service `name`, from the user's file or else the system's.
pub(super) fn service(name: &str) -> Result<Vec<(String, String)>, String> {
    let own = std::env::var_os("PGSERVICEFILE").map(PathBuf::from);
    let own = own.or_else(|| own_file(".pg_service.conf", ".pg_service.conf"));
    let shared = std::env::var_os("PGSYSCONFDIR").map(|at| Path::new(&at).join("pg_service.conf"));
    let files = own.into_iter().chain(shared).collect_vec();
    let texts = files.iter().filter_map(|file| std::fs::read_to_string(file).ok());
    texts.filter_map(|text| section(&text, name)).next().unwrap_or_else(|| {
        let files = files.iter().map(|file| file.display()).join(" or ");
        Err(format!("the service `{name}` is not in {files}; name its file in PGSERVICEFILE"))
    })
}

fn section(text: &str, name: &str) -> Option<Result<Vec<(String, String)>, String>> {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.find(|line| line.starts_with(&format!("[{name}]")))?;
    let lines = lines.take_while(|line| !line.starts_with('['));
    let setting = |line: &str| match line.split_once('=') {
        Some((key, value)) if !line.starts_with("ldap") => Ok((key.to_owned(), value.to_owned())),
        _ => Err(format!("the service `{name}` has a line that is not like KEY=VALUE")),
    };
    Some(lines.filter(|line| !line.starts_with('#')).map(setting).collect())
}

/// The password in `file` for a host, port, database and user.
pub(super) fn password(file: &Path, login: [&str; 4]) -> Option<String> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file.metadata().ok()?) & 0o077 != 0 {
        tracing::warn!("{} is passed over, since others may read it", file.display());
        return None;
    }
    std::fs::read_to_string(file).ok()?.lines().find_map(|line| password_in(line, login))
}

fn password_in(line: &str, login: [&str; 4]) -> Option<String> {
    let (mut fields, mut characters) = (vec![String::new()], line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(String::new()),
            '\\' => fields.last_mut()?.push(characters.next().unwrap_or('\\')),
            character => fields.last_mut()?.push(character),
        }
    }
    let fits = fields.iter().zip(login).all(|(field, given)| field == "*" || field == given);
    fields.into_iter().nth(login.len()).filter(|_| fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_line_has_wildcards_and_escapes() {
        let found = |line| password_in(line, ["::1", "5432", "shop", "app"]);
        assert_eq!(found(r"\:\:1:*:shop:app:a\:b\\").as_deref(), Some(r"a:b\"));
        assert_eq!(found("*:*:other:*:secret"), None);
        assert_eq!(found("*:*:*:*"), None);
    }

    #[test]
    fn a_service_ends_at_the_next() {
        let text = "[shop2]\nport=1\n[shop]\n# local\n options=-cx=y \n\n[other]\nport=2";
        assert_eq!(section(text, "shop"), Some(Ok(vec![("options".into(), "-cx=y".into())])));
        assert_eq!(section(text, "sho"), None);
    }
}
