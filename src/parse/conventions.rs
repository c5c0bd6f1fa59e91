//! What differs between servers that use the same field: the unit of a duration, and the encoding of a URL.

#[derive(Clone, Copy, Default)]
pub struct Conventions {
    pub duration_unit: DurationUnit,
    pub url_encoding: UrlEncoding,
}

impl Conventions {
    /// The names are normalized.
    pub fn from_columns(column_names: &[String], duration_name: Option<&str>) -> Conventions {
        Conventions {
            duration_unit: DurationUnit::from_column_name(duration_name.unwrap_or_default(), column_names),
            url_encoding: if is_cloudfront(column_names) { UrlEncoding::Double } else { UrlEncoding::AsSent },
        }
    }
}

pub fn is_cloudfront(column_names: &[String]) -> bool {
    column_names.iter().any(|name| name.starts_with("x_edge_") || name == "x_host_header")
}

/// How a log writes a URL. An event has it as it was sent, so that a route decodes it exactly once.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum UrlEncoding {
    #[default]
    AsSent,
    /// The target is a decoded path, like nginx's `$uri`.
    DecodedPath,
    /// The target is a decoded path, followed by a query as it was sent.
    DecodedPathAndQuery,
    /// CloudFront encodes the `%` of each escape.
    Double,
}

/// The unit of a log's duration column, as a number of milliseconds.
#[derive(Clone, Copy)]
pub struct DurationUnit(f64);

impl DurationUnit {
    pub const SECONDS: DurationUnit = DurationUnit(1e3);
    pub const MILLISECONDS: DurationUnit = DurationUnit(1.0);
    pub const MICROSECONDS: DurationUnit = DurationUnit(1e-3);
    pub const NANOSECONDS: DurationUnit = DurationUnit(1e-6);

    /// Servers use the same name with different units, so `column_names` identifies the server.
    fn from_column_name(name: &str, column_names: &[String]) -> DurationUnit {
        let has_column = |expected: &str| column_names.iter().any(|name| name == expected);
        match name {
            "request_time" | "duration_s" => DurationUnit::SECONDS,
            "duration_us" => DurationUnit::MICROSECONDS,
            // Traefik
            "duration" if has_column("requestmethod") => DurationUnit::NANOSECONDS,
            // Caddy
            "duration" if has_column("request.method") => DurationUnit::SECONDS,
            "time_taken" if is_cloudfront(column_names) => DurationUnit::SECONDS,
            // Envoy and IIS, among others
            _ => DurationUnit::MILLISECONDS,
        }
    }

    #[inline]
    pub fn convert_to_millis(self, duration: f64) -> f64 {
        duration * self.0
    }
}

impl Default for DurationUnit {
    fn default() -> DurationUnit {
        DurationUnit::MILLISECONDS
    }
}
