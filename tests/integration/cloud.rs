//! Object storage and Spark, each against one local run over the same logs.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;

use crate::replay;
use crate::resilience::S3_RESUME_MESSAGE;
use crate::support::*;

const HOT_SETS_QUERY: &str = "SELECT period, id, hits, rank FROM hot ORDER BY period, rank";

/// Writes `file_count` gzipped load balancer logs.
fn create_project(file_count: i64, lines_per_file: i64) -> TestProject {
    let project = TestProject::new();
    project.edit_job("1.0", "0.8");
    for file_index in 0..file_count {
        let format_line = |line_index: i64| {
            let second = 1_772_323_200 + file_index * 250_000 / file_count + line_index / 50;
            let time = chrono::DateTime::from_timestamp(second, line_index as u32 * 1000).unwrap().format("%FT%T%.6fZ");
            let id = (line_index * 7919 + file_index) % 3001 % (1 + line_index % 700);
            format!(
                "https {time} app/a/1 192.0.2.1:5 10.0.0.2:80 0.000 0.012 0.000 200 200 34 5 \
                 \"GET https://shop.example:443/p/{id} HTTP/1.1\" \"test\" - -\n"
            )
        };
        let text: String = (0..lines_per_file).map(format_line).collect();
        project.write_file(&format!("logs/{}-{file_index}.log.gz", file_index % 4), compress_gzip(text));
    }
    project
}

/// Ingests and ranks the logs in a separate local store.
fn compute_expected_hot_sets(project: &TestProject, expected_event_count: i64) -> Vec<String> {
    project.edit_job("\"store\"", "'local'");
    assert_eq!(project.run_successfully("ingest")["events"], expected_event_count);
    project.run_successfully("rank");
    let hot_sets = project.query_rows(HOT_SETS_QUERY);
    project.edit_job("'local'", "\"store\"");
    hot_sets
}

/// Writes to the bucket that the project's `AWS_` variables select.
fn put_object(project: &TestProject, key: &str, content: Vec<u8>) {
    let settings = project.env.iter().filter(|(name, _)| name.starts_with("AWS_"));
    let builder = settings.fold(AmazonS3Builder::new(), |builder, (name, value)| {
        builder.with_config(name.to_lowercase().parse().unwrap(), value)
    });
    let client = builder.with_bucket_name("shop").with_allow_http(true).build().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(client.put(&key.into(), content.into())).unwrap();
}

/// Starts SeaweedFS, uploads the project's logs, and configures its job to use the bucket.
fn start_s3_server(project: &mut TestProject) -> Process {
    let [master, volume, filer, s3] = [0; 4].map(|_| reserve_port());
    project.write_file("s3.json", r#"{"identities": [{"name": "test", "credentials": [{"accessKey": "test", "secretKey": "hunter2"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#);
    let options = format!(
        "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.port={master} -volume.port={volume} -filer.port={filer} -s3 -s3.port={s3} \
         -s3.config=s3.json -s3.port.iceberg=0 -master.volumeSizeLimitMB=64 -volume.max=50 -master.telemetry=false"
    );
    let server = Process::start_server(
        project.build_command(get_tool_path("seaweed/bin/weed")).args(options.split_whitespace()),
    );
    wait_for_port(s3);
    capture_stdout(
        project
            .build_command("sh")
            .args(["-c", &format!("echo s3.bucket.create -name shop | \"$0\" shell -master=127.0.0.1:{master}")])
            .arg(get_tool_path("seaweed/bin/weed")),
    );
    let settings = [
        ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{s3}")),
        ("AWS_ACCESS_KEY_ID", "test".into()),
        ("AWS_SECRET_ACCESS_KEY", "hunter2".into()),
        ("AWS_REGION", "us-east-1".into()),
    ];
    project.env.extend(settings);
    for file in std::fs::read_dir(project.get_path("logs")).unwrap().map(Result::unwrap) {
        let key = format!("alb/{}", file.file_name().display());
        put_object(project, &key, std::fs::read(file.path()).unwrap());
    }
    project.edit_job("\"store\"", "'s3://shop/store'").edit_job("logs/*", "s3://shop/alb/*.log.gz");
    server
}

#[test]
#[ignore = "make test-s3"]
fn s3_lease_excludes_second_replay() {
    replay::assert_lock_excludes_second_replay(|project| {
        let server = start_s3_server(project);
        project.edit_job("*.log.gz", "*");
        server
    });
}

#[test]
#[ignore = "make test-s3"]
fn s3_lost_lease_stops_the_replay() {
    let application = replay::start_caching_server();
    let mut project = replay::create_project(&application, &replay::build_targets(3));
    let _server = start_s3_server(&mut project);
    let run = project.edit_job("*.log.gz", "*").edit_job("rate = 1000", "rate = 0.01").start_subcommand("run");
    wait_until("the first request arrives", || !application.list_requests().is_empty());
    let lease = serde_json::json!({ "token": 1, "expires": i64::MAX });
    put_object(&project, "store/replay.lock", lease.to_string().into());
    run.wait_for_output().assert_exit_code(1).assert_output_contains("another process took it");
    assert_eq!(application.list_requests().len(), 1);
}

#[test]
#[ignore = "make test-s3"]
fn s3_with_four_writers_and_one_killed() {
    let mut project = create_project(16, 10_000);
    let expected = compute_expected_hot_sets(&project, 160_000);
    let _server = start_s3_server(&mut project);
    let start_writer = |host: u64| project.start_subcommand(&format!("ingest 'logs/{host}-*' --host web{host}"));
    let other_writers = [0, 1, 2].map(start_writer);
    for delay_ms in [300, 900, 1500] {
        let _killed_on_drop = start_writer(3);
        std::thread::sleep(Duration::from_millis(delay_ms));
    }
    for process in other_writers.into_iter().chain([start_writer(3)]) {
        process.wait_for_output().assert_exit_code(0);
    }
    project.run_successfully("rank");
    assert_eq!(project.query_rows(HOT_SETS_QUERY), expected);
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["160000"]);
    assert_eq!(project.run_successfully("ingest")["lines"], 0);
    project.env.push(("AWS_SECRET_ACCESS_KEY", "hunter3".into()));
    project
        .run_subcommand("ingest")
        .assert_exit_code(1)
        .assert_output_contains("403")
        .assert_output_excludes("hunter3");
}

#[test]
#[ignore = "make test-s3"]
fn s3_with_over_a_thousand_objects() {
    let mut project = create_project(1100, 50);
    let expected = compute_expected_hot_sets(&project, 55_000);
    let _server = start_s3_server(&mut project);
    assert_eq!(project.run_successfully("ingest")["files_read"], 1100);
    project.run_successfully("rank");
    assert_eq!(project.query_rows(HOT_SETS_QUERY), expected);
    assert_eq!(project.run_successfully("ingest")["files_unchanged"], 1100);
}

/// The client library's default request timeout is 30 s, and it resumes a download for 60 s.
#[test]
#[ignore = "make test-s3"]
fn s3_download_that_takes_over_a_minute_is_not_interrupted() {
    let mut project = TestProject::new();
    let content = (0..2000).map(|second| format_log_line(second, "/p/1")).collect();
    let mut remaining_delays = std::iter::repeat_n(Duration::from_secs(1), 65);
    let send_body = move |stream: &mut TcpStream, body: &[u8]| {
        for chunk in body.chunks(100) {
            stream.write_all(chunk)?;
            std::thread::sleep(remaining_delays.next().unwrap_or_default());
        }
        Ok(())
    };
    S3Mock { keys: &["logs/a"], content, send_body }.start(&mut project);
    let output = project.run_subcommand("ingest s3://shop/logs/ -v").assert_exit_code(0);
    assert_eq!(output.parse_json()["ingest"]["events"], 2000);
    output.assert_output_excludes(S3_RESUME_MESSAGE);
}

#[test]
#[ignore = "make test-spark"]
fn spark_with_an_executor_killed() {
    let project = create_project(24, 20_000);
    let expected = compute_expected_hot_sets(&project, 480_000);
    let port = reserve_port();
    let master = format!("spark://127.0.0.1:{port}");
    let path = format!("{}:{}", get_tool_path("spark/bin").display(), std::env::var("PATH").unwrap());
    let build_command = |program: &str, arguments: &str| -> Command {
        let mut command = project.build_command(get_tool_path("spark/bin").join(program));
        command.args(arguments.split_whitespace()).env("PATH", &path).env("SPARK_LOCAL_IP", "127.0.0.1");
        command
    };
    let _master = Process::start_server(&mut build_command(
        "spark-class",
        &format!("org.apache.spark.deploy.master.Master -h 127.0.0.1 -p {port} --webui-port 0"),
    ));
    wait_for_port(port);
    let format_worker_arguments = |name| {
        format!(
            "org.apache.spark.deploy.worker.Worker -h 127.0.0.1 -c 1 -m 1g --webui-port 0 -d {} {master}",
            project.get_path(name).display()
        )
    };
    let _workers = ["work1", "work2"]
        .map(|name| Process::start_server(&mut build_command("spark-class", &format_worker_arguments(name))));
    // The first task to finish kills its executor before it reports to the driver, so its lines are ingested again.
    let wrapper = format!(
        "#!/bin/sh\n'{PREHEAT_BINARY}' \"$@\"; code=$?\ncase \"$*\" in *--no-merge*) if mkdir '{}' 2>/dev/null; then
         pid=$$; while [ \"$(ps -o comm= -p $pid)\" != java ]; do pid=$(ps -o ppid= -p $pid); done; kill -9 $pid; fi; esac\nexit $code\n",
        project.get_path("killed").display()
    );
    project.write_file("wrapper", wrapper);
    capture_stdout(project.build_command("chmod").args(["+x", "wrapper"]));
    let mut submit = build_command(
        "spark-submit",
        &format!(
            "--master {master} -c spark.speculation=true -c spark.sql.shuffle.partitions=4 -c spark.ui.enabled=false"
        ),
    );
    submit
        .arg(get_repository_path("jobs/spark/ingest_and_rank.py"))
        .args(["job.toml", ".", "--preheat"])
        .arg(project.get_path("wrapper"));
    Process::start(&mut submit).wait_for_output().assert_exit_code(0).assert_output_contains("Lost executor");
    assert_eq!(project.query_rows(HOT_SETS_QUERY), expected);
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["480000"]);
    project.run_successfully("rank");
    assert_eq!(project.query_rows(HOT_SETS_QUERY), expected);
}

#[test]
#[ignore = "make test-s3"]
fn s3_store_has_durable_copy_of_ownership_records() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(10, &redis.get_url());
    let _server = start_s3_server(&mut project);
    project.edit_job("match = \"GET /p/{id:int}\"", "ids = 'SELECT id FROM product'\npin = 3").run_successfully("load");
    for name in ["v1", "v2"] {
        redis.execute_command("DEL preheat:job:pins preheat:job:written");
        project.execute_sqlite(&format!("UPDATE product SET name = '{name}'"));
        assert_eq!(project.run_successfully("load")["replaced"], 10);
    }
    assert_eq!(project.run_successfully("unload")["removed"], 10);
}
