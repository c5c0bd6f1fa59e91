//! Each case is the settings, the line that the diagnostic must name, and a substring of its message.

use super::{JOB_PATH, format_cache, parse_settings};
use crate::common::error::ErrorKind;

#[track_caller]
fn assert_diagnostic(settings: &str, line_number: usize, expected: &str) {
    let error = parse_settings(settings).expect_err(settings);
    let message = error.to_string();
    assert_eq!(ErrorKind::from_error(&error), ErrorKind::Usage, "{message}");
    assert!(message.starts_with(&format!("{JOB_PATH}:{line_number}: ")), "expected line {line_number}: {message}");
    assert!(message.contains(expected), "expected `{expected}`: {message}");
}

#[test]
fn diagnostic_shows_file_line_and_source() {
    let message = parse_settings("[load]\nbatch = 5001").unwrap_err().to_string();
    assert_eq!(message, "/jobs/shop.toml:3: `load.batch` must be at most 5000\n  3 | batch = 5001");
}

#[test]
fn invalid_syntax_and_top_level_settings_are_rejected() {
    assert_diagnostic("[rank]\ncoverge = 0.5", 3, "did you mean `coverage`?");
    assert_diagnostic("[rank]\nmethod = 'Lats'", 3, "did you mean `last`?");
    assert_diagnostic("[redis]", 2, "missing setting `url`");
    assert_diagnostic(r#"name = "\d""#, 2, "'single quotes'");
    assert_diagnostic("rank = 1", 2, "expected a [rank] table");
    assert_diagnostic("timezone = 'Mars'", 2, "`Mars` is not a time zone");
    assert_diagnostic("retain = 7", 2, "expected a duration with its unit");
    assert_diagnostic("metrics = ''", 2, "the path is empty");
    assert_diagnostic("metrics = 'ftp://host/a'", 2, "unsupported URL scheme");
    assert_diagnostic("metrics = '${A'", 2, "has no closing `}`");
    assert_diagnostic("metrics = '${PREHEAT_TEST_UNSET}'", 2, "PREHEAT_TEST_UNSET is not set");
}

#[test]
fn invalid_table_settings_are_rejected() {
    assert_diagnostic("[logs]\npaths = 'a/***'", 3, "invalid glob");
    assert_diagnostic("[logs]\nnginx = '$request'\nformat = 'json'", 4, "set only one of `format`");
    assert_diagnostic("[logs]\nregex = '('", 3, "unclosed group");
    assert_diagnostic("[logs]\nnames = { uri = 'u' }", 3, "unknown column `uri`");
    assert_diagnostic("[logs]\ntime = ['a', 'b', 'c']", 3, "`logs.time` takes one field");
    assert_diagnostic("[logs]\ntime_format = '%Q'", 3, "strftime pattern");
    assert_diagnostic("[logs]\nencoding = 'utf-16'", 3, "expected an encoding");
    assert_diagnostic("[logs]\nkeep = 'utc_date'", 3, "cannot store a field named `utc_date`");
    assert_diagnostic("[rank]\ncoverage = 80", 3, "expected a fraction from 0 to 1");
    assert_diagnostic("[rank]\ntop = 5\ncoverage = 0.5", 4, "set only one of `coverage`");
    assert_diagnostic("[rank]\ncoverage = 0", 3, "`rank.coverage` must be greater than 0");
    assert_diagnostic("[rank]\ntop_share = 0", 3, "`rank.top_share` must be greater than 0");
    assert_diagnostic("[load]\nsettle = '2m'", 2, "`load.probation` (60s) must be longer than `load.settle` (120s)");
    assert_diagnostic("[load]\nconnections = 65", 3, "at most 64");
    assert_diagnostic("[load]\nmax_value = -1", 3, "expected a size");
    assert_diagnostic("[database]\nurl = 'x'\ntimeout = '0s'", 4, "at least 1ms");
    assert_diagnostic("[redis]\nurl = 'x'\nlease = '499ms'", 4, "at least 500ms");
    assert_diagnostic("[redis]\nurl = 'x'\ntimeout = '0s'", 4, "`redis.timeout` must be greater than 0");
}

#[test]
fn invalid_routes_are_rejected() {
    let too_many_parameters: String = (0..17).map(|index| format!("/{{p{index}}}")).collect();
    let cases = [
        ("'GET https://shop/p'", "expected a method and a path"),
        ("'/**/a'", "`**` is only valid at the end"),
        ("'/{id'", "`{` has no closing `}`"),
        ("'/{id:float}'", "invalid type `float`"),
        ("'/{1d}'", "invalid parameter name `1d`"),
        ("['/{id:int}', '/a/{id}']", "`id` has conflicting types"),
        ("'/{id}/{id}'", "`id` is captured more than once"),
        ("['/{id}', '/a']", "route `/a` does not capture `id`"),
        (&format!("'{too_many_parameters}'"), "17 parameters"),
    ];
    for (routes, expected) in cases {
        assert_diagnostic(&format!("[[cache]]\nname = 'c'\nmatch = {routes}"), 4, expected);
    }
}

#[test]
fn invalid_cache_settings_are_rejected() {
    assert_diagnostic("[[cache]]\nname = 'a b'", 3, "invalid cache name `a b`");
    assert_diagnostic("[[cache]]\nname = 'c'", 3, "exactly one source of ids");
    assert_diagnostic("[[cache]]\nname = 'c'\nids = 'SELECT :id'", 4, "`ids` takes no parameters");
    assert_diagnostic(&format_cache("[[cache]]\nname = 'Product'"), 6, "duplicate cache name `Product`");
    let cases = [
        ("command = []", "`command` is empty"),
        ("status = '9'", "expected status codes"),
        ("fields = { a = 1 }", "a table with `from`"),
        ("fields = { a-b = 'x' }", "invalid parameter name `a-b`"),
        ("defaults = { page = 1 }", "`page` in `defaults`"),
        ("sql = 'SELECT :sku'", "`:sku` is not a parameter"),
        ("sql = 'SELECT 1'", "add `WHERE id IN (:id)`"),
        ("bloom = { key = 'b', sql = 'SELECT :id' }", "`bloom.sql` takes no parameters"),
        ("bloom = { key = 'b', sql = 'SELECT 1' }\nfields.a = 'a'", "one parameter, found 2"),
        ("bloom = { key = 'b', sql = 'SELECT 1', false_positives = 0.6 }", "from 1e-9 to 0.5"),
    ];
    for (settings, expected) in cases {
        assert_diagnostic(&format_cache(settings), 5, expected);
    }
    let text_id_cache = "[[cache]]\nname = 'c'\nmatch = '/{id}'\nbloom = { key = 'b', sql = 'SELECT 1' }";
    assert_diagnostic(text_id_cache, 5, "`application_adds = true`");
}

#[test]
fn invalid_entry_settings_are_rejected() {
    let cases = [
        ("ttl = 'never'", "`expire = false`"),
        ("ttl = '999ms'", "at least 1s"),
        ("prefix = { hex = 'f' }", "expected a string, or bytes"),
        ("key = 'a}'", "unmatched brace"),
        ("key = '{}'", "placeholder without a name"),
        ("key = '{id|default}'", "unknown filter `default`: expected one of default:TEXT, format:PATTERN, lower"),
        ("key = '{id|format:%Q}'", "`%Q` is not a strftime pattern"),
        ("key = '{now}'\nttl = '1h'", "`key` cannot contain `{now}`"),
        ("[[cache.entry]]\nttl = '1h'", "an entry needs a `key`"),
        ("entry = [{ key = 'k' }]", "an entry needs a `ttl`"),
    ];
    for (settings, expected) in cases {
        assert_diagnostic(&format_cache(settings), 5, expected);
    }
}

#[test]
fn settings_that_conflict_with_entry_are_rejected() {
    let cases = [
        ("encoding = 'text'", "needs a string `value`"),
        ("encoding = 'hash'\nprefix = 'x'", "does not support `prefix`"),
        ("command = ['x']\nentry = [{ key = 'other' }]", "one entry per id"),
        ("absent = { value = '', ttl = '1m' }", "`name` is not one"),
        ("copies = { key = '{copy}', count = 2, top = 1 }", "`application_deletes = true`"),
        ("copies = { key = 'c', count = 2, top = 1 }\nimmutable = true", "must contain `{copy}`"),
    ];
    for (settings, expected) in cases {
        assert_diagnostic(&format_cache(&format!("key = '{{name}}'\nttl = '1h'\n{settings}")), 7, expected);
    }
}

#[test]
fn load_validation_names_missing_or_invalid_setting() {
    let entry = "key = 'k'\nttl = '1h'";
    let command_cache = format_cache(&format!("{entry}\ncommand = ['x']"));
    let cases = [
        (String::new(), "add a [[cache]] table"),
        (format_cache(""), "needs `key` and `ttl`"),
        (format_cache(entry), "needs `sql` or `command`"),
        (format_cache(&format!("{entry}\nsql = 'SELECT :id'")), "needs a [database] table"),
        (command_cache.clone(), "needs a [redis] table"),
        (format!("{command_cache}\n[redis]\nurl = 'http://cache'"), "redis.url has an unsupported scheme"),
        (format!("{command_cache}\n[redis]\nurl = 'redis://user:12/3@cache'"), "redis.url is not a URL"),
    ];
    for (settings, expected) in cases {
        let message = parse_settings(&settings).unwrap().validate_for_load().unwrap_err().to_string();
        assert!(message.contains(expected), "expected `{expected}`: {message}");
    }
}

#[test]
fn diagnostics_and_debug_output_omit_passwords() {
    let invalid_lines = [
        "url = redis://:hunter2@cache",
        "redis://:hunter2@cache",
        "password = hunter2",
        "password = 24681357",
        "sentinels = 'redis://:hunter2@cache'",
    ];
    for line in invalid_lines {
        let message = parse_settings(&format!("[redis]\n{line}")).unwrap_err().to_string();
        assert!(message.starts_with("/jobs/shop.toml:3: ") && !message.contains("hunter2"), "{message}");
        assert!(!message.contains("24681357"), "{message}");
    }
    let job = parse_settings("[redis]\nurl = 'redis://:hunter2@cache'").unwrap();
    assert!(!format!("{job:?}").contains("hunter2"));
}
