//! Formats the `[[cache]]` table of a generated job.

use humantime::format_duration;

use super::entry_inference::{EntryInference, InferredEntry};
use super::job_text::{comment_out, format_id_setting, quote_toml};
use super::proposal::{CacheProposal, IdSource};
use super::value_inference::{InferredValue, escape_braces};
use crate::config::Encoding;
use crate::setup::schema_discovery::QueryProposal;

const REPLAY_SETTING: &str = "\
replay = { url = \"${APPLICATION_URL}\" }  # a page cache also needs what clients send: headers = { Host = \"…\" }\n";
const DEFAULT_TTL: &str = "28h";

/// What is known about one cache.
pub struct CacheTable {
    pub proposal: CacheProposal,
    /// Further routes whose ids have the same keys.
    pub merged_routes: Vec<String>,
    pub parameters: Vec<String>,
    /// Whether a database was searched for `query`.
    pub has_database: bool,
    pub query: Option<QueryProposal>,
    /// `None` if Redis was not inspected.
    pub entry: Option<EntryInference>,
}

impl CacheTable {
    pub fn new(proposal: CacheProposal) -> CacheTable {
        CacheTable {
            proposal,
            merged_routes: Vec::new(),
            parameters: Vec::new(),
            has_database: false,
            query: None,
            entry: None,
        }
    }

    /// Logs of Redis commands or of clicks have no URL to replay.
    pub fn is_replayed(&self) -> bool {
        let has_url = matches!(&self.proposal.id_source, IdSource::Route(route) if route.trim_start_matches("GET ").starts_with('/'));
        has_url && matches!(self.entry, Some(EntryInference::NeedsReplay(_)))
    }

    /// Whether both Redis and the database were searched for the cache's ids, and neither has them.
    pub fn is_unsupported(&self) -> bool {
        self.has_database && self.query.is_none() && matches!(self.entry, Some(EntryInference::NotFound(_)))
    }

    pub fn has_same_keys(&self, other: &CacheTable) -> bool {
        let Some((entry, other_entry)) = self.get_inferred_entry().zip(other.get_inferred_entry()) else {
            return false;
        };
        entry.database_number == other_entry.database_number
            && entry.pattern.prefix == other_entry.pattern.prefix
            && entry.pattern.suffix == other_entry.pattern.suffix
    }

    /// Adds the route of `other`, unless its id has another type.
    pub fn merge_route(&mut self, other: CacheProposal) {
        let (IdSource::Route(route), IdSource::Route(other_route)) = (&self.proposal.id_source, other.id_source) else {
            return;
        };
        let find_id_type = |route: &str| Some(route.split_once("{id")?.1.split_once('}')?.0.to_owned());
        if find_id_type(route) == find_id_type(&other_route) {
            self.merged_routes.push(other_route);
            self.proposal.request_share += other.request_share;
        }
    }

    pub fn get_inferred_entry(&self) -> Option<&InferredEntry> {
        let Some(EntryInference::Loadable(entry)) = &self.entry else { return None };
        Some(entry)
    }

    fn get_inferred_value(&self) -> Option<&InferredValue> {
        self.get_inferred_entry()?.value.as_ref()
    }

    /// Each note is one line.
    pub fn list_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        match &self.entry {
            Some(EntryInference::NeedsReplay(reason)) if self.is_replayed() => {
                return vec![format!("it uses `replay`, because {reason}. Set APPLICATION_URL")];
            }
            Some(EntryInference::NeedsReplay(reason)) => notes.push(format!("`sql` is unsafe, because {reason}")),
            Some(EntryInference::NotFound(reason)) => {
                notes
                    .push("no entry for its ids was found in Redis, so `key`, `encoding` and `ttl` are guesses".into());
                notes.extend(reason.map(|reason| format!("it may need `replay`, because {reason}")));
            }
            Some(EntryInference::Loadable(entry)) if entry.database_number != 0 => {
                notes.push(format!(
                    "its entries are in Redis database {0}: end REDIS_URL with /{0}",
                    entry.database_number
                ));
            }
            _ => {}
        }
        if self.has_database && self.query.is_none() {
            let note = "no table was found that has its ids in a key column: write `sql`, use `replay` if it holds \
                        pages or objects, or delete the cache";
            notes.push(note.into());
        }
        if let Some(value) = self.get_inferred_value().filter(|value| !value.unmatched_paths.is_empty()) {
            let paths: Vec<_> = value.unmatched_paths.iter().map(|path| format!("`{}`", path.escape_debug())).collect();
            notes.push(format!("no column matches {} in its entries: complete `sql` and `value`", paths.join(", ")));
        }
        notes
    }

    pub fn format_table(&self) -> String {
        let percent = 100.0 * self.proposal.request_share;
        let mut text = format!("\n# {percent:.0}% of the requests seen\n");
        text.extend(self.list_notes().iter().map(|note| format!("# Note: {note}.\n")));
        let query = self.query.as_ref().filter(|_| !self.is_replayed());
        let id_parameter = query.map_or("id", |query| &query.parameter);
        let id_setting = format_id_setting(&self.proposal.id_source, &self.merged_routes, id_parameter);
        text += &format!("[[cache]]\nname = {}\n{id_setting}\n", quote_toml(&self.proposal.name));
        if self.is_replayed() {
            return text + REPLAY_SETTING;
        }
        let parameters = query.map_or_else(|| self.parameters.clone(), |query| vec![query.parameter.clone()]);
        text += &self.format_sql_setting(&parameters);
        text + &match self.get_inferred_entry() {
            Some(entry) => format_inferred_settings(entry, &parameters[0]),
            None => format_default_settings(&self.proposal.name, &parameters),
        }
    }

    /// The setting is a comment if it is a guess, or if it would load entries that differ from the application's.
    fn format_sql_setting(&self, parameters: &[String]) -> String {
        let Some(query) = &self.query else {
            let conditions: Vec<_> = parameters.iter().map(|name| format!("{name} IN (:{name})")).collect();
            return format!("# sql = \"SELECT * FROM {} WHERE {}\"\n", self.proposal.name, conditions.join(" AND "));
        };
        let value = self.get_inferred_value();
        let sql = query.format_sql(|name| value.is_none_or(|value| value.column_names.contains(name)));
        let setting = format!("sql = {}", quote_toml(&sql));
        let is_incomplete = value.is_some_and(|value| !value.unmatched_paths.is_empty());
        if is_incomplete || matches!(self.entry, Some(EntryInference::NeedsReplay(_))) {
            return comment_out(&setting);
        }
        setting + "\n"
    }
}

fn format_default_settings(cache_name: &str, parameters: &[String]) -> String {
    let key_suffix: String = parameters.iter().map(|parameter| format!(":{{{parameter}}}")).collect();
    format!(
        r#"key = "{cache_name}{key_suffix}"  # exactly as the application spells it
# encoding = "json"  # text, msgpack, php, pickle, hash
ttl = "{DEFAULT_TTL}"
"#
    )
}

fn format_inferred_settings(entry: &InferredEntry, parameter: &str) -> String {
    let key =
        format!("{}{{{parameter}}}{}", escape_braces(&entry.pattern.prefix), escape_braces(&entry.pattern.suffix));
    let mut text = format!("key = {}  # {} such keys were found\n", quote_toml(&key), entry.pattern.id_indexes.len());
    let template = entry.value.as_ref().and_then(|value| value.template.as_ref());
    if let Some(template) = template {
        text += &format!("value = {template}\n");
    }
    // Text needs a `value`, and is the default encoding of a string.
    if entry.format.encoding != Encoding::Text {
        text += &format!("encoding = \"{}\"\n", entry.format.encoding);
    } else if template.is_none() {
        text += "value = \"{column}\"  # the entries are text: name their column\n";
    }
    if let Some(framing) = entry.format.framing {
        let affixes = [("prefix", framing.get_prefix()), ("suffix", framing.get_suffix())];
        for (name, bytes) in affixes.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            text += &format!("{name} = {{ hex = \"{}\" }}\n", hex::encode(bytes));
        }
    }
    text + &match entry.ttl {
        Some(ttl) => format!("ttl = \"{}\"  # the longest among the application's entries\n", format_duration(ttl)),
        None => format!("ttl = \"{DEFAULT_TTL}\"  # the application's entries do not expire\n"),
    }
}
