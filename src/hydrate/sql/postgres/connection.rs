//! Opens a PostgreSQL connection.

use postgres::config::{ChannelBinding, SslMode};
use postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::common::error::format_error;
use crate::config::connection::{Endpoint, ServerTarget};
use crate::hydrate::sql::database::Timeouts;
use crate::hydrate::sql::database::driver::DatabaseError;

fn build_config(server: &ServerTarget, endpoint: &Endpoint, timeouts: Timeouts) -> Config {
    let mut config = Config::new();
    config
        .connect_timeout(timeouts.get_connect_timeout())
        .tcp_user_timeout(timeouts.get_reply_timeout())
        .keepalives_idle(timeouts.get_reply_timeout())
        .application_name("preheat");
    match endpoint {
        Endpoint::Tcp { host, port } => config.host(host).port(*port),
        // The library takes the directory and the port that form the socket's name, `.s.PGSQL.PORT`.
        Endpoint::Socket(path) => {
            let port = path.extension().and_then(|extension| extension.to_str()?.parse().ok());
            config.host_path(path.parent().unwrap_or(path)).port(port.unwrap_or_default())
        }
    };
    if let Some(user) = &server.user {
        config.user(user);
    }
    if let Some(password) = &server.password {
        config.password(password);
    }
    if let Some(database_name) = &server.database_name {
        config.dbname(database_name);
    }
    if let Some(options) = &server.startup_options {
        config.options(options);
    }
    if server.requires_channel_binding {
        config.channel_binding(ChannelBinding::Require);
    }
    config
}

pub fn open_client(server: &ServerTarget, endpoint: &Endpoint, timeouts: Timeouts) -> Result<Client, DatabaseError> {
    let mut config = build_config(server, endpoint, timeouts);
    let (Some(tls), Endpoint::Tcp { .. }) = (&server.tls, endpoint) else {
        return Ok(config.ssl_mode(SslMode::Disable).connect(NoTls)?);
    };
    let tls_config = tls.build_client_config(&[]).map_err(|error| DatabaseError::Permanent(format_error(&error)))?;
    config.ssl_mode(if tls.is_optional { SslMode::Prefer } else { SslMode::Require });
    match config.connect(MakeRustlsConnect::new(tls_config)) {
        // Like libpq, try plaintext if the handshake fails, or if `pg_hba.conf` has only a `hostnossl` rule.
        Err(error) if tls.is_optional && (super::is_tls_error(&error) || is_rejected_by_rules(&error)) => {
            config.ssl_mode(SslMode::Disable).connect(NoTls).map_err(|_| error.into())
        }
        result => Ok(result?),
    }
}

fn is_rejected_by_rules(error: &postgres::Error) -> bool {
    error.code() == Some(&postgres::error::SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
}
