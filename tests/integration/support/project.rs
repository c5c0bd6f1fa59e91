//! A temporary directory with a job, in which tests run the `preheat` binary.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{Output, Process, create_temp_directory, format_log_line};

pub const PREHEAT_BINARY: &str = env!("CARGO_BIN_EXE_preheat");

pub const DEFAULT_JOB: &str = r#"store = "store"
[logs]
paths = ["logs/*"]
max_age = "off"
[rank]
method = "last"
coverage = 1.0
[load]
settle = "200ms"
[database]
url = "${DATABASE_URL}"
[redis]
url = "${REDIS_URL}"
[[cache]]
name = "product"
match = "GET /p/{id:int}"
sql = "SELECT id, name FROM product WHERE id IN (:id)"
key = "product:{id}"
ttl = "1h"
"#;

pub struct TestProject {
    directory: TempDir,
    /// Environment variables for every command. A later entry overrides an earlier one.
    pub env: Vec<(&'static str, String)>,
}

impl TestProject {
    /// Creates `job.toml` and an empty `logs` directory.
    pub fn new() -> TestProject {
        let env = vec![("DATABASE_URL", "sqlite:shop.db".into())];
        let project = TestProject { directory: create_temp_directory(), env };
        std::fs::create_dir(project.get_path("logs")).unwrap();
        project.write_file("job.toml", DEFAULT_JOB);
        project
    }

    /// Creates products `1..=product_count` in SQLite, and a plan in which the first 20 are ranked in id order.
    pub fn create_shop(product_count: i64, redis_url: &str) -> TestProject {
        let mut project = TestProject::new();
        project.env.push(("REDIS_URL", redis_url.into()));
        project.execute_sqlite(&format!(
            "PRAGMA journal_mode = WAL; CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT);
             WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < {product_count})
             INSERT INTO product SELECT id, 'v0' FROM n"
        ));
        let format_requests = |id: i64| {
            let hit_count = (22 - id).max(1) as usize;
            format_log_line(id % 86_400, &format!("/p/{id}")).repeat(hit_count)
        };
        project.write_file("logs/a", (1..=product_count).map(format_requests).collect::<String>());
        project.run_successfully("ingest");
        project.run_successfully("rank");
        project
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.get_path(name), bytes).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.get_path(name)).unwrap()
    }

    pub fn append_to_file(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let mut file = File::options().append(true).create(true).open(self.get_path(name)).unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    /// Replaces the first occurrence of `old_text`, which must exist.
    #[track_caller]
    pub fn edit_job(&self, old_text: &str, new_text: &str) -> &TestProject {
        let job = self.read_file("job.toml");
        assert!(job.contains(old_text), "expected `{old_text}` in:\n{job}");
        self.write_file("job.toml", job.replacen(old_text, new_text, 1));
        self
    }

    /// Inserts `settings` after the line `table_header`.
    #[track_caller]
    pub fn add_settings(&self, table_header: &str, settings: &str) -> &TestProject {
        self.edit_job(&format!("{table_header}\n"), &format!("{table_header}\n{settings}\n"))
    }

    pub fn execute_sqlite(&self, sql: &str) {
        rusqlite::Connection::open(self.get_path("shop.db")).unwrap().execute_batch(sql).unwrap();
    }

    /// The command runs in the project's directory and environment, with its output captured.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.directory.path())
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Runs `preheat` with exactly `arguments`, split as by a shell.
    pub fn run_preheat(&self, arguments: &str) -> Output {
        Process::start(self.build_command(PREHEAT_BINARY).args(shell_words::split(arguments).unwrap()))
            .wait_for_output()
    }

    /// Starts `preheat` with `job.toml --json` inserted after the subcommand in `arguments`.
    pub fn start_subcommand(&self, arguments: &str) -> Process {
        let arguments = shell_words::split(arguments).unwrap();
        let (subcommand, options) = arguments.split_first().unwrap();
        Process::start(self.build_command(PREHEAT_BINARY).args([subcommand, "job.toml", "--json"]).args(options))
    }

    pub fn run_subcommand(&self, arguments: &str) -> Output {
        self.start_subcommand(arguments).wait_for_output()
    }

    /// Asserts exit code 0. Returns the JSON member named after the subcommand or, without one, the whole output.
    #[track_caller]
    pub fn run_successfully(&self, arguments: &str) -> Value {
        let json = self.run_subcommand(arguments).assert_exit_code(0).parse_json();
        let subcommand = arguments.split(' ').next().unwrap();
        json.get(subcommand).cloned().unwrap_or(json)
    }

    /// Runs `preheat query`. Returns each row's values joined with spaces.
    #[track_caller]
    pub fn query_rows(&self, sql: &str) -> Vec<String> {
        let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let format_row =
            |row: &Value| row.as_object().unwrap().values().map(format_value).collect::<Vec<_>>().join(" ");
        let rows = self.run_successfully(&format!("query {}", shell_words::quote(sql)));
        rows.as_array().unwrap().iter().map(format_row).collect()
    }
}
