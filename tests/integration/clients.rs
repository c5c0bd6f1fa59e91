//! Third-party programs read preheat's output. `make test-clients` installs them and runs these tests.

mod kubernetes;
mod prometheus;
mod recipes;

use std::os::unix::fs::symlink;

use crate::exactly_once::{send_request, start_nginx};
use crate::support::*;

/// Returns the script's trimmed standard output.
fn run_python(project: &TestProject, script: &str) -> String {
    let mut command = project.build_command(get_tool_path("clients/bin/python"));
    command.args(["-B", "-c", script]).env("PYTHONPATH", get_repository_path("tests/clients"));
    capture_stdout(&mut command).trim().into()
}

fn read_schedule_file(name: &str) -> String {
    let content = std::fs::read_to_string(get_repository_path("jobs/schedules").join(name)).unwrap();
    content.replace("/usr/local/bin/preheat", PREHEAT_BINARY)
}

/// Starts `tests/clients/shop.py` on a database of 999 products.
fn start_django_shop(project: &TestProject, port: u16) -> Process {
    project.execute_sqlite(
        "CREATE TABLE product (id INTEGER PRIMARY KEY, name, price);
         WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 999)
         INSERT INTO product SELECT id, 'Thé', 2.5 FROM n",
    );
    let mut command = project.build_command(get_tool_path("clients/bin/python"));
    command.arg(get_repository_path("tests/clients/shop.py"));
    command.args(["runserver", &format!("127.0.0.1:{port}"), "--noreload"]);
    let process = Process::start_server(&mut command);
    wait_for_port(port);
    process
}

/// Follows the README: `init`, the edits that `check` suggests, then `run`.
#[test]
#[ignore = "make test-clients"]
fn django_shop_makes_no_queries_for_loaded_ids() {
    let redis = RedisServer::start("");
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    let django_port = reserve_port();
    let nginx_port = reserve_port();
    let _django = start_django_shop(&project, django_port);
    let location = format!("location / {{ proxy_pass http://127.0.0.1:{django_port}; }}");
    let _nginx = start_nginx(&project, nginx_port, &location);
    let fetch_product = |id: &str| {
        let response = send_request(nginx_port, &format!("/product/{id}"));
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    };
    for id in 1..=60 {
        let request_count = 1 + 40 / id;
        for _ in 0..request_count {
            fetch_product(&id.to_string());
        }
    }

    let init_command = "init logs/access.log --database sqlite:shop.db --redis '${REDIS_URL}' -o inferred.toml";
    project.run_preheat(init_command).assert_exit_code(0);
    project
        .run_preheat("check inferred.toml")
        .assert_exit_code(0)
        .assert_output_contains("60 of them the same as ours");

    std::fs::remove_file(project.get_path("job.toml")).unwrap();
    project.run_preheat("init logs/access.log --database sqlite:shop.db -o job.toml").assert_exit_code(0);
    project.run_subcommand("check").assert_exit_code(3).assert_output_contains("spelled `:1:product:{…}`");
    project.edit_job("key = \"", "key = \":1:");
    project.run_subcommand("check").assert_exit_code(1).assert_output_contains("another encoding");
    project.edit_job("# encoding = \"json\"", "encoding = 'pickle'");
    project.run_subcommand("check").assert_exit_code(0).assert_output_contains("60 of them the same as ours");

    redis.execute_command("FLUSHALL");
    project.run_successfully("run");
    project.write_file("queries.log", "");
    let planned_ids = project.query_rows("SELECT id FROM plan");
    assert!(planned_ids.len() >= 15, "{planned_ids:?}");
    for id in &planned_ids {
        assert_eq!(fetch_product(id), format!(r#"{{"id": {id}, "name": "Th\u00e9", "price": 2.5}}"#));
    }
    assert_eq!(project.read_file("queries.log"), "");
    fetch_product("999");
    assert_eq!(project.read_file("queries.log"), "999\n");
}

#[test]
#[ignore = "make test-clients"]
fn duckdb_runs_documented_query_on_store() {
    let project = TestProject::create_shop(30, "");
    project.append_to_file("logs/a", format_log_line(5, "/p/30").repeat(99));
    project.run_successfully("ingest");
    project.run_successfully("rank");
    let fetch_first_row =
        |sql: &str| run_python(&project, &format!("import duckdb; print(duckdb.sql({sql:?}).fetchall()[0])"));

    let examples = crate::docs::extract_code_blocks("docs/analysis.md", "sql duckdb");
    assert_eq!(examples.len(), 1);
    let first_row = fetch_first_row(&examples[0]);
    assert!(first_row.ends_with("'30', 100)"), "{first_row}");

    let event_count = &project.query_rows("SELECT count(*) FROM events")[0];
    assert_eq!(fetch_first_row("SELECT count(*) FROM 'store/events/**/*.parquet'"), format!("({event_count},)"));
}

#[test]
#[ignore = "make test-clients"]
fn report_has_no_horizontal_overflow_in_chromium() {
    let project = crate::analysis::create_report_project();
    let script = "const page = this.contentDocument; document.body.textContent = \
        `fits ${page.documentElement.scrollWidth <= this.width}, ${page.title}, ${page.querySelector('.keys').innerText}`";
    for width in [1280, 360] {
        project.write_file(
            "frame.html",
            format!(r#"<meta charset="utf-8"><iframe src="report.html" width="{width}" onload="{script}"></iframe>"#),
        );
        let mut command = project.build_command("chromium");
        if rustix::process::getuid().is_root() {
            command.arg("--no-sandbox");
        }
        command.args(["--headless", "--disable-background-networking", "--disable-component-update", "--no-first-run"]);
        command.args(["--allow-file-access-from-files", "--user-data-dir=profile", "--dump-dom", "frame.html"]);
        let document = capture_stdout(&mut command);
        for expected in ["fits true, preheat: job,", "热门商品", "&lt;script&gt;document.title"] {
            assert!(document.contains(expected), "expected `{expected}` at width {width}: {document}");
        }
    }
}

#[test]
#[ignore = "make test-clients"]
fn systemd_accepts_unit_files() {
    let project = TestProject::new();
    let mut command = project.build_command("systemd-analyze");
    command.arg("verify");
    for unit in ["preheat@.service", "preheat-watch.service", "preheat-night.timer", "preheat-peak.timer"] {
        project.write_file(unit, read_schedule_file(unit));
        command.arg(project.get_path(unit));
    }
    let output = Process::start(&mut command).wait_for_output().assert_exit_code(0);
    assert_eq!(output.stderr, "");
}

/// Runs in a private mount namespace. It hides the host's crontabs and cron's PID file, so that the daemon runs only
/// `preheat.cron` and does not conflict with the host's daemon.
const ISOLATED_CRON_SCRIPT: &str = "set -e
    for directory in /etc/cron.d /var/spool /run; do mount -t tmpfs -o mode=755 tmpfs $directory; done
    if [ -e /etc/crontab ]; then touch /run/empty; mount --bind /run/empty /etc/crontab; fi
    mkdir -p /var/spool/cron/crontabs
    install -m 644 preheat.cron /etc/cron.d/preheat
    exec cron -f";

#[test]
#[ignore = "make test-clients"]
fn cron_runs_shipped_crontab() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.write_file("shop.env", format!("DATABASE_URL='sqlite:shop.db'\nREDIS_URL='{}'\n", redis.get_url()));
    symlink(project.get_path("job.toml"), project.get_path("shop.toml")).unwrap();
    let crontab = read_schedule_file("preheat.cron")
        .replace("\n17 3 * * * preheat", "\n* * * * * root")
        .replace("MAILTO=root", "MAILTO=\"\"")
        .replace("/etc/preheat/", project.get_path("").to_str().unwrap());
    project.write_file("preheat.cron", crontab);

    // Fails immediately, with the cause, without root or CAP_SYS_ADMIN.
    capture_stdout(project.build_command("unshare").args(["--mount", "true"]));
    let mut command = project.build_command("unshare");
    command.args(["--mount", "--propagation", "private", "sh", "-c", ISOLATED_CRON_SCRIPT]);
    let _cron = Process::start_server(&mut command);
    wait_until("cron has run the job", || {
        redis.get_ttl("product:5") > 3000 && redis.get_text("preheat:shop:lock").is_none()
    });
    wait_until("the run is recorded", || {
        project.query_rows("SELECT outcome FROM runs WHERE command = 'run'") == ["ok"]
    });
}
