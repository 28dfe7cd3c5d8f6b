//! Names of time zones. The database is in the binary, since a container may have none.

use jiff::tz::{self, TimeZone};

/// No name in the database is longer.
const MAX_NAME_LENGTH: usize = 64;

/// The IANA zone with this name, in any letter case. The error suggests the nearest name.
pub(crate) fn parse_time_zone(name: &str) -> Result<TimeZone, String> {
    let normalized: String = name.trim().to_lowercase().replace(' ', "_").chars().take(MAX_NAME_LENGTH).collect();
    if let Some(zone) = TimeZone::get(&normalized).ok().filter(|zone| !zone.is_unknown()) {
        return Ok(zone);
    }
    // The nearest name to `UTC-3` would be `Etc/GMT-3`, which is three hours ahead of UTC.
    if normalized.contains(|letter: char| letter.is_ascii_digit()) {
        return Err(format!("{name:?} is not a time zone; write a name like \"Europe/Madrid\" instead of an offset"));
    }
    let get_distance = |candidate: &String| {
        let candidate = candidate.to_lowercase();
        let city = candidate.rsplit('/').next().unwrap_or_default();
        let whole_distance = strsim::osa_distance(&normalized, &candidate);
        (whole_distance.min(strsim::osa_distance(&normalized, city)), whole_distance)
    };
    let nearest = tz::db().available().map(|name| name.to_string()).min_by_key(get_distance).unwrap_or_default();
    Err(format!("{name:?} is not a time zone; the nearest name is {nearest:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_is_accepted_in_any_letter_case() {
        for (name, expected) in
            [(" europe/MADRID ", "Europe/Madrid"), ("America/Mexico City", "America/Mexico_City"), ("utc", "UTC")]
        {
            assert_eq!(parse_time_zone(name).unwrap().iana_name(), Some(expected));
        }
    }

    #[test]
    fn unknown_name_is_refused_with_nearest_name() {
        for (name, expected) in [
            ("Europe/Madird", "\"Europe/Madrid\""),
            ("Bogotá", "\"America/Bogota\""),
            ("UTC-3", "instead of an offset"),
            ("Etc/Unknown", "is not a time zone"),
        ] {
            let error = parse_time_zone(name).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
