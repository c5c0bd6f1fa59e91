//! Replaces a file so that readers see either its old or its new content.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

/// Calls `write_content` on a temporary file with `mode` in the directory of `path`, then renames it to `path`.
pub fn replace_file(path: &Path, mode: u32, write_content: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let directory = std::path::absolute(path)?.with_file_name("");
    let temp_file = tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
    write_content(temp_file.as_file())?;
    temp_file.persist(path)?;
    Ok(())
}
