use crate::support::*;

fn read_case(name: &str) -> Vec<u8> {
    std::fs::read(get_repository_path(&format!("tests/cases/{name}"))).unwrap()
}

#[test]
fn bzip2_xz_and_parquet_files_are_read_once() {
    let project = TestProject::new();
    project.write_file("logs/a.bz2", read_case("container-bzip2.log.bz2"));
    project.write_file("logs/b.parquet", read_case("container-cloudfront-parquet.parquet"));
    project.write_file("logs/c.xz", read_case("container-xz.log.xz"));
    assert_eq!(project.run_successfully("ingest")["events"], 12);
    assert_eq!(project.run_successfully("ingest")["events"], 0);
    assert_eq!(
        project.query_rows("SELECT ts, method, path, status, count(*) FROM events GROUP BY 1, 2, 3, 4 ORDER BY 1"),
        [
            "2026-03-14T10:00:01Z GET /product/7 200 3",
            "2026-03-14T10:00:02Z GET /product/7 200 3",
            "2026-03-14T22:30:03Z POST /cart 302 3",
            "2026-03-15T00:10:04Z GET /product/99 404 3",
        ]
    );
}

#[test]
fn file_without_required_field_is_read_after_field_is_named() {
    let project = TestProject::new();
    project.write_file("logs/a", "{\"ts\":1772323200,\"method\":\"GET\",\"file\":\"/p/1\"}\n");
    project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("its fields are: ts, method, file");
    project.run_preheat("top logs/a --names path=file").assert_exit_code(0).assert_output_contains("/p/1");
    project.add_settings("[logs]", "names = { path = 'file' }").run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT id, hits FROM counts"), ["1 1"]);
}

#[test]
fn top_masks_secrets_unless_path_is_kept() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/reset/hunter2"));
    project.run_preheat("top logs/a").assert_output_contains("/reset/{masked}").assert_output_excludes("hunter2");
    project.run_preheat("top logs/a --field path").assert_output_contains("/reset/hunter2");
}

#[test]
fn json_output_escapes_terminal_controls() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/a\u{9B}\u{202E}"));
    project.run_preheat("top logs/a --json").assert_output_contains(r"/a\u009b\u202e");
}

#[test]
fn stored_paths_are_masked_unless_a_route_reads_them() {
    let project = TestProject::new();
    let targets = ["/p/1;jsessionid=hunter2", "/back#access_token=hunter2", "/u/hunter2@example.com", "/reset/hunter2"];
    project.write_file("logs/a", targets.map(|target| format_log_line(0, target)).concat());
    project.run_successfully("ingest");
    let list_paths = || project.query_rows("SELECT path FROM events ORDER BY path");
    assert_eq!(list_paths(), ["/back", "/p/1", "/reset/{masked}", "/u/{masked}"]);
    assert_eq!(project.query_rows("SELECT id FROM counts"), ["1"]);

    project.edit_job("GET /p/{id:int}\"", "GET /u/{id:int}\"");
    project.run_subcommand("ingest").assert_output_contains("rebuilt").assert_output_excludes("masked");
    project.edit_job("GET /u/{id:int}\"", "GET /u/{id}\"");
    project.run_subcommand("ingest").assert_exit_code(0).assert_output_contains("needs the masked segments of paths");
    assert!(project.query_rows("SELECT id FROM counts").is_empty());
    project.run_successfully("ingest --reread");
    assert_eq!(project.query_rows("SELECT id FROM counts"), ["hunter2@example.com"]);
    assert_eq!(list_paths(), ["/back", "/p/1", "/reset/{masked}", "/u/hunter2@example.com"]);

    project.add_settings("[logs]", "keep = ['path']").run_successfully("ingest --reread");
    assert!(list_paths().iter().all(|path| path.contains("hunter2")));
}

#[test]
fn start_up_lines_that_fill_the_sample_are_skipped() {
    let project = TestProject::new();
    project.edit_job("GET /p/", "/p/");
    let start_up_line = "{\"time\":1772323200,\"msg\":\"loaded module\",\"path\":\"/app/lib/a.js\"}\n";
    let request_line =
        "{\"time\":1772323201,\"req\":{\"method\":\"GET\",\"url\":\"/p/1\"},\"res\":{\"statusCode\":200}}\n";
    project.write_file("logs/a", start_up_line.repeat(1500) + request_line);
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT path FROM events"), ["/p/1"]);
}
