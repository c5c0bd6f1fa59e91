//! preheat's own requests and reads are not traffic.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::support::*;

const END_MARKER: &str = "end-of-monitoring";

#[test]
fn replayed_requests_are_skipped_by_ingest() {
    let server = HttpServer::start(|_| build_response(200, &[], "page"));
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1"));
    let arguments = format!("replay logs/a --url {} --match /p/{{id}} -H 'User-Agent: Mobile'", server.url);
    project.run_preheat(&arguments).assert_exit_code(0);
    let user_agent = server.list_requests()[0].get_header("User-Agent").unwrap().to_owned();
    assert!(user_agent.starts_with("Mobile "));

    project.write_file("logs/b", format_log_line(1, "/p/2").replace("test", &user_agent).repeat(5));
    let format_json = |path: &str, user_agent: &str| {
        format!(
            "{}\n",
            serde_json::json!({ "time": "2026-03-01T00:00:02Z", "method": "GET", "path": path, "ua": user_agent })
        )
    };
    project.write_file("logs/c", format_json("/p/3", &user_agent) + &format_json("/?q=preheat-warmer", "test"));
    let ingest = project.run_successfully("ingest");
    assert_eq!([&ingest["events"], &ingest["skipped"]], [2, 6]);
}

#[test]
fn own_reads_in_monitor_output_are_not_counted() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.append_to_file("job.toml", "[[cache.entry]]\nkey = 'fields:{id}'\nencoding = 'hash'\n");
    let mut connection = TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    connection.write_all(b"MONITOR\r\n").unwrap();
    let mut lines = BufReader::new(connection).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "+OK");

    project.run_successfully("load");
    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id = 1");
    for subcommand in ["load", "audit", "status"] {
        project.run_successfully(subcommand);
    }
    project.run_subcommand("check");
    redis.get_text("product:2");
    redis.execute_command(&format!("ECHO {END_MARKER}"));

    let monitor_project = TestProject::new();
    monitor_project.edit_job("GET /p/{id:int}", "*:{id:int}");
    let log: String = lines.take_while(|line| !line.contains(END_MARKER)).map(|line| line + "\n").collect();
    monitor_project.write_file("logs/monitor", log);
    monitor_project.run_successfully("ingest");
    assert_eq!(monitor_project.query_rows("SELECT id, hits FROM counts"), ["2 1"]);
}
