//! Holds the crate's imports to one direction, those through its root's re-exports included.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module may use only those on earlier lines.
const LAYERS: [&[&str]; 14] = [
    &["background", "barrier", "clock", "error", "fifo", "forking", "hint", "sync"],
    &["settings"],
    &["inspect"],
    &["memory"],
    &["transport"],
    &["connection"],
    &["active"],
    &["node"],
    &["portals"],
    &["job"],
    &["collective", "endpoint"],
    &["assembly"],
    &["sim"],
    &["channel", "message", "window"],
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(&path) else { return vec![path] };
    entries.flat_map(|entry| files(entry.unwrap().path())).collect()
}

/// A file without its comments, its tests, and what it imports for its documentation.
fn code(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    let text = text.split("mod tests {").next().unwrap().replace("#[cfg(doc)]\n", "//");
    text.lines().map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>().join(" ")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// What `code` takes from the crate's root: modules, and items that are re-exported there.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|rest| {
        let paths = rest
            .strip_prefix('{')
            .map_or(vec![rest], |list| list.split(';').next().unwrap().split(',').collect());
        paths.into_iter().filter_map(|path| words(path).next())
    })
}

#[test]
fn imports_point_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = code(&source.join("lib.rs"));
    let exports: Vec<Vec<&str>> =
        root.split(';').filter_map(|item| Some(words(item.split_once("pub use ")?.1).collect())).collect();
    let layer = |module: &str| {
        let layer = LAYERS.iter().position(|modules| modules.contains(&module));
        layer.unwrap_or_else(|| panic!("the module `{module}` has no place in LAYERS"))
    };
    let (mut downward, mut upward) = (0, Vec::new());
    for path in files(source.clone()) {
        if ["lib.rs", "layers.rs", "tests.rs"].iter().any(|name| path.ends_with(name)) {
            continue;
        }
        let file = path.strip_prefix(&source).unwrap().to_str().unwrap();
        let user = words(file).next().unwrap();
        for name in imports(&code(&path)) {
            let used = exports
                .iter()
                .find(|words| words[1..].contains(&name) && name.starts_with(char::is_uppercase));
            let used = used.map_or(name, |words| words[0]);
            if layer(used) < layer(user) {
                downward += 1;
            } else if used != user {
                upward.push(format!("{file} uses {name}"));
            }
        }
    }
    assert!(upward.is_empty() && downward > 0, "these do not point down: {upward:#?}");
}
