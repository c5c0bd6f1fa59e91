//! The CronJobs' limits, and the watcher's Deployment: its command line, probes and ConfigMap volume.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::run_python;
use crate::support::*;
use crate::watch::request_path;

/// Returns the documents of a manifest in `jobs/schedules`.
fn parse_manifest(project: &TestProject, name: &str) -> Vec<Value> {
    let path = get_repository_path("jobs/schedules").join(name);
    let script = format!("import json, yaml; print(json.dumps(list(yaml.safe_load_all(open({path:?})))))");
    serde_json::from_str(&run_python(project, &script)).unwrap()
}

#[test]
#[ignore = "make test-clients"]
fn cron_jobs_have_deadlines_and_retry_failures() {
    let cron_jobs = parse_manifest(&TestProject::new(), "cronjob.yaml");
    assert_eq!(cron_jobs.len(), 2);
    for cron_job in cron_jobs {
        assert_eq!(cron_job["kind"], "CronJob");
        let job = &cron_job["spec"]["jobTemplate"]["spec"];
        // With `concurrencyPolicy: Forbid`, a job that runs for a day blocks the next one.
        assert!(matches!(job["activeDeadlineSeconds"].as_u64(), Some(1..86_400)), "{job}");
        assert!(matches!(job["backoffLimit"].as_u64(), Some(1..)), "{job}");
        // Exit code 1 is retried. Kubernetes accepts a `podFailurePolicy` only with `restartPolicy: Never`.
        let rule = json!({ "action": "FailJob", "onExitCodes": { "operator": "In", "values": [2, 3, 4] } });
        assert_eq!(job["podFailurePolicy"]["rules"], json!([rule]));
        assert_eq!(job["template"]["spec"]["restartPolicy"], "Never");
    }
}

/// Publishes `job.toml` as the kubelet updates a ConfigMap volume: it writes a new directory, and replaces a symlink.
fn publish_config_map(project: &TestProject, version_directory: &str) {
    std::fs::create_dir(project.get_path(version_directory)).unwrap();
    project.write_file(&format!("{version_directory}/shop.toml"), project.read_file("job.toml"));
    symlink(version_directory, project.get_path("..data_tmp")).unwrap();
    std::fs::rename(project.get_path("..data_tmp"), project.get_path("..data")).unwrap();
}

#[test]
#[ignore = "make test-clients"]
fn deployment_passes_its_probes_and_follows_its_config_map() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    let spec = &parse_manifest(&project, "deployment.yaml")[0]["spec"];
    assert_eq!(spec["selector"]["matchLabels"], spec["template"]["metadata"]["labels"]);
    let pod = &spec["template"]["spec"];
    let container = &pod["containers"][0];
    let (mount, container_port) = (&container["volumeMounts"][0], &container["ports"][0]);
    assert_eq!(mount["name"], pod["volumes"][0]["name"]);

    publish_config_map(&project, "..1");
    symlink("..data/shop.toml", project.get_path("shop.toml")).unwrap();
    let port = reserve_port();
    let pod_address = format!("0.0.0.0:{}", container_port["containerPort"]);
    let arguments: Vec<String> = serde_json::from_value(container["args"].clone()).unwrap();
    assert!(arguments.contains(&pod_address), "{arguments:?}");
    let mount_path = mount["mountPath"].as_str().unwrap();
    let local_arguments = arguments
        .iter()
        .map(|argument| argument.replace(&pod_address, &format!("127.0.0.1:{port}")).replace(mount_path, "."));
    let _watcher = Process::start(project.build_command(PREHEAT_BINARY).args(local_arguments));
    wait_for_port(port);
    for probe_name in ["livenessProbe", "readinessProbe"] {
        let probe = &container[probe_name]["httpGet"];
        assert_eq!(probe["port"], container_port["name"]);
        wait_until(probe_name, || request_path(port, probe["path"].as_str().unwrap()).contains(" 200 "));
    }
    assert_eq!(redis.list_products().len(), 5);

    project.add_settings("[[cache]]", "value = 'new {name}'");
    publish_config_map(&project, "..2");
    wait_until("the new format", || redis.get_text("product:1").as_deref() == Some("new v0"));
}
