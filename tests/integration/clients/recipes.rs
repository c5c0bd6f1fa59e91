//! Tests each recipe with its client in both directions.

use std::process::Command;

use redis::Commands;

use crate::recipes::create_recipe_project;
use crate::support::*;

const JACKSON_CLASS_PATH: &str =
    "/usr/share/java/jackson-core.jar:/usr/share/java/jackson-databind.jar:/usr/share/java/jackson-annotations.jar";

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Operation {
    Read,
    Write,
}

impl Operation {
    fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Asserts that `check` finds the client's entries the same as ours. Returns what the client prints for loaded ones.
fn run_round_trip(project: &TestProject, redis: &RedisServer, run_client: impl Fn(Operation) -> String) -> String {
    run_client(Operation::Write);
    let report = project.run_subcommand("check").parse_json();
    let comparison = &report["check"]["caches"]["product"];
    assert!(comparison["sampled"].as_u64() > Some(0), "{report}");
    assert_eq!(comparison["identical"], comparison["sampled"], "{report}");
    redis.execute_command("FLUSHALL");
    project.run_successfully("run");
    run_client(Operation::Read).trim().into()
}

/// Runs a client that has no Redis library, and exchanges the value of `key` through the file `entry`.
fn run_file_client(
    project: &TestProject,
    redis: &RedisServer,
    key: &str,
    operation: Operation,
    command: &mut Command,
) -> String {
    if operation == Operation::Read {
        project.write_file("entry", redis.query_command::<Vec<u8>>(&format!("GET {key}")));
        return capture_stdout(command);
    }
    let output = capture_stdout(command);
    let () = redis.connect().set(key, std::fs::read(project.get_path("entry")).unwrap()).unwrap();
    output
}

#[test]
#[ignore = "make test-clients"]
fn django_orm_values_round_trip() {
    for backend in ["django.core.cache.backends.redis.RedisCache", "django_redis.cache.RedisCache"] {
        let redis = RedisServer::start("");
        let project = create_recipe_project("django", &redis);
        project.execute_sqlite(
            "DROP TABLE product;
             CREATE TABLE product (id INTEGER PRIMARY KEY, name, price decimal, released date, updated datetime,
                                   token char(32), active bool);
             INSERT INTO product VALUES
                 (1, 'Thé', 39.9, '2026-03-01', '2026-03-01 10:00:07.000250', '0123456789abcdef0123456789abcdef', 1)",
        );
        project.edit_job("id, name, price", "*");
        project.edit_job(
            "# value = { \"...\" = \"{row}\",",
            "value = { '...' = '{row}', released = '{released|date}', token = '{token|uuid}',",
        );
        let output = run_round_trip(&project, &redis, |operation| {
            let mut command = project.build_command(get_tool_path("clients/bin/python"));
            command.arg("-B").arg(get_repository_path("tests/clients/django_cache.py"));
            capture_stdout(command.args([backend, operation.as_str()]))
        });
        assert_eq!(output, "True 79.80 2", "{backend}");
    }
}

#[test]
#[ignore = "make test-clients"]
fn keyv_entries_round_trip() {
    let redis = RedisServer::start("");
    let project = create_recipe_project("keyv", &redis);
    let output = run_round_trip(&project, &redis, |operation| {
        let call = match operation {
            Operation::Read => "get('product:1')",
            Operation::Write => "set('product:1', {id: 1, name: 'Thé', price: 2.5}, 86400000)",
        };
        let script = format!(
            "const {{default: Keyv}} = require('keyv');
             const {{default: Store}} = require('@keyv/redis');
             const cache = new Keyv(new Store(process.env.REDIS_URL));
             cache.{call}.then(value => {{ console.log(JSON.stringify(value)); return cache.disconnect() }})"
        );
        capture_stdout(
            project.build_command("node").args(["-e", &script]).env("NODE_PATH", get_tool_path("node_modules")),
        )
    });
    assert_eq!(output, r#"{"id":1,"name":"Thé","price":2.5}"#);
}

#[test]
#[ignore = "make test-clients"]
fn laravel_entries_round_trip() {
    let redis = RedisServer::start("");
    let project = create_recipe_project("laravel", &redis);
    let output = run_round_trip(&project, &redis, |operation| {
        let script = get_repository_path("tests/clients/laravel_cache.php");
        capture_stdout(project.build_command("php").arg(script).arg(operation.as_str()))
    });
    assert_eq!(output, r#"[{"id":1,"name":"Thé","price":2.5},5]"#);
}

#[test]
#[ignore = "make test-clients"]
fn java_entries_round_trip() {
    for (recipe, serializer, expected) in [("spring", "jackson", "Thé 5.0"), ("command", "jdk", "Thé")] {
        let redis = RedisServer::start("");
        let project = create_recipe_project(recipe, &redis);
        let output = run_round_trip(&project, &redis, |operation| {
            let mut command = project.build_command("java");
            command.args(["-cp", JACKSON_CLASS_PATH]).arg(get_repository_path("tests/clients/JavaCache.java"));
            command.args([serializer, operation.as_str()]);
            run_file_client(&project, &redis, "products::1", operation, &mut command)
        });
        assert_eq!(output, expected);
    }
}

#[test]
#[ignore = "make test-clients"]
fn go_entries_round_trip_with_and_without_compression() {
    for name in ["Thé".to_owned(), "Thé vert, ".repeat(50)] {
        let redis = RedisServer::start("");
        let project = create_recipe_project("go-redis-cache", &redis);
        project.execute_sqlite(&format!("UPDATE product SET name = '{name}'"));
        let output = run_round_trip(&project, &redis, |operation| {
            let mut command = project.build_command("go");
            command.envs([("GO111MODULE", "off"), ("GOPATH", "/usr/share/gocode")]);
            command.arg("run").arg(get_repository_path("tests/clients/go_cache.go")).args([operation.as_str(), &name]);
            run_file_client(&project, &redis, "product:1", operation, &mut command)
        });
        assert_eq!(output, format!("{{ID:1 Name:{name}}}"));
    }
}
