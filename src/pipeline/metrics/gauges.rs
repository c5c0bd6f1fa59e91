//! Every metric's name, help text and value. Users' alerts depend on the names and labels.

use std::collections::BTreeMap;

use crate::store::runs::{
    CacheCounts, IngestCounts, KeyOutcomeCounts, LoadCounts, RankCounts, ReplayCounts, RunRecord,
};

/// A gauge whose value is computed from a `Source`.
pub struct Gauge<Source> {
    pub name: &'static str,
    pub help: &'static str,
    /// `None` retains the value from an earlier run, if there is one.
    pub get_value: fn(&Source) -> Option<f64>,
}

/// The measurements that every stage has.
pub struct StageTiming {
    pub duration_seconds: f64,
    /// The end of the run, unless the run failed.
    pub success_epoch_seconds: Option<f64>,
}

pub fn get_end_epoch_seconds(run: &RunRecord) -> f64 {
    run.start_time.timestamp() as f64 + run.duration_seconds.round()
}

/// Labelled with `command`.
pub const COMMAND_GAUGES: &[Gauge<RunRecord>] = &[
    Gauge {
        name: "preheat_last_run_timestamp_seconds",
        help: "Unix time at which the last run of the command ended.",
        get_value: |run| Some(get_end_epoch_seconds(run)),
    },
    Gauge {
        name: "preheat_last_run_duration_seconds",
        help: "Duration of the last run of the command.",
        get_value: |run| Some(run.duration_seconds),
    },
    Gauge {
        name: "preheat_last_run_exit_code",
        help: "Exit code of the last run: 0 success, 1 failure, 3 warning, 4 lock held.",
        get_value: |run| run.outcome.to_exit_status().map(|status| u8::from(status).into()),
    },
];

/// Labelled with `stage`.
pub const STAGE_GAUGES: &[Gauge<StageTiming>] = &[
    Gauge {
        name: "preheat_last_success_timestamp_seconds",
        help: "Unix time at which the last successful run with the stage ended.",
        get_value: |stage| stage.success_epoch_seconds,
    },
    Gauge {
        name: "preheat_stage_duration_seconds",
        help: "Duration of the last run of the stage.",
        get_value: |stage| Some(stage.duration_seconds),
    },
];

pub const INGEST_GAUGES: &[Gauge<IngestCounts>] = &[
    Gauge {
        name: "preheat_ingest_lines",
        help: "`lines` of the last ingest.",
        get_value: |ingest| Some(ingest.line_count as f64),
    },
    Gauge {
        name: "preheat_ingest_events",
        help: "`events` of the last ingest.",
        get_value: |ingest| Some(ingest.event_count as f64),
    },
    Gauge {
        name: "preheat_ingest_rejected",
        help: "`rejected` of the last ingest.",
        get_value: |ingest| Some(ingest.rejected_line_count as f64),
    },
    Gauge {
        name: "preheat_ingest_skipped",
        help: "`skipped` of the last ingest.",
        get_value: |ingest| Some(ingest.skipped_line_count as f64),
    },
    Gauge {
        name: "preheat_ingest_waiting",
        help: "`waiting` of the last ingest.",
        get_value: |ingest| Some(ingest.pending_line_count as f64),
    },
    Gauge {
        name: "preheat_ingest_files_read",
        help: "`files_read` of the last ingest.",
        get_value: |ingest| Some(ingest.read_file_count as f64),
    },
    Gauge {
        name: "preheat_ingest_files_unchanged",
        help: "`files_unchanged` of the last ingest.",
        get_value: |ingest| Some(ingest.unchanged_file_count as f64),
    },
    Gauge {
        name: "preheat_ingest_files_refused",
        help: "`files_refused` of the last ingest.",
        get_value: |ingest| Some(ingest.refused_file_count as f64),
    },
    Gauge {
        name: "preheat_newest_event_timestamp_seconds",
        help: "Unix time of the newest stored event.",
        get_value: |ingest| ingest.newest_event_time.map(|time| time.timestamp() as f64),
    },
];

pub const RANK_GAUGES: &[Gauge<RankCounts>] = &[
    Gauge {
        name: "preheat_rank_generation",
        help: "`generation` of the last rank.",
        get_value: |rank| Some(rank.generation as f64),
    },
    Gauge {
        name: "preheat_rank_periods_ranked",
        help: "`periods_ranked` of the last rank.",
        get_value: |rank| Some(rank.ranked_period_count as f64),
    },
    Gauge {
        name: "preheat_rank_planned",
        help: "`planned` of the last rank.",
        get_value: |rank| Some(rank.planned_id_count as f64),
    },
];

/// Labelled with `cache`.
pub const CACHE_GAUGES: &[Gauge<CacheCounts>] = &[
    Gauge {
        name: "preheat_cache_keys",
        help: "`keys` of the cache in the last rank.",
        get_value: |cache| Some(cache.skew.keys as f64),
    },
    Gauge {
        name: "preheat_cache_hits",
        help: "`hits` of the cache in the last rank.",
        get_value: |cache| Some(cache.skew.hits as f64),
    },
    Gauge {
        name: "preheat_cache_hot_keys",
        help: "`hot_keys` of the cache in the last rank.",
        get_value: |cache| Some(cache.skew.hot_keys as f64),
    },
    Gauge {
        name: "preheat_cache_hot_hits",
        help: "`hot_hits` of the cache in the last rank.",
        get_value: |cache| Some(cache.skew.hot_hits as f64),
    },
    Gauge {
        name: "preheat_cache_planned",
        help: "`planned` of the cache in the last rank.",
        get_value: |cache| Some(cache.planned_id_count as f64),
    },
    Gauge {
        name: "preheat_cache_backtested_coverage",
        help: "`backtested_coverage` of the cache in the last rank.",
        get_value: |cache| cache.backtested_coverage,
    },
    Gauge {
        name: "preheat_cache_last_plan_coverage",
        help: "`last_plan_coverage` of the cache in the last rank.",
        get_value: |cache| cache.last_plan_coverage,
    },
];

pub const LOAD_GAUGES: &[Gauge<LoadCounts>] = &[
    Gauge {
        name: "preheat_load_generation",
        help: "`generation` of the last load.",
        get_value: |load| load.generation.map(|generation| generation as f64),
    },
    Gauge {
        name: "preheat_load_planned",
        help: "`planned` of the last load.",
        get_value: |load| Some(load.planned_key_count as f64),
    },
    Gauge {
        name: "preheat_load_bytes",
        help: "`bytes` of the last load.",
        get_value: |load| Some(load.byte_count as f64),
    },
    Gauge {
        name: "preheat_load_pinned",
        help: "`pinned` of the last load.",
        get_value: |load| Some(load.pinned_key_count as f64),
    },
    Gauge {
        name: "preheat_load_unpinned",
        help: "`unpinned` of the last load.",
        get_value: |load| Some(load.unpinned_key_count as f64),
    },
    Gauge {
        name: "preheat_load_planned_coverage",
        help: "`planned_coverage` of the last load.",
        get_value: |load| load.planned_coverage,
    },
    Gauge { name: "preheat_load_coverage", help: "`coverage` of the last load.", get_value: |load| load.coverage },
    Gauge {
        name: "preheat_load_slowed_seconds",
        help: "`slowed_seconds` of the last load.",
        get_value: |load| Some(load.throttled_seconds),
    },
];

/// Labelled with `outcome`.
pub const KEY_OUTCOME_GAUGES: &[Gauge<u64>] = &[Gauge {
    name: "preheat_load_keys",
    help: "Number of keys in the last load, by outcome.",
    get_value: |&key_count| Some(key_count as f64),
}];

pub const REPLAY_GAUGES: &[Gauge<ReplayCounts>] = &[
    Gauge {
        name: "preheat_replay_planned",
        help: "`planned` of the last replay.",
        get_value: |replay| Some(replay.planned_url_count as f64),
    },
    Gauge {
        name: "preheat_replay_slowed_seconds",
        help: "`slowed_seconds` of the last replay.",
        get_value: |replay| Some(replay.throttled_seconds),
    },
];

/// Labelled with `outcome`.
pub const URL_OUTCOME_GAUGES: &[Gauge<u64>] = &[Gauge {
    name: "preheat_replay_urls",
    help: "Number of URLs in the last replay, by outcome.",
    get_value: |&url_count| Some(url_count as f64),
}];

/// Maps each value of the `outcome` label to its key count.
pub fn label_key_outcomes(counts: &KeyOutcomeCounts) -> BTreeMap<&'static str, u64> {
    BTreeMap::from([
        ("written", counts.written),
        ("renewed", counts.renewed),
        ("replaced", counts.replaced),
        ("marked", counts.negative_cached),
        ("kept", counts.skipped),
        ("absent", counts.absent),
        ("removed", counts.removed),
        ("changed", counts.changed),
        ("invalidated", counts.invalidated),
        ("duplicate", counts.duplicate),
        ("invalid", counts.invalid),
        ("too_big", counts.too_large),
        ("no_room", counts.out_of_memory),
        ("unverified", counts.unverified),
        ("not_reached", counts.not_reached),
    ])
}
