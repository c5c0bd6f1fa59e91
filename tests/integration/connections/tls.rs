//! TLS modes, against servers whose certificate names only `localhost`.

use std::process::Command;

use tempfile::TempDir;

use super::*;

fn create_localhost_certificates() -> TempDir {
    let directory = create_certificates();
    let script = "openssl req -x509 -key server.key -days 2 -subj /CN=localhost -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE -out server.pem";
    capture_stdout(Command::new("sh").args(["-c", script]).current_dir(directory.path()));
    directory
}

#[track_caller]
fn assert_certificate_is_rejected(project: &TestProject) {
    project
        .run_subcommand("load")
        .assert_exit_code(1)
        .assert_output_contains("certificate")
        .assert_output_contains("ca_file");
}

#[test]
fn database_modes_follow_their_definitions() {
    let redis = RedisServer::start("");
    let certificates = create_localhost_certificates();
    let directory = certificates.path().display();
    for start_server in [DatabaseServer::start_mysql, DatabaseServer::start_postgres] {
        let database = start_server(Some(certificates.path()));
        let mut project = create_project(&database, &redis);
        let url = database.get_url();
        let tls_version = if database.is_postgres {
            "(SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid())"
        } else {
            database.open_session()("ALTER USER reader REQUIRE SSL");
            "'TLS'"
        };
        project.edit_job("id, name", &format!("id, {tls_version} AS name"));
        assert_loads(&project, &redis);
        assert!(redis.get_text("product:1").unwrap().contains("TLS"));

        project.env.push(("DATABASE_URL", format!("{url}?sslmode=verify-ca&sslrootcert={directory}/ca.pem")));
        if database.is_postgres {
            assert_loads(&project, &redis);
        } else {
            assert_certificate_is_rejected(&project);
            assert_loads(project.add_settings("[database]", "tls_verify = 'ca'"), &redis);
            project.edit_job("tls_verify = 'ca'\n", "");
        }
        for query in
            ["verify-ca&sslrootcert=DIRECTORY/other.pem", "verify-full&sslrootcert=DIRECTORY/ca.pem", "require"]
        {
            project.env.push((
                "DATABASE_URL",
                format!("{url}?sslmode={}", query.replace("DIRECTORY", &directory.to_string())),
            ));
            assert_certificate_is_rejected(&project);
        }
        assert_loads(project.add_settings("[database]", "tls_verify = 'none'"), &redis);
        project.edit_job("tls_verify = 'none'", "");

        if database.is_postgres {
            project.env.extend([("DATABASE_URL", url.clone()), ("PGSSLMODE", "verify-full".into())]);
            assert_certificate_is_rejected(&project);
        }
        project.env.push(("DATABASE_URL", url.replace("127.0.0.1", "localhost") + "?sslmode=verify-full"));
        project.env.push(("SSL_CERT_FILE", format!("{directory}/ca.pem")));
        assert_loads(&project, &redis);
    }
}

#[test]
fn required_tls_never_falls_back_to_plaintext() {
    let redis = RedisServer::start("");
    for database in [DatabaseServer::start_mariadb(&["--skip-ssl"]), DatabaseServer::start_postgres(None)] {
        let mut project = create_project(&database, &redis);
        project.env.push(("DATABASE_URL", database.get_url() + "?sslmode=require"));
        project.run_subcommand("load").assert_exit_code(1).assert_output_contains("TLS");
        project.env.push(("DATABASE_URL", database.get_url() + "?ssl=0"));
        assert_loads(&project, &redis);
    }
}

/// Returns the lines of redis.conf that serve TLS on `port`.
fn format_tls_settings(certificates: &TempDir, port: u16) -> String {
    let directory = certificates.path().display();
    format!(
        "tls-port {port}\ntls-auth-clients no\ntls-cluster yes\ntls-replication yes
         tls-cert-file {directory}/server.pem\ntls-key-file {directory}/server.key\ntls-ca-cert-file {directory}/ca.pem"
    )
}

#[test]
fn sentinel_master_that_is_announced_by_address_is_verified_by_sentinel_host() {
    let certificates = create_localhost_certificates();
    let [master_port, sentinel_port] = [reserve_port(), reserve_port()];
    let master = RedisServer::start(&format_tls_settings(&certificates, master_port));
    let sentinel =
        RedisServer::start_sentinel_with_settings(master_port, &format_tls_settings(&certificates, sentinel_port));
    let project = TestProject::create_shop(PRODUCT_COUNT, "rediss://shop");
    project.add_settings("[redis]", &format!("ca_file = '{}/ca.pem'", certificates.path().display()));
    project.add_settings("[redis]", &format!("sentinels = ['rediss://localhost:{sentinel_port}']"));
    assert_loads(&project, &master);

    // The sentinel's name does not make a certificate from another authority valid.
    let other_certificates = create_localhost_certificates();
    let other_port = reserve_port();
    let other_master = RedisServer::start(&format_tls_settings(&other_certificates, other_port));
    sentinel.execute_command("SENTINEL REMOVE shop");
    sentinel.execute_command(&format!("SENTINEL MONITOR shop 127.0.0.1 {other_port} 1"));
    assert_certificate_is_rejected(&project);
    assert_eq!(other_master.count_keys(), 0);
}

#[test]
fn cluster_that_announces_addresses_is_verified_by_url_host() {
    let certificates = create_localhost_certificates();
    let directory = certificates.path().display();
    let port = reserve_port();
    let tls_settings = format_tls_settings(&certificates, port);
    let redis = RedisServer::start(&format!("cluster-enabled yes\ncluster-announce-ip 127.0.0.1\n{tls_settings}"));
    assign_all_slots(&redis);
    let mut project = TestProject::create_shop(PRODUCT_COUNT, &format!("rediss://localhost:{port}"));
    project.add_settings("[redis]", &format!("ca_file = '{directory}/ca.pem'"));
    assert_loads(&project, &redis);

    project.env.push(("REDIS_URL", format!("rediss://127.0.0.1:{port}")));
    assert_certificate_is_rejected(&project);
    assert_loads(project.add_settings("[redis]", "tls_verify = 'ca'"), &redis);
}
