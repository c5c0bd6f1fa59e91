//! Private Redis servers on loopback.

use std::process::Command;

use redis::{Connection, FromRedisValue};
use tempfile::TempDir;

use super::{Process, create_temp_directory, reserve_port, wait_for_port, wait_until};

const CLUSTER_SLOT_COUNT: usize = 16_384;

/// `PREHEAT_REDIS` overrides the server executable.
pub struct RedisServer {
    pub port: u16,
    process: Option<Process>,
    directory: TempDir,
    arguments: Vec<&'static str>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CachedProduct {
    pub id: i64,
    pub value: String,
    pub ttl_seconds: i64,
}

impl RedisServer {
    /// `settings` are lines of redis.conf.
    pub fn start(settings: &str) -> RedisServer {
        RedisServer::start_with_arguments(settings, Vec::new())
    }

    pub fn start_sentinel(master: &RedisServer) -> RedisServer {
        RedisServer::start_sentinel_with_settings(master.port, "")
    }

    pub fn start_sentinel_with_settings(master_port: u16, settings: &str) -> RedisServer {
        let settings = format!(
            "sentinel monitor shop 127.0.0.1 {master_port} 1\nsentinel down-after-milliseconds shop 1000\n{settings}"
        );
        RedisServer::start_with_arguments(&settings, vec!["--sentinel"])
    }

    /// Starts three masters, each with a third of the slots.
    pub fn start_cluster() -> [RedisServer; 3] {
        let nodes: [RedisServer; 3] = std::array::from_fn(|_| RedisServer::start("cluster-enabled yes"));
        let get_first_slot = |node_index: usize| node_index * CLUSTER_SLOT_COUNT / nodes.len();
        for (index, node) in nodes.iter().enumerate() {
            let slots: Vec<_> =
                (get_first_slot(index)..get_first_slot(index + 1)).map(|slot| slot.to_string()).collect();
            node.execute_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            node.execute_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        }
        for node in &nodes {
            node.execute_command(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[0].port));
        }
        wait_until("every node reports cluster_state:ok", || {
            nodes.iter().all(|node| node.query_command::<String>("CLUSTER INFO").contains("cluster_state:ok"))
        });
        nodes
    }

    fn start_with_arguments(settings: &str, arguments: Vec<&'static str>) -> RedisServer {
        let port = reserve_port();
        let directory = create_temp_directory();
        let config = format!("port {port}\nbind 127.0.0.1\nsave \"\"\n{settings}\n");
        std::fs::write(directory.path().join("redis.conf"), config).unwrap();
        let mut server = RedisServer { port, process: None, directory, arguments };
        server.restart();
        server
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.stop();
        let mut command = Command::new(std::env::var("PREHEAT_REDIS").unwrap_or("redis-server".into()));
        command.arg("redis.conf").args(&self.arguments).current_dir(self.directory.path());
        self.process = Some(Process::start_server(&mut command));
        wait_for_port(self.port);
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> Connection {
        redis::Client::open(self.get_url()).unwrap().get_connection().unwrap()
    }

    /// Sends `command`, split as by a shell, on a new connection.
    #[track_caller]
    pub fn query_command<T: FromRedisValue>(&self, command: &str) -> T {
        redis::Cmd::new().arg(shell_words::split(command).unwrap()).query(&mut self.connect()).unwrap()
    }

    #[track_caller]
    pub fn execute_command(&self, command: &str) {
        self.query_command(command)
    }

    pub fn get_text(&self, key: &str) -> Option<String> {
        self.query_command(&format!("GET {key}"))
    }

    pub fn get_ttl(&self, key: &str) -> i64 {
        self.query_command(&format!("TTL {key}"))
    }

    pub fn count_keys(&self) -> usize {
        self.query_command("DBSIZE")
    }

    pub fn get_info_field(&self, name: &str) -> i64 {
        self.query_command::<redis::InfoDict>("INFO").get(name).unwrap()
    }

    /// Returns the entries with keys of the form `product:ID`, in no fixed order.
    pub fn list_products(&self) -> Vec<CachedProduct> {
        let keys: Vec<String> = self.query_command("KEYS product:*");
        if keys.is_empty() {
            return Vec::new();
        }
        let mut pipeline = redis::pipe();
        for key in &keys {
            pipeline.get(key).ttl(key);
        }
        let replies: Vec<(Option<String>, i64)> = pipeline.query(&mut self.connect()).unwrap();
        let products = keys.iter().zip(replies).filter_map(|(key, (value, ttl_seconds))| {
            let id = key.strip_prefix("product:")?.parse().ok()?;
            Some(CachedProduct { id, value: value?, ttl_seconds })
        });
        products.collect()
    }
}
