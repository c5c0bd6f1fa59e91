//! Imports point one way: down the groups of modules in `src/lib.rs`.

use std::collections::HashMap;

use regex::Regex;

use crate::support::*;

const MAX_FILE_LINES: usize = 400;

/// Returns each top-level module's position in `src/lib.rs`, where blank lines separate the groups.
fn read_module_layers() -> HashMap<String, usize> {
    let declaration = Regex::new(r"(?m)^(?:pub )?mod (\w+);").unwrap();
    let source = std::fs::read_to_string(get_repository_path("src/lib.rs")).unwrap();
    let mut layers = HashMap::new();
    for (layer, group) in source.split("\n\n").enumerate() {
        layers.extend(declaration.captures_iter(group).map(|captures| (captures[1].to_owned(), layer)));
    }
    layers
}

#[test]
fn modules_import_only_lower_layers() {
    let layers = read_module_layers();
    let crate_path = Regex::new(r"\bcrate::(\w+|\{[^}]*\})").unwrap();
    let mut import_count = 0;
    for (module, layer) in &layers {
        for path in glob::glob(get_repository_path(&format!("src/{module}/**/*.rs")).to_str().unwrap()).unwrap() {
            let path = path.unwrap();
            let source = std::fs::read_to_string(&path).unwrap();
            for captures in crate_path.captures_iter(&source) {
                for imported in captures[1].split(['{', '}', ',', ' ', ':', '\n']) {
                    let Some(imported_layer) = layers.get(imported) else { continue };
                    assert!(imported == module || imported_layer > layer, "{} imports {imported}", path.display());
                    import_count += 1;
                }
            }
        }
    }
    assert!(import_count > 100, "only {import_count} imports were found");
}

#[test]
fn source_files_are_within_line_limit() {
    for path in glob::glob(get_repository_path("src/**/*.rs").to_str().unwrap()).unwrap() {
        let path = path.unwrap();
        let line_count = std::fs::read_to_string(&path).unwrap().lines().count();
        assert!(line_count <= MAX_FILE_LINES, "{} has {line_count} lines", path.display());
    }
}
