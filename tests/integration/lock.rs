//! The lock that allows one load at a time.

use crate::support::*;

const LOCK_KEY: &str = "preheat:job:lock";

#[test]
fn one_concurrent_run_acquires_lock_and_others_exit_or_wait() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(20, &redis.get_url());
    project.edit_job("200ms", "6s").add_settings("[redis]", "lease = '3s'");
    let processes: Vec<_> = (0..10).map(|_| project.start_subcommand("load")).collect();
    wait_until("a run holds the lock", || redis.get_text(LOCK_KEY).is_some());
    let waiting_process = project.start_subcommand("load --wait");

    let failed_outputs: Vec<_> =
        processes.into_iter().map(Process::wait_for_output).filter(|output| output.exit_code != 0).collect();
    assert_eq!(failed_outputs.len(), 9);
    for output in failed_outputs {
        output.assert_exit_code(4).assert_output_contains("holds the lock: process");
    }
    assert_eq!(waiting_process.wait_for_output().assert_exit_code(0).parse_json()["load"]["renewed"], 20);
    assert_eq!(redis.get_text(LOCK_KEY), None);
}

#[test]
fn job_waits_for_other_job_with_same_file_name() {
    let redis = RedisServer::start("");
    let [shop, blog] = [5, 3].map(|product_count| TestProject::create_shop(product_count, &redis.get_url()));
    let holder = shop.edit_job("200ms", "3s").start_subcommand("load");
    wait_until("a run holds the lock", || redis.get_text(LOCK_KEY).is_some());
    assert_eq!(blog.edit_job("product:{id}", "post:{id}").run_successfully("load")["written"], 3);
    holder.wait_for_output().assert_exit_code(0);
}

#[test]
fn lease_of_killed_holder_expires() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2000, &redis.get_url());
    let holder = project.add_settings("[redis]", "lease = '3s'\nrate = 200").start_subcommand("load");
    wait_until("the load writes keys", || redis.count_keys() > 10);
    drop(holder);

    project.edit_job("rate = 200", "").run_subcommand("load").assert_exit_code(4);
    project.run_successfully("load --wait");
    assert_eq!(redis.list_products().iter().filter(|product| product.ttl_seconds > 3000).count(), 2000);
}

#[test]
fn holder_suspended_past_lease_expiry_stops_writing() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2000, &redis.get_url());
    let holder = project.add_settings("[redis]", "lease = '1s'\nrate = 200").start_subcommand("load");
    wait_until("the load writes keys", || redis.count_keys() > 10);
    holder.send_signal(Signal::STOP);
    wait_until("the lease expires", || redis.get_text(LOCK_KEY).is_none());
    redis.execute_command("FLUSHALL");
    redis.execute_command(&format!("SET {LOCK_KEY} other-token EX 100"));
    holder.send_signal(Signal::CONT);

    holder.wait_for_output().assert_exit_code(3).assert_output_contains("the lock was lost").parse_json();
    assert_eq!(redis.get_text(LOCK_KEY).unwrap(), "other-token");
    assert!(redis.list_products().is_empty());
}

#[test]
fn lock_key_of_wrong_type_fails_without_retries() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    redis.execute_command(&format!("RPUSH {LOCK_KEY} element"));
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("is not a string: delete it");
    // One claim and one release, each of which fails on its first GET.
    assert!(redis.query_command::<String>("INFO commandstats").contains("cmdstat_get:calls=2,"));
    assert!(redis.list_products().is_empty());
}

#[test]
fn redlock_requires_majority_of_masters() {
    let redis = RedisServer::start("");
    let mut masters: [RedisServer; 5] = std::array::from_fn(|_| RedisServer::start(""));
    let master_urls = masters.each_ref().map(RedisServer::get_url);
    let project = TestProject::create_shop(300, &redis.get_url());
    project.add_settings("[redis]", &format!("rate = 100\nlease = '2s'\nredlock = {master_urls:?}"));
    masters[0].stop();
    masters[1].stop();
    let holder = project.start_subcommand("load");
    wait_until("the load writes keys", || redis.count_keys() > 0);
    project.run_subcommand("load").assert_exit_code(4);
    assert_eq!(holder.wait_for_output().assert_exit_code(0).parse_json()["load"]["written"], 300);

    masters[2].stop();
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("3 of 5 masters failed");
}
