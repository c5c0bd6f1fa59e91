//! A node's reply to `INFO`, which is available on managed services that disable `CONFIG`.

use anyhow::Result;

use super::Client;

pub struct Info {
    reply: String,
}

/// A field such as `db1:keys=5,expires=0`, whose name is a prefix and an index.
struct IndexedField<'a> {
    index: i64,
    properties: &'a str,
}

impl IndexedField<'_> {
    fn get_property(&self, name: &str) -> Option<&str> {
        self.properties.split(',').find_map(|property| property.strip_prefix(name)?.strip_prefix('='))
    }
}

impl Info {
    /// Returns `None` if the node denies `INFO` to this user.
    pub fn query_node(client: &mut Client, node_index: usize) -> Result<Option<Info>> {
        let reply = client.query_node(node_index, &redis::cmd("INFO"))?;
        Ok(reply.map(|reply| Info { reply }))
    }

    pub fn get_text(&self, name: &str) -> Option<&str> {
        self.reply.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Returns 0 if the field is missing or not an integer.
    pub fn get_integer(&self, name: &str) -> i64 {
        self.get_text(name).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Compares the major and minor numbers of the field `name`. Returns false if it is missing.
    pub fn is_version_at_least(&self, name: &str, min_version: [u32; 2]) -> bool {
        let numbers = self.get_text(name).unwrap_or_default().split('.').map_while(|number| number.parse::<u32>().ok());
        numbers.ge(min_version)
    }

    fn get_indexed_fields(&self, prefix: &str) -> impl Iterator<Item = IndexedField<'_>> {
        self.reply.lines().filter_map(move |line| {
            let (index, properties) = line.strip_prefix(prefix)?.split_once(':')?;
            Some(IndexedField { index: index.parse().ok()?, properties })
        })
    }

    /// Returns the numbers of the databases that contain keys.
    pub fn get_database_numbers(&self) -> Vec<i64> {
        self.get_indexed_fields("db").map(|database| database.index).collect()
    }

    /// Returns the replication lag of the slowest online replica, in bytes.
    pub fn get_replica_lag_bytes(&self) -> i64 {
        let replicas =
            self.get_indexed_fields("slave").filter(|replica| replica.get_property("state") == Some("online"));
        let min_offset = replicas.filter_map(|replica| replica.get_property("offset")?.parse::<i64>().ok()).min();
        min_offset.map_or(0, |offset| self.get_integer("master_repl_offset") - offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_plain_and_indexed_fields() {
        let lines = [
            "maxmemory_policy:noeviction",
            "maxmemory:1000",
            "redis_version:8.10.1",
            "slave0:ip=127.0.0.1,state=online,offset=90,lag=0",
            "slave1:ip=127.0.0.1,state=wait_bgsave,offset=0,lag=0",
            "slave2:ip=127.0.0.1,state=online,offset=70,lag=0",
            "master_repl_offset:100",
            "db0:keys=5,expires=0",
            "db3:keys=1,expires=1",
        ];
        let info = Info { reply: lines.join("\r\n") };
        assert_eq!(info.get_integer("maxmemory"), 1000);
        assert!(info.is_version_at_least("redis_version", [8, 4]));
        assert!(!info.is_version_at_least("redis_version", [9, 0]));
        assert!(!info.is_version_at_least("valkey_version", [8, 1]));
        assert_eq!(info.get_replica_lag_bytes(), 30);
        assert_eq!(info.get_database_numbers(), [0, 3]);
    }
}
