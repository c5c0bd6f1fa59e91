//! Writes a shop's log to stdout: `make_log LINES DAYS IDS ALPHA SEED STYLE`.
//! Every style contains the same requests. DAYS must be at most 31, and ALPHA must not be 1.
use std::io::{BufWriter, Result, Write};

const SECONDS_PER_DAY: u64 = 86_400;
/// 2026-03-01T00:00:00Z
const START_UNIX_SECONDS: u64 = 1_772_323_200;
/// A prime multiplier that scatters consecutive numbers.
const SCATTER_PRIME: u64 = 7919;

struct SplitMix(u64);

impl SplitMix {
    fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// Returns a rank in `1..=max_rank`, from the continuous approximation of Zipf's law.
    fn sample_zipf(&mut self, max_rank: u64, alpha: f64) -> u64 {
        let uniform = (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        let exponent = 1.0 - alpha;
        let rank = (1.0 + uniform * (((max_rank + 1) as f64).powf(exponent) - 1.0)).powf(1.0 / exponent);
        (rank as u64).clamp(1, max_rank)
    }
}

struct Options {
    line_count: u64,
    day_count: u64,
    id_count: u64,
    alpha: f64,
    seed: u64,
    style: String,
}

struct Request {
    line_index: u64,
    elapsed_seconds: u64,
    client: String,
    method: &'static str,
    target: String,
    status: u16,
    bytes: u64,
    referrer: String,
    agent: String,
}

fn parse_argument<T: std::str::FromStr>(index: usize) -> T {
    let value = std::env::args().nth(index).and_then(|text| text.parse().ok());
    value.expect("usage: make_log LINES DAYS IDS ALPHA SEED STYLE")
}

fn generate_request(options: &Options, line_index: u64, rng: &mut SplitMix) -> Request {
    let client_octets = rng.sample_zipf(500_000, 0.7).wrapping_mul(2_654_435_761).to_be_bytes();
    let id = rng.sample_zipf(options.id_count, options.alpha) * SCATTER_PRIME % options.id_count + 1;
    let product_path = match options.style.as_str() {
        "slugs" => format!("/product/hand-made-garden-furniture-{:016x}-{id}", SplitMix(id).next_u64()),
        "routes" => format!("/product{}/{id}", SplitMix(line_index).next_u64() % 20),
        _ => format!("/product/{id}"),
    };
    let (method, target) = match rng.next_u64() % 100 {
        0..=64 => ("GET", product_path),
        65..=74 => ("GET", format!("{product_path}?ref=c{}", rng.next_u64() % 50)),
        75..=84 => ("GET", format!("/search?q=term{}&page=1", rng.sample_zipf(100_000, 1.1))),
        85..=96 => ("GET", format!("/static/app.{}.js", rng.next_u64() % 200)),
        _ => ("POST", format!("/cart/{id}")),
    };
    let status = match rng.next_u64() % 100 {
        0..=92 => 200,
        93..=96 => 304,
        97..=98 => 404,
        _ => 500,
    };
    let chrome_version = 150 - rng.sample_zipf(60, 1.2);
    let bytes = 200 + rng.next_u64() % 30_000;
    let category = rng.sample_zipf(500, 0.9);
    Request {
        line_index,
        elapsed_seconds: line_index * options.day_count * SECONDS_PER_DAY / options.line_count,
        client: format!("10.{}.{}.{}", client_octets[5], client_octets[6], client_octets[7]),
        method,
        target,
        status,
        bytes,
        referrer: format!("https://shop.example/category/{category}"),
        agent: format!(
            "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) \
             Chrome/{chrome_version}.0.0.0 Safari/537.36"
        ),
    }
}

fn write_header(style: &str, output: &mut impl Write) -> Result<()> {
    let header = match style {
        "csv" => "time,client,method,path,status,bytes,referrer,agent",
        "w3c" => "#Fields: date time c-ip cs-method cs-uri sc-status sc-bytes cs(Referer) cs(User-Agent)",
        _ => return Ok(()),
    };
    writeln!(output, "{header}")
}

#[rustfmt::skip]
fn write_request(request: &Request, style: &str, output: &mut impl Write) -> Result<()> {
    let Request { line_index, elapsed_seconds, client, method, target, status, bytes, referrer, agent } = request;
    let day = elapsed_seconds / SECONDS_PER_DAY + 1;
    let time = format!("{:02}:{:02}:{:02}", elapsed_seconds / 3600 % 24, elapsed_seconds / 60 % 60, elapsed_seconds % 60);
    let iso_time = format!("2026-03-{day:02}T{time}");
    let unix_seconds = START_UNIX_SECONDS + elapsed_seconds;
    let micros = line_index * SCATTER_PRIME % 1_000_000;
    let millis = micros / 1000;
    let request_line = format!("\"{method} {target} HTTP/1.1\"");
    let combined = format!("{client} - - [{day:02}/Mar/2026:{time} +0000] {request_line} {status} {bytes} \"{referrer}\" \"{agent}\"");
    match style {
        "csv" => writeln!(output, "{iso_time}Z,{client},{method},{target},{status},{bytes},{referrer},\"{agent}\""),
        "json" => writeln!(output, r#"{{"time":"{iso_time}Z","client":"{client}","method":"{method}","path":"{target}","status":{status},"bytes":{bytes},"referrer":"{referrer}","agent":"{agent}"}}"#),
        "caddy" => writeln!(output, r#"{{"level":"info","ts":{unix_seconds}.{micros:06},"request":{{"remote_ip":"{client}","method":"{method}","host":"shop.example","uri":"{target}","headers":{{"Referer":["{referrer}"],"User-Agent":["{agent}"]}}}},"duration":0.0{bytes},"size":{bytes},"status":{status}}}"#),
        "w3c" => writeln!(output, "2026-03-{day:02} {time} {client} {method} {target} {status} {bytes} {referrer} {}", agent.replace(' ', "+")),
        "haproxy" => writeln!(output, "Mar {day:2} {time} lb haproxy[9]: {client}:5 [{day:02}/Mar/2026:{time}.{millis:03}] in shop/a 1/0/1/9/12 {status} {bytes} - - ---- 1/1/1/1/0 0/0 {request_line}"),
        "envoy" => writeln!(output, r#"[{iso_time}.{millis:03}Z] {request_line} {status} - 0 {bytes} 12 9 "{client}" "{agent}" "{line_index:032x}" "shop.example" "10.0.0.2:80""#),
        "alb" => writeln!(output, r#"https {iso_time}.{micros:06}Z app/a/1 {client}:5 10.0.0.2:80 0.000 0.012 0.000 {status} {status} 34 {bytes} "{method} https://shop.example:443{target} HTTP/1.1" "{agent}" - - arn"#),
        "monitor" => {
            let key = target[1..].split('?').next().unwrap_or_default().replace('/', ":");
            writeln!(output, r#"{unix_seconds}.{micros:06} [0 {client}:5] "{method}" "{key}""#)
        }
        "syslog" => writeln!(output, "Mar {day:2} {time} web nginx: {combined}"),
        "docker" => writeln!(output, r#"{{"log":"{}\n","stream":"stdout","time":"{iso_time}.{micros:06}Z"}}"#, combined.replace('"', "\\\"")),
        "cri" => writeln!(output, "{iso_time}.{micros:06}Z stdout F {combined}"),
        "logfmt" => writeln!(output, r#"time={iso_time}Z level=INFO msg="request done" method={method} path={target} status={status} duration={millis}ms"#),
        "heroku" => writeln!(output, r#"{iso_time}.{micros:06}+00:00 heroku[router]: at=info method={method} path="{target}" host=shop.example request_id={line_index:x} fwd="{client}" dyno=web.1 connect=0ms service={millis}ms status={status} bytes={bytes} protocol=https"#),
        "s3" => writeln!(output, r#"{SCATTER_PRIME:064x} shop [{day:02}/Mar/2026:{time} +0000] {client} - {line_index:X} REST.{method}.OBJECT key {request_line} {status} - {bytes} {bytes} 12 11 "{referrer}" "{agent}" - aWQ= - - - shop.s3.example -"#),
        "squid" => writeln!(output, "{unix_seconds}.{millis:03} {millis:6} {client} TCP_MISS/{status} {bytes} {method} http://shop.example{target} - HIER_DIRECT/10.0.0.2 text/html"),
        "gin" => writeln!(output, r#"[GIN] 2026/03/{day:02} - {time} | {status} | {millis:8}.5µs | {client:>15} | {method:8} "{target}""#),
        "rails" => writeln!(output, r#"I, [{iso_time}.{micros:06} #1]  INFO -- : [{line_index:x}] Started {method} "{target}" for {client} at 2026-03-{day:02} {time} +0000"#),
        "uwsgi" => {
            let weekday = ["Sat", "Sun", "Mon", "Tue", "Wed", "Thu", "Fri"][day as usize % 7];
            writeln!(output, "[pid: 9|app: 0|req: 1/1] {client} () {{38 vars in 696 bytes}} [{weekday} Mar {day:2} {time} 2026] {method} {target} => generated {bytes} bytes in {millis} msecs (HTTP/1.1 {status}) 4 headers in 120 bytes (1 switches on core 0)")
        }
        "gcp" => writeln!(output, r#"{{"insertId":"{line_index:x}","httpRequest":{{"requestMethod":"{method}","requestUrl":"https://shop.example{target}","status":{status},"responseSize":"{bytes}","userAgent":"{agent}","latency":"0.{millis:03}s"}},"timestamp":"{iso_time}.{micros:06}Z","severity":"INFO"}}"#),
        "journald" => writeln!(output, r#"{{"__REALTIME_TIMESTAMP":"{unix_seconds}{micros:06}","_HOSTNAME":"web","MESSAGE":"{}"}}"#, combined.replace('"', "\\\"")),
        _ => writeln!(output, "{combined}"),
    }
}

fn main() -> Result<()> {
    let options = Options {
        line_count: parse_argument(1),
        day_count: parse_argument(2),
        id_count: parse_argument(3),
        alpha: parse_argument(4),
        seed: parse_argument(5),
        style: parse_argument(6),
    };
    let mut rng = SplitMix(options.seed);
    let mut output = BufWriter::with_capacity(1 << 20, std::io::stdout().lock());
    write_header(&options.style, &mut output)?;
    for line_index in 0..options.line_count {
        let request = generate_request(&options, line_index, &mut rng);
        write_request(&request, &options.style, &mut output)?;
    }
    output.flush()
}
