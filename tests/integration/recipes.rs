//! Compares the output of each job in `jobs/recipes` with the bytes that its client library reads.

mod comparison;

use crate::support::*;

const DOTNET_TICKS_AT_UNIX_EPOCH: i64 = 621_355_968_000_000_000;
const DOTNET_TICKS_PER_SECOND: i64 = 10_000_000;

/// Sets up a recipe with a database in which product 1 exists and product 2 does not.
pub fn create_recipe_project(name: &str, redis: &RedisServer) -> TestProject {
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    project.execute_sqlite(
        "CREATE TABLE product (id INTEGER PRIMARY KEY, name, price); INSERT INTO product VALUES (1, 'Thé', 2.5)",
    );
    project.write_file("logs/access.log", format_log_line(0, "/product/1") + &format_log_line(0, "/product/2"));
    std::fs::copy(get_repository_path(&format!("jobs/recipes/{name}.toml")), project.get_path("job.toml")).unwrap();
    std::fs::copy(get_repository_path("jobs/recipes/encode.py"), project.get_path("encode.py")).unwrap();
    project.add_settings("[logs]", "max_age = 'off'");
    project
}

fn run_recipe(name: &str, redis: &RedisServer) -> TestProject {
    let project = create_recipe_project(name, redis);
    let report = project.run_successfully("run");
    assert!(report["load"]["written"].as_u64().unwrap() > 0, "{report}");
    project
}

#[test]
fn recipes_write_expected_bytes() {
    let cases: [(&str, &str, &[u8]); 9] = [
        ("django", ":1:product-number:1", b"1"),
        ("django", ":1:product:1", b"\x80\x03}(X\x02\0\0\0idJ\x01\0\0\0X\x04\0\0\0nameX\x04\0\0\0Th\xc3\xa9X\x05\0\0\0priceG@\x04\0\0\0\0\0\0u."),
        ("spring", "products::1", r#"{"@class":"com.example.shop.Product","id":1,"name":"Thé","price":["java.math.BigDecimal",2.5]}"#.as_bytes()),
        ("rails", "shop:product/1/name", b"\x00\x11\x02\0\0\0\0\0\0\xf0\xbf\xff\xff\xff\xffTh\xc3\xa9"),
        ("go-zero", "cache:shop:product:id:1", r#"{"Id":1,"Name":"Thé","Price":2.5}"#.as_bytes()),
        ("go-zero", "cache:shop:product:id:2", b"*"),
        ("go-zero", "cache:shop:product:name:Thé", b"1"),
        ("go-redis-cache", "product:1", b"\x82\xa2ID\x01\xa4Name\xa4Th\xc3\xa9\x00"),
        ("command", "products::1", b"\xac\xed\x00\x05t\x00\x04Th\xc3\xa9"),
    ];
    for (recipe, key, expected) in cases {
        let redis = RedisServer::start("");
        run_recipe(recipe, &redis);
        let actual: Vec<u8> = redis.query_command(&format!("GET {key}"));
        assert_eq!(actual.escape_ascii().to_string(), expected.escape_ascii().to_string(), "{recipe}");
    }
}

#[test]
fn laravel_recipe_writes_php_array_and_plain_number_to_database_1() {
    let redis = RedisServer::start("");
    run_recipe("laravel", &redis);
    redis.execute_command("SWAPDB 0 1");
    assert_eq!(
        redis.get_text("laravel-database-laravel-cache-product:1").unwrap(),
        r#"a:3:{s:2:"id";i:1;s:4:"name";s:4:"Thé";s:5:"price";d:2.5;}"#
    );
    assert_eq!(redis.get_text("laravel-database-laravel-cache-price:1").unwrap(), "2.5");
}

/// Runs `recipe`, and checks that a second load replaces the entry.
fn reload_expiring_entry(recipe: &str, redis: &RedisServer) {
    let project = run_recipe(recipe, redis);
    assert_eq!(project.run_successfully("load")["replaced"], 1);
}

#[track_caller]
fn assert_renewed_key_expires_at(redis: &RedisServer, key: &str, deadline_seconds: i64) {
    let ttl_seconds = redis.get_ttl(key);
    let expiry_seconds = chrono::Utc::now().timestamp() + ttl_seconds;
    assert!(ttl_seconds > 80_000, "TTL {ttl_seconds}");
    assert!(deadline_seconds.abs_diff(expiry_seconds) <= 5, "deadline {deadline_seconds}, expiry {expiry_seconds}");
}

#[test]
fn keyv_deadline_matches_ttl_after_reload() {
    let redis = RedisServer::start("");
    let key = "product:1";
    reload_expiring_entry("keyv", &redis);
    let entry: serde_json::Value = serde_json::from_str(&redis.get_text(key).unwrap()).unwrap();
    let deadline_ms = entry["expires"].as_i64().unwrap();
    assert_renewed_key_expires_at(&redis, key, deadline_ms / 1000);
}

#[test]
fn dotnet_deadline_matches_ttl_after_reload() {
    let redis = RedisServer::start("");
    let key = "Shopproduct:1";
    reload_expiring_entry("dotnet", &redis);
    let fields: [String; 2] = redis.query_command(&format!("HMGET {key} sldexp data"));
    assert_eq!(fields, ["-1", r#"{"Id":1,"Name":"Thé","Price":2.5}"#]);
    let deadline_ticks: i64 = redis.query_command(&format!("HGET {key} absexp"));
    assert_renewed_key_expires_at(&redis, key, (deadline_ticks - DOTNET_TICKS_AT_UNIX_EPOCH) / DOTNET_TICKS_PER_SECOND);
}

#[test]
fn logical_expiry_entry_has_no_ttl_until_job_changes_its_key() {
    let redis = RedisServer::start("");
    let project = run_recipe("logical-expiry", &redis);
    assert!(redis.get_text("cache:product:1").unwrap().starts_with(r#"{"expireTime":"20"#));
    assert_eq!(redis.get_ttl("cache:product:1"), -1);
    assert_eq!(redis.get_text("cache:product:2").unwrap(), "");

    project.edit_job("cache:product", "other").run_successfully("load");
    assert_eq!(redis.get_text("cache:product:1"), None);
}

#[test]
fn hash_and_absent_marker_replace_each_other() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1, &redis.get_url());
    project.add_settings("[[cache]]", "encoding = 'hash'\nabsent = { value = '', ttl = '1m' }");
    let load_and_get_type = || -> String {
        project.run_successfully("load");
        redis.query_command("TYPE product:1")
    };
    assert_eq!(load_and_get_type(), "hash");
    project.execute_sqlite("DELETE FROM product");
    assert_eq!(load_and_get_type(), "string");
    project.execute_sqlite("INSERT INTO product VALUES (1, 'v1')");
    assert_eq!(load_and_get_type(), "hash");
}
