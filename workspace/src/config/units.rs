//! Sizes and times as people type them.

use std::time::Duration;

use crate::{Error, Result};

/// A duration with at most this many digits cannot come near 2^64 seconds.
const MAX_DIGITS: usize = 11;

/// Reads `512` as MiB, and `512M`, `2g` or `2GiB` in binary units.
pub fn parse_mib(text: &str) -> Result<u32> {
    let invalid = |reason: &str| Error::invalid(reason, "Give a size such as 512, 512M or 2g.");
    let units = parse_size::Config::new().with_binary().with_default_factor(1 << 20);
    let bytes =
        units.parse_size(text.trim()).map_err(|_| invalid("it is not a size such as 512, 512M or 2g"))?;
    bytes.div_ceil(1 << 20).try_into().map_err(|_| invalid("the size is too large"))
}

/// Reads `4096` as bytes, and `64k` or `1M` in binary units.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let units = parse_size::Config::new().with_binary();
    let bytes = units.parse_size(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| Error::invalid("it is not a size such as 4096, 64k or 1M", "Give such a size."))
}

/// Reads `2`, or `1.5` as Docker takes it. A guest has whole vCPUs, so that is rounded up.
pub fn parse_cpus(text: &str) -> Result<u32> {
    let count = text.trim().parse::<f64>().ok().filter(|count| (0.0..=f64::from(u32::MAX)).contains(count));
    let count = count.ok_or_else(|| Error::invalid("it is not a number such as 2", "Give such a number."))?;
    Ok(count.ceil() as u32)
}

/// Reads `KEY=VALUE`, or `KEY` with an empty value.
pub fn parse_pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    Ok((key.into(), value.into()))
}

/// Reads `30` as seconds, and `500ms` or `5m` in their units.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // humantime panics if the nanoseconds carry into the greatest number of seconds.
        Err(_) if text.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGITS => None,
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    duration.ok_or_else(|| {
        Error::invalid("it is not a time such as 30, 500ms or 5m", "Give a time such as 30 or 5m.")
    })
}

/// Refuses a list that is longer than `most`.
pub fn check_count(what: &str, count: usize, most: usize) -> Result<()> {
    if count > most {
        return Err(Error::invalid(format!("{count} {what} were given"), format!("Give at most {most}.")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, mib) in [("512", 512), ("512M", 512), ("2g", 2048), ("2GiB", 2048), ("1.5 GB", 1536)] {
            assert_eq!(parse_mib(text).unwrap(), mib, "{text}");
        }
        assert!(["", "-1", "lots", "9e"].iter().all(|text| parse_mib(text).is_err()));
    }

    #[test]
    fn times() {
        for (text, ms) in [("30", 30_000), ("0.5", 500), ("500ms", 500), ("5m", 300_000), ("5M", 300_000)] {
            assert_eq!(parse_duration(text).unwrap().as_millis(), ms, "{text}");
        }
        assert!(
            ["", "-1", "soon", "inf", "nan", "18446744073709551615s 1000ms"]
                .iter()
                .all(|text| parse_duration(text).is_err())
        );
    }
}
