//! The source keeps to the layers that `docs/design.md` draws.

use std::path::{Path, PathBuf};

/// From the bottom up. A module may import from its own folder and from any floor below it.
const FLOORS: [&[&str]; 6] = [
    &["error", "options"],
    &["model"],
    &["db"],
    &["engine"],
    &["store"],
    &["adapters", "replica", "transfer"],
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// Each library file but the tests: its top-level module, its path, and its code without comments.
fn library() -> Vec<(String, PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = sources(&root).into_iter().filter_map(|path| {
        let inside = path.strip_prefix(&root).unwrap().with_extension("");
        let module = inside.iter().next().unwrap().to_str().unwrap().to_owned();
        let is_layered = floor(&module).is_some() && inside.iter().all(|name| name != "tests");
        assert!(floor(&module).is_some() || ["lib", "bin", "manual"].contains(&&*module));
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        is_layered.then(|| (module, path.clone(), Vec::from_iter(code).join("\n")))
    });
    files.collect()
}

fn floor(module: &str) -> Option<usize> {
    FLOORS.iter().position(|modules| modules.contains(&module))
}

#[test]
fn imports_point_down() {
    let mut checked = 0;
    for (module, path, code) in library() {
        let own = floor(&module).unwrap();
        for rest in code.split("crate::").skip(1) {
            let name = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_allowed = match floor(name) {
                Some(other) => other < own || name == module || name == "error",
                // The crate's root exports every floor, so only the top one may import from it.
                None => own == FLOORS.len() - 1,
            };
            assert!(is_allowed, "{path:?} imports {name:?}");
            checked += 1;
        }
    }
    assert!(checked > 100);
}

#[test]
fn the_model_is_pure_and_sql_stays_in_db() {
    let impure = ["sqlx", "tokio", "async ", "now()", "now_utc", "Uuid", "Message::new"];
    let sql = ["SELECT ", "INSERT INTO", "UPDATE a2a", "DELETE FROM", "Arg::", "Sql::", ".fetch("];
    for (module, path, code) in library() {
        let forbidden = [(module == "model", impure), (module != "db", sql)];
        for word in forbidden.into_iter().filter(|it| it.0).flat_map(|it| it.1) {
            assert!(!code.contains(word), "{path:?} has {word:?}");
        }
    }
}
