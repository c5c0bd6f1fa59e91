//! The credential and TLS settings that `[database]` and `[redis]` share. They override the URL.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::common::error::usage_error;
use crate::common::tls::Verification;
use crate::config::diagnostics::ConfigError;
use crate::config::secret::{Secret, resolve_path};

#[derive(Debug, Clone)]
pub struct AccessConfig {
    pub table_name: &'static str,
    pub password: Option<Secret>,
    pub password_file: Option<String>,
    pub ca_file: Option<String>,
    pub verification: Option<Verification>,
}

/// An [`AccessConfig`] after its variables and files are read.
#[derive(Clone, Default)]
pub struct Access {
    /// Where a URL's relative paths start.
    pub directory: PathBuf,
    pub password: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub verification: Option<Verification>,
}

impl AccessConfig {
    pub(in crate::config) fn validate(self) -> Result<AccessConfig, ConfigError> {
        if self.password.is_some() && self.password_file.is_some() {
            let message = format!("[{}] has both `password` and `password_file`: remove one", self.table_name);
            return Err(ConfigError::new("password_file", message));
        }
        Ok(self)
    }

    /// Reads the environment and `password_file`. Relative paths start at `directory`.
    pub fn resolve(&self, directory: &Path) -> Result<Access> {
        let resolve_file = |name: &str, path: &Option<String>| {
            path.as_ref().map(|path| resolve_path(&format!("{}.{name}", self.table_name), path, directory)).transpose()
        };
        let password = match (&self.password, resolve_file("password_file", &self.password_file)?) {
            (Some(password), _) => Some(password.expose_text(&format!("{}.password", self.table_name))?),
            (None, Some(path)) => Some(read_password_file(&path)?),
            (None, None) => None,
        };
        let ca_file = resolve_file("ca_file", &self.ca_file)?;
        Ok(Access { directory: directory.into(), password, ca_file, verification: self.verification })
    }
}

fn read_password_file(path: &Path) -> Result<String> {
    let content = std::fs::read_to_string(path)
        .map_err(|error| usage_error!("cannot read the password file {}: {error}", path.display()))?;
    Ok(content.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}
