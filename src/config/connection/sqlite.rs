//! The meaning of a SQLite URL.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::syntax::ConnectionString;

const SCHEMES: [&str; 6] = ["sqlite", "sqlite3", "sqlite+pysqlite", "sqlite+aiosqlite", "pdo-sqlite", "file"];
/// How the application opens and writes the file.
const IGNORED_PARAMETERS: &str = "mode cache uri timeout pool checksamethread connectionlimit sockettimeout pragma
    journal journalmode busytimeout foreignkeys fk sync synchronous txlock loc";

/// Returns `None` if `text` is not a SQLite URL. A relative path starts at `directory`.
pub fn parse_path(text: &str, directory: &Path) -> Result<Option<PathBuf>> {
    let text = text.trim();
    let url = text.strip_prefix("jdbc:").unwrap_or(text).split_once(':');
    let Some((_, location)) = url.filter(|(scheme, _)| SCHEMES.contains(scheme)) else { return Ok(None) };
    let location = location.strip_prefix("//").unwrap_or(location);
    if directory.join(location).is_file() {
        return Ok(Some(directory.join(location)));
    }
    let (path, query) = location.split_once('?').unwrap_or((location, ""));
    ConnectionString::parse(&format!("sqlite:/?{query}"))?.reject_unknown_parameters(IGNORED_PARAMETERS)?;
    ensure!(!path.is_empty(), "has no path: expected sqlite:PATH");
    // SQLAlchemy and Django write a relative path after three slashes, and an absolute one after four.
    let relative_path = directory.join(path.strip_prefix('/').unwrap_or(path));
    let path = directory.join(path);
    Ok(Some(if !path.exists() && relative_path.is_file() { relative_path } else { path }))
}
