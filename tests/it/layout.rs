//! No module of `src` imports itself through others, be it a folder or a file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

/// For each module of a folder, the others that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|e| e == "rs").then(|| path.into())),
    }
}

/// The names that follow `prefix` in `code`, alone or in braces.
fn names_after(code: &str, prefix: &str) -> Vec<String> {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let starts = code.match_indices(prefix).filter(|(at, _)| !code[..*at].ends_with(':'));
    let lists = starts.map(|(at, _)| match code[at + prefix.len()..].strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![&code[at + prefix.len()..]],
    });
    lists.flatten().map(|item| item.trim().split(|c| !is_name(c)).next().unwrap().into()).collect()
}

/// `path` is how `folder` is named from its crate's root.
fn imports_in(folder: &Path, path: &str) -> Imports {
    let index = fs::read_to_string(folder.join("mod.rs")).unwrap_or_default();
    let modules = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let modules = modules.map(|at| (at.file_stem().unwrap().to_str().unwrap().to_owned(), at));
    let modules: BTreeMap<_, _> = modules.filter(|(name, _)| name != "mod").collect();
    let home = |name: String| {
        let exports =
            |module: &&String| names_after(&index, &format!("use {module}::")).contains(&name);
        modules.keys().find(|module| **module == name).or(modules.keys().find(exports)).cloned()
    };
    let imports = modules.iter().map(|(module, at)| {
        let named = files_under(at).into_iter().flat_map(|file| {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
            let code = lines.filter(|line| !line.trim_start().starts_with("//")).join("\n");
            let depth = file.strip_prefix(folder).unwrap().iter().count();
            let up = "super::".repeat(depth - usize::from(file.ends_with("mod.rs")));
            [names_after(&code, path), names_after(&code, &up)].concat()
        });
        (module.clone(), named.filter_map(home).filter(|other| other != module).collect())
    });
    imports.collect()
}

/// The modules that are on a cycle, or lead to one.
fn tangled(mut imports: Imports) -> Imports {
    while let Some(leaf) =
        imports.iter().find(|(_, named)| named.is_empty()).map(|(m, _)| m.clone())
    {
        imports.remove(&leaf);
        imports.values_mut().for_each(|named| named.retain(|other| *other != leaf));
    }
    imports
}

#[test]
fn imports_have_no_cycle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let folders = files_under(&src).into_iter().map(|file| file.parent().unwrap().to_owned());
    let mut cycles = Vec::new();
    for folder in folders.unique() {
        let parts = folder.strip_prefix(&src).unwrap().iter().map(|part| part.to_str().unwrap());
        // This folder is a crate of its own.
        let parts = parts.skip_while(|part| *part == "python");
        let mut imports =
            imports_in(&folder, &(["crate"].into_iter().chain(parts).join("::") + "::"));
        if folder == src {
            assert!(imports["exec"].contains("plan") && !imports["feed"].contains("sql"));
            imports.retain(|module, _| !["python", "lib", "main"].contains(&module.as_str()));
        }
        cycles.extend(Some((folder, tangled(imports))).filter(|(_, left)| !left.is_empty()));
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}
