//! The UTC offsets of the session's time zone, in which the server sends a `TIMESTAMP`.
//!
//! Setting the session to UTC would change `NOW()` in the job's SQL. The zone `SYSTEM` has no name that identifies its
//! rules, so they are read from the server.

use chrono::{FixedOffset, NaiveDateTime};
use mysql::Conn;
use mysql::prelude::Queryable;

use crate::hydrate::sql::database::driver::DatabaseError;

/// No zone keeps an offset for less time.
const PROBE_INTERVAL_SECONDS: usize = 20 * 86_400;
/// The range of `TIMESTAMP`, in seconds since the Unix epoch.
const PROBE_RANGE: std::ops::Range<i64> = 86_400..i32::MAX as i64;

/// A change of offset after `start_time`, and no later than `end_time`.
struct Transition {
    start_time: i64,
    end_time: i64,
    old_offset: i64,
    new_offset: i64,
}

pub struct SessionZone {
    initial_offset: i64,
    transitions: Vec<Transition>,
}

/// Returns the offset in seconds at each of `times`.
fn query_offsets(connection: &mut Conn, times: &[i64]) -> Result<Vec<i64>, DatabaseError> {
    let expressions: Vec<_> = times
        .iter()
        .map(|time| format!("TIMESTAMPDIFF(SECOND, '1970-01-01', FROM_UNIXTIME({time})) - {time}"))
        .collect();
    let list: Option<String> = connection.query_first(format!("SELECT CONCAT_WS(',', {})", expressions.join(",")))?;
    let offsets: Vec<i64> = list.unwrap_or_default().split(',').filter_map(|offset| offset.parse().ok()).collect();
    if offsets.len() != times.len() {
        return Err(DatabaseError::Permanent("cannot read the UTC offsets of the session's time zone".into()));
    }
    Ok(offsets)
}

impl SessionZone {
    pub fn query_server(connection: &mut Conn) -> Result<SessionZone, DatabaseError> {
        let times: Vec<_> = PROBE_RANGE.step_by(PROBE_INTERVAL_SECONDS).collect();
        let offsets = query_offsets(connection, &times)?;
        let build_transition = |index: usize| Transition {
            start_time: times[index - 1],
            end_time: times[index],
            old_offset: offsets[index - 1],
            new_offset: offsets[index],
        };
        let mut transitions: Vec<_> =
            (1..times.len()).filter(|&index| offsets[index] != offsets[index - 1]).map(build_transition).collect();
        // Bisect all intervals at once.
        while transitions.iter().any(|transition| transition.end_time - transition.start_time > 1) {
            let midpoints: Vec<_> =
                transitions.iter().map(|transition| transition.start_time.midpoint(transition.end_time)).collect();
            let offsets = query_offsets(connection, &midpoints)?;
            for ((transition, midpoint), offset) in transitions.iter_mut().zip(midpoints).zip(offsets) {
                if offset == transition.old_offset {
                    transition.start_time = midpoint;
                } else {
                    transition.end_time = midpoint;
                }
            }
        }
        Ok(SessionZone { initial_offset: offsets[0], transitions })
    }

    /// Returns `Z` or an offset such as `+02:00`. A local time that occurs twice is the earlier instant.
    pub fn format_offset(&self, local_time: NaiveDateTime) -> String {
        let local_seconds = local_time.and_utc().timestamp();
        let past_count =
            self.transitions.partition_point(|transition| transition.end_time + transition.old_offset <= local_seconds);
        let seconds =
            self.transitions[..past_count].last().map_or(self.initial_offset, |transition| transition.new_offset);
        FixedOffset::east_opt(seconds as i32).filter(|_| seconds != 0).map_or("Z".into(), |offset| offset.to_string())
    }
}
