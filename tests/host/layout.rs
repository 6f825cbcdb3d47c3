//! Imports point one way: down the library's layers, and never in a circle among the folders of a crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

/// Each may import only those before it.
const LAYERS: [&str; 14] = [
    "error", "config", "state", "guest", "ssh", "assets", "sync", "vm", "policy", "spec", "launch", "build",
    "export", "api",
];

/// What the library's root passes on from `error`.
const SHARED: [&str; 4] = ["Error", "ErrorKind", "Result", "VERSION"];

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The first name of each path in `tree`, which is `name…` or `{name…, name…}`.
fn first_names(tree: &str) -> Vec<String> {
    let name =
        |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    if !tree.starts_with('{') {
        return vec![name(tree)];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, c) in tree.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => names.push(name(&tree[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name: &String| !name.is_empty());
    names
}

/// For each module at the top of `src`, the names at the top of the crate that its code uses.
fn imports(src: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    let paths = WalkDir::new(src).into_iter().map(|entry| entry.unwrap().into_path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")) {
        let module = path.strip_prefix(src).unwrap().with_extension("");
        let depth = module.iter().filter(|part| *part != "mod").count();
        let top = module.iter().next().unwrap().to_str().unwrap().to_owned();

        let text = fs::read_to_string(&path).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code = lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
        for root in ["crate::".into(), "super::".repeat(depth)] {
            let used = code.split(&root).skip(1).flat_map(first_names);
            // In `vmm`, `arch` stands for either processor's folder.
            let used = used.flat_map(|name| {
                if name == "arch" { vec!["x86_64".into(), "aarch64".into()] } else { vec![name] }
            });
            imports.entry(top.clone()).or_default().extend(used.filter(|name| *name != top));
        }
    }
    imports
}

#[test]
fn a_layer_of_the_library_imports_only_those_below_it() {
    let mut imports = imports(&checkout().join("workspace/src"));
    imports.remove("lib");
    assert_eq!(imports.keys().map(String::as_str).collect::<BTreeSet<_>>(), LAYERS.into());
    assert!(imports["api"].contains("launch"), "no import was found");
    for (height, layer) in LAYERS.into_iter().enumerate() {
        let is_allowed =
            |name: &&String| LAYERS[..height].iter().chain(&SHARED).any(|allowed| allowed == name);
        let upward: Vec<_> = imports[layer].iter().filter(|name| !is_allowed(name)).collect();
        assert!(upward.is_empty(), "{layer} imports {upward:?}");
    }
}

#[test]
fn the_folders_of_a_crate_import_one_another_in_no_circle() {
    let crates = fs::read_dir(checkout()).unwrap().map(|entry| entry.unwrap().path().join("src"));
    for src in crates.filter(|src| src.is_dir()) {
        let mut left = imports(&src);
        left.retain(|module, _| src.join(module).is_dir());
        // Taking away the folders that import no other leaves only circles, and what leads to them.
        while let Some(lowest) =
            left.keys().find(|folder| left[*folder].iter().all(|name| !left.contains_key(name)))
        {
            left.remove(&lowest.clone());
        }
        assert!(left.is_empty(), "in {}: {left:#?}", src.display());
    }
}
