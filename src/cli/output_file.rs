//! The file that `--output` names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::common::atomic_file::replace_file;

/// The mode of the store's files, because a result reveals the same data.
const OUTPUT_MODE: u32 = 0o640;

/// Replaces a regular file only with a complete result. A device, FIFO or symbolic link is written through.
pub fn save_output(path: &Path, write_content: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let describe_failure = || format!("cannot write {}", path.display());
    if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return write_content(&File::create(path).with_context(describe_failure)?);
    }
    replace_file(path, OUTPUT_MODE, write_content).with_context(describe_failure)
}
