use std::time::Duration;

use super::{Job, format_cache, parse_settings};
use crate::config::pattern::{ParameterType, Pattern, PatternToken};
use crate::config::template::Template;
use crate::config::{CutoffRule, Encoding, Parameter};

#[test]
fn omitted_settings_have_documented_defaults() {
    let job = parse_settings("[database]\nurl = 'sqlite:shop.db'\n[redis]\nurl = 'redis://cache'").unwrap();
    assert_eq!(job.name, "shop");
    assert_eq!(job.store, "/jobs/store");
    assert_eq!(job.timezone, chrono_tz::UTC);
    assert_eq!(job.retention, None);
    assert_eq!(job.logs.max_rejected_fraction, 0.05);
    assert_eq!(job.logs.max_event_age, Some(Duration::from_hours(48)));
    assert_eq!(job.rank.cutoff_rule, CutoffRule::Coverage(0.8));
    assert_eq!(job.load.settle_delay, Duration::from_secs(1));
    assert_eq!(job.load.probation_ttl, Duration::from_secs(60));
    assert_eq!(job.load.batch_size.get(), 900);
    assert_eq!(job.load.max_value_bytes, 1_048_576);
    assert_eq!(job.hooks.timeout, Duration::from_secs(300));
    assert_eq!(job.database.unwrap().timeout, Duration::from_secs(30));
    assert_eq!(job.redis.unwrap().headroom, 0.15);
}

#[test]
fn max_age_depends_on_period_unless_set() {
    let get_max_age = |settings: &str| parse_settings(settings).unwrap().logs.max_event_age;
    assert_eq!(get_max_age("rank.period = 'hour'"), Some(Duration::from_hours(2)));
    assert_eq!(get_max_age("logs.max_age = '90s'"), Some(Duration::from_secs(90)));
    assert_eq!(get_max_age("logs.max_age = 'OFF'"), None);
}

#[test]
fn log_paths_escape_glob_characters_in_job_directory() {
    let text = "store = 's'\nlogs.paths = ['*.log', '-', 's3://bucket/*']";
    let job = Job::parse(text, "/a*/job.toml".as_ref()).unwrap();
    assert_eq!(job.logs.paths, ["/a[*]/*.log", "-", "s3://bucket/*"]);
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}name = 'shop'\r\nstore = 's'\r\n").unwrap();
    assert_eq!(Job::from_file(file.path()).unwrap().name, "shop");
}

#[test]
fn parameters_and_extra_fields_are_in_order_of_appearance() {
    let settings = "fields = { tenant = 'Tenant:uuid', site = 'host' }\n[logs]\nkeep = ['tenant', 'referer']";
    let job = parse_settings(&format_cache(settings)).unwrap();
    let expected = [("id", ParameterType::Int), ("tenant", ParameterType::Uuid), ("site", ParameterType::Text)];
    assert_eq!(job.caches[0].parameters, expected.map(|(name, kind)| Parameter { name: name.into(), kind }));
    assert_eq!(job.extra_fields, ["Tenant", "referer"]);
}

#[test]
fn entries_are_inline_then_listed_then_copied() {
    let settings = "key = 'p:{id}'\nttl = '1h'\nimmutable = true\ncopies = { key = '{copy}', count = 2, top = 5 }\n\
                    [[cache.entry]]\nkey = 'name:{id}'\nvalue = '{name} {deadline}'";
    let job = parse_settings(&format_cache(settings)).unwrap();
    let entries = &job.caches[0].entries;
    let keys: Vec<_> = entries.iter().map(|entry| entry.key.clone()).collect();
    assert_eq!(keys, ["p:{id}", "name:{id}", "0", "1"].map(|key| Template::try_from(key.to_owned()).unwrap()));
    assert_eq!(entries[0].encoding, Encoding::Json);
    assert!(!entries[0].is_time_dependent);
    assert_eq!(entries[1].encoding, Encoding::Text);
    assert_eq!(entries[1].ttl, Duration::from_hours(1));
    assert!(entries[1].is_time_dependent);
    assert_eq!(entries[3].max_id_count, 5);
}

#[test]
fn time_paths_name_members_that_hold_only_time() {
    let settings = "key = 'k'\nttl = '1h'\nvalue = { a = '{now}', b = { c = '{deadline|unix}' }, e = '{now}:{id}' }";
    let job = parse_settings(&format_cache(settings)).unwrap();
    assert_eq!(job.caches[0].entries[0].value.find_time_paths(), ["a", "b.c"]);
}

#[test]
fn route_is_split_into_methods_segments_and_query() {
    let pattern = Pattern::try_from("get|HEAD /a%20b/*/**?sku={id:int}".to_owned()).unwrap();
    assert_eq!(pattern.methods, ["GET", "HEAD"]);
    assert_eq!(pattern.segments, [vec![], vec![PatternToken::Literal("a b".into())], vec![PatternToken::Wildcard]]);
    assert!(pattern.has_trailing_wildcard);
    assert_eq!(pattern.query, [("sku".to_owned(), vec![PatternToken::Parameter("id".into(), ParameterType::Int)])]);
}

#[test]
fn password_file_is_read_only_when_url_is_resolved() {
    let directory = tempfile::tempdir().unwrap();
    let job = parse_settings("[redis]\nurl = 'redis://cache'\npassword_file = 'password'").unwrap();
    std::fs::write(directory.path().join("password"), "a/b\r\n").unwrap();
    assert_eq!(job.redis.unwrap().resolve_url(directory.path()).unwrap().password.unwrap(), "a/b");
}

#[test]
fn password_is_expanded_only_when_url_is_resolved() {
    let settings = "[redis]\nurl = 'redis://cache'\npassword = '${PREHEAT_UNSET_PASSWORD}'";
    let job = parse_settings(settings).unwrap();
    let error = job.redis.unwrap().resolve_url(std::path::Path::new(".")).err().unwrap();
    assert!(format!("{error:#}").contains("PREHEAT_UNSET_PASSWORD"), "{error:#}");
}
