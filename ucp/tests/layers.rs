//! The parts of `ucp` and the modules of `capi` import each other in one direction only.

use std::{collections::BTreeMap, fs, path::Path};

fn text_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_of(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first name of each path that starts with `crate::`, outside comments.
fn imports(text: &str) -> Vec<String> {
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let name = |path: &str| {
        path.trim().split(|it: char| !it.is_alphanumeric() && it != '_').next().map(String::from)
    };
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.extend(name(path));
        let mut depth = 0;
        for (at, mark) in path.char_indices().take_while(|_| path.starts_with('{')) {
            depth += i32::from(mark == '{') - i32::from(mark == '}');
            match mark {
                _ if depth == 0 => break,
                '{' | ',' if depth == 1 => names.extend(name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// Each module of a crate, with the others that it imports.
fn modules(source: &str) -> BTreeMap<String, Vec<String>> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(source)).unwrap();
    let module =
        |path: &Path| (path.file_stem().unwrap().to_str().unwrap().into(), imports(&text_of(path)));
    entries.map(|entry| module(&entry.unwrap().path())).collect()
}

#[test]
fn no_module_is_in_a_cycle_of_imports() {
    for source in ["src", "../capi/src"] {
        let mut left = modules(source);
        assert!(left.values().filter(|imports| imports.len() > 3).count() > 8);
        let is_lowest = |left: &BTreeMap<_, Vec<_>>, name: &String| {
            left[name].iter().all(|it| it == name || !left.contains_key(it))
        };
        while let Some(name) = left.keys().find(|name| is_lowest(&left, name)).cloned() {
            left.remove(&name);
        }
        assert!(left.is_empty(), "in {source}, a cycle lies among {:?}", left.keys());
    }
}

#[test]
fn no_feature_knows_another() {
    let (features, modules) = (["am", "rma", "stream", "tag"], modules("src"));
    for feature in features {
        assert!(
            modules[feature].iter().all(|it| it == feature || !features.contains(&&**it)),
            "{feature}"
        );
    }
}
