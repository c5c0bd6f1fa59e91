//! Runs the examples in the documentation, `jobs/` and `sample-logs/`.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::*;

/// Returns the fenced code blocks of `page` that have `info_string`.
pub fn extract_code_blocks(page: &str, info_string: &str) -> Vec<String> {
    let text = std::fs::read_to_string(get_repository_path(page)).unwrap();
    let fenced_blocks = text.split("```").skip(1).step_by(2);
    fenced_blocks.filter_map(|block| block.strip_prefix(info_string)?.strip_prefix('\n')).map(String::from).collect()
}

/// Returns the fenced code blocks with `info_string` from every page, in a fixed order.
fn extract_all_code_blocks(info_string: &str) -> Vec<String> {
    let mut pages = vec!["README.md".to_owned()];
    for path in list_directory("docs") {
        if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(format!("docs/{}", path.file_name().unwrap().display()));
        }
    }
    pages.iter().flat_map(|page| extract_code_blocks(page, info_string)).collect()
}

fn list_directory(relative_path: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(get_repository_path(relative_path)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Creates the sample shop with 9,000 log lines over three days, and runs its job once.
fn create_sample_project(redis: &RedisServer) -> TestProject {
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    project.run_preheat("sample generated --lines 9000 --days 3 --ids 2000 --drift 0.5").assert_exit_code(0);
    for name in ["job.toml", "shop.db", "logs"] {
        std::fs::rename(project.get_path("generated").join(name), project.get_path(name)).unwrap();
    }
    project.run_successfully("run");
    project
}

#[test]
fn sql_examples_return_rows() {
    let project = create_sample_project(&RedisServer::start(""));
    let queries = extract_code_blocks("docs/analysis.md", "sql");
    assert!(queries.len() >= 4);
    for sql in queries {
        assert!(!project.query_rows(&sql).is_empty(), "{sql}");
    }
}

/// Returns a regex for what `command` writes in the sample project: its `-o` file, or else its standard output.
fn get_expected_pattern(command: &str) -> &'static str {
    let (_, arguments) = command.split_once("preheat ").unwrap();
    match arguments.split(' ').next().unwrap() {
        "audit" => r"^[1-9][\d,]+ keys checked: [1-9][\d,]+ in Redis, 0 stale, 0 repaired\n",
        "backtest" => r"\nall +[1-9],\d{3} +\d+( +[1-9]\d\.\d%){4}\n",
        "check" => r"^ok +redis: connected.*\nok +product: .*\nwarning +product: .*nothing was compared\n",
        "explain" => r"^format combined\n(?s).* path +/.*\ncache product\n",
        "init" => r"(?s)\[\[cache\]\].*/product/\{id:int\}.*FROM product",
        "query" if command.contains("--tables") => r"(?s)\nevents +ts .*\nplan +score .*\nruns +outcome ",
        "query" if command.contains("--format csv") => r"^status,requests\n(?s).*200,8\d{3}\n",
        "query" if command.contains(".parquet") => r"^PAR1(?s).*hits.*share.*PAR1$",
        "report" => r"(?is)^<!doctype html>.*<svg.*Past runs",
        "run" if command.contains("--dry-run") => r"(?s)\nload +a dry run.* [1-9][\d,]+ renewed.*\nproduct:\d+ ",
        "run" => r"^ingest +0 new lines.*\nrank +generation \d(?s).*\nload +[\d,]+ keys: [1-9][\d,]+ renewed",
        "simulate" => r"\nallkeys-lfu +2,000 +[1-9]\d\.\d% +[1-9]\d\.\d% ",
        "status" => r"^last run .*`run`, ok(?s).*\nin Redis +product: [1-9][\d,]+ of [1-9][\d,]+ planned ids",
        "top" if command.contains("--patterns") => r"path\n *[12],\d{3} +[67]\d\.\d% +/product/\{id:int\}\n",
        "top" => r"path\n( *[\d,]+ +\d+\.\d% +/\S+\n){5}",
        _ => panic!("no expected output is defined for `{command}`"),
    }
}

/// The commands in a `console` block run in the sample project's directory.
#[test]
fn console_examples_succeed_with_expected_output() {
    let redis = RedisServer::start("");
    let project = create_sample_project(&redis);
    let search_path = format!("{}:/usr/bin:/bin", Path::new(PREHEAT_BINARY).parent().unwrap().display());
    let console_text = extract_all_code_blocks("console").concat();
    let commands: Vec<_> = console_text.lines().filter_map(|line| line.strip_prefix("$ ")).collect();
    assert!(commands.len() >= 8);
    for command in commands {
        let output = Process::start(project.build_command("sh").args(["-c", command]).env("PATH", &search_path))
            .wait_for_output();
        // The sample shop has no application, so `check` has nothing to compare.
        let expected_exit_code = if command.starts_with("preheat check") { 3 } else { 0 };
        assert_eq!(output.exit_code, expected_exit_code, "{command}: {output:?}");
        let actual = match command.split_once(" -o ") {
            Some((_, file_name)) => String::from_utf8_lossy_owned(std::fs::read(project.get_path(file_name)).unwrap()),
            None => output.stdout,
        };
        let pattern = get_expected_pattern(command);
        assert!(Regex::new(pattern).unwrap().is_match(&actual), "{command}: no match for `{pattern}` in:\n{actual}");
    }
}

/// A block without `store` is a fragment: either whole tables, or additional settings of a cache.
fn complete_job_fragment(block: &str) -> String {
    if block.contains("store =") {
        block.to_owned()
    } else if block.starts_with('[') {
        format!("store = 'store'\n{block}")
    } else {
        format!("store = 'store'\n[[cache]]\nname = 'c'\nmatch = '/p/{{id:int}}'\nkey = 'k{{id}}'\nttl = '1h'\n{block}")
    }
}

#[test]
fn job_file_examples_are_valid() {
    let project = TestProject::create_shop(3, "");
    let mut examples = extract_all_code_blocks("toml");
    examples.push(std::fs::read_to_string(get_repository_path("jobs/shop.toml")).unwrap());
    for example in examples {
        project.write_file("job.toml", complete_job_fragment(&example));
        let output = project.run_subcommand("ingest --list logs/a");
        assert_eq!(output.exit_code, 0, "{example}{output:?}");
    }
}

/// Returns the shortest TTL that `explain` gives for the `ttl` and `jitter` of an example's `[[cache]]` table.
fn compute_min_ttl_seconds(project: &TestProject, cache: &toml::Value) -> u64 {
    let jitter_setting = cache.get("jitter").map(|jitter| format!("jitter = {jitter}")).unwrap_or_default();
    project.write_file("job.toml", DEFAULT_JOB);
    project.edit_job("ttl = \"1h\"", &format!("ttl = {}\n{jitter_setting}", cache["ttl"]));
    let explanation = project.run_successfully(&format!("explain '{}'", format_log_line(0, "/p/1")));
    explanation["caches"][0]["entries"][0]["ttl_seconds"][0].as_u64().unwrap()
}

/// Returns the whole jobs in the documentation and `jobs/`, and those that `sample` and `init` write.
fn collect_example_jobs(project: &TestProject) -> Vec<String> {
    let mut jobs = extract_all_code_blocks("toml");
    jobs.retain(|block| block.contains("store ="));
    for path in glob::glob(get_repository_path("jobs/**/*.toml").to_str().unwrap()).unwrap() {
        jobs.push(std::fs::read_to_string(path.unwrap()).unwrap());
    }
    project.run_preheat("sample generated --lines 900 --days 1 --ids 200").assert_exit_code(0);
    let init_command = "init generated/logs/access.log --database sqlite:generated/shop.db -o inferred.toml";
    project.run_preheat(init_command).assert_exit_code(0);
    jobs.extend(["generated/job.toml", "inferred.toml"].map(|name| project.read_file(name)));
    jobs
}

/// The shipped schedules are daily.
#[test]
fn example_job_ttls_exceed_a_day_after_jitter() {
    let project = TestProject::create_shop(3, "");
    let mut checked_count = 0;
    for text in collect_example_jobs(&project) {
        let job: toml::Table = text.parse().unwrap();
        for cache in job.get("cache").and_then(toml::Value::as_array).into_iter().flatten() {
            if cache.get("replay").is_some() || cache.get("expire") == Some(&false.into()) {
                continue;
            }
            let min_ttl_seconds = compute_min_ttl_seconds(&project, cache);
            assert!(min_ttl_seconds > 86_400, "a key can expire after {min_ttl_seconds} s in:\n{text}");
            checked_count += 1;
        }
    }
    assert!(checked_count >= 13, "only {checked_count} caches have a TTL");
}

#[test]
fn sample_logs_parse_without_rejected_lines() {
    let project = TestProject::new();
    for path in list_directory("sample-logs").iter().filter(|path| !path.ends_with("README.md")) {
        let result = project.run_preheat(&format!("top --json '{}'", path.display())).assert_exit_code(0).parse_json();
        assert_eq!(result["top"]["events"], 200, "{path:?}");
        assert_eq!(result["top"]["rejected"], 0, "{path:?}");
    }
}
