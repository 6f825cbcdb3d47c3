//! Checks that a kernel's configuration is the one that was asked for.

use std::collections::HashMap;

fn settings(config: &str) -> impl Iterator<Item = (&str, &str)> {
    config.lines().map(str::trim).filter_map(|line| match line.strip_prefix("# ") {
        Some(comment) => comment.strip_suffix(" is not set").map(|name| (name, "n")),
        None => line.split_once('='),
    })
}

/// The settings of `wanted` that do not hold in `result`. Kconfig silently drops an option when
/// something that it depends on is off.
pub fn dropped(wanted: &str, result: &str) -> Vec<String> {
    let result: HashMap<_, _> = settings(result).collect();
    let lost = settings(wanted).filter(|(name, value)| result.get(name).unwrap_or(&"n") != value);
    lost.map(|(name, value)| format!("{name}={value}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_dropped_option_is_found() {
        let wanted = "# Why\nA=y\r\nB=y\nC=64\n# D is not set\n# E is not set\n# F is not set\nG=y\n";
        let result = "A=y\n# B is not set\nC=8\nD=y\n# E is not set\n";
        assert_eq!(dropped(wanted, result), ["B=y", "C=64", "D=n", "G=y"]);
    }

    #[test]
    fn processor_mitigations_stay_on() {
        for text in crate::assets::kernel::architecture::ALL.map(|one| one.configuration) {
            assert!(dropped("CONFIG_CPU_MITIGATIONS=y", text).is_empty());
            assert!(settings(text).all(|(name, value)| !name.contains("MITIGAT") || value == "y"));
        }
    }
}
