//! Private MySQL and PostgreSQL servers on loopback.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use mysql::prelude::Queryable;
use tempfile::TempDir;

use super::{Process, Signal, capture_stdout, create_temp_directory, reserve_port, wait_until};

pub const NOBODY_UID: u32 = 65534;

/// A server with a database `shop`, and a read-only user `reader` whose password is `hunter2`.
pub struct DatabaseServer {
    pub is_postgres: bool,
    pub port: u16,
    command: Command,
    process: Option<Process>,
    directory: TempDir,
}

impl DatabaseServer {
    /// Starts MariaDB or, if `PREHEAT_MYSQL` is the path of its `mysqld`, MySQL.
    pub fn start_mysql(certificate_directory: Option<&Path>) -> DatabaseServer {
        DatabaseServer::start_mysql_program(std::env::var("PREHEAT_MYSQL").ok(), |server| {
            if let Some(certificates) = certificate_directory {
                server.arg(format!("--ssl-cert={}/server.pem", certificates.display()));
                server.arg(format!("--ssl-key={}/server.key", certificates.display()));
            }
        })
    }

    /// `zone` is the server's `TZ`.
    pub fn start_mysql_in_zone(zone: &str) -> DatabaseServer {
        DatabaseServer::start_mysql_program(std::env::var("PREHEAT_MYSQL").ok(), |server| {
            server.env("TZ", zone);
        })
    }

    pub fn start_mariadb(options: &[&str]) -> DatabaseServer {
        DatabaseServer::start_mysql_program(None, |server| {
            server.args(options);
        })
    }

    fn start_mysql_program(mysqld: Option<String>, configure: impl FnOnce(&mut Command)) -> DatabaseServer {
        let directory = create_temp_directory();
        let port = reserve_port();
        let mut command = initialize_mysql(directory.path(), mysqld);
        command.arg(format!("--port={port}"));
        command.args(["--bind-address=127.0.0.1", "--socket=socket", "--innodb-flush-log-at-trx-commit=0"]);
        configure(&mut command);
        let mut database = DatabaseServer { is_postgres: false, port, command, process: None, directory };
        database.restart();
        let setup_sql = "CREATE DATABASE shop CHARACTER SET utf8mb4; CREATE USER reader IDENTIFIED BY 'hunter2';
                         GRANT SELECT ON shop.* TO reader";
        connect_mysql_admin(port, "").unwrap().query_drop(setup_sql).unwrap();
        database
    }

    /// Shuts MySQL down.
    pub fn stop(&mut self) {
        let process = self.process.take().unwrap();
        process.send_signal(Signal::TERM);
        process.wait_for_output();
    }

    /// Starts a MySQL server that is stopped.
    pub fn restart(&mut self) {
        self.process = Some(Process::start_server(&mut self.command));
        wait_until("MySQL accepts connections", || connect_mysql_admin(self.port, "").is_ok());
    }

    pub fn get_data_directory(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn start_postgres(certificate_directory: Option<&Path>) -> DatabaseServer {
        DatabaseServer::start_postgres_program(|server, directory| {
            if let Some(certificates) = certificate_directory {
                install_private_file(&certificates.join("server.pem"), &directory.join("data/server.crt"));
                install_private_file(&certificates.join("server.key"), &directory.join("data/server.key"));
                server.arg("-l");
            }
        })
    }

    /// Compiles `locale`, such as `de_DE`, into the server's directory, and sets `lc_messages` to it.
    pub fn start_postgres_in_locale(locale: &str) -> DatabaseServer {
        DatabaseServer::start_postgres_program(|server, directory| {
            let name = format!("{locale}.UTF-8");
            capture_stdout(Command::new("localedef").args(["-i", locale, "-f", "UTF-8"]).arg(directory.join(&name)));
            server.env("LOCPATH", directory).env_remove("LANGUAGE").arg(format!("--lc_messages={name}"));
        })
    }

    /// `configure` receives the server's command, and the parent of its data directory.
    fn start_postgres_program(configure: impl FnOnce(&mut Command, &Path)) -> DatabaseServer {
        let directory = create_temp_directory();
        let port = reserve_port();
        let mut server = initialize_postgres(directory.path());
        server.args(["-F", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        configure(&mut server, directory.path());
        let process = Some(Process::start_server(&mut server));
        let database = DatabaseServer { is_postgres: true, port, command: server, process, directory };
        wait_until("PostgreSQL accepts connections", || connect_postgres_admin(port, "postgres").is_ok());
        let mut admin = connect_postgres_admin(port, "postgres").unwrap();
        admin.batch_execute("CREATE DATABASE shop").unwrap();
        admin.batch_execute("CREATE USER reader PASSWORD 'hunter2' IN ROLE pg_read_all_data").unwrap();
        database
    }

    pub fn start_mysql_and_postgres() -> [DatabaseServer; 2] {
        [DatabaseServer::start_mysql(None), DatabaseServer::start_postgres(None)]
    }

    pub fn get_url(&self) -> String {
        let scheme = if self.is_postgres { "postgres" } else { "mysql" };
        format!("{scheme}://reader:hunter2@127.0.0.1:{}/shop", self.port)
    }

    /// Returns a function that executes statements as the administrator, on one connection.
    pub fn open_session(&self) -> Box<dyn FnMut(&str) + Send> {
        if self.is_postgres {
            let mut client = connect_postgres_admin(self.port, "shop").unwrap();
            return Box::new(move |sql| client.batch_execute(sql).unwrap());
        }
        let mut connection = connect_mysql_admin(self.port, "shop").unwrap();
        Box::new(move |sql| {
            // An error in a later statement is reported only when its result is read.
            let mut results = connection.query_iter(sql).unwrap();
            while let Some(rows) = results.iter() {
                for row in rows {
                    row.unwrap();
                }
            }
        })
    }

    /// Creates the table `product`, with ids `1..=row_count`.
    pub fn add_products(&self, row_count: i64) {
        let rows: Vec<_> = (1..=row_count).map(|id| format!("({id}, 'v0')")).collect();
        self.open_session()(&format!(
            "CREATE TABLE product (id INT PRIMARY KEY, name VARCHAR(99)); INSERT INTO product VALUES {}",
            rows.join(",")
        ));
    }

    /// Terminates every connection of the user `reader`.
    pub fn kill_readers(&self) {
        if self.is_postgres {
            self.open_session()("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'reader'");
            return;
        }
        let mut admin = connect_mysql_admin(self.port, "shop").unwrap();
        let connection_ids: Vec<u64> =
            admin.query("SELECT id FROM information_schema.processlist WHERE user = 'reader'").unwrap();
        for id in connection_ids {
            // The connection may have closed already.
            let _ = admin.query_drop(format!("KILL {id}"));
        }
    }
}

impl Drop for DatabaseServer {
    fn drop(&mut self) {
        // SIGKILL would leak PostgreSQL's shared memory, and its backends, which have their own process groups.
        if self.is_postgres
            && let Some(process) = self.process.take()
        {
            process.send_signal(Signal::QUIT);
            process.wait_for_output();
        }
    }
}

pub fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

/// Creates a data directory. Returns the command that starts a server on it.
fn initialize_mysql(directory: &Path, mysqld: Option<String>) -> Command {
    let build_command = |program: &str| {
        let mut command = Command::new(program);
        command
            .arg("--no-defaults")
            .arg(format!("--datadir={}/data", directory.display()))
            .arg(format!("--tmpdir={}", directory.display()))
            .args(is_root().then_some("--user=root"));
        command
    };
    if let Some(mysqld) = mysqld {
        capture_stdout(build_command(&mysqld).arg("--initialize-insecure"));
        let mut server = build_command(&mysqld);
        server.arg("--mysqlx=OFF");
        return server;
    }
    let log_size_option = "--innodb-log-file-size=8M";
    let install_options = ["--auth-root-authentication-method=normal", "--skip-test-db", log_size_option];
    capture_stdout(build_command("mariadb-install-db").args(install_options));
    let mut server = build_command("mariadbd");
    server.arg(log_size_option);
    server
}

/// Creates a data directory. Returns the command that starts a server on it.
fn initialize_postgres(directory: &Path) -> Command {
    let build_command = |program: &str| {
        let debian_path = glob::glob(&format!("/usr/lib/postgresql/*/bin/{program}")).unwrap().last();
        let mut command = Command::new(debian_path.map_or(program.into(), Result::unwrap));
        if is_root() {
            command.uid(NOBODY_UID).gid(NOBODY_UID);
        }
        command.current_dir(directory).args(["-D", "data"]);
        command
    };
    set_postgres_owner(directory);
    let initdb_options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"];
    capture_stdout(build_command("initdb").args(initdb_options));
    let authentication_rules = "host all postgres all trust\nhost all all all scram-sha-256\n";
    std::fs::write(directory.join("data/pg_hba.conf"), authentication_rules).unwrap();
    build_command("postgres")
}

/// PostgreSQL refuses to run as root, so under root it runs as `nobody`.
fn set_postgres_owner(path: &Path) {
    chown(path, is_root().then_some(NOBODY_UID), None).unwrap();
}

fn install_private_file(source: &Path, destination: &Path) {
    std::fs::copy(source, destination).unwrap();
    std::fs::set_permissions(destination, PermissionsExt::from_mode(0o600)).unwrap();
    set_postgres_owner(destination);
}

/// An empty `database` selects none.
fn connect_mysql_admin(port: u16, database: &str) -> mysql::Result<mysql::Conn> {
    let path = if database.is_empty() { String::new() } else { format!("/{database}") };
    mysql::Conn::new(format!("mysql://root@127.0.0.1:{port}{path}?prefer_socket=false").as_str())
}

fn connect_postgres_admin(port: u16, database: &str) -> Result<postgres::Client, postgres::Error> {
    postgres::Client::connect(&format!("postgres://postgres@127.0.0.1:{port}/{database}"), postgres::NoTls)
}
