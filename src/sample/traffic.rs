//! A seeded request stream with Zipf-distributed ids, a daily cycle and popularity drift.

use std::f64::consts::TAU;
use std::io::{self, Write};

use chrono::{Days, NaiveDate, NaiveTime, TimeDelta, Utc};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Zipf};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::database::{build_slug, is_deleted};
use super::options::{LogFormat, SampleOptions};

const USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36";
const SECONDS_PER_DAY: u32 = 86_400;
/// 19:30
const PEAK_DAY_FRACTION: f64 = 19.5 / 24.0;
/// A prime multiplier that scatters consecutive ranks over the ids.
const SCATTER_PRIME: u64 = 7919;

struct Request {
    client: String,
    method: &'static str,
    target: String,
    status: u16,
    bytes: i32,
}

pub fn write_day(options: &SampleOptions, day_index: u32, output: &mut impl Write) -> io::Result<()> {
    let last_date = options.end.unwrap_or_else(|| Utc::now().date_naive() - Days::new(1));
    let date = last_date - Days::new(options.get_age_in_days(day_index).into());
    let count_lines_before = |day_index: u32| options.lines * u64::from(day_index) / u64::from(options.days);
    let line_count = count_lines_before(day_index + 1) - count_lines_before(day_index);
    let rank_distribution = Zipf::new(f64::from(options.ids), options.skew)
        .map_err(|_| io::Error::other(format!("--skew must be 0 or more, not {}", options.skew)))?;
    let mut rng = StdRng::seed_from_u64(options.seed << 16 | u64::from(day_index));
    if options.format == LogFormat::Csv {
        writeln!(output, "time,client,method,path,status,bytes,user_agent")?;
    }
    let mut written_count = 0;
    for second in 0..SECONDS_PER_DAY {
        let day_fraction = f64::from(second + 1) / f64::from(SECONDS_PER_DAY);
        let due_count = compute_cumulative_share(day_fraction, options.rhythm) * line_count as f64;
        let is_last_second = second == SECONDS_PER_DAY - 1;
        let mut cached_timestamp = None;
        while written_count < line_count && (is_last_second || written_count as f64 + 0.5 < due_count) {
            let timestamp = cached_timestamp.get_or_insert_with(|| format_timestamp(date, second, options.format));
            let rank = rank_distribution.sample(&mut rng) as u64;
            let product_id = get_product_at_rank(options, rank, f64::from(day_index) + day_fraction);
            let request = generate_request(options, product_id, &mut rng);
            write_request(&request, timestamp, options.format, output)?;
            written_count += 1;
        }
    }
    Ok(())
}

/// Returns the share of a day's requests that arrive before `day_fraction`, for a sinusoidal request rate.
fn compute_cumulative_share(day_fraction: f64, amplitude: f64) -> f64 {
    let oscillation = (TAU * (day_fraction - PEAK_DAY_FRACTION)).sin() + (TAU * PEAK_DAY_FRACTION).sin();
    day_fraction + amplitude.clamp(0.0, 1.0) * oscillation / TAU
}

fn format_timestamp(date: NaiveDate, second: u32, format: LogFormat) -> String {
    let pattern = if format == LogFormat::Combined { "%d/%b/%Y:%T +0000" } else { "%FT%T+00:00" };
    (date.and_time(NaiveTime::MIN) + TimeDelta::seconds(second.into())).format(pattern).to_string()
}

/// Each rank is reassigned to another product `drift` times a day, with its own phase.
fn get_product_at_rank(options: &SampleOptions, rank: u64, elapsed_days: f64) -> u32 {
    let hash = |value: u64| xxh3_64_with_seed(&value.to_le_bytes(), options.seed);
    let phase = (hash(rank) % 1000) as f64 / 1000.0;
    let generation = (elapsed_days * options.drift + phase) as u64;
    let scattered_rank = if generation == 0 { rank * SCATTER_PRIME } else { hash(rank << 24 | generation) };
    (scattered_rank % u64::from(options.ids)) as u32 + 1
}

/// The order of the calls to `rng` determines the output for a seed.
fn generate_request(options: &SampleOptions, product_id: u32, rng: &mut StdRng) -> Request {
    let id = if options.text_ids { build_slug(product_id) } else { product_id.to_string() };
    let (method, target) = match rng.random_range(0..100) {
        0..62 => ("GET", format!("/product/{id}")),
        62..70 => ("GET", format!("/product/{id}?ref=mail{}", rng.random_range(0..50))),
        70..78 => ("GET", format!("/api/item?sku={id}")),
        78..86 => ("GET", format!("/search?q=gift+{}", product_id % 500)),
        86..97 => ("GET", format!("/static/app.{}.js", rng.random_range(0..20))),
        _ => ("POST", format!("/cart/{id}")),
    };
    let status = if is_deleted(product_id) && target.contains(&id) { 404 } else { 200 };
    let client = format!("192.0.2.{}", rng.random_range(1..255));
    let bytes = rng.random_range(200..30_000);
    Request { client, method, target, status, bytes }
}

fn write_request(request: &Request, timestamp: &str, format: LogFormat, output: &mut impl Write) -> io::Result<()> {
    let Request { client, method, target, status, bytes } = request;
    match format {
        LogFormat::Combined => writeln!(
            output,
            r#"{client} - - [{timestamp}] "{method} {target} HTTP/1.1" {status} {bytes} "https://shop.example/" "{USER_AGENT}""#
        ),
        LogFormat::Csv => writeln!(output, r#"{timestamp},{client},{method},{target},{status},{bytes},"{USER_AGENT}""#),
        LogFormat::Json => writeln!(
            output,
            r#"{{"time":"{timestamp}","remote_addr":"{client}","method":"{method}","path":"{target}","status":{status},"bytes":{bytes},"user_agent":"{USER_AGENT}"}}"#
        ),
    }
}
