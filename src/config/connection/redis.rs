//! The meaning of a Redis URL.

use anyhow::{Result, bail};

use super::access::Access;
use super::syntax::{ConnectionString, Endpoint, build_syntax_error, build_value_error};
use super::tls::{TlsMode, TlsParameters};
use crate::common::tls::{TlsSettings, Verification};

const DEFAULT_PORT: u16 = 6379;
/// Timeouts, pools, retries and client names. The job has its own.
const IGNORED_PARAMETERS: &str = "protocol timeout sockettimeout socketconnecttimeout socketkeepalive dialtimeout
    connecttimeout readtimeout writetimeout readwritetimeout healthcheckinterval retryontimeout retryinterval
    maxretries minretrybackoff maxretrybackoff maxconnections poolsize pooltimeout poolfifo minidleconns maxidleconns
    maxactiveconns connmaxidletime connmaxlifetime idletimeout clientname decoderesponses encoding family persistent
    persistentid lazy class tcpkeepalive";

#[derive(Clone)]
pub struct RedisTarget {
    /// With sentinels, the host is the name of the master that they monitor.
    pub endpoint: Endpoint,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database_number: i64,
    pub tls: Option<TlsSettings>,
}

impl RedisTarget {
    /// An error's message continues a sentence that starts with the setting's name.
    pub(in crate::config) fn parse(text: &str, access: &Access) -> Result<RedisTarget> {
        let mut url = ConnectionString::parse(text)?;
        let is_socket_scheme = matches!(url.scheme.as_str(), "unix" | "redis+unix" | "valkey+unix" | "redis+socket");
        let is_tls_scheme = matches!(url.scheme.as_str(), "rediss" | "valkeys" | "tls");
        if !is_socket_scheme && !is_tls_scheme && !matches!(url.scheme.as_str(), "redis" | "valkey" | "tcp") {
            bail!("has an unsupported scheme: expected redis, rediss, valkey, valkeys or unix");
        }
        let mut database_numbers = url.take_values(&["db", "database", "dbindex"]);
        let [host] = &url.hosts[..] else { bail!("has several hosts: name one node of a cluster, or set `sentinels`") };
        let path = url.path.trim_matches('/');
        let endpoint = if host.name.is_empty() && !path.is_empty() && path.parse::<u32>().is_err() {
            Endpoint::Socket(url.path.clone().into())
        } else if is_socket_scheme || host.name.is_empty() {
            bail!("has no host or absolute socket path");
        } else {
            database_numbers.extend((!path.is_empty()).then(|| path.to_owned()));
            Endpoint::Tcp { host: host.name.clone(), port: host.port.unwrap_or(DEFAULT_PORT) }
        };
        database_numbers.dedup();
        let database_number: u32 = match &database_numbers[..] {
            [] => 0,
            [number] => number.parse().map_err(|_| build_value_error("db", "a database number"))?,
            _ => bail!("has two database numbers: remove one"),
        };

        let mut tls_parameters = TlsParameters::take_from(&mut url)?;
        tls_parameters.mode = match (url.fragment.as_deref(), tls_parameters.mode) {
            (Some("insecure"), _) if is_tls_scheme => Some(TlsMode::Verified(Verification::None)),
            (Some(_), _) => return Err(build_syntax_error()),
            (None, None | Some(TlsMode::Disabled)) if !is_tls_scheme => Some(TlsMode::Disabled),
            (None, Some(mode @ TlsMode::Verified(_))) => Some(mode),
            (None, _) => Some(TlsMode::Verified(Verification::Full)),
        };
        let user = url.take_value(&["username", "user"]).or(url.user.take());
        let url_password = url.take_value(&["password", "pass", "auth"]).or(url.password.take());
        url.reject_unknown_parameters(IGNORED_PARAMETERS)?;
        Ok(RedisTarget {
            endpoint,
            user,
            password: access.password.clone().or(url_password),
            database_number: database_number.into(),
            tls: tls_parameters.resolve(access)?,
        })
    }
}
