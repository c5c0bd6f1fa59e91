//! Server URLs and credentials. They are resolved only when a command connects, so other commands run without them.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use url::{Position, Url};

use super::interpolation::expand_variables;
use crate::common::error::usage_error;

/// A string that can contain a password. `Debug` omits it.
#[derive(Clone)]
pub struct Secret(String);

/// The default error would quote a value of another type, such as a numeric password.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Secret(text)),
            _ => Err(D::Error::custom("expected a string in quotes")),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("…")
    }
}

impl Secret {
    /// Returns the string with its variables expanded. `setting` names it in errors.
    pub fn expose_text(&self, setting: &str) -> Result<String> {
        expand_setting(setting, &self.0)
    }
}

fn expand_setting(setting: &str, text: &str) -> Result<String> {
    expand_variables(text).map_err(|message| usage_error!("{setting}: {message}"))
}

/// Expands the variables in `path`, and joins it to `directory`.
pub fn resolve_path(setting: &str, path: &str, directory: &Path) -> Result<PathBuf> {
    Ok(directory.join(expand_setting(setting, path)?))
}

/// Errors name `setting`, and never include `text`.
pub fn parse_url(setting: &str, text: &str, schemes: &[&str]) -> Result<Url> {
    // An `@` after the host means that an unencoded `/`, `?` or `#` split a password, and part of it became the host.
    let is_unambiguous = |url: &Url| !url[Position::BeforePath..].contains('@');
    let Some(url) = Url::parse(text.trim()).ok().filter(is_unambiguous) else {
        return Err(usage_error!(
            "{setting} is not a URL: percent-encode any / ? # @ in its password, or use `password_file`"
        ));
    };
    if !schemes.contains(&url.scheme()) {
        return Err(usage_error!("{setting} has an unsupported scheme: expected one of {}", schemes.join(", ")));
    }
    Ok(url)
}
