//! A proxy that routes as Envoy's Redis filter does: a script runs on the shard of its first key, whatever its others.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use redis::{Parser, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::*;

const SHARD_COUNT: usize = 2;
const KEYLESS_COMMANDS: [&str; 8] = ["CLIENT", "CLUSTER", "CONFIG", "DBSIZE", "INFO", "SCAN", "SCRIPT", "TIME"];

/// What the proxy does with a command that has no key.
#[derive(Clone, Copy, PartialEq)]
enum KeylessPolicy {
    Reject,
    /// The proxy then looks like one Redis server.
    SendToFirstShard,
}

fn get_shard_index(key: &[u8]) -> usize {
    xxh3_64(key) as usize % SHARD_COUNT
}

fn encode_value(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => b"$-1\r\n".into(),
        Value::Okay => b"+OK\r\n".into(),
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::SimpleString(text) => format!("+{text}\r\n").into(),
        Value::BulkString(bytes) => [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat(),
        Value::ServerError(error) => format!("-{} {}\r\n", error.code(), error.details().unwrap_or_default()).into(),
        Value::Array(items) => {
            let header = format!("*{}\r\n", items.len()).into_bytes();
            header.into_iter().chain(items.iter().flat_map(encode_value)).collect()
        }
        other => panic!("{other:?} is not a RESP2 value"),
    }
}

/// Returns `None` if the proxy rejects the command.
fn route_command(arguments: &[Vec<u8>], policy: KeylessPolicy) -> Option<usize> {
    let name = String::from_utf8_lossy(&arguments[0]).to_uppercase();
    match name.as_str() {
        "PING" => Some(0),
        "EVAL" | "EVALSHA" => arguments.get(3).map(|key| get_shard_index(key)),
        name if KEYLESS_COMMANDS.contains(&name) => (policy == KeylessPolicy::SendToFirstShard).then_some(0),
        _ => arguments.get(1).map(|key| get_shard_index(key)),
    }
}

fn serve_client(mut client: TcpStream, ports: [u16; SHARD_COUNT], policy: KeylessPolicy) -> redis::RedisResult<()> {
    client.set_nodelay(true)?;
    let mut shards = ports.map(|port| TcpStream::connect(("127.0.0.1", port)).unwrap());
    let mut parser = Parser::new();
    loop {
        let command = parser.parse_value(&client)?;
        let arguments: Vec<Vec<u8>> = redis::from_redis_value_ref(&command)?;
        let Some(shard_index) = route_command(&arguments, policy) else {
            client.write_all(b"-unsupported command\r\n")?;
            continue;
        };
        shards[shard_index].write_all(&encode_value(&command))?;
        client.write_all(&encode_value(&Parser::new().parse_value(&shards[shard_index])?))?;
    }
}

/// Returns a project of 100 products whose Redis is a proxy in front of `shards`.
fn create_proxied_project(shards: &[RedisServer; SHARD_COUNT], policy: KeylessPolicy) -> TestProject {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let project = TestProject::create_shop(100, &format!("redis://{}", listener.local_addr().unwrap()));
    project.add_settings("[redis]", "max_memory = '10MB'");
    let ports = shards.each_ref().map(|shard| shard.port);
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            std::thread::spawn(move || serve_client(client, ports, policy));
        }
    });
    project
}

#[test]
fn proxy_that_routes_script_by_first_key_gets_verified_entries_on_every_shard() {
    for policy in [KeylessPolicy::Reject, KeylessPolicy::SendToFirstShard] {
        let shards = [RedisServer::start(""), RedisServer::start("")];
        let project = create_proxied_project(&shards, policy);
        assert_eq!(project.run_successfully("load")["written"], 100);
        project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id <= 10");
        assert_eq!(project.run_successfully("load")["replaced"], 10);
        let products: Vec<_> = shards.iter().flat_map(RedisServer::list_products).collect();
        assert_eq!(products.len(), 100);
        assert!(products.iter().all(|product| product.ttl_seconds > 3000), "no entry may keep its probation TTL");
        for (shard_index, shard) in shards.iter().enumerate() {
            let keys: Vec<String> = shard.query_command("KEYS *");
            assert!(!keys.is_empty() && keys.iter().all(|key| get_shard_index(key.as_bytes()) == shard_index));
        }
    }
}

/// The proxy ignores hash tags, so a filter's staging key can be on another shard than the filter.
#[test]
fn filter_behind_proxy_without_hash_tags_is_readable_or_reported() {
    for filter_key in ["ids:1", "ids:2", "ids:3", "ids:4", "ids:5", "ids:6"] {
        let shards = [RedisServer::start(""), RedisServer::start("")];
        let project = create_proxied_project(&shards, KeylessPolicy::Reject);
        project
            .add_settings("[[cache]]", &format!("bloom = {{ key = '{filter_key}', sql = 'SELECT id FROM product' }}"));
        let output = project.run_subcommand("load");
        let shard_index = get_shard_index(filter_key.as_bytes());
        let is_readable = shards[shard_index].get_ttl(filter_key) > 0;
        assert_eq!(shards[1 - shard_index].get_ttl(filter_key), -2, "{filter_key} is on the wrong shard");
        assert_eq!(output.assert_exit_code(if is_readable { 0 } else { 3 }).parse_json()["load"]["written"], 100);
    }
}
