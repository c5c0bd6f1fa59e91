//! Opens a MySQL connection.

use std::io::Write;

use base64::prelude::*;
use mysql::{ClientIdentity, Conn, DriverError, Error, OptsBuilder, SslOpts};
use tempfile::NamedTempFile;

use crate::common::tls::{TlsSettings, Verification};
use crate::config::connection::{Endpoint, ServerTarget};
use crate::hydrate::sql::database::Timeouts;
use crate::hydrate::sql::database::driver::DatabaseError;

const STATEMENT_CACHE_SIZE: usize = 64;

/// The library has only built-in roots, and takes others from one file.
fn write_system_roots() -> std::io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    for certificate in rustls_native_certs::load_native_certs().certs {
        // The library fails on any certificate that it cannot parse.
        if rustls::RootCertStore::empty().add(certificate.clone()).is_ok() {
            let text = BASE64_STANDARD.encode(&certificate);
            writeln!(file, "-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----")?;
        }
    }
    Ok(file)
}

fn connect_with_tls(options: OptsBuilder, tls: &TlsSettings) -> Result<Conn, DatabaseError> {
    let needs_system_roots = tls.ca_file.is_none() && tls.verification != Verification::None;
    // With no writable temporary directory, the built-in roots remain.
    let system_roots = needs_system_roots.then(write_system_roots).and_then(Result::ok);
    if !tls.is_optional {
        // The library reports an unreadable file as a network error, without its name.
        tls.build_client_config(&[]).map_err(|error| DatabaseError::Permanent(format!("{error:#}")))?;
    }
    let identity =
        tls.identity.clone().map(|identity| ClientIdentity::new(identity.certificate_file, identity.key_file));
    let tls_options = SslOpts::default()
        .with_root_cert_path(tls.ca_file.clone().or(system_roots.as_ref().map(|file| file.path().to_owned())))
        .with_client_identity(identity)
        .with_danger_skip_domain_validation(tls.verification != Verification::Full)
        .with_danger_accept_invalid_certs(tls.verification == Verification::None);
    match Conn::new(options.clone().ssl_opts(tls_options)) {
        Err(error) if tls.is_optional && is_tls_error(&error) => Ok(Conn::new(options)?),
        result => Ok(result?),
    }
}

pub fn is_tls_error(error: &Error) -> bool {
    match error {
        Error::TlsError(_) | Error::DriverError(DriverError::TlsNotSupported) => true,
        // rustls reports a failed handshake as invalid data.
        Error::IoError(cause) => cause.kind() == std::io::ErrorKind::InvalidData,
        Error::CodecError(cause) => std::error::Error::source(cause)
            .and_then(|source| source.downcast_ref::<std::io::Error>())
            .is_some_and(|source| source.kind() == std::io::ErrorKind::InvalidData),
        _ => false,
    }
}

pub fn open_connection(server: &ServerTarget, endpoint: &Endpoint, timeouts: Timeouts) -> Result<Conn, DatabaseError> {
    // The caller's deadline comes first. This one ends a thread that it has abandoned.
    let socket_timeout = Some(timeouts.get_reply_timeout() * 2);
    let options = OptsBuilder::new()
        .user(server.user.as_ref())
        .pass(server.password.as_ref())
        .db_name(server.database_name.as_ref())
        .enable_cleartext_plugin(server.allows_cleartext_password)
        // On loopback the client would switch to the local server's socket, which is wrong behind a tunnel.
        .prefer_socket(false)
        .tcp_connect_timeout(Some(timeouts.get_connect_timeout()))
        .read_timeout(socket_timeout)
        .write_timeout(socket_timeout)
        .stmt_cache_size(STATEMENT_CACHE_SIZE);
    match endpoint {
        Endpoint::Socket(path) => Ok(Conn::new(options.socket(path.to_str()))?),
        Endpoint::Tcp { host, port } => {
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            let options = options.ip_or_hostname(Some(host)).tcp_port(*port);
            match &server.tls {
                Some(tls) => connect_with_tls(options, tls),
                None => Ok(Conn::new(options)?),
            }
        }
    }
}
