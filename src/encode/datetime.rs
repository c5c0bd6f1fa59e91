//! Dates and times in ISO 8601, with or without a UTC offset.

use std::fmt;

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Offset, Utc};

#[derive(Clone, Copy)]
pub struct IsoDateTime {
    pub local: NaiveDateTime,
    pub offset: Option<FixedOffset>,
}

#[derive(Clone, Copy)]
pub struct IsoTime {
    pub local: NaiveTime,
    pub offset: Option<FixedOffset>,
}

impl IsoDateTime {
    /// Also accepts a space before the time, and a date alone, which means midnight.
    pub fn parse(text: &str) -> Option<IsoDateTime> {
        let text = text.replacen(' ', "T", 1);
        if let Ok(datetime) = DateTime::parse_from_rfc3339(&text) {
            return Some(IsoDateTime { local: datetime.naive_local(), offset: Some(*datetime.offset()) });
        }
        let local = text.parse().or_else(|_| text.parse::<NaiveDate>().map(NaiveDateTime::from));
        Some(IsoDateTime { local: local.ok()?, offset: None })
    }

    /// A datetime without an offset is taken as UTC.
    pub fn to_utc(self) -> Option<IsoDateTime> {
        let local = self.local.checked_sub_offset(self.offset.unwrap_or(Utc.fix()))?;
        Some(IsoDateTime { local, offset: Some(Utc.fix()) })
    }

    pub fn get_time(self) -> IsoTime {
        IsoTime { local: self.local.time(), offset: self.offset }
    }
}

impl IsoTime {
    /// Also accepts a datetime, and returns its time.
    pub fn parse(text: &str) -> Option<IsoTime> {
        let datetime = IsoDateTime::parse(&format!("2000-01-01T{text}")).or_else(|| IsoDateTime::parse(text))?;
        Some(datetime.get_time())
    }
}

impl fmt::Display for IsoDateTime {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}T{}", self.local.date(), self.get_time())
    }
}

impl fmt::Display for IsoTime {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.offset {
            None => write!(formatter, "{}", self.local),
            Some(offset) if offset == Utc.fix() => write!(formatter, "{}Z", self.local),
            Some(offset) => write!(formatter, "{}{offset}", self.local),
        }
    }
}
