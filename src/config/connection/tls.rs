//! The TLS parameters of a connection string.

use anyhow::{Result, bail};

use super::access::Access;
use super::syntax::{ConnectionString, build_value_error, normalize_name};
use crate::common::tls::{ClientIdentity, TlsSettings, Verification};

const MODE_PARAMETERS: [&str; 4] = ["sslmode", "ssl", "tls", "usessl"];
/// Prisma's, redis-py's and Connector/J's names.
const VERIFICATION_PARAMETERS: [&str; 3] = ["sslaccept", "sslcertreqs", "verifyservercertificate"];

#[derive(Clone, Copy, PartialEq)]
pub enum TlsMode {
    Disabled,
    Preferred,
    /// Required, with no word on verification.
    Required,
    Verified(Verification),
}

#[derive(Default)]
pub struct TlsParameters {
    pub mode: Option<TlsMode>,
    pub ca_file: Option<String>,
    pub certificate_file: Option<String>,
    pub key_file: Option<String>,
}

pub fn parse_tls_mode(text: &str) -> Result<TlsMode> {
    Ok(match normalize_name(text).as_str() {
        "disable" | "disabled" | "false" | "0" | "off" | "no" => TlsMode::Disabled,
        "allow" | "prefer" | "preferred" => TlsMode::Preferred,
        "require" | "required" => TlsMode::Required,
        "noverify" | "skipverify" => TlsMode::Verified(Verification::None),
        "verifyca" => TlsMode::Verified(Verification::Authority),
        "verifyfull" | "verifyidentity" | "true" | "1" | "on" | "yes" => TlsMode::Verified(Verification::Full),
        // The options of Node.js, as PlanetScale writes them.
        r#"{"rejectunauthorized":true}"# => TlsMode::Verified(Verification::Full),
        _ => return Err(build_value_error("sslmode", "disable, prefer, require, verify-ca or verify-full")),
    })
}

impl TlsParameters {
    pub fn take_from(url: &mut ConnectionString) -> Result<TlsParameters> {
        let mut mode = url.take_value(&MODE_PARAMETERS).map(|text| parse_tls_mode(&text)).transpose()?;
        if let Some(text) = url.take_value(&VERIFICATION_PARAMETERS)
            && mode != Some(TlsMode::Disabled)
        {
            mode = Some(TlsMode::Verified(match normalize_name(&text).as_str() {
                "acceptinvalidcerts" | "none" | "certnone" | "false" => Verification::None,
                _ => Verification::Full,
            }));
        }
        Ok(TlsParameters {
            mode,
            ca_file: url.take_value(&["sslrootcert", "sslca", "sslcacerts"]),
            certificate_file: url.take_value(&["sslcert", "sslcertfile"]),
            key_file: url.take_value(&["sslkey", "sslkeyfile"]),
        })
    }

    /// Returns `None` for plaintext. With no mode, TLS is preferred.
    pub fn resolve(self, access: &Access) -> Result<Option<TlsSettings>> {
        let mut url_ca_file = self.ca_file;
        let mut identity = None;
        match (self.certificate_file, self.key_file) {
            (Some(certificate_file), Some(key_file)) => {
                let certificate_file = access.directory.join(certificate_file);
                identity = Some(ClientIdentity { certificate_file, key_file: access.directory.join(key_file) });
            }
            // To Prisma, `sslcert` is the server's authority.
            (Some(certificate_file), None) => url_ca_file = url_ca_file.or(Some(certificate_file)),
            (None, Some(_)) => bail!("has `sslkey` without `sslcert`"),
            (None, None) => {}
        }
        let names_roots = url_ca_file.is_some() || access.ca_file.is_some();
        let url_ca_file = url_ca_file.filter(|path| path != "system").map(|path| access.directory.join(path));
        let ca_file = access.ca_file.clone().or(url_ca_file);

        let mode = self.mode.unwrap_or(TlsMode::Preferred);
        let is_optional = mode == TlsMode::Preferred && !names_roots && access.verification.is_none();
        let verification = match mode {
            TlsMode::Disabled => return Ok(None),
            _ if is_optional => Verification::None,
            TlsMode::Verified(verification) => verification,
            // In libpq and MySQL, a root certificate in the URL turns these modes into `verify-ca`.
            TlsMode::Preferred | TlsMode::Required if access.ca_file.is_none() => Verification::Authority,
            TlsMode::Preferred | TlsMode::Required => Verification::Full,
        };
        let verification = match access.verification.unwrap_or(verification) {
            // Anyone can get a certificate from one of the system's authorities, so only its name proves anything.
            Verification::Authority if ca_file.is_none() => Verification::Full,
            verification => verification,
        };
        Ok(Some(TlsSettings { is_optional, verification, ca_file, identity }))
    }
}
