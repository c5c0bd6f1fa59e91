//! Finds the `value` template that turns each sampled row into the application's entry for it.

use chrono_tz::Tz;
use indexmap::IndexSet;

use crate::config::Encoding;
use crate::config::template::{Builtin, ValueTemplate};
use crate::encode::{self, CLASS_MEMBER, TemplateContext, Value};

/// Of the filters that match equally many entries, the first is chosen.
const FILTERS: [&str; 15] = [
    "",
    "|bool",
    "|int",
    "|float",
    "|text",
    "|decimal",
    "|decimal:2",
    "|decimal:2|text",
    "|date",
    "|time",
    "|datetime",
    "|utc",
    "|uuid",
    "|json",
    "|unix_ms",
];
/// Each filter for `{deadline}`, with its units per second.
const DEADLINE_FILTERS: [(&str, u64); 3] = [("unix", 1), ("unix_ms", 1000), ("ticks", 10_000_000)];
const DEADLINE_TOLERANCE_SECONDS: u64 = 60;
/// The members whose value is copied into the job. No other is, because it could be private or vary between rows.
const CONSTANT_MEMBERS: [&str; 3] = [CLASS_MEMBER, "@class", "sldexp"];
/// The other entries may be stale.
const MIN_MATCH_PERCENT: usize = 70;

/// A part of an application's entry, with the entry's row and expiry time.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    pub value: &'a Value,
    pub row: &'a Value,
    pub deadline_ms: i64,
}

pub struct InferredValue {
    /// `None` if the entries are the rows.
    pub template: Option<toml::Value>,
    pub column_names: IndexSet<String>,
    /// The members that the template omits, because no column has their values.
    pub unmatched_paths: Vec<String>,
}

/// Returns `None` if no part of the entries comes from a column. The query always selects `id_column`.
pub fn infer_value(encoding: Encoding, observations: &[Observation], id_column: &str) -> Option<InferredValue> {
    let mut inference = Inference { encoding, column_names: IndexSet::new(), unmatched_paths: Vec::new() };
    let template = inference.infer_template("", observations)?;
    let Inference { mut column_names, unmatched_paths, .. } = inference;
    if column_names.is_empty() {
        return None;
    }
    column_names.insert(id_column.into());
    let identity = column_names.iter().map(|name| (name.clone(), format_placeholder(name, "").into()));
    let is_identity = template == toml::Value::Table(identity.collect());
    Some(InferredValue { template: (!is_identity).then_some(template), column_names, unmatched_paths })
}

pub fn escape_braces(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

fn format_placeholder(column_name: &str, filters: &str) -> String {
    let namespace = if Builtin::from_name(column_name).is_some() { "row." } else { "" };
    format!("{{{namespace}{column_name}{filters}}}")
}

/// Makes `created_at`, `createdAt` and `CreatedAt` equal.
fn normalize_name(name: &str) -> String {
    name.to_lowercase().replace('_', "")
}

fn render_template(text: &str, observation: &Observation) -> Option<Value> {
    let context = TemplateContext {
        parameters: &[],
        parameter_values: &[],
        rows: std::slice::from_ref(observation.row),
        now_ms: 0,
        deadline_ms: observation.deadline_ms,
        timezone: Tz::UTC,
    };
    Some(context.render_value(&ValueTemplate::String(text.to_owned().try_into().ok()?)).ok()?.into_owned())
}

fn parse_number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    str::from_utf8(&value.to_text()).ok()?.parse().ok()
}

fn find_deadline(observations: &[Observation]) -> Option<String> {
    DEADLINE_FILTERS.into_iter().find_map(|(filter, units_per_second)| {
        let template = format!("{{builtin.deadline|{filter}}}");
        let is_match = |observation: &Observation| {
            let expected = render_template(&template, observation).and_then(|value| parse_number::<i64>(&value));
            let difference = expected.zip(parse_number(observation.value)).map(|(left, right)| left.abs_diff(right));
            difference.is_some_and(|difference| difference / units_per_second <= DEADLINE_TOLERANCE_SECONDS)
        };
        observations.iter().all(is_match).then(|| template.clone())
    })
}

/// Returns the observations in which `select` finds a part.
fn select_parts<'a>(
    observations: &[Observation<'a>],
    select: impl Fn(&'a Value) -> Option<&'a Value>,
) -> Vec<Observation<'a>> {
    let select_part =
        |observation: &Observation<'a>| Some(Observation { value: select(observation.value)?, ..*observation });
    observations.iter().filter_map(select_part).collect()
}

struct Inference {
    encoding: Encoding,
    column_names: IndexSet<String>,
    unmatched_paths: Vec<String>,
}

impl Inference {
    fn infer_template(&mut self, path: &str, observations: &[Observation]) -> Option<toml::Value> {
        let name = path.rsplit('.').next().unwrap_or_default();
        let example = observations.iter().map(|observation| observation.value).find(|value| **value != Value::Null);
        let copy_text = |value: &Value| toml::Value::from(escape_braces(&String::from_utf8_lossy(&value.to_text())));
        if CONSTANT_MEMBERS.contains(&name) {
            return example.map(copy_text);
        }
        if let Some(placeholder) = self.find_column(name, observations).or_else(|| find_deadline(observations)) {
            return Some(placeholder.into());
        }
        match example? {
            Value::Map(_) => Some(self.infer_members(path, observations)),
            // Jackson's form of a value with its class.
            Value::List(items) if items.len() == 2 && items[0].to_text().starts_with(b"java.") => {
                let parts = select_parts(observations, |value| match value {
                    Value::List(items) => items.get(1),
                    _ => None,
                });
                Some(vec![copy_text(&items[0]), self.infer_template(path, &parts)?].into())
            }
            _ => None,
        }
    }

    fn infer_members(&mut self, path: &str, observations: &[Observation]) -> toml::Value {
        let mut names = IndexSet::new();
        for observation in observations {
            if let Value::Map(members) = observation.value {
                names.extend(members.iter().map(|(name, _)| &**name));
            }
        }
        let mut table = toml::Table::new();
        for name in names {
            let member_path = if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
            match self.infer_template(&member_path, &select_parts(observations, |value| value.get_member(name))) {
                Some(template) => _ = table.insert(escape_braces(name), template),
                None => self.unmatched_paths.push(member_path),
            }
        }
        table.into()
    }

    /// A column of another name is considered only if the values vary, because constants match by coincidence.
    fn find_column(&mut self, member_name: &str, observations: &[Observation]) -> Option<String> {
        let first = observations.first()?;
        let Value::Map(columns) = first.row else { return None };
        let has_variation = observations.iter().any(|observation| observation.value != first.value);
        let has_same_name = |name: &str| normalize_name(name) == normalize_name(member_name);
        let mut names: Vec<&str> = columns.iter().map(|(name, _)| &**name).collect();
        names.retain(|name| has_variation || has_same_name(name));
        names.sort_by_key(|name| !has_same_name(name));
        for name in names {
            let placeholders = FILTERS.iter().rev().map(|filters| format_placeholder(name, filters));
            let scored = placeholders.filter_map(|text| Some((self.count_matches(&text, observations)?, text)));
            let Some((match_count, placeholder)) = scored.max_by_key(|(match_count, _)| *match_count) else { continue };
            if 100 * match_count >= MIN_MATCH_PERCENT * observations.len() {
                self.column_names.insert(name.into());
                return Some(placeholder);
            }
        }
        None
    }

    /// Returns `None` if `template` fails for a row.
    fn count_matches(&self, template: &str, observations: &[Observation]) -> Option<usize> {
        let mut match_count = 0;
        for observation in observations {
            let rendered = render_template(template, observation)?;
            match_count += usize::from(self.is_same_when_encoded(&rendered, observation.value));
        }
        Some(match_count)
    }

    fn is_same_when_encoded(&self, rendered: &Value, actual: &Value) -> bool {
        if matches!(self.encoding, Encoding::Text | Encoding::Hash) {
            return rendered.to_text() == actual.to_text();
        }
        let payload = encode::encode_payload(self.encoding, rendered).ok();
        let Some(expected) = payload.and_then(|payload| encode::decode_payload(self.encoding, &payload)) else {
            return false;
        };
        let has_one_number_type = matches!(self.encoding, Encoding::Json | Encoding::Msgpack);
        if has_one_number_type && expected.get_type_name() == "number" && actual.get_type_name() == "number" {
            return parse_number::<f64>(&expected) == parse_number(actual);
        }
        expected == *actual
    }
}
