//! Prevents a job from replacing the events, counts or plan of another job that has the same `store`.

use anyhow::Result;

use crate::common::error::usage_error;
use crate::config::{Job, compute_digest};
use crate::store::{Manifest, Owner};

/// Records `job` as the owner of the store's counts.
pub fn set_owner(job: &Job, manifest: &mut Manifest) -> Result<()> {
    let path = std::path::absolute(&job.path)?.to_string_lossy().into_owned();
    let retention_seconds = job.retention.map(|retention| retention.as_secs());
    manifest.owner = Some(Owner { name: job.name.clone(), path, retention_seconds });
    Ok(())
}

/// Fails if `job` would change the counts of another job, or expire events that the other job retains.
pub fn claim_counts(job: &Job, manifest: &mut Manifest) -> Result<()> {
    let Some(owner) = find_other_owner(job, manifest) else {
        return set_owner(job, manifest);
    };
    if !super::recount::are_counts_current(job, manifest) {
        return Err(build_conflict_error(job, owner, "caches differ"));
    }
    let has_shorter_retention = job
        .retention
        .is_some_and(|retention| owner.retention_seconds.is_none_or(|seconds| retention.as_secs() < seconds));
    if has_shorter_retention {
        return Err(build_conflict_error(job, owner, "`retain` is longer"));
    }
    Ok(())
}

/// Fails if `job` would replace another job's plan with one that has different `[rank]` settings.
pub fn check_rank_settings(job: &Job, manifest: &Manifest) -> Result<()> {
    let has_different_settings = manifest
        .get_current_generation()
        .is_some_and(|current| current.rule != job.rank.cutoff_rule || current.method != job.rank.method);
    match find_other_owner(job, manifest) {
        Some(owner) if has_different_settings => Err(build_conflict_error(job, owner, "`[rank]` settings differ")),
        _ => Ok(()),
    }
}

fn build_conflict_error(job: &Job, owner: &Owner, difference: &str) -> anyhow::Error {
    usage_error!(
        "the store belongs to the job `{}` in {}, whose {difference}: give {} its own `store` and `name` or, if it \
         replaces that job, run `preheat repair --take-over`",
        owner.name,
        owner.path,
        job.path.display()
    )
}

fn find_other_owner<'a>(job: &Job, manifest: &'a Manifest) -> Option<&'a Owner> {
    manifest.owner.as_ref().filter(|owner| is_other_job(job, owner, manifest))
}

fn is_other_job(job: &Job, owner: &Owner, manifest: &Manifest) -> bool {
    // A copy can have the same name. So can a new release of the job in another directory, which retains its caches.
    let removes_cache = manifest.counting_digests.keys().any(|name| job.find_cache_index(name).is_none());
    let is_same_directory = std::path::Path::new(&owner.path).parent() == Some(&job.directory);
    let has_different_file =
        || std::fs::read_to_string(&owner.path).is_ok_and(|text| compute_digest(&text) != job.digest);
    let is_same_path = std::path::absolute(&job.path).is_ok_and(|path| path.as_os_str() == owner.path.as_str());
    owner.name != job.name || !is_same_path && (removes_cache || is_same_directory) && has_different_file()
}
