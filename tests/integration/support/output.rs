//! Assertions on a finished process.

use serde_json::Value;

/// The members of an ingest report whose sum must equal `lines`.
const LINE_OUTCOMES: &str = "events rejected skipped";
/// The members of a load report whose sum must equal `planned`.
pub const LOAD_OUTCOMES: &str = "written renewed replaced marked kept absent removed changed invalidated duplicate invalid \
                            too_big no_room unverified not_reached";

#[derive(Debug)]
pub struct Output {
    /// -1 if a signal terminated the process.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Output {
        Output {
            exit_code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Output {
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Output {
        assert_eq!(self.exit_code, expected, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_output_contains(self, text: &str) -> Output {
        assert!(self.contains_text(text), "expected `{text}` in:\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_output_excludes(self, text: &str) -> Output {
        assert!(!self.contains_text(text), "unexpected `{text}` in:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Parses stdout, and asserts that the outcome counts of each stage in it sum to that stage's total.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        let json: Value = serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"));
        if let Some(report) = json.get("ingest") {
            assert_outcomes_sum_to_total(report, LINE_OUTCOMES, "lines");
        }
        if let Some(report) = json.get("load") {
            assert_outcomes_sum_to_total(report, LOAD_OUTCOMES, "planned");
        }
        json
    }

    fn contains_text(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }
}

#[track_caller]
fn assert_outcomes_sum_to_total(report: &Value, outcome_names: &str, total_name: &str) {
    let sum: u64 = outcome_names.split(' ').map(|name| report[name].as_u64().unwrap()).sum();
    assert_eq!(report[total_name], sum, "the outcomes do not sum to `{total_name}`: {report}");
}
