//! Existing stores contain these digests. The expected values are from manifests that version 0.1.0 wrote.

use super::{JOB_PATH, Job};
use crate::config::{CutoffRule, RankingMethod};

const MINIMAL_JOB: &str = "store = \"store2\"\n[[cache]]\nname = \"product\"\nmatch = \"GET /p/{id:int}\"\n";

/// Sets everything that the counting digest includes.
const FULL_JOB: &str = r#"store = "store"
timezone = "europe/berlin"
[logs]
encoding = "gbk"
[rank]
period = "hour"
[[cache]]
name = "product"
match = ["GET /p/{id:int}?lang={lang}", "/q/{id:int}/**"]
fields = { tenant = { from = "host", default = 7, pattern = '^(\w+)' }, size = "bytes:int" }
defaults = { lang = "中", size = 1 }
status = [200, "3xx"]
host = "example.com"
"#;

fn compute_first_counting_digest(text: &str) -> String {
    let job = Job::parse(text, JOB_PATH.as_ref()).unwrap();
    job.compute_counting_digest(&job.caches[0])
}

#[test]
fn job_digest_matches_release() {
    assert_eq!(Job::parse(MINIMAL_JOB, JOB_PATH.as_ref()).unwrap().digest, "3447ef6255e2d8c6");
    assert_eq!(Job::parse(FULL_JOB, JOB_PATH.as_ref()).unwrap().digest, "94688167e3acf215");
}

#[test]
fn counting_digest_matches_release() {
    assert_eq!(compute_first_counting_digest(MINIMAL_JOB), "1b2a81595c54329b");
    assert_eq!(compute_first_counting_digest(FULL_JOB), "4fd13657f9ec3223");
}

#[test]
fn counting_digest_ignores_load_settings() {
    let loadable_job = format!("{MINIMAL_JOB}key = 'product:{{id}}'\nttl = '1h'\n");
    assert_eq!(compute_first_counting_digest(&loadable_job), compute_first_counting_digest(MINIMAL_JOB));
}

#[test]
fn debug_output_in_ranking_digests_matches_release() {
    let rules = [CutoffRule::Coverage(0.8), CutoffRule::Top(5), CutoffRule::TopShare(0.2)];
    assert_eq!(format!("{rules:?}"), "[Coverage(0.8), Top(5), TopShare(0.2)]");
    assert_eq!(format!("{:?}", [RankingMethod::Last, RankingMethod::Forecast]), "[Last, Forecast]");
}
