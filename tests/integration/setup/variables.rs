//! `${NAME}` and `${NAME:-default}` in settings.

use super::explain_request;
use crate::support::*;

#[test]
fn variable_changes_key_and_default_sets_ttl() {
    let mut project = TestProject::create_shop(1, "");
    project.edit_job("product:{id}", "${KEY_PREFIX:-v1}:product:{id}").edit_job("\"1h\"", "'${UNSET_TTL:-2h}'");
    explain_request(&project, "/p/1", "").assert_output_contains("v1:product:1").assert_output_contains("to 2h");
    project.env.push(("KEY_PREFIX", "{shop}".into()));
    explain_request(&project, "/p/1", "").assert_output_contains(" {shop}:product:1");
}

#[test]
fn unset_variable_is_reported_with_its_line() {
    TestProject::new()
        .edit_job("product:{id}", "${UNSET_PREFIX}:{id}")
        .run_subcommand("ingest")
        .assert_exit_code(2)
        .assert_output_contains("job.toml:18: the environment variable UNSET_PREFIX is not set");
}

#[test]
fn dollar_before_placeholder_and_escaped_reference_stay_literal() {
    let project = TestProject::create_shop(1, "");
    project.add_settings("[[cache]]", "value = '${id} $${ID} {text}'").edit_job("id, name", "id, '$${HOME}' AS text");
    explain_request(&project, "/p/1", "--values").assert_output_contains("$1 $1 ${HOME}");
}

#[test]
fn shell_script_expands_its_own_variables() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(1, &redis.get_url());
    project.env.push(("OUTPUT_NAME", "hook.txt".into()));
    let script = r#"'LOCAL=x; echo "${LOCAL}" > "$0"'"#;
    project.append_to_file("job.toml", format!("[hooks]\nbefore = ['/bin/sh', '-ec', {script}, '${{OUTPUT_NAME}}']"));
    project.run_successfully("run");
    assert_eq!(project.read_file("hook.txt"), "x\n");
}

#[test]
fn values_of_variables_are_not_printed() {
    let mut project = TestProject::create_shop(1, "");
    project.env.push(("SALT", "hunter2".into()));
    project.edit_job("id, name", "id, hex('${SALT}') AS name");
    explain_request(&project, "/p/1", "-v").assert_output_contains("hex('${SALT}')").assert_output_excludes("hunter2");
    project
        .edit_job("[logs]", "timezone = '${SALT}'\n[logs]")
        .run_subcommand("ingest")
        .assert_output_contains("`${SALT}` is not a time zone")
        .assert_output_excludes("hunter2");
}
