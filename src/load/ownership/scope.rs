//! Separates the records in Redis of jobs that have one name, such as `shop/job.toml` and `blog/job.toml`.

use anyhow::Result;
use regex::bytes::RegexSet;
use serde::{Deserialize, Serialize};

use crate::config::pattern::ParameterType;
use crate::config::template::{Placeholder, Template, TemplatePart};
use crate::config::{CacheConfig, Job};
use crate::redis::compute_job_tag;

/// A digest of the store's location.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OwnerTag(u64);

pub struct JobScope {
    /// `None` for a job that sets its own `name`, which identifies it on any machine.
    pub tag: Option<OwnerTag>,
    /// Matches the keys that the templates of each cache can yield.
    key_patterns: Vec<RegexSet>,
}

impl JobScope {
    pub fn from_config(job: &Job) -> Result<JobScope> {
        let build_patterns = |cache: &CacheConfig| {
            RegexSet::new(cache.entries.iter().map(|config| build_key_pattern(cache, &config.key)))
        };
        Ok(JobScope {
            tag: compute_job_tag(job).map(OwnerTag),
            key_patterns: job.caches.iter().map(build_patterns).collect::<Result<_, _>>()?,
        })
    }

    /// Whether a record with this tag can be the job's. One that names a key must also pass [`JobScope::matches_key`].
    pub fn accepts_tag(&self, tag: Option<OwnerTag>) -> bool {
        tag.is_none() || tag == self.tag
    }

    pub fn matches_key(&self, key: &[u8]) -> bool {
        self.find_cache_index(key).is_some()
    }

    pub fn find_cache_index(&self, key: &[u8]) -> Option<usize> {
        self.key_patterns.iter().position(|patterns| patterns.is_match(key))
    }
}

fn build_key_pattern(cache: &CacheConfig, template: &Template) -> String {
    let is_integer = |placeholder: &Placeholder| {
        let parameter = cache.parameters.iter().find(|parameter| parameter.name == placeholder.name);
        placeholder.filters.is_empty() && parameter.is_some_and(|parameter| parameter.kind == ParameterType::Int)
    };
    let convert_part = |part: &TemplatePart| match part {
        TemplatePart::Literal(text) => regex::escape(text),
        TemplatePart::Placeholder(placeholder) if is_integer(placeholder) => "-?[0-9]+".into(),
        TemplatePart::Placeholder(_) => "(?s-u:.*)".into(),
    };
    format!("^{}$", template.parts.iter().map(convert_part).collect::<String>())
}
