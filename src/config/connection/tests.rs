use super::*;
use crate::common::tls::Verification;

fn parse_server(text: &str, access: &Access) -> ServerTarget {
    match DatabaseTarget::parse(text, access).unwrap_or_else(|error| panic!("{text} {error}")) {
        DatabaseTarget::Mysql(server) | DatabaseTarget::Postgres(server) => server,
        DatabaseTarget::Sqlite(_) => panic!("{text} is not a server"),
    }
}

#[test]
fn database_urls_of_other_drivers_are_accepted() {
    for (text, expected_endpoints) in [
        ("postgresql+psycopg://app:p%40ss@db/shop", "db:5432"),
        ("postgis://app:p@ss@[::1]:6432/shop?pgbouncer=true&connection_limit=1", "[::1]:6432"),
        ("postgresql://app:p%40ss@a:1,b:2/shop?target_session_attrs=read-write", "a:1 b:2"),
        ("postgresql://app:p%40ss@/shop?host=/cloudsql/a:b:c", "/cloudsql/a:b:c/.s.PGSQL.5432"),
        ("postgresql://app:p%40ss@%2Frun%2Fpostgresql:5433/shop", "/run/postgresql/.s.PGSQL.5433"),
        ("postgresql://app:p%40ss@localhost:5433/shop?host=/run", "/run/.s.PGSQL.5433"),
        ("postgresql:///shop?host=a,b&port=1,2&user=app&password=p@ss", "a:1 b:2"),
        ("postgres://app@db/shop;password=p@ss", "db:5432"),
        ("pgsql://app:p%40ss@db/shop?serverVersion=16&charset=utf8", "db:5432"),
        ("jdbc:postgresql://db/shop?user=app&password=p%40ss", "db:5432"),
        ("host=db port=1 dbname=shop user=app password='p@ss'", "db:1"),
        ("mysql2://app:p%40ss@db/shop?encoding=utf8mb4&reconnect=true&pool=5", "db:3306"),
        ("mysql+pymysql://app:p%40ss@/shop?unix_socket=/run/mysqld.sock", "/run/mysqld.sock"),
        ("app:p@ss@tcp(db:3307)/shop?parseTime=true&loc=Europe/Paris&charset=utf8mb4,utf8", "db:3307"),
        (" mysql://app:p@ss@unix(/run/mysqld.sock)/shop\n", "/run/mysqld.sock"),
    ] {
        let server = parse_server(text, &Access::default());
        let endpoints: Vec<_> = server.endpoints.iter().map(ToString::to_string).collect();
        assert_eq!(endpoints.join(" "), expected_endpoints, "{text}");
        let identity = [server.user, server.password, server.database_name].map(Option::unwrap);
        assert_eq!(identity, ["app", "p@ss", "shop"], "{text}");
    }
}

#[test]
fn errors_name_the_parameter_and_omit_the_password() {
    for (text, expected) in [
        ("postgres://db/shop?passfile=hunter2", "unsupported parameter `passfile`"),
        ("postgres://db/shop?sslmode=hunter2", "unsupported `sslmode`"),
        ("mysql://db/shop?charset=latin1", "unsupported `charset`"),
        ("postgres://db/shop&password=hunter2", "is not a URL"),
        ("postgres://db/shop?password=a&hunter2", "is not a URL"),
        ("postgres://db/shop?password=a&hunter2=b", "unsupported parameter after its password"),
        ("mysql://db/shop;password=a;hunter2=b", "unsupported parameter after its password"),
        ("host=db password=a hunter2=b", "unsupported parameter after its password"),
        ("postgres://db/shop?passfile=a&password=hunter2", "unsupported parameter `passfile`"),
        ("postgres://app%3Ahunter2@db/shop", "`%3A` in its user name"),
        ("mysql://app%253ahunter2@db/shop", "`%3A` in its user name"),
        ("postgres://app:1/hunter2@db/shop", "is not a URL"),
        ("postgres://app:1?hunter2=a@db/shop", "is not a URL"),
        ("postgres://app:1#hunter2@db/shop", "is not a URL"),
        ("postgres://app:hunter2/shop", "is not a URL"),
        ("hunter2://db/shop", "unsupported scheme"),
    ] {
        let message = DatabaseTarget::parse(text, &Access::default()).err().unwrap().to_string();
        assert!(message.contains(expected) && !message.contains("hunter2"), "{text} {message}");
    }
}

#[test]
fn tls_modes_follow_their_definitions() {
    use Verification::{Authority, Full};
    let with_ca_file = Access { ca_file: Some("ca.pem".into()), ..Access::default() };
    let without_verification = Access { verification: Some(Verification::None), ..Access::default() };
    let default = Access::default();
    for (query, access, expected) in [
        ("", &default, Some(Verification::None)),
        ("ssl=0", &default, None),
        ("tls=false", &with_ca_file, None),
        ("sslmode=prefer", &with_ca_file, Some(Full)),
        ("sslmode=require", &default, Some(Full)),
        ("sslmode=require", &with_ca_file, Some(Full)),
        ("sslmode=require&sslrootcert=ca.pem", &default, Some(Authority)),
        ("sslmode=require&sslrootcert=system", &default, Some(Full)),
        ("sslmode=require", &without_verification, Some(Verification::None)),
        ("ssl-mode=VERIFY_CA", &with_ca_file, Some(Authority)),
        ("ssl-mode=VERIFY_CA", &default, Some(Full)),
        ("sslaccept=strict&sslcert=ca.pem", &default, Some(Full)),
        ("tls=skip-verify", &default, Some(Verification::None)),
    ] {
        let tls = parse_server(&format!("mysql://db/shop?{query}"), access).tls;
        let expected_on_mysql = expected.map(|mode| if mode == Authority { Full } else { mode });
        assert_eq!(tls.map(|tls| tls.verification), expected_on_mysql, "{query}");
        let tls = parse_server(&format!("postgres://db/shop?{query}"), access).tls;
        assert_eq!(tls.as_ref().map(|tls| tls.verification), expected, "{query}");
        assert_eq!(tls.is_some_and(|tls| tls.is_optional), query.is_empty(), "{query}");
    }
}

#[test]
fn redis_urls_select_their_database() {
    for (text, expected_endpoint) in [
        ("redis://:pw@cache?db=3", "cache:6379"),
        ("valkey://cache:1/3?db=3&password=pw&socket_timeout=5", "cache:1"),
        ("unix://:pw@/run/redis.sock?db=3", "/run/redis.sock"),
        ("redis+unix:///run/redis.sock?db=3&pass=pw", "/run/redis.sock"),
        ("tcp://cache?database=3&password=pw", "cache:6379"),
    ] {
        let target = RedisTarget::parse(text, &Access::default()).unwrap();
        assert_eq!(target.endpoint.to_string(), expected_endpoint);
        assert_eq!((target.database_number, target.password.as_deref(), target.tls), (3, Some("pw"), None), "{text}");
    }
    for (text, expected) in [
        ("redis://cache/1?db=3", "two database numbers"),
        ("redis://cache?prefix=a", "`prefix`"),
        ("redis://cache?auth=a&hunter2=b", "after its password"),
    ] {
        assert!(RedisTarget::parse(text, &Access::default()).err().unwrap().to_string().contains(expected));
    }
}

#[test]
fn sqlite_urls_find_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("shop.db");
    std::fs::write(&path, "").unwrap();
    let absolute_url = format!("sqlite:///{}", path.display());
    for text in ["sqlite3:shop.db", "sqlite:///shop.db", "file:./shop.db?_busy_timeout=5&mode=ro", &absolute_url] {
        assert_eq!(sqlite::parse_path(text, directory.path()).unwrap(), Some(path.clone()), "{text}");
    }
}
