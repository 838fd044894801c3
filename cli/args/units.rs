//! Parsers for counts, sizes and durations.

use std::time::Duration;

pub(crate) fn count(text: &str) -> Result<usize, String> {
    let count = text.parse::<u32>().ok().filter(|&count| count > 0);
    count.map(|count| count as usize).ok_or_else(|| "expected a whole number of at least 1".into())
}

/// Bytes, with the suffixes of Kubernetes and an optional `B`: `512Mi`, `1.5GiB`, `20GB`.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let suffix = suffix.to_lowercase();
    let units = ["", "k", "m", "g", "t"].into_iter().zip(0..);
    let mut units = units
        .flat_map(|(unit, power)| [(unit.to_owned(), 1e3f64.powi(power)), (format!("{unit}i"), 1024f64.powi(power))]);
    let scale = units.find(|(unit, _)| unit == suffix.strip_suffix('b').unwrap_or(&suffix)).map(|(_, scale)| scale);
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let bytes = bytes.filter(|bytes| (1.0..1e15).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or_else(|| "expected a size such as 4096, 512MiB or 20GB".into())
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok().filter(|seconds| (0.001..1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a number of seconds, such as 30 or 0.5".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes = ["4096", "2kb", "512Mi", "1.5 GiB", "20G"].map(|text| size(text).unwrap());
        assert_eq!(sizes, [4096, 2000, 512 << 20, 3 << 29, 20_000_000_000]);
        assert!(["", "GiB", "-1", "0", "3 parsecs", "1e99", "NaN"].iter().all(|text| size(text).is_err()));
    }
}
