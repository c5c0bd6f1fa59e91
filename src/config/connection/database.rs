//! The meaning of a database URL.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::access::Access;
use super::sqlite;
use super::syntax::{ConnectionString, Endpoint, Host, build_syntax_error, build_value_error, parse_hosts};
use super::tls::{TlsParameters, parse_tls_mode};
use crate::common::tls::{TlsSettings, Verification};
use crate::config::sql::SqlDialect;

const POSTGRES_SCHEMES: [&str; 8] =
    ["postgres", "postgresql", "postgis", "pgsql", "pdo-pgsql", "pgx", "pgx5", "timescale"];
const MYSQL_SCHEMES: [&str; 7] = ["mysql", "mysql2", "mariadb", "trilogy", "mysqlgis", "mysql-connector", "pdo-mysql"];
const POSTGRES_PORT: u16 = 5432;
const MYSQL_PORT: u16 = 3306;
/// Debian's and Red Hat's default, and then that of PostgreSQL's own builds.
const POSTGRES_SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// Pools, timeouts, statement caches, client names, and how a driver converts values for its own language.
const IGNORED_PARAMETERS: &str =
    "pool poolsize pooltimeout connectionlimit checkouttimeout reapingfrequency idletimeout
    maxconnections connmaxage connhealthchecks poolmaxconns poolminconns poolmaxconnlifetime poolmaxconnidletime
    poolhealthcheckperiod maxidleconnectionlifetime maxconnectionlifetime pgbouncer supa workaround reconnect
    autoreconnect timeout connecttimeout sockettimeout readtimeout writetimeout statementtimeout locktimeout
    tcpusertimeout keepalives keepalivesidle keepalivesinterval keepalivesretries keepalivescount tcpkeepalive
    tcpkeepalivetimems tcpconnecttimeoutms preparedstatements statementcachesize preparedstatementcachesize
    statementcachecapacity stmtcachesize defaultqueryexecmode preparethreshold binaryparameters advisorylocks
    applicationname fallbackapplicationname serverversion loadbalancehosts sslnegotiation sslsni sslcompression
    parsetime loc servertimezone useunicode interpolateparams multistatements allownativepasswords
    allowpublickeyretrieval clientfoundrows maxallowedpacket compress prefersocket autocommit collation
    zerodatetimebehavior rewritebatchedstatements rewritebatchedinserts cacheprepstmts useserverprepstmts";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ServerRole {
    Primary,
    Replica,
}

/// A server variable that changes a query's result.
#[derive(Debug, Clone, PartialEq)]
pub struct SessionSetting {
    pub name: &'static str,
    pub value: String,
}

#[derive(Clone)]
pub struct ServerTarget {
    /// Tried in order. There is at least one.
    pub endpoints: Vec<Endpoint>,
    pub preferred_role: Option<ServerRole>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database_name: Option<String>,
    pub tls: Option<TlsSettings>,
    pub session_settings: Vec<SessionSetting>,
    /// PostgreSQL's `options`.
    pub startup_options: Option<String>,
    /// PostgreSQL's `channel_binding=require`.
    pub requires_channel_binding: bool,
    /// MySQL's `allowCleartextPasswords`, which IAM and PAM authentication need.
    pub allows_cleartext_password: bool,
}

#[derive(Clone)]
pub enum DatabaseTarget {
    Mysql(ServerTarget),
    Postgres(ServerTarget),
    Sqlite(PathBuf),
}

impl DatabaseTarget {
    /// An error's message continues a sentence that starts with the setting's name.
    pub(in crate::config) fn parse(text: &str, access: &Access) -> Result<DatabaseTarget> {
        if let Some(path) = sqlite::parse_path(text, &access.directory)? {
            return Ok(DatabaseTarget::Sqlite(path));
        }
        let url = ConnectionString::parse(text)?;
        // SQLAlchemy appends the name of its driver.
        let scheme = url.scheme.split('+').next().unwrap_or_default();
        if POSTGRES_SCHEMES.contains(&scheme) {
            Ok(DatabaseTarget::Postgres(ServerUrl { url, dialect: SqlDialect::Postgres }.build_target(access)?))
        } else if MYSQL_SCHEMES.contains(&scheme) {
            Ok(DatabaseTarget::Mysql(ServerUrl { url, dialect: SqlDialect::Mysql }.build_target(access)?))
        } else {
            bail!("has an unsupported scheme: expected postgres, mysql, mariadb or sqlite")
        }
    }
}

struct ServerUrl {
    url: ConnectionString,
    dialect: SqlDialect,
}

impl ServerUrl {
    /// Returns one of libpq's environment variables, which supply what a PostgreSQL URL omits.
    fn read_variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|value| self.dialect == SqlDialect::Postgres && !value.is_empty())
    }

    fn build_target(mut self, access: &Access) -> Result<ServerTarget> {
        let path = self.url.path.trim_start_matches('/').to_owned();
        let database_name = self.url.take_value(&["dbname", "database"]).or((!path.is_empty()).then_some(path));
        if self.url.fragment.is_some() || database_name.as_ref().is_some_and(|name| name.contains('=')) {
            return Err(build_syntax_error());
        }
        // Servers quote the user name in their errors.
        let has_separator = |user: &String| user.contains(':') || user.to_lowercase().contains("%3a");
        if self.url.password.is_none() && self.url.user.as_ref().is_some_and(has_separator) {
            bail!(
                "has `%3A` in its user name: write `:` before a password, or put such a name in the `user` parameter"
            );
        }
        let user = self.url.take_value(&["user", "username"]).or(self.url.user.take());
        let url_password = self.url.take_value(&["password"]).or(self.url.password.take());
        let cleartext_flag = self.url.take_value(&["allowcleartextpasswords", "enablecleartextplugin"]);
        let target = ServerTarget {
            endpoints: self.take_endpoints()?,
            preferred_role: self.take_preferred_role()?,
            user: user.or_else(|| self.read_variable("PGUSER")),
            password: access.password.clone().or(url_password).or_else(|| self.read_variable("PGPASSWORD")),
            database_name: database_name.or_else(|| self.read_variable("PGDATABASE")),
            tls: self.take_tls_settings(access)?,
            session_settings: self.take_session_settings()?,
            startup_options: self.take_startup_options(),
            requires_channel_binding: self.url.take_value(&["channelbinding"]).is_some_and(|mode| mode == "require"),
            allows_cleartext_password: matches!(cleartext_flag.as_deref(), Some("true" | "1")),
        };
        if self.url.take_value(&["gssencmode"]).is_some_and(|mode| mode == "require") {
            return Err(build_value_error("gssencmode", "disable or prefer"));
        }
        self.url.reject_unknown_parameters(IGNORED_PARAMETERS)?;
        Ok(target)
    }

    fn take_startup_options(&mut self) -> Option<String> {
        if self.dialect != SqlDialect::Postgres {
            return None;
        }
        // Form encoding writes the space in `-c name=value` as `+`.
        let options =
            self.url.take_value(&["options"]).map(|options| options.replace("+-c", " -c").replace("-c+", "-c "));
        options.or_else(|| self.read_variable("PGOPTIONS"))
    }

    fn take_endpoints(&mut self) -> Result<Vec<Endpoint>> {
        let host_parameters = self.url.take_values(&["host", "socket", "unixsocket", "socketpath"]);
        let mut hosts = std::mem::take(&mut self.url.hosts);
        let url_port = hosts.first().and_then(|host| host.port).filter(|_| hosts.len() == 1);
        if !host_parameters.is_empty() {
            hosts = parse_hosts(&host_parameters.join(","))?;
        } else if url_port.is_none() && hosts.iter().all(|host| host.name.is_empty()) {
            hosts = parse_hosts(&self.read_variable("PGHOST").unwrap_or_default())?;
        }
        let port_list = self.url.take_value(&["port"]).or(url_port.map(|port| port.to_string()));
        let port_list = port_list.or_else(|| self.read_variable("PGPORT"));
        let ports: Result<Vec<u16>, _> = port_list.iter().flat_map(|list| list.split(',')).map(str::parse).collect();
        let ports = ports.map_err(|_| build_value_error("port", "a number"))?;
        ensure!(ports.len() <= 1 || ports.len() == hosts.len(), "has different numbers of hosts and ports");

        let mut endpoints = Vec::new();
        for (index, Host { name, port }) in hosts.into_iter().enumerate() {
            let port = port.or(ports.get(index).or(ports.first()).copied());
            endpoints.extend(self.build_endpoints(name, port));
        }
        Ok(endpoints)
    }

    fn build_endpoints(&self, host: String, port: Option<u16>) -> Vec<Endpoint> {
        let is_path = host.contains('/');
        if self.dialect == SqlDialect::Mysql {
            let host = if host.is_empty() { "localhost".into() } else { host };
            let port = port.unwrap_or(MYSQL_PORT);
            return vec![if is_path { Endpoint::Socket(host.into()) } else { Endpoint::Tcp { host, port } }];
        }
        let port = port.unwrap_or(POSTGRES_PORT);
        let build_socket = |directory: &str| Endpoint::Socket(Path::new(directory).join(format!(".s.PGSQL.{port}")));
        match host.as_str() {
            "" => POSTGRES_SOCKET_DIRECTORIES
                .into_iter()
                .find(|directory| Path::new(directory).is_dir())
                .map(build_socket)
                .into_iter()
                .collect(),
            directory if is_path => vec![build_socket(directory)],
            _ => vec![Endpoint::Tcp { host, port }],
        }
    }

    fn take_preferred_role(&mut self) -> Result<Option<ServerRole>> {
        match self.url.take_value(&["targetsessionattrs", "targetservertype"]).as_deref() {
            None | Some("any") => Ok(None),
            Some("read-write" | "primary") => Ok(Some(ServerRole::Primary)),
            Some("read-only" | "standby" | "prefer-standby" | "secondary" | "preferSecondary") => {
                Ok(Some(ServerRole::Replica))
            }
            Some(_) => Err(build_value_error("target_session_attrs", "any, primary, read-write, standby or read-only")),
        }
    }

    fn take_tls_settings(&mut self, access: &Access) -> Result<Option<TlsSettings>> {
        let mut settings = self.take_tls_parameters()?.resolve(access)?;
        // The MySQL client always trusts the public roots too, so without the host name it would accept anyone's
        // certificate. Only `tls_verify` may ask for that.
        if let Some(settings) = &mut settings
            && self.dialect == SqlDialect::Mysql
            && settings.verification == Verification::Authority
            && access.verification.is_none()
        {
            settings.verification = Verification::Full;
        }
        Ok(settings)
    }

    fn take_tls_parameters(&mut self) -> Result<TlsParameters> {
        let parameters = TlsParameters::take_from(&mut self.url)?;
        let mode = match parameters.mode {
            None => self.read_variable("PGSSLMODE").map(|text| parse_tls_mode(&text)).transpose()?,
            mode => mode,
        };
        Ok(TlsParameters {
            mode,
            ca_file: parameters.ca_file.or_else(|| self.read_variable("PGSSLROOTCERT")),
            certificate_file: parameters.certificate_file.or_else(|| self.read_variable("PGSSLCERT")),
            key_file: parameters.key_file.or_else(|| self.read_variable("PGSSLKEY")),
        })
    }

    fn take_session_settings(&mut self) -> Result<Vec<SessionSetting>> {
        let character_set = self.url.take_value(&["charset", "encoding", "clientencoding", "characterencoding"]);
        if character_set
            .is_some_and(|name| !name.to_lowercase().replace('-', "").starts_with("utf8") && name != "unicode")
        {
            return Err(build_value_error("charset", "utf8 or utf8mb4, in which text is always read"));
        }
        let mut settings = Vec::new();
        let mut add_setting =
            |name, value: Option<String>| settings.extend(value.map(|value| SessionSetting { name, value }));
        if self.dialect == SqlDialect::Postgres {
            // Prisma's `schema` is one name, in its exact case.
            let schema =
                self.url.take_value(&["schema"]).map(|name| postgres_protocol::escape::escape_identifier(&name));
            add_setting(
                "search_path",
                self.url.take_value(&["searchpath", "schemasearchpath", "currentschema"]).or(schema),
            );
            add_setting("TimeZone", self.url.take_value(&["timezone"]));
        } else {
            // Go's driver takes these values as SQL literals.
            let mut take_literal =
                |name| self.url.take_value(&[name]).map(|value| value.trim_matches(['\'', '"']).to_owned());
            add_setting("time_zone", take_literal("timezone"));
            add_setting("sql_mode", take_literal("sqlmode"));
        }
        Ok(settings)
    }
}
